"""The scorer, on informers that are filled by hand."""

import asyncio

from gpuherd.accounting.controller.pod_cache import GpuPodCache
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.apis.k8s.resource import DeviceClass
from gpuherd.extender.controller.cache import SchedulerCache
from gpuherd.extender.controller.fit_cache import FitCache
from gpuherd.extender.controller.scorer import Scorer
from gpuherd.kube.client import ListOptions
from gpuherd.kube.informer import Informer
from gpuherd.kube.manager import Manager
from gpuherd.util.codec import encode
from tests.support.helpers import I915, asking, pod


async def test_the_pods_of_the_first_list_are_in_the_mix():
    """Otherwise a restarted controller would pack as if no pod had ever been seen."""
    manager = Manager(None, ObjectMeta("lease"), ())
    nodes, herd_nodes, _ = (
        manager.add_informer(Informer(None, ListOptions(kind))) for kind in (Node, HerdNode, DeviceClass)
    )
    cache = SchedulerCache(GpuPodCache(None), nodes, herd_nodes)
    scorer = Scorer(manager, cache, FitCache(cache))
    listed = cache.pods._new_items()
    for name, node in (("runs", "a"), ("waits", "")):
        cache.pods._add_listed(encode(pod(asking(), name=name, nodeName=node)), listed)
    cache.pods._replace(listed, "1")

    running = asyncio.create_task(scorer._run())
    await asyncio.sleep(0)
    running.cancel()

    assert set(scorer._ranker._histories[I915].demands) == {"uid-runs", "uid-waits"}
