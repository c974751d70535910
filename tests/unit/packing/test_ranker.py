"""Which node and GPU a pod is sent to, given the pods that came before."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuherd.apis.gpuherd.placement import GpuReservation
from gpuherd.packing import scores
from gpuherd.packing.demand import Demand, HostAmounts, of_containers
from gpuherd.packing.ranker import NodeRoom, Ranker
from gpuherd.placement.capacity import free_gpus
from gpuherd.placement.gas_labels import GasNodePolicy
from gpuherd.placement.request_parsing import container_requests
from tests.support.helpers import GIB, I915, asking, card, pod

AMPLE = HostAmounts(10**6, 2**50)
WHOLE = Demand(1, whole=True)


def share(gibibytes, millicores=0, cores=0):
    return Demand(1, gibibytes * GIB, millicores, host=HostAmounts(1000 * cores))


def room(*used, free=AMPLE, policy=None, first_fit=False, unsized="WholeGpu", **facts):
    """A node with one GPU of 16Gi for each number of gibibytes that is in use."""
    gpus = [card(number, **facts) for number in range(len(used))]
    held = [{f"gpu{number}": GpuReservation(1, taken * GIB)} for number, taken in enumerate(used) if taken]
    left = free_gpus(gpus, unsized, policy or GasNodePolicy(), held)
    return NodeRoom(left, free, AMPLE, first_fit)


def ranker(mix, times=50, **nodes):
    made = Ranker()
    for name, node in nodes.items():
        made.set_node(name, node)
    for number, demand in enumerate(mix * times):
        made.observe(str(number), I915, demand)
    return made


def best(demand, mix, times=50, **nodes):
    costs = ranker(mix, times, **nodes).costs(demand, I915, list(nodes))
    return next(iter(scores.for_gpu_pod(list(nodes), costs, yielding=False)), None)


def test_the_mix_decides_between_the_tighter_gpu_and_a_remainder_that_is_of_use():
    nodes = {"tight": room(9), "loose": room(4)}  # 4Gi leaves 3Gi or 8Gi
    assert best(share(4), [share(8)] * 9, **nodes) == "tight"
    assert best(share(4), [share(6)] * 9, **nodes) == "loose"


def test_until_many_pods_have_come_a_share_goes_to_a_gpu_in_use():
    nodes, mix = {"idle": room(0), "used": room(5)}, [share(5), share(8)]
    assert [best(share(8), mix, times=times, **nodes) for times in (1, 500)] == ["used", "idle"]


def test_on_a_node_the_mix_decides_between_the_gpus():
    assert ranker([share(6)], n=room(9, 4)).best_gpus(share(4), I915, "n") == ["gpu1"]
    assert ranker([share(8)], n=room(9, 4)).best_gpus(share(4), I915, "n") == ["gpu0"]


def test_compute_and_shares_count_as_memory_does():
    def holding(reservation):
        gpus = [card(0, max_shares=4)]
        return NodeRoom(free_gpus(gpus, "WholeGpu", GasNodePolicy(), [{"gpu0": reservation}]), AMPLE, AMPLE)

    nodes = {"busy": holding(GpuReservation(1, GIB, 700)), "full": holding(GpuReservation(1, 11 * GIB, 50))}
    mix = [share(1, 100), share(2, 250), share(4, 50)]
    assert best(share(4, 10), mix, **nodes) == "busy"
    assert best(share(1, 250), mix, **nodes) == "full"
    assert best(share(1), mix, none_left=holding(GpuReservation(4, GIB))) is None


def test_a_pod_does_not_take_the_last_cpus_beside_an_idle_gpu():
    mix = [Demand(1, whole=True, host=HostAmounts(8000))]
    nodes = {"short": room(0, 0, free=HostAmounts(20_000)), "rich": room(0, 0, free=HostAmounts(64_000))}
    assert best(Demand(1, whole=True, host=HostAmounts(16_000)), mix, **nodes) == "rich"
    assert best(mix[0], mix, **nodes) == "short"


def test_a_pod_with_no_gpu_goes_to_any_node_on_which_it_strands_none():
    mix = [Demand(1, whole=True, host=HostAmounts(8000))]
    made = ranker(mix, short=room(0, free=HostAmounts(9000)), rich=room(0), taken=room(16))
    nodes, demand = ["short", "rich", "taken", "no-gpus"], Demand(host=HostAmounts(4000))
    assert list(scores.for_other_pod(nodes, made.costs(demand, None, nodes))) == nodes[1:]
    assert scores.for_other_pod(nodes[1:], made.costs(demand, None, nodes[1:])) == {}


def test_gpus_with_few_cpus_are_used_first_where_other_pods_take_cpus_unasked():
    def chosen(unscored):
        def node(cores, *used, **more):
            return room(*used, free=HostAmounts(1000 * cores))._replace(
                allocatable=HostAmounts(100_000), **more
            )

        pod = Demand(1, whole=True, host=HostAmounts(8000))
        taken = node(0, 16, unscored=HostAmounts(unscored))
        return best(pod, [pod], tight=node(36, 0, 0, 0, 0), rich=node(90, 0), taken=taken)

    assert (chosen(0), chosen(100_000)) == ("rich", "tight")


def test_small_pods_leave_a_node_whole_for_the_large_ones_and_a_large_gpu_for_the_large_shares():
    assert best(WHOLE, [WHOLE, Demand(2, whole=True)], pair=room(0, 0), three=room(0, 0, 0)) == "three"
    assert best(WHOLE, [WHOLE], pair=room(0, 0), three=room(0, 0, 0)) == "pair"
    nodes = {"large": room(0, memory_bytes=80 * GIB), "small": room(0)}
    assert best(share(8), [share(8), share(75)], **nodes) == "small"


def test_several_gpus_go_where_they_are_linked():
    pair = Demand(2, whole=True)
    assert best(pair, [pair], loose=room(0, 0), linked=room(0, 0, 0, link_group="a")) == "linked"


def test_how_well_a_node_is_linked_is_worked_out_again_when_it_changes():
    made, two = ranker([WHOLE], a=room(0, 0, link_group="a"), b=room(0, 0)), Demand(2, whole=True)
    assert made.costs(two, I915, ["a", "b"]).argmin() == 0
    made.set_node("a", room(0, 0))
    made.set_node("b", room(0, 0, link_group="b"))
    assert made.costs(two, I915, ["a", "b"]).argmin() == 1
    for number in range(20):  # so that the table grows
        made.set_node(str(number), room(0, 0))
    assert made.costs(two, I915, ["19", "b"]).argmin() == 1


def test_a_small_pod_spares_an_idle_link_group_on_another_node():
    nodes = {"pair": room(0, 0, link_group="a"), "loose": room(0, 0, 0)}
    assert best(WHOLE, [WHOLE], **nodes) == best(share(4), [share(4)], **nodes) == "loose"
    assert best(WHOLE, [WHOLE], broken=room(16, 0, link_group="a"), **nodes) == "broken"


@pytest.mark.parametrize("millicores", [0, 100])
@pytest.mark.parametrize(("rule", "expected"), [("WholeGpu", "idle"), ("Share", "used")])
def test_a_pod_that_names_no_memory_follows_its_pools_rule(rule, expected, millicores):
    demand, nodes = (
        Demand(1, 0, millicores, unsized=True),
        {"idle": room(0, unsized=rule), "used": room(1, unsized=rule)},
    )
    assert best(demand, [demand], **nodes) == expected
    (held,) = ranker([demand], **nodes).reservations(demand, I915, "idle", ["gpu0"]).values()
    assert held.whole == (rule == "WholeGpu")


def test_made_up_resources_take_little_memory_and_keep_no_real_one_from_being_learned():
    made = ranker([], tight=room(9), loose=room(4))
    tracemalloc.start()
    for number in range(3000):
        made.observe("pod", f"nvidia.com/mig-{number}", WHOLE)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    for number in range(500):
        made.observe(str(number), I915, share(6))
    assert (used < 10**5, made.costs(share(4), I915, ["tight", "loose"]).argmin()) == (True, 1)


def test_a_preferred_gpu_wins():
    nodes = {"tight": room(12), "preferred": room(0, 0, policy=GasNodePolicy(preferred={"gpu1"}))}
    assert best(share(4), [share(4), WHOLE], **nodes) == "preferred"
    assert ranker([WHOLE], **nodes).best_gpus(share(4), I915, "preferred") == ["gpu1"]


def test_a_claim_is_judged_by_the_gpu_that_the_scheduler_will_take():
    mix = [share(4), WHOLE]
    assert best(share(4), mix, a=room(0, 12), b=room(11)) == "a"
    assert best(share(4), mix, a=room(0, 12, first_fit=True), b=room(11, first_fit=True)) == "b"
    made = ranker(mix, a=room(16, 0, 12, first_fit=True))
    held = made.reservations(share(4), None, "a", made.best_gpus(share(4), None, "a"))
    assert held == {"gpu1": GpuReservation(1, 4 * GIB)}


def test_a_pod_that_no_node_could_ever_hold_teaches_nothing():
    nodes, usual = {"a": room(0, 4, free=HostAmounts(8000)), "b": room(0)}, [share(4, cores=1)]
    absurd = [share(4, cores=10**6), Demand(99, whole=True), share(65536), share(1, 10**6)]
    before, after = (
        ranker(mix, **nodes).costs(usual[0], I915, ["a", "b"]) for mix in (usual, usual + absurd)
    )
    assert before.tolist() == after.tolist()


def test_old_pods_are_forgotten():
    nodes = {"tight": room(9), "loose": room(4)}
    assert best(share(4), [share(6)] * 50_000 + [share(12)] * 4096, times=1, **nodes) == "tight"


_USED = st.lists(st.integers(0, 16), min_size=1, max_size=12)
_DEMANDS = st.builds(
    Demand,
    gpus=st.integers(1, 10),
    memory=st.integers(0, 17 * GIB),
    millicores=st.integers(0, 1000),
    whole=st.booleans(),
    memory_percent=st.just(0),
    unsized=st.just(False),
    host=st.builds(HostAmounts, st.integers(0, 10**6), st.integers(0, 2**63)),
)


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.none() | _USED)), st.lists(_DEMANDS), _DEMANDS)
def test_after_any_changes_the_costs_are_those_of_a_new_ranker_and_finite_where_the_pod_fits(
    changes, mix, demand
):
    made, last, names = Ranker(), {}, list("abcde")
    made.set_node("widest", room(*[0] * 12))
    for name, used in changes:
        made.set_node(name, used and room(*used))
        made.costs(demand, I915, names)
        last[name] = used
    for number, earlier in enumerate(mix):
        made.observe(str(number), I915, earlier)
    costs = made.costs(demand, I915, names)
    fresh = ranker(
        mix, 1, widest=room(*[0] * 12), **{name: room(*used) for name, used in last.items() if used}
    )
    assert costs == pytest.approx(fresh.costs(demand, I915, names))
    needed = 16 * GIB if demand.whole else demand.memory
    fitting = [sum((16 - taken) * GIB >= needed for taken in last.get(name) or ()) for name in names]
    assert np.isfinite(costs).tolist() == [number >= demand.gpus for number in fitting]


def test_the_best_node_stands_alone_and_a_pod_with_preferences_gets_more_runners_up():
    nodes, costs = list(map(str, range(1000))), np.arange(1000.0)[::-1]
    usual, yielding = (scores.for_gpu_pod(nodes, costs, yielding=flag) for flag in (False, True))
    assert (next(iter(usual.items())), list(usual.values()).count(10)) == (("999", 10), 1)
    assert (min(map(int, usual)), min(map(int, yielding))) == (968, 500)


@pytest.mark.parametrize(
    ("containers", "expected"),
    [
        ([asking(gpus=2)], Demand(2, unsized=True)),
        ([asking("a", memory="1Gi"), asking("b", memory="2Gi", millicores=5)], Demand(1, 3 * GIB, 5)),
        ([asking("a", memory="1Gi"), asking("b")], Demand(2, unsized=True)),
    ],
)
def test_a_pods_containers_make_one_demand(containers, expected):
    assert of_containers(container_requests(pod(*containers)), HostAmounts()) == expected


def test_only_a_controller_with_an_extender_loads_numpy():
    script = "import sys, gpuherd.controller.main, gpuherd.agent.main; print('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
