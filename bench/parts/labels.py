"""Labelling new nodes, from the creation of the first to the last label."""

import asyncio
import time

from bench.audit import Audit
from bench.figures import Figure
from bench.fleet import yardsticks
from bench.fleet.api import in_parallel
from bench.fleet.cluster import FIRST_LABEL, fleet_lab
from bench.options import Options
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.meta import ObjectMeta

_BUDGETS = {1000: 15}


def measure(options: Options) -> list[Figure]:
    return asyncio.run(_measure(options.nodes))


async def _measure(nodes: int) -> list[Figure]:
    async with fleet_lab(nodes, {}) as fleet:
        await fleet.idle()
        audit, before, began = Audit(fleet.lab), fleet.cpu_microseconds(), time.monotonic()
        await in_parallel(fleet.client.create(Node(ObjectMeta(name))) for name in fleet.names)
        await fleet.labelled(FIRST_LABEL)
        seconds = time.monotonic() - began
        spent = fleet.cpu_microseconds() - before
        patches = sum(request.writes and request.resource == "nodes" for request in audit.of("controller"))
        labels = len(fleet.lab.get(f"node/{fleet.names[0]}")["metadata"]["labels"])
        await fleet.stop_controller()
        labelling = Figure(
            "Labelling new nodes",
            seconds,
            "s",
            at_most=_BUDGETS.get(nodes),
            note=f"{labels} labels each",
            grows=True,
            yardstick=await yardsticks.patching(fleet),
        )
        processor_time = Figure(
            "Processor time for a node",
            spent.total() / 1000 / nodes,
            "ms",
            note=", ".join(f"{program} {amount / 1000 / nodes:.1f}" for program, amount in spent.items()),
        )
        return [labelling, processor_time, Figure("Patches of each Node", patches / nodes)]
