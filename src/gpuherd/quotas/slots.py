"""What a pod is charged for its extended resources, such as `nvidia.com/gpu`, with any amounts."""

from collections.abc import Collection, Iterator

from gpuherd.accounting.partitions import listed_part
from gpuherd.apis.gpuherd.herd_node import GpuStatus, HerdNode
from gpuherd.apis.gpuherd.placement import GpuReservation
from gpuherd.apis.k8s.core_full import Pod
from gpuherd.placement.hami_amounts import percent_of
from gpuherd.placement.node_allocations import recorded_allocations
from gpuherd.placement.request_parsing import container_requests
from gpuherd.placement.requests import ContainerGpuRequest
from gpuherd.quotas.charges import WHOLE_GPU, Charge, Outcome, Part, of_card, share_of
from gpuherd.quotas.fleet import Fleet, GpuKind, NodeFilter, product_of
from gpuherd.vendors.registry import VENDORS
from gpuherd.vendors.resources import MILLICORES_PER_GPU, unshared

_VENDOR_BY_DOMAIN = {vendor.resource_domain: name for name, vendor in VENDORS.items()}


def slots_charge(pod: Pod, fleet: Fleet, backed: Collection[str]) -> Charge:
    """Returns what the pod holds, or until its GPUs are known, the most that it could get.

    `backed` has the extended resources that a DeviceClass backs.
    """
    if not (requests := container_requests(pod)):
        return ()
    if (node := fleet.herd_nodes.get(pod.spec.node_name)) and (held := tuple(_held(pod, node))):
        return held
    kinds = {kind for shape in fleet.shapes(NodeFilter.of(pod)) for kind, _ in shape}
    parts = []
    for request in requests:
        is_backed = request.resource in backed
        usable = [kind for kind in kinds if _may_serve(kind, request, is_backed)]
        outcomes = frozenset(_outcome(kind, request) for kind in usable)
        # Only the kubelet is sure to give an init container's GPUs to the later containers.
        reuses = not (is_backed or any(kind.slots == "Fractional" for kind in usable))
        parts.append(
            Part(outcomes or frozenset({_unknown(request, fleet)}), request.stages if reuses else ())
        )
    stages = tuple(sorted({0, *(stage for request in requests for stage in request.stages)}))
    return tuple(Part(part.outcomes, part.stages or stages) for part in parts)


def _held(pod: Pod, node: HerdNode) -> Iterator[Part]:
    gpus = {gpu.name: gpu for gpu in node.status.gpus}
    for allocation in recorded_allocations(node, [pod])[0]:
        if allocation.reservations.keys() <= gpus.keys():
            for name, reservation in allocation.reservations.items():
                yield Part(frozenset({_reserved(node, gpus[name], reservation)}))


def _reserved(node: HerdNode, gpu: GpuStatus, reservation: GpuReservation) -> Outcome:
    shares = gpu.max_shares or node.spec.max_shares
    if reservation.whole:
        taken = WHOLE_GPU, gpu.memory_bytes or 0
    elif node.status.device_plugin.slots == "Fractional":
        taken = _share(
            gpu.memory_bytes, shares, reservation.shares, reservation.memory, reservation.millicores
        )
    else:
        taken = _share(gpu.memory_bytes, shares, reservation.shares, 0, 0)
    part = listed_part(gpu, node.status.gpus)
    return Outcome(gpu.vendor, product_of(gpu), of_card(taken[0], part), taken[1])


def _share(total: int | None, max_shares: int, slots: int, memory: int, millicores: int) -> tuple[int, int]:
    """Returns the thousandths and the bytes of a share. One with no size counts as its slots' even part."""
    if memory or (millicores and not total):
        return share_of(total, memory, millicores), memory
    slots = min(slots, max_shares)
    return share_of(None, 0, max(millicores, WHOLE_GPU * slots // max_shares)), (
        total or 0
    ) * slots // max_shares


def _may_serve(kind: GpuKind, request: ContainerGpuRequest, is_backed: bool) -> bool:
    if unshared(kind.resource) != unshared(request.resource) or (kind.slots == "Claims" and not is_backed):
        return False
    if request.hami or request.each.memory or request.each.millicores:  # only fractional Nodes have amounts
        return kind.slots == "Fractional" and request.each.memory <= (kind.memory or 0)
    return True


def _outcome(kind: GpuKind, request: ContainerGpuRequest) -> Outcome:
    memory, millicores = request.each.memory, request.each.millicores
    if request.memory_percent:
        memory = percent_of(kind.memory or 0, request.memory_percent)
    if kind.slots != "Fractional":
        is_whole = kind.slots != "Plain"
    elif request.hami:
        is_whole = millicores == MILLICORES_PER_GPU or not memory
    else:
        is_whole = kind.unsized_takes_whole and not (memory or (millicores and not kind.memory))
    gpus, taken = WHOLE_GPU, kind.memory or 0
    if not is_whole:
        gpus, taken = _share(kind.memory, kind.max_shares, 1, memory, millicores)
    return Outcome(kind.vendor, kind.product, of_card(gpus, kind.part) * request.gpus, taken * request.gpus)


def _unknown(request: ContainerGpuRequest, fleet: Fleet) -> Outcome:
    """Returns the outcome on a node that has yet to come, as when a node group scales from zero."""
    each = request.each.memory or fleet.largest_memory()
    vendor = _VENDOR_BY_DOMAIN.get(request.resource.partition("/")[0])
    return Outcome(vendor, None, WHOLE_GPU * request.gpus, each and each * request.gpus)
