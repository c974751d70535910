"""The facts of a run, from which the rules judge it. All times are on the machine's one clock."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from soak.schedule import Fault

Amounts = Mapping[str, int]  # of shares, memory and millicores
Kind = Literal["claim", "slot", "fraction"]  # how a pod asks for its GPUs
GIB = 2**30
CAPACITY = {"shares": 3, "memory": 16 * GIB, "millicores": 1000}  # of every GPU
SMALLEST = {"shares": 1, "memory": 2 * GIB, "millicores": 200}


class Gpu(NamedTuple):
    node: str
    name: str

    def __str__(self) -> str:
        return f"{self.node}/{self.name}"


class Machine(NamedTuple):
    """The paths and GPUs of one node, as read from its simulated hardware."""

    root: Path
    state: Path  # the agent's directory
    kubelet_log: Path
    gpus: tuple[Gpu, ...]
    devices: Mapping[Gpu, frozenset[str]]  # each as `path major:minor`
    slots: dict[str, Gpu]  # by the name that its vendor's device plugin uses


@dataclass
class InjectedFault:
    """A fault of the schedule, as it was carried out."""

    fault: Fault
    began: float
    ended: float = math.inf  # when its target was back; for a GPU, when the cluster showed that
    took_effect: bool = False
    gpu: Gpu | None = None
    shown: float = math.inf  # when the cluster showed the GPU's fault
    healed: float = math.inf  # when the repair of the GPU began

    def overlaps(self, since: float, until: float) -> bool:
        return self.began <= until and since <= self.ended


@dataclass
class Pod:
    """What one pod asked for and was given, and when each thing happened to it."""

    node: str
    gpus: int  # in each container
    amounts: Amounts  # of each GPU
    kind: Kind = "slot"
    uid: str = ""
    runs_once: bool = False  # its restartPolicy is Never
    given: set[frozenset[Gpu]] = field(default_factory=set)  # more than one if its node moved it
    created: float = 0.0  # when its owner made it
    deleted: float = math.inf  # when its owner began to delete it
    left: float = math.inf  # when the watch showed it going
    evicted: float = math.inf  # when the API server received the request
    rejected: float = math.inf  # when its kubelet turned it down
    time_to_register: float = math.inf  # how long that kubelet had by then been listening for plugins


class Container(NamedTuple):
    """One run of a container, as the container reported it. It ran from `began` to at least `last_seen`."""

    pod: str
    devices: frozenset[str]
    began: float
    last_seen: float


class TaintChange(NamedTuple):
    """A change in whether the cluster shows a GPU as out of service."""

    at: float
    gpu: Gpu
    where: str
    faulty: bool


class Answer(NamedTuple):
    """What `gpuherd get gpus` said of one GPU, at some time between `began` and `ended`."""

    began: float
    ended: float
    gpu: Gpu
    health: str
    available: bool


class LabelChange(NamedTuple):
    at: float
    node: str
    key: str
    old: str | None
    new: str | None


class Violation(NamedTuple):
    rule: str
    message: str


class ViolationError(Exception):
    def __init__(self, *violations: Violation) -> None:
        super().__init__("; ".join(message for _, message in violations))
        self.violations = violations


@dataclass
class Record:
    """Everything that was injected and observed in one run."""

    machines: Mapping[str, Machine]
    began: float = math.inf  # when the faults began
    ended: float = math.inf
    injected_faults: list[InjectedFault] = field(default_factory=list)
    pods: dict[str, Pod] = field(default_factory=dict)
    containers: dict[str, Container] = field(default_factory=dict)
    taint_changes: list[TaintChange] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    label_changes: list[LabelChange] = field(default_factory=list)
    last_request: tuple[float, str] = (0.0, "")  # of gpuherd's, other than for the Lease

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for machine in self.machines.values() for gpu in machine.gpus]

    def seen_by(self, container: Container) -> frozenset[Gpu]:
        """Returns the GPUs whose device nodes the container has."""
        devices = self.machines[self.pods[container.pod].node].devices
        return frozenset(gpu for gpu, own in devices.items() if own & container.devices)

    def containers_by_gpu(self) -> dict[Gpu, list[Container]]:
        by_gpu = defaultdict(list)
        for container in self.containers.values():
            for gpu in self.seen_by(container):
                by_gpu[gpu].append(container)
        return by_gpu

    def faults_on(self, node: str, *kinds: str) -> list[InjectedFault]:
        """Returns the faults of these kinds that hit the node or the whole cluster."""
        return [
            injected
            for injected in self.injected_faults
            if injected.fault.kind in kinds and injected.fault.target in (node, "")
        ]

    def is_faulty(self, gpu: Gpu) -> bool:
        """Returns whether the GPU has an injected fault that has not been healed yet."""
        return any(injected.gpu == gpu and injected.healed == math.inf for injected in self.injected_faults)
