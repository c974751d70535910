"""Whether a pod fits on a node's GPUs, where, and if not, why. The extender and the agent both ask here.

A reason names nothing that is particular to the node, so that the scheduler can count equal ones.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from operator import ge

from gpuherd.model.placement import Placement, Seat
from gpuherd.model.quantity import Quantity
from gpuherd.sharing.demand import SAME_GPU, SINGLE_NUMA, XE_LINK, Amounts, Choice, Demand, Part, holds_of
from gpuherd.sharing.room import Card, Room
from gpuherd.sharing.search import MAX_STEPS, GaveUpError, search

_GAVE_UP = f"no way to place its containers together was found in {MAX_STEPS} steps; split the pod"


def place(demand: Demand, room: Room) -> Placement | str:
    """The best placement, or why there is none."""
    candidates = {}
    for part in demand.parts:
        candidates[part] = _candidates(part, demand.choice, room, len(room.cards))
        if len(candidates[part]) < part.gpus:
            return _shortage(part, demand.choice, room)
    try:
        found = search(demand, room, candidates)
    except GaveUpError:
        return _GAVE_UP
    return _clash(demand, room) if found is None else found


def rate(demand: Demand, room: Room) -> int | str:
    """A score from 0 to 10, or the reason that `place` would give. Most pods need no search for that."""
    parts = demand.parts
    if len(parts) == 1 and not (demand.xe_link or demand.single_numa):
        cards = _candidates(parts[0], demand.choice, room, parts[0].gpus)
        return (
            _score(cards, room) if len(cards) == parts[0].gpus else _shortage(parts[0], demand.choice, room)
        )
    if isinstance(found := place(demand, room), str):
        return found
    names = {seat.gpu for seats in found.values() for seat in seats}
    return _score([card for cards in room.open.values() for card in cards if card.gpu.name in names], room)


def is_shaped_for(demand: Demand, placement: Placement) -> bool:
    """Whether a placement from elsewhere gives each container as many GPUs and tiles as it asks for."""
    gpus: Counter[str] = Counter()
    for part in demand.parts:
        gpus[part.container] += part.gpus
    return gpus.keys() == placement.keys() and all(
        len(seats) == len({seat.gpu for seat in seats}) == gpus[part.container]
        and all(len(set(seat.tiles)) == len(seat.tiles) >= part.each.tiles for seat in seats)
        and sum(len(seat.tiles) for seat in seats) <= part.tiles
        for part in demand.parts
        for seats in [placement[part.container]]
    )


def allows(demand: Demand, room: Room, placement: Placement) -> bool:
    """Whether a placement from elsewhere takes only what the pod asks for, and only what is free."""
    cards = {card.gpu.name: card for same in room.open.values() for card in same}
    holds = holds_of(demand.parts, placement)
    if not (is_shaped_for(demand, placement) and holds.keys() <= cards.keys()):
        return False
    return (
        all(
            all(map(ge, cards[name].free, (hold.shares, hold.memory, hold.millicores)))
            and set(hold.tiles) <= set(cards[name].tiles)
            and (not demand.choice or demand.choice.accepts(cards[name].gpu))
            for name, hold in holds.items()
        )
        and all(
            sum(cards[seat.gpu].gpu.resource == part.resource for seat in placement[part.container])
            == part.gpus
            for part in demand.parts
        )
        and not any(
            _tiles(placement[one.container]) & _tiles(placement[other.container])
            for one, other in combinations(demand.parts, 2)
            if one.container != other.container and not set(one.stages).isdisjoint(other.stages)
        )
    )


def _tiles(seats: Sequence[Seat]) -> set[tuple[str, int]]:
    return {(seat.gpu, tile) for seat in seats for tile in seat.tiles}


def _candidates(part: Part, choice: Choice | None, room: Room, limit: int) -> list[Card]:
    _, memory, millicores, tiles = part.each
    found = []
    for card in room.open.get(part.resource, ()):
        if (
            card.memory >= memory
            and card.millicores >= millicores
            and len(card.tiles) >= tiles
            and (not choice or choice.accepts(card.gpu))
        ):
            found.append(card)
            if len(found) == limit:
                break
    return found


def _score(cards: Sequence[Card], room: Room) -> int:
    """Packing would rather not break into a whole GPU, and least of all into a whole node."""
    last = cards[-1]
    if room.spread:
        score = 8 if last.idle else int(8 * (1 - last.load(last.free)))
    else:
        score = 0 if room.idle else 4 if last.idle else 8
    return score + 2 * cards[0].preferred


def _shortage(part: Part, choice: Choice | None, room: Room) -> str:
    """The first of the tests that leaves too few GPUs."""
    cards = [card for card in room.cards if card.gpu.resource == part.resource]
    if len(cards) < part.gpus:
        return f"{_too_few(part.gpus, 'is', 'are')} offered as {part.resource}"
    if choice and len(cards := [card for card in cards if choice.accepts(card.gpu)]) < part.gpus:
        return f"{_too_few(part.gpus, 'matches', 'match')} the pod's {choice}"
    _, memory, millicores, tiles = part.each
    cards = [
        card
        for card in cards
        for _, most, all_, parts in [card.total]
        if most >= memory and all_ >= millicores and parts >= tiles
    ]
    if len(cards) < part.gpus:
        return f"{_too_few(part.gpus, 'is', 'are')} known to have {_describe(part.each)}, even when idle"
    with_shares = with_memory = with_millicores = with_tiles = usable = 0
    closed = ""
    for card in cards:
        if card.closed:
            closed = card.closed
            continue
        usable += 1
        with_shares += card.shares > 0
        with_memory += card.memory >= memory
        with_millicores += card.millicores >= millicores
        with_tiles += len(card.tiles) >= tiles
    gpus = part.gpus
    if usable < gpus:
        return f"a GPU that it needs is {closed}"
    return _in_use(
        part, (with_shares < gpus, with_memory < gpus, with_millicores < gpus, with_tiles < gpus), closed
    )


@lru_cache(maxsize=256)
def _in_use(part: Part, short: tuple[bool, ...], closed: str) -> str:
    lacking = Amounts(*(amount * lacks for amount, lacks in zip(part.each, short, strict=True)))
    wanted = "a share" if lacking.shares else _describe(lacking if any(short) else part.each)
    return f"{_too_few(part.gpus, 'has', 'have')} {wanted} free" + (closed and f", and another is {closed}")


def _clash(demand: Demand, room: Room) -> str:
    if demand.xe_link and not room.links:
        return f"the pod has {XE_LINK}, and the node has no usable label gpu.intel.com/xe-links"
    wishes = {SAME_GPU: demand.same_gpu, XE_LINK: demand.xe_link, SINGLE_NUMA: demand.single_numa}
    if given := [name for name, wish in wishes.items() if wish]:
        return f"the free GPUs do not satisfy the pod's {' and '.join(given)}"
    return "each container would fit on the free GPUs, but not all of them together"


def _too_few(gpus: int, singular: str, plural: str) -> str:
    return f"no GPU {singular}" if gpus == 1 else f"fewer than {gpus} GPUs {plural}"


def _size(memory: int) -> str:
    """As its owner is likely to have written it."""
    decimal = (f"{memory // unit}{name}" for name, unit in (("G", 10**9), ("M", 10**6)) if not memory % unit)
    return min((str(Quantity(memory)), *decimal), key=len)


@lru_cache(maxsize=256)
def _describe(amounts: Amounts) -> str:
    named = (
        (amounts.memory, f"{_size(amounts.memory)} of memory"),
        (amounts.millicores, f"{amounts.millicores} millicores"),
        (amounts.tiles, f"{amounts.tiles} tile{'s' * (amounts.tiles > 1)}"),
    )
    return " and ".join(text for amount, text in named if amount)
