import re
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from gpuherd.agent.status import AgentState, build_status, gpus_to_publish, shares_were_dropped
from gpuherd.apis.external.intel import GpuDevicePlugin, GpuDevicePluginStatus
from gpuherd.apis.gpuherd.gpu import Inventory
from gpuherd.apis.gpuherd.gpu_pool import GpuPool, GpuPoolSpec
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec, PluginStatus
from gpuherd.apis.gpuherd.problems import Problem
from gpuherd.apis.k8s.core import Node, NodeStatus
from gpuherd.apis.k8s.meta import ObjectMeta, find_condition
from gpuherd.pools.intel_plugin import plugin_status, read_plugin
from gpuherd.pools.membership import matching_pools, node_spec, other_gpu_stacks, settings_of
from gpuherd.pools.status import PoolNode, pool_status
from gpuherd.util.quantity import Quantity
from tests.support.helpers import gpu

NOW = datetime(2026, 1, 1, tzinfo=UTC)


def pool(name, max_shares=1, **selector):
    return GpuPool(
        metadata=ObjectMeta(name, generation=1),
        spec=GpuPoolSpec(max_shares=max_shares, node_selector=selector),
    )


def reported(node, inventory, findings=None, now=NOW):
    return replace(node, status=build_status(node, inventory, findings or AgentState(), now))


def herd_node(spec=None, name="n"):
    return HerdNode(metadata=ObjectMeta(name, generation=1), spec=spec or HerdNodeSpec(mode="DRA"))


@pytest.mark.parametrize(
    ("labels", "names"),
    [({}, ["rest"]), ({"a": "2"}, ["rest"]), ({"a": "1"}, ["one"]), ({"a": "1", "b": ""}, ["one", "both"])],
)
def test_a_pool_with_no_selector_takes_what_is_left(labels, names):
    pools = [pool("rest"), pool("one", a="1"), pool("both", a="1", b="")]
    assert [found.name for found in matching_pools(Node(ObjectMeta("n", labels=labels)), pools)] == names


def test_a_node_in_two_pools_keeps_its_settings_and_one_in_none_is_observed():
    present = HerdNodeSpec(mode="DRA", max_shares=7, pool="old")
    assert node_spec([pool("a"), pool("b")], (), herd_node(present)) == present
    assert node_spec([pool("a"), pool("b")], (), None).mode == "Observe"
    assert node_spec([], (), herd_node(present)).mode == "Observe"


def test_a_node_that_another_stack_serves_offers_nothing():
    amounts = {"nvidia.com/mig-1g.5gb": 7, "amd.com/gpu": 0, "gpu.intel.com/millicores": 1000, "cpu": 8}
    node = Node(
        ObjectMeta("n"), NodeStatus(allocatable={name: Quantity(amount) for name, amount in amounts.items()})
    )
    served_by = other_gpu_stacks(node, ["gpu.intel.com", "dra.net"])
    assert served_by == ("gpu.intel.com", "nvidia.com/mig-1g.5gb")
    assert gpus_to_publish(node_spec([pool("a")], served_by, None), Inventory((gpu(),)), AgentState()) == []


@pytest.mark.parametrize(
    ("now_found", "health"),
    [
        (Inventory(), ["Lost"]),
        (
            Inventory(problems=(Problem("0000:03:00.0", "no driver"),), on_bus=frozenset({"0000:03:00.0"})),
            ["Unavailable"],
        ),
        (Inventory((gpu(problem="no CDI spec"),)), ["Unavailable"]),
        (Inventory((gpu(name="gpu-0000-03-00-0-part0", type="partition"),)), ["Healthy"]),
        (Inventory((gpu(4, physical_function="0000:03:00.0"),)), ["Healthy"]),
    ],
)
def test_a_missing_gpu_stays_listed_unless_it_was_only_divided(now_found, health):
    node = reported(reported(herd_node(), Inventory((gpu(),))), now_found)
    assert [found.health for found in node.status.gpus] == health
    assert [found.max_shares for found in node.status.gpus] == [health == ["Healthy"]]


def test_the_same_facts_give_the_same_status_later():
    node = reported(herd_node(), Inventory((gpu(),)))
    later = NOW + timedelta(hours=1)
    assert reported(node, Inventory((gpu(),)), now=later) == node
    ready, degraded = reported(node, Inventory(), now=later).status.conditions
    assert (ready.last_transition_time, degraded.last_transition_time) == (NOW, later)


@pytest.mark.parametrize(
    ("spec", "findings", "reason"),
    [
        (HerdNodeSpec(mode="DevicePlugin"), AgentState(blocker="claims"), "ChangePending"),
        (
            HerdNodeSpec(mode="DevicePlugin", fractional=True),
            AgentState(runtime_problem="off"),
            "RuntimeWithoutCDI",
        ),
        (HerdNodeSpec(mode="DRA", served_by=("amd.com/gpu",)), AgentState(), "ServedElsewhere"),
        (None, AgentState(dra_served=False), "DRANotServed"),
        (None, AgentState(publish_error="forbidden"), "PublishFailed"),
        (None, AgentState(registration_error="no kubelet"), "NotRegistered"),
    ],
)
def test_why_a_node_is_not_ready(spec, findings, reason):
    ready = reported(herd_node(spec), Inventory((gpu(),)), findings).status.conditions[0]
    assert (ready.status, ready.reason) == ("False", reason)


def test_a_pool_does_not_judge_a_node_by_a_report_on_other_settings():
    before, after = pool("p", 1), pool("p", 4)
    node = reported(herd_node(settings_of(before)), Inventory((gpu(),)))
    updated = replace(node, spec=settings_of(after), metadata=ObjectMeta("n", generation=2))
    ready = [
        pool_status(settings, [PoolNode("n", state, ("p",))], NOW).ready_nodes
        for settings, state in [(before, node), (after, node), (after, updated), (after, None)]
    ]
    assert ready == [1, 0, 0, 0]


def test_a_pools_message_stays_short_in_a_large_fleet():
    shared = pool("p", 4)
    node = reported(herd_node(settings_of(shared)), Inventory((gpu(),)), AgentState(shares_dropped=True))
    status = pool_status(shared, [PoolNode(f"n{number:04}", node, ("p",)) for number in range(5000)], NOW)
    assert (status.nodes, status.ready_nodes, status.gpus) == (5000, 5000, 5000)
    assert find_condition(status.conditions, "Sharing").message.startswith(
        "node n0000 (and 4999 more nodes): GPUs are"
    )


def test_a_rival_that_is_only_restarting_does_not_lose_its_node():
    served = node_spec([pool("a")], ("nvidia.com/gpu",), None)
    for pools in ([pool("a")], [pool("b"), pool("c")], []):
        assert node_spec(pools, (), herd_node(served)).served_by == ("nvidia.com/gpu",)


def test_our_own_resource_is_no_rival_even_if_it_showed_before_the_report():
    node = Node(ObjectMeta("n"), NodeStatus(allocatable={"nvidia.com/gpu": Quantity(2)}))
    early = herd_node(node_spec([pool("a")], other_gpu_stacks(node, []), None))
    assert early.spec.served_by == ("nvidia.com/gpu",)
    claimed = reported(early, Inventory(), AgentState(plugin=PluginStatus(resources=("nvidia.com/gpu",))))
    assert node_spec([pool("a")], other_gpu_stacks(node, [], claimed), claimed).served_by == ()


def test_dropped_shares_are_remembered_even_where_the_pool_no_longer_shares():
    assert shares_were_dropped(reported(herd_node(), Inventory((gpu(),)), AgentState(shares_dropped=True)))


def plugin(**spec):
    return GpuDevicePlugin(ObjectMeta("sample"), spec)


def test_a_plugin_reads_as_a_pool_and_only_fields_that_ask_for_something_are_reported():
    fields = {
        "sharedDevNum": 4,
        "allowIDs": "0x56c0, 0x56c1",
        "enableMonitoring": False,
        "bypathMode": "single",
    }
    spec, (ignored,) = read_plugin(plugin(**fields, resourceManager=True, novel=1), "DRA", None)
    assert (spec.max_shares, spec.allow_ids) == (4, ("8086:56c0", "8086:56c1"))
    assert re.findall(r"(\w+) \(", ignored.message) == ["novel", "resourceManager"]


@pytest.mark.parametrize("wrong", [{"denyIDs": "0x56C0"}, {"sharedDevNum": 1001}, {"nodeSelector": ["a"]}])
def test_a_wrong_plugin_changes_nothing_and_offers_nothing(wrong):
    present = GpuPoolSpec(max_shares=3)
    assert read_plugin(plugin(**wrong), "DRA", present).spec == present
    spec, (_, invalid) = read_plugin(plugin(**wrong), "DRA", None)
    assert spec.mode == "Observe"
    assert next(iter(wrong)) in invalid.message


def test_a_plugins_status_is_left_to_intels_operator_while_its_plugin_runs():
    def status(*served_by):
        node = reported(herd_node(replace(settings_of(pool("p")), served_by=served_by)), Inventory((gpu(),)))
        members = [PoolNode("n", node, ("p",))]
        return plugin_status(pool_status(pool("p"), members, NOW), members)

    assert status() == GpuDevicePluginStatus(1, 1, ("n",))
    assert status("gpu.intel.com/i915") is None


def test_a_pool_for_one_vendor_offers_no_others_gpus():
    mixed = Inventory((gpu(), gpu(4, vendor="amd")))
    spec = HerdNodeSpec(mode="DRA", vendor="intel")
    assert gpus_to_publish(spec, mixed, AgentState()) == [gpu()]


@pytest.mark.parametrize(
    ("inventory", "names"),
    [
        (Inventory((gpu(),)), ["intel"]),
        (Inventory(), []),
        (Inventory(problems=(Problem(cause="no driver yet"),)), ["intel", "amd"]),
    ],
)
def test_a_pool_for_one_vendor_takes_only_nodes_that_may_have_its_gpus(inventory, names):
    pools = [GpuPool(ObjectMeta(vendor), GpuPoolSpec(vendor=vendor)) for vendor in ("intel", "amd")]
    found = matching_pools(Node(ObjectMeta("n")), pools, reported(herd_node(), inventory))
    assert [one.name for one in found] == names


def test_in_mode_device_plugin_intels_fields_have_their_meaning():
    fields = {
        "resourceManager": True,
        "preferredAllocationPolicy": "balanced",
        "bypathMode": "none",
        "enableMonitoring": True,
    }
    spec, (ignored,) = read_plugin(plugin(**fields), "DevicePlugin", None)
    assert (spec.fractional, spec.allocation_policy, spec.by_path, spec.monitoring) == (
        True,
        "balanced",
        "none",
        "single",
    )
    assert ignored.status == "False"
    older = plugin(enableMonitoring=True, image="intel/intel-gpu-plugin:0.32.1")
    assert read_plugin(older, "DevicePlugin", None).spec.monitoring == "split"
    assert "bypathMode" in read_plugin(plugin(bypathMode="some"), "DevicePlugin", None).conditions[-1].message


def test_what_intels_object_has_no_word_on_stays_as_the_pool_has_it():
    own = {"on_overuse": "Evict", "memory_overrides": {"8086:56a0": Quantity("16Gi")}, "on_fault": "Evict"}
    present = GpuPoolSpec(max_shares=9, fault_effect="NoExecute", **own)
    spec = read_plugin(plugin(sharedDevNum=2), "DevicePlugin", present).spec
    assert {name: getattr(spec, name) for name in own} == own
    assert (spec.max_shares, spec.fault_effect) == (2, "NoSchedule")
