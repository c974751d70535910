"""A placement as annotations on its pod: gpuherd's own, and for Intel's GPUs, GAS's as well."""

import re
from collections.abc import Iterable, Sequence

from gpuherd.apis.gpuherd.herd_node import GpuStatus
from gpuherd.apis.gpuherd.placement import GpuAssignment, Placement
from gpuherd.apis.k8s.core import Pod
from gpuherd.util.codec import Record, decode, encode

PLACEMENT = "gpuherd.io/placement"
GAS_CARDS = "gas-container-cards"
GAS_TILES = "gas-container-tiles"
GAS_TIME = "gas-ts"
PROTECTED = (PLACEMENT, GAS_CARDS, GAS_TILES, GAS_TIME)

FORMAT_VERSION = 1
_MAX_ANNOTATION_LENGTH = 65536


class _PlacementAnnotation(Record, frozen=True):
    version: int
    containers: Placement


def annotations_for(
    pod: Pod, placement: Placement, gpus: Iterable[GpuStatus], nanoseconds: int
) -> dict[str, str]:
    """Returns the annotations that record a placement. `nanoseconds` is the timestamp for GAS."""
    gpus = list(gpus)
    annotations = (
        {}
        if _are_unnamed(gpus)
        else {PLACEMENT: encode(_PlacementAnnotation(FORMAT_VERSION, placement)).decode()}
    )
    cards = {gpu.name: gpu.device_id for gpu in gpus if gpu.vendor == "intel"}
    # GAS has a segment for each ordinary container, and knows of no others.
    segments = [
        [assignment for assignment in placement.get(container.name, ()) if assignment.gpu in cards]
        for container in pod.spec.containers
    ]
    if any(segments):
        annotations[GAS_TIME] = str(nanoseconds)
        annotations[GAS_CARDS] = "|".join(
            ",".join(cards[assignment.gpu] for assignment in assignments) for assignments in segments
        )
    if any(assignment.tiles for assignments in segments for assignment in assignments):
        annotations[GAS_TILES] = "|".join(
            ",".join(
                f"{cards[assignment.gpu]}:{'+'.join(f'gt{tile}' for tile in assignment.tiles)}"
                for assignment in assignments
                if assignment.tiles
            )
            for assignments in segments
        )
    return annotations


def annotated_placement(pod: Pod, gpus: Sequence[GpuStatus]) -> Placement | None:
    """Returns the placement in the pod's annotations, unchecked, or None if it is absent or malformed."""
    annotations = pod.metadata.annotations
    if any(len(annotations.get(key, "")) > _MAX_ANNOTATION_LENGTH for key in PROTECTED):
        return None
    try:
        if PLACEMENT in annotations and not _are_unnamed(gpus):
            stored = decode(annotations[PLACEMENT], _PlacementAnnotation)
            return stored.containers if stored.version == FORMAT_VERSION else None
        if GAS_CARDS in annotations:
            return _from_gas(pod, {gpu.device_id: gpu.name for gpu in gpus if gpu.present})
    except (KeyError, ValueError):
        pass
    return None


def _are_unnamed(gpus: Sequence[GpuStatus]) -> bool:
    """Returns whether the GPUs are known only by their numbers, as when Intel's own plugin offers them."""
    return bool(gpus) and gpus[0].name == gpus[0].device_id


def _from_gas(pod: Pod, names: dict[str, str]) -> Placement:
    annotations, containers = pod.metadata.annotations, pod.spec.containers
    all_tiles = annotations.get(GAS_TILES) or "|" * (len(containers) - 1)
    placement = {}
    for container, cards, tiles in zip(
        containers, annotations[GAS_CARDS].split("|"), all_tiles.split("|"), strict=True
    ):
        by_card = dict(map(_gas_tiles, filter(None, tiles.split(","))))
        assignments = (
            GpuAssignment(names[card], by_card.get(card, ())) for card in filter(None, cards.split(","))
        )
        if cards:
            placement[container.name] = tuple(sorted(assignments, key=lambda assignment: assignment.gpu))
    return placement


def _gas_tiles(entry: str) -> tuple[str, tuple[int, ...]]:
    if not re.fullmatch(r"card[0-9]+:gt[0-9]+(\+gt[0-9]+)*", entry):
        raise ValueError(entry)
    card, *tiles = re.split("[:+]gt", entry)
    return card, tuple(sorted(map(int, tiles)))
