"""The agent's wiring and its two main loops: one scans the node, and the other reconciles the HerdNode."""

import asyncio
import logging
import math
import shutil
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from msgspec import structs

from gpuherd.accounting.capacity import with_memory_as_claimed
from gpuherd.agent.handover import Handover
from gpuherd.agent.status import AgentState, build_status, gpus_to_publish, reported_gpus, shares_were_dropped
from gpuherd.agent.status_writer import StatusWriter
from gpuherd.apis.gpuherd import rbac, usage
from gpuherd.apis.gpuherd.conditions import NOT_REGISTERED, READY
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec
from gpuherd.apis.gpuherd.migration import DiscoveredHardware
from gpuherd.apis.gpuherd.names import UNINSTALL_ANNOTATION
from gpuherd.apis.k8s.meta import find_condition
from gpuherd.apis.k8s.versions import KubeVersion
from gpuherd.cpu_driver.slices import build_cpu_slices
from gpuherd.device_plugin.agent.handler import DevicePluginHandler
from gpuherd.device_plugin.agent.manager import DevicePluginManager
from gpuherd.device_plugin.agent.pod_lookup import PodLookup
from gpuherd.dra.agent.cdi import ClaimFiles
from gpuherd.dra.agent.prepare import ClaimPreparer
from gpuherd.dra.agent.publisher import SlicePublisher
from gpuherd.dra.agent.server import DraPlugin, plugin_dir
from gpuherd.health.agent.metrics import health_metrics
from gpuherd.health.agent.monitor import HealthMonitor
from gpuherd.health.agent.store import HealthStore
from gpuherd.health.taints import with_health
from gpuherd.host.files import HostFiles
from gpuherd.kube.access_review import PermissionCheck
from gpuherd.kube.client import Client, ListOptions
from gpuherd.kube.credentials import Credentials
from gpuherd.kube.errors import ApiError, KubeError
from gpuherd.kube.informer import Informer
from gpuherd.kubelet.api import KubeletApi
from gpuherd.kubelet.sockets import LONGEST_CALL, CallGate
from gpuherd.labels.agent.features import FeatureReporter
from gpuherd.node_state.checkpoint import CheckpointStore
from gpuherd.node_state.discovery import Discovery
from gpuherd.node_state.disk_check import DiskCheck
from gpuherd.node_state.inventory import InventoryCache
from gpuherd.node_state.lock import AgentLock
from gpuherd.node_state.options import AgentOptions
from gpuherd.node_state.runtime_check import RuntimeCheck
from gpuherd.pools.gpu_status import gpu_statuses, strip_container_fields
from gpuherd.pools.membership import force_observe_mode
from gpuherd.profiles.agent.reconciler import ProfileReconciler
from gpuherd.usage.agent.dcgm_metrics import dcgm_metrics
from gpuherd.usage.agent.metrics import usage_metrics
from gpuherd.usage.agent.sampler import UsageSampler
from gpuherd.util.backoff import Backoff
from gpuherd.util.codec import encode
from gpuherd.util.errors import HerdError
from gpuherd.util.metrics import Family
from gpuherd.util.probes import serve_probes
from gpuherd.util.tasks import restarting, wait_for_event
from gpuherd.util.watchdog import watchdog
from gpuherd.vendors.plugin_cdi import unrecoverable_cdi_kinds

log = logging.getLogger(__name__)

_REGISTRATION_GRACE = 30.0  # a kubelet takes about a second, unless it is itself starting
_TO_FINISH_CALLS = 2.0
_TO_STOP = 1.0


async def run_agent(options: AgentOptions, credentials: Credentials) -> None:
    """Runs the agent until it is cancelled. After a hand-over, the process stands by for the lock."""
    home = plugin_dir(options.kubelet_dir)
    with AgentLock(home) as lock, watchdog(LONGEST_CALL):
        if not (lock.try_acquire() or options.take_over):
            raise HerdError(f"another agent is using {home}")
        async with Client(credentials, f"agent {options.node_name}") as client:
            while True:
                agent = Agent(options, client, credentials, lock)
                documents = {usage.ROUTE: agent.usage_report} if options.usage_interval else {}
                async with serve_probes(options.health_address, agent.why_unready, agent.metrics, documents):
                    await agent.run()
                options = replace(options, take_over=False)  # this agent has handed over, and now stands by


class Agent:
    """Builds the node's features and runs their loops, from taking the lock until the next hand-over."""

    def __init__(
        self, options: AgentOptions, client: Client, credentials: Credentials, lock: AgentLock
    ) -> None:
        self._options = options
        self._lock = lock
        self._gate = CallGate()
        self._client = client
        self._changed = asyncio.Event()
        self._scan_now = asyncio.Event()
        self._started = time.monotonic()
        self._version: KubeVersion | None = None
        self._recoveries = 0
        self._uninstalling = False
        self._error = "it has yet to report on its node"

        name, wake, home = options.node_name, self._changed.set, plugin_dir(options.kubelet_dir)
        self._checkpoint = CheckpointStore(home, writable=lock.held)
        discovery = Discovery(options.root, options.driver_options, options.cdi_dir)
        self._runtime = RuntimeCheck(options.root, options.runtime_socket, options.cdi_dir, wake)
        self._disk = DiskCheck(self._checkpoint, (home, options.cdi_dir), wake)
        self._inventory = InventoryCache(discovery, self._checkpoint, self._runtime, self._inventory_changed)
        self.health = HealthStore(self._checkpoint, self._health_changed)
        files = ClaimFiles(options.cdi_dir, home / "by-path")
        self._claims = ClaimPreparer(
            name, client, self._checkpoint, self._inventory, files, options.kubelet_dir
        )
        self._dra_plugin = DraPlugin(options.kubelet_dir, name, self._claims, self._gate, wake)
        kubelet = _kubelet_api(options, credentials)
        self._pods = PodLookup(kubelet, client, options.root, options.kubelet_dir, wake)
        self._profile: ProfileReconciler | None = None
        if options.performance_profiles and not options.observe_only:
            self._profile = ProfileReconciler(options, client, kubelet, self._checkpoint, self._gate, wake)
        self._device_plugins = DevicePluginManager(
            self._checkpoint,
            self._inventory,
            self.health,
            self._runtime,
            self._disk,
            files,
            self._pods,
            self._claims.any_held,
            options.device_plugin_dir,
            options.kubelet_dir,
            self._gate,
            wake,
        )
        self._device_plugin_handler = DevicePluginHandler(
            self._device_plugins, self._inventory, self._runtime, wake
        )
        self._handover = Handover(
            home, lock, self._dra_plugin, self._device_plugins, self._device_plugin_handler
        )
        self._usage = UsageSampler(options, self._inventory, self._checkpoint, self._device_plugins, wake)
        self._health_monitor = HealthMonitor(
            options.root,
            self._inventory,
            self._checkpoint,
            self.health,
            self._scan_now.set,
            self._usage.add_library_samples,
            options.usage_interval,
        )
        self._herd_nodes = Informer(
            client, ListOptions(HerdNode, fields=f"metadata.name={name}"), lambda _: wake()
        )
        self._features = FeatureReporter(
            options.root, name, options.worker_settings or "", options.scan_interval, wake
        )
        self._status_writer = StatusWriter(client, self._herd_nodes)
        self._slices = SlicePublisher(name, client, wake)
        enabled = rbac.enabled_features(
            observe_only=options.observe_only, profiles=options.performance_profiles
        )
        wanted = rbac.required_permissions("agent", enabled)
        self._permissions = PermissionCheck(client, wanted, "", wake)

    def why_unready(self) -> str:
        """Returns why the readiness probe should fail, or "" if the agent is ready.

        Only the agent's own errors count. A pool's or the cluster's must not hold up a rolling upgrade.
        """
        return self._permissions.why_unready or self._error

    def metrics(self) -> Iterator[Family]:
        """Yields the agent's metrics. GPU metrics come only from the agent that holds the lock."""
        yield from self._client.metrics()
        if not self._lock.held:
            return
        yield from health_metrics(self.health)
        yield from usage_metrics(self._usage)
        if self._options.dcgm_names:
            yield from dcgm_metrics(self._usage, self._options.node_name, self.health.last_xids)

    def usage_report(self) -> bytes:
        return encode(self._usage.tracker.report)

    async def run(self) -> None:
        """Takes the lock and serves the node. Returns once the node has been handed over to a new agent."""
        try:
            if not self._lock.held:
                await self._wait_for_lock()
            self._gate.open()
            with suppress(HerdError):  # the first scan reports the error
                self._device_plugins.update()
            # Listen before the loops start: the kubelet must not wait for the API server.
            await self._dra_plugin.listen()
            async with asyncio.TaskGroup() as tasks:
                loops = [tasks.create_task(restarting(label, work)) for label, work in self._loops().items()]
                async with self._handover.to_successor():
                    await self._stop_serving(loops)
        finally:
            self._close_sockets()  # slices and CDI files stay: pods run on while the agent is replaced
            checkpoint = self._checkpoint.current
            if (
                self._lock.held
                and self._uninstalling
                and not (checkpoint.claims or checkpoint.cpu_claims or checkpoint.serving)
            ):
                shutil.rmtree(plugin_dir(self._options.kubelet_dir), ignore_errors=True)

    async def _wait_for_lock(self) -> None:
        if self._options.take_over:
            # Scan before taking over. The first scan can take many seconds, and later scans reuse its caches.
            await self._runtime.refresh()
            scan = self._inventory.scan_ahead()
            while not (scan.done() or self._lock.try_acquire()):  # the other agent may be ending anyway
                await asyncio.wait([scan], timeout=0.05)
            if not self._lock.held:
                await self._handover.take_over()
        if not self._lock.held:
            log.info("standing by until the agent that serves this node ends")
            # Report ready while standing by: a DaemonSet ends the old pod only once the new pod is ready.
            error, self._error = self._error, ""
            async with asyncio.TaskGroup() as tasks:
                checking = tasks.create_task(restarting("checking permissions", self._permissions.run))
                await self._lock.acquire()
                checking.cancel()
            self._error = error
        self._checkpoint.open()
        self.health.reload()

    def _loops(self) -> dict[str, Callable[[], Awaitable[None]]]:
        loops: dict[str, Callable[[], Awaitable[None]]] = {
            "the device plugins": partial(self._device_plugins.servers.run, self._device_plugin_handler),
            "awaiting the first scan": self._device_plugins.withdraw_if_first_scan_is_late,
            "cleaning up after pods": self._device_plugins.clean_up,
            "settling with other plugins": self._device_plugins.takeover.run,
            "following the claims' pods": self._claims.watch_new_users,
            "checking permissions": self._permissions.run,
            "watching the HerdNode": self._herd_nodes.run,
            "watching the ResourceSlices": self._slices.informer.run,
            "awaiting the ResourceSlices": self._await_slices,
            "scanning the node": self._scan_node,
            "watching the GPUs' health": self._health_monitor.run,
            "reading the node's features": self._features.run,
            "measuring usage": self._usage.run,
            "reporting": self._reconcile_forever,
        }
        if self._profile:
            loops["applying the profile"] = self._profile.run
        return loops

    async def _stop_serving(self, loops: list[asyncio.Task[None]]) -> None:
        """Finishes the calls in progress, stops the loops, and closes the sockets and the checkpoint.

        The new agent holds the kubelet's calls back meanwhile, so nothing here may take long.
        """
        await self._gate.drain(_TO_FINISH_CALLS)
        for loop in loops:
            loop.cancel()
        await asyncio.wait(loops, timeout=_TO_STOP)
        self._close_sockets()
        self._checkpoint.close()

    def _close_sockets(self) -> None:
        self._dra_plugin.close()
        self._device_plugins.servers.close()

    async def _await_slices(self) -> None:
        await self._slices.informer.synced.wait()
        self._changed.set()  # an empty list brings no event

    async def _scan_node(self) -> None:
        while True:
            # Check the runtime before the first scan, after which GPUs may be offered.
            await self._runtime.refresh()
            self._disk.refresh()
            await self._inventory.rescan()
            self._claims.rewrite_cdi_specs()
            self._send_health_to_kubelet()
            await self._device_plugins.after_scan()
            await self._dra_plugin.listen()
            await wait_for_event(self._scan_now, self._options.scan_interval)

    def _inventory_changed(self) -> None:
        self.health.match_cards(self._inventory.current)
        self._health_monitor.changed.set()
        self._changed.set()

    def _health_changed(self) -> None:
        """Sends a change of health to the kubelet at once, without waiting for the API server."""
        with suppress(HerdError):  # the next scan reports the error
            self._device_plugins.update()
        self._send_health_to_kubelet()
        self._changed.set()

    def _send_health_to_kubelet(self) -> None:
        reported = self._herd_nodes.items.get(self._options.node_name)
        earlier = self.health.known(reported.status.gpus) if reported else ()
        gpus = gpu_statuses(HerdNodeSpec(), self._inventory.current, earlier, 0)
        self._dra_plugin.health.update(with_health(gpus, self.health.faults, HerdNodeSpec()))

    async def _reconcile_forever(self) -> None:
        await self._permissions.checked.wait()
        await self._herd_nodes.synced.wait()
        if not self._herd_nodes.items:
            self._error = f"waiting for the controller to create HerdNode {self._options.node_name}"
            log.warning("%s", self._error)
        backoff = Backoff()
        while True:
            try:
                await self._reconcile()
            except HerdError as error:
                lost_race = isinstance(error, ApiError) and error.is_conflict_or_gone
                log.log(logging.DEBUG if lost_race else logging.WARNING, "will try again: %s", error)
                if not isinstance(error, KubeError) or (isinstance(error, ApiError) and error.refused):
                    self._error = str(error)
                await asyncio.sleep(backoff.next(error.retry_after if isinstance(error, KubeError) else 0.0))
            except Exception as error:  # the agent goes on serving, but must not look ready
                self._error = f"it cannot report: {error!r}"
                raise
            else:
                backoff.reset()
                await wait_for_event(self._changed, self._options.scan_interval)

    async def _reconcile(self) -> None:
        """Applies the HerdNode's spec, publishes the ResourceSlices, and writes the HerdNode's status.

        Only what differs is written, so an agent at rest makes no request.
        """
        node = self._herd_nodes.items.get(self._options.node_name)
        if node is None:
            # The last settings stay in force. Without a HerdNode, there is no owner to give the slices.
            return
        if not (self._slices.informer.synced.is_set() or self._permissions.refusal):
            return
        if self._options.observe_only:
            node = structs.replace(node, spec=force_observe_mode(node.spec))
        before = self.health.settings
        if (node.spec.nvidia_pause, node.spec.changing_to) != (before.nvidia_pause, before.changing_to):
            self._scan_now.set()
        self._checkpoint.update_best_effort(settings=node.spec)  # a full disk must not hold up a taint
        self._health_monitor.changed.set()
        self._uninstalling = UNINSTALL_ANNOTATION in node.metadata.annotations
        await self._inventory.scanned.wait()
        await self._health_monitor.first_readings()
        self._device_plugins.uninstalling = self._uninstalling
        self.health.sync(node, self._inventory.current)
        self._device_plugins.sync(node.status)
        if self._profile:
            obstacle = "gpuherd is being uninstalled" if self._uninstalling else self._runtime.problem
            self._profile.sync(node, obstacle)
        stored, node = (
            node,
            structs.replace(
                node,
                spec=structs.replace(node.spec, served_by=self._device_plugins.served_by(node.spec)),
                status=structs.replace(node.status, gpus=self.health.known(node.status.gpus)),
            ),
        )
        inventory = self._inventory.current
        shares_dropped = shares_were_dropped(node) and self._herd_nodes.recoveries == self._recoveries
        version = await self._server_version()
        state, refusal = self._agent_state(node, shares_dropped), None
        try:
            if self._slices.informer.synced.is_set() and state.dra_served:
                await self._claims.recover_from_kubelet()
                # A GPU stays shareable while claims hold shares, or the scheduler would treat the GPU as
                # free.
                shares = node.spec.max_shares if node.spec.max_shares > 1 or self._claims.any_shared else None
                gpus = with_memory_as_claimed(gpus_to_publish(node.spec, inventory, state), state.gpu_claims)
                owners = node.metadata.owner_references
                taints = {gpu.name: gpu.taints for gpu in reported_gpus(node, inventory, state)}
                dropped = await self._slices.publish(gpus, taints, shares, version, owners, shares_dropped)
                state = replace(state, shares_dropped=dropped)
                if (cpus := self._profile.cpus.offered if self._profile else []) is not None:
                    await self._slices.cpus.publish(build_cpu_slices(cpus), owners)
        except ApiError as error:
            if error.is_conflict_or_gone:
                raise
            state, refusal = replace(state, publish_error=str(error)), error
        state = replace(
            state,
            prepared_claims=len(self._checkpoint.current.claims | self._checkpoint.current.cpu_claims),
            gpus_held=bool(node.spec.changing_to)
            and (self._claims.any_held() or self._device_plugins.any_held),
        )
        status = build_status(node, inventory, state, datetime.now(UTC))
        if self._options.labels:
            status = structs.replace(status, features=self._features.report(node, inventory))
        if self._profile:
            status = structs.replace(status, profile=self._profile.status)
        if not node.spec.serves and inventory.gpus:
            status = structs.replace(status, discovered=self._discovered(stored))
        await self._status_writer.write(stored, status)
        if refusal:
            raise refusal
        self._error, _ = self._registration_error(node)

    def _discovered(self, node: HerdNode) -> DiscoveredHardware:
        # After a restart, the last report supplies the machine until the features have been read.
        earlier = node.status.discovered.machine if node.status.discovered else ""
        assignments = self._device_plugins.assignments
        return DiscoveredHardware(
            strip_container_fields(self._inventory.discovered),
            self._features.machine or earlier,
            self._runtime.problem,
            assignments.error,
            unrecoverable_cdi_kinds(
                [cdi_id for entry in assignments.entries for cdi_id in entry.cdi_ids], self._inventory.current
            ),
        )

    async def _server_version(self) -> KubeVersion:
        """Returns the API server's version, which is cached until the next outage.

        After an outage, the server may be back with another version or other feature gates.
        """
        recoveries = self._herd_nodes.recoveries
        if self._version is None or recoveries != self._recoveries:
            if self._version:
                self._slices.recheck()
            self._version, self._recoveries = await self._client.version(), recoveries
        return self._version

    def _agent_state(self, node: HerdNode, shares_dropped: bool) -> AgentState:
        ready = find_condition(node.status.conditions, READY)
        # Report a missing registration only after a grace period, or each restart would cost two status
        # writes.
        error, seconds = self._registration_error(node)
        settled = seconds > _REGISTRATION_GRACE or (ready and ready.reason == NOT_REGISTERED)
        serving = self._device_plugins.serving
        return AgentState(
            dra_served=self._slices.informer.served,
            shares_dropped=shares_dropped,
            registration_error=error if settled else "",
            missing_permissions=self._permissions.refusal,
            runtime_problem=self._runtime.problem,
            runtime_warning=self._runtime.warning,
            uninstalling=self._uninstalling,
            plugin=self._device_plugins.status,
            plugin_gpus=serving.gpus if serving else (),
            blocker=self._device_plugins.blocker,
            kubelet_problem=self._pods.problem,
            faults=self.health.faults,
            recoveries=self.health.recoveries,
            error_counts=self.health.error_counts,
            disk_problem=self._disk.problem,
            overuse=self._usage.tracker.overuse,
            unreserved_use=self._usage.unreserved,
            gpu_exposure=self._inventory.gpu_exposure(node.spec),
            gpu_claims=tuple(self._checkpoint.current.claims.values()),
            health_problems=tuple(sorted(self.health.source_errors.values())),
        )

    def _registration_error(self, node: HerdNode) -> tuple[str, float]:
        """Returns why the kubelet cannot call the agent in the node's mode, and for how many seconds."""
        if node.spec.mode == "DevicePlugin":
            return self._device_plugins.servers.registration_error
        if node.spec.mode != "DRA" or not self._slices.informer.served or self._dra_plugin.registered:
            return "", 0.0
        if self._dra_plugin.refusal:
            return self._dra_plugin.refusal, math.inf
        silence = f"no kubelet has registered the agent; is its folder {self._options.kubelet_dir}?"
        return silence, time.monotonic() - self._started


def _kubelet_api(options: AgentOptions, credentials: Credentials) -> KubeletApi:
    def certificate() -> Path:
        usual = options.kubelet_dir / "pki/kubelet.crt"
        if not options.kubelet_cert and usual.exists():
            return usual
        # The kubelet's --root-dir does not move its certificates.
        return HostFiles(options.root).local(options.kubelet_cert or "/var/lib/kubelet/pki/kubelet.crt")

    return KubeletApi(options.node_name, certificate, credentials.tls_trusting, credentials.authorization)
