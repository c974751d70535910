"""Measures the extender against a real API server and scheduler: filter calls, and a burst of pods.

The nodes have no kubelet and no agent. Each has the report that an agent would make of eight simulated GPUs.
"""

import argparse
import asyncio
import http.client
import json
import random
import signal
import ssl
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from agent import megabytes

from gpuherd.cli.output import complain, print_table
from gpuherd.host.discovery import Discovery
from gpuherd.kube.client import Client, Selection
from gpuherd.kube.credentials import Credentials
from gpuherd.kube.informer import Informer
from gpuherd.kube.transport import Transport
from gpuherd.lab.cards import GIB, flex_170
from gpuherd.lab.control_plane import SCHEDULER_CLIENT, extender_entry, start_scheduler
from gpuherd.lab.hardware import Machine
from gpuherd.lab.lab import Lab, Plan
from gpuherd.model import resources
from gpuherd.model.api import HerdNode, PluginStatus
from gpuherd.model.core import Node, Pod
from gpuherd.pools.gpu_status import gpu_statuses
from gpuherd.pools.node_status import Findings, node_status
from gpuherd.sharing.annotations import PLACEMENT

GPU = "gpu.intel.com/i915"
BUSES = range(0x10, 0x18)
SHARES = 10
BURST = 1000
PODS_PER_NODE = 4
FILTER_BUDGET_MS = {1000: 4, 5000: 12}
BURST_BUDGET = 0.7
CALLS = 200
SETTLE = 5.0  # seconds for the controller to catch up, before anything is timed
PODS = "/api/v1/namespaces/default/pods"

Row = tuple[str, str, str]


def pod(name: str, *amounts: tuple[int, int], **spec: Any) -> dict[str, Any]:
    """One container for each pair of millicores and bytes."""
    limits = [
        {GPU: "1", resources.INTEL_MILLICORES: str(time), resources.INTEL_MEMORY: str(size)}
        for time, size in amounts
    ]
    containers = [
        {"name": f"c{number}", "image": "none", "resources": {"limits": one, "requests": one}}
        for number, one in enumerate(limits)
    ]
    return {"metadata": {"name": name, "namespace": "default"}, "spec": {"containers": containers, **spec}}


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


async def in_parallel(jobs: Iterable[Awaitable[object]]) -> None:
    async def work() -> None:
        for job in queue:
            await job

    queue = iter(jobs)
    await asyncio.gather(*(work() for _ in range(16)))


async def until(check: Callable[[], object]) -> None:
    async with asyncio.timeout(240):
        while not check():  # noqa: ASYNC110 - it sums over a cache
            await asyncio.sleep(0.2)


class Bench:
    def __init__(self, lab: Lab, client: Client, transport: Transport) -> None:
        self._lab = lab
        self._client = client
        self._transport = transport
        self._names: list[str] = []
        self._random = random.Random(1)
        machine = Machine(lab.dir / "machine")
        machine.plug(*(flex_170(f"0000:{bus:02x}:00.0") for bus in BUSES))
        self._inventory = Discovery(machine.tree.root).scan()

    async def send(self, method: str, path: str, body: object = None) -> None:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        async with self._transport.open(
            method, path, body=json.dumps(body).encode(), content_type=kind, seconds=600
        ) as response:
            await response.read()

    async def grow(self, size: int) -> None:
        complain(f"Growing the cluster to {size} nodes")
        new = [
            f"ip-10-{number // 256}-{number % 256}-17.eu-west-1.compute.internal"
            for number in range(len(self._names), size)
        ]
        self._names += new
        room = {"cpu": "64", "memory": "256Gi", "pods": "110"}
        status = {"capacity": room, "conditions": [{"type": "Ready", "status": "True"}]}
        nodes, reports = (
            Informer(self._client, Selection(kind), lambda _: None) for kind in (Node, HerdNode)
        )
        async with asyncio.TaskGroup() as tasks:
            watches = [tasks.create_task(informer.run()) for informer in (nodes, reports)]
            await in_parallel(
                self.send("POST", "/api/v1/nodes", {"metadata": {"name": name}, "status": status})
                for name in new
            )
            await until(lambda: len(reports.items) == len(nodes.items) == size)
            await in_parallel(
                self.send("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}}) for name in new
            )
            await in_parallel(self._report(reports.items[name]) for name in new)
            slots = {
                "status": {part: {GPU: str(SHARES * len(BUSES))} for part in ("capacity", "allocatable")}
            }
            await in_parallel(self.send("PATCH", f"/api/v1/nodes/{name}/status", slots) for name in new)
            await until(
                lambda: all(resources.MEMORY in node.status.allocatable for node in nodes.items.values())
            )
            for watch in watches:
                watch.cancel()

    async def _report(self, node: HerdNode) -> None:
        findings = Findings(
            plugin=PluginStatus("Fractional", (GPU,), vendors=("intel",)),
            plugin_gpus=gpu_statuses(node.spec, self._inventory, (), SHARES),
        )
        await self._client.update(
            node, {"/status": node_status(node, self._inventory, findings, datetime.now(UTC))}
        )

    async def burst(self, extenders: list[dict[str, Any]], backlog: bool, **settings: Any) -> float:
        """Pods a second, until the last is bound.

        The time runs from the first pod's creation. With a `backlog`, all are there before the
        scheduler starts, and it runs from the first bind: that leaves out the cost of creating them.
        """
        bound: dict[str, float] = {}
        selection = Selection(Pod, fields="spec.nodeName!=")
        pods = Informer(self._client, selection, lambda one: bound.setdefault(one.name, time.monotonic()))
        watch = asyncio.create_task(pods.run())
        creations = (
            self.send("POST", PODS, pod(f"burst-{number}", (250, 4 * GIB))) for number in range(BURST)
        )
        await self.send("POST", PODS, pod("first", (250, 4 * GIB)))  # bound once everything is up
        if backlog:
            await in_parallel(creations)
        start_scheduler(self._lab, extenders, **settings)
        await until(lambda: bound)
        began = min(bound.values()) if backlog else time.monotonic()
        await in_parallel(creations)
        await until(lambda: len(bound) > BURST)
        watch.cancel()
        self._lab.process("kube-scheduler").stop()
        placed = sum(PLACEMENT in one.metadata.annotations for one in pods.items.values())
        if placed != len(bound) * bool(extenders):
            raise SystemExit(f"{placed} pods have a placement")
        await self.send("DELETE", PODS, {"gracePeriodSeconds": 0})
        return BURST / (max(bound.values()) - began)

    async def bursts(self, rounds: int) -> list[Row]:
        """Alone means with no controller, and no admission policy on pods."""
        lab, rates = self._lab, {}
        binding = lab.get("validatingadmissionpolicybinding/gpuherd-placement")
        binding["metadata"] = {"name": "gpuherd-placement"}
        full = extender_entry(lab, lab.config.extender_port)
        gas = {key: value for key, value in full.items() if key not in ("prioritizeVerb", "preemptVerb")}
        setups = {
            "Burst, GAS's settings": (gas, False, {}),
            "Burst, the chart's settings": (full, False, {"percentageOfNodesToScore": 100}),
            "Backlog, GAS's settings": (gas, True, {}),
        }
        for number in range(rounds):
            for name, (entry, backlog, settings) in setups.items():
                complain(f"{name}: round {number + 1} of {rounds}")
                lab.process("controller").stop(signal.SIGTERM)
                lab.kubectl("delete", "validatingadmissionpolicybinding/gpuherd-placement")
                alone = await self.burst([], backlog, **settings)
                lab.apply(binding)
                lab.process("controller").start_again()
                await asyncio.sleep(SETTLE)
                rates.setdefault(name, []).append((alone, await self.burst([entry], backlog, **settings)))
        rows = []
        for name, pairs in rates.items():
            ratio = statistics.median(ours / alone for alone, ours in pairs)
            runs = ", ".join(f"{ours:.0f} of {alone:.0f}" for alone, ours in pairs)
            rows.append(
                (name, f"{ratio:.2f} ({runs} pods/s)", f"{BURST_BUDGET}: {verdict(ratio >= BURST_BUDGET)}")
            )
        return rows

    async def load(self, names: list[str]) -> None:
        """Pods of random sizes, so that no two nodes have the same room."""
        complain(f"Putting {PODS_PER_NODE} pods on each new node")

        def placed(name: str, number: int, bus: int) -> dict[str, Any]:
            made = pod(
                f"{name}-{number}",
                (self._random.randint(50, 950), self._random.randint(GIB, 15 * GIB)),
                nodeName=name,
            )
            seats = {"version": 1, "containers": {"c0": [{"gpu": f"gpu-0000-{bus:02x}-00-0"}]}}
            made["metadata"]["annotations"] = {PLACEMENT: json.dumps(seats)}
            return made

        await in_parallel(
            self.send("POST", PODS, placed(name, number, bus))
            for name in names
            for number, bus in enumerate(self._random.sample(BUSES, PODS_PER_NODE))
        )

    async def filters(self, size: int) -> list[Row]:
        await self.load(self._names[0 if size == 1000 else 1000 :])
        await asyncio.sleep(2 * SETTLE)
        shapes: dict[str, tuple[Callable[[int], list[tuple[int, int]]], bool]] = {
            "equal pods": (lambda _: [(500, 8 * GIB)], True),
            "each pod of a new size": (lambda call: [(300 + call, 8 * GIB + call)], True),
            "a new size that fits nowhere": (lambda call: [(500, 17 * GIB + call * GIB)], False),
            "a new size, two containers": (lambda call: [(300 + call, 8 * GIB), (100, GIB + call)], True),
        }
        rows = []
        for name, (amounts, fits) in shapes.items():
            times = sorted(self._time_calls([pod("asking", *amounts(call)) for call in range(CALLS)], fits))
            median, budget = times[CALLS // 2], FILTER_BUDGET_MS[size]
            result = f"{median:.1f} ms (p95 {times[CALLS * 95 // 100]:.1f})"
            rows.append(
                (f"Filter, {size} nodes, {name}", result, f"{budget} ms: {verdict(median <= budget)}")
            )
        peak = megabytes(self._lab.process("controller").pid, "VmHWM")
        return [
            *rows,
            (f"Controller memory, peak, {size} nodes and {size * PODS_PER_NODE} pods", f"{peak:.0f} MB", ""),
        ]

    def _time_calls(self, pods: list[dict[str, Any]], fits: bool) -> list[float]:
        """From sending the request to having all of the answer, on one connection."""
        authority = self._lab.authority
        tls = ssl.create_default_context(cafile=authority.certificate)
        tls.load_cert_chain(authority.issue(SCHEDULER_CLIENT))
        connection = http.client.HTTPSConnection("127.0.0.1", self._lab.config.extender_port, context=tls)
        times = []
        for one in pods:
            body = json.dumps({"Pod": one, "NodeNames": self._names}, separators=(",", ":")).encode()
            began = time.perf_counter()
            connection.request("POST", "/scheduler/filter", body, {"Content-Type": "application/json"})
            answer = connection.getresponse().read()
            times.append(1000 * (time.perf_counter() - began))
            if len(json.loads(answer)["NodeNames"]) != len(self._names) * fits:
                raise SystemExit(f"unexpected answer: {answer[-300:]!r}")
        connection.close()
        return times


async def measure(lab: Lab, rounds: int, largest: int) -> list[Row]:
    credentials = Credentials.find(str(lab.kubeconfig))
    transport = Transport(credentials, "bench")
    lab.process("kube-scheduler").stop()
    async with Client(credentials, "bench") as client:
        bench = Bench(lab, client, transport)
        await bench.grow(1000)
        rows = await bench.bursts(rounds) + await bench.filters(1000)
        if largest > 1000:
            await bench.grow(largest)
            rows += await bench.filters(largest)
    await transport.close()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how often each burst is run")
    parser.add_argument(
        "--nodes", type=int, choices=FILTER_BUDGET_MS, default=5000, help="the largest cluster"
    )
    flags = parser.parse_args()
    pool = {"mode": "DevicePlugin", "fractional": True}
    plan = Plan(nodes={}, kubelets=False, dra_gates=False, max_shares=SHARES, pool=pool, extender=True)
    with tempfile.TemporaryDirectory() as folder, Lab.temporary(Path(folder, "lab"), plan, complain) as lab:
        print_table([("MEASURE", "RESULT", "TARGET"), *asyncio.run(measure(lab, flags.rounds, flags.nodes))])


if __name__ == "__main__":
    main()
