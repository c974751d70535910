"""The DRA driver for CPUs."""

import asyncio
import logging
import shutil
from collections.abc import Callable

from gpuherd.cpu_driver.agent.nri import NriPlugin
from gpuherd.cpu_driver.agent.prepare import CpuClaimPreparer
from gpuherd.cpu_driver.pinning import Pinning
from gpuherd.dra.agent.server import DraPlugin, plugin_dir
from gpuherd.host.cpus import memory_nodes, online_cpus, topology
from gpuherd.host.files import HostFiles
from gpuherd.kube.client import Client
from gpuherd.kubelet.sockets import CallGate
from gpuherd.node_state.checkpoint import CheckpointStore
from gpuherd.node_state.options import AgentOptions
from gpuherd.util.backoff import Backoff
from gpuherd.util.cpuset import CPU_DRIVER, Cpu, CpuSet
from gpuherd.util.errors import HerdError

log = logging.getLogger(__name__)


class CpuDriver:
    """Runs the DRA plugin for CPUs, and the NRI plugin that pins containers to their claims' CPUs."""

    def __init__(
        self,
        options: AgentOptions,
        client: Client,
        checkpoint: CheckpointStore,
        gate: CallGate,
        on_change: Callable[[], None],
    ) -> None:
        self.problem = ""
        self._root = options.root
        self._plugin_dir = plugin_dir(options.kubelet_dir, CPU_DRIVER)
        self._nri_socket = options.nri_socket
        self._on_change = on_change
        self._pinning = Pinning()
        self.claims = CpuClaimPreparer(
            options, client, checkpoint, self._pinning, self._preparable_cpus, on_change
        )
        self._plugin = DraPlugin(
            options.kubelet_dir, options.node_name, self.claims, gate, on_change, CPU_DRIVER
        )
        self._nri = NriPlugin(self._pinning, self.claims.of_container, self._nodes_of)
        self._nri_task: asyncio.Task[None] | None = None
        self._has_pinned = False
        self._wanted: CpuSet | None = None
        self._cpus: list[Cpu] = []
        self._memory_nodes = frozenset[int]()

    @property
    def offered(self) -> list[Cpu] | None:
        """The CPUs to publish, or None until that is known.

        CPUs are offered once NRI has connected for the first time. A restart of the runtime does not withdraw
        them.
        """
        if self._wanted is None or (self._wanted and not (self._has_pinned or self.problem)):
            return None
        return [cpu for cpu in self._cpus if cpu.id in self._wanted and self._has_pinned]

    async def sync(self, running: bool | None, cpus: CpuSet | None) -> None:
        """Starts or stops the driver, and sets the CPUs to offer.

        None leaves either setting as it is. The driver keeps running for as long as a claim is prepared.
        """
        self._wanted = self._wanted if cpus is None else cpus
        if running or self.claims.prepared or (running is None and self._nri_task):
            self._read_cpus()
            if self._nri_task and self._nri_task.done():
                self._nri_task.result()
            self._nri_task = self._nri_task or asyncio.create_task(self._pin())
            await self._plugin.listen()
            self.claims.rewrite_cdi_specs()
        elif running is False and self._nri_task:
            self.close()
            shutil.rmtree(self._plugin_dir, ignore_errors=True)
            log.info("the CPU driver has stopped")

    def close(self) -> None:
        self._plugin.close()
        if self._nri_task:
            self._nri_task.cancel()
        self._nri_task = None
        self._has_pinned = False
        self.problem = ""

    def _read_cpus(self) -> None:
        files = HostFiles(self._root)
        if (online := online_cpus(files)) and online != self._pinning.online:
            self._cpus = topology(files, online)
            self._memory_nodes = memory_nodes(files)
            self._pinning.online = online

    def _preparable_cpus(self) -> CpuSet:
        """Returns the CPUs that a claim may be prepared with. Raises HerdError while NRI is not connected."""
        if not self._nri.connected:
            raise HerdError(self.problem or "the agent has yet to reach the runtime's NRI")
        return frozenset(cpu.id for cpu in self.offered or ())

    def _nodes_of(self, cpus: CpuSet) -> frozenset[int]:
        """Returns the NUMA nodes whose memory these CPUs should use.

        If one of their nodes has no memory, the result is empty, which allows any node.
        """
        nodes = {cpu.numa_node for cpu in self._cpus if cpu.id in cpus}
        return self._memory_nodes & nodes if nodes <= self._memory_nodes else frozenset()

    async def _pin(self) -> None:
        backoff = Backoff(first=0.1, limit=1.0)  # retry quickly: meanwhile containers start unpinned

        def connected() -> None:
            backoff.reset()
            log.info("pinning containers through NRI")
            self._has_pinned = True
            self.problem = ""
            self._on_change()

        while True:
            try:
                await self._nri.serve(HostFiles(self._root).local(self._nri_socket), connected)
            except HerdError as error:
                if not self.problem:
                    self.problem = f"the runtime's NRI at {self._nri_socket}: {error}; switch NRI on"
                    log.warning("%s", self.problem)
                    self._on_change()
            await asyncio.sleep(backoff.next())
