"""A GPU's capacity, and how much of it claims have taken."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpuherd.apis.checkpoint import DeviceGrant, PreparedClaim
from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.apis.k8s.resource import MEMORY, MILLICORES, SHARES
from gpuherd.util.quantity import Quantity
from gpuherd.vendors.resources import MILLICORES_PER_GPU


def gpu_capacity(memory_bytes: int | None, max_shares: int) -> dict[str, int]:
    """Returns a GPU's capacities by name. Memory is left out if it is unknown."""
    memory = {MEMORY: memory_bytes} if memory_bytes else {}
    return {**memory, MILLICORES: MILLICORES_PER_GPU, SHARES: max_shares}


def consumed_capacity(grants: Iterable[DeviceGrant], whole: Mapping[str, int]) -> Counter[str]:
    """Returns how much of one GPU the grants take. An unshared or unsized grant takes all of `whole`."""
    total: Counter[str] = Counter()
    for grant in grants:
        if not grant.admin:
            total.update(whole if grant.unsized or not grant.amounts else grant.amounts)
    return total


def with_memory_as_claimed(gpus: Iterable[Gpu], claims: Iterable[PreparedClaim]) -> list[Gpu]:
    """Returns the GPUs, with the memory of any that an unsized share holds fixed as at its allocation.

    The scheduler counts such a share as all of that memory. If the GPU came to offer more, by an edit of its
    pool or a new card, the scheduler would give the difference to a second pod.
    """
    claimed = {
        grant.gpu: grant.amounts.get(MEMORY)
        for claim in claims
        for grant in claim.grants
        if grant.unsized and not grant.admin
    }
    return [replace(gpu, memory_bytes=claimed.get(gpu.name, gpu.memory_bytes)) for gpu in gpus]


def claims_holding(gpu: str, claims: Iterable[PreparedClaim]) -> list[PreparedClaim]:
    """Returns the claims that hold this GPU, its card or one of its partitions, without admin access."""
    return [claim for claim in claims if _occupying(gpu, claim)]


def check_overcommit(
    new: PreparedClaim, prepared: Iterable[PreparedClaim], gpu: Gpu, max_shares: int
) -> str | None:
    """Returns why the claim `new` must not have its part of `gpu`, or None if it may.

    The agent checks this because schedulers under load have allocated a device twice.
    """
    if not _occupying(gpu.name, new):
        return None
    others = [claim for claim in claims_holding(gpu.name, prepared) if claim.id.uid != new.id.uid]
    grants = [grant for claim in (new, *others) for grant in _occupying(gpu.name, claim)]
    held = f"is already held by claim {', '.join(str(claim.id) for claim in others[:3])}"
    whole = gpu_capacity(gpu.memory_bytes, max_shares)
    total = consumed_capacity(grants, whole)
    for name, limit in whole.items():
        if total[name] > limit:
            excess = f"{name} would come to {Quantity(total[name])} of {Quantity(limit)}"
            return f"{gpu.name} {held if others else 'is too small'}: {excess}"
    # Amounts cannot be added up across a new partitioning, or once a GPU's memory is known or lost.
    if others and len({(grant.gpu, MEMORY in grant.amounts) for grant in grants}) > 1:
        return f"{gpu.name} {held}, from before the GPU's partitions or known memory changed"
    return None


def _occupying(gpu: str, claim: PreparedClaim) -> list[DeviceGrant]:
    """Returns the claim's grants of this GPU, of the card that it is part of, or of its partitions."""
    return [
        grant
        for grant in claim.grants
        if not grant.admin and (f"{gpu}-".startswith(f"{grant.gpu}-") or grant.gpu.startswith(f"{gpu}-"))
    ]
