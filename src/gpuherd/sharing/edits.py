"""What a container gets with its GPUs, in mode DevicePlugin."""

import re
from collections.abc import Iterable, Mapping, Sequence

from gpuherd.model.api import GpuStatus
from gpuherd.model.cdi import DeviceNode, Edits, merged
from gpuherd.model.core import Container, Variable
from gpuherd.model.gpu import Gpu
from gpuherd.model.placement import Seat


def edits_without_cdi(gpus: Sequence[Gpu]) -> Edits:
    """Device nodes, and the variable from which a vendor's runtime sets up its libraries."""
    variables = {gpu.plugin.variable for gpu in gpus} - {""}
    return Edits(
        env=tuple(f"{name}={','.join(gpu.plugin.device_id for gpu in gpus)}" for name in variables),
        device_nodes=merged(gpu.edits for gpu in gpus).device_nodes,
    )


def monitoring_edits(gpus: Iterable[Gpu]) -> Edits:
    paths = (path for gpu in gpus for path in (*gpu.device_nodes, *gpu.monitoring_nodes))
    return Edits(device_nodes=tuple(DeviceNode(path=path, permissions="rw") for path in paths))


def is_composite(container: Container) -> bool:
    given = [variable for variable in container.env if variable.name == "ZE_FLAT_DEVICE_HIERARCHY"]
    return given[-1:] == [Variable("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE")]


def tile_mask(seats: Iterable[Seat], gpus: Mapping[str, Gpu], composite: bool) -> Edits:
    """Level Zero numbers the GPUs that it can see: the discrete ones first, and then by PCI address."""
    ordered = sorted(
        ((gpus[seat.gpu], seat.tiles) for seat in seats if gpus[seat.gpu].vendor == "intel"),
        key=lambda entry: (entry[0].integrated, entry[0].pci_address),
    )
    if not any(tiles and gpu.tiles > 1 for gpu, tiles in ordered):
        return Edits()
    items, first = [], 0
    for position, (gpu, tiles) in enumerate(ordered):
        if not composite:
            items += [str(first + tile) for tile in tiles or range(gpu.tiles)]
        elif tiles and gpu.tiles > 1:
            items += [f"{position}.{tile}" for tile in tiles]
        else:
            items.append(str(position))
        first += gpu.tiles
    # Older runtimes keep to that order only when told to.
    return Edits(env=(f"ZE_AFFINITY_MASK={','.join(items)}", "ZE_ENABLE_PCI_ID_DEVICE_ORDER=1"))


def masked_tiles(mask: str, gpus: Iterable[GpuStatus]) -> dict[str, tuple[int, ...]]:
    """The other way: by GPU, the tiles that a container with these GPUs and this mask can use."""
    ordered = sorted({gpu.name: gpu for gpu in gpus}.values(), key=lambda gpu: gpu.pci_address)
    tiles = [
        (str(position), gpu.name, tile) for position, gpu in enumerate(ordered) for tile in range(gpu.tiles)
    ]
    items, found = set(re.findall("[0-9.]+", mask)), dict[str, tuple[int, ...]]()
    for number, (position, name, tile) in enumerate(tiles):
        # Beside an item with a dot, a bare number is a whole GPU.
        if {position if "." in mask else str(number), f"{position}.{tile}"} & items:
            found[name] = (*found.get(name, ()), tile)
    return found
