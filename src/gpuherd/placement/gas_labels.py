"""The Node labels by which GAS's users steer pods between GPUs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from gpuherd.apis.external.long_labels import joined_label
from gpuherd.apis.gpuherd.herd_node import GpuStatus
from gpuherd.apis.gpuherd.placement import Placement

Tile = tuple[str, int]  # a GPU's name, and a tile's number

DESCHEDULE_LABEL = "gpu.aware.scheduling/deschedule-pod"  # on a pod, for a descheduler to select
DESCHEDULE_MARK = "gpuherd.io/deschedule"  # an annotation: gpuherd has set that label

_INTEL = "gpu.intel.com/"
_PCI_GROUPS = f"{_INTEL}pci-groups"
_XE_LINKS = f"{_INTEL}xe-links"
_POLICY = "telemetry.aware.scheduling."
_GPU_LABEL = re.compile(
    r"[^/]*/gas-(?P<verb>disable|deschedule-pods|tile-disable|tile-deschedule|tile-preferred)-"
    r"(?P<gpu>[^_]+)(?:_gt(?P<tile>[0-9]+))?"
)


@dataclass
class GasNodePolicy:
    """The GPUs and tiles that a Node's GAS labels disable, deschedule or prefer, and its Xe links."""

    disabled: set[str] = field(default_factory=set)
    disabled_tiles: set[Tile] = field(default_factory=set)
    descheduled: set[str] = field(default_factory=set)
    descheduled_tiles: set[Tile] = field(default_factory=set)
    preferred: set[str] = field(default_factory=set)
    preferred_tiles: set[Tile] = field(default_factory=set)
    links: list[tuple[Tile, Tile]] = field(default_factory=list)

    def deschedules(self, placement: Placement) -> bool:
        """Returns whether the placement uses a GPU or a tile whose pods are to be descheduled."""
        return any(
            assignment.gpu in self.descheduled
            or any((assignment.gpu, tile) in self.descheduled_tiles for tile in assignment.tiles)
            for assignments in placement.values()
            for assignment in assignments
        )


def gas_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Returns the labels that GAS may read: those of Intel's plugin, and its own."""
    return {key: labels[key] for key in labels if key.startswith((_INTEL, _POLICY))}


def gas_policy_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Returns the labels that `read_gas_policy` reads."""
    return {
        key: value
        for key, value in gas_labels(labels).items()
        if key.startswith((_PCI_GROUPS, _XE_LINKS)) or (key.startswith(_POLICY) and "/gas-" in key)
    }


def read_gas_policy(labels: Mapping[str, str], gpus: Sequence[GpuStatus]) -> GasNodePolicy:
    """Parses a Node's GAS labels.

    A label refers to a GPU as `card0`, or by the GPU's name. A label that names no GPU of this node is
    ignored. The label for Xe links replaces those that the agent has found.
    """
    gas_policy = GasNodePolicy(links=_discovered_links(gpus))
    if not (labels := gas_policy_labels(labels)):
        return gas_policy
    names = {alias: gpu.name for gpu in gpus if gpu.resource for alias in (gpu.device_id, gpu.name)}
    if listed := joined_label(labels, _XE_LINKS):
        gas_policy.links = _links(listed, names)
    for key, value in labels.items():
        if key.endswith("/gas-prefer-gpu") and value in names:
            gas_policy.preferred.add(names[value])
        if not (label := _GPU_LABEL.fullmatch(key)) or not (gpu := names.get(label["gpu"])):
            continue
        affected = _pci_group(gpu, labels, gpus, names) if value == "PCI_GROUP" else {gpu}
        match label["verb"], label["tile"]:
            case "disable", None:
                gas_policy.disabled |= affected
            case "deschedule-pods", None:
                gas_policy.descheduled |= affected
            case "tile-disable", str(tile):
                gas_policy.disabled_tiles.add((gpu, int(tile)))
            case "tile-deschedule", str(tile):
                gas_policy.disabled_tiles.add((gpu, int(tile)))
                gas_policy.descheduled_tiles.add((gpu, int(tile)))
            case "tile-preferred", None if number := re.fullmatch("gt([0-9]+)", value):
                gas_policy.preferred_tiles.add((gpu, int(number[1])))
    return gas_policy


def _pci_group(
    name: str, labels: Mapping[str, str], gpus: Iterable[GpuStatus], names: dict[str, str]
) -> set[str]:
    if listed := joined_label(labels, _PCI_GROUPS):
        groups = [
            {gpu for number in group.split(".") if (gpu := names.get(f"card{number}"))}
            for group in listed.split("_")
        ]
    else:
        groups = [
            {gpu.name for gpu in gpus if gpu.pci_group == key}
            for key in {gpu.pci_group for gpu in gpus} - {""}
        ]
    return {name}.union(*(group for group in groups if name in group))


def _discovered_links(gpus: Iterable[GpuStatus]) -> list[tuple[Tile, Tile]]:
    """Returns the Xe links between GPUs of one tile. The driver does not say at which of two a link ends."""
    linked = [gpu for gpu in gpus if gpu.link_group and gpu.vendor == "intel" and gpu.tiles == 1]
    return [
        ((one.name, 0), (other.name, 0))
        for one, other in combinations(linked, 2)
        if one.link_group == other.link_group and (not one.link_peers or other.card in one.link_peers)
    ]


def _links(listed: str, names: dict[str, str]) -> list[tuple[Tile, Tile]]:
    """Parses Xe links. `0.1-2.0` joins tile 1 of the lowest-numbered card to tile 0 of the third."""
    cards = sorted(
        (int(alias[4:]), name) for alias, name in names.items() if re.fullmatch("card[0-9]{1,6}", alias)
    )
    ranked = {str(rank): name for rank, (_, name) in enumerate(cards)}
    matches = (re.fullmatch(r"([0-9]+)\.([0-9]+)-([0-9]+)\.([0-9]+)", link) for link in listed.split("_"))
    return [
        ((ranked[link[1]], int(link[2])), (ranked[link[3]], int(link[4])))
        for link in matches
        if link and link[1] != link[3] and link[1] in ranked and link[3] in ranked
    ]
