"""Measures labelling against a real API server: 1,000 new nodes, a new rule, and a restart.

The nodes have no kubelet and no agent. This program answers for them, with this machine's features and
eight simulated GPUs. Each has its own name among the features, so that no two are equal.
"""

import asyncio
import json
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from agent import EXAMPLE_RULE, megabytes
from extender import Row, in_parallel, until, verdict
from msgspec.structs import replace

from gpuherd.cli.output import complain, print_table
from gpuherd.host.discovery import Discovery
from gpuherd.host.features import child
from gpuherd.kube.client import Client, Selection
from gpuherd.kube.credentials import Credentials
from gpuherd.kube.informer import Informer
from gpuherd.lab.cards import a100
from gpuherd.lab.hardware import Machine
from gpuherd.lab.lab import Lab, Plan
from gpuherd.labels.reports import gpu_sources
from gpuherd.model.api import HerdNode
from gpuherd.model.codec import encode
from gpuherd.model.core import Node
from gpuherd.model.features import FeatureReport, Features, SourceReport, digest
from gpuherd.model.meta import ObjectMeta
from gpuherd.model.nfd import API_VERSION
from gpuherd.pools.node_status import Findings, node_status

NODES = 1000
BUDGET_SECONDS, BUDGET_MB, BUDGET_KB = 25, 150, 12
SETTLE = 5.0  # seconds in which a restarted controller would write


def rule(name: str, feature: str, element: str) -> dict[str, object]:
    """It copies one element into a label, through a template."""
    term = {"feature": feature, "matchExpressions": {element: {"op": "Exists"}}}
    template = f"example.com/{name}={{{{ (index .{feature} 0).Value }}}}"
    spec = {"rules": [{"name": name, "labelsTemplate": template, "matchFeatures": [term]}]}
    return {"apiVersion": API_VERSION, "kind": "NodeFeatureRule", "metadata": {"name": name}, "spec": spec}


class Fleet:
    def __init__(self, lab: Lab, client: Client) -> None:
        self._lab = lab
        self._client = client
        self._due: asyncio.Queue[str] = asyncio.Queue()
        self._answered: dict[str, int] = {}
        self._sources: dict[str, dict[str, SourceReport]] = {}
        self.nodes = Informer(client, Selection(Node), lambda _: None)
        self.reports = Informer(client, Selection(HerdNode), lambda one: self._due.put_nowait(one.name))
        machine = Machine(lab.dir / "machine")
        machine.plug(*(a100(f"0000:1{bus}:00.0") for bus in range(8)))
        self._inventory = Discovery(machine.tree.root).scan()

    async def answer(self) -> None:
        while True:
            name = await self._due.get()
            node = self.reports.items[name]
            if self._answered.get(node.name) != node.metadata.generation:
                self._answered[node.name] = node.metadata.generation
                status = node_status(node, self._inventory, Findings(), datetime.now(UTC))
                await self._client.update(node, {"/status": replace(status, features=self._features(node))})

    def _features(self, node: HerdNode) -> FeatureReport:
        if (asked := digest(node.spec.features)) not in self._sources:
            self._sources[asked] = child.main("/", "", "", encode(node.spec.features)).sources
        sources = self._sources[asked] | gpu_sources(self._inventory, node.spec, "", {})
        gpus = ({"class": "0302", "vendor": "10de", "device": "20b0"},) * len(self._inventory.gpus)
        sources["pci"] = SourceReport(features=Features(instances={"pci.device": gpus}))
        named = Features(attributes={"system.name": {"nodename": node.name}})
        sources["system"] = replace(sources["system"], features=named)
        return FeatureReport(asked, {name: one for name, one in sources.items() if one != SourceReport()})

    def node_patches(self) -> Counter[int]:
        """By the status of the answer."""
        entries = map(json.loads, self._lab.audit_log.read_text().split("\n")[:-1])
        ours = (one for one in entries if one["user"]["username"].endswith("gpuherd-controller"))
        patches = (one for one in ours if one["verb"] == "patch" and one["objectRef"]["resource"] == "nodes")
        return Counter(one["responseStatus"]["code"] for one in patches)

    async def timed(self, what: str, label: str, change: Callable[[], Awaitable[object]]) -> list[Row]:
        complain(what)
        patches, began = self.node_patches(), time.monotonic()
        await change()
        await until(lambda: sum(label in node.metadata.labels for node in self.nodes.items.values()) == NODES)
        seconds, sent = time.monotonic() - began, self.node_patches() - patches
        return [
            (what, f"{seconds:.1f} s", f"{BUDGET_SECONDS} s: {verdict(seconds <= BUDGET_SECONDS)}"),
            ("  patches of Nodes", f"{sent[200]}, and {sent.total() - sent[200]} refused", ""),
        ]

    async def restart(self) -> Row:
        controller, patches = self._lab.process("controller"), self.node_patches()
        await asyncio.to_thread(controller.stop, signal.SIGTERM)
        controller.start_again()
        await until(lambda: controller.log.read_text().count("leading") == 2)
        await asyncio.sleep(SETTLE)
        return ("Patches of Nodes after a restart", str((self.node_patches() - patches).total()), "0")


async def measure(lab: Lab) -> list[Row]:
    lab.process("kube-scheduler").stop()
    lab.kubectl("apply", f"--filename={EXAMPLE_RULE}")
    lab.apply(rule("name", "system.name", "nodename"))
    async with Client(Credentials.find(str(lab.kubeconfig)), "bench") as client, asyncio.TaskGroup() as tasks:
        fleet = Fleet(lab, client)
        jobs = (fleet.nodes.run(), fleet.reports.run(), *(fleet.answer() for _ in range(8)))
        running = [tasks.create_task(job) for job in jobs]
        creations = (client.create(Node(ObjectMeta(f"node-{number}"))) for number in range(NODES))
        rows = await fleet.timed(f"{NODES} new nodes", "example.com/name", partial(in_parallel, creations))
        new = partial(asyncio.to_thread, lab.apply, rule("kernel", "kernel.version", "minor"))
        rows += await fleet.timed("A new rule that needs a new feature", "example.com/kernel", new)
        peak = megabytes(lab.process("controller").pid, "VmHWM")
        rows.append(await fleet.restart())
        peak = max(peak, megabytes(lab.process("controller").pid, "VmHWM"))
        for task in running:
            task.cancel()
    stored = (
        len(json.dumps(lab.get("herdnode/node-0", "--show-managed-fields"), separators=(",", ":"))) / 1000
    )
    return [
        *rows,
        ("Controller memory, peak", f"{peak:.0f} MB", f"{BUDGET_MB} MB: {verdict(peak <= BUDGET_MB)}"),
        ("HerdNode as JSON", f"{stored:.1f} KB", f"{BUDGET_KB} KB: {verdict(stored <= BUDGET_KB)}"),
        ("Labels of a node", str(len(fleet.nodes.items["node-0"].metadata.labels)), ""),
    ]


def main() -> None:
    plan = Plan(nodes={}, kubelets=False)
    with tempfile.TemporaryDirectory() as folder, Lab.temporary(Path(folder, "lab"), plan, complain) as lab:
        print_table([("MEASURE", "RESULT", "TARGET"), *asyncio.run(measure(lab))])


if __name__ == "__main__":
    main()
