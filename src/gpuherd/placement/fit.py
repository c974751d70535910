"""Deciding whether and where a pod fits on a node's GPUs, for both the extender and the agent.

A reason for not fitting names nothing particular to the node, so that the scheduler can count the nodes with
equal reasons.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import combinations
from operator import attrgetter, ge

from gpuherd.apis.external import hami
from gpuherd.apis.gpuherd.herd_node import GpuStatus
from gpuherd.apis.gpuherd.placement import GpuAssignment, Placement
from gpuherd.placement.capacity import GpuCapacity, NodeCapacity
from gpuherd.placement.hami_amounts import MILLICORES_PER_CORE
from gpuherd.placement.hami_annotations import Preferences
from gpuherd.placement.requests import SAME_GPU, XE_LINK, ContainerGpuRequest, GpuResources, PodGpuRequest
from gpuherd.placement.reservations import resources_per_gpu
from gpuherd.placement.search import MAX_STEPS, SearchLimitError, search
from gpuherd.util.quantity import Quantity
from gpuherd.util.text import pluralize
from gpuherd.vendors.resources import MEMORY, MILLICORES_PER_GPU

FitResult = int | str  # a score from 0 to 10, or why the pod does not fit

_gpu_count = attrgetter("gpus")
_SEARCH_LIMIT_REACHED = (
    f"no way to place its containers together was found in {MAX_STEPS} steps; split the pod"
)


def place(gpu_request: PodGpuRequest, capacity: NodeCapacity, steps: int = MAX_STEPS) -> Placement | str:
    """Returns the best placement for the pod, or a string that says why there is none."""
    candidates = {}
    for request in gpu_request.containers:
        candidates[request] = _candidates(request, gpu_request, capacity, len(capacity.gpus))
        if len(candidates[request]) < request.gpus:
            return _shortage(request, gpu_request, capacity)
    try:
        placement = search(gpu_request, capacity, candidates, steps)
    except SearchLimitError:
        return _SEARCH_LIMIT_REACHED
    return _conflict_reason(gpu_request, capacity) if placement is None else placement


def place_on_best(
    gpu_request: PodGpuRequest, capacity: NodeCapacity, best: Collection[str]
) -> Placement | str:
    """Does what `place` does, but keeps a pod that needs only one GPU to those in `best`, if one will do."""
    (request, *others), preferences = gpu_request.containers, gpu_request.preferences
    if not (others or request.gpus > 1 or preferences.gpu_policy or capacity.spread):
        suitable = _candidates(request, gpu_request, capacity, len(capacity.gpus))
        if candidates := [gpu for gpu in suitable if gpu.status.name in best]:
            return search(gpu_request, capacity, {request: candidates}, MAX_STEPS) or place(
                gpu_request, capacity
            )
    return place(gpu_request, capacity)


def score(gpu_request: PodGpuRequest, capacity: NodeCapacity, steps: int = MAX_STEPS) -> FitResult:
    """Returns the node's score, or the reason that `place` would give. Most pods need no search."""
    if policy := gpu_request.preferences.node_policy:
        result = score(gpu_request._replace(preferences=Preferences()), capacity, steps)
        return result if isinstance(result, str) else capacity.node_score(policy)
    may_need_search = len(gpu_request.containers) > 1 or gpu_request.single_numa
    if may_need_search and (best := _best_for_all(gpu_request, capacity)):
        return best.score
    if not gpu_request.has_constraints:
        # With this many candidates for each request, no two requests have to share a GPU.
        enough, scores = sum(map(_gpu_count, gpu_request.containers)), []
        for request in gpu_request.containers:
            gpus = _candidates(request, gpu_request, capacity, enough)
            if len(gpus) < request.gpus:
                return _shortage(request, gpu_request, capacity)
            if len(gpus) == enough:
                scores.append(gpus[request.gpus - 1].score)
        if len(scores) == len(gpu_request.containers):
            return min(scores)
    if isinstance(placement := place(gpu_request, capacity, steps), str):
        return placement
    names = {assignment.gpu for assignments in placement.values() for assignment in assignments}
    return min(gpu.score for gpu in capacity.gpus if gpu.status.name in names)


def _best_for_all(gpu_request: PodGpuRequest, capacity: NodeCapacity) -> GpuCapacity | None:
    """Returns the GPU with the best score that plainly has room for all the pod's containers at once."""
    requests = gpu_request.containers
    is_sized = capacity.unsized == "Share" or all(request.each.memory for request in requests)
    if not (is_sized and may_share_one_gpu(gpu_request)):
        return None
    shares, memory, millicores, tiles = map(sum, zip(*(request.each for request in requests), strict=True))
    if any(request.hami for request in requests):
        millicores = max(millicores, 1)  # see `GpuCapacity.is_too_busy_for`
    for gpu in capacity.available(requests[0].resource):
        if all(map(ge, gpu.free, (shares, memory, millicores, tiles))):
            return gpu
    return None


def may_share_one_gpu(gpu_request: PodGpuRequest) -> bool:
    """Returns whether one GPU could serve the pod, and that GPU's free amounts tell whether it does."""
    if gpu_request.gpu_filter or gpu_request.quota_caps:
        return False
    resource = gpu_request.containers[0].resource
    return all(
        (request.resource, request.gpus) == (resource, 1)
        and not (request.memory_percent or request.idle_only)
        and not (request.hami and request.each.millicores == MILLICORES_PER_GPU)
        for request in gpu_request.containers
    )


def matches_request(gpu_request: PodGpuRequest, placement: Placement) -> bool:
    """Returns whether a given placement gives each container as many GPUs and tiles as it asks for."""
    gpus: Counter[str] = Counter()
    for request in gpu_request.containers:
        gpus[request.container] += request.gpus
    return gpus.keys() == placement.keys() and all(
        len(assignments) == len({assignment.gpu for assignment in assignments}) == gpus[request.container]
        and all(
            len(set(assignment.tiles)) == len(assignment.tiles) >= request.each.tiles
            for assignment in assignments
        )
        and sum(len(assignment.tiles) for assignment in assignments) <= request.tiles
        for request in gpu_request.containers
        for assignments in [placement[request.container]]
    )


def fits(gpu_request: PodGpuRequest, capacity: NodeCapacity, placement: Placement) -> bool:
    """Returns whether a given placement takes only what the pod asks for, and only what is free."""
    gpus = {gpu.status.name: gpu for same in capacity.by_resource.values() for gpu in same}
    reservations = resources_per_gpu(gpu_request.containers, placement, (gpu.status for gpu in capacity.gpus))
    if not (matches_request(gpu_request, placement) and reservations.keys() <= gpus.keys()):
        return False
    return (
        all(
            all(map(ge, gpus[name].free, (reservation.shares, reservation.memory, reservation.millicores)))
            and set(reservation.tiles) <= set(gpus[name].tiles)
            and (gpus[name].idle or not reservation.whole)
            and (not gpu_request.gpu_filter or gpu_request.gpu_filter.accepts(gpus[name].status))
            for name, reservation in reservations.items()
        )
        and all(
            sum(
                gpus[assignment.gpu].status.resource == request.resource
                for assignment in placement[request.container]
            )
            == request.gpus
            for request in gpu_request.containers
        )
        and all(
            _may_be_given(request, assignment, gpus[assignment.gpu].status)
            for request in gpu_request.containers
            for assignment in placement[request.container]
            if gpus[assignment.gpu].status.resource == request.resource
        )
        and not any(
            _tiles(placement[request.container]) & _tiles(placement[other.container])
            for request, other in combinations(gpu_request.containers, 2)
            if request.container != other.container and not set(request.stages).isdisjoint(other.stages)
        )
    )


def _may_be_given(request: ContainerGpuRequest, assignment: GpuAssignment, gpu: GpuStatus) -> bool:
    """Returns whether the assignment is right in giving the container the whole GPU, or only a share."""
    # The pool's rule may have changed since the pod was placed, so either rule will do.
    return assignment.whole in (request.takes_whole(gpu, "WholeGpu"), request.takes_whole(gpu, "Share"))


def _tiles(assignments: Sequence[GpuAssignment]) -> set[tuple[str, int]]:
    return {(assignment.gpu, tile) for assignment in assignments for tile in assignment.tiles}


def _candidates(
    request: ContainerGpuRequest, gpu_request: PodGpuRequest, capacity: NodeCapacity, limit: int
) -> list[GpuCapacity]:
    """Returns up to `limit` GPUs that could each serve the request, best score first."""
    _, memory, millicores, tiles = request.each
    gpu_filter, candidates = gpu_request.gpu_filter, []
    # This runs for every node, so an ordinary request is judged without a call for each GPU.
    has_rules = request.hami or request.idle_only or gpu_request.quota_caps
    may_take_whole = not memory and capacity.unsized == "WholeGpu" and not request.hami
    for gpu in capacity.available(request.resource):
        if (
            gpu.memory >= memory
            and gpu.millicores >= millicores
            and len(gpu.tiles) >= tiles
            and (not may_take_whole or gpu.idle or (millicores and not gpu.is_taken_whole_by(request)))
            and (not gpu_filter or gpu_filter.accepts(gpu.status))
            and (not has_rules or _meets_hamis_rules(request, gpu_request, gpu))
        ):
            candidates.append(gpu)
            if len(candidates) == limit:
                break
    return candidates


def _meets_hamis_rules(request: ContainerGpuRequest, gpu_request: PodGpuRequest, gpu: GpuCapacity) -> bool:
    return (
        gpu.memory >= request.on(gpu.status).memory
        and not gpu.is_too_busy_for(request)
        and not gpu_request.over_quota_on(gpu.status)
    )


def _shortage(request: ContainerGpuRequest, gpu_request: PodGpuRequest, capacity: NodeCapacity) -> str:
    """Returns why too few GPUs suit the request, from the first test that leaves too few."""
    gpus = [gpu for gpu in capacity.gpus if gpu.status.resource == request.resource]
    if len(gpus) < request.gpus:
        return f"{_too_few(request.gpus, 'is', 'are')} offered as {request.resource}"
    gpu_filter = gpu_request.gpu_filter
    if gpu_filter and len(gpus := [gpu for gpu in gpus if gpu_filter.accepts(gpu.status)]) < request.gpus:
        return f"{_too_few(request.gpus, 'matches', 'match')} the pod's {gpu_filter}"
    large = [gpu for gpu in gpus if all(map(ge, gpu.total[1:], request.each[1:]))]
    if len(large) < request.gpus:
        wanted = describe_request(request)
        return f"{_too_few(request.gpus, 'is', 'are')} known to have {wanted}, even when idle"
    if gpu_request.quota_caps:
        reasons = {gpu: gpu_request.over_quota_on(gpu.status) for gpu in gpus}
        gpus, large = ([gpu for gpu in some if not reasons[gpu]] for some in (gpus, large))
        if len(large) < request.gpus:
            return next(filter(None, reasons.values()))
    unschedulable = [gpu.unschedulable for gpu in large if gpu.unschedulable]
    if len(large) - len(unschedulable) < request.gpus:
        return f"a GPU that it needs is {unschedulable[0]}"
    if request.idle_only:
        return f"{_too_few(request.gpus, 'is', 'are')} idle, as the pod's {hami.GPU_POLICY} needs"
    if any(gpu.is_taken_whole_by(request) for gpu in large):
        return f"{_too_few(request.gpus, 'is', 'are')} idle, as a container that {why_whole(request)} needs"
    open_gpus = [gpu for gpu in gpus if gpu.shares and not gpu.unschedulable]
    wanted = "a share"
    if len(open_gpus) >= request.gpus:
        wanted = _lacking_of_hami(request, open_gpus) if request.hami else _lacking(request, open_gpus)
    return f"{_too_few(request.gpus, 'has', 'have')} {wanted} free" + (
        f", and another is {unschedulable[0]}" if unschedulable else ""
    )


def _lacking(request: ContainerGpuRequest, gpus: Sequence[GpuCapacity]) -> str:
    """Returns the amounts that too few GPUs have free, or all of them if no one amount is to blame."""
    columns = zip(request.each, zip(*(gpu.free for gpu in gpus), strict=True), strict=True)
    short = GpuResources(*(need if sorted(column)[-request.gpus] < need else 0 for need, column in columns))
    return describe(short if any(short) else request.each)


def _lacking_of_hami(request: ContainerGpuRequest, gpus: Sequence[GpuCapacity]) -> str:
    """Does what `_lacking` does, in HAMi's terms."""
    memory, cores = _hami_memory(request), _hami_cores(request) or "any cores"
    if sum(gpu.memory >= request.on(gpu.status).memory for gpu in gpus) < request.gpus:
        return memory
    if sum(gpu.millicores >= max(request.each.millicores, 1) for gpu in gpus) < request.gpus:
        return cores
    return f"{memory} and {cores}"


def _conflict_reason(gpu_request: PodGpuRequest, capacity: NodeCapacity) -> str:
    if gpu_request.xe_link and not capacity.links:
        return f"the pod has {XE_LINK}, and the node has no usable label gpu.intel.com/xe-links"
    constraints = {
        SAME_GPU: gpu_request.same_gpu,
        XE_LINK: gpu_request.xe_link,
        gpu_request.single_numa: gpu_request.single_numa,
    }
    if given := [name for name, is_set in constraints.items() if is_set]:
        return f"the free GPUs do not satisfy the pod's {' and '.join(given)}"
    return "each container would fit on the free GPUs, but not all of them together"


def _too_few(count: int, singular: str, plural: str) -> str:
    return f"no GPU {singular}" if count == 1 else f"fewer than {count} GPUs {plural}"


def why_whole(request: ContainerGpuRequest) -> str:
    """Returns why a container takes its GPUs whole, in words that follow "a container that"."""
    if not request.hami:
        return f"names no {MEMORY}"
    if request.each.millicores == MILLICORES_PER_GPU:
        return "takes all of a GPU's cores"
    return "takes a percentage of an unknown memory"


def describe_request(request: ContainerGpuRequest) -> str:
    """Returns what the container asks of each GPU, in the terms in which it asks."""
    if not request.hami:
        return describe(request.each)
    return " and ".join(filter(None, (_hami_memory(request), _hami_cores(request))))


def _hami_memory(request: ContainerGpuRequest) -> str:
    if request.memory_percent:
        return f"{request.memory_percent}% of the memory"
    return f"{request.each.memory // hami.MIB} MiB of memory"


def _hami_cores(request: ContainerGpuRequest) -> str:
    cores = request.each.millicores // MILLICORES_PER_CORE
    return f"{cores}% of the cores" if cores else ""


@lru_cache(maxsize=256)
def describe(amounts: GpuResources) -> str:
    """Returns the amounts in words, such as "4Gi of memory and 500 millicores"."""
    named = (
        (amounts.memory, f"{Quantity(amounts.memory).shortest} of memory"),
        (amounts.millicores, f"{amounts.millicores} millicores"),
        (amounts.tiles, pluralize(amounts.tiles, "tile")),
    )
    return " and ".join(text for amount, text in named if amount)
