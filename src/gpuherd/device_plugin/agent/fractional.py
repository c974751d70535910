"""Matches the kubelet's calls to the pods of a fractional pool, and admits each pod to its GPUs."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpuherd.apis.cdi import ContainerEdits
from gpuherd.apis.gpuherd.limits import GpuLimits, GpuShare
from gpuherd.apis.gpuherd.placement import AdmittedPod, GpuReservations, PodPlacement
from gpuherd.apis.k8s.core import Pod
from gpuherd.device_plugin.admission import AdmissionResult, admit
from gpuherd.device_plugin.agent.pod_lookup import PodLookup
from gpuherd.device_plugin.agent.server import AllocateResult
from gpuherd.kubelet.cdi import RUNTIME_LAG, CdiFiles, CdiRestorer
from gpuherd.kubelet.device_checkpoint import SHARE_KIND, PodDeviceEntry
from gpuherd.limits.agent.enforcer import LimitEnforcer
from gpuherd.limits.edits import edits_for_shares
from gpuherd.limits.hook import limits_in
from gpuherd.limits.shares import container_shares, holdings_of_pod
from gpuherd.node_state.checkpoint import ActivePluginConfig, CheckpointStore
from gpuherd.node_state.inventory import InventoryCache
from gpuherd.placement.node_allocations import allocation_from_annotations
from gpuherd.placement.request_parsing import container_requests
from gpuherd.placement.reservations import resources_per_gpu
from gpuherd.util.backoff import Backoff
from gpuherd.util.errors import HerdError
from gpuherd.vendors.intel.tiles import is_composite
from gpuherd.vendors.spec import AssignedGpu

log = logging.getLogger(__name__)

_OWNER = "pod-"
# With the last pause added, this is within `LONGEST_CALL`. The kubelet then calls again.
_WAIT_FOR_LEAVING = 5.0
_LONGEST_EXIT = 120.0  # for the containers of a pod that was deleted by force


class FractionalAllocator:
    """Admits the pods of a fractional pool, and writes their CDI specs.

    A pod is saved in the checkpoint before its files are written, and dropped after they are removed.
    """

    def __init__(
        self,
        checkpoint: CheckpointStore,
        inventory: InventoryCache,
        limits: LimitEnforcer,
        files: CdiFiles,
        pods: PodLookup,
        kubelet_dir: Path,
        on_change: Callable[[], None],
    ) -> None:
        self._checkpoint = checkpoint
        self._inventory = inventory
        self._limits = limits
        self._files = files
        self._restorer = CdiRestorer(files, self._rewrite_each)
        self._pods = pods
        self._pods_dir = kubelet_dir / "pods"
        self._on_change = on_change
        self._missing_since: dict[str, float] = {}

    @property
    def _admitted(self) -> dict[str, AdmittedPod]:
        return self._checkpoint.current.pods

    @property
    def _refused(self) -> dict[str, str]:
        """Why each refused pod was refused, by UID.

        A refusal is never withdrawn, since the controller may be about to evict the pod for it.
        """
        return self._checkpoint.current.refused

    @property
    def _serving(self) -> ActivePluginConfig:
        if not (serving := self._checkpoint.current.serving):
            raise HerdError("the node no longer offers its GPUs through a device plugin")
        return serving

    @property
    def placements(self) -> list[PodPlacement]:
        """The placement of each admitted pod, and the refusal of each refused pod, for the node's report."""
        return [
            *(PodPlacement(uid, pod.placement, adopted=pod.adopted) for uid, pod in self._admitted.items()),
            *(PodPlacement(uid, refusal=refusal) for uid, refusal in self._refused.items()),
        ]

    def has_decided(self, uid: str) -> bool:
        """Returns whether the pod has been admitted or refused."""
        return uid in self._admitted or uid in self._refused

    def allocate(self) -> AllocateResult:
        """Answers `Allocate` with a random CDI name, which `pre_start` later defines.

        The call names no pod, so the GPUs cannot be chosen yet. Each name is new, since runtimes cache names.
        """
        # Override the variable, with which an image may ask the vendor's runtime for all GPUs.
        variables = {gpu.plugin.variable for gpu in self._inventory.current.gpus} - {""}
        return AllocateResult(
            ContainerEdits(env=tuple(f"{name}=void" for name in variables)),
            (f"{SHARE_KIND}={secrets.token_hex(16)}",),
        )

    async def pre_start(self, matches: Sequence[PodDeviceEntry], entries: Sequence[PodDeviceEntry]) -> None:
        """Admits the pod if it is new, and writes the CDI spec of all its containers.

        The kubelet has allocated slots to all of them by the time the first container starts.
        """
        uid = matches[0].pod_uid
        record = self._admitted.get(uid) or await self._admit(uid, entries)
        own = (entry for entry in entries if entry.pod_uid == uid)
        names = {cdi_id.rpartition("=")[2]: entry.container for entry in own for cdi_id in entry.cdi_ids}
        record = replace(record, cdi_names=record.cdi_names | names)
        self._checkpoint.update(pods={**self._admitted, uid: record})
        self._on_change()
        if self._write_files(uid, record):
            await asyncio.sleep(RUNTIME_LAG)
        for assignment in (
            assigned for entry in matches for assigned in record.placement.get(entry.container, ())
        ):
            if assignment.gpu not in self._inventory.usable:
                raise HerdError(
                    f"its GPU {assignment.gpu} cannot be used just now; see `gpuherd get gpus -o wide`"
                )

    def restore(self) -> None:
        """Rewrites the admitted pods' files that were lost or that no longer match the hardware."""
        if self._admitted:
            self._restorer.restore(self._admitted, self._inventory.usable, self._serving.settings.by_path)

    def _rewrite_each(self) -> bool:
        for uid, record in self._admitted.items():
            if self._write_files(uid, record):
                log.info("rewrote the CDI spec of pod %s/%s", record.namespace, record.name)
        return True

    def clean_up(self, active: Collection[str]) -> set[str]:
        """Forgets the pods that have no directory and are not in the kubelet's checkpoint (`active`).

        The kubelet updates its checkpoint when prompted, and removes a directory once the containers have
        stopped. Returns the pods that have no directory but are still `active`, for which the kubelet must be
        prompted.
        """
        present = {pod_dir.name for pod_dir in self._pods_dir.iterdir()}
        known = {*self._admitted, *self._refused, *self._with_files()}
        self._forget(known - present - set(active))
        return (known - present).intersection(active)

    def clear(self) -> None:
        """Forgets all pods, and removes their files."""
        self._forget({*self._admitted, *self._refused, *self._with_files()})

    def _with_files(self) -> set[str]:
        return {owner.removeprefix(_OWNER) for owner in self._files.owners() if owner.startswith(_OWNER)}

    async def _admit(self, uid: str, entries: Sequence[PodDeviceEntry]) -> AdmittedPod:
        """Returns the record of a pod that fits on the node's GPUs, or raises HerdError.

        Nothing is awaited between the decision and its record, so no two pods can take the same capacity.
        """
        active = {entry.pod_uid for entry in entries}
        leaving = self._admitted.keys() - active
        listed = await self._pods.listing(self._serving.settings.kubelet)
        # A pod with files and no record was started before the state was lost.
        pods = listed or await self._fetch({uid} | (self._with_files() & active), entries)
        if record := self._admitted.get(uid):
            return record
        if not (pod := pods.get(uid)):
            raise HerdError(f"pod {uid} has been deleted, or its name cannot be found on the node")
        self._forget(
            other for other, other_pod in pods.items() if other_pod.ended and other in self._admitted
        )
        if (
            not listed and not self._admission_result(uid, pods, leaving).as_promised
        ):  # the pod must yield to other pods' placements
            pods |= await self._fetch(active - pods.keys(), entries)
        backoff = Backoff(first=0.2, limit=2.0)
        deadline = time.monotonic() + _WAIT_FOR_LEAVING
        # Do not move or refuse the pod because of a departing pod, whose containers may have stopped by now.
        while not (result := self._admission_result(uid, pods, leaving)).as_promised and (
            awaited := leaving & self._admitted.keys()
        ):
            if time.monotonic() > deadline:
                other = self._admitted[min(awaited)]
                raise HerdError(f"waiting for pod {other.namespace}/{other.name} to release its GPU")
            await asyncio.sleep(backoff.next())
            listed = await self._pods.listing(self._serving.settings.kubelet)
            pods = pods | (listed or {})  # the extender has gone on placing other pods
            await self._forget_stopped(awaited, listed)
        if record := self._admitted.get(uid):
            return record
        if pods[uid].ending and not result.as_promised:  # the extender would not count its new placement
            raise HerdError("the pod is being deleted")
        if uid in self._refused:
            result = AdmissionResult(None, reason=self._refused[uid])
        if not result.placement:
            if result.final:
                self._checkpoint.update(refused={**self._refused, uid: result.reason})
                self._on_change()
            raise HerdError(f"the pod fits on none of the node's GPUs: {result.reason}")
        gpus = sorted(
            {assignment.gpu for assignments in result.placement.values() for assignment in assignments}
        )
        log.info("pod %s %s %s", pod.key, "has" if result.as_promised else "is fitted on", ", ".join(gpus))
        containers = pod.spec.all_containers
        record = AdmittedPod(
            pod.metadata.namespace,
            pod.name,
            result.placement,
            resources_per_gpu(container_requests(pod), result.placement, self._serving.gpus),
            composite=tuple(container.name for container in containers if is_composite(container)),
            shares=container_shares(pod, result.placement, self._serving.gpus),
        )
        if uid in self._with_files():  # its containers may be running
            return replace(record, limits=limits_in(self._files.read_spec(_OWNER + uid)))
        return replace(
            record, limits=self._limits.choose(holdings_of_pod(uid, record, self._inventory.usable))
        )

    async def _fetch(self, uids: set[str], entries: Sequence[PodDeviceEntry]) -> dict[str, Pod]:
        """Fetches from the API server those pods in `uids` that have not been admitted."""
        return await self._pods.fetch_each(uids - self._admitted.keys(), entries)

    def _admission_result(self, uid: str, pods: Mapping[str, Pod], leaving: set[str]) -> AdmissionResult:
        serving = self._serving
        started = self._with_files()
        if uid in started and (allocation := allocation_from_annotations(pods[uid], serving.gpus)):
            # The pod's other containers may be running on those GPUs.
            return AdmissionResult(allocation.placement, as_promised=True)
        held = [record.holds for other, record in self._admitted.items() if other != uid]
        expected: list[GpuReservations] = []
        for other in pods.keys() - self._admitted.keys() - self._refused.keys() - leaving - {uid}:
            if not pods[other].ended and (
                allocation := allocation_from_annotations(pods[other], serving.gpus)
            ):
                (held if other in started else expected).append(allocation.reservations)
        return admit(pods[uid], serving.settings, serving.gpus, held, expected)

    async def _forget_stopped(self, leaving: set[str], listed: Mapping[str, Pod] | None) -> None:
        """Forgets the pods in `leaving` whose containers have stopped.

        The pod's directory alone does not show that: an ended pod keeps its directory until it is deleted,
        and a stuck volume can keep the directory indefinitely.
        """
        for uid in leaving:
            if record := self._admitted.get(uid):
                pod = (
                    await self._pods.fetch(uid, record.namespace, record.name)
                    if listed is None
                    else listed.get(uid)
                )
                if pod:
                    stopped = pod.ended
                else:
                    missing_for = time.monotonic() - self._missing_since.setdefault(uid, time.monotonic())
                    stopped = missing_for > _LONGEST_EXIT or not (self._pods_dir / uid).exists()
                if stopped:
                    self._forget([uid])

    def _write_files(self, uid: str, record: AdmittedPod) -> bool:
        """Writes the pod's CDI spec and by-path links, and returns whether the spec changed.

        A container whose GPU is gone is left out: its old device nodes may by now be another GPU's.
        """
        usable = self._inventory.usable
        devices = {}
        for name, container in record.cdi_names.items():
            assignments = record.placement.get(container, ())
            if assignments and all(assignment.gpu in usable for assignment in assignments):
                gpus = [usable[assignment.gpu] for assignment in assignments]
                links = self._files.by_path(_OWNER + uid, container, gpus, self._serving.settings.by_path)
                assigned = [
                    AssignedGpu(
                        usable[assignment.gpu],
                        assignment.tiles,
                        composite=container in record.composite,
                        share=record.shares.get(container, {}).get(assignment.gpu, GpuShare()),
                        limits=record.limits.get(assignment.gpu, GpuLimits()),
                    )
                    for assignment in assignments
                ]
                devices[name] = edits_for_shares(assigned, links, self._limits.hook_dir)
        return self._files.write_spec(_OWNER + uid, SHARE_KIND, devices)

    def _forget(self, uids: Iterable[str]) -> None:
        gone = set(uids)
        for uid in gone:
            self._files.remove(_OWNER + uid)
            self._missing_since.pop(uid, None)
        if not gone.isdisjoint({*self._admitted, *self._refused}):
            self._checkpoint.update(
                pods={uid: pod for uid, pod in self._admitted.items() if uid not in gone},
                refused={uid: reason for uid, reason in self._refused.items() if uid not in gone},
            )
            self._on_change()
