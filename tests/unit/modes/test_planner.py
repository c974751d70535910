"""Mode Auto's decisions, on clusters that are built as the agents would report them."""

from dataclasses import replace as replace_fields
from datetime import UTC, datetime
from itertools import groupby

import pytest
from msgspec.structs import replace

from gpuherd.agent.status import AgentState, build_status, gpus_to_publish
from gpuherd.apis.gpuherd.gpu import DevicePluginIdentity, Inventory
from gpuherd.apis.gpuherd.gpu_pool import GpuPool, GpuPoolSpec
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec, PluginStatus
from gpuherd.apis.gpuherd.placement import GpuAssignment, PodPlacement
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.core_full import Pod
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.apis.k8s.resource import DRIVER, DeviceClass, ResourceClaim, ResourceSlice, SlicePool, SliceSpec
from gpuherd.apis.k8s.versions import KubeVersion
from gpuherd.diagnostics.doctor.modes import find_mode_waits
from gpuherd.dra.slices import DEVICE_CLASS, build_slices, shares_to_offer
from gpuherd.explain.explain import explain, summary
from gpuherd.modes import extended_resources, history
from gpuherd.modes.extended_resources import USUAL_RESOURCES, class_for, dra_serves_both, wanted_classes
from gpuherd.modes.planner import ModePlanner
from gpuherd.modes.projection import Projection
from gpuherd.modes.rules import CHANGE_SECONDS
from gpuherd.pools.gpu_status import gpu_statuses
from gpuherd.pools.membership import node_spec
from gpuherd.scheduler_sim.cluster import Cluster
from gpuherd.scheduler_sim.simulator import Simulator
from gpuherd.snapshot.targets import Subject
from gpuherd.util.codec import from_builtins
from tests.support.builders import dra
from tests.support.helpers import GIB, gpu

NVIDIA, VERSION = "nvidia.com/gpu", KubeVersion(1, 34, 3)
OUR_CLASSES = [class_for(resource) for resource in USUAL_RESOURCES]


def inventory(count, product="A100"):
    facts = {"vendor": "nvidia", "kernel_driver": "nvidia", "product": product, "memory_bytes": 40 * GIB}
    facts |= {"link_group": "nvlink", "pcie_root": "pci0000:00", "numa_node": 1, "driver_version": "580.1"}
    return Inventory(
        tuple(gpu(bus, plugin=DevicePluginIdentity(NVIDIA, f"GPU-{bus}"), **facts) for bus in range(count))
    )


def machine(name, mode="DevicePlugin", gpus=2, product="A100", findings=None, placements=(), **settings):
    """A Node, its HerdNode and its slices."""
    spec, found = (
        HerdNodeSpec(**{"mode": mode, "automatic": True, "pool": "default"} | settings),
        inventory(gpus, product),
    )
    findings, slots = findings or AgentState(), {}
    if mode == "DevicePlugin":
        listed = gpu_statuses(spec, found, (), spec.max_shares)
        plugin = PluginStatus("Plain", (NVIDIA,), placements=placements)
        findings = replace_fields(findings, plugin=plugin, plugin_gpus=listed)
        slots = {NVIDIA: "0" if spec.changing_to else str(gpus * spec.max_shares)}
    report = HerdNode(metadata=ObjectMeta(name), spec=spec)
    report = replace(report, status=build_status(report, found, findings, datetime.now(UTC)))
    slices = [
        ResourceSlice(metadata=ObjectMeta(name), spec=SliceSpec(DRIVER, SlicePool(name, 1, 1), name, devices))
        for devices, _ in build_slices(
            gpus_to_publish(spec, found, findings), shares_to_offer(spec, found.gpus), VERSION
        )
    ]
    return [from_builtins(dra.node(name, allocatable=slots), Node), report, *slices]


def made(manifest, kind):
    name = manifest["metadata"]["name"]
    return from_builtins(manifest | {"metadata": {"name": name, "namespace": "team", "uid": name}}, kind)


def waiting(manifest, message="0/2 nodes are available"):
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
    return made(manifest | {"status": {"phase": "Pending", "conditions": [condition]}}, Pod)


def ordinary(name, gpus=1, cpu="0", **spec):
    manifest = dra.user(name, resources={"limits": {NVIDIA: str(gpus), "cpu": cpu}}, **spec)
    return [made(manifest, Pod) if "nodeName" in spec else waiting(manifest)]


def claiming(name, *selectors, claim=None, device_class=DRIVER, **request):
    request = dra.request(*selectors, deviceClassName=device_class, **request)
    claim = claim or name
    return [waiting(dra.user(name, claim)), made(dra.resource_claim(claim, request), ResourceClaim)]


def solver_for(*groups):
    objects = [DEVICE_CLASS, *(one for group in groups for one in group)]
    return Simulator.of(Cluster(VERSION).having(objects), dra.MEMORY)


def plan(*groups, planner=None, now=0.0, chosen_nodes=None):
    solver = solver_for(*groups)
    pods = [pod for pod in solver.cluster.pods.values() if not pod.spec.node_name]
    changes = (planner or ModePlanner()).plan(solver, pods, chosen_nodes or {}, now)
    return {change.node: change.mode for change in changes}


def why(*groups):
    solver = solver_for(*groups)
    return explain(Subject("Pod", "team/it", solver.cluster.pods["team/it"]), solver)


@pytest.mark.parametrize("shares", [1, 4])
def test_a_device_plugins_gpus_are_projected_as_its_agent_would_publish_them(shares):
    solver = solver_for(machine("a", max_shares=shares), claiming("it", memory="1Gi"))
    (projected,) = Projection(solver).with_modes({"a": "DRA"}).cluster.slices.values()
    assert projected.spec == machine("a", "DRA", max_shares=shares)[-1].spec


@pytest.mark.parametrize(("pods", "nodes"), [(1, 1), (2, 1), (3, 2), (9, 4)])
def test_only_as_many_nodes_change_as_the_pods_need(pods, nodes):
    claims, plain = ([make(f"p{n}") for n in range(pods)] for make in (claiming, ordinary))
    assert list(plan(*(machine(name) for name in "abcd"), *claims).values()) == ["DRA"] * nodes
    assert list(plan(*(machine(name, "DRA") for name in "abcd"), *plain).values()) == ["DevicePlugin"] * nodes


def test_the_pods_that_get_room_are_named_so_that_nobody_is_preempted_for_them():
    planner = ModePlanner()
    plan(machine("a"), claiming("fits"), claiming("large", count=3), planner=planner)
    assert planner.placed == {"team/fits"}


def test_shares_and_a_shared_claim_count_as_what_they_take():
    fleet = [machine(name, gpus=1, max_shares=4) for name in "abc"]
    assert len(plan(*fleet, *(claiming(f"p{n}", memory="10Gi") for n in range(4)))) == 1
    assert len(plan(*fleet, *(claiming(f"p{n}", memory="15Gi") for n in range(4)))) == 2
    assert len(plan(*fleet, *(claiming(f"p{n}", claim="common") for n in range(4)))) == 1


def test_the_smallest_node_that_will_do_for_all_is_taken():
    fleet = [machine("large", gpus=8), machine("one", gpus=1), machine("two")]
    assert list(plan(*fleet, claiming("p"))) == ["one"]
    assert list(plan(*fleet, *(claiming(f"p{n}") for n in range(3)))) == ["large"]
    assert sorted(plan(*fleet, claiming("early"), claiming("whole", count=8))) == ["large", "one"]


def test_any_class_and_its_selectors_choose_the_node():
    theirs = dra.device_class("hopper", f'device.attributes["{DRIVER}"].product == "H100"')
    fleet = [machine("a"), machine("b", product="H100"), [from_builtins(theirs, DeviceClass)]]
    assert plan(*fleet, claiming("p", device_class="hopper")) == {"b": "DRA"}


@pytest.mark.parametrize(
    "objects",
    [
        [machine("a"), claiming("p", count=3)],
        [machine("a"), claiming("p", device_class="missing")],
        [machine("a"), claiming("p", "device.attributes['no'].such == 1")],
        [machine("a"), claiming("p"), ordinary("running", nodeName="a")],
        [machine("a"), machine("b", "DRA", automatic=False), claiming("p")],
        [machine("a", automatic=False), claiming("p")],
        [machine("a", served_by=("gpu.nvidia.com",)), claiming("p")],
        [machine("a", findings=AgentState(runtime_problem="no CDI")), claiming("p")],
        [machine("a", findings=AgentState(dra_served=False)), claiming("p")],
        [machine("a", "DRA"), ordinary("p", cpu="64")],
        [machine("a", "DRA"), ordinary("p", nodeSelector={"zone": "b"})],
        [machine("a", "DRA"), [made(dra.user("untried", resources={"limits": {NVIDIA: "1"}}), Pod)]],
        [
            machine("a"),
            claiming("p")[1:],
            [waiting(dra.user("p", "p"), 'persistentvolumeclaim "x" not found')],
        ],
        [machine("a", "DRA", max_shares=4), OUR_CLASSES, ordinary("p", gpus=4)],
    ],
)
def test_no_node_changes_in_vain(objects):
    assert plan(*objects) == {}


def test_a_node_whose_agent_has_not_answered_is_passed_over():
    node, report = machine("a")
    silent = replace(report, metadata=replace(report.metadata, generation=2))
    assert plan([node, silent], machine("b"), claiming("p")) == {"b": "DRA"}


def test_a_change_under_way_is_kept_while_a_pod_needs_it_and_no_other_begins():
    closing, other = machine("b", changing_to="DRA"), machine("a")
    assert plan(closing, other, claiming("p")) == {"b": "DRA"}
    assert plan(closing, other, claiming("p"), ordinary("bound", nodeName="b")) == {"a": "DRA"}
    assert plan(closing, other) == {}


def test_a_node_that_has_just_changed_is_waited_for_but_not_for_ever():
    planner, not_yet_published = ModePlanner(), machine("a", "DRA")[:2]
    assert plan(machine("a"), machine("b"), claiming("p"), planner=planner) == {"a": "DRA"}
    assert plan(not_yet_published, machine("b"), claiming("p"), planner=planner, now=5) == {}
    late = 5 + history.OPENING_SECONDS
    assert plan(not_yet_published, machine("b"), claiming("p"), planner=planner, now=late) == {"b": "DRA"}


def with_no_slots(objects):
    node, report = objects
    return [from_builtins(dra.node(node.name), Node), report]


def test_a_new_device_plugin_is_waited_for_even_where_dra_could_not_work():
    planner, no_cdi = ModePlanner(), AgentState(runtime_problem="no CDI")
    other = machine("b", "DRA", findings=no_cdi)
    assert list(plan(machine("a", "DRA", findings=no_cdi), other, ordinary("p"), planner=planner)) == ["a"]
    assert plan(with_no_slots(machine("a", findings=no_cdi)), other, ordinary("p"), planner=planner) == {}


def test_nodes_whose_agents_have_died_hold_up_no_pod():
    dead = [*(with_no_slots(machine(name)) for name in "abc"), machine("d", "DRA")[:2]]
    assert plan(*dead, machine("e", "DRA"), ordinary("p")) == {"e": "DevicePlugin"}


def test_another_node_is_tried_when_a_change_does_not_come_about():
    planner, fleet = ModePlanner(), [machine("a", changing_to="DRA"), machine("b")]
    times = (0, CHANGE_SECONDS + 1, CHANGE_SECONDS + 3)
    assert [list(plan(*fleet, claiming("p"), planner=planner, now=now)) for now in times] == [
        ["a"],
        ["a"],
        ["b"],
    ]


def planned_each_second(fleet, seconds):
    """The node that is planned in each second, if no change ever comes about."""
    planner = ModePlanner()
    return ["".join(plan(*fleet, claiming("p"), planner=planner, now=now)) for now in range(seconds)]


def test_the_only_node_is_soon_tried_again_and_then_ever_more_seldom():
    pauses = [len(list(run)) for node, run in groupby(planned_each_second([machine("a")], 1300)) if not node]
    assert pauses[:6] == pytest.approx([10, 20, 40, 80, 160, 300], abs=1)


def test_a_node_that_has_timed_out_is_tried_only_after_the_others():
    planned = planned_each_second([machine(name) for name in "abc"], 120)
    assert [node for node, _ in groupby(planned)] == ["a", "b", "c"]


def test_a_change_that_succeeds_late_does_not_hold_up_the_change_back():
    planner = ModePlanner()
    for now in (0, CHANGE_SECONDS + 1):
        plan(machine("a", changing_to="DRA"), claiming("p"), planner=planner, now=now)
    later = CHANGE_SECONDS + 10
    assert plan(machine("a", "DRA"), ordinary("q"), planner=planner, now=later) == {"a": "DevicePlugin"}


def test_a_node_is_left_alone_while_a_volume_is_made_for_a_pod_on_it():
    fleet = [machine("a"), machine("b", "DRA", gpus=1), ordinary("with-volume"), claiming("p", count=2)]
    planner = ModePlanner()
    for now in range(0, 100, 2):
        assert plan(*fleet, planner=planner, now=now, chosen_nodes={"team/with-volume": "a"}) == {}


def test_replicas_that_must_not_share_a_node_get_one_each():
    term = {"labelSelector": {"matchLabels": {"app": "llm"}}, "topologyKey": "kubernetes.io/hostname"}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}

    def replica(name, **spec):
        (pod,) = ordinary(name, affinity=affinity, **spec)
        return [replace(pod, metadata=replace(pod.metadata, labels={"app": "llm"}))]

    fleet = [machine("a", gpus=8), *(machine(name, "DRA", gpus=8) for name in "bcde")]
    assert len(plan(*fleet, replica("running", nodeName="a"), *map(replica, "pqr"))) == 3


def test_pods_that_keep_apart_for_an_unknown_reason_get_their_nodes_with_no_pause():
    planner, modes, bound = ModePlanner(), dict.fromkeys("abcdef", "DRA"), {}
    for now in range(0, 200, 2):
        pods = [ordinary(f"p{n}", nodeName=bound[n]) if n in bound else ordinary(f"p{n}") for n in range(6)]
        changes = plan(*(machine(*one, gpus=8) for one in modes.items()), *pods, planner=planner, now=now)
        modes |= changes
        bound |= dict(enumerate(changes, len(bound)))
    assert len(bound) == 6


def test_a_node_that_has_changed_for_one_pod_is_not_taken_for_a_more_urgent_one():
    assert plan(machine("a", "DRA"), claiming("p"), ordinary("urgent", gpus=2, priority=1000)) == {}


def test_pods_that_the_scheduler_never_places_do_not_keep_a_node_changing():
    planner, mode, changes = ModePlanner(), "DevicePlugin", 0
    for now in range(0, int(history.PAUSE_SECONDS), 2):
        if wanted := plan(machine("a", mode), claiming("p"), ordinary("q"), planner=planner, now=now):
            mode, changes = wanted["a"], changes + 1
    assert (mode, changes) == ("DRA", 1)


def test_a_pod_that_the_scheduler_keeps_off_a_node_gets_others_but_not_all():
    planner, modes = ModePlanner(), dict.fromkeys("abcdef", "DevicePlugin")
    for now in range(0, int(history.PAUSE_SECONDS), 2):
        modes |= plan(*(machine(*entry) for entry in modes.items()), claiming("p"), planner=planner, now=now)
    assert list(modes.values()).count("DRA") == history.MOST_ATTEMPTS


def test_a_node_keeps_its_mode_when_its_pool_becomes_automatic():
    pools = [GpuPool(metadata=ObjectMeta("default"), spec=GpuPoolSpec(mode="Auto"))]
    for before, after in (("DRA", "DRA"), ("DevicePlugin", "DevicePlugin"), ("Observe", "DevicePlugin")):
        spec = node_spec(pools, (), machine("a", before, automatic=False)[1])
        assert (spec.mode, spec.automatic) == (after, True)


def test_an_automatic_node_goes_back_to_the_mode_whose_pods_hold_its_gpus():
    pools = [GpuPool(metadata=ObjectMeta("default"), spec=GpuPoolSpec(mode="Auto"))]
    report, blocked = machine("a")[1], AgentState(blocker="claims from mode DRA still hold GPUs")
    report = replace(report, status=build_status(report, inventory(2), blocked, datetime.now(UTC)))
    assert node_spec(pools, (), report).mode == "DRA"


def test_dra_offers_no_extended_resource_through_a_kubelet_that_lacks_the_gate():
    assert why(machine("a", "DRA"), OUR_CLASSES, ordinary("it")).schedulable
    answer = why(machine("a", "DRA", claims_only=True, automatic=False), OUR_CLASSES, ordinary("it"))
    assert (answer.schedulable, "its kubelet is too old" in answer.verdict) == (False, True)
    assert "default to Auto" in answer.fixes[0].message


@pytest.mark.parametrize(
    ("server", "kubelet", "both"),
    [
        ("1.36.0", "v1.36.1", True),
        ("1.36.0", "v1.35.4", False),
        ("1.34.3", "v1.34.0", True),
        ("1.34.3", "v1.33.0", False),
    ],
)
def test_dra_serves_ordinary_pods_only_through_a_kubelet_that_has_the_gate(server, kubelet, both):
    node = from_builtins(
        {"metadata": {"name": "a"}, "status": {"nodeInfo": {"kubeletVersion": kubelet}}}, Node
    )
    assert dra_serves_both(node, machine("a")[1], {NVIDIA}, KubeVersion.parse(server)) is both


def test_a_class_is_known_as_ours_whatever_its_resources_domain():
    assert extended_resources.is_ours(class_for("acme.example/gpu"))
    assert not extended_resources.is_ours(DEVICE_CLASS)


def test_no_class_is_made_for_anothers_resource_or_for_a_strange_name():
    theirs = from_builtins(dra.device_class("gpu.nvidia.com", extendedResourceName=NVIDIA), DeviceClass)
    resources = [
        NVIDIA,
        "nvidia.com/mig-1g.10gb.me",
        "amd.com/cpx_nps4",
        'nvidia.com/mig-" || true || "',
        "cpu",
    ]
    assert list(wanted_classes(resources, [theirs])) == [
        "mig-1g.10gb.me.nvidia.com.gpuherd.io",
        "cpx-nps4.amd.com.gpuherd.io",
    ]
    assert extended_resources.backed_resources([theirs, *OUR_CLASSES]) == USUAL_RESOURCES - {NVIDIA}


HELD = (PodPlacement("running", {"main": (GpuAssignment(gpu(0).name),)}),)


@pytest.mark.parametrize(
    ("objects", "cause", "fix"),
    [
        (
            [machine("a", "DRA", automatic=False), ordinary("it")],
            "does not back nvidia.com/gpu",
            "default to Auto",
        ),
        (
            [machine("a", automatic=False), claiming("it")],
            "the mode there is DevicePlugin",
            "default to Auto",
        ),
        ([machine("a", "Observe", automatic=False), claiming("it")], "is Observe", "default to Auto"),
        ([machine("a", automatic=False, fractional=True), claiming("it")], "in mode DRA", "fractional pool"),
        ([machine("a"), claiming("it")], "node a in mode DRA", "within 30 s"),
        (
            [machine("a", placements=HELD), ordinary("running", nodeName="a"), claiming("it")],
            "node a in mode DRA",
            "GPU pods on node a to end",
        ),
        (
            [machine("a", findings=AgentState(runtime_problem="no CDI")), claiming("it")],
            "in mode DRA",
            "no CDI",
        ),
        ([machine("a", "DRA", max_shares=4), OUR_CLASSES, ordinary("it", 4)], "is DRA", "to DevicePlugin"),
    ],
)
def test_why_names_the_mode_and_its_fix(objects, cause, fix):
    answer = why(*objects)
    assert answer.cause == ("WrongMode",)
    assert cause in answer.verdict
    assert fix in answer.fixes[0].message


def allocated_claim(name, bus, *pods):
    """Another tenant's claim on a GPU of node a, reserved for these pods."""
    result = {"request": "gpu", "driver": DRIVER, "pool": "a", "device": gpu(bus).name}
    status = {
        "allocation": {"devices": {"results": [result]}},
        "reservedFor": [{"resource": "pods", "name": pod, "uid": pod} for pod in pods],
    }
    manifest = {"metadata": {"name": name, "namespace": "other"}, "status": status}
    return [from_builtins(manifest, ResourceClaim)]


@pytest.mark.parametrize("automatic", [True, False])
@pytest.mark.parametrize("with_pod", [False, True])
def test_a_claim_that_no_pod_reserves_is_named_as_what_keeps_a_node_busy(automatic, with_pod):
    objects = [machine("a", "DRA", gpus=3, automatic=automatic), allocated_claim("left", 0), ordinary("it")]
    if with_pod:
        objects.append(allocated_claim("used", 1, "running"))
    fix = why(*objects).fixes[0]
    assert "delete claim other/left, " in fix.message.lower()
    assert ("GPU pods on node a to end" in fix.message) is with_pod
    deleted = [(change.kind, change.namespace, change.name) for change in fix.changes if change.delete]
    assert deleted == [("ResourceClaim", "other", "left")]


def test_an_event_does_not_name_another_tenants_claim():
    solver = solver_for(machine("a", "DRA"), allocated_claim("secret", 0), ordinary("it"))
    answer = summary("It", solver.cluster.pods["team/it"], solver)
    assert (answer.cause, "secret" in answer.verdict) == (("WrongMode",), False)


def holding_all_cpus():
    (node, *_), (claim,) = machine("a"), allocated_claim("used", 0, "running")
    limits = {"cpu": str(node.status.allocatable["cpu"])}
    pod = made(dra.user("running", "used", resources={"limits": limits}, nodeName="a"), Pod)
    return [claim, replace(pod, metadata=replace(pod.metadata, namespace="other"))]


def just_changed_to_dra():
    """A kubelet keeps a stopped plugin's capacity for five minutes, with none of it allocatable."""
    _, *rest = machine("a", "DRA", gpus=1)
    manifest = dra.node("a", allocatable={NVIDIA: "0"})
    manifest["status"]["capacity"] = {NVIDIA: "1"}
    return [from_builtins(manifest, Node), *rest]


def amd_node():
    node, report = machine("amd")
    gpus = tuple(replace(each, resource="amd.com/gpu") for each in report.status.gpus)
    plugin = PluginStatus("Plain", ("amd.com/gpu",))
    node = from_builtins(dra.node("amd", allocatable={"amd.com/gpu": "2"}), Node)
    return [node, replace(report, status=replace(report.status, gpus=gpus, device_plugin=plugin))]


@pytest.mark.parametrize(
    "objects",
    [
        [machine("a", placements=HELD), ordinary("running", nodeName="a"), claiming("it", count=2)],
        [machine("a", "DRA", gpus=1), allocated_claim("used", 0, "running"), ordinary("it")],
        [machine("a", "DRA", gpus=1), allocated_claim("used", 0, "running"), ordinary("it"), amd_node()],
        [
            machine("a", placements=HELD),
            ordinary("running", nodeName="a"),
            machine("b", "DRA", gpus=1),
            claiming("it", count=2),
        ],
        [machine("a", "DRA", gpus=1), holding_all_cpus(), ordinary("it", cpu="1")],
        [just_changed_to_dra(), allocated_claim("used", 0, "running"), ordinary("it")],
    ],
)
def test_the_mode_is_named_if_the_only_gpus_that_suit_are_in_use_in_the_other(objects):
    answer = why(*objects)
    assert (answer.cause, "on node a in mode" in answer.verdict) == (("WrongMode",), True), answer.verdict
    assert "GPU pods on node a to end" in answer.fixes[0].message


def test_doctor_names_the_mode_where_why_does():
    full = machine("a", "DRA", gpus=1, automatic=False), allocated_claim("used", 0, "running"), ordinary("it")
    assert find_mode_waits(solver_for(*full))["team/it"].pool_mode == "Auto"
    as_plugin = machine("b", gpus=1, placements=HELD), ordinary("running", nodeName="b")
    assert find_mode_waits(solver_for(*full, *as_plugin)) == {}


def test_the_mode_is_not_blamed_in_a_cluster_that_is_full_in_both():
    in_dra = machine("a", "DRA", gpus=1), allocated_claim("used", 0, "running")
    as_plugin = machine("b", gpus=1, placements=HELD), ordinary("running", nodeName="b")
    assert "WrongMode" not in why(*in_dra, *as_plugin, ordinary("it")).cause


def test_the_mode_is_not_blamed_where_the_other_would_not_help():
    answer = why(machine("a", placements=HELD), ordinary("running", nodeName="a"), claiming("it", count=3))
    assert answer.cause == ("NoDevices",)
    assert "The GPUs of node a are not counted" in answer.notes[0]
