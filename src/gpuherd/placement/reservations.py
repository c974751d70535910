"""What a placed pod reserves on each of its GPUs."""

from collections.abc import Iterable

from gpuherd.apis.gpuherd.herd_node import GpuStatus
from gpuherd.apis.gpuherd.placement import GpuReservation, GpuReservations, Placement
from gpuherd.placement.requests import (
    ContainerGpuRequest,
    GpuResources,
)


def resources_per_gpu(
    requests: tuple[ContainerGpuRequest, ...], placement: Placement, gpus: Iterable[GpuStatus]
) -> GpuReservations:
    """Returns what the pod reserves on each GPU: the most that its containers ask for at any one time.

    `gpus` are the node's GPUs, whose sizes turn a percentage into bytes.
    """
    if len(requests) == 1 and not requests[0].memory_percent:  # most pods, and a restart goes through all
        assignments = placement.get(requests[0].container, ())
        if len(assignments) == 1 == len(placement):
            (shares, memory, millicores, _), (only,) = requests[0].each, assignments
            own_tiles = tuple(sorted(set(only.tiles))) if only.tiles else ()
            return {only.gpu: GpuReservation(shares, memory, millicores, own_tiles, only.whole)}
    statuses = {gpu.name: gpu for gpu in gpus} if any(request.hami for request in requests) else {}
    by_stage: dict[str, dict[int, list[GpuResources]]] = {}
    tiles: dict[str, set[int]] = {}
    whole = {
        assignment.gpu for assignments in placement.values() for assignment in assignments if assignment.whole
    }
    by_container: dict[str, dict[str, ContainerGpuRequest]] = {}
    for request in requests:
        by_container.setdefault(request.container, {})[request.resource] = request
    for container, by_resource in by_container.items():
        for assigned in placement.get(container, ()):
            request = next(iter(by_resource.values()))
            if status := statuses.get(assigned.gpu):  # only HAMi's amounts differ between a container's GPUs
                request = by_resource.get(status.resource, request)
            tiles.setdefault(assigned.gpu, set()).update(assigned.tiles)
            taken = request.on(status) if status else request.each
            for stage in request.stages:
                by_stage.setdefault(assigned.gpu, {}).setdefault(stage, []).append(taken)
    reservations = {}
    for gpu, stages in by_stage.items():
        totals = (map(sum, zip(*together, strict=True)) for together in stages.values())
        shares, memory, millicores, _ = map(max, zip(*totals, strict=True))
        reservations[gpu] = GpuReservation(
            shares, memory, millicores, tuple(sorted(tiles[gpu])), gpu in whole
        )
    return reservations
