"""The controller's metrics, from values. tests/cluster/extender/test_extender.py scrapes a running one."""

import socket
from datetime import UTC, datetime

import pytest
import yaml

from gpuherd.apis.gpuherd.conditions import READY
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec, HerdNodeStatus
from gpuherd.apis.k8s.core import Pod, PodSpec
from gpuherd.apis.k8s.meta import ObjectMeta, condition
from gpuherd.controller.fleet_metrics import fleet_metrics
from gpuherd.explain.controller.metrics import waiting_metrics
from gpuherd.extender.controller.metrics import ExtenderMetrics
from gpuherd.kube.client import Client, ListOptions
from gpuherd.kube.credentials import Credentials
from gpuherd.kube.errors import UnreachableError
from gpuherd.kube.workqueue import WorkQueue, queue_metrics
from gpuherd.scheduler_sim.reasons import ReasonCode
from gpuherd.util.metrics import exposition
from tests.support.helpers import card, pod
from tests.support.prometheus import promtool

NOW = datetime(2030, 1, 1, 12, tzinfo=UTC)


def node(*gpus, pool="p", ready=True, reason="GpusOffered", generation=0):
    status = HerdNodeStatus(gpus=gpus, conditions=(condition(READY, ready, reason),) if reason else ())
    return HerdNode(
        metadata=ObjectMeta("n", generation=generation), spec=HerdNodeSpec(pool=pool), status=status
    )


def waiting(uid, since):
    return Pod(
        metadata=ObjectMeta(uid, uid=uid, creation_timestamp=f"2030-01-01T{since}:00Z"), spec=PodSpec()
    )


def above_zero(families, name):
    (family,) = (one for one in families if one.name == name)
    return {" ".join(labels): value for labels, value in family.samples.items() if value}


def test_gpus_count_by_pool_vendor_and_health():
    nodes = [node(card(0), card(1, health="Lost")), node(card(0)), node(card(0, vendor="any text"), pool="q")]
    assert above_zero(fleet_metrics(nodes), "gpuherd_gpus") == {"Healthy": 3, "Lost": 1}
    assert above_zero(fleet_metrics(nodes), "gpuherd_pool_gpus") == {
        "p intel Healthy": 2,
        "p intel Lost": 1,
        "q other Healthy": 1,
    }
    assert b'{health="Faulty",pool="p",vendor="intel"} 0.0' in exposition(fleet_metrics(nodes))


@pytest.mark.parametrize(
    ("state", "labels"),
    [
        ({}, "true GpusOffered"),
        ({"reason": ""}, "false NoAgent"),
        ({"generation": 1}, "false WaitingForAgent"),
        ({"ready": False, "reason": "NotRegistered"}, "false NotRegistered"),
        ({"ready": False, "reason": "any text"}, "false Other"),
    ],
)
def test_a_node_counts_under_one_known_reason(state, labels):
    assert above_zero(fleet_metrics([node(**state)]), "gpuherd_nodes") == {labels: 1}


def test_a_waiting_pod_counts_under_each_of_its_codes():
    pods = [waiting("a", "11:59"), waiting("b", "11:00"), waiting("c", "11:30"), waiting("d", "12:00")]
    causes = {"a": (ReasonCode.IN_USE, ReasonCode.TAINTED), "b": (ReasonCode.IN_USE,), "c": ()}
    families = list(waiting_metrics(pods, causes, NOW))
    assert above_zero(families, "gpuherd_waiting_pods") == {"": 4}
    assert above_zero(families, "gpuherd_waiting_pods_by_reason") == {
        "InUse": 2,
        "Tainted": 1,
        "Fits": 1,
        "Unexplained": 1,
    }
    assert above_zero(families, "gpuherd_oldest_waiting_pod_age_seconds") == {"": 3600}


def test_a_call_counts_in_every_bucket_that_holds_it():
    meters = ExtenderMetrics()
    for seconds in (0.25, 0.5, 8):
        meters.durations.observe("bind", seconds)
    assert {
        'gpuherd_extender_call_duration_seconds_bucket{le="0.1",verb="bind"} 0.0',
        'gpuherd_extender_call_duration_seconds_bucket{le="0.25",verb="bind"} 1.0',
        'gpuherd_extender_call_duration_seconds_bucket{le="5.0",verb="bind"} 2.0',
        'gpuherd_extender_call_duration_seconds_count{verb="bind"} 3.0',
        'gpuherd_extender_call_duration_seconds_sum{verb="bind"} 8.75',
        'gpuherd_extender_call_duration_seconds_count{verb="filter"} 0.0',
    } <= set(exposition(meters.metrics()).decode().splitlines())


def test_the_names_follow_the_conventions():
    queue = WorkQueue("test", None)
    for key in "aab":
        queue.add(key)
    metrics = [
        *fleet_metrics([node(card(0))]),
        *waiting_metrics([], {}, NOW),
        *queue_metrics({"nodes": queue}),
    ]
    text = exposition([*metrics, *ExtenderMetrics().metrics()]).decode()
    assert 'gpuherd_workqueue_depth{queue="nodes"} 2.0' in text
    promtool("check", "metrics", stdin=text)


async def test_requests_with_no_answer_count_without_any_objects_name(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        config = {
            "clusters": [{"name": "it", "cluster": {"server": f"https://127.0.0.1:{deaf.getsockname()[1]}"}}],
            "users": [{"name": "it", "user": {"token": "any"}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
        async with Client(Credentials.find(str(tmp_path / "kubeconfig")), "test") as client:
            for request in (
                client.version(),
                client.get(Pod, "one", "team"),
                client.get(Pod, "a/b", "other"),
                client.list(ListOptions(Pod, "team")),
                anext(client.watch(ListOptions(HerdNode), {})),
                client.merge_patch_status(node(), {}),
                client.evict(pod()),
            ):
                with pytest.raises(UnreachableError):
                    await request
    assert above_zero(client.metrics(), "gpuherd_api_requests_total") == {
        "get /version none": 1,
        "get pods none": 2,
        "list pods none": 1,
        "watch herdnodes none": 1,
        "patch herdnodes/status none": 1,
        "create pods/eviction none": 1,
    }
