"""Works out the placement of a pod that got its GPUs from a vendor's own device plugin."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gpuherd.apis.gpuherd.gpu_pool import Unsized
from gpuherd.apis.gpuherd.herd_node import GpuStatus
from gpuherd.apis.gpuherd.placement import GpuAssignment, GpuReservations, Placement
from gpuherd.apis.k8s.core import Pod
from gpuherd.device_plugin.slots import by_device_id, device_of
from gpuherd.placement.annotations import annotated_placement
from gpuherd.placement.requests import GpuResources, container_requests
from gpuherd.vendors.intel.tiles import masked_tiles


class VendorAssignment(NamedTuple):
    """The slots that a vendor's plugin gave to one container."""

    container: str
    ids: Sequence[str]
    mask: str  # the container's ZE_AFFINITY_MASK


def adopted_placement(
    pod: Pod,
    given: Iterable[VendorAssignment],
    gpus: Sequence[GpuStatus],
    others: Collection[GpuReservations],
    unsized: Unsized,
) -> Placement:
    """Returns the GPUs and tiles that each container of an adopted pod really has.

    A container has the GPUs that its slots name, whatever the pod's annotations say. Intel's plugin guesses
    which pod a call is for, so two pods can have each other's cards.
    """
    by_device = by_device_id(gpus)
    annotated = annotated_placement(pod, gpus) or {}
    asked = {request.container: request.each for request in container_requests(pod)}
    placement: Placement = {}
    for container, ids, mask in given:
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
