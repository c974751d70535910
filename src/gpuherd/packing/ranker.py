"""Orders the nodes for a pod by how much GPU capacity it would make useless on each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import le
from typing import NamedTuple

import numpy as np

from gpuherd.apis.gpuherd.placement import GpuReservation, GpuReservations
from gpuherd.packing.demand import Demand, HostAmounts
from gpuherd.packing.mix import Floats, PodMix
from gpuherd.packing.table import GpuTable, Rows
from gpuherd.placement.capacity import GpuCapacity
from gpuherd.vendors.resources import MILLICORES_PER_GPU

REMEMBERED_PODS = 4096  # for each resource
_NEWS_FOR_A_NEW_MIX = 0.1  # of the remembered pods
_NARROWEST_TABLE = 8
_SAME_COST = 1e-6
_UNCONNECTED = 1e6  # counts more than any capacity
_MOST_UNSERVED_RESOURCES = 64  # a tenant can make up any number of names
_NO_PODS = PodMix((), 1)

_TableKey = tuple[str, int]  # the resource and the width


class NodeRoom(NamedTuple):
    """What a node has free."""

    gpus: Sequence[GpuCapacity]
    free: HostAmounts
    allocatable: HostAmounts
    first_fit: bool = False  # the scheduler chooses the GPUs, and takes the first that fit
    unscored: HostAmounts = HostAmounts()  # of pods with no GPU, for which the extender was not asked


class _History:
    """The latest pods that have asked for one resource."""

    def __init__(self) -> None:
        self.demands: dict[str, Demand] = {}  # by UID, the oldest first
        self.news = 0  # the pods that the mix does not have yet
        self.mix = _NO_PODS
        self.gpu: GpuCapacity | None = None  # one of the resource's, for its pool's rule on unsized pods


class Ranker:
    """Keeps each node's free capacity, and learns from the pods that it is shown which capacity is of use."""

    def __init__(self) -> None:
        self._histories: dict[str, _History] = defaultdict(_History)
        self._tables: dict[_TableKey, GpuTable] = {}
        self._numbers: dict[str, int] = {}  # of the nodes
        self._unused_numbers: list[int] = []
        self._tables_of: dict[str, set[_TableKey]] = {}
        self._loads: dict[str, tuple[int, ...]] = {}  # by node: the unscored amounts, and then all requested
        self._largest = [0, 0, 0, 0]  # the most GPUs, memory of a GPU, CPU and memory that any node has had

    def __contains__(self, node: str) -> bool:
        return node in self._numbers

    def observe(self, uid: str, resource: str, demand: Demand) -> None:
        """Adds a pod to the mix, whether it runs or waits. The same pod may be shown many times."""
        if resource not in self._histories and len(self._histories) >= _MOST_UNSERVED_RESOURCES:
            return  # `set_node` adds every resource that a node has
        history = self._histories[resource]
        if uid not in history.demands:
            history.demands[uid] = demand
            history.news += 1
            if len(history.demands) > REMEMBERED_PODS:
                del history.demands[next(iter(history.demands))]

    def set_node(self, name: str, room: NodeRoom | None) -> None:
        """Stores what the node has free, or forgets the node."""
        by_resource = defaultdict(list)
        for gpu in room.gpus if room else ():
            if resource := gpu.status.resource or gpu.status.plugin_resource:
                by_resource[resource].append(gpu)
        # Nodes with many partitions get tables of their own, or every node's row would be as long as theirs.
        rows = {
            (resource, max(_NARROWEST_TABLE, 1 << (len(gpus) - 1).bit_length())): gpus
            for resource, gpus in by_resource.items()
        }
        for key in self._tables_of.pop(name, set()) - rows.keys():
            self._tables[key].remove_node(name)
        if name in self._numbers:
            del self._loads[name]
            self._unused_numbers.append(self._numbers.pop(name))
        if not (room and rows):
            return
        number = self._unused_numbers.pop() if self._unused_numbers else len(self._numbers)
        self._numbers[name], self._tables_of[name] = number, set(rows)
        sizes = len(room.gpus), max(gpu.total.memory for gpu in room.gpus), *room.allocatable
        self._largest = list(map(max, self._largest, sizes))
        self._loads[name] = *room.unscored, *room.allocatable.less(room.free)
        for (resource, width), own in rows.items():
            self._histories[resource].gpu = own[0]
            if (resource, width) not in self._tables:
                self._tables[resource, width] = GpuTable(width, self._histories[resource].mix)
            self._tables[resource, width].set_node(name, number, own, room.free, first_fit=room.first_fit)

    def costs(self, demand: Demand, resource: str | None, nodes: Sequence[str]) -> Floats:
        """Returns the pod's cost on each node, lower being better. `resource` is None if any GPU may do.

        It is infinite where a pod with GPUs seems not to fit, and on an unknown node. There a pod without
        GPUs costs nothing.
        """
        numbers = np.fromiter(map(self._numbers.get, nodes, repeat(-1)), np.intp, len(nodes))
        # Both arrays end in one more entry, which the number -1 selects.
        size = len(self._numbers) + len(self._unused_numbers) + 1
        by_number, is_asked = np.full(size, np.inf if demand.gpus else 0.0), np.zeros(size, bool)
        is_asked[numbers] = True
        is_asked[-1] = False
        for table in self._tables_for(resource):
            in_table = table.node_numbers
            rows = np.flatnonzero(is_asked[in_table])
            if len(rows):
                costs, places = _costs_in(table, demand, rows), in_table[rows]
                combine = np.minimum if demand.gpus else np.add
                by_number[places] = combine(by_number[places], costs)
        return by_number[numbers]

    def best_gpus(self, demand: Demand, resource: str | None, node: str) -> list[str]:
        """Returns the node's GPUs that cost the least, with any more that are as good as the last one."""
        own = [self._tables[key] for key in self._tables_of.get(node, ())]
        if not (tables := [table for table in self._tables_for(resource) if table in own]):
            return []
        table = tables[0]
        if len(tables) > 1:
            table = min(tables, key=lambda one: one.costs(demand, np.array([one.row_of(node)]))[0])
        values = table.gpu_order(demand, table.row_of(node))
        order = values.argsort(kind="stable")
        if demand.gpus > len(order) or (last := values[order[demand.gpus - 1]]) == np.inf:
            return []
        statuses = table.statuses(table.row_of(node))
        return [statuses[gpu].name for gpu in order[values[order] <= last + _SAME_COST].tolist()]

    def reservations(
        self, demand: Demand, resource: str | None, node: str, best: list[str]
    ) -> GpuReservations:
        """Returns what the pod is likely to hold on the node, given its `best_gpus` there."""
        example = self._histories[resource].gpu if resource in self._histories else None
        statuses = {
            status.name: status
            for table in map(self._tables.__getitem__, self._tables_of.get(node, ()))
            for status in table.statuses(table.row_of(node))
        }
        return {
            name: GpuReservation(
                shares=1,
                memory=demand.memory + (statuses[name].memory_bytes or 0) * demand.memory_percent // 100,
                millicores=demand.millicores,
                whole=demand.takes_whole(example) if example else demand.whole,
            )
            for name in best[: demand.gpus]
        }

    def _tables_for(self, resource: str | None) -> Iterator[GpuTable]:
        """Yields the tables of one resource or of all, with mixes that are recent enough."""
        for name, history in self._histories.items():
            if resource not in (None, name):
                continue
            tables = [table for (own, _), table in self._tables.items() if own == name]
            if tables and history.news > _NEWS_FOR_A_NEW_MIX * len(history.demands):
                history.news, history.mix = 0, self._mix_of(history, tables)
                for table in tables:
                    table.set_mix(history.mix)
            yield from tables

    def _mix_of(self, history: _History, tables: Sequence[GpuTable]) -> PodMix:
        # One mistyped request would otherwise outweigh thousands of pods.
        limits = MILLICORES_PER_GPU, 100, *self._largest
        possible = [
            one._replace(whole=True) if one.unsized and history.gpu and one.takes_whole(history.gpu) else one
            for one in history.demands.values()
            if all(map(le, (one.millicores, one.memory_percent, one.gpus, one.memory, *one.host), limits))
        ]
        sizes = np.concatenate([table.memory_sizes() for table in tables])
        unscored, requested = np.array(list(self._loads.values()), float).reshape(-1, 2, 2).sum(0)
        return PodMix(possible, sizes.mean() if len(sizes) else 1, unscored / np.maximum(1, requested))


def _costs_in(table: GpuTable, demand: Demand, rows: Rows) -> Floats:
    costs = table.costs(demand, rows)
    if demand.gpus > 1 and len(fitting := np.flatnonzero(np.isfinite(costs))):
        costs[fitting] += _UNCONNECTED * (1 - table.connectivity(rows[fitting], demand.gpus))
    return costs
