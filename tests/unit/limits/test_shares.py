"""Which limits a share gets, and what its container is told."""

import os
import subprocess
import sys
from fractions import Fraction

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuherd.apis.cdi import ContainerEdits
from gpuherd.apis.gpuherd.gpu import Inventory
from gpuherd.apis.gpuherd.gpu_pool import PoolSettings
from gpuherd.apis.gpuherd.limits import GpuLimits, GpuShare, LimitProblem
from gpuherd.dra.slices import shares_to_offer
from gpuherd.limits.edits import edits_for_shares
from gpuherd.limits.report import unlimited_pods, without_sharing_beside_unlimited
from gpuherd.limits.shares import Holding, choose_limits, holdings_of_claim
from gpuherd.util.cpuset import parse_cpus
from gpuherd.vendors.amd import compute_units
from gpuherd.vendors.spec import AssignedGpu
from tests.support.helpers import GIB, claim, example, gpu, grant

LIMITED = gpu(memory_limit="kernel")
COOPERATIVE = PoolSettings(cooperative_limits=True)
MPS = GpuLimits(mps_dir="/mps")


def amd(bus=3, units=304, group=8, node=2):
    return gpu(
        bus, vendor="amd", traits={"cu-count": str(units), "cu-group": str(group), "kfd-node": str(node)}
    )


def told(*assigned, beside=()):
    edits = edits_for_shares(assigned, ContainerEdits(), "/run/limits", beside=beside)
    return dict(entry.split("=", 1) for entry in edits.env)


@pytest.mark.parametrize(
    ("held", "found", "expected"),
    [
        (grant(memory=GIB), LIMITED, "Required"),
        (grant(memory=GIB), gpu(), "Off"),
        (grant(memory=GIB), gpu(limit_problem=LimitProblem("TrialFailed", "")), "Required"),
        (grant(memory=16 * GIB), LIMITED, "Off"),
        (replace(grant(memory=GIB), unsized=True), LIMITED, "Off"),
        (grant(), LIMITED, "Off"),
        (grant(admin=True, memory=GIB), LIMITED, "Off"),
    ],
)
def test_only_a_part_of_a_gpu_that_has_a_limit_gets_one(held, found, expected):
    (holding,) = holdings_of_claim(claim("c", held), {found.name: found})
    assert choose_limits(holding, PoolSettings(enforcement="Required"), [], "/mps") == GpuLimits(expected)


def test_required_offers_a_gpu_without_a_limit_whole_unless_shares_of_it_are_held():
    settings, gpus = PoolSettings(max_shares=4, enforcement="Required"), [LIMITED, gpu(4), gpu(5)]
    assert shares_to_offer(settings, gpus, {gpus[2].name}) == {LIMITED.name: 4, gpus[2].name: 1}


def test_the_pod_that_keeps_a_gpu_from_being_shared_is_named_even_if_only_by_its_uid():
    held = Holding("claim", LIMITED, GpuShare(GIB), GpuLimits())
    (blocked,) = without_sharing_beside_unlimited(Inventory((LIMITED,)), [held]).gpus
    pods = dict.fromkeys(("1", "2"), (held._replace(gpu=blocked),))
    assert blocked.memory_limit == "none"
    assert [entry.pod for entry in unlimited_pods(pods, {}, {"1": ("ml", "old")})] == ["ml/old", "2"]


@given(st.lists(st.integers(1, 400), max_size=12), st.sampled_from([(304, 8), (96, 2), (104, 1)]))
def test_masks_are_disjoint_and_made_of_whole_groups(millicores, layout):
    found, holdings = amd(3, *layout), []
    for amount in millicores:
        new = Holding("claim", found, GpuShare(GIB, amount), GpuLimits())
        holdings.append(new._replace(limits=choose_limits(new, COOPERATIVE, holdings, "")))
    masks = [parse_cpus(holding.limits.compute_units) for holding in holdings]
    units, group = layout
    assert sum(map(len, masks)) == len(frozenset(range(units)) & frozenset().union(*masks))
    for amount, mask in zip(millicores, masks, strict=True):
        assert len({unit // group for unit in mask}) * group == len(mask) <= max(group, units * amount / 1000)
    assert not millicores or masks[0]


def test_a_mask_fills_the_gaps_that_others_have_left():
    assert compute_units.choose(amd(units=8, group=2), Fraction(1, 2), frozenset({2, 3})) == {0, 1, 4, 5}
    assert [compute_units.group_size(*card) for card in ((90010, 1), (90402, 8), (110000, 1))] == [1, 8, 2]


def test_a_mask_numbers_gpus_as_rocm_does():
    first = AssignedGpu(amd(3, node=5), limits=GpuLimits(compute_units="0-7"))
    last = AssignedGpu(amd(4, node=10), limits=GpuLimits(compute_units="8-15,24-31"))
    assert told(last, AssignedGpu(amd(5, node=7)), first)["HSA_CU_MASK"] == "0:0-7;2:8-15,24-31"
    assert "HSA_CU_MASK" not in told(first, beside=[last])


def test_a_container_with_several_gpus_is_told_its_least_share_and_gets_no_mps():
    large = AssignedGpu(gpu(3, vendor="nvidia"), share=GpuShare(8 * GIB, 500), limits=MPS)
    small = AssignedGpu(gpu(4, vendor="nvidia"), share=GpuShare(GIB), limits=MPS)
    assert told(large)["GPUHERD_MEMORY_LIMIT"] == "mps"
    least = {"GPUHERD_MEMORY_BYTES": str(GIB), "GPUHERD_MEMORY_LIMIT": "none"}
    assert told(large, small) == told(large, beside=[small]) == least


@pytest.mark.parametrize(
    ("name", "total", "expected"), [("vllm", 80, "0.09"), ("vllm", 8, "0.9"), ("pytorch", 16, "0.457")]
)
def test_the_examples_size_their_programs_by_the_share(tmp_path, name, total, expected):
    (tmp_path / "torch.py").write_text(
        "from unittest import mock\n"
        "cuda, ones = mock.Mock(), mock.Mock()\n"
        f"cuda.mem_get_info.return_value = 0, {total * GIB}\n"
        "cuda.set_per_process_memory_fraction = lambda fraction: print(round(fraction, 3))\n"
    )
    (tmp_path / "vllm").write_text('#!/bin/sh\necho "$4"\n')
    (tmp_path / "vllm").chmod(0o755)
    with open(example(f"{name}-share.yaml")) as file:  # noqa: PTH123
        (main,) = list(yaml.safe_load_all(file))[-1]["spec"]["containers"]
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.defpath])  # noqa: PTH120
    env = {"PATH": path, "PYTHONPATH": str(tmp_path), "GPUHERD_MEMORY_BYTES": str(8 * GIB)}
    assert subprocess.check_output(main["command"] + main["args"], env=env, text=True).split()[0] == expected


@pytest.mark.parametrize(("unlimited", "fails"), [("cuMemAllocManaged", False), ("cuMemCreate", True)])
def test_the_allocating_program_fails_if_a_route_other_than_managed_memory_escapes(
    tmp_path, unlimited, fails
):
    """In this CUDA, each process can allocate two steps by any function but one."""
    (tmp_path / "sitecustomize.py").write_text(
        "import collections, ctypes\n"
        "class Cuda:\n"
        "    calls = collections.Counter()\n"
        "    def __getattr__(self, name):\n"
        "        self.calls[name] += 1\n"
        "        allocates = any(word in name for word in ('Alloc', 'ArrayCreate', 'MemCreate'))\n"
        f"        return lambda *_: 2 * (allocates and name != '{unlimited}' and self.calls[name] > 2)\n"
        "ctypes.CDLL = lambda _: Cuda()\n"
    )
    env = {"PYTHONPATH": str(tmp_path), "GPUHERD_MEMORY_BYTES": str(2**28)}
    with open(example("allocate-until-refused.py")) as program:  # noqa: PTH123
        done = subprocess.run([sys.executable, "-"], stdin=program, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("held"), done.stdout.count("ABOVE")) == (fails, 8, 1), done
