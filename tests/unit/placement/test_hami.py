"""HAMi's resources and annotations. The expected amounts follow the source of HAMi 2.10."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuherd.apis.gpuherd.herd_node import HerdNodeSpec
from gpuherd.apis.gpuherd.placement import GpuAssignment, GpuReservation
from gpuherd.device_plugin.admission import admit
from gpuherd.placement.annotations import annotations_for
from gpuherd.placement.fit import fits, place, score
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.placement.requests import InvalidGpuRequestError
from gpuherd.placement.reservations import resources_per_gpu
from tests.support.builders.hami import MIB, amd, amd_card, nvidia, nvidia_card
from tests.support.builders.placement import Node, check_table
from tests.support.helpers import GIB, asking, pod

GPU_POLICY = "hami.io/gpu-scheduler-policy"


@pytest.mark.parametrize(
    ("container", "mib", "millicores", "whole"),
    [
        (nvidia(mem=3000), 3000, 0, False),
        (nvidia(mem="3k", cores=30), 3000, 300, False),  # as the API server spells it
        (nvidia(percent=33), 13516, 0, False),
        (nvidia(mem=3000, percent=50), 3000, 0, False),
        (nvidia(mem=0, percent=50), 20480, 0, False),
        (nvidia(cores=30), 40960, 300, False),
        (nvidia(mem=0), 40960, 0, False),
        (nvidia(percent=0), 40960, 0, False),
        (nvidia(percent=100), 40960, 1000, True),
        (nvidia(percent=100, cores=0), 40960, 0, False),
        (nvidia(mem=3000, cores=100), 3000, 1000, True),
        (nvidia(mem=3000, cores=250), 3000, 1000, True),
        (nvidia(mem=3000, **{"nvidia.com/priority": 1}), 3000, 0, False),
        (amd(mem=3000, cores=25), 3000, 250, False),
        (amd(mem=3000), 3000, 1000, True),
        (amd(cores=25), 65536, 250, False),
    ],
)
@pytest.mark.parametrize("unsized", ["WholeGpu", "Share"])
def test_the_amounts_have_hamis_units_and_defaults(container, mib, millicores, whole, unsized):
    node = Node(nvidia_card(0), amd_card(1), unsized=unsized)
    node.add(container)
    assert list(node.held[0].values()) == [GpuReservation(1, mib * MIB, millicores, (), whole)]


def test_the_amounts_count_for_each_gpu_and_a_percentage_is_of_each_gpus_own_size():
    node = Node(nvidia_card(0, 16), nvidia_card(1, 80))
    node.add(nvidia(gpus=2, mem=3000, cores=30))
    node.add(nvidia(gpus=2, percent=25))
    assert node.held == [
        dict.fromkeys(("gpu0", "gpu1"), GpuReservation(1, 3000 * MIB, 300)),
        {"gpu0": GpuReservation(1, 4 * GIB), "gpu1": GpuReservation(1, 20 * GIB)},
    ]
    assert node.add(nvidia(percent=70)) == "main=1"
    assert node.add(nvidia(percent=70)) == "no GPU has 70% of the memory free"


def test_gpus_with_equal_room_but_different_sizes_are_not_interchangeable():
    node = Node(nvidia_card(0, 20), nvidia_card(1, 10))
    node.held += [{"gpu0": GpuReservation(1, 10 * GIB)}, {"gpu1": GpuReservation(1)}]
    containers = nvidia("big", mem=9 * 1024), nvidia("a", percent=50), nvidia("b", percent=50)
    assert node.add(*containers) == "big=0 a=1 b=1"
    other = Node(*reversed(node.gpus), policy="balanced")
    other.held += node.held[:2]
    assert other.add(*containers) == "big=0 a=1 b=1"


def test_one_container_has_each_vendors_own_amounts():
    node = Node(nvidia_card(0), amd_card(1))
    node.add(nvidia(mem=1000, **amd(mem=2000, cores=100)["resources"]["limits"]))
    assert node.held == [
        {"gpu0": GpuReservation(1, 1000 * MIB), "gpu1": GpuReservation(1, 2000 * MIB, 1000, (), True)}
    ]


def test_all_the_cores_mean_alone_on_the_gpu():
    node = Node(nvidia_card(0), nvidia_card(1))
    assert node.add(nvidia(mem=1000)) == "main=0"
    assert node.add(nvidia(mem=1000, cores=100)) == "main=1"
    assert node.add(nvidia(mem=1000, cores=100)) == (
        "no GPU is idle, as a container that takes all of a GPU's cores needs"
    )
    assert node.add(nvidia(**{"gpuherd.io/memory": "40Gi"})) == "no GPU has 40Gi of memory free"
    assert node.add(nvidia(**{"gpuherd.io/memory": "39Gi"})) == "main=0"
    assert node.add(nvidia(mem=1000)) == "no GPU has 1000 MiB of memory free"


def test_a_placement_that_shares_an_exclusive_gpu_is_not_accepted():
    request, room = parse_gpu_request(pod(nvidia(mem=1000, cores=100))), Node(nvidia_card(0)).room()
    assert fits(request, room, {"main": (GpuAssignment("gpu0", whole=True),)})
    assert not fits(request, room, {"main": (GpuAssignment("gpu0"),)})


def test_a_gpu_whose_cores_are_all_taken_gets_no_more_of_hamis_pods():
    node = Node(nvidia_card(0))
    node.add(nvidia(mem=1000, cores=60))
    assert node.add(nvidia(mem=1000, cores=50)) == "no GPU has 50% of the cores free"
    node.add(nvidia(mem=1000, cores=40))
    assert node.add(nvidia(mem=1000)) == "no GPU has any cores free"
    assert node.add(nvidia(**{"gpuherd.io/memory": "1Gi"})) == "main=0"


@pytest.mark.parametrize("notes", [{}, {GPU_POLICY: "mutex"}])
def test_the_agent_keeps_the_extenders_placement_in_whatever_order_pods_start(notes):
    gpus, placement = [nvidia_card(0)], {"main": (GpuAssignment("gpu0"),)}
    first = pod(nvidia(percent=10), notes=notes | annotations_for(pod(nvidia()), placement, gpus, 0))
    later = [{"gpu0": GpuReservation(1, GIB, 500)}] * 2
    settings = HerdNodeSpec(mode="DevicePlugin", fractional=True, max_shares=10)
    assert admit(first, settings, gpus, later, []).as_promised
    assert not admit(first, settings, gpus, [{"gpu0": GpuReservation(1, 37 * GIB)}], []).placement


@pytest.mark.parametrize(
    ("container", "words"),
    [
        (nvidia(mem="8Gi"), "8Gi of nvidia.com/gpumem, which counts in MiB and takes no unit; write 8192"),
        (amd(mem="512Mi"), "512Mi of amd.com/gpumem, which counts in MiB and takes no unit; write 512"),
        (nvidia(percent=101), "101 of nvidia.com/gpumem-percentage, which goes up to 100"),
        (amd(cores=0), "0 of amd.com/gpucores, which goes from 1 to 100"),
        (amd(cores=101), "101 of amd.com/gpucores"),
        (nvidia(gpus=0, mem=3000), "nvidia.com/gpumem but for no GPU; add nvidia.com/gpu: 1"),
        (asking(**{"amd.com/gpumem": 3000}), "add amd.com/gpu: 1"),
        (
            nvidia(cores=30, **{"gpuherd.io/memory": "1Gi"}),
            "both .*gpucores, .* and gpuherd.io/memory",
        ),
    ],
)
def test_a_mistake_is_named(container, words):
    with pytest.raises(InvalidGpuRequestError, match=f"container main asks for .*{words}"):
        parse_gpu_request(pod(container))


def test_a_count_of_zero_turns_the_gpu_off():
    assert not parse_gpu_request(pod(nvidia(mem=3000, **{"nvidia.com/gpu": 0}))).containers


@pytest.mark.parametrize(
    ("notes", "accepted"),
    [
        ({"nvidia.com/use-gputype": "a10"}, "0,1,3"),  # a substring, so A100 too
        ({"nvidia.com/use-gputype": "V100, nvidia-tesla"}, "2"),
        ({"nvidia.com/use-gputype": "A10", "nvidia.com/nouse-gputype": "A100"}, "1"),
        ({"nvidia.com/use-gputype": " ", "nvidia.com/use-gpuuuid": ""}, "0,1,2,3"),
        ({"nvidia.com/use-gpuuuid": "GPU-2, GPU-1"}, "1,2"),
        ({"nvidia.com/use-gpuuuid": "GPU-"}, ""),
        ({"nvidia.com/nouse-gpuuuid": "GPU-0,GPU-3"}, "1,2"),
        ({"nvidia.com/vgpu-mode": "mig"}, "3"),
        ({"nvidia.com/vgpu-mode": "hami-core"}, "0,1,2"),
        ({"amd.com/use-gputype": "MI300"}, "0,1,2,3"),
    ],
)
def test_annotations_choose_among_nvidias_gpus(notes, accepted):
    gpus = (
        nvidia_card(0),
        nvidia_card(1, product="NVIDIA A10"),
        nvidia_card(2, product="Tesla T4"),
        nvidia_card(3, type="partition"),
    )
    outcomes = [Node(gpu).add(nvidia(mem=1000), notes=notes) for gpu in gpus]
    assert ",".join(outcome[-1] for outcome in outcomes if outcome.startswith("main=")) == accepted
    assert set(outcomes) - {f"main={number}" for number in range(4)} <= {
        f"no GPU matches the pod's {' and '.join(notes)}"
    }


def test_each_vendors_annotations_apply_to_its_own_gpus():
    node = Node(nvidia_card(0), amd_card(1), amd_card(2), amd_card(3, product="AMD Instinct MI300X"))
    notes = {
        "amd.com/use-gputype": "mi2",
        "amd.com/nouse-gpu-uuid": "GPU-1",
        "nvidia.com/use-gputype": "A100",
    }
    assert node.add(nvidia("a", mem=1), amd("b", mem=1), notes=notes) == "a=0 b=2"


def test_numa_bind_is_a_boolean():
    node = Node(nvidia_card(0, numa_node=0), nvidia_card(1, numa_node=1))
    assert node.add(nvidia(gpus=2, mem=1), notes={"nvidia.com/numa-bind": "false"}) == "main=0,1"
    assert node.add(nvidia(gpus=2, mem=1), notes={"nvidia.com/numa-bind": "true"}) == (
        "the free GPUs do not satisfy the pod's nvidia.com/numa-bind"
    )


@pytest.mark.parametrize(
    ("pool", "policy", "expected"),
    [
        ("packed", "spread", "0120"),
        ("balanced", "binpack", "0000"),
        ("balanced", "numa, binpack, spread", "0000"),
        ("balanced", "unheard-of", "0120"),
    ],
)
def test_a_pods_gpu_policy_overrides_the_pools(pool, policy, expected):
    node = Node(*map(nvidia_card, range(3)), policy=pool)
    assert "".join(node.add(nvidia(percent=20), notes={GPU_POLICY: policy})[-1] for _ in range(4)) == expected


def test_mutex_takes_idle_gpus_but_keeps_no_later_pod_off_them():
    node, mutex = Node(nvidia_card(0), nvidia_card(1)), {GPU_POLICY: "mutex"}
    assert node.add(nvidia("a", mem=1), nvidia("b", mem=1), notes=mutex) == "a=0 b=1"
    assert node.add(nvidia(mem=1), notes=mutex) == f"no GPU is idle, as the pod's {GPU_POLICY} needs"
    assert node.add(nvidia(mem=1)) == "main=0"


@pytest.mark.parametrize(("policy", "expected"), [("", "1,2"), ("topology-aware", "1,2"), ("numa", "0,2")])
def test_a_policy_can_prefer_gpus_that_are_close_together(policy, expected):
    links = (None, "x", "x", None)
    node = Node(*(nvidia_card(n, link_group=link, numa_node=n % 2) for n, link in enumerate(links)))
    assert node.add(nvidia(gpus=2, mem=1), notes={GPU_POLICY: policy}) == f"main={expected}"
    assert node.add(nvidia(gpus=4, mem=1), notes={GPU_POLICY: policy}) == "main=0,1,2,3"


def test_a_pods_node_policy_orders_the_nodes_and_needs_no_fractional_pool():
    nodes = [Node(nvidia_card(0), nvidia_card(1)) for _ in range(3)]
    nodes[1].add(nvidia(percent=10))
    nodes[2].add(nvidia(gpus=2, percent=60))

    def request(policy, **amounts):
        return parse_gpu_request(pod(nvidia(**amounts), notes={"hami.io/node-scheduler-policy": policy}))

    rooms = [node.room() for node in nodes]
    assert [score(request("binpack", mem=1), room) for room in rooms] == [0, 1, 6]
    assert [score(request("spread", mem=1), room) for room in rooms] == [10, 9, 4]
    assert not request("spread").needs_placing


CONTAINERS = st.fixed_dictionaries(
    {"gpus": st.sampled_from([1, 1, 2])},
    optional={
        "mem": st.sampled_from([0, 4096, 12288]),
        "percent": st.sampled_from([25, 60, 100]),
        "cores": st.sampled_from([0, 50, 100]),
    },
)


@given(st.lists(st.lists(CONTAINERS, min_size=1, max_size=2), max_size=8))
def test_no_gpu_is_oversold_and_the_fast_path_agrees_with_the_search(pods):
    node = Node(nvidia_card(0, 16), nvidia_card(1, 16), nvidia_card(2, 40), unsized="WholeGpu")
    for asks in pods:
        containers = [nvidia(f"c{number}", **ask) for number, ask in enumerate(asks)]
        request, room = parse_gpu_request(pod(*containers)), node.room()
        check_table(request, [room])
        placement = place(request, room)
        assert isinstance(score(request, room), str) == isinstance(placement, str)
        if not isinstance(placement, str):
            assert fits(request, room, placement)
            node.held.append(resources_per_gpu(request.containers, placement, node.gpus))
    for gpu in node.gpus:
        held = [holds[gpu.name] for holds in node.held if gpu.name in holds]
        assert sum(hold.memory for hold in held) <= gpu.memory_bytes
        assert sum(hold.millicores for hold in held) <= 1000
        assert len(held) == 1 or not any(hold.whole for hold in held)
