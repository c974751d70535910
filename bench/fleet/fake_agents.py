"""Stands in for the agents of the nodes that run none."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime

from msgspec.structs import replace

from bench.fleet.machine import CopiedFeatures, TemplateMachine
from bench.fleet.objects import SHARES, shares_on
from gpuherd.agent.status import AgentState, build_status
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeStatus, PluginStatus
from gpuherd.apis.k8s.core import Node
from gpuherd.kube.client import Client, ListOptions
from gpuherd.kube.errors import ApiError
from gpuherd.kube.informer import Informer
from gpuherd.kube.workqueue import WorkQueue
from gpuherd.pools.gpu_status import gpu_statuses

_WORKERS = 8


class FakeAgents:
    """Writes the status that each node's agent would write, from one shared watch."""

    def __init__(self, client: Client, machine: TemplateMachine) -> None:
        self.with_pods = False
        self.with_agents: Collection[str] = ()  # the nodes that report for themselves
        self.herd_nodes = Informer(client, ListOptions(HerdNode), self._changed, transform=_without_details)
        self._with_slots: set[str] = set()
        self._client = client
        self._machine = machine
        self._queue = WorkQueue("reporting for node", self._reconcile)

    async def run(self) -> None:
        await asyncio.gather(self.herd_nodes.run(), *(self._queue.work() for _ in range(_WORKERS)))

    def _changed(self, node: HerdNode) -> None:
        if node.name not in self.with_agents or self._lacks_slots(node):
            self._queue.add(node.name)

    def _lacks_slots(self, node: HerdNode) -> bool:
        return self.with_pods and node.spec.fractional and node.name not in self._with_slots

    async def _count_slots(self, name: str) -> None:
        """Writes what the node's kubelet would. Without that, the controller takes the agent for silent."""
        gpus = self._machine.inventory(name).gpus
        slots = {gpus[0].plugin.resource: str(SHARES * len(gpus))}
        with suppress(ApiError):  # the benchmark deletes some nodes
            node = await self._client.get(Node, name)
            await self._client.merge_patch_status(node, {"status": {"capacity": slots, "allocatable": slots}})
            self._with_slots.add(name)

    async def _reconcile(self, name: str) -> None:
        if not (node := self.herd_nodes.items.get(name)):
            return
        if name not in self.with_agents and not node.current:
            node = await self._report(node)
        # In the same turn: in a large fleet, a second one would come much later than a kubelet's update.
        if node.status.conditions and self._lacks_slots(node):
            await self._count_slots(name)

    async def _report(self, node: HerdNode) -> HerdNode:
        name = node.name
        inventory, state = self._machine.inventory(name), AgentState()
        if node.spec.fractional:
            gpus = gpu_statuses(node.spec, inventory, (), node.spec.max_shares)
            records = tuple(share.record for share in shares_on(name, inventory)) if self.with_pods else ()
            plugin = PluginStatus(
                "Fractional", (gpus[0].resource,), vendors=inventory.vendors, placements=records
            )
            state = AgentState(plugin=plugin, plugin_gpus=gpus)
        status = build_status(node, inventory, state, datetime.now(UTC))
        status = replace(status, features=CopiedFeatures(self._machine, name).report(node, inventory))
        return self.herd_nodes.store_write(await self._client.json_patch(node, {"/status": status}))


def _without_details(node: HerdNode) -> HerdNode:
    return replace(
        node, status=HerdNodeStatus(node.status.observed_generation, conditions=node.status.conditions)
    )
