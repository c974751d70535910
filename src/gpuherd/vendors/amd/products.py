"""Derives an AMD GPU's product name, and whether it is integrated, from its PCI ID."""

from gpuherd.host.files import HostFiles
from gpuherd.host.pci import PciDevice
from gpuherd.vendors import product_names

_AMDGPU_IDS = ("/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids")
MI300A = "1002:74a0"
_UNLISTED_NAME = "AMD Radeon Graphics"  # libdrm's answer for a card that is not in its list

# The cards that AMD's operator supports, since a server seldom has libdrm's list.
# A key is a device ID, followed by the PCI revision where several products share the ID.
_PRODUCTS = {
    "738c": "Instinct MI100",
    "7408": "Instinct MI250X",
    "740c": "Instinct MI250X / MI250",
    "740f": "Instinct MI210",
    "74a0": "Instinct MI300A",
    "74a1": "Instinct MI300X",
    "74a2": "Instinct MI308X",
    "74a5": "Instinct MI325X",
    "74a8": "Instinct MI308X HF",
    "74a9": "Instinct MI300X HF",
    "74b5": "Instinct MI300X VF",
    "74b6": "Instinct MI308X",
    "74b9": "Instinct MI325X VF",
    "74bc": "Instinct MI308X HF VF",
    "74bd": "Instinct MI300X HF",
    "75a0": "Instinct MI350X",
    "75a3": "Instinct MI355X",
    "75b0": "Instinct MI350X VF",
    "75b3": "Instinct MI355X VF",
    "73a1": "Radeon Pro V620",
    "73a2": "Radeon Pro W6900X",
    "73a3": "Radeon Pro W6800",
    "73ab": "Radeon Pro W6800X",
    "73ae": "Radeon Pro V620 MxGPU",
    "7448": "Radeon Pro W7900",
    "7449": "Radeon Pro W7800 48GB",
    "744a": "Radeon Pro W7900 Dual Slot",
    "744b": "Radeon Pro W7900D",
    "745e": "Radeon Pro W7800",
    "7460": "Radeon Pro V710",
    "7461": "Radeon Pro V710 MxGPU",
    "7551/c0": "Radeon AI PRO R9700",
    "7551/c1": "Radeon AI PRO R9700S",
    "7551/c8": "Radeon AI PRO R9600D",
    "73af/c0": "Radeon RX 6900 XT",
    "73bf/c0": "Radeon RX 6900 XT",
    "73bf/c1": "Radeon RX 6800 XT",
    "73bf/c3": "Radeon RX 6800",
    "744c/c8": "Radeon RX 7900 XTX",
    "744c/cc": "Radeon RX 7900 XT",
    "744c/ce": "Radeon RX 7900 GRE",
    "7550/c0": "Radeon RX 9070 XT",
    "7550/c2": "Radeon RX 9070 GRE",
    "7550/c3": "Radeon RX 9070",
    "7590/c0": "Radeon RX 9060 XT",
}


def is_apu(device: PciDevice) -> bool:
    """Returns whether the GPU is integrated into a processor.

    The GPUs in AMD's processors have IDs of the forms 1xxx and 98xx, and its cards 6xxx and 7xxx.
    """
    return device.id == MI300A or device.id.startswith(("1002:1", "1002:98"))


def product_name(files: HostFiles, device: PciDevice) -> str | None:
    """Returns the card's marketing name, or else its name in pci.ids."""
    return _marketing_name(files, device) or product_names.from_pci_ids(files, device.id, "AMD")


def labelled_name(files: HostFiles, device: PciDevice) -> str | None:
    """Returns the name that AMD's labeller gives. The labeller asks libdrm, which does not read pci.ids."""
    if name := _marketing_name(files, device):
        return name
    return _UNLISTED_NAME if any(map(files.exists, _AMDGPU_IDS)) else None


def _marketing_name(files: HostFiles, device: PciDevice) -> str | None:
    # Only a card with a product EEPROM has this file, which no virtual function and few Radeons do.
    if name := files.text(f"{device.path}/product_name"):
        return name
    device_id = device.id.partition(":")[2]
    revision = files.number(f"{device.path}/revision", 16) or 0
    if name := _PRODUCTS.get(device_id) or _PRODUCTS.get(f"{device_id}/{revision:02x}"):
        return f"AMD {name}"
    # In libdrm's list, the PCI revision tells a chip's products apart.
    return product_names.look_up(files, _AMDGPU_IDS, rf"^{device_id},\s+{revision:02x},\s+(.+)")
