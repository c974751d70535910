"""The search against brute force. The rules are written out again here, from the manifest alone."""

from itertools import combinations, product

from hypothesis import event, given, settings
from hypothesis import strategies as st

from gpuherd.apis.gpuherd.placement import GpuReservation
from gpuherd.placement.capacity import free_capacity
from gpuherd.placement.fit import fits, place, score
from gpuherd.placement.gas_labels import read_gas_policy
from gpuherd.placement.request_parsing import parse_gpu_request
from tests.support.builders.placement import check_table
from tests.support.helpers import asking, card, pod


@st.composite
def cases(draw):
    gpus = [
        card(
            number,
            memory_bytes=draw(st.sampled_from([6, 8])),
            max_shares=draw(st.integers(2, 4)),
            tiles=draw(st.integers(1, 2)),
            numa_node=draw(st.integers(0, 1)),
        )
        for number in range(draw(st.integers(2, 4)))
    ]
    holds = st.builds(
        GpuReservation,
        st.just(1),
        st.integers(0, 4),
        st.sampled_from([0, 300, 500]),
        st.sampled_from([(), (), (0,)]),
    )
    held = draw(st.dictionaries(st.sampled_from([gpu.name for gpu in gpus]), holds))
    wish = draw(st.sampled_from(["", "", "same-gpu", "allocate-single-numa", "allocate-xelink", "deny"]))
    asks = []
    for number in range(
        draw(st.integers(2 if wish == "same-gpu" else 1, 2 if wish == "allocate-xelink" else 4))
    ):
        count, tiles = draw(st.sampled_from([1, 1, 2])), draw(st.sampled_from([0, 0, 1]))
        if wish == "allocate-xelink":
            count, tiles = draw(st.sampled_from([2, 2, 4])), 1
        elif wish == "same-gpu" and number < 2:
            count, tiles = 1, 0
        kind = draw(st.sampled_from(["app", "app", "init", "sidecar"]))
        each = {
            "memory": draw(st.integers(0, 5)),
            "millicores": draw(st.sampled_from([0, 300, 400, 600])),
            "tiles": tiles,
        }
        asks.append({"name": f"c{number}", "kind": kind, "count": count, **each})
    ends = [(gpu.name, tile) for gpu in gpus for tile in range(gpu.tiles)]
    links = draw(
        st.lists(st.sampled_from([(a, b) for a, b in combinations(ends, 2) if a[0] != b[0]]), max_size=4)
    )
    return gpus, held, wish, asks, links


def moments(asks):
    """The sets of containers that run at one time."""
    running = []
    for ask in asks:
        if ask["kind"] == "sidecar":
            running.append(ask)
        elif ask["kind"] == "init":
            yield [*running, ask]
    yield running + [ask for ask in asks if ask["kind"] == "app"]


def pairs_up(ends, links):
    first, *rest = ends or [None]
    return not ends or any(
        {first, other} in map(set, links) and pairs_up([end for end in rest if end != other], links)
        for other in rest
    )


def is_valid(chosen, gpus, held, wish, asks, links):
    """`chosen` has, by container, a list of GPU names with their tiles."""
    by_name = {gpu.name: gpu for gpu in gpus}
    for ask in asks:
        seats = chosen[ask["name"]]
        if len({name for name, _ in seats}) != ask["count"] or any(
            len(tiles) != ask["tiles"] for _, tiles in seats
        ):
            return False
        if wish == "allocate-single-numa" and len({by_name[name].numa_node for name, _ in seats}) > 1:
            return False
        if wish == "allocate-xelink" and not pairs_up([(name, tiles[0]) for name, tiles in seats], links):
            return False
        if wish == "deny" and "gpu0" in dict(seats):
            return False
    if wish == "same-gpu" and chosen["c0"] != chosen["c1"]:
        return False
    for together, gpu in product(moments(asks), gpus):
        hold = held.get(gpu.name, GpuReservation())
        on_it = [ask for ask in together if gpu.name in dict(chosen[ask["name"]])]
        tiles = [*hold.tiles, *(tile for ask in on_it for tile in dict(chosen[ask["name"]])[gpu.name])]
        if (
            hold.shares + len(on_it) > gpu.max_shares
            or hold.memory + sum(ask["memory"] for ask in on_it) > gpu.memory_bytes
            or hold.millicores + sum(ask["millicores"] for ask in on_it) > 1000
            or len(set(tiles) & set(range(gpu.tiles))) < len(tiles)
        ):
            return False
    return True


def every_way(ask, gpus):
    seats = [(gpu.name, tiles) for gpu in gpus for tiles in combinations(range(gpu.tiles), ask["tiles"])]
    return [way for way in combinations(seats, ask["count"]) if len(dict(way)) == len(way)]


@settings(max_examples=600)
@given(cases(), st.sampled_from(["none", "balanced"]))
def test_a_placement_is_found_exactly_when_there_is_one(case, policy):
    gpus, held, wish, asks, links = case
    made = {
        ask["name"]: asking(
            ask["name"],
            ask["count"],
            sidecar=ask["kind"] == "sidecar",
            **{key: ask[key] * ask["count"] for key in ("memory", "millicores", "tiles")},
        )
        for ask in asks
    }
    apps = [made[ask["name"]] for ask in asks if ask["kind"] == "app"] or [asking("idle", gpus=0)]
    notes = {f"gas-{wish}": "card0" if wish == "deny" else "c0,c1"}
    demand = parse_gpu_request(
        pod(*apps, init=[made[ask["name"]] for ask in asks if ask["kind"] != "app"], notes=notes)
    )
    label = "_".join("-".join(f"{name[3:]}.{tile}" for name, tile in link) for link in links)
    room = free_capacity(
        gpus, policy, "Share", read_gas_policy({"gpu.intel.com/xe-links": label}, gpus), [held]
    )

    found = place(demand, room)
    ways = product(*(every_way(ask, gpus) for ask in asks))
    exists = any(is_valid(dict(zip(made, way, strict=True)), *case) for way in ways)
    event(f"{wish or 'plain'} {'fits' if exists else 'does not fit'}")
    assert isinstance(found, dict) == isinstance(score(demand, room), int) == exists
    assert exists or score(demand, room) == found
    check_table(demand, [room])
    if exists:
        assert is_valid(
            {name: [(seat.gpu, seat.tiles) for seat in seats] for name, seats in found.items()}, *case
        )
        assert fits(demand, room, found)
