"""Summing the nodes' reports up in each pool's status."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from gpuherd.apis.gpuherd.conditions import MISSING_PERMISSION, READY
from gpuherd.apis.gpuherd.gpu_pool import GpuPool, GpuPoolStatus
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.meta import Condition, condition
from gpuherd.kube.manager import Manager
from gpuherd.pools.membership import force_observe_mode, matching_pools
from gpuherd.pools.status import PoolNode, pool_status, with_condition, without_agent

_STATUS_PAUSE = 1.0  # gathers a burst of node reports into one write
_STATUS_NODES_PER_SECOND = 1000  # a pass reads every node, so a larger fleet gets fewer

ConditionSource = Callable[[GpuPool, Sequence[PoolNode]], Iterable[Condition]]
StatusHandler = Callable[[GpuPool, GpuPoolStatus, Sequence[PoolNode]], Awaitable[None]]


class PoolStatusReconciler:
    """Writes the status of every pool in one pass over the nodes.

    A feature adds its own conditions through `condition_sources`, and calls `enqueue` when they change.
    """

    def __init__(self, manager: Manager, *, observe_only: bool) -> None:
        self.condition_sources: list[ConditionSource] = []
        self.status_handlers: list[StatusHandler] = []  # each is awaited once a pool's status is written
        self._queue = manager.add_reconciler("pool", self._report_pools)
        self._refusal_queue = manager.add_reconciler("pool", self._report_refusal, leader_only=False)
        self._client = manager.client
        self._nodes = manager.informer(Node)
        self._herd_nodes = manager.informer(HerdNode)
        self._pools = manager.informer(GpuPool)
        self._leader_client = manager.leader_client
        self._observe_only = observe_only
        self._refusals: list[Condition] = []
        # A pass reads only a Node's labels, and in a burst of pods its annotations change all the time.
        self._nodes.on_change_of(lambda node: node.metadata.labels, lambda _: self.enqueue())
        for informer in (self._herd_nodes, self._pools):
            informer.add_handler(lambda _: self.enqueue())
        manager.permission_handlers.append(self._permissions_checked)

    def enqueue(self) -> None:
        """Schedules a pass over all pools."""
        self._queue.add("statuses")

    def _permissions_checked(self, text: str) -> None:
        """Records the result of a permission check. `text` names the missing permissions, if any."""
        self._refusals = []
        if text:
            self._refusals.append(condition(READY, False, MISSING_PERMISSION, f"the controller's {text}"))
        self.enqueue()
        self._refusal_queue.add("statuses")

    async def _report_pools(self, _: str) -> None:
        pools = list(self._pools.items.values())
        if self._observe_only:
            pools = [replace(pool, spec=force_observe_mode(pool.spec)) for pool in pools]
        members: dict[str, list[PoolNode]] = defaultdict(list)
        for name, node in self._nodes.items.items():
            herd_node = self._herd_nodes.items.get(name)
            pool_names = tuple(sorted(pool.name for pool in matching_pools(node, pools, herd_node)))
            for pool_name in pool_names:
                members[pool_name].append(PoolNode(name, herd_node, pool_names))
        agentless = without_agent({name: self._herd_nodes.items.get(name) for name in self._nodes.items})
        for pool in pools:
            extra_conditions: list[Condition] = []
            for source in self.condition_sources:
                extra_conditions += source(pool, members[pool.name])
            status = pool_status(
                pool, members[pool.name], datetime.now(UTC), extra_conditions + self._refusals, agentless
            )
            if status != pool.status:
                self._pools.store_write(await self._leader_client().json_patch(pool, {"/status": status}))
            for handler in self.status_handlers:
                await handler(pool, status, members[pool.name])
        await asyncio.sleep(max(_STATUS_PAUSE, len(self._nodes.items) / _STATUS_NODES_PER_SECOND))

    async def _report_refusal(self, _: str) -> None:
        """Reports the controller's missing permissions in each pool's Ready condition.

        This is the only write that needs no Lease, since the right to take the Lease may be what is missing.
        """
        for refusal in self._refusals:
            for pool in list(self._pools.items.values()):
                if (status := with_condition(pool, refusal, datetime.now(UTC))) != pool.status:
                    self._pools.store_write(await self._client.json_patch(pool, {"/status": status}))
