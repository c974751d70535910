"""The extender's count of HAMi's quotas, on informers that are filled by hand."""

import pytest
from msgspec.structs import replace

from gpuherd.accounting.controller.pod_cache import GpuPodCache
from gpuherd.apis.external.hami_protocol import REGISTER
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec, HerdNodeStatus, PluginStatus
from gpuherd.apis.gpuherd.placement import GpuAssignment
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.manifests import ResourceQuota
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.extender.controller.cache import SchedulerCache
from gpuherd.extender.controller.quotas import QuotaLedger
from gpuherd.kube.client import ListOptions
from gpuherd.kube.informer import Informer
from gpuherd.placement.hami_quotas import limits_by_namespace
from gpuherd.placement.node_allocations import PASS, PodAllocation
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.util.codec import from_builtins
from tests.support.builders.hami import nvidia, nvidia_card, quota
from tests.support.helpers import pod

STATUS = HerdNodeStatus(gpus=(nvidia_card(0),), device_plugin=PluginStatus(slots="Fractional"))


def fill(informer, *objects):
    informer._replace({one.key: one for one in objects}, "1")


async def test_a_pod_counts_once_from_the_start_of_its_bind_until_it_is_gone():
    nodes, herd_nodes, quotas = (
        Informer(None, ListOptions(kind)) for kind in (Node, HerdNode, ResourceQuota)
    )
    cache = SchedulerCache(GpuPodCache(None), nodes, herd_nodes)
    ledger = QuotaLedger(cache, quotas, herd_nodes)
    fill(herd_nodes, *(HerdNode(ObjectMeta(name), HerdNodeSpec(), STATUS) for name in "ab"))
    earlier = pod(nvidia(mem=1000), name="earlier", nodeName="a")
    foreign = replace(earlier, metadata=replace(earlier.metadata, namespace="other", uid="other"))
    first, second = (pod(nvidia(mem=3000), name=name) for name in ("first", "second"))

    def refusal(asking):
        return ledger.restrict(asking, parse_gpu_request(asking)).over_quota_on(nvidia_card(0))

    fill(cache.pods, earlier, foreign)
    assert not refusal(second)
    fill(quotas, from_builtins(quota(gpumem=6000), ResourceQuota))
    assert not refusal(second)

    cache.binding.assume("b", PodAllocation.of(first, {"main": (GpuAssignment("gpu0"),)}, STATUS.gpus), 60)
    assert "has 2000 of its 6000" in refusal(second)
    assert not refusal(first)

    fill(cache.pods, earlier, foreign, replace(first, spec=replace(first.spec, node_name="b")))
    assert "has 2000 of its 6000" in refusal(second)
    fill(quotas)
    assert not refusal(second)
    fill(cache.pods, earlier, foreign)
    fill(quotas, from_builtins(quota(gpumem=3999), ResourceQuota))
    assert "has 2999 of its 3999" in refusal(second)


async def test_no_victim_goes_for_a_pod_whose_quota_a_nominated_pod_will_take():
    nodes, herd_nodes, quotas = (
        Informer(None, ListOptions(kind)) for kind in (Node, HerdNode, ResourceQuota)
    )
    cache = SchedulerCache(GpuPodCache(None), nodes, herd_nodes)
    ledger = QuotaLedger(cache, quotas, herd_nodes)
    fill(herd_nodes, HerdNode(ObjectMeta("a"), HerdNodeSpec(), STATUS))
    fill(quotas, from_builtins(quota(gpumem=5000), ResourceQuota))
    first, second = (pod(nvidia(mem=3000), name=name) for name in ("first", "second"))
    cache.nominated.assume("a", PodAllocation.of(first, {"main": (GpuAssignment("gpu0"),)}, STATUS.gpus), 60)

    def may_preempt(asking):
        return not ledger.restrict(asking, parse_gpu_request(asking), with_nominees=True).quota_caps

    assert (may_preempt(first), may_preempt(second)) == (True, False)


def test_an_odd_amount_of_another_resource_does_not_void_a_quota():
    written = quota(gpumem=10)
    written["spec"]["hard"]["pods"] = "1e102"
    (limit,) = limits_by_namespace([from_builtins(written, ResourceQuota)]).popitem()[1]
    assert limit.hard == 10


@pytest.mark.parametrize(("annotations", "passes"), [({}, True), ({REGISTER: "[]"}, False)])
async def test_a_node_that_hamis_plugin_serves_takes_no_pod_that_the_plugin_would_reject(annotations, passes):
    nodes, herd_nodes = (Informer(None, ListOptions(kind)) for kind in (Node, HerdNode))
    cache = SchedulerCache(GpuPodCache(None), nodes, herd_nodes)
    fill(nodes, Node(ObjectMeta("a", annotations=annotations)))
    fill(herd_nodes, HerdNode(ObjectMeta("a"), HerdNodeSpec(fractional=True, served_by=("nvidia.com/gpu",))))
    assert (cache.decision("a", parse_gpu_request(pod(nvidia()))) is PASS) == passes
