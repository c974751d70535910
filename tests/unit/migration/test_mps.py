"""The plan for nodes on which NVIDIA's plugin shares GPUs through MPS."""

import pytest
from msgspec import structs

from gpuherd.apis.external.gpu_operator import MPS_CAPABLE
from gpuherd.apis.k8s.core import NodeSpec
from gpuherd.labels.ownership import adopted, adopted_record
from gpuherd.migration.instructions import build_instructions
from gpuherd.migration.rollback_checks import find_rollback_risks
from tests.support.builders.migration_plans import (
    NVIDIA,
    OPERATED,
    codes,
    node,
    nvidia_plugin,
    part,
    plan_of,
    pool,
    served,
)
from tests.support.helpers import asking, pod

RESOURCES = "resources: [{name: nvidia.com/gpu, replicas: %d}]"


def mps_node(cordoned=True):
    made = node(labels=OPERATED | {MPS_CAPABLE: "true"}, resources={NVIDIA: 4})
    return structs.replace(made, spec=NodeSpec(unschedulable=cordoned))


def mps_plan(*parts, cordoned=True, settings="", **more):
    config = f"sharing: {{timeSlicing: {{{RESOURCES % 9}}}, mps: {{{RESOURCES % 4}, {settings}}}}}"
    return plan_of([mps_node(cordoned)], nvidia_plugin({"x": config}, "x"), *parts, **more)


def keys(plan, kind):
    return [one.key for one in plan.migrations["a"].differences if one.kind == kind]


def test_mps_becomes_a_plain_pool_with_cooperative_limits():
    plan = mps_plan()
    spec = plan.pools[0].spec
    assert (spec.fractional, spec.max_shares, spec.cooperative_limits) == (False, 4, True)
    assert (codes(plan), keys(plan, "limit")) == ([], [])
    assert keys(plan, "setting") == ["failRequestsGreaterThanOne", "exclusive-process"]

    plan = mps_plan(settings="renameByDefault: true, failRequestsGreaterThanOne: false")
    assert (plan.pools[0].spec.rename_shared, keys(plan, "setting")) == (True, ["exclusive-process"])


def test_a_pool_without_mps_loses_both_limits():
    plan = mps_plan(pools=[pool("mine", mode="DevicePlugin", max_shares=4)])
    assert keys(plan, "limit") == ["memory-limit", "compute-limit"]


@pytest.mark.parametrize("given", [{"cordoned": False}, {"gpu_pods": {"a": [pod(asking(resource=NVIDIA))]}}])
def test_a_node_moves_only_while_nvidias_daemon_can_have_no_client(given):
    assert codes(mps_plan(**given)) == ["Mps"]


def test_nvidias_daemon_is_kept_off_before_a_node_moves():
    plan = mps_plan(part({"name": "mps-control-daemon-ctr"}, nodeSelector={MPS_CAPABLE: "true"}))
    steps = " ".join(f"{step.text} {step.commands}" for step in build_instructions(plan, ["a"], [], "."))
    order = [
        steps.index(words) for words in ("patch daemonset mps-control", "migrate apply", "Uncordon node a")
    ]
    assert order == sorted(order)


def test_no_pod_of_gpuherds_may_stay_when_nvidias_daemon_returns():
    before = adopted_record(adopted(mps_node(), {NVIDIA: 0}, ()))
    (risk,) = find_rollback_risks(served("Plain"), before, [pod(asking(resource=NVIDIA))], [])
    assert risk.uncounted


def test_gpuherds_own_label_is_not_taken_for_nvidias_daemon():
    moved = adopted(node(), {NVIDIA: 1}, ())
    moved.metadata.labels[MPS_CAPABLE] = "true"
    assert not adopted_record(adopted(moved, {}, ())).mps
