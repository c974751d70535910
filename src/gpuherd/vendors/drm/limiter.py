"""Limits the memory of a DRM driver's GPUs, through the kernel's `dmem` controller."""

from pathlib import Path

from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.apis.gpuherd.limits import LimitProblem
from gpuherd.host import cgroups
from gpuherd.host.files import HostFiles
from gpuherd.vendors.limiter import MemoryLimiter


class DmemLimiter(MemoryLimiter):
    """`region` is the kernel driver's name for a tile's memory, in which {} stands for the tile's number."""

    def __init__(self, kernel_driver: str, region: str, first_kernel: str) -> None:
        self.kernel_fix = f"use Linux {first_kernel} or later, built with CONFIG_CGROUP_DMEM"
        self._kernel_driver = kernel_driver
        self._region = region

    def find_obstacle(self, files: HostFiles, gpu: Gpu) -> LimitProblem | None:
        if gpu.kernel_driver != self._kernel_driver:
            cause = f"the driver {gpu.kernel_driver} cannot limit memory"
            return LimitProblem(
                "UnsupportedDriver", cause, f"use {self._kernel_driver}, if that supports the card"
            )
        if not set(self._regions(gpu)) <= set(cgroups.dmem_regions(files)):
            cause = f"{gpu.kernel_driver} has not registered the GPU's memory in dmem.capacity"
            return LimitProblem(
                "UnsupportedDriver", cause, f"{self.kernel_fix}, and that kernel's own driver"
            )
        return None

    def read(self, cgroup: Path, gpu: Gpu) -> int | None:
        limits = cgroups.read_dmem_limits(cgroup)
        of_tiles = {limits.get(region) for region in self._regions(gpu)}
        return of_tiles.pop() if len(of_tiles) == 1 else None

    def write(self, cgroup: Path, gpu: Gpu, limit: int | None) -> None:
        for region in self._regions(gpu):
            cgroups.write_dmem_limit(cgroup, region, limit)

    def _regions(self, gpu: Gpu) -> list[str]:
        return [f"drm/{gpu.pci_address}/{self._region.format(tile)}" for tile in range(gpu.tiles)]
