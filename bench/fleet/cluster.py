"""Starts a lab for a fleet of simulated nodes."""

import asyncio
import os
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from bench.figures import LARGE
from bench.fleet.agents import AgentsPlan
from bench.fleet.api import Api, in_parallel, until
from bench.fleet.fake_agents import FakeAgents
from bench.fleet.machine import TemplateMachine
from bench.fleet.objects import SHARES, node_name, rule
from bench.labs import EXAMPLES, temporary_lab
from bench.processes import (
    children,
    cpu_seconds,
    peak_megabytes,
    peak_megabytes_together,
    pid_of,
    with_descendants,
)
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.explain.controller.events import LARGE_CLUSTER
from gpuherd.kube.client import Client, ListOptions
from gpuherd.kube.credentials import Credentials, RestConfig
from gpuherd.kube.informer import Informer
from gpuherd.lab.gpu_models import FakeGpu, a100
from gpuherd.lab.lab import Lab, LabSpec
from gpuherd.lab.workdir import NAMESPACE
from gpuherd.util.codec import encode
from gpuherd.util.subprocess import python_command
from gpuherd.util.tasks import every

A100S = [a100(f"0000:1{bus}:00.0") for bus in range(8)]
EXPLAINER = "gpuherd.explain.worker"
FIRST_LABEL = "example.com/name"

_PROGRAMS = ("kube-scheduler", "kube-apiserver", "etcd", "kube-controller-manager", "controller")
_IDLE_SECONDS, _IDLE_SHARE = 2.0, 0.05  # of a core
_IDLE_SHARE_BEYOND = 0.2
_MEMORY_SECONDS = 5.0  # between two looks, for the sake of children that end; the kernel keeps each peak


class Fleet:
    """Controls and observes the controller and the agents of one fleet."""

    def __init__(self, lab: Lab, client: Client, api: Api, size: int, cards: Sequence[FakeGpu]) -> None:
        self.lab = lab
        self.api = api
        self.client = client
        self.names = list(map(node_name, range(size)))
        self.machine = TemplateMachine(lab.dir / "machine", cards)
        self.resource = self.machine.inventory("").gpus[0].plugin.resource
        self.fake_agents = FakeAgents(client, self.machine)
        self.nodes = Informer(client, ListOptions(Node), lambda _: None, transform=_with_rules_labels)
        self.controller = lab.process("controller")
        self.peak_together = 0.0  # the megabytes of all the controller's processes, over all its restarts
        self._peak = 0.0

    @property
    def controller_peak(self) -> float:
        """The controller's peak memory in megabytes, over all its restarts."""
        return max(self._peak, peak_megabytes(pid_of(self.controller)))

    def note_memory(self) -> None:
        if pid := self.controller.pid:
            self.peak_together = max(self.peak_together, peak_megabytes_together(with_descendants(pid)))

    @property
    def controller_cpu(self) -> float:
        return cpu_seconds(pid_of(self.controller))

    def cpu_microseconds(self, *more_programs: str) -> Counter[str]:
        """Returns the processor time that each running program has had so far."""
        pids = {name: self.lab.process(name).pid for name in (*_PROGRAMS, *more_programs)}
        seconds = {name: cpu_seconds(pid) for name, pid in pids.items() if pid}
        if controller := self.controller.pid:
            seconds["its children"] = sum(map(cpu_seconds, children(controller)))
        seconds["the benchmark"] = cpu_seconds(os.getpid())
        return Counter({name: round(amount * 1e6) for name, amount in seconds.items()})

    async def stop_controller(self) -> None:
        self._peak = self.controller_peak
        self.note_memory()
        await asyncio.to_thread(self.controller.stop, signal.SIGTERM)

    async def start_controller(self) -> None:
        """Starts the controller, and waits until it has read the nodes and holds the Lease."""
        before = self.controller.log.stat().st_size
        self.controller.start_again()
        await until("the Lease", lambda: b"leading as" in self.controller.log.read_bytes()[before:])

    async def idle(self) -> float:
        """Waits until the controller has nothing left to do, and returns the time at which that began."""
        # The calls to the extender go on, and each takes longer in a larger fleet.
        return await _idle(
            lambda: self.controller_cpu, _IDLE_SHARE if len(self.names) <= LARGE else _IDLE_SHARE_BEYOND
        )

    async def explainer_ready(self) -> None:
        """Waits until the explainer has read the cluster, if that is large enough for it to run ahead."""
        if len(self.names) < LARGE_CLUSTER:
            return
        await until("the explainer", lambda: children(pid_of(self.controller), EXPLAINER), pause=1.0)
        (explainer,) = children(pid_of(self.controller), EXPLAINER)
        await _idle(lambda: cpu_seconds(explainer))

    async def labelled(self, label: str) -> None:
        def done() -> bool:
            self.controller.check()
            nodes = self.nodes.items
            return all(
                name in nodes and label in nodes[name].metadata.labels for name in reversed(self.names)
            )

        await until(f"the label {label}", done)

    async def start_agents(self, names: Sequence[str]) -> None:
        lab, config = self.lab, dict[str, RestConfig]()

        async def log_in(name: str) -> None:
            spec = {
                "expirationSeconds": 86400,
                "boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": name},
            }
            path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/gpuherd-agent/token"
            token = (await self.api.send("POST", path, {"spec": spec}))["status"]["token"]
            config[name] = RestConfig(
                lab.server, ca=lab.authority.certificate.read_text(), authorization=f"Bearer {token}"
            )

        await in_parallel(map(log_in, names))
        plan = lab.dir / "agents.json"
        plan.write_bytes(encode(AgentsPlan(str(lab.dir / "machine"), config)))
        self.fake_agents.with_agents = frozenset(names)
        root = Path(__file__).parents[2]
        lab.start("agents", "env", f"PYTHONPATH={root}", *python_command("bench.fleet.agents", str(plan)))


@asynccontextmanager
async def fleet_lab(
    size: int, pool: dict[str, object], cards: Sequence[FakeGpu] = A100S, *, extender: bool = False
) -> AsyncIterator[Fleet]:
    """Yields a fleet with two label rules and a running controller, but no Node or scheduler yet."""
    fractional = bool(pool.get("fractional"))
    plan = LabSpec(
        {},
        kubelets=False,
        dra_gates=not fractional,
        pool={"mode": "DRA", "maxShares": SHARES, **pool},
        extender=extender or fractional,
    )
    with temporary_lab(plan) as lab:
        lab.process("kube-scheduler").stop()
        lab.kubectl("apply", f"--filename={EXAMPLES / 'node-feature-rule.yaml'}")
        lab.apply(rule("name", "system.name", "nodename"))
        credentials = Credentials.find(str(lab.kubeconfig))
        api = Api(credentials, "bench")
        try:
            async with Client(credentials, "bench") as client, asyncio.TaskGroup() as tasks:
                fleet = Fleet(lab, client, api, size, cards)
                running = [tasks.create_task(part.run()) for part in (fleet.nodes, fleet.fake_agents)]
                running.append(tasks.create_task(every(_MEMORY_SECONDS, fleet.note_memory)))
                yield fleet
                for task in running:
                    task.cancel()
        finally:
            await api.close()


async def _idle(cpu: Callable[[], float], share: float = _IDLE_SHARE) -> float:
    samples = [(time.monotonic(), cpu())]
    while True:
        await asyncio.sleep(0.1)
        samples.append(now := (time.monotonic(), cpu()))
        samples = [sample for sample in samples if now[1] - sample[1] <= share * _IDLE_SECONDS]
        if now[0] - samples[0][0] >= _IDLE_SECONDS:
            return samples[0][0]


def _with_rules_labels(node: Node) -> Node:
    metadata = node.metadata
    labels = {key: "" for key in metadata.labels if key.startswith("example.com/")}
    return replace(
        node, metadata=ObjectMeta(node.name, resource_version=metadata.resource_version, labels=labels)
    )
