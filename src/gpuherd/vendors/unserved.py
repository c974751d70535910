"""Names the GPUs and accelerators that gpuherd cannot serve, so that nobody searches for a fault."""

from collections.abc import Collection, Iterator

from gpuherd.host import drm
from gpuherd.host.files import HostFiles
from gpuherd.host.pci import PciDevice

# 3D controllers and processing accelerators. A server's management chip is a VGA controller.
_COMPUTE_CLASSES = ("0302", "1200")
_WSL_ADAPTER = "1414:008e"


def unserved_gpus(files: HostFiles, devices: list[PciDevice], pci_vendors: Collection[str]) -> Iterator[str]:
    """Yields a message for each unserved device. `pci_vendors` are the vendors that gpuherd serves."""
    if files.exists("/dev/dxg"):
        yield "/dev/dxg: WSL gives its GPUs through Windows' driver, which gpuherd does not serve"
    for device in devices:
        if device.vendor_id not in pci_vendors and device.id != _WSL_ADAPTER and _can_compute(files, device):
            driver = f", under the driver {device.driver}" if device.driver else ""
            yield f"{device.address}: gpuherd does not serve the vendor of {device.id}{driver}"
    if _is_jetson(files):
        # From Thor on, a Jetson's GPU is a PCI device like any other of NVIDIA's.
        if not any(device.id.startswith("10de:") for device in devices):
            yield "Jetson: gpuherd does not serve a Tegra's integrated GPU"
    else:
        yield from _platform_gpus(files)


def _can_compute(files: HostFiles, device: PciDevice) -> bool:
    renders = any(name.startswith("renderD") for name in drm.drm_names(files, device.path))
    return renders or device.pci_class in _COMPUTE_CLASSES


def _is_jetson(files: HostFiles) -> bool:
    return files.exists("/etc/nv_tegra_release") or files.text("/sys/devices/soc0/family") == "Tegra"


def _platform_gpus(files: HostFiles) -> Iterator[str]:
    """Yields a message for each GPU that is a platform device, such as Arm's Mali.

    AMD's partitions and vgem are platform devices too, but have no driver link.
    """
    for name in files.names("/sys/class/drm", r"renderD\d+"):
        device = f"/sys/class/drm/{name}/device"
        if files.link_name(f"{device}/subsystem") == "platform" and (
            driver := files.link_name(f"{device}/driver")
        ):
            yield f"{drm.DRI}/{name}: gpuherd does not serve GPUs under the driver {driver}"
