"""The extender's results for a list of nodes, on informers that are filled by hand."""

import asyncio
from unittest.mock import patch

from gpuherd.accounting.controller.pod_cache import GpuPodCache
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec, HerdNodeStatus, PluginStatus
from gpuherd.apis.gpuherd.placement import GpuAssignment
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.extender.controller.cache import SchedulerCache
from gpuherd.extender.controller.fit_cache import FitCache
from gpuherd.kube.client import ListOptions
from gpuherd.kube.informer import Informer
from gpuherd.placement.node_allocations import PodAllocation
from gpuherd.placement.request_parsing import parse_gpu_request
from tests.support.helpers import GIB, asking, card, pod

SETTINGS = HerdNodeSpec(mode="DevicePlugin", fractional=True, max_shares=10)
STATUS = HerdNodeStatus(gpus=(card(0), card(1)), device_plugin=PluginStatus(slots="Fractional"))
# Only a search finds that two of these share a GPU.
HARD = pod(*(asking(name, memory=6 * GIB) for name in "abc"), name="hard")


class Cluster:
    def __init__(self, *names):
        nodes, self.herd_nodes = (Informer(None, ListOptions(kind)) for kind in (Node, HerdNode))
        self.cache = SchedulerCache(GpuPodCache(None), nodes, self.herd_nodes)
        self.fits = FitCache(self.cache)
        self.set_nodes(dict.fromkeys(names, STATUS))

    def set_nodes(self, statuses):
        listed = {name: HerdNode(ObjectMeta(name), SETTINGS, status) for name, status in statuses.items()}
        self.herd_nodes._replace(listed, "1")

    def ask(self, asker, *names):
        return self.fits.score_nodes(asker, parse_gpu_request(asker), list(names))

    def passed(self, asker, *names):
        results = self.ask(asker, *names).results
        return [name for name, result in zip(names, results, strict=True) if isinstance(result, int)]


def on_first_gpu(holder):
    return PodAllocation.of(holder, {"main": (GpuAssignment("gpu0"),)}, STATUS.gpus)


async def test_once_it_is_warm_the_first_call_computes_no_capacity():
    names = [f"node-{number}" for number in range(50)]
    cluster = Cluster(*names)
    warming = asyncio.create_task(cluster.fits.precompute())
    await cluster.fits.warm.wait()
    warming.cancel()
    with patch.object(cluster.cache, "allocations") as allocations:
        assert cluster.passed(pod(asking()), *names) == names
    assert not allocations.called


def test_a_search_that_runs_out_of_time_says_so_but_a_lack_of_room_does_not():
    cluster = Cluster("a")
    with patch("gpuherd.extender.controller.fit_cache._deadline", return_value=lambda _: False):
        late, full = (cluster.ask(asker, "a", "unknown") for asker in (HARD, pod(asking(gpus=3))))
    assert (late.out_of_time, "ran out of time" in late.results[0]) == (True, True)
    assert (full.out_of_time, "fewer than 3 GPUs" in full.results[0]) == (False, True)
    assert cluster.passed(HARD, "a", "unknown") == ["a"]


async def test_results_follow_binds_and_the_nodes_reports():
    cluster, wide = Cluster("a", "b"), pod(asking(gpus=2, memory=12 * GIB))

    def passed():
        assert cluster.passed(HARD, *"abc") == cluster.passed(wide, *"abc")
        return cluster.passed(wide, *"abc")

    assert passed() == ["a", "b"]
    cluster.cache.binding.assume("a", on_first_gpu(pod(asking(memory=12 * GIB), name="holder")), 60)
    assert passed() == ["b"]
    cluster.set_nodes({"a": STATUS, "b": HerdNodeStatus(), "c": STATUS})
    assert passed() == ["c"]
    cluster.cache.binding.forget("uid-holder")
    cluster.set_nodes({"a": STATUS, "b": STATUS})
    assert passed() == ["a", "b"]


async def test_kept_room_counts_against_neither_its_own_pod_nor_a_higher_priority():
    def large(name, priority):
        return pod(asking(gpus=2, memory=24 * GIB), name=name, priority=priority)

    cluster = Cluster("a", "b")
    cluster.cache.nominated.assume("a", on_first_gpu(large("nominee", 5)), 60)
    cluster.cache.binding.assume("b", on_first_gpu(large("retried", 0)), 60)
    askers = large("other", 5), large("nominee", 5), large("urgent", 6), large("retried", 0)
    assert [cluster.passed(asker, "a", "b") for asker in askers] == [[], ["a"], ["a"], ["b"]]
