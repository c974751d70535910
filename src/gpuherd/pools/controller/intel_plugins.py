"""Keeping a pool for each of Intel's GpuDevicePlugin objects, and reporting back on it."""

import logging
import time
from collections.abc import Sequence

from gpuherd.apis.external.intel import GpuDevicePlugin
from gpuherd.apis.gpuherd.gpu_pool import GpuPool, GpuPoolStatus
from gpuherd.apis.gpuherd.herd_node import Mode
from gpuherd.apis.gpuherd.names import MADE_BY_CONTROLLER
from gpuherd.apis.k8s.meta import Condition, ObjectMeta
from gpuherd.kube.client import ListOptions
from gpuherd.kube.informer import Informer
from gpuherd.kube.manager import Manager
from gpuherd.pools.controller.status_reconciler import PoolStatusReconciler
from gpuherd.pools.intel_plugin import POOL_PREFIX, left_out, plugin_status, read_plugin
from gpuherd.pools.status import PoolNode
from gpuherd.util.codec import to_builtins

log = logging.getLogger(__name__)

_RECHECK_CRD = 20.0
_YIELD_SECONDS = 300.0


class GpuDevicePluginReconciler:
    """Keeps one pool for each GpuDevicePlugin. That object owns its pool, so deleting it removes both."""

    def __init__(self, manager: Manager, mode: Mode) -> None:
        self._queue = manager.add_reconciler("GpuDevicePlugin", self._reconcile)
        self.informer = manager.add_informer(
            Informer(manager.client, ListOptions(GpuDevicePlugin), recheck_absent=_RECHECK_CRD)
        )
        self._leader_client = manager.leader_client
        self._pools = manager.informer(GpuPool)
        self._mode = mode
        self._yield_until: dict[str, float] = {}
        self.informer.add_handler(lambda plugin: self._queue.add(plugin.name))
        self._pools.add_handler(self._pool_changed)

    def _pool_changed(self, pool: GpuPool) -> None:
        if pool.name.startswith(POOL_PREFIX):
            self._queue.add(pool.name.removeprefix(POOL_PREFIX))

    def conditions(self, pool: GpuPool, members: Sequence[PoolNode]) -> list[Condition]:
        """Returns the extra conditions of a pool that was made from a GpuDevicePlugin."""
        plugin = self._source(pool)
        return [*read_plugin(plugin, self._mode, pool.spec).conditions, *left_out(members)] if plugin else []

    async def report(self, pool: GpuPool, status: GpuPoolStatus, members: Sequence[PoolNode]) -> None:
        """Copies the pool's status to the GpuDevicePlugin that owns the pool, if there is one."""
        plugin = self._source(pool)
        wanted = plugin_status(status, members)
        if not (plugin and wanted) or to_builtins(wanted) == plugin.status:
            return
        if plugin.has_daemon_set and time.monotonic() < self._yield_until.get(plugin.name, 0.0):
            return  # Intel's operator has overwritten the status, and would do so again at once
        self.informer.store_write(await self._leader_client().json_patch(plugin, {"/status": wanted}))
        self._yield_until[plugin.name] = time.monotonic() + _YIELD_SECONDS

    def _source(self, pool: GpuPool) -> GpuDevicePlugin | None:
        plugin = self.informer.items.get(pool.name.removeprefix(POOL_PREFIX))
        return plugin if plugin and plugin.as_owner() in pool.metadata.owner_references else None

    async def _reconcile(self, name: str) -> None:
        plugin, present = self.informer.items.get(name), self._pools.items.get(POOL_PREFIX + name)
        if plugin is None or plugin.metadata.deletion_timestamp:
            return
        if present and not self._source(present):
            log.warning("GpuDevicePlugin %s is not served: pool %s is someone else's", name, present.name)
            return
        spec, conditions = read_plugin(plugin, self._mode, present.spec if present else None)
        if present is None:
            metadata = ObjectMeta(
                POOL_PREFIX + name, labels=MADE_BY_CONTROLLER, owner_references=(plugin.as_owner(),)
            )
            written = await self._leader_client().create(GpuPool(metadata=metadata, spec=spec))
        elif present.spec != spec:
            written = await self._leader_client().json_patch(present, {"/spec": spec})
        else:
            return
        self._pools.store_write(written)
        log.info("GpuDevicePlugin %s is served as pool %s", name, written.name)
        for condition in conditions:
            if condition.message:
                log.warning("pool %s: %s", written.name, condition.message)


def setup(manager: Manager, statuses: PoolStatusReconciler, mode: Mode, *, observe_only: bool) -> None:
    """Sets the controller up to serve each GpuDevicePlugin as a pool of this mode."""
    plugins = GpuDevicePluginReconciler(manager, mode)
    plugins.informer.add_handler(lambda _: statuses.enqueue())
    statuses.condition_sources.append(plugins.conditions)
    if not observe_only:
        statuses.status_handlers.append(plugins.report)

    async def warn_without_crd() -> None:
        await plugins.informer.synced.wait()
        if not plugins.informer.served:
            log.warning("the cluster has no GpuDevicePlugin CRD; see gpuDevicePlugins.installCRD")

    manager.add_task("looking for the GpuDevicePlugin CRD", warn_without_crd)
