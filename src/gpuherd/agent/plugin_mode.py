"""Mode DevicePlugin: which slots the node lists, and when it may begin and end."""

import asyncio
import logging
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from gpuherd.agent.fractions import Fractions
from gpuherd.agent.hardware import Hardware
from gpuherd.agent.plain_slots import PlainSlots
from gpuherd.agent.runtime import RuntimeCheck
from gpuherd.agent.state import Serving, StateFile
from gpuherd.kubelet.device_checkpoint import Checkpoint, Entry, read_checkpoint
from gpuherd.kubelet.device_plugin import Allocation, DevicePlugins, rival_resources
from gpuherd.kubelet.pod_resources import slot_holders
from gpuherd.model.api import HerdNodeSpec, HerdNodeStatus, PluginStatus
from gpuherd.model.errors import HerdError
from gpuherd.model.placement import PodPlacement, Seat
from gpuherd.model.resources import GPU_RESOURCE
from gpuherd.pools.gpu_status import gpu_statuses
from gpuherd.sharing.edits import monitoring_edits
from gpuherd.sharing.slots import (
    MONITORING_SLOT,
    Slot,
    device_of,
    is_fractional,
    monitoring_resource,
    preferred,
    slots,
)
from gpuherd.support.folders import watch_folders
from gpuherd.support.tasks import wait_for_event

log = logging.getLogger(__name__)

_SWEEP_SECONDS = (600, 1800)
_CHECKPOINT_LAG = 2.0  # the kubelet records an allocation just after it is answered


class PluginMode:
    """Serving starts once no claim is prepared, and ends once the kubelet's checkpoint has no holder.

    From a change of mode to that end, every slot is unhealthy: no new pod comes, and old ones can restart.
    """

    def __init__(
        self,
        state: StateFile,
        hardware: Hardware,
        runtime: RuntimeCheck,
        plain: PlainSlots,
        fractions: Fractions,
        claims_held: Callable[[], bool],
        folder: Path,
        kubelet_dir: Path,
        on_change: Callable[[], None],
    ) -> None:
        self.uninstalling = False
        self.blocker = ""  # what keeps the pool's settings from taking effect
        self.plugins = DevicePlugins(folder, self, on_change)
        self._state = state
        self._hardware = hardware
        self._runtime = runtime
        self._plain = plain
        self._fractions = fractions
        self._claims_held = claims_held
        self._folder = folder
        self._pods_dir = kubelet_dir / "pods"
        self._kubelet_dir = kubelet_dir
        self._on_change = on_change
        self._checkpoint = Checkpoint([], ())  # the last that could be read
        self._checkpoint_error = ""
        self._rivals: set[str] = set()
        self._allocated_at = float("-inf")
        self._holds_outdated_slots = False
        self._began = asyncio.Event()

    @property
    def serving(self) -> Serving | None:
        return self._state.current.serving

    @property
    def status(self) -> PluginStatus:
        own, rivals = self._state.current.resources, tuple(sorted(self._rivals))
        if not (serving := self.serving):
            return PluginStatus(resources=own, rivals=rivals)
        fractional = serving.settings.fractional
        placements = self._fractions.placements if fractional else self._plain_placements(serving)
        return PluginStatus(
            slots="Fractional" if fractional else "Plain",
            resources=own,
            rivals=rivals,
            vendors=self._hardware.inventory.vendors,
            placements=tuple(sorted(placements, key=lambda placement: placement.uid)),
        )

    def served_by(self, spec: HerdNodeSpec) -> tuple[str, ...]:
        """The controller cannot tell our own resources from a rival's until we have reported them."""
        return tuple(sorted(set(spec.served_by).difference(self._state.current.resources) | self._rivals))

    async def run(self) -> None:
        """Clean up when the kubelet lets go of a pod, and now and then in case an event was missed."""
        kubelet_changed = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.plugins.run())
            await self._began.wait()
            tasks.create_task(watch_folders([self._folder, self._pods_dir], kubelet_changed.set))
            while True:
                try:
                    self.update()
                    self._on_change()
                    if checkpoint := read_checkpoint(self._folder):
                        self._fractions.clean_up({entry.pod_uid for entry in checkpoint.entries})
                except (HerdError, OSError) as error:
                    log.warning("not cleaning up: %s", error)
                await wait_for_event(kubelet_changed, random.uniform(*_SWEEP_SECONDS))

    async def after_scan(self) -> None:
        try:
            self.update()
            if serving := self.serving:
                (self._fractions if serving.settings.fractional else self._plain).restore()
        except (HerdError, OSError) as error:
            log.warning("%s", error)
        if self.serving and (self.blocker or self._holds_outdated_slots):
            with suppress(HerdError):  # otherwise a pod that has ended stays in the checkpoint
                await slot_holders(self._kubelet_dir)
                self.plugins.list_again()

    def follow(self, reported: HerdNodeStatus) -> None:
        """The last report makes up for a lost state file. A new HerdNode is the way to forget lost GPUs."""
        if (serving := self.serving) and not reported.conditions:
            present = tuple(gpu for gpu in serving.gpus if gpu.health != "Lost")
            self._state.update(serving=replace(serving, gpus=present))
        self.update(reported.device_plugin.resources)

    def update(self, reported: Sequence[str] = ()) -> None:
        spec, own = self._state.current.settings, {*self._state.current.resources, *reported}
        if spec is None or not (spec.mode == "DevicePlugin" or own or self.serving):
            self._rivals, self.blocker = set(), ""
            return
        self._read_checkpoint()
        self._rivals = rival_resources(self._folder)
        own -= self._rivals
        wanted = spec.mode == "DevicePlugin" and not (
            self.uninstalling or self._rivals or set(spec.served_by) - own
        )
        entries = [entry for entry in self._checkpoint.entries if wanted or entry.resource in own]
        settings, self.blocker = self._settings(spec if wanted else None, entries)
        listed = {}
        if serving := settings and self._serving(settings):
            self._began.set()
            listed = self._slots(serving, entries)
        if (before := self.serving) and (
            not serving or serving.settings.fractional != before.settings.fractional
        ):
            (self._fractions if before.settings.fractional else self._plain).clear()
        own = {name for name in own if name in self._checkpoint.registered}.union(
            filter(GPU_RESOURCE.fullmatch, listed)
        )
        self._state.update(serving=serving, resources=tuple(sorted(own)))
        self.plugins.offer(listed, self._rivals)

    def _read_checkpoint(self) -> None:
        try:
            self._checkpoint, self._checkpoint_error = read_checkpoint(self._folder) or Checkpoint([], ()), ""
        except HerdError as error:
            self._checkpoint_error = str(error)

    def _settings(self, wanted: HerdNodeSpec | None, entries: list[Entry]) -> tuple[HerdNodeSpec | None, str]:
        """What to serve by now, and if that is not what is wanted, why."""
        present = self.serving.settings if self.serving else None
        kinds = {is_fractional(entry.ids[0]) for entry in entries if entry.ids}
        unsure = self._checkpoint_error or time.monotonic() - self._allocated_at < _CHECKPOINT_LAG
        if present and unsure:
            kinds.add(present.fractional)
        if not present and wanted and self._claims_held():
            return None, "claims from mode DRA still hold GPUs"
        if others := kinds - ({wanted.fractional} if wanted else set()):
            pods = len({entry.pod_uid for entry in entries})
            blocker = (
                self._checkpoint_error or f"{max(1, pods)} pod(s) still hold GPUs under the earlier settings"
            )
            return present or replace(
                wanted or HerdNodeSpec(), mode="DevicePlugin", fractional=others.pop()
            ), blocker
        return wanted, ""

    def _serving(self, settings: HerdNodeSpec) -> Serving:
        """Until the first scan, the GPUs of the last run are listed: the kubelet does not wait."""
        earlier = self.serving.gpus if self.serving else ()
        closed = self.blocker or (settings.fractional and self._runtime.problem)
        if self._hardware.scanned.is_set():
            return Serving(
                settings,
                gpu_statuses(
                    settings,
                    self._hardware.inventory_for(settings),
                    earlier,
                    0 if closed else settings.max_shares,
                ),
            )
        return Serving(settings, tuple(replace(gpu, max_shares=0) for gpu in earlier) if closed else earlier)

    def _slots(self, serving: Serving, entries: list[Entry]) -> dict[str, tuple[Slot, ...]]:
        held: dict[str, set[str]] = defaultdict(set)
        for entry in entries:
            held[entry.resource].update(entry.ids)
        listed = slots(serving.settings, serving.gpus, held)
        ids = {resource: {slot.id for slot in same} for resource, same in listed.items()}
        self._holds_outdated_slots = any(taken - ids[resource] for resource, taken in held.items())
        for gpu in serving.gpus:
            if name := monitoring_resource(serving.settings, gpu):
                listed[name] = (Slot(MONITORING_SLOT),)
        return {resource: same for resource, same in listed.items() if resource not in self._rivals}

    def _plain_placements(self, serving: Serving) -> list[PodPlacement]:
        names = {
            gpu.device_id: gpu.name for gpu in sorted(serving.gpus, key=lambda gpu: gpu.health == "Healthy")
        }
        pods: dict[str, PodPlacement] = {}
        for entry in self._checkpoint.entries:
            if (self._pods_dir / entry.pod_uid).exists():
                containers = pods.setdefault(entry.pod_uid, PodPlacement(entry.pod_uid)).containers
                seats = (Seat(names[device]) for device in map(device_of, entry.ids) if device in names)
                containers[entry.container] = tuple(
                    sorted((*containers.get(entry.container, ()), *seats), key=lambda seat: seat.gpu)
                )
        return list(pods.values())

    def prefer(self, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
        policy = self.serving.settings.allocation_policy if self.serving else "none"
        islands = {
            gpu.plugin.device_id: gpu.link_group or gpu.numa_node for gpu in self._hardware.usable.values()
        }
        return preferred(policy, available, required, size, islands)

    async def allocate(self, resource: str, ids: Sequence[str]) -> Allocation:
        serving = await self._ready()
        if not GPU_RESOURCE.fullmatch(resource):
            names = {
                gpu.name for gpu in serving.gpus if monitoring_resource(serving.settings, gpu) == resource
            }
            return Allocation(
                monitoring_edits(gpu for name, gpu in self._hardware.usable.items() if name in names)
            )
        if any(is_fractional(one) != serving.settings.fractional for one in ids):
            raise HerdError("the node's pool has just changed; create the pod again")
        self._allocated_at = time.monotonic()
        if serving.settings.fractional:
            return self._fractions.allocate()
        return self._plain.allocate(ids, serving.settings.by_path)

    async def pre_start(self, resource: str, ids: Sequence[str]) -> None:
        serving = await self._ready()
        await self._hardware.rescan()  # a driver reload may just have renumbered the cards
        self.update()
        self._on_change()
        matches = self._checkpoint.matching(resource, ids)
        if not any(map(is_fractional, ids)):
            return self._plain.pre_start(ids, matches, serving.settings.by_path)
        if problem := self._checkpoint_error or self._runtime.problem:
            raise HerdError(problem)
        if len({entry.pod_uid for entry in matches}) != 1:
            self.plugins.list_again()
            raise HerdError(f"the kubelet's checkpoint does not name one pod for {resource} {', '.join(ids)}")
        return await self._fractions.pre_start(matches, self._checkpoint.entries)

    async def _ready(self) -> Serving:
        await self._hardware.scanned.wait()
        if not self.serving:
            raise HerdError("the node no longer offers its GPUs through a device plugin")
        return self.serving
