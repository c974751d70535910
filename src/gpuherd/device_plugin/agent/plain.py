"""A plain pool's slots. Each belongs to a GPU, so `Allocate` can answer in full."""

import hashlib
import logging
from collections.abc import Iterable, Sequence

from gpuherd.apis.cdi import ContainerEdits, merge_edits
from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.apis.gpuherd.gpu_pool import ByPath
from gpuherd.apis.gpuherd.herd_node import GpuStatus, HerdNodeSpec
from gpuherd.apis.gpuherd.limits import GpuLimits
from gpuherd.apis.gpuherd.placement import GpuAssignment, PodPlacement
from gpuherd.apis.k8s.resource import DRIVER
from gpuherd.device_plugin.agent.server import AllocateResult
from gpuherd.device_plugin.slots import by_device_id, device_of
from gpuherd.kubelet.cdi import CdiFiles
from gpuherd.kubelet.device_checkpoint import PodDeviceEntry
from gpuherd.limits.agent.enforcer import LimitEnforcer
from gpuherd.limits.edits import edits_for_shares
from gpuherd.limits.hook import hook_edits
from gpuherd.limits.shares import is_whole, share_of_slots
from gpuherd.node_state.inventory import InventoryCache
from gpuherd.node_state.runtime_check import RuntimeCheck
from gpuherd.util.errors import HerdError
from gpuherd.vendors.container_edits import Delivery
from gpuherd.vendors.spec import AssignedGpu

log = logging.getLogger(__name__)

_KIND = f"{DRIVER}/gpu"
_OWNER = "slots"


class PlainAllocator:
    """Gives the containers of a plain pool the GPUs that their slots name."""

    def __init__(
        self, inventory: InventoryCache, runtime: RuntimeCheck, limits: LimitEnforcer, files: CdiFiles
    ) -> None:
        self._inventory = inventory
        self._runtime = runtime
        self._limits = limits
        self._files = files

    def allocate(self, ids: Sequence[str], settings: HerdNodeSpec) -> AllocateResult:
        """Returns the device nodes, links and CDI IDs of the slots' GPUs.

        A toolkit's libraries and hooks come through CDI, or else NVIDIA's runtime adds them from a variable.
        """
        gpus = self._gpus(ids)
        if len(gpus) < len(ids):
            log.warning("a container that asks for %d GPUs gets %d different ones", len(ids), len(gpus))
        self.restore()
        with_cdi = [gpu for gpu in gpus if gpu.toolkit_edits]
        if settings.uses_nvidia_runtime(runtime_has_cdi=not self._runtime.problem):
            with_cdi = []
        # CRI-O refuses a privileged container any device that has another path on the node.
        delivery: Delivery = "allocate-by-links" if self._runtime.name == "containerd" else "allocate"
        assigned = [self._assigned(gpu, ids, settings) for gpu in gpus]
        links = self._links(gpus, settings.by_path)
        edits = edits_for_shares(assigned, links, self._limits.hook_dir, delivery=delivery)
        return AllocateResult(edits, tuple(f"{_KIND}={gpu.name}" for gpu in with_cdi), _names(ids, gpus))

    def pre_start(self, ids: Sequence[str], entries: Sequence[PodDeviceEntry], by_path: ByPath) -> None:
        self.check(ids, entries)
        self._links(self._gpus(ids), by_path)
        self.restore()

    def check(self, ids: Sequence[str], entries: Sequence[PodDeviceEntry]) -> None:
        """Raises HerdError if the slots' GPUs are unusable, or are no longer the GPUs that were allocated.

        The kubelet reuses the `Allocate` response for a pod's whole life, even once its device nodes belong
        to another GPU.
        """
        gpus = self._gpus(ids)
        if any(entry.gpus not in ((), _names(ids, gpus)) for entry in entries):
            raise HerdError(
                "the GPUs have been renumbered, and the container's slots now name other GPUs; delete the pod"
            )
        own = {node for gpu in gpus for node in gpu.device_nodes}
        others = {node for gpu in self._inventory.current.gpus for node in gpu.device_nodes} - own
        if wrong := sorted(others.intersection(node for entry in entries for node in entry.device_nodes)):
            raise HerdError(
                f"the GPUs have been renumbered, and {wrong[0]} now belongs to another GPU; delete the pod"
            )

    def can_start(self, entry: PodDeviceEntry) -> bool:
        try:
            self.check(entry.ids, [entry])
        except HerdError:
            return False
        return True

    def restore_links(self, entries: Iterable[PodDeviceEntry], by_path: ByPath) -> None:
        """Recreates the by-path links of the containers that gpuherd allocated and that can still start."""
        for entry in entries:
            if not entry.adopted and self.can_start(entry):
                self._links(self._gpus(entry.ids), by_path)

    def restore(self) -> None:
        """Writes the CDI spec of the usable GPUs that need a toolkit's edits."""
        usable = {} if self._runtime.problem else self._inventory.usable
        devices = {
            name: merge_edits([hook_edits([AssignedGpu(gpu)], self._limits.hook_dir), gpu.edits])
            for name, gpu in usable.items()
            if gpu.toolkit_edits
        }
        self._files.write_spec(_OWNER, _KIND, devices)

    def clear(self) -> None:
        self._files.remove(_OWNER)

    def _assigned(self, gpu: Gpu, ids: Sequence[str], settings: HerdNodeSpec) -> AssignedGpu:
        slots = sum(device_of(slot_id) == gpu.plugin.device_id for slot_id in ids)
        share = share_of_slots(slots, settings.max_shares_with(gpu.memory_limit), gpu)
        uses_mps = settings.cooperative_limits and not is_whole(share, gpu)
        limits = GpuLimits(mps_dir=self._limits.mps.directory_of(gpu)) if uses_mps else GpuLimits()
        return AssignedGpu(gpu, share=share, limits=limits)

    def _gpus(self, ids: Sequence[str]) -> list[Gpu]:
        usable = {gpu.plugin.device_id: gpu for gpu in self._inventory.usable.values()}
        devices = dict.fromkeys(map(device_of, ids))
        if missing := [device for device in devices if device not in usable]:
            raise HerdError(f"GPU {missing[0]} cannot be used just now; see `gpuherd get gpus -o wide`")
        return [usable[device] for device in devices]

    def _links(self, gpus: Sequence[Gpu], by_path: ByPath) -> ContainerEdits:
        name = hashlib.sha256(" ".join(gpu.plugin.device_id for gpu in gpus).encode()).hexdigest()[:16]
        return self._files.by_path(_OWNER, name, gpus, by_path)


def placements(entries: Iterable[PodDeviceEntry], gpus: Iterable[GpuStatus]) -> list[PodPlacement]:
    """Returns the GPUs of each container in a plain pool, from the kubelet's checkpoint.

    A slot that another plugin handed out is taken to mean the GPU that has its device ID now.
    """
    names = {device: gpu.name for device, gpu in by_device_id(gpus).items()}
    pods: dict[str, PodPlacement] = {}
    for entry in entries:
        containers = pods.setdefault(
            entry.pod_uid, PodPlacement(entry.pod_uid, adopted=entry.adopted)
        ).containers
        held = entry.gpus or [names[device] for device in map(device_of, entry.ids) if device in names]
        earlier = (assignment.gpu for assignment in containers.get(entry.container, ()))
        containers[entry.container] = tuple(map(GpuAssignment, sorted((*earlier, *held))))
    return list(pods.values())


def _names(ids: Sequence[str], gpus: Sequence[Gpu]) -> tuple[str, ...]:
    names = {gpu.plugin.device_id: gpu.name for gpu in gpus}
    return tuple(names[device_of(slot_id)] for slot_id in ids)
