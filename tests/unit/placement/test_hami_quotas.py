"""What pods count against HAMi's quotas, and where a quota lets a pod go."""

from collections import Counter

import pytest

from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec, HerdNodeStatus, PluginStatus
from gpuherd.apis.gpuherd.placement import GpuAssignment
from gpuherd.apis.k8s.manifests import ResourceQuota
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.placement.fit import place, score
from gpuherd.placement.hami_quotas import NamespaceQuota, limits_by_namespace, strip_quota, usage_of
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.util.codec import from_builtins
from tests.support.builders.hami import amd, amd_card, nvidia, nvidia_card, quota
from tests.support.builders.placement import Node, check_table
from tests.support.helpers import asking, card, pod

MEMORY, CORES = "nvidia.com/gpumem", "nvidia.com/gpucores"
GPUS = nvidia_card(0, 16), nvidia_card(1, 40), amd_card(2), card(3)


def node(slots="Fractional"):
    return HerdNode(
        ObjectMeta("a"), HerdNodeSpec(), HerdNodeStatus(gpus=GPUS, device_plugin=PluginStatus(slots=slots))
    )


@pytest.mark.parametrize(
    ("container", "gpus", "expected"),
    [
        (nvidia(gpus=2, mem=3000, cores=30), "01", {MEMORY: 6000, CORES: 60}),
        (nvidia(gpus=2, percent=50), "01", {MEMORY: 8192 + 20480}),
        (nvidia(percent=50), "", {MEMORY: 20480}),
        (nvidia(), "0", {MEMORY: 16384, CORES: 100}),
        (nvidia(mem=3000, cores=100), "0", {MEMORY: 3000, CORES: 100}),
        (
            nvidia(gpus=2, **{"gpuherd.io/memory": "2Gi", "gpuherd.io/millicores": 500}),
            "01",
            {MEMORY: 2048, CORES: 50},
        ),
        (amd(mem=3000), "2", {"amd.com/gpumem": 3000, "amd.com/gpucores": 100}),
        (asking(memory="1Gi"), "3", {}),
    ],
)
def test_a_container_counts_for_each_of_its_gpus(container, gpus, expected):
    placement = {"main": tuple(GpuAssignment(f"gpu{number}") for number in gpus)}
    assert usage_of(pod(container), node(), placement) == expected


def test_a_pod_counts_the_most_that_runs_at_one_time():
    init = [nvidia("side", mem=100, sidecar=True), nvidia("setup", mem=5000, cores=10)]
    made = pod(nvidia("a", mem=1000, cores=20), nvidia("b", mem=1000, cores=20), init=init)
    assert usage_of(made, node(), {}) == {MEMORY: 5100, CORES: 40}


def test_outside_fractional_pools_only_hamis_own_pods_count():
    assert usage_of(pod(nvidia()), node(""), {}) == {}
    assert usage_of(pod(nvidia(mem=3000)), node(""), {}) == {MEMORY: 3000}


def outcome(container, *quotas, used=0):
    limits = limits_by_namespace(from_builtins(one, ResourceQuota) for one in quotas)["team"]
    request = NamespaceQuota(limits, Counter({MEMORY: used})).restrict(parse_gpu_request(pod(container)))
    room = Node(*GPUS[::-1], policy="balanced").room()
    placement = place(request, room)
    check_table(request, [room])
    if isinstance(placement, str):
        assert score(request, room) == placement
        return placement
    return [assignment.gpu for assignment in placement["main"]]


def test_a_pod_may_fill_its_quota_but_not_exceed_it():
    assert outcome(nvidia(gpus=2, mem=3000), quota(gpumem=10000), used=4000) == ["gpu0", "gpu1"]
    assert outcome(nvidia(mem=3000), quota(gpumem=10000), used=7001) == (
        "ResourceQuota gpus has 2999 of its 10000 limits.nvidia.com/gpumem left, and the pod needs 3000"
    )
    assert outcome(amd(mem=3000), quota(gpumem=0)) == ["gpu2"]
    assert "ResourceQuota tight has 0 of its 0 limits.nvidia.com/gpucores" in outcome(
        nvidia(mem=1, cores=1), quota(gpucores=100), quota("tight", gpucores=0)
    )


def test_a_percentage_goes_to_a_gpu_that_is_small_enough():
    assert outcome(nvidia(percent=50), quota(gpumem=20480)) == ["gpu1"]
    assert outcome(nvidia(percent=50), quota(gpumem=20479)) == ["gpu0"]
    assert outcome(nvidia(percent=50), quota(gpumem=8191)).endswith("left, and the pod needs more")


def test_the_controller_keeps_only_quotas_on_hamis_resources():
    others = quota() | {"spec": {"hard": {"pods": "5", "requests.nvidia.com/gpumem": "1"}}}
    assert strip_quota(from_builtins(others, ResourceQuota)) is None
    assert strip_quota(from_builtins(quota(gpumem=1), ResourceQuota))
