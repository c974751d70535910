"""The cache of the cluster's GPU pods, which are watched only once a feature needs them."""

import asyncio

from gpuherd.accounting.holders import strip_pod
from gpuherd.apis.k8s.core import UNENDED_PODS, Pod
from gpuherd.kube.client import Client, ListOptions
from gpuherd.kube.informer import Informer
from gpuherd.kube.manager import Manager
from gpuherd.util.compression import Compressor


class GpuPodCache:
    """An informer of the GPU pods that have not ended. It starts once a feature sets `needed`."""

    def __init__(self, client: Client) -> None:
        unended = ListOptions(Pod, fields=UNENDED_PODS)
        self.informer = Informer(
            client, unended, transform=strip_pod, compressor=Compressor(Pod), gradual=True
        )
        self.by_node = self.informer.add_index(lambda pod: [pod.spec.node_name])
        self.needed = asyncio.Event()

    async def run(self) -> None:
        await self.needed.wait()
        await self.informer.run()


def setup(manager: Manager) -> GpuPodCache:
    """Adds the cache of GPU pods, which the extender and the evictor share."""
    pods = GpuPodCache(manager.client)
    manager.add_task("watching pods", pods.run)
    return pods
