"""Many agents in one process: `python -m bench.fleet.agents PLAN`.

Each has its own client and its node's token, and runs the agent's own watches, reports and slices.
It has no kubelet to serve and no hardware to read.
"""

import asyncio
import resource
import sys
from pathlib import Path
from typing import Any

import uvloop

from bench.fleet.machine import CopiedFeatures, TemplateMachine
from gpuherd.agent.features import setup_features
from gpuherd.agent.reconciler import AgentReconciler
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.cli.agent import agent as agent_command
from gpuherd.dra.agent.server import plugin_dir
from gpuherd.health.agent.monitor import HealthMonitor
from gpuherd.kube.client import Client
from gpuherd.kube.credentials import Credentials, RestConfig
from gpuherd.node_state.lock import AgentLock
from gpuherd.node_state.manager import AgentManager
from gpuherd.node_state.options import AgentOptions
from gpuherd.util.codec import Record, decode
from gpuherd.util.tasks import run_until_stopped

_COMPARE_EVERY = 20  # seconds. At the usual five, 300 agents at rest would take much of a core


class AgentsPlan(Record, frozen=True):
    machine: str  # the simulated machine's directory
    access: dict[str, RestConfig]  # by node


class _NoReadings(HealthMonitor):
    def __init__(self) -> None:
        self.changed = asyncio.Event()

    async def first_readings(self) -> None:
        pass


class _AlwaysRegistered(AgentReconciler):
    def _registration_error(self, node: HerdNode) -> tuple[str, float]:
        return "", 0.0


async def _run_agent(
    options: AgentOptions, client: Client, credentials: Credentials, machine: TemplateMachine
) -> None:
    with AgentLock(plugin_dir(options.kubelet_dir)) as lock:  # not kept: a fleet would run out of files
        lock.try_acquire()
        manager = AgentManager(options, client, credentials, lock)
    features = setup_features(manager)._replace(
        health_monitor=_NoReadings(), labels=CopiedFeatures(machine, options.node_name)
    )
    reconciler = _AlwaysRegistered(manager, features)
    manager.inventory.discovered = machine.inventory(options.node_name)
    manager.inventory.scanned.set()
    manager.inventory_changed()
    slices = features.dra.slices.informer
    async with asyncio.TaskGroup() as tasks:
        for part in (manager.permissions, manager.herd_nodes, slices, reconciler):
            tasks.create_task(part.run())
        await slices.synced.wait()
        manager.wake()


def _options(node: str, directory: Path) -> AgentOptions:
    paths = [f"--{flag}={directory / flag}" for flag in ("kubelet-dir", "device-plugin-dir", "cdi-dir")]
    given = [f"--node-name={node}", f"--root={directory}", f"--scan-interval={_COMPARE_EVERY}", *paths]
    plugin_dir(directory / "kubelet-dir").mkdir(parents=True)
    flags: dict[str, Any] = agent_command.make_context("agent", [*given, "--log-level=warning"]).params
    return AgentOptions(**{name: flags[name] for name in AgentOptions.__dataclass_fields__})


async def _run_one(node: str, access: RestConfig, machine: TemplateMachine, directory: Path) -> None:
    credentials = Credentials(lambda: access)
    async with Client(credentials, f"agent {node}") as client:
        await _run_agent(_options(node, directory / node), client, credentials, machine)


async def _run_all(path: Path, plan: AgentsPlan) -> None:
    machine = TemplateMachine(Path(plan.machine))
    async with asyncio.TaskGroup() as tasks:
        for node, config in plan.access.items():
            tasks.create_task(_run_one(node, config, machine, path.with_suffix("")))


def main(path: Path) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # three connections each
    run_until_stopped(_run_all(path, decode(path.read_bytes(), AgentsPlan)), uvloop.new_event_loop)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
