"""Keeps containers working that got their GPUs from a vendor's own device plugin."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence

from gpuherd.apis.gpuherd.gpu_pool import Unsized
from gpuherd.apis.gpuherd.placement import AdmittedPod
from gpuherd.apis.k8s.core import Pod
from gpuherd.device_plugin.adoption import VendorAssignment, adopted_placement
from gpuherd.device_plugin.agent.assignments import KubeletAssignments
from gpuherd.device_plugin.agent.pod_lookup import PodLookup
from gpuherd.device_plugin.slots import device_of
from gpuherd.kubelet.cdi import RUNTIME_LAG, CdiFiles
from gpuherd.kubelet.device_checkpoint import PodDeviceEntry
from gpuherd.node_state.checkpoint import CheckpointStore
from gpuherd.node_state.inventory import InventoryCache
from gpuherd.placement.request_parsing import container_requests
from gpuherd.placement.reservations import resources_per_gpu
from gpuherd.util.errors import HerdError
from gpuherd.vendors.plugin_cdi import plugin_cdi_specs

log = logging.getLogger(__name__)


class AdoptedPods:
    """Records adopted pods, checks their GPUs, and restores the CDI specs that they need.

    The kubelet reuses the vendor plugin's `Allocate` response for as long as the pod lives.
    """

    def __init__(
        self,
        checkpoint: CheckpointStore,
        inventory: InventoryCache,
        files: CdiFiles,
        pods: PodLookup,
        assignments: KubeletAssignments,
        on_change: Callable[[], None],
    ) -> None:
        self._checkpoint = checkpoint
        self._inventory = inventory
        self._files = files
        self._pods = pods
        self._assignments = assignments
        self._on_change = on_change
        self._ended: set[str] = set()  # UIDs of ended pods, which the kubelet's checkpoint keeps for a while

    async def record_pods(self) -> None:
        """Records the adopted pods of a fractional pool in the agent's checkpoint.

        No other pod may be admitted before they are recorded.
        """
        serving = self._checkpoint.current.serving
        new = defaultdict(list)
        for entry in self._entries:
            if entry.pod_uid not in self._checkpoint.current.pods and self._assignments.has_pod_dir(
                entry.pod_uid
            ):
                grants = entry.hami_grants if entry.from_hami else None
                new[entry.pod_uid].append(
                    VendorAssignment(entry.container, entry.ids, entry.tile_mask, grants)
                )
        self._ended &= new.keys()
        if not (serving and serving.settings.fractional and (uids := new.keys() - self._ended)):
            return
        listed = await self._pods.listing(serving.settings.kubelet)
        pods = listed or await self._pods.fetch_each(uids, self._assignments.entries)
        for uid in sorted(uids - self._checkpoint.current.pods.keys()):
            if (pod := pods.get(uid)) and not pod.ended:
                self._record(uid, pod, new[uid], serving.settings.unsized_containers)
            elif pod or not listed:  # a kubelet that has just started lists only some of its pods
                self._ended.add(uid)

    def _record(self, uid: str, pod: Pod, given: Sequence[VendorAssignment], unsized: Unsized) -> None:
        checkpoint = self._checkpoint.current
        others = [other.holds for other in checkpoint.pods.values()]
        gpus = checkpoint.serving.gpus if checkpoint.serving else ()
        placement = adopted_placement(pod, given, gpus, others, unsized)
        reservations = resources_per_gpu(container_requests(pod), placement, gpus)
        record = AdmittedPod(pod.metadata.namespace, pod.name, placement, reservations, adopted=True)
        self._checkpoint.update(pods={**checkpoint.pods, uid: record})
        log.info("adopted pod %s on %s", pod.key, ", ".join(sorted(reservations)))
        self._on_change()

    async def pre_start(self, matches: Sequence[PodDeviceEntry]) -> None:
        """Refuses a container whose slots now name other GPUs than its record, and restores CDI specs."""
        names = {gpu.plugin.device_id: gpu.name for gpu in self._inventory.usable.values()}
        for entry in matches:
            record = self._checkpoint.current.pods.get(entry.pod_uid)
            counted = (
                {assignment.gpu for assignment in record.placement.get(entry.container, ())}
                if record
                else None
            )
            if counted and not counted.issuperset(map(names.get, map(device_of, entry.ids_of_gpus))):
                raise HerdError(
                    "the GPUs have been renumbered, and the container's slots now name other GPUs; "
                    "delete the pod"
                )
        if self.restore():
            await asyncio.sleep(RUNTIME_LAG)

    def restore(self) -> bool:
        """Writes the vendor plugin's CDI specs that a reboot has removed. Returns whether any was written."""
        cdi_ids = {cdi_id for entry in self._entries for cdi_id in entry.cdi_ids}
        specs = plugin_cdi_specs(cdi_ids, self._inventory.current) if cdi_ids else []
        written = [
            spec.file for spec in specs if self._files.write_if_missing(spec.file, spec.needed, spec.spec)
        ]
        if written:
            log.info("wrote %s for adopted containers", ", ".join(written))
        return bool(written)

    @property
    def _entries(self) -> list[PodDeviceEntry]:
        own = self._checkpoint.current.resources
        return [entry for entry in self._assignments.entries if entry.adopted and entry.resource in own]
