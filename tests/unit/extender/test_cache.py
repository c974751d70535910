"""The scheduler cache, on informers that are filled by hand."""

from collections import Counter

import pytest
from msgspec.structs import replace

from gpuherd.accounting.controller.pod_cache import GpuPodCache
from gpuherd.apis.external.hami_protocol import REGISTER
from gpuherd.apis.gpuherd.features import FeatureReport, FeatureRequest
from gpuherd.apis.gpuherd.gpu_preemption import GpuPreemption, GpuPreemptionSpec, NamedPod
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec, HerdNodeStatus
from gpuherd.apis.k8s.core import Node, NodeSpec, NodeStatus, PodStatus
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.apis.k8s.taints import Taint
from gpuherd.extender.controller.cache import SchedulerCache
from gpuherd.kube.client import ListOptions
from gpuherd.kube.informer import Informer
from gpuherd.util.codec import encode
from gpuherd.util.quantity import Quantity
from tests.support.helpers import asking, card, pod


def test_a_node_keeps_room_while_its_preemption_does():
    nodes, herd_nodes, preemptions = (
        Informer(None, ListOptions(kind)) for kind in (Node, HerdNode, GpuPreemption)
    )
    cache, changed = SchedulerCache(GpuPodCache(None), nodes, herd_nodes), []
    cache.listeners.append(changed.append)
    cache.follow(preemptions)
    spec = GpuPreemptionSpec(NamedPod("team", "pod", "uid"), "a", ())
    preemptions._store(GpuPreemption(ObjectMeta("uid", resource_version="1"), spec))
    assert (cache.keeps_room("a"), cache.keeps_room("b"), changed) == (True, False, ["a"])
    preemptions._replace({}, "2")
    assert (cache.keeps_room("a"), changed) == (False, ["a", "a"])


def node_with(*, status=None, spec=None, **metadata):
    return Node(ObjectMeta("a", resource_version="2", **metadata), status or NodeStatus(), spec or NodeSpec())


def herd_node_with(**parts):
    return HerdNode(ObjectMeta("a", resource_version="2", generation=2), **parts)


@pytest.mark.parametrize(
    ("new", "matters"),
    [
        (node_with(labels={"example.com/kernel": "6"}, annotations={"note": "x"}), False),
        (node_with(labels={"gpu.intel.com/cards": "card0"}), True),
        (node_with(labels={"telemetry.aware.scheduling.hot/gas-disable-card0": "true"}), True),
        (node_with(annotations={REGISTER: ""}), True),
        (node_with(spec=NodeSpec(taints=(Taint(key="k", effect="PreferNoSchedule"),))), True),
        (node_with(status=NodeStatus(allocatable={"cpu": Quantity(2)})), True),
        (herd_node_with(spec=HerdNodeSpec(features={"cpu.model": FeatureRequest()})), False),
        (herd_node_with(status=HerdNodeStatus(2, features=FeatureReport("digest"))), False),
        (herd_node_with(spec=HerdNodeSpec(max_shares=3)), True),
        (herd_node_with(status=HerdNodeStatus(gpus=(card(0),))), True),
    ],
)
def test_a_node_is_worked_out_again_only_after_a_change_that_placement_reads(new, matters):
    informers = {kind: Informer(None, ListOptions(kind)) for kind in (Node, HerdNode)}
    cache, changed = SchedulerCache(GpuPodCache(None), *informers.values()), []
    informers[type(new)]._store(type(new)(ObjectMeta("a", resource_version="1")))
    cache.listeners.append(changed.append)
    informers[type(new)]._store(new)
    assert changed == (["a"] if matters else [])


def placed(name, version, node="", priority=0, nominated="", **metadata):
    plain = pod(asking(), name=name)
    return replace(
        plain,
        metadata=replace(plain.metadata, resource_version=str(version), **metadata),
        spec=replace(plain.spec, node_name=node, priority=priority),
        status=PodStatus(nominated_node_name=nominated),
    )


def test_the_first_list_of_pods_is_counted_and_its_nominations_wait_until_it_is_whole():
    cache = SchedulerCache(
        GpuPodCache(None), *(Informer(None, ListOptions(kind)) for kind in (Node, HerdNode))
    )
    nominees, listed = [], cache.pods._new_items()
    cache.on_nomination = lambda each: nominees.append(each.name)
    for each in (placed("waits", 1, nominated="a"), placed("low", 2, "a", 5), placed("high", 3, "a", 9)):
        cache.pods._add_listed(encode(each), listed)
    assert nominees == []
    cache.pods._replace(listed, "3")
    cache.after_first_sync()
    assert nominees == ["waits"]
    assert [each.name for each in cache.pods_on("a")] == ["low", "high"]
    assert (cache.holds_any_below(5), cache.holds_any_below(6), cache.has_ending_pods("a")) == (
        False,
        True,
        False,
    )

    cache.pods.store_write(placed("low", 4, "a", 5, deletion_timestamp="2027-01-01T00:00:00Z"))
    assert (len(cache.pods_on("a")), cache.holds_any_below(6), cache.has_ending_pods("a")) == (2, True, True)

    cache.pods._replace(cache.pods._new_items(), "5")
    assert (len(cache.pods_on("a")), cache.holds_any_below(10), cache.has_ending_pods("a")) == (
        0,
        False,
        False,
    )


def test_a_sample_of_the_pods_has_some_of_every_node_and_those_that_wait():
    cache = SchedulerCache(
        GpuPodCache(None), *(Informer(None, ListOptions(kind)) for kind in (Node, HerdNode))
    )
    pods = [placed(f"{node}-{number}", 1, node) for node in "ab" for number in range(20)]
    for each in (*pods, placed("rare", 1, "c"), placed("waits", 1)):
        cache.pods._store(each)
    assert Counter(each.spec.node_name for each in cache.sample_of_pods(9)) == {"a": 3, "b": 3, "c": 1, "": 1}
