"""Placing a pod on a node's GPUs. The numbered examples are those of GAS."""

import pytest

from gpuherd.apis.gpuherd.placement import GpuAssignment, GpuReservation
from gpuherd.device_plugin.adoption import VendorAssignment, adopted_placement
from gpuherd.placement.fit import fits, place_on_best, score
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.placement.requests import InvalidGpuRequestError
from tests.support.builders.placement import Node
from tests.support.helpers import GIB, asking, card, pod


def test_example_10():
    node = Node(card(0, memory_bytes=8 * 10**9), card(1, memory_bytes=8 * 10**9))
    outcomes = [node.add(asking(memory="5G")) for _ in range(3)]
    assert outcomes == ["main=0", "main=1", "no GPU has 5G of memory free"]


def test_example_11():
    node = Node(card(0), card(1), card(2))
    assert node.add(asking(gpus=2, millicores=2000)) == "main=0,1"
    assert node.held == [{"gpu0": GpuReservation(1, 0, 1000), "gpu1": GpuReservation(1, 0, 1000)}]


@pytest.mark.parametrize("from_label", [True, False])
def test_example_12(from_label):
    gpus = [card(number, pci_group="" if from_label else "ab"[number > 1]) for number in range(5)]
    groups = {"gpu.intel.com/pci-groups": "0.1_2.3.4"} if from_label else {}
    node = Node(*gpus, labels={"gas-disable-card3": "PCI_GROUP", **groups})
    assert node.add(asking(gpus=2)) == "main=0,1"
    assert node.add(asking(gpus=3)) == "a GPU that it needs is disabled by a gas-disable label"


def test_each_gpu_has_its_own_capacity():
    node = Node(card(0, memory_bytes=None), card(1, memory_bytes=4 * GIB), card(2))
    assert node.add(asking(memory="12Gi")) == "main=2"


def test_shares_pack_so_that_whole_gpus_stay_free_and_balanced_spreads():
    for policy, expected in (("none", "0000"), ("packed", "0000"), ("balanced", "0120")):
        node = Node(card(0), card(1), card(2), policy=policy)
        assert "".join(node.add(asking(millicores=250))[-1] for _ in range(4)) == expected


def test_a_share_breaks_into_the_smallest_gpu_that_will_do():
    assert Node(card(0, memory_bytes=48 * GIB), card(1)).add(asking(memory="8Gi")) == "main=1"


def test_a_pool_that_spreads_scores_its_emptiest_node_highest():
    nodes = [Node(card(0), policy="balanced") for _ in range(3)]
    nodes[1].add(asking(millicores=200))
    nodes[2].add(asking(millicores=500))
    scores = [score(parse_gpu_request(pod(asking(millicores=500))), node.room()) for node in nodes]
    assert 10 >= scores[0] > scores[1] > scores[2] >= 0


def test_a_share_goes_to_one_of_the_best_gpus_unless_none_will_do_or_the_pool_spreads():
    def chosen(best, **pool):
        node = Node(card(0), card(1), card(2), **pool)
        node.add(asking(millicores=300))
        node.add(asking(millicores=800))
        return place_on_best(parse_gpu_request(pod(asking(millicores=300))), node.room(), best)["main"][0].gpu

    assert [chosen(best) for best in (["gpu2"], ["gpu1"], [])] == ["gpu2", "gpu0", "gpu0"]
    assert chosen(["gpu0"], policy="balanced") == "gpu2"


def test_it_finds_what_first_fit_misses():
    sizes = [400, 400, 300, 300, 300, 300]
    node = Node(card(0), card(1))
    node.add(*(asking(f"c{number}", millicores=size) for number, size in enumerate(sizes)))
    assert [hold.millicores for hold in node.held[0].values()] == [1000, 1000]


def test_init_containers_reuse_the_room_and_sidecars_add_to_it():
    node = Node(card(0, tiles=2), card(1, tiles=2))
    init = [asking("side", sidecar=True, millicores=300, tiles=1), asking("setup", millicores=700, tiles=1)]
    assert node.add(asking(millicores=600, tiles=1), init=init) == "side=0:0 setup=0:1 main=0:1"
    assert node.held == [{"gpu0": GpuReservation(2, 0, 1000, (0, 1))}]


@pytest.mark.parametrize(
    ("notes", "expected"),
    [
        ({"gas-allow": "card1, card2"}, "main=1"),
        ({"gas-deny": "card0,card1"}, "main=2"),
        ({"gpuherd.io/pci-id": "8086:56A0"}, "main=2"),
        ({"gpuherd.io/product": "Flex_170"}, "main=1"),
        ({"gpuherd.io/product": "B580, arc a770"}, "main=2"),
        ({"gpuherd.io/product": "A77"}, "no GPU matches the pod's gpuherd.io/product"),
    ],
)
def test_a_pod_can_choose(notes, expected):
    arc = card(2, pci_id="8086:56a0", product="Intel Arc A770")
    assert Node(card(0), card(1, product="Intel Data Center GPU Flex 170"), arc).add(notes=notes) == expected


def test_same_gpu():
    node = Node(card(0), card(1), policy="balanced")
    containers = [asking(name, millicores=400) for name in "abc"]
    assert node.add(*containers, notes={"gas-same-gpu": "a,c"}) == "a=0 b=1 c=0"
    assert "gas-same-gpu" in node.add(*containers[:2], notes={"gas-same-gpu": "a,b"})


def test_single_numa():
    node = Node(*(card(number, numa_node=numa) for number, numa in enumerate([0, 1, 1])))
    assert node.add(asking(gpus=2), notes={"gas-allocate-single-numa": ""}) == "main=1,2"
    assert "single-numa" in node.add(asking(gpus=3), notes={"gas-allocate-single-numa": ""})
    assert Node(card(0), card(1)).add(asking(gpus=2), notes={"gas-allocate-single-numa": ""}) == "main=0,1"


def test_xe_links_count_cards_by_rank():
    gpus = [card(number, tiles=2) for number in (2, 10, 11)]
    node = Node(
        *gpus, labels={"gpu.intel.com/xe-links": "0.1-2.0_1.", "gpu.intel.com/xe-links2": "Z0-2.1_9.0-0.0"}
    )
    linked = {"notes": {"gas-allocate-xelink": "true"}}
    outcomes = {node.add(asking(gpus=2, tiles=2), **linked) for _ in range(3)}
    assert outcomes == {
        "main=11:0,2:1",
        "main=10:0,11:1",
        "the free GPUs do not satisfy the pod's gas-allocate-xelink",
    }
    assert "no usable label" in Node(*gpus).add(asking(gpus=2, tiles=2), **linked)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"gas-disable-card0": "true"}, "main=1:0"),
        ({"gas-prefer-gpu": "card1"}, "main=1:0"),
        ({"gas-tile-disable-card0_gt0": "x", "gas-tile-disable-card0_gt9": "x"}, "main=0:1"),
        ({"gas-tile-deschedule-card0_gt0": "x"}, "main=0:1"),
        ({"gas-tile-preferred-card0": "gt1"}, "main=0:1"),
        ({"gas-deschedule-pods-card0": "x", "other.io/gas-disable-card0": "x"}, "main=0:0"),
    ],
)
def test_node_labels_steer(labels, expected):
    assert Node(card(0, tiles=2), card(1, tiles=2), labels=labels).add(asking(tiles=1)) == expected


@pytest.mark.parametrize(
    ("containers", "reason"),
    [
        ([asking(resource="gpu.intel.com/xe")], "no GPU is offered as gpu.intel.com/xe"),
        ([asking(gpus=4)], "fewer than 4 GPUs are offered as gpu.intel.com/i915"),
        ([asking(memory="17Gi")], "no GPU is known to have 17Gi of memory, even when idle"),
        ([asking(gpus=3)], "a GPU that it needs is not on offer; see `gpuherd get gpus -o wide`"),
        (
            [asking(millicores=700, memory="1Gi")],
            "no GPU has 700 millicores free, and another is not on offer",
        ),
        ([asking(millicores=600, memory="10Gi")], "no GPU has 10Gi of memory and 600 millicores free"),
        ([asking("a", memory="9Gi"), asking("b", memory="9Gi")], "but not all of them together"),
    ],
)
def test_each_refusal_has_its_own_reason(containers, reason):
    node = Node(card(0), card(1), card(2, max_shares=0))
    node.held = [{"gpu0": GpuReservation(1, 0, 900), "gpu1": GpuReservation(1, 15 * GIB, 400)}]
    assert reason in node.add(*containers)


def test_an_absurd_report_raises_nothing():
    odd = card(0, device_id="card" + "1" * 5000, tiles=10**12)
    assert Node(odd, labels={"gpu.intel.com/xe-links": "0.0-1.0"}).add(asking(tiles=1)) == "main=0:0"


def test_max_shares_limits_each_gpu():
    node = Node(card(0, max_shares=2))
    assert [node.add() for _ in range(3)] == ["main=0", "main=0", "no GPU has a share free"]


@pytest.mark.parametrize(
    ("containers", "notes", "words"),
    [
        ([asking("a"), asking("b")], {"gas-same-gpu": "a,a"}, "two or more"),
        ([asking("a"), asking("b")], {"gas-same-gpu": "a,c"}, "none of its containers"),
        ([asking("a"), asking("b", gpus=2)], {"gas-same-gpu": "a,b"}, "container b must ask for one GPU"),
        ([asking("a", tiles=1), asking("b")], {"gas-same-gpu": "a,b"}, "no tiles"),
        ([asking(gpus=2, tiles=2)], {"gas-same-gpu": "a,b", "gas-allocate-xelink": ""}, "both"),
        ([asking(gpus=3, tiles=3)], {"gas-allocate-xelink": ""}, "even number"),
        ([asking()], {"gpuherd.io/pci-id": "0x56a0"}, "8086:56a0"),
        ([asking()], {"gas-allow": "x" * 5000}, "longer than"),
        ([asking(memory="lots")], {}, "gpu.intel.com/memory.max"),
        ([asking(), asking()], {}, "same name"),
        ([asking(millicores=-5)], {}, "out of range"),
        ([asking(f"c{number}") for number in range(65)], {}, "more than 64"),
    ],
)
def test_what_no_node_can_give_is_named(containers, notes, words):
    with pytest.raises(InvalidGpuRequestError, match=words):
        parse_gpu_request(pod(*containers, notes=notes))


def test_a_hard_pod_ends_the_search_and_says_so():
    node = Node(*(card(number, memory_bytes=16 * GIB + number) for number in range(12)))
    containers = [asking(f"c{number}", millicores=501 + number) for number in range(13)]
    assert "2000 steps" in node.add(*containers)


def test_many_equal_gpus_are_no_burden():
    node = Node(*(card(number) for number in range(64)))
    assert "not all of them together" in node.add(
        *(asking(f"c{n}", gpus=22, millicores=22000) for n in range(3))
    )


NONE_IDLE = "no GPU is idle, as a container that names no gpuherd.io/memory needs"


def whole_gpus(number, **facts):
    return Node(*(card(one, **facts) for one in range(number)), unsized="WholeGpu")


def test_a_container_that_names_no_memory_takes_a_whole_gpu():
    node = whole_gpus(3, memory_bytes=40 * GIB)
    assert [node.add(asking(memory="1Gi")), node.add(asking()), node.add(asking(millicores=10))] == [
        "main=0",
        "main=1",
        "main=2",
    ]
    assert node.add(asking()) == NONE_IDLE
    assert node.add(asking(memory="39Gi")) == "main=0"
    assert node.add(asking(memory="1Mi")) == "no GPU has 1Mi of memory free"


def test_millicores_stand_in_where_the_memory_is_unknown():
    node = whole_gpus(2, memory_bytes=None)
    assert [node.add(asking(millicores=100)) for _ in range(2)] == ["main=0", "main=0"]
    assert [node.add(asking()), node.add(asking())] == ["main=1", NONE_IDLE]
    assert node.add(asking(millicores=900)) == "no GPU has 900 millicores free"


def test_unsized_containers_of_one_pod_share_a_gpu_only_in_turn_or_by_their_wish():
    assert whole_gpus(2).add(asking("a"), asking("b")) == "a=0 b=1"
    assert "not all of them together" in whole_gpus(1).add(asking("a"), asking("b", memory="1Gi"))
    assert whole_gpus(1).add(asking("a"), init=[asking("first")]) == "first=0 a=0"
    node = whole_gpus(1)
    assert node.add(asking("a"), asking("b"), notes={"gas-same-gpu": "a,b"}) == "a=0 b=0"
    assert isinstance(node.add(asking(memory="1Gi")), str)
    assert len(node.held) == 1


def test_an_unsized_pod_from_under_the_other_rule_keeps_its_share_and_its_neighbours():
    node = Node(card(0), card(1))
    assert node.add(asking()) == "main=0"
    node.unsized = "WholeGpu"
    assert [node.add(asking()), node.add(asking(memory="1Gi"))] == ["main=1", "main=0"]


def test_a_placement_from_before_a_change_of_the_rule_holds_but_none_takes_more_than_its_pod_may():
    def allowed(node, container, whole):
        return fits(
            parse_gpu_request(pod(container)), node.room(), {"main": (GpuAssignment("gpu0", whole=whole),)}
        )

    for node in (whole_gpus(1), Node(card(0))):
        assert allowed(node, asking(), whole=True)
        assert not allowed(node, asking(memory="1Gi"), whole=True)
        node.add(asking(memory="1Gi"))
        assert allowed(node, asking(), whole=False)
        assert not allowed(node, asking(), whole=True)


def test_a_sized_container_follows_an_unsized_init_container_to_its_gpu():
    node = whole_gpus(2)
    node.add(asking(memory="1Gi"))
    assert node.add(asking(memory="1Gi"), init=[asking("first")]) == "first=1 main=1"


@pytest.mark.parametrize(("unsized", "whole"), [("WholeGpu", True), ("Share", False)])
def test_an_adopted_pod_is_counted_by_the_pools_rule(unsized, whole):
    given = [VendorAssignment(name, [f"card{number}-0"], "") for number, name in enumerate(("main", "sized"))]
    adopted = pod(asking(), asking("sized", memory="1Gi"))
    placement = adopted_placement(adopted, given, [card(0), card(1)], [], unsized)
    assert [seat.whole for (seat,) in placement.values()] == [whole, False]


@pytest.mark.parametrize(
    ("containers", "words"),
    [
        (
            [asking(**{"gpuherd.io/memory": 8000})],
            "8000 bytes of gpuherd.io/memory; give a unit, as in 8000Mi",
        ),
        ([asking(gpus=0, **{"gpuherd.io/memory": "8Gi"})], "main asks for gpuherd.io/memory but for no GPU"),
        (
            [asking(), asking("side", gpus=0, **{"gpuherd.io/millicores": 1})],
            "side asks for gpuherd.io/milli",
        ),
    ],
)
def test_an_amount_that_cannot_be_meant_is_refused(containers, words):
    with pytest.raises(InvalidGpuRequestError, match=words):
        parse_gpu_request(pod(*containers))
