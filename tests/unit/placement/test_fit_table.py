"""The table of many nodes against `score` on each, for random fleets and pods."""

import random
from contextlib import suppress

import pytest

from gpuherd.apis.gpuherd.placement import GpuReservation
from gpuherd.placement.capacity import free_capacity
from gpuherd.placement.fit_table import FitTable
from gpuherd.placement.gas_labels import read_gas_policy
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.placement.requests import InvalidGpuRequestError, QuotaCap
from tests.support.builders.hami import nvidia, nvidia_card
from tests.support.builders.placement import POLICY, Node, check_table
from tests.support.helpers import GIB, I915, asking, card, pod

NVIDIA = "nvidia.com/gpu"
LABELS = {
    f"{POLICY}gas-disable-gpu1": "true",
    f"{POLICY}gas-prefer-gpu": "gpu2",
    f"{POLICY}gas-tile-disable-gpu0_gt0": "true",
    "gpu.intel.com/xe-links": "0.0-1.0_2.1-3.0_1.1-2.0",
}
ANNOTATIONS = {
    "gas-allow": "card0,gpu1,gpu3",
    "gas-deny": "gpu0,GPU-1",
    "gas-same-gpu": "c0,c1",
    "gas-allocate-single-numa": "",
    "gas-allocate-xelink": "",
    "gpuherd.io/product": "A100",
    "gpuherd.io/pci-id": "8086:56c0",
    "nvidia.com/use-gputype": "T4",
    "nvidia.com/nouse-gpuuuid": "GPU-0,GPU-2",
    "nvidia.com/vgpu-mode": "mig",
    "hami.io/node-scheduler-policy": "spread",
    "hami.io/gpu-scheduler-policy": "mutex",
}
MODELS = [
    (card, {"tiles": 2}),
    (card, {"tiles": 1, "memory_bytes": None, "pci_id": "8086:56a0"}),
    (nvidia_card, {}),
    (nvidia_card, {"gib": 16, "product": "Tesla T4"}),
    (nvidia_card, {"gib": 10, "type": "partition", "max_shares": 2}),
]


def some(rng, entries, chance):
    return {key: value for key, value in entries.items() if rng.random() < chance}


def random_room(rng):
    models, gpus = rng.sample(MODELS, rng.choice([1, 1, 1, 2])), []
    for number in range(rng.choice([1, 4, 4, 4, 4, 10])):
        make, facts = rng.choice(models)
        gpus.append(make(number, numa_node=number // 2 or None, **facts | some(rng, {"max_shares": 0}, 0.05)))
    held = [
        {
            rng.choice(gpus).name: GpuReservation(
                rng.choice([1, 1, 9]),
                rng.choice([0, 4, 12, 36]) * GIB,
                rng.choice([0, 300, 700, 1000]),
                rng.choice([(), (), (0,)]),
                rng.random() < 0.1,
            )
        }
        for _ in range(rng.randint(0, 2 * len(gpus)))
    ]
    policy, unsized = rng.choice(["none", "balanced"]), rng.choice(["Share", "WholeGpu"])
    return free_capacity(gpus, policy, unsized, read_gas_policy(some(rng, LABELS, 0.2), gpus), held)


def random_request(rng):
    notes, style = some(rng, ANNOTATIONS, 0.08), rng.choice([I915, NVIDIA, "HAMi", None])

    def container(name):
        gpus, own = rng.choice([1, 1, 1, 2, 3]), style or rng.choice([I915, NVIDIA, "HAMi"])
        if "gas-allocate-xelink" in notes:
            return asking(name, 2, tiles=2, memory=rng.choice([2, 16]) * GIB)
        if own == "HAMi":
            amounts = {"mem": 6000, "percent": rng.choice([30, 100]), "cores": rng.choice([0, 40, 100])}
            return nvidia(name, gpus, **some(rng, amounts, 0.5))
        amounts = {"memory": rng.choice([1, 6, 14, 50]) * GIB, "millicores": rng.choice([200, 600])}
        each = some(rng, amounts, 0.7) | some(rng, {"tiles": 1}, 0.1)
        return asking(name, gpus, own, **{key: amount * gpus for key, amount in each.items()})

    containers = [container(f"c{number}") for number in range(rng.choice([1, 1, 2, 2, 3]))]
    init = [containers.pop()] if containers[1:] and rng.random() < 0.3 else []
    request = parse_gpu_request(pod(*containers, init=init, notes=notes))
    caps = (QuotaCap("nvidia", 20000, "over the quota"),) if rng.random() < 0.1 else ()
    return request._replace(quota_caps=caps)


@pytest.mark.parametrize("seed", range(4))
def test_the_table_agrees_with_the_plain_way_as_nodes_change(seed):
    rng, table = random.Random(seed), FitTable()
    rooms = [random_room(rng) for _ in range(60)]
    for index, room in enumerate(rooms):
        table.set_node(str(index), room)
    for _ in range(150):
        with suppress(InvalidGpuRequestError):
            check_table(random_request(rng), rooms, table)
        changed = rng.sample(range(len(rooms)), 2)
        table.set_node(str(changed[1]), None)
        for index in changed:
            rooms[index] = random_room(rng)
            table.set_node(str(index), rooms[index])


@pytest.mark.parametrize(
    "asker",
    [
        pod(asking(memory=5 * GIB)),
        pod(asking(memory=2**70, millicores=2**70)),
        pod(asking(gpus=4)),
        pod(asking(gpus=40)),
        pod(asking("a", memory=GIB), asking("b", 2, memory=2 * GIB)),
        pod(asking(memory=GIB), notes={"gas-deny": "card0", "gpuherd.io/pci-id": "8086:56c0"}),
        pod(asking(gpus=2, memory=10 * GIB), notes={"gas-allocate-single-numa": ""}),
        pod(asking("a", memory=GIB), asking("b", memory=GIB), notes={"gas-same-gpu": "a,b"}),
        pod(asking(memory=GIB), notes={"hami.io/node-scheduler-policy": "binpack"}),
    ],
)
def test_the_usual_pods_need_no_search(asker):
    nodes = [Node(*(card(number, numa_node=number % 2) for number in range(4))) for _ in range(5)]
    for count, node in enumerate(nodes[1:], 1):
        node.add(asking(gpus=count, memory=12 * GIB * count))
    assert not check_table(parse_gpu_request(asker), [node.room() for node in nodes])


def test_a_kind_of_gpu_that_has_gone_makes_room_for_a_new_one():
    table = FitTable()
    for gib in range(1, 40):
        rooms = [Node(card(0, memory_bytes=gib * GIB), card(1, memory_bytes=gib * GIB + 1)).room()]
        table.set_node("0", rooms[0])
        check_table(parse_gpu_request(pod(asking(memory=20 * GIB))), rooms, table)
    assert len(table._arrays[8]._examples) <= 5
