"""HAMi's pods in a fractional pool, with the chart's webhook, a real scheduler and a real kubelet."""

from dataclasses import replace

import pytest

from gpuherd.lab.gpu_models import a100, mi210
from gpuherd.lab.process import wait_until
from tests.cluster.conftest import module_lab
from tests.support.builders.hami import MIB, amd, nvidia, quota
from tests.support.cluster.queries import add_pool, listed_gpus, wait_healthy
from tests.support.cluster.slots import devices, restart_kubelet
from tests.support.cluster.tenant import nodes_of
from tests.support.helpers import GIB, example, run, run_json

A100, T4, MI210 = "0000:07:00.0", "0000:08:00.0", "0000:63:00.0"
CARDS = [a100(A100), replace(a100(T4), product="Tesla T4", memory=16 * GIB), mi210(MI210)]
POOL = {"mode": "DevicePlugin", "fractional": True}

_lab = module_lab(nodes={"node": CARDS}, pool=POOL, max_shares=10, extender=True, hami=True)


def reserved(lab):
    """The MiB and the millicores of each GPU, in the order of CARDS."""
    rows = listed_gpus(lab).values()
    return [(row["allocatedMemoryBytes"] // MIB, row["allocatedMillicores"]) for row in rows]


def test_hamis_pods_run_unchanged_and_outlive_a_restart_of_the_kubelet(lab, team):
    node = lab.node("node")
    team.kubectl("apply", "-f", example("hami-pod.yaml"))
    on_t4 = {"nvidia.com/nouse-gputype": "a100"}
    team.add(
        team.make("both", nvidia(gpus=2, percent=25, cores=10), schedulerName="hami-scheduler"),
        team.make("no-count", nvidia(gpus=0, mem=1000, **{"nvidia.com/priority": 1}), notes=on_t4),
        team.make("amd", amd(mem=2000, cores=25)),
        team.make("unit", nvidia(mem="8Gi")),
    )
    for name, addresses in {"both": (A100, T4), "no-count": (T4,), "amd": (MI210,)}.items():
        assert devices(team.seen(name)) == nodes_of(node, *addresses)
    running = "hami", "both", "no-count", "amd"
    team.wait_running(*running)
    assert team.sees("hami") == nodes_of(node, A100)
    assert [team.get("pod", name)["spec"]["schedulerName"] for name in running[:2]] == [
        "gpuherd",
        "hami-scheduler",
    ]
    assert reserved(lab) == [(3000 + 10240, 400), (1000 + 4096, 100), (2000, 250)]
    assert not team.get("events", "--field-selector=reason=FittedOnNode")["items"]
    team.wait_refusal("unit", "counts in MiB and takes no unit; write 8192")

    team.add(team.make("alone", nvidia(mem=1000, cores=100)))
    team.wait_refusal("alone", "no GPU is idle")
    containers = [team.containers(name) for name in running]
    restart_kubelet(node)
    team.start("after", nvidia(mem=1000), notes=on_t4)  # so the kubelet has admitted the others again
    assert [team.containers(name) for name in running] == containers
    wait_healthy(lab)


def test_a_burst_of_pods_stays_within_its_quota(lab, team, tmp_path):
    def bound():
        return {pod["metadata"]["name"] for pod in team.get("pods")["items"] if "nodeName" in pod["spec"]}

    def set_quota(mib):
        lab.apply(quota(namespace=team.namespace, gpumem=mib))

    set_quota(0)
    team.add(*(team.make(f"p{number}", nvidia(gpus=2, mem=1000)) for number in range(6)))
    for name in team.names():
        team.wait_refusal(name, "has 0 of its 0 limits.nvidia.com/gpumem left, and the pod needs 2000")
    set_quota(5000)  # which wakes them all at once
    wait_until("two pods", lambda: len(bound()) >= 2)
    waiting = sorted(team.names() - bound())
    assert "QuotaExceeded" in team.wait_event(waiting[0], "WaitingForGpu")
    assert len(bound()) == 2

    answer = team.why(waiting[0])
    assert "has 1000 of its 5000" in answer["verdict"]
    assert answer["fixes"][-1]["message"] == "Raise limits.nvidia.com/gpumem of ResourceQuota gpus to 6000"
    dump = tmp_path / "dump.tar.gz"
    assert run("dump", "--kubeconfig", lab.kubeconfig, "--output-file", dump).returncode == 0
    assert (
        run_json("why", f"pod/{waiting[0]}", "-n", team.namespace, "-f", dump)["verdict"] == answer["verdict"]
    )

    team.kubectl("delete", "pod", min(bound()))
    wait_until("a waiting pod to take its place", lambda: bound().intersection(waiting))
    assert len(bound()) == 2


@pytest.mark.long
def test_a_pod_preempts_for_a_gpu_but_not_beyond_its_quota(lab, team):
    metadata = {"name": "urgent"}
    lab.apply(
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": metadata, "value": 9}
    )
    on_a100 = {"nvidia.com/use-gputype": "A100"}
    team.start("low", nvidia(percent=75), notes=on_a100)
    lab.apply(quota(namespace=team.namespace, gpumem=30720))
    team.add(team.make("urgent", nvidia(percent=50), notes=on_a100, priorityClassName="urgent"))
    # That Event comes five seconds after the pod, and a preemption after one.
    assert "QuotaExceeded" in team.wait_event("urgent", "WaitingForGpu")
    assert team.names() == {"low", "urgent"}
    team.kubectl("delete", "pod/urgent", "resourcequota/gpus")
    team.start("urgent", nvidia(percent=50), notes=on_a100, priorityClassName="urgent")
    assert team.names() == {"urgent"}


@pytest.mark.long
def test_outside_a_fractional_pool_the_pod_waits_and_is_told_why(lab, team):
    add_pool(lab, "plain", mode="DevicePlugin", nodeSelector={"kubernetes.io/hostname": "node"})
    wait_until(
        "a plain node", lambda: lab.get("herdnode/node")["status"]["devicePlugin"].get("slots") == "Plain"
    )
    team.add(team.make("pod", nvidia(mem=3000)))
    team.wait_refusal("pod", "the node is in no fractional pool")
    assert team.why("pod")["cause"] == ["NoFractionalPool"]
    assert "needs a fractional pool" in team.wait_event("pod", "WaitingForGpu")
    lab.kubectl("delete", "gpupool", "plain")
    assert team.seen("pod")
