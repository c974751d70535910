"""What a container gets for its share of a GPU: the variables that describe it, and its limits."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuherd.apis.cdi import ContainerEdits, merge_edits
from gpuherd.limits.hook import hook_edits
from gpuherd.vendors.container_edits import Delivery, container_edits
from gpuherd.vendors.spec import AssignedGpu


def edits_for_shares(
    assigned: Sequence[AssignedGpu],
    by_path: ContainerEdits,
    hook_dir: str,
    *,
    beside: Sequence[AssignedGpu] = (),
    delivery: Delivery = "cdi",
) -> ContainerEdits:
    """Returns all the edits of a container with these GPUs.

    `beside` has the GPUs that the container may also get through other requests. Each request's variables
    overwrite those of the others, so they must suit all these GPUs.
    """
    several = len(assigned) + len(beside) > 1
    assigned = [
        _without_clashes(entry, several=several, has_other_requests=bool(beside)) for entry in assigned
    ]
    beside = [_without_clashes(entry, several=True, has_other_requests=True) for entry in beside]
    own = merge_edits([by_path, hook_edits(assigned, hook_dir), _variables([*assigned, *beside])])
    return container_edits(assigned, own, delivery)


def _without_clashes(entry: AssignedGpu, *, several: bool, has_other_requests: bool) -> AssignedGpu:
    """Drops the cooperative limits that cannot work beside the container's other GPUs."""
    limits = entry.limits
    if several:  # a program connects to one MPS server, and then sees only that server's GPU
        limits = replace(limits, mps_dir="")
    if has_other_requests:  # a mask names GPUs by their number in the container, which is then unknown
        limits = replace(limits, compute_units="")
    return entry._replace(limits=limits)


def _variables(assigned: Sequence[AssignedGpu]) -> ContainerEdits:
    """Returns the variables that describe the container's share. Of several shares, they give the least."""
    if all(entry.limits.enforcement != "Off" for entry in assigned):
        limit = "kernel"
    elif all(entry.limits.mps_dir and entry.share.memory for entry in assigned):
        limit = "mps"
    else:
        limit = "none"
    values = {
        "GPUHERD_MEMORY_BYTES": min(entry.share.memory for entry in assigned),
        "GPUHERD_MILLICORES": min(entry.share.millicores for entry in assigned),
        "GPUHERD_MEMORY_LIMIT": limit,
    }
    return ContainerEdits(env=tuple(f"{name}={value}" for name, value in values.items() if value))
