"""Works out each share's size, and which limits it gets."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

from gpuherd.apis.checkpoint import DeviceGrant, PreparedClaim
from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.apis.gpuherd.gpu_pool import PoolSettings
from gpuherd.apis.gpuherd.herd_node import GpuStatus
from gpuherd.apis.gpuherd.limits import GpuLimits, GpuShare, LimitProblemReason
from gpuherd.apis.gpuherd.placement import AdmittedPod, Placement
from gpuherd.apis.k8s.core import Pod
from gpuherd.apis.k8s.resource import MEMORY, MILLICORES
from gpuherd.placement.request_parsing import container_requests
from gpuherd.util.cpuset import format_cpus, parse_cpus
from gpuherd.vendors.registry import VENDORS
from gpuherd.vendors.resources import MILLICORES_PER_GPU


class Holding(NamedTuple):
    """What one claim, or one pod of a fractional pool, has of one GPU."""

    owner: str  # the UID of that claim or pod
    gpu: Gpu
    share: GpuShare
    limits: GpuLimits
    tiles: int = 0  # how many of the GPU's tiles are its own, or 0 if it uses all
    admin: bool = False

    @property
    def is_limited(self) -> bool:
        return self.limits.enforcement != "Off"

    @property
    def lacks_a_limit(self) -> bool:
        return not (self.is_limited or self.admin or is_whole(self.share, self.gpu))

    @property
    def is_reported_as_unlimited(self) -> bool:
        """Whether it lacks a limit although its GPU supports one."""
        supported = self.gpu.memory_limit == "kernel" or _has_problem(self.gpu, "UnlimitedNeighbour")
        return supported and self.lacks_a_limit


def _has_problem(gpu: Gpu, reason: LimitProblemReason) -> bool:
    return gpu.limit_problem is not None and gpu.limit_problem.reason == reason


def whole_share(gpu: Gpu) -> GpuShare:
    return GpuShare(gpu.memory_bytes or 0, MILLICORES_PER_GPU)


def is_whole(share: GpuShare, gpu: Gpu) -> bool:
    """Returns whether the share has all of the GPU's memory, or all its millicores if that is unknown."""
    if gpu.memory_bytes:
        return share.memory >= gpu.memory_bytes
    return share.millicores >= MILLICORES_PER_GPU


def share_of_grants(grants: Iterable[DeviceGrant], gpu: Gpu) -> GpuShare:
    """Returns what a claim's grants come to on one GPU. Admin access comes to nothing."""
    total = Counter[str]()
    for grant in grants:
        if grant.gpu == gpu.name and not grant.admin:
            if grant.unsized or not grant.amounts:
                return whole_share(gpu)
            total.update(grant.amounts)
    return GpuShare(total[MEMORY], total[MILLICORES])


def share_of_slots(slots: int, max_shares: int, gpu: Gpu) -> GpuShare:
    """Returns what a plain pool's slots come to. They have no size, so each counts as an equal part."""
    whole = whole_share(gpu)
    slots = min(slots, max_shares)
    return GpuShare(whole.memory * slots // max_shares, whole.millicores * slots // max_shares)


def container_shares(
    pod: Pod, placement: Placement, gpus: Iterable[GpuStatus]
) -> dict[str, dict[str, GpuShare]]:
    """Returns what each container of a fractional pod has of its GPUs, by container and GPU."""
    by_name = {gpu.name: gpu for gpu in gpus}
    shares: dict[str, dict[str, GpuShare]] = {}
    for request in container_requests(pod):
        for assignment in placement.get(request.container, ()):
            if not (gpu := by_name.get(assignment.gpu)):
                continue
            amounts = request.on(gpu)
            share = GpuShare(amounts.memory, amounts.millicores)
            if assignment.whole:
                share = GpuShare(gpu.memory_bytes or 0, MILLICORES_PER_GPU)
            shares.setdefault(request.container, {})[gpu.name] = share
    return shares


def holdings_of_claim(claim: PreparedClaim, gpus: Mapping[str, Gpu]) -> Iterator[Holding]:
    """Yields a holding for each of the claim's GPUs that is in `gpus`."""
    for name in sorted({grant.gpu for grant in claim.grants} & gpus.keys()):
        share = share_of_grants(claim.grants, gpus[name])
        admin = any(grant.admin for grant in claim.grants if grant.gpu == name)
        yield Holding(claim.id.uid, gpus[name], share, claim.limits.get(name, GpuLimits()), admin=admin)


def holdings_of_pod(uid: str, pod: AdmittedPod, gpus: Mapping[str, Gpu]) -> Iterator[Holding]:
    """Yields a holding for each of a fractional pod's GPUs that is in `gpus`."""
    for name in sorted(pod.holds.keys() & gpus.keys()):
        held = pod.holds[name]
        share = whole_share(gpus[name]) if held.whole else GpuShare(held.memory, held.millicores)
        yield Holding(uid, gpus[name], share, pod.limits.get(name, GpuLimits()), len(held.tiles))


def choose_limits(
    new: Holding, settings: PoolSettings, others: Collection[Holding], mps_dir: str
) -> GpuLimits:
    """Returns the limits of a holding whose containers have yet to start.

    `others` are the node's other holdings. `mps_dir` is empty unless the GPU has an MPS daemon.
    """
    gpu = new.gpu
    if new.admin or is_whole(new.share, gpu):
        return GpuLimits()
    # The share may have been allocated before a trial failed. Its own limit then works, or fails openly.
    may_work = gpu.memory_limit == "kernel" or _has_problem(gpu, "TrialFailed")
    enforcement = settings.enforcement if new.share.memory and may_work else "Off"
    if not settings.cooperative_limits:
        return GpuLimits(enforcement)
    masks = (other.limits.compute_units for other in others if other.gpu.name == gpu.name)
    taken = frozenset[int]().union(*map(parse_cpus, masks))
    part = Fraction(new.share.millicores, MILLICORES_PER_GPU)
    return GpuLimits(
        enforcement, mps_dir, format_cpus(VENDORS[gpu.vendor].choose_compute_units(gpu, part, taken))
    )


def per_tile(memory: int, tiles: int, gpu: Gpu) -> int:
    """Returns the limit for each tile's memory. A share is spread over its `tiles`, or else over all."""
    return memory // (tiles or gpu.tiles)


def pod_limit(holdings: Collection[Holding]) -> int | None:
    """Returns the limit for each tile that all of a pod's holdings on one GPU come to.

    One holding without a limit leaves the whole pod without one, since any container may use that holding.
    """
    if not all(holding.is_limited for holding in holdings):
        return None
    # The containers of a pod with tiles may have one each, and so its whole share on a single tile.
    return sum(per_tile(holding.share.memory, min(holding.tiles, 1), holding.gpu) for holding in holdings)
