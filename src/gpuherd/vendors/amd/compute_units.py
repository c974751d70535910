"""The masks that keep each share of an AMD GPU on compute units of its own."""

from collections.abc import Sequence
from fractions import Fraction

from gpuherd.apis.cdi import ContainerEdits
from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.util.cpuset import CpuSet
from gpuherd.vendors.spec import AssignedGpu

_FIRST_RDNA = 100000  # gfx10, as kfd numbers it


def group_size(gfx_target: int, dies: int) -> int:
    """Returns how many consecutive compute units a mask must take together.

    RDNA's units work in pairs. Consecutive units are on different dies, and each die must be left one.
    """
    return max(1, dies) * (2 if gfx_target >= _FIRST_RDNA else 1)


def choose(gpu: Gpu, part: Fraction, taken: CpuSet) -> CpuSet:
    """Returns the lowest free units that this part of the GPU comes to, rounded down, but at least one group.

    Shares that were rounded up to a group can leave fewer units than that, or none.
    """
    if not (part and gpu.traits.get("cu-count")):
        return frozenset()
    size = int(gpu.traits["cu-group"])
    groups = [range(first, first + size) for first in range(0, int(gpu.traits["cu-count"]) - size + 1, size)]
    wanted = max(1, int(len(groups) * part))
    free = [group for group in groups if taken.isdisjoint(group)]
    return frozenset(unit for group in free[:wanted] for unit in group)


def mask(assigned: Sequence[AssignedGpu]) -> ContainerEdits:
    """Returns the variable that keeps ROCm on a container's compute units, if it has any.

    ROCm numbers the GPUs that the container can open, in the order of kfd's nodes.
    """
    visible = {
        int(entry.gpu.traits["kfd-node"]): entry for entry in assigned if "kfd-node" in entry.gpu.traits
    }
    masks = [
        f"{index}:{visible[node].limits.compute_units}"
        for index, node in enumerate(sorted(visible))
        if visible[node].limits.compute_units
    ]
    return ContainerEdits(env=(f"HSA_CU_MASK={';'.join(masks)}",)) if masks else ContainerEdits()
