"""A GPU as discovery finds it."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal, get_args

from msgspec import field
from msgspec.structs import replace

from gpuherd.model.cdi import DeviceNode, Edits
from gpuherd.model.codec import Record
from gpuherd.model.quantity import Quantity

VendorName = Literal["intel", "nvidia", "amd"]
VENDORS: tuple[str, ...] = get_args(VendorName)
GpuType = Literal["gpu", "partition"]
PCI_ID_PATTERN = "^[0-9a-f]{4}:[0-9a-f]{4}$"
NO_NVIDIA_DRIVER = "waiting for NVIDIA's driver"
NO_CDI_SPEC = "it has no current CDI spec"


def gpu_name(pci_address: str, suffix: str = "") -> str:
    """A name that survives a reboot and the loss of other GPUs, which an index would not."""
    name = "gpu-" + pci_address.replace(":", "-").replace(".", "-")
    return f"{name}-{suffix}" if suffix else name


def driver_problem(address: str, pci_id: str, bound: str | None, wanted: Iterable[str]) -> str:
    state = f"is bound to {bound}" if bound else "has no driver bound"
    return f"{address}: GPU {pci_id} {state}; it needs {' or '.join(wanted)}"


def lacks_driver(problem: str) -> str | None:
    """The GPU's PCI ID, if `problem` comes from `driver_problem`."""
    found = re.match(r"\S+: GPU (\S+) (is bound to|has no driver bound)", problem)
    return found[1] if found else None


class PluginNames(Record, frozen=True):
    """What a GPU is called by its vendor's own device plugin."""

    resource: str = ""
    device_id: str = ""
    profile_resource: str = ""  # its resource where partitions are named by their profile
    shared_suffix: str = ""
    variable: str = ""  # tells the vendor's container runtime which GPUs to set up


class Gpu(Record, frozen=True, kw_only=True):
    """One thing that a pod can be given: a card, a virtual function or a partition. None means unknown."""

    name: str
    vendor: str
    type: GpuType = "gpu"
    product: str | None = None
    pci_address: str
    pci_id: str = field(name="pciID")
    pci_class: str = ""
    pci_path: tuple[str, ...] = ()  # from the root of its PCI tree down to it
    pcie_root: str | None = None
    numa_node: int | None = None
    physical_function: str | None = None  # for an SR-IOV function, the card's own PCI address
    kernel_driver: str
    driver_version: str | None = None
    uuid: str | None = None
    serial: str | None = None  # the physical card's own name, which its partitions share
    memory_bytes: int | None = None
    memory_error: str | None = None  # why a driver that should know the memory did not say
    integrated: bool = False
    tiles: int = 1
    profile: str | None = None  # a partition's shape: 1g.10gb, cpx_nps4
    link_group: str | None = None  # equal for GPUs that NVLink or XGMI joins
    device_nodes: tuple[str, ...] = ()
    by_path: dict[str, str] = field(default_factory=dict)  # link in /dev/dri/by-path -> node in /dev/dri
    toolkit_edits: Edits | None = None  # from the vendor's toolkit; they cover the device nodes
    monitoring_nodes: tuple[str, ...] = ()  # what only a monitoring container gets
    plugin: PluginNames = PluginNames()
    traits: dict[str, str] = field(default_factory=dict)  # more that its vendor's labels tell
    problem: str | None = None  # why it must not be offered

    @property
    def card(self) -> str:
        """The PCI address of the physical card."""
        return self.physical_function or self.pci_address

    @property
    def edits(self) -> Edits:
        """What a container needs to use this GPU."""
        nodes = tuple(DeviceNode(path=path, permissions="rw") for path in self.device_nodes)
        return self.toolkit_edits or Edits(device_nodes=nodes)


class Inventory(Record, frozen=True):
    gpus: tuple[Gpu, ...] = ()
    problems: tuple[str, ...] = ()
    on_bus: frozenset[str] = frozenset()  # the PCI addresses that are there, with a driver or without
    vendors: tuple[str, ...] = ()  # of those
    kinds: tuple[tuple[str, str], ...] = ()  # their PCI classes and IDs
    undivided: tuple[Gpu, ...] = ()  # cards that have MIG on and no MIG device, and so offer nothing

    def with_memory(self, overrides: Mapping[str, Quantity], reserved: Quantity | None = None) -> "Inventory":
        """Fill in, by PCI ID, the memory that no driver reported. What is then still missing is a problem."""

        def memory(gpu: Gpu) -> int | None:
            if gpu.memory_bytes is not None:
                return max(1, gpu.memory_bytes - int(reserved or 0))  # 0 would read as unknown
            return int(overrides[gpu.pci_id]) if gpu.type == "gpu" and gpu.pci_id in overrides else None

        gpus = tuple(replace(gpu, memory_bytes=memory(gpu)) for gpu in self.gpus)
        unknown = tuple(
            f"{gpu.pci_address}: memory unknown: {gpu.memory_error}; set a memory override for {gpu.pci_id}"
            for gpu in gpus
            if gpu.memory_error and gpu.memory_bytes is None
        )
        return replace(self, gpus=gpus, problems=self.problems + unknown)

    def needing_no_cdi(self) -> "Inventory":
        gpus = tuple(
            replace(gpu, problem=None) if NO_CDI_SPEC in (gpu.problem or "") else gpu for gpu in self.gpus
        )
        return replace(
            self, gpus=gpus, problems=tuple(text for text in self.problems if NO_CDI_SPEC not in text)
        )
