"""The variables by which Level Zero confines a container to some tiles of Intel's GPUs."""

import re
from collections.abc import Iterable

from gpuherd.apis.cdi import ContainerEdits
from gpuherd.apis.gpuherd.herd_node import GpuStatus
from gpuherd.apis.k8s.core import Container, EnvVar
from gpuherd.vendors.spec import AssignedGpu


def is_composite(container: Container) -> bool:
    """Returns whether the container sets Level Zero's device hierarchy to COMPOSITE."""
    given = [variable for variable in container.env if variable.name == "ZE_FLAT_DEVICE_HIERARCHY"]
    return given[-1:] == [EnvVar("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE")]


def tile_mask(assigned: Iterable[AssignedGpu]) -> ContainerEdits:
    """Returns the variables that confine a container to its tiles of Intel GPUs, if it needs any.

    Level Zero numbers the GPUs that it can see: the discrete GPUs first, and then by PCI address.
    """
    ordered = sorted(assigned, key=lambda entry: (entry.gpu.integrated, entry.gpu.pci_address))
    if not any(entry.tiles and entry.gpu.tiles > 1 for entry in ordered):
        return ContainerEdits()
    items, first = [], 0
    for position, (gpu, tiles, composite, *_) in enumerate(ordered):
        if not composite:
            items += [str(first + tile) for tile in tiles or range(gpu.tiles)]
        elif tiles and gpu.tiles > 1:
            items += [f"{position}.{tile}" for tile in tiles]
        else:
            items.append(str(position))
        first += gpu.tiles
    # Older runtimes keep to that order only with ZE_ENABLE_PCI_ID_DEVICE_ORDER.
    return ContainerEdits(env=(f"ZE_AFFINITY_MASK={','.join(items)}", "ZE_ENABLE_PCI_ID_DEVICE_ORDER=1"))


def masked_tiles(mask: str, gpus: Iterable[GpuStatus]) -> dict[str, tuple[int, ...]]:
    """Returns, by GPU, the tiles that a container with these GPUs and this mask can use.

    This is the inverse of `tile_mask`.
    """
    ordered = sorted({gpu.name: gpu for gpu in gpus}.values(), key=lambda gpu: gpu.pci_address)
    tiles = [
        (str(position), gpu.name, tile) for position, gpu in enumerate(ordered) for tile in range(gpu.tiles)
    ]
    items, tiles_by_gpu = set(re.findall("[0-9.]+", mask)), dict[str, tuple[int, ...]]()
    for number, (position, name, tile) in enumerate(tiles):
        # If any item of the mask has a dot, a bare number means a whole GPU.
        if {position if "." in mask else str(number), f"{position}.{tile}"} & items:
            tiles_by_gpu[name] = (*tiles_by_gpu.get(name, ()), tile)
    return tiles_by_gpu
