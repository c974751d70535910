"""Wires up the scheduler cache and, if the controller has ports for them, the extender and its webhook."""

import asyncio
import os
from functools import partial
from typing import TYPE_CHECKING

from gpuherd.accounting.controller.pod_cache import GpuPodCache
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.manifests import ResourceQuota
from gpuherd.extender.controller.cache import SchedulerCache
from gpuherd.extender.controller.certificates import CertificateReconciler
from gpuherd.extender.controller.handlers import Extender
from gpuherd.extender.controller.metrics import ExtenderMetrics
from gpuherd.extender.controller.quotas import QuotaLedger
from gpuherd.extender.controller.server import ExtenderPorts, ExtenderServer
from gpuherd.kube.client import ListOptions
from gpuherd.kube.informer import Informer
from gpuherd.kube.manager import Manager
from gpuherd.placement.hami_quotas import strip_quota

if TYPE_CHECKING:
    from gpuherd.extender.controller.fit_cache import FitCache


def setup(manager: Manager, pods: GpuPodCache, ports: ExtenderPorts, api_server: str) -> SchedulerCache:
    """Returns the cache of which pods hold what on each node, which other features read too."""
    nodes, herd_nodes = manager.informer(Node), manager.informer(HerdNode)
    cache = SchedulerCache(pods, nodes, herd_nodes)
    metrics = ExtenderMetrics()
    manager.add_metrics(metrics.metrics)

    async def fill_cache() -> None:
        for informer in (cache.pods, nodes, herd_nodes):
            await informer.synced.wait()
        cache.after_first_sync()
        if fits:
            await fits.precompute()

    manager.add_task("filling the scheduler cache", fill_cache)
    fits = None
    if ports:
        pods.needed.set()
        extender, fits = _build_extender(manager, cache, metrics)
        _serve(manager, extender, fits.warm, _build_server(manager, ports, api_server))
    return cache


def _build_extender(
    manager: Manager, cache: SchedulerCache, metrics: ExtenderMetrics
) -> tuple[Extender, "FitCache"]:
    # NumPy is loaded only now, since it takes memory. It would start a thread for each of the node's CPUs.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from gpuherd.extender.controller.fit_cache import FitCache
    from gpuherd.extender.controller.scorer import Scorer

    quotas = manager.add_informer(Informer(manager.client, ListOptions(ResourceQuota), transform=strip_quota))
    fits, ledger = FitCache(cache), QuotaLedger(cache, quotas, manager.informer(HerdNode))
    return Extender(manager, cache, fits, ledger, Scorer(manager, cache, fits), metrics), fits


def _build_server(manager: Manager, ports: ExtenderPorts, api_server: str) -> ExtenderServer:
    if not ports.use_secret:
        return ExtenderServer(ports, api_server, from_secret=lambda: None)
    certificates = CertificateReconciler(manager, with_webhook=bool(ports.webhook_address))
    server = ExtenderServer(ports, api_server, certificates.identity)
    certificates.secrets.add_handler(lambda _: server.changed.set())
    return server


def _serve(manager: Manager, extender: Extender, warm: asyncio.Event, server: ExtenderServer) -> None:
    def why_unready() -> str:
        return server.why_unready if warm.is_set() else "the extender is still reading the cluster's pods"

    async def until_warm() -> None:
        """A scheduler stalls until the extender answers, so the first pass over all nodes waits for that."""
        await warm.wait()

    manager.elector.identity += f"@{server.peer_address}"  # standbys read the leader's address in the Lease
    manager.add_server(partial(server.run, extender, manager.elector, warm))
    manager.add_readiness_check(why_unready)
    manager.before_leading(until_warm)
    manager.add_task("binding pods", extender.lead, leader_only=True)
