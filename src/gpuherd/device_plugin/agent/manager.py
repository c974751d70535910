"""Decides which slots the node lists in mode DevicePlugin, and when that mode may begin and end."""

import asyncio
import logging
import random
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from gpuherd.apis.gpuherd.herd_node import GpuStatus, HerdNodeSpec, HerdNodeStatus, PluginStatus
from gpuherd.apis.k8s.taints import DRAIN
from gpuherd.device_plugin.agent.adoption import AdoptedPods
from gpuherd.device_plugin.agent.assignments import KubeletAssignments
from gpuherd.device_plugin.agent.fractional import FractionalAllocator
from gpuherd.device_plugin.agent.held_slots import find_held_slots
from gpuherd.device_plugin.agent.plain import PlainAllocator, placements
from gpuherd.device_plugin.agent.pod_lookup import PodLookup
from gpuherd.device_plugin.agent.servers import DevicePluginServers
from gpuherd.device_plugin.agent.takeover import PluginTakeover, VendorPlugin, find_vendor_plugins
from gpuherd.device_plugin.agent.unstarted_pods import admit_unstarted_pods
from gpuherd.device_plugin.slots import HeldSlots, Slot, Slots, device_of, list_slots, tainted_devices
from gpuherd.health.agent.store import HealthStore
from gpuherd.health.taints import with_health
from gpuherd.kubelet.cdi import CdiFiles
from gpuherd.kubelet.device_checkpoint import PodDeviceEntry
from gpuherd.kubelet.sockets import LONGEST_CALL, CallGate
from gpuherd.limits.agent.enforcer import LimitEnforcer
from gpuherd.node_state.checkpoint import ActivePluginConfig, CheckpointStore
from gpuherd.node_state.disk_check import DiskCheck
from gpuherd.node_state.inventory import InventoryCache
from gpuherd.node_state.runtime_check import RuntimeCheck
from gpuherd.pools.gpu_status import gpu_statuses
from gpuherd.util.errors import HerdError
from gpuherd.util.inotify import watch_directories
from gpuherd.util.memo import remembering_last
from gpuherd.util.tasks import wait_for_event

log = logging.getLogger(__name__)

_SWEEP_SECONDS = (600, 1800)


class DevicePluginManager:
    """Runs the device plugins.

    They start only when no DRA claim is prepared. After a change of mode they keep running until the
    kubelet's checkpoint lists no pod with one of our slots. Meanwhile only the held slots are healthy, since
    a restarting kubelet rejects a pod whose slots are not.
    """

    def __init__(
        self,
        checkpoint: CheckpointStore,
        inventory: InventoryCache,
        health: HealthStore,
        runtime: RuntimeCheck,
        disk: DiskCheck,
        limits: LimitEnforcer,
        files: CdiFiles,
        pods: PodLookup,
        claims_held: Callable[[], bool],
        plugin_dir: Path,
        kubelet_dir: Path,
        gate: CallGate,
        on_change: Callable[[], None],
    ) -> None:
        self.uninstalling = False
        self.blocker = ""  # what keeps the pool's settings from taking effect
        self.plain = PlainAllocator(inventory, runtime, limits, files)
        self.fractional = FractionalAllocator(
            checkpoint, inventory, limits, files, pods, kubelet_dir, on_change
        )
        self.servers = DevicePluginServers(plugin_dir, gate, on_change, self._before_registering)
        self.assignments = KubeletAssignments(plugin_dir, kubelet_dir, self.servers.list_again)
        self.adopted_pods = AdoptedPods(checkpoint, inventory, files, pods, self.assignments, on_change)
        self.takeover = PluginTakeover(plugin_dir, self.servers, on_change, self._after_giving_back)
        self._checkpoint = checkpoint
        self._inventory = inventory
        self._health = health
        self._runtime = runtime
        self._disk = disk
        self._claims_held = claims_held
        self._plugin_dir = plugin_dir
        self._on_change = on_change
        self._vendor_plugins: dict[str, VendorPlugin] = {}
        self._yields_to: set[str] = set()
        self._holds_outdated_slots = False
        self._healthy_slots: dict[str, int] = {}
        self._list_slots = remembering_last(list_slots)
        self._list_unheld_slots = remembering_last(list_slots)
        self._began = asyncio.Event()
        self._first_scan_is_late = False
        self._files_restored = False

    @property
    def serving(self) -> ActivePluginConfig | None:
        """The settings and GPUs that the device plugins serve, or None if they do not run."""
        return self._checkpoint.current.serving

    @property
    def status(self) -> PluginStatus:
        own = self._checkpoint.current.resources
        vendor_resources = tuple(sorted(self._vendor_plugins))
        if not self.serving:
            return PluginStatus(resources=own, rivals=vendor_resources, settled=self.takeover.settled)
        fractional = self.serving.settings.fractional
        started = (entry for entry in self.assignments.entries if self.assignments.has_pod_dir(entry.pod_uid))
        records = self.fractional.placements if fractional else placements(started, self.serving.gpus)
        return PluginStatus(
            slots="Fractional" if fractional else "Plain",
            resources=own,
            rivals=vendor_resources,
            settled=self.takeover.settled,
            vendors=self._inventory.current.vendors,
            placements=tuple(sorted(records, key=lambda record: record.uid)),
            healthy_slots=self._healthy_slots,
        )

    @property
    def any_held(self) -> bool:
        """Whether a pod holds, or may hold, a slot."""
        return bool(self.serving and (self.assignments.entries or self.assignments.may_be_incomplete))

    def gpus_by_pod(self) -> dict[str, set[str]]:
        """Returns the GPUs of each pod that the kubelet's checkpoint lists, by the pod's UID."""
        listed = {entry.pod_uid for entry in self.assignments.entries}
        return {
            pod.uid: {assignment.gpu for assignments in pod.containers.values() for assignment in assignments}
            for pod in self.status.placements
            if pod.uid in listed
        }

    def gpus_with_plain_slots(self) -> set[str]:
        """Returns the GPUs of which a container holds, or may hold, a slot of a plain pool."""
        if not self.serving or self.serving.settings.fractional:
            return set()
        if self.assignments.may_be_incomplete:
            return {gpu.name for gpu in self.serving.gpus}
        entries = (entry for entry in self.assignments.entries if self.assignments.has_pod_dir(entry.pod_uid))
        return {gpu for entry in entries for gpu in entry.gpus}

    def served_by(self, spec: HerdNodeSpec) -> tuple[str, ...]:
        """Returns the resources under which another plugin serves the node's GPUs.

        This corrects `spec.served_by`: the controller cannot distinguish our resources from a vendor plugin's
        until the agent has reported them.
        """
        return tuple(
            sorted(set(spec.served_by).difference(self._checkpoint.current.resources) | self._yields_to)
        )

    async def clean_up(self) -> None:
        """Removes the records and files of pods that have gone.

        Runs whenever the kubelet's files change, and periodically in case an event was missed.
        """
        kubelet_changed = asyncio.Event()
        asked = set[str]()
        await self._began.wait()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(
                watch_directories([self._plugin_dir, self.assignments.pods_dir], kubelet_changed.set)
            )
            while True:
                try:
                    self.update()
                    self._on_change()
                    if self.assignments.error:
                        raise HerdError(self.assignments.error)
                    await self.adopted_pods.record_pods()
                    if self._holds_outdated_slots:
                        await self.assignments.refresh()
                    still_listed = self.fractional.clean_up(
                        {entry.pod_uid for entry in self.assignments.entries}
                    )
                    if still_listed - asked:
                        await self.assignments.refresh(force=True)
                    asked = still_listed
                except (HerdError, OSError) as error:
                    log.warning("cannot clean up after pods: %s", error)
                await wait_for_event(kubelet_changed, random.uniform(*_SWEEP_SECONDS))

    async def withdraw_if_first_scan_is_late(self) -> None:
        """Stops offering free slots while the first scan is slow.

        A new pod waits in `Allocate` for that scan, and is rejected if the call times out.
        """
        await asyncio.sleep(LONGEST_CALL / 2)
        if self._inventory.scanned.is_set() or not self.serving:
            return
        log.warning("the first scan is slow; no new pod is taken until it ends")
        self._first_scan_is_late = True
        self.try_update()

    async def after_scan(self) -> None:
        """Updates the slots and restores the containers' files after each scan of the node."""
        if self.serving and self.servers.all_connected:
            with suppress(HerdError):  # the kubelet is down
                await self.assignments.poll_readmission()
        try:
            self.update()
            if self.serving:
                self._restore_files(self.serving.settings)
                await self.adopted_pods.record_pods()
                await self._admit_unstarted_pods()
        except (HerdError, OSError) as error:
            log.warning("%s", error)
        changing = bool(self.serving and self.serving.settings.changing_to)
        if self.serving and (self.blocker or self._holds_outdated_slots or changing):
            with suppress(HerdError):
                await self.assignments.refresh(force=changing and bool(self.assignments.entries))

    def _restore_files(self, settings: HerdNodeSpec) -> None:
        if settings.fractional:
            self.fractional.restore()
        else:
            self.plain.restore()
            self.plain.restore_links(self.assignments.entries, settings.by_path)
        self.adopted_pods.restore()
        if not self._files_restored:
            self._files_restored = True
            self.update()

    def _needs_pre_start(self, serving: ActivePluginConfig | None, entries: list[PodDeviceEntry]) -> bool:
        """Returns whether the kubelet must call `PreStartContainer`.

        A plain pool asks for the call only while the agent might refuse a container. At other times,
        containers can restart while the agent is down.
        """
        if not serving or serving.settings.fractional or self.takeover.under_way:
            return True
        if not self._inventory.scanned.is_set() or (entries and not self._files_restored):
            return True
        return not all(map(self.plain.can_start, entries))

    async def _after_giving_back(self) -> None:
        await self._inventory.scanned.wait()
        self.update()
        await self.adopted_pods.record_pods()
        await self._admit_unstarted_pods()

    async def _admit_unstarted_pods(self) -> None:
        given_back = {name for name in self._vendor_plugins if not self.servers.has_server(name)}
        await admit_unstarted_pods(given_back, self.assignments, self.fractional)

    def _before_registering(self) -> None:
        self.assignments.note_new_kubelet()
        self.try_update()

    def held(self, gpus: Collection[GpuStatus], entries: Collection[PodDeviceEntry]) -> HeldSlots:
        return find_held_slots(entries, gpus, self._inventory.current.gpus, self._checkpoint.current.pods)

    def sync(self, reported: HerdNodeStatus) -> None:
        """Runs `update` with the resources in the last report, which makes up for a lost checkpoint."""
        self.update(reported.device_plugin.resources)

    def try_update(self) -> None:
        """Runs `update`, and leaves any error for the next scan to report."""
        with suppress(HerdError):
            self.update()

    def update(self, reported: Sequence[str] = ()) -> None:
        """Rereads the kubelet's checkpoint, decides what to serve, and offers the resulting slots.

        `reported` names resources that are ours even if the agent's checkpoint does not list them.
        """
        spec = self._checkpoint.current.settings
        own = {*self._checkpoint.current.resources, *reported}
        if spec is None or not (spec.mode == "DevicePlugin" or own or self.serving):
            self._vendor_plugins = {}
            self._yields_to = set()
            self.blocker = ""
            self.takeover.sync("", {})
            if spec and spec.served_by:
                self.assignments.read(())
            return
        self.assignments.read(self._checkpoint.current.pods)
        self._vendor_plugins = find_vendor_plugins(self._plugin_dir)
        action = spec.migration if spec.migration != "TakeOver" or self._can_take_over(spec) else ""
        ceded = set() if action == "TakeOver" else set(self._vendor_plugins)
        own -= ceded
        # A resource that a vendor's plugin has served stays with that plugin while it restarts.
        left_to_others = ceded | (set(spec.served_by) - own)
        # In a hand-back, each resource is served until its vendor's plugin is listening.
        self._yields_to = set() if action else ceded
        served_elsewhere = self._yields_to or set(spec.served_by) - own
        wanted = spec if spec.mode == "DevicePlugin" and not (self.uninstalling or served_elsewhere) else None
        entries = [
            entry
            for entry in self.assignments.entries
            if wanted or not entry.adopted or entry.resource in own
        ]
        settings, self.blocker = self._settings(wanted, entries)
        serving = self._serving(settings) if settings else None
        # List no slots for a displaced plugin's other resources, or that plugin would go on offering the GPUs
        # under a name that the pool does not use.
        listed: Slots = dict.fromkeys(self._vendor_plugins if serving else (), ())
        listed = {
            name: slots
            for name, slots in (listed | self._slots(serving, entries)).items()
            if name not in left_to_others
        }
        self._record(serving, {*own.intersection(self.assignments.registered), *listed})
        self.takeover.sync(action if serving or action == "GiveBack" else "", self._vendor_plugins)
        self.servers.offer(listed, left_to_others, pre_start=self._needs_pre_start(serving, entries))

    def _can_take_over(self, spec: HerdNodeSpec) -> bool:
        """Returns whether the agent could offer the GPUs. If not, a working vendor's plugin is left alone."""
        if self.serving or not self._vendor_plugins:
            return True
        obstacle = (
            self.assignments.error or (spec.fractional and self._runtime.problem) or self._claims_held()
        )
        return bool(self._inventory.current.gpus) and not obstacle

    def _record(self, serving: ActivePluginConfig | None, own: set[str]) -> None:
        before = self.serving
        resources = tuple(sorted(own))
        if before and not (serving and serving.settings.fractional == before.settings.fractional):
            try:
                (self.fractional if before.settings.fractional else self.plain).clear()
            except OSError as error:
                raise HerdError(f"cannot remove the files of mode DevicePlugin: {error}") from error
        # A full disk must not stop updates to the kubelet. The node then takes no new pod.
        self._checkpoint.update_best_effort(serving=serving, resources=resources)
        if serving:
            self._began.set()

    def _settings(
        self, wanted: HerdNodeSpec | None, entries: list[PodDeviceEntry]
    ) -> tuple[HerdNodeSpec | None, str]:
        """Returns the settings to serve now and, if they are not the `wanted` settings, the reason."""
        present = self.serving.settings if self.serving else None
        if not present and wanted and self._claims_held():
            return None, "claims from mode DRA still hold GPUs"
        # Adopted pods count as plain or fractional according to the pool's settings at the takeover.
        adopted_are_fractional = (present or wanted or HerdNodeSpec()).fractional
        kinds = {adopted_are_fractional if entry.adopted else entry.fractional for entry in entries}
        if present and self.assignments.may_be_incomplete:
            kinds.add(present.fractional)
        if not (others := kinds - ({wanted.fractional} if wanted else set())):
            return wanted, ""
        pods = max(1, len({entry.pod_uid for entry in entries}))
        earlier = present or replace(wanted or HerdNodeSpec(), mode="DevicePlugin", fractional=others.pop())
        return earlier, self.assignments.error or f"{pods} pod(s) still hold GPUs under the earlier settings"

    def _serving(self, settings: HerdNodeSpec) -> ActivePluginConfig:
        """Returns the GPUs to list under these settings.

        Until the first scan ends, the GPUs of the last run are listed, because the kubelet does not wait.
        """
        earlier = self._health.known(self.serving.gpus) if self.serving else ()
        closed = self.blocker or self._disk.problem or (settings.fractional and self._runtime.problem)
        if not self._inventory.scanned.is_set():
            gpus = earlier
            if closed or self._first_scan_is_late:
                gpus = tuple(replace(gpu, max_shares=0) for gpu in earlier)
        else:
            shares = 0 if closed else settings.max_shares
            gpus = gpu_statuses(settings, self._inventory.with_settings(settings), earlier, shares)
        return ActivePluginConfig(settings, with_health(gpus, self._health.faults, self._health.settings))

    def _slots(self, serving: ActivePluginConfig | None, entries: list[PodDeviceEntry]) -> Slots:
        if not serving:
            return {}
        held = self.held(serving.gpus, entries)
        listed = self._list_slots(serving.settings, serving.gpus, held)
        unheld = self._list_unheld_slots(serving.settings, serving.gpus, HeldSlots())
        tainted, draining = tainted_devices(serving.gpus), tainted_devices(serving.gpus, DRAIN)
        withdrawn = tainted | {gpu.device_id for gpu in serving.gpus if gpu.health == "Unavailable"}
        self._holds_outdated_slots = any(
            _counts(slots) != _counts(unheld.get(name, ()))
            or not withdrawn.isdisjoint(map(device_of, held.ids.get(name, ())))
            for name, slots in listed.items()
        )
        self._healthy_slots = {
            name: sum(slot.healthy and device_of(slot.id) not in draining for slot in listed[name])
            for name in sorted({gpu.resource for gpu in serving.gpus if gpu.taints} & listed.keys())
            if not serving.settings.fractional
        }
        if self.assignments.readmitting:
            return list_slots(serving.settings, serving.gpus, held, readmitting=True)
        return listed


def _counts(listed: Collection[Slot]) -> tuple[int, int]:
    """Returns the capacity and the allocatable number that the Node shows for these slots."""
    return len(listed), sum(slot.healthy for slot in listed)
