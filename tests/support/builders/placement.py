"""A node on which pods are placed one after another."""

from gpuherd.placement.capacity import free_capacity
from gpuherd.placement.fit import fits, place, score
from gpuherd.placement.fit_table import FitTable
from gpuherd.placement.gas_labels import read_gas_policy
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.placement.reservations import resources_per_gpu
from tests.support.helpers import pod

POLICY = "telemetry.aware.scheduling.mine/"


def check_table(request, rooms, table=None):
    """Checks that a table of the rooms says nothing that `score` would not. Returns what it leaves open."""
    names = list(map(str, range(len(rooms))))
    if table is None:
        table = FitTable()
        for name, room in zip(names, rooms, strict=True):
            table.set_node(name, room)
    (results, unsettled), of_alike = table.score_nodes(request, names), {}
    for index, room in enumerate(rooms):
        expected = score(request, room)
        if index not in unsettled:
            assert results[index] == expected
        elif unsettled[index]:
            assert of_alike.setdefault(unsettled[index], expected) == expected
    return unsettled


class Node:
    def __init__(self, *gpus, policy="none", labels=None, unsized="Share"):
        self.unsized = unsized
        self.gpus, self.policy, self.held = gpus, policy, []
        self.labels = {key if "/" in key else POLICY + key: value for key, value in (labels or {}).items()}

    def room(self):
        return free_capacity(
            self.gpus, self.policy, self.unsized, read_gas_policy(self.labels, self.gpus), self.held
        )

    def add(self, *containers, **more):
        """`main=0 side=1:0+1`, or the reason."""
        demand = parse_gpu_request(pod(*containers, **more))
        found = place(demand, self.room())
        check_table(demand, [self.room()])
        if isinstance(found, str):
            assert score(demand, self.room()) == found
            return found
        assert fits(demand, self.room(), found)
        self.held.append(resources_per_gpu(demand.containers, found, self.gpus))
        return " ".join(
            f"{name}="
            + ",".join(f"{seat.gpu[3:]}:{'+'.join(map(str, seat.tiles))}".rstrip(":") for seat in seats)
            for name, seats in found.items()
        )
