"""Intel's simulated drivers, i915 and xe."""

import zlib

from gpuherd.lab.gpu_models import FakeGpu
from gpuherd.lab.sysfs import sysfs_folder, write_files
from gpuherd.lab.vendors.base import FakeGpuProcess
from gpuherd.lab.vendors.drm import FakeDrmDriver, add_drm_nodes, kibibytes, nanoseconds

_XE_CYCLES_PER_SECOND = 19.2e6


class FakeIntelDriver(FakeDrmDriver):
    """i915 and xe, which differ in their tiles' folders and their keys in fdinfo."""

    names = ("i915", "xe")
    pci_vendor = "8086"
    changes = FakeDrmDriver.changes | {"survivability": write_files("", survivability_mode="Runtime")}

    def bind(self, card: FakeGpu) -> None:
        folder = sysfs_folder(card)
        self.fs.write(folder, serial_number=f"{zlib.crc32(card.address.encode()) + card.serial:016x}")
        drm = f"{folder}/drm/card{add_drm_nodes(self.fs, folder, card.address)}"
        for tile in range(card.tiles):
            self.fs.write(f"{drm}/gt/gt{tile}" if card.driver == "i915" else f"{folder}/tile{tile}")
        if card.memory:  # as Intel's own kernel modules give it; no file can answer the DRM query
            self.fs.write(drm, lmem_total_bytes=card.memory // card.tiles)

    def reset_health(self, card: FakeGpu) -> None:
        self.fs.remove(f"{sysfs_folder(card)}/survivability_mode")
        super().reset_health(card)

    def fdinfo_keys(self, process: FakeGpuProcess, busy_seconds: float, now: float) -> dict[str, str]:
        if process.card.driver == "i915":
            region = "local0" if process.card.memory else "system0"
            engines = {"engine-render": nanoseconds(busy_seconds), "engine-copy": "0 ns"}
        else:
            region = "vram0" if process.card.memory else "gtt"
            engines = {
                "cycles-rcs": f"{busy_seconds * _XE_CYCLES_PER_SECOND:.0f}",
                "total-cycles-rcs": f"{now * _XE_CYCLES_PER_SECOND:.0f}",
            }
        return engines | {f"resident-{region}": kibibytes(process.memory)}
