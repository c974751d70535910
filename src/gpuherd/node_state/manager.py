"""The agent's manager owns what its features share, and runs the tasks that they register.

It is the node's counterpart of `kube/manager.py`. Each feature has a `setup` function that takes it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path

from gpuherd.apis.gpuherd import rbac
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.host.files import HostFiles
from gpuherd.kube.access_review import PermissionCheck
from gpuherd.kube.client import Client, ListOptions
from gpuherd.kube.credentials import Credentials
from gpuherd.kube.informer import Informer
from gpuherd.kubelet.api import KubeletApi
from gpuherd.kubelet.sockets import CallGate
from gpuherd.node_state.checkpoint import CheckpointStore
from gpuherd.node_state.discovery import Discovery
from gpuherd.node_state.disk_check import DiskCheck
from gpuherd.node_state.inventory import InventoryCache
from gpuherd.node_state.lock import AgentLock
from gpuherd.node_state.options import AgentOptions
from gpuherd.node_state.runtime_check import RuntimeCheck
from gpuherd.util.metrics import Family
from gpuherd.util.tasks import restarting, wait_for_event

Task = Callable[[], Awaitable[None]]


class AgentManager:
    """Holds the node's state and clients, from the agent's start until its next hand-over."""

    def __init__(
        self, options: AgentOptions, client: Client, credentials: Credentials, lock: AgentLock
    ) -> None:
        self.options = options
        self.client = client
        self.lock = lock
        self.gate = CallGate()  # holds the kubelet's calls back until the agent has the lock
        self.changed = asyncio.Event()  # wakes the reconciler
        self._scan_now = asyncio.Event()
        self._tasks: dict[str, Task] = {}
        self._after_scan: list[Task] = []
        self._inventory_handlers: list[Callable[[], None]] = []
        self._metric_sources: list[Callable[[], Iterable[Family]]] = []

        self.checkpoint = CheckpointStore(lock.directory, writable=lock.held)
        self.runtime = RuntimeCheck(options.root, options.runtime_socket, options.cdi_dir, self.wake)
        self.disk = DiskCheck(self.checkpoint, (lock.directory, options.cdi_dir), self.wake)
        discovery = Discovery(options.root, options.driver_options, options.cdi_dir)
        self.inventory = InventoryCache(discovery, self.checkpoint, self.runtime, self.inventory_changed)
        self.kubelet = KubeletApi(
            options.node_name, self._kubelet_certificate, credentials.tls_trusting, credentials.authorization
        )
        own_herd_node = ListOptions(HerdNode, fields=f"metadata.name={options.node_name}")
        self.herd_nodes = Informer(client, own_herd_node, lambda _: self.wake())
        enabled = rbac.enabled_features(
            observe_only=options.observe_only, profiles=options.performance_profiles
        )
        self.permissions = PermissionCheck(client, rbac.required_permissions("agent", enabled), "", self.wake)

        self.add_task("checking permissions", self.permissions.run)
        self.add_task("watching the HerdNode", self.herd_nodes.run)
        self.add_task("scanning the node", self._scan_forever)

    @property
    def herd_node(self) -> HerdNode | None:
        """The node's HerdNode, or None until the controller has created it."""
        return self.herd_nodes.items.get(self.options.node_name)

    def wake(self) -> None:
        """Makes the reconciler run, because something that it publishes or reports may have changed."""
        self.changed.set()

    def request_scan(self) -> None:
        """Makes the next scan of the node begin now."""
        self._scan_now.set()

    def add_task(self, label: str, task: Task) -> None:
        """Registers a task to run while the agent has the lock. If the task raises, it begins again."""
        self._tasks[label] = task

    def after_scan(self, task: Task) -> None:
        """Registers a task to await after every scan, in the order of registration."""
        self._after_scan.append(task)

    def add_inventory_handler(self, handler: Callable[[], None]) -> None:
        """Registers a handler to call when a scan has found the hardware changed."""
        self._inventory_handlers.append(handler)

    def add_metrics(self, source: Callable[[], Iterable[Family]]) -> None:
        """Registers a source of metrics, which is called at each scrape."""
        self._metric_sources.append(source)

    def metrics(self) -> Iterator[Family]:
        """Yields the agent's metrics. The features' come only from the agent that has the lock."""
        yield from self.client.metrics()
        if self.lock.held:
            for source in self._metric_sources:
                yield from source()

    def start_tasks(self, group: asyncio.TaskGroup) -> list[asyncio.Task[None]]:
        return [group.create_task(restarting(label, task)) for label, task in self._tasks.items()]

    def inventory_changed(self) -> None:
        for handler in self._inventory_handlers:
            handler()
        self.wake()

    async def _scan_forever(self) -> None:
        while True:
            # Check the runtime before the first scan, after which GPUs may be offered.
            await self.runtime.refresh()
            self.disk.refresh()
            await self.inventory.rescan()
            for task in self._after_scan:
                await task()
            await wait_for_event(self._scan_now, self.options.scan_interval)

    def _kubelet_certificate(self) -> Path:
        options = self.options
        usual = options.kubelet_dir / "pki/kubelet.crt"
        if not options.kubelet_cert and usual.exists():
            return usual
        # The kubelet's --root-dir does not move its certificates.
        return HostFiles(options.root).local(options.kubelet_cert or "/var/lib/kubelet/pki/kubelet.crt")
