"""1,000 pods that each ask for a quarter of a GPU, on 1,000 nodes, with and without the extender.

The simulated GPUs are Intel's, so each bind carries GAS's annotations too. With no scores from the
extender, the scheduler spreads the pods. Nearly every one then makes an idle node busy, and the controller
annotates that Node for cluster-autoscaler.
"""

import asyncio
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench.figures import Figure, Yardstick
from bench.fleet import objects
from bench.fleet.api import PODS, Json, in_parallel, until
from bench.fleet.cluster import FIRST_LABEL, Fleet, fleet_lab
from bench.fleet.store import seed
from bench.labs import FRACTIONAL, charts_entry
from bench.options import Options
from gpuherd.apis.k8s.core import Pod
from gpuherd.cli.output import print_error
from gpuherd.kube.client import ListOptions
from gpuherd.kube.informer import Informer
from gpuherd.lab.control_plane import start_scheduler
from gpuherd.lab.gpu_models import GIB, flex_170
from gpuherd.lab.ports import free_ports
from gpuherd.labels.node_patch import NO_SCALE_DOWN
from gpuherd.placement.annotations import PLACEMENT
from gpuherd.util.subprocess import python_command

NODES = BURST = 1000
CARDS = [flex_170(f"0000:{bus:02x}:00.0") for bus in range(0x10, 0x18)]
POLICIES = ("gpuherd-placement", "gpuherd-amounts", "gpuherd-repair")  # those that every pod meets
_BINDING = "validatingadmissionpolicybinding"
_IDLE_EXTENDER = "idle-extender"


class Setup(NamedTuple):
    without: tuple[str, ...]  # of the extender's verbs
    scheduler: Json
    backlog: bool = False  # the pods are there before the scheduler, and the time runs from the first bind
    annotated: bool = False  # the Nodes have a user's value for cluster-autoscaler, so none is written


class Run(NamedTuple):
    rate: float  # pods bound per second
    cpu: Counter[str]  # each program's processor time for a pod, in microseconds


class Runs(NamedTuple):
    """One setup's runs, one after the other."""

    alone: Run  # with no controller and no admission policy
    idle: Run  # the same, and with an extender that does nothing
    ours: Run


_NOT_IN_GAS = ("prioritizeVerb", "preemptVerb")
SETUPS = {
    "Burst, GAS's scheduler settings": Setup(_NOT_IN_GAS, {}),
    "Burst, the chart's settings": Setup((), {"percentageOfNodesToScore": 100}),
    "Backlog, GAS's settings": Setup(_NOT_IN_GAS, {}, backlog=True),
    "Burst, GAS's settings, no Node to annotate": Setup(_NOT_IN_GAS, {}, annotated=True),
}


def measure(options: Options) -> list[Figure]:
    return asyncio.run(_measure(options.rounds))


async def _measure(rounds: int) -> list[Figure]:
    async with fleet_lab(NODES, FRACTIONAL, CARDS) as fleet:
        slots = {fleet.resource: str(objects.SHARES * len(CARDS))}
        await seed(fleet.lab, fleet.api, (objects.node(name, slots) for name in fleet.names), watched=True)
        await fleet.labelled(FIRST_LABEL)
        await fleet.idle()
        runs: dict[str, list[Runs]] = {name: [] for name in SETUPS}
        for number in range(rounds):
            print_error(f"Round {number + 1} of {rounds}")
            for name, setup in SETUPS.items():
                runs[name].append(await _runs(fleet, setup))
    return [figure for name, rounds_of_one in runs.items() for figure in _figures(name, rounds_of_one)]


def _figures(name: str, rounds: list[Runs]) -> Iterator[Figure]:
    alone, idle, ours = zip(*rounds, strict=True)
    with_idle = f"{name}, an extender that does nothing"
    for measure, runs, least in ((name, ours, 0.75), (with_idle, idle, None)):
        rates = [(run.rate, base.rate) for run, base in zip(runs, alone, strict=True)]
        note = ", ".join(f"{rate:.0f} of {base:.0f}" for rate, base in rates) + " pods/s"
        ratio = statistics.median(rate / base for rate, base in rates)
        yield Figure(measure, ratio, "of the scheduler alone", at_least=least, note=note)
    yardstick = Yardstick("the scheduler alone", sum(_milliseconds(alone).values()))
    for measure, runs in ((name, ours), (with_idle, idle), (f"{name}, the scheduler alone", alone)):
        spent = _milliseconds(runs)
        yield Figure(
            f"{measure}: processor time for a pod",
            sum(spent.values()),
            "ms",
            note=", ".join(f"{program} {amount:.1f}" for program, amount in spent.items()),
            yardstick=None if runs is alone else yardstick,
        )


def _milliseconds(runs: tuple[Run, ...]) -> dict[str, float]:
    return {program: statistics.median(run.cpu[program] for run in runs) / 1000 for program in runs[0].cpu}


async def _runs(fleet: Fleet, setup: Setup) -> Runs:
    lab = fleet.lab
    bindings = [lab.get(f"{_BINDING}/{name}") | {"metadata": {"name": name}} for name in POLICIES]
    extender = {key: value for key, value in charts_entry(lab).items() if key not in setup.without}
    await fleet.stop_controller()
    await _annotate_nodes(fleet, "false" if setup.annotated else None)
    lab.kubectl("delete", _BINDING, *POLICIES)
    alone = await _run(fleet, setup, [])
    idle = await _run_with_idle_extender(fleet, setup, extender)
    for binding in bindings:
        lab.apply(binding)
    await fleet.start_controller()
    await fleet.idle()
    await fleet.explainer_ready()  # as in a cluster that has run for a while
    return Runs(alone, idle, await _run(fleet, setup, [extender]))


async def _annotate_nodes(fleet: Fleet, value: str | None) -> None:
    patch = {"metadata": {"annotations": {NO_SCALE_DOWN: value}}}
    await in_parallel(fleet.client.merge_patch(node, patch) for node in list(fleet.nodes.items.values()))


async def _run_with_idle_extender(fleet: Fleet, setup: Setup, extender: Json) -> Run:
    lab, (port,), process = fleet.lab, free_ports(1), fleet.lab.process(_IDLE_EXTENDER)
    files = lab.authority.issue(_IDLE_EXTENDER, "127.0.0.1"), lab.authority.certificate
    command = python_command("bench.fleet.idle_extender", str(port), *map(str, files))
    lab.start(_IDLE_EXTENDER, "env", f"PYTHONPATH={Path(__file__).parents[2]}", *command)
    await until("the idle extender", lambda: f"serving on {port}" in process.log.read_text())
    entry = {key: value for key, value in extender.items() if key not in ("bindVerb", "preemptVerb")}
    run = await _run(fleet, setup, [entry | {"urlPrefix": f"https://127.0.0.1:{port}"}])
    process.stop()
    return run


async def _run(fleet: Fleet, setup: Setup, extenders: list[Json]) -> Run:
    """Measures from the first pod's creation until the last is bound."""

    async def create(name: str) -> None:
        await fleet.api.send("POST", PODS, objects.fractional_pod(name, fleet.resource, (250, 4 * GIB)))

    def note(pod: Pod) -> None:
        bound.setdefault(pod.name, time.monotonic())

    bound: dict[str, float] = {}
    pods = Informer(fleet.client, ListOptions(Pod, fields="spec.nodeName!="), note)
    watch = asyncio.create_task(pods.run())
    creations = (create(f"burst-{number}") for number in range(BURST))
    await create("first")  # bound once everything is up
    if setup.backlog:
        await in_parallel(creations)
    start_scheduler(fleet.lab, extenders, **setup.scheduler)
    await until("the first pod", lambda: bound, 0.02)
    before = fleet.cpu_microseconds(_IDLE_EXTENDER)
    began = min(bound.values()) if setup.backlog else time.monotonic()
    await in_parallel(creations)
    await until("the last pod", lambda: len(bound) > BURST, 0.05)
    spent = fleet.cpu_microseconds(_IDLE_EXTENDER) - before
    watch.cancel()
    fleet.lab.process("kube-scheduler").stop()
    placed = sum(PLACEMENT in pod.metadata.annotations for pod in pods.items.values())
    if placed != len(bound) * sum("bindVerb" in extender for extender in extenders):
        raise SystemExit(f"{placed} pods have a placement.")
    await fleet.api.send("DELETE", PODS, {"gracePeriodSeconds": 0})
    cpu = Counter({program: amount // BURST for program, amount in spent.items()})
    return Run(BURST / (max(bound.values()) - began), cpu)
