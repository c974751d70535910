"""The names by which pods ask HAMi for a part of a GPU. They are the defaults of HAMi 2.10's chart."""

from typing import NamedTuple

SCHEDULER_NAME = "hami-scheduler"

MIB = 2**20  # the unit of HAMi's memory
ALL = 100  # cores and memory percentages count in hundredths of a GPU

# NVIDIA's resources that AMD has no form of.
MEMORY_PERCENTAGE = "nvidia.com/gpumem-percentage"
PRIORITY = "nvidia.com/priority"

# A pod's annotations, besides each vendor's.
NUMA_BIND = "nvidia.com/numa-bind"
VGPU_MODE = "nvidia.com/vgpu-mode"
NODE_POLICY = "hami.io/node-scheduler-policy"
GPU_POLICY = "hami.io/gpu-scheduler-policy"


class HamiVendor(NamedTuple):
    """HAMi's resources and pod annotations for one vendor's GPUs."""

    name: str  # gpuherd's name for the vendor
    gpus: str  # the resource that counts them
    memory: str
    cores: str
    amounts: tuple[str, ...]  # all the resources that give the size of a share
    use_type: str
    no_use_type: str
    use_uuid: str
    no_use_uuid: str

    @property
    def annotations(self) -> tuple[str, ...]:
        """The annotations that choose among the vendor's GPUs."""
        return self.use_type, self.no_use_type, self.use_uuid, self.no_use_uuid


NVIDIA = HamiVendor(
    name="nvidia",
    gpus="nvidia.com/gpu",
    memory="nvidia.com/gpumem",
    cores="nvidia.com/gpucores",
    amounts=("nvidia.com/gpumem", MEMORY_PERCENTAGE, "nvidia.com/gpucores"),
    use_type="nvidia.com/use-gputype",
    no_use_type="nvidia.com/nouse-gputype",
    use_uuid="nvidia.com/use-gpuuuid",
    no_use_uuid="nvidia.com/nouse-gpuuuid",
)
AMD = HamiVendor(
    name="amd",
    gpus="amd.com/gpu",
    memory="amd.com/gpumem",
    cores="amd.com/gpucores",
    amounts=("amd.com/gpumem", "amd.com/gpucores"),
    use_type="amd.com/use-gputype",
    no_use_type="amd.com/nouse-gputype",
    use_uuid="amd.com/use-gpu-uuid",
    no_use_uuid="amd.com/nouse-gpu-uuid",
)
VENDORS = (NVIDIA, AMD)

AMOUNTS = (*NVIDIA.amounts, *AMD.amounts)
# A Node's total of these means nothing, so a scheduler should ignore them and ask the extender.
IGNORED_RESOURCES = (*AMOUNTS, PRIORITY)
ANNOTATIONS = (*NVIDIA.annotations, *AMD.annotations, VGPU_MODE, NUMA_BIND, GPU_POLICY, NODE_POLICY)

_BY_DOMAIN = {vendor.gpus.partition("/")[0]: vendor for vendor in VENDORS}


def vendor_of(resource: str) -> HamiVendor | None:
    """Returns the vendor in whose domain the resource is, or None if HAMi has no names there."""
    return _BY_DOMAIN.get(resource.partition("/")[0])
