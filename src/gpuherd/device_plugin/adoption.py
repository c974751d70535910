"""Works out the placement of a pod that got its GPUs from a vendor's own device plugin."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gpuherd.apis.external.hami import MIB, NVIDIA
from gpuherd.apis.external.hami_protocol import ALLOCATED, Grant, parse_allocated
from gpuherd.apis.gpuherd.gpu_pool import Unsized
from gpuherd.apis.gpuherd.herd_node import GpuStatus
from gpuherd.apis.gpuherd.placement import GpuAssignment, GpuReservations, Placement
from gpuherd.apis.k8s.core import Pod
from gpuherd.device_plugin.slots import by_device_id, device_of
from gpuherd.placement.annotations import annotated_placement
from gpuherd.placement.request_parsing import container_requests
from gpuherd.placement.requests import GpuResources
from gpuherd.vendors.intel.tiles import masked_tiles


class VendorAssignment(NamedTuple):
    """The slots that a vendor's plugin gave to one container."""

    container: str
    ids: Sequence[str]
    mask: str  # the container's ZE_AFFINITY_MASK
    hami_grants: Sequence[Grant] | None = None  # None unless the plugin is HAMi's


def adopted_placement(
    pod: Pod,
    given: Iterable[VendorAssignment],
    gpus: Sequence[GpuStatus],
    others: Collection[GpuReservations],
    unsized: Unsized,
) -> Placement:
    """Returns the GPUs and tiles that each container of an adopted pod really has.

    A container has the GPUs that its slots name, whatever the pod's annotations say. Intel's plugin guesses
    which pod a call is for, so two pods can have each other's cards. HAMi's slots are the exception.
    """
    by_device = by_device_id(gpus)
    annotated = annotated_placement(pod, gpus) or {}
    asked = {request.container: request.each for request in container_requests(pod)}
    placement: Placement = {}
    for container, ids, mask, hami_grants in given:
        if hami_grants is not None:
            placement[container] = _of_hami(pod, container, ids, hami_grants, gpus, unsized)
            continue
        own = [by_device[device] for device in map(device_of, ids) if device in by_device]
        tiles = {
            assignment.gpu: assignment.tiles for assignment in annotated.get(container, ())
        } | masked_tiles(mask, own)
        each = asked.get(container, GpuResources(1, 0, 0, 0))
        assignments = (
            GpuAssignment(
                gpu.name,
                _tiles(gpu, each.tiles, tiles.get(gpu.name, ()), others),
                whole=unsized == "WholeGpu" and each.is_unsized_on(gpu),
            )
            for gpu in own
        )
        placement[container] = tuple(
            sorted((*placement.get(container, ()), *assignments), key=lambda assignment: assignment.gpu)
        )
    return placement


def _of_hami(
    pod: Pod,
    container: str,
    ids: Sequence[str],
    grants: Sequence[Grant],
    gpus: Sequence[GpuStatus],
    unsized: Unsized,
) -> tuple[GpuAssignment, ...]:
    """Returns the GPUs of a container that HAMi's plugin has served.

    The plugin's answer to the kubelet decides. If that has no UUIDs, the pod's annotation does, and last the
    slots. A container counts as taking a whole GPU if HAMi lets it use more memory than its spec comes to in
    gpuherd, as under memory oversubscription.
    """
    requests = {
        request.container: request for request in container_requests(pod) if request.resource == NVIDIA.gpus
    }
    if not grants:
        annotated = parse_allocated(pod.metadata.annotations.get(ALLOCATED, ""))
        grants = dict(zip(requests, annotated, strict=False)).get(container, [])
    by_device = by_device_id(gpus)
    known = {grant.uuid: grant for grant in grants if grant.uuid in by_device}
    if not (grants and container in requests):
        devices = known or {slot_id.rpartition("-")[0] for slot_id in ids} & by_device.keys()
        return tuple(
            GpuAssignment(name, whole=True) for name in sorted(by_device[uuid].name for uuid in devices)
        )
    request, assignments = requests[container], []
    for uuid, grant in known.items():
        gpu = by_device[uuid]
        whole = request.takes_whole(gpu, unsized) or grant.mebibytes * MIB > request.on(gpu).memory
        assignments.append(GpuAssignment(gpu.name, whole=whole))
    return tuple(sorted(assignments, key=lambda assignment: assignment.gpu))


def _tiles(
    gpu: GpuStatus, number: int, known: Sequence[int], others: Collection[GpuReservations]
) -> tuple[int, ...]:
    """Returns `number` tiles to count against a container: its `known` tiles first, then free tiles.

    A container with no mask may use any tile, so it is counted on the free tiles.
    """
    taken = {
        tile for reservations in others if gpu.name in reservations for tile in reservations[gpu.name].tiles
    }
    ranked = sorted(range(gpu.tiles), key=lambda tile: (tile not in known, tile in taken))
    return tuple(sorted(ranked[:number]))
