"""A fleet in mode DRA with onFault Evict, where the controller keeps claims too, and one pod has to wait."""

import asyncio
import time

from bench.audit import Audit
from bench.figures import Figure
from bench.fleet import phases
from bench.fleet.api import until
from bench.fleet.cluster import Fleet, fleet_lab
from bench.fleet.objects import pod_and_claim, too_large
from bench.labs import stored_kilobytes
from bench.options import Options
from bench.processes import children, peak_megabytes, pid_of
from gpuherd.apis.k8s.resource import DRIVER
from gpuherd.cli.output import print_error


def measure(options: Options) -> list[Figure]:
    return asyncio.run(_measure(options))


async def _measure(options: Options) -> list[Figure]:
    async with fleet_lab(options.nodes, {"onFault": "Evict"}) as fleet:
        since_start = Audit(fleet.lab)
        await phases.populate(fleet, pod_and_claim)
        return [
            *await phases.cold_start(fleet),
            _slice_size(fleet),
            *await phases.restart(fleet),
            *await phases.rest(fleet, options.rest, since_start),
            *await phases.reconnect(fleet),
            *await _explain(fleet),
            *await phases.delete_nodes(fleet),
            phases.memory(fleet),
        ]


def _slice_size(fleet: Fleet) -> Figure:
    size = stored_kilobytes(fleet.lab, f"resourceslice/{fleet.names[0]}-{DRIVER}-0")
    return Figure("ResourceSlice as JSON", size, "KB", note="with the 32 placeholders of Kubernetes 1.34")


async def _explain(fleet: Fleet) -> list[Figure]:
    """Measures a waiting pod's first Event. The explainer starts after 5 s, and must read the cluster."""
    print_error("Explaining a pod")
    audit, began = Audit(fleet.lab), time.monotonic()
    fleet.lab.apply(*too_large())

    def has_event() -> bool:
        if "the explainer is down" in (log := fleet.controller.log.read_text()):
            raise SystemExit(log[-1000:])
        return any(request.resource == "events" and request.writes for request in audit.of("controller"))

    await until("the pod's Event", has_event)
    seconds = time.monotonic() - began
    (explainer,) = children(pid_of(fleet.controller), "gpuherd.explain.worker")
    helpers = sum(map(peak_megabytes, children(explainer)))
    return [
        Figure("First Event on a waiting pod", seconds, "s", grows=True),
        Figure("Explainer memory, peak", peak_megabytes(explainer), "MB", grows=True),
        Figure("Its process for CEL, peak", helpers, "MB"),
    ]
