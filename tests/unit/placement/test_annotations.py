"""Placements as annotations, the node's last word on them, the books and preemption."""

import json

import pytest
from msgspec.structs import replace

from gpuherd.apis.cdi import ContainerEdits
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec, HerdNodeStatus, PluginStatus
from gpuherd.apis.gpuherd.placement import GpuAssignment, GpuReservation, PodPlacement
from gpuherd.apis.k8s.core import PodStatus
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.device_plugin.admission import admit
from gpuherd.placement.annotations import PLACEMENT, annotated_placement, annotations_for
from gpuherd.placement.gas_labels import GasNodePolicy
from gpuherd.placement.node_allocations import build_node_allocations, recorded_allocations, strip_pod
from gpuherd.placement.preemption import plan_preemption
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.vendors.container_edits import container_edits
from gpuherd.vendors.spec import AssignedGpu
from tests.support.helpers import asking, card, gpu, pod

GPUS = [card(number, tiles=2) for number in range(2)]
SETTINGS = HerdNodeSpec(mode="DevicePlugin", fractional=True, max_shares=10, unsized_containers="Share")


def naming(**containers):
    seats = {
        name: [{"gpu": f"gpu{n}", "tiles": tiles} for n, *tiles in given]
        for name, given in containers.items()
    }
    return {PLACEMENT: json.dumps({"version": 1, "containers": seats})}


@pytest.mark.parametrize(
    ("cards", "tiles", "per_card", "composite", "mask"),
    [
        ("card1,card2", "card1:gt1+gt2,card2:gt0", 3, False, "1,2,3"),  # example 7 of Intel's plugin
        ("card1", "card1:gt1", 2, True, "0.1"),  # example 8
        ("card1", "card1:gt0", 1, False, None),  # example 9
        ("card1", "card1:gtX", 2, False, None),
        ("card2,card1", "card2:gt0,card1:gt1", 2, False, "1,2"),  # by PCI address, not as annotated
    ],
)
def test_tile_masks(cards, tiles, per_card, composite, mask):
    annotated = pod(notes={"gas-container-cards": cards, "gas-container-tiles": tiles})
    placement = annotated_placement(annotated, [card(1), card(2)]) or {"main": ()}
    gpus = {f"gpu{bus}": gpu(bus, tiles=per_card) for bus in (1, 2)}
    assigned = [AssignedGpu(gpus[each.gpu], each.tiles, composite) for each in placement["main"]]
    env = container_edits(assigned, ContainerEdits()).env
    assert dict(entry.split("=") for entry in env).get("ZE_AFFINITY_MASK") == mask


def test_gas_annotations_have_a_segment_for_each_container():
    asked = pod(asking("a", gpus=2), asking("b", gpus=0), asking("c", tiles=2))
    placement = {"a": (GpuAssignment("gpu0"), GpuAssignment("gpu1")), "c": (GpuAssignment("gpu1", (0, 1)),)}
    notes = annotations_for(asked, placement, GPUS, 17)
    assert (notes["gas-container-cards"], notes["gas-container-tiles"]) == (
        "card0,card1||card1",
        "||card1:gt0+gt1",
    )
    for kept in (notes, {key: value for key, value in notes.items() if key != PLACEMENT}):
        annotated = replace(asked, metadata=ObjectMeta("p", annotations=kept))
        assert (
            annotated_placement(annotated, GPUS)
            == annotated_placement(strip_pod(annotated), GPUS)
            == placement
        )


def test_the_node_keeps_to_a_placement_that_fits():
    verdict = admit(pod(asking(tiles=1), notes=naming(main=[(1, 1)])), SETTINGS, GPUS, [], [])
    assert (verdict.placement, verdict.as_promised) == ({"main": (GpuAssignment("gpu1", (1,)),)}, True)


@pytest.mark.parametrize(
    "notes",
    [
        naming(main=[(0, 0), (1, 1)]),  # a second GPU
        naming(main=[(0, 0, 1)]),  # a second tile
        naming(main=[(0,)]),  # no tile, and so no mask
        naming(main=[(0, 7)]),
        naming(main=[(1, 1)]),  # it has too few millicores
        naming(main=[(0, 0)], other=[(1, 1)]),
        naming(main=[(9, 0)]),
        {PLACEMENT: "[" * 60000},
        {PLACEMENT: '{"version": 2, "containers": {}}'},
        {"gas-container-cards": "card0,card1"},
    ],
)
def test_annotations_gain_a_pod_nothing(notes):
    asked = pod(asking(millicores=500, tiles=1), notes=notes)
    verdict = admit(asked, SETTINGS, GPUS, [{"gpu1": GpuReservation(1, 0, 600)}], [])
    assert (verdict.placement, verdict.as_promised) == ({"main": (GpuAssignment("gpu0", (0,)),)}, False)


def test_a_pod_that_bypassed_the_extender_yields_to_those_that_did_not():
    promised = [{"gpu0": GpuReservation(1, 0, 600)}]
    assert admit(pod(asking(millicores=500)), SETTINGS, GPUS, [], promised).placement == {
        "main": (GpuAssignment("gpu1"),)
    }


def test_a_refusal_is_not_final_while_a_gpu_may_come_back():
    asked, held = pod(asking(millicores=500)), [{"gpu0": GpuReservation(1, 0, 600)}]
    away = [GPUS[0], replace(GPUS[1], health="Unavailable")]
    finals = [admit(asked, SETTINGS, gpus, held, []).final for gpus in (away, [], GPUS[:1])]
    assert finals == [False, False, True]


def ledger(pods, *records):
    status = HerdNodeStatus(gpus=tuple(GPUS), device_plugin=PluginStatus("Fractional", placements=records))
    node = HerdNode(ObjectMeta("n"), SETTINGS, status)
    return build_node_allocations(node, GasNodePolicy(), *recorded_allocations(node, pods))


def holder(name, number, millicores, priority=0):
    return pod(
        asking(millicores=millicores),
        name=name,
        notes=naming(main=[(number,)]),
        nodeName="n",
        priority=priority,
    )


def test_the_agents_record_counts_before_annotations_and_an_unplaced_pod_counts_too():
    pods = [holder("moved", 0, 700), holder("refused", 0, 1000), pod(asking(millicores=400), name="bypassed")]
    records = (
        PodPlacement("uid-moved", {"main": (GpuAssignment("gpu1"),)}),
        PodPlacement("uid-refused", refusal="no"),
    )
    assert [gpu.millicores for gpu in ledger(pods, *records).free_capacity().gpus] == [600, 300]


def test_a_running_pod_counts_even_if_its_agent_now_refuses_it():
    running = replace(holder("old", 0, 700), status=PodStatus("Running"))
    assert ledger([running], PodPlacement("uid-old", refusal="no")).free_capacity().gpus[0].millicores == 300


def victims(pods, millicores=1000, **options):
    asked = pod(asking(millicores=millicores), priority=10)
    plan = plan_preemption(asked, parse_gpu_request(asked), ledger(pods), **options)
    return plan and sorted(victim.name for victim in plan.victims)


def test_preemption_clears_the_gpu_with_the_least_to_lose():
    crowd = [holder("a", 0, 200), holder("b", 0, 200)]
    assert victims([*crowd, holder("c", 1, 200)]) == ["c"]
    assert victims([*crowd, holder("c", 1, 200, priority=5)]) == ["a", "b"]
    assert victims([*crowd, holder("c", 1, 200)], spared={"uid-c"}) == ["a", "b"]
    assert victims([*crowd, holder("c", 1, 200)], willing={"uid-a", "uid-b"}) == ["a", "b"]
    assert len(victims([*crowd, holder("c", 1, 900, priority=10)], 800)) == 1
    assert victims([*crowd, holder("peer", 0, 1, priority=10), holder("c", 1, 200, priority=11)]) is None
