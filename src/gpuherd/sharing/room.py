"""What is left of a node's GPUs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpuherd.model.api import GpuStatus, Policy
from gpuherd.model.placement import Hold, Holds
from gpuherd.model.resources import MILLICORES_PER_GPU
from gpuherd.sharing.demand import Amounts
from gpuherd.sharing.steering import Steering, Tile


@dataclass(slots=True, eq=False)
class Card:
    gpu: GpuStatus
    total: Amounts
    # What is free. Loose, since a filter call reads these of every GPU in the cluster.
    shares: int
    memory: int
    millicores: int
    tiles: tuple[int, ...]  # in the order in which they are handed out
    idle: bool
    preferred: bool
    closed: str  # why it takes no new pod

    @property
    def free(self) -> Amounts:
        return Amounts(self.shares, self.memory, self.millicores, len(self.tiles))

    def load(self, free: Sequence[int]) -> float:
        """How full it is in its fullest measure, from 0 to 1, if only `free` is left."""
        return max(1 - left / whole for left, whole in zip(free, self.total, strict=True) if whole)


@dataclass(slots=True, eq=False)
class Room:
    cards: tuple[Card, ...]
    open: dict[str, tuple[Card, ...]]  # by resource: those with a share free, the likeliest choice first
    links: Sequence[tuple[Tile, Tile]]
    spread: bool
    idle: bool


def room_of(gpus: Iterable[GpuStatus], policy: Policy, steering: Steering, pods: Iterable[Holds]) -> Room:
    holds = defaultdict(list)
    for pod in pods:
        for name, hold in pod.items():
            holds[name].append(hold)
    cards = tuple(_card(gpu, steering, holds[gpu.name]) for gpu in gpus if gpu.resource)
    spread = policy == "balanced"
    by_resource = defaultdict(list)
    for card in sorted(
        cards, key=lambda card: (not card.preferred, card.load(card.free) if spread else card.idle)
    ):
        if card.shares and not card.closed:
            by_resource[card.gpu.resource].append(card)
    open_ = {resource: tuple(same) for resource, same in by_resource.items()}
    return Room(cards, open_, steering.links, spread, all(card.idle for card in cards))


def _card(gpu: GpuStatus, steering: Steering, holds: list[Hold]) -> Card:
    total = Amounts(gpu.max_shares, gpu.memory_bytes or 0, MILLICORES_PER_GPU, gpu.tiles)
    shares, memory, millicores, _ = total
    used: set[int] = set()
    for hold in holds:
        shares, memory, millicores = shares - hold.shares, memory - hold.memory, millicores - hold.millicores
        used.update(hold.tiles)
    tiles = [
        tile
        for tile in range(gpu.tiles)
        if tile not in used and (gpu.name, tile) not in steering.disabled_tiles
    ]
    if steering.preferred_tiles:
        tiles.sort(key=lambda tile: (gpu.name, tile) not in steering.preferred_tiles)
    closed = "disabled by a gas-disable label" if gpu.name in steering.disabled else ""
    return Card(
        gpu,
        total,
        max(0, shares),
        max(0, memory),
        max(0, millicores),
        tuple(tiles),
        idle=not holds,
        preferred=gpu.name in steering.preferred,
        closed=closed if gpu.max_shares else "not on offer; see `gpuherd get gpus -o wide`",
    )
