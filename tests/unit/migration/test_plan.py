"""The plan, from the objects that the old stacks leave."""

import json

import pytest
from msgspec import structs
from msgspec.structs import replace

from gpuherd.apis.external.intel import GpuDevicePlugin
from gpuherd.apis.external.nfd import NFD_CONFIG_DIR, PREFIX, NodeFeature
from gpuherd.apis.gpuherd.features import FeatureReport, SourceReport
from gpuherd.apis.gpuherd.gpu import DevicePluginIdentity, Inventory
from gpuherd.apis.gpuherd.gpu_pool import GpuPool
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec, HerdNodeStatus, PluginStatus
from gpuherd.apis.gpuherd.migration import (
    ADOPTED,
    DONE,
    MIGRATION,
    POOL_LABEL,
    AdoptedKeys,
)
from gpuherd.apis.gpuherd.placement import GpuAssignment
from gpuherd.apis.gpuherd.problems import Problem
from gpuherd.apis.k8s.core import Secret
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.apis.k8s.workloads import DaemonSet, Deployment, NodeConstraints
from gpuherd.cli.migrate_output import PlanReport, as_data, write_files
from gpuherd.device_plugin.adoption import VendorAssignment, adopted_placement
from gpuherd.device_plugin.slots import HeldSlots, list_slots
from gpuherd.diagnostics.install_state import Unread
from gpuherd.labels.autoscaler import autoscaler_metadata
from gpuherd.labels.node_patch import OWNED, NodeMetadata, node_patches, owned_keys
from gpuherd.labels.ownership import adopted, restore_ownership, without_vendor_labellers
from gpuherd.labels.source_reports import keep_last_known
from gpuherd.migration.blockers import of_node
from gpuherd.migration.components import ComponentKind, find_components
from gpuherd.migration.diff import Difference
from gpuherd.migration.helm import read_release
from gpuherd.migration.instructions import build_instructions, keep_off
from gpuherd.migration.rollback_checks import find_rollback_risks, gas_corrections
from gpuherd.placement.gas_labels import GasNodePolicy
from gpuherd.placement.gas_node import herd_node_from_gas_labels
from gpuherd.placement.node_allocations import (
    PASS,
    PLACE,
    build_node_allocations,
    extender_decision,
    recorded_allocations,
)
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.util.codec import from_builtins
from gpuherd.util.digest import digest
from gpuherd.util.errors import HerdError, InputError
from gpuherd.vendors.intel.tiles import masked_tiles
from gpuherd.vendors.plugin_cdi import plugin_cdi_specs, unrecoverable_cdi_kinds
from tests.support.builders.migration import helm_release, mounting, workload
from tests.support.builders.migration_plans import (
    NVIDIA,
    OPERATED,
    SWITCH,
    codes,
    intel_plugin,
    node,
    nvidia_plugin,
    part,
    plan_of,
    pool,
    report,
    served,
)
from tests.support.golden import check_golden_json
from tests.support.helpers import GIB, I915, asking, card, gpu, pod

TRACKED, CONFIG = "nfd.node.kubernetes.io/feature-labels", "nvidia.com/device-plugin.config"
SLICED = "sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 4}]}}"


@pytest.mark.parametrize(
    ("container", "role"),
    [
        ({"name": "master", "command": ["nfd-master"]}, ComponentKind.NFD_MASTER),
        (
            {"name": "master", "command": ["nfd-master"], "image": "example.com/sandbox/nfd"},
            ComponentKind.NFD_MASTER,
        ),
        (
            {"name": "gpu-feature-discovery-ctr", "image": "nvidia/k8s-device-plugin:v1"},
            ComponentKind.NVIDIA_LABELLER,
        ),
        ({"name": "plugin", "image": "example.com/nvidia/k8s-device-plugin:v1"}, ComponentKind.NVIDIA_PLUGIN),
        (
            {"name": "mps-control-daemon-ctr", "image": "nvidia/k8s-device-plugin:v1"},
            ComponentKind.NVIDIA_MPS,
        ),
        ({"name": "amdgpu-dp-cntr", "image": "rocm/k8s-device-plugin"}, ComponentKind.AMD_PLUGIN),
        (
            {"name": "node-labeller", "image": "rocm/k8s-device-plugin:labeller-latest"},
            ComponentKind.AMD_LABELLER,
        ),
        ({"name": "gasext", "command": ["/extender"]}, ComponentKind.GAS),
        ({"name": "web", "image": "nginx"}, None),
    ],
)
def test_a_program_is_known_by_its_container(container, role):
    made = from_builtins(workload("DaemonSet", "x", "old", container), DaemonSet)
    assert [one.kind for one in find_components([made])] == [role] * bool(role)


@pytest.mark.parametrize("text", ["{}", "\ufeff{}\r\n", "---\n{}\n---\n"])
def test_nfds_file_is_overlaid_by_its_options_and_then_its_flags(text):
    mounts, volumes = mounting("config", NFD_CONFIG_DIR)
    args = ['-options={"core": {"sleepInterval": "5s"}}', "-label-sources", "cpu,pci", "-port=8080"]
    conf = text.format(
        "core: {sleepInterval: 1s, labelSources: [all]}\nsources: {pci: {deviceLabelFields: [vendor]}}"
    )
    worker = part({"name": "nfd-worker", "args": args, **mounts}, {"nfd-worker.conf": conf}, **volumes)
    flags = ["-enable-taints", "-extra-label-ns=a.io,b.io", "-feature-gates=DisableAutoPrefix=true"]
    assert plan_of([], worker, part({"name": "nfd-master", "args": flags}, kind=Deployment)).values[
        "labels"
    ] == {
        "worker": {
            "core": {"sleepInterval": "5s", "labelSources": ["cpu", "pci"]},
            "sources": {"pci": {"deviceLabelFields": ["vendor"]}},
        },
        "master": {"enableTaints": True, "extraLabelNs": ["a.io", "b.io"], "autoDefaultNs": False},
    }


def test_each_of_nvidias_configurations_gets_a_pool_and_the_default_one_takes_the_rest():
    nodes = [node("a"), node("b", OPERATED | {CONFIG: "sliced"}, resources={NVIDIA: 4})]
    plan = plan_of(nodes, nvidia_plugin({"sliced": SLICED, "whole": "flags: {migStrategy: mixed}"}, "whole"))
    assert [(one.name, one.spec.max_shares, one.spec.partition_strategy) for one in plan.pools] == [
        ("nvidia-sliced", 4, "single"),
        ("default", 1, "mixed"),
    ]
    assert [move.differences for move in plan.migrations.values()] == [[], []]
    assert plan.values["defaultPool"] == {"enabled": False}


def test_a_pool_takes_in_no_node_whose_gpus_nobody_offers_and_replaces_none_of_the_users():
    nodes = [node("a"), node("off", OPERATED | {SWITCH: "false"}, resources={})]
    plan = plan_of(
        nodes, nvidia_plugin(), pools=[pool("default"), pool("nvidia", node_selector={"new": "true"})]
    )
    assert {one.name: (one.spec.mode, one.spec.node_selector) for one in plan.pools} == {
        "nvidia-2": ("DevicePlugin", {POOL_LABEL: "nvidia-2"}),
        "default": ("Observe", {}),
    }
    assert any(POOL_LABEL in step.text for step in build_instructions(plan, ["a"], [], "."))


def test_the_clusters_own_pool_counts_and_what_it_changes_is_listed():
    shared = pool("mine", mode="DevicePlugin", max_shares=2, rename_shared=True)
    assert set(plan_of([node()], nvidia_plugin(), pools=[shared]).migrations["a"].differences) == {
        Difference("capacity", NVIDIA, "1", None),
        Difference("capacity", f"{NVIDIA}.shared", None, "2"),
    }


def test_intels_flags_and_gass_make_the_pool():
    plugin = intel_plugin(
        "-shared-dev-num=300", "-resource-manager", "-deny-ids", "0x9a49", GPU_MEMORY_RESERVED="86"
    )
    gas = part({"name": "gasext", "command": ["/extender", "--balancedResource=tiles"]}, kind=Deployment)
    nodes, reports = [node(labels={}, resources={I915: 300})], [report("a", "intel")]
    plan = plan_of(nodes, plugin, gas, reports=reports, selectors={"gas-deny": ["pod a/b"]})
    spec = plan.pools[0].spec
    assert (spec.fractional, spec.max_shares, spec.allocation_policy) == (True, 300, "balanced")
    assert (spec.deny_ids, int(spec.memory_reserved)) == (("8086:9a49",), 86)
    assert (
        Difference("resource", "gpu.intel.com/memory.max", None, str(16 * GIB - 86))
        in plan.migrations["a"].differences
    )
    assert [one.key for one in plan.migrations["a"].losses] == ["enableDenylist"]


def test_an_object_of_intels_that_a_pool_follows_is_not_to_be_deleted():
    source = GpuDevicePlugin(
        metadata=ObjectMeta("x", uid="1"), spec={"sharedDevNum": 3, "nodeSelector": {"a": "b"}}
    )
    follower = GpuPool(metadata=ObjectMeta("gpudeviceplugin-x", owner_references=(source.as_owner(),)))
    for pools, deleted in (([], True), ([follower], False)):
        nodes = [node(labels={"a": "b"}, resources={I915: 3})]
        plan = plan_of(nodes, reports=[report("a", "intel")], intel_objects=[source], pools=pools)
        assert plan.pools[0].spec.max_shares == 3
        commands = [command for step in build_instructions(plan, ["a"], [], ".") for command in step.commands]
        assert ("kubectl delete gpudeviceplugin x" in commands) == deleted


@pytest.mark.parametrize(
    ("code", "plan"),
    [
        (
            "Mps",
            lambda: plan_of([node(labels=OPERATED | {"nvidia.com/mps.capable": "true"})], nvidia_plugin()),
        ),
        ("SettingsUnread", lambda: plan_of([], part({"name": "nfd-worker", "args": ["-options=[1"]}))),
        ("SettingsUnread", lambda: plan_of([node()], nvidia_plugin({}, "absent"))),
        ("SettingsUnread", lambda: plan_of([node()], nvidia_plugin({"x": "flags: {plugin: [a]}"}, "x"))),
        ("UnknownPlugin", lambda: plan_of([node()])),
        (
            "OtherPool",
            lambda: plan_of([node()], nvidia_plugin(), pools=[pool("dra", node_selector=OPERATED)]),
        ),
        ("PluginIdle", lambda: plan_of([node(notes={TRACKED: "a"}, resources={})], nvidia_plugin())),
        ("Wsl", lambda: plan_of([node(notes={TRACKED: "a"}, resources={})], intel_plugin("-wsl"))),
        (
            "NoReport",
            lambda: plan_of([node()], nvidia_plugin(), reports=[HerdNode(metadata=ObjectMeta("a"))]),
        ),
        (
            "RecordUnread",
            lambda: plan_of([node(labels={MIGRATION: DONE}, notes={ADOPTED: '{"version": 2}'})]),
        ),
        ("PruneHook", lambda: plan_of([], part({"name": "nfd-master", "args": ["-prune"]}))),
        ("PruneHook", lambda: plan_of([], releases=[Unread("secrets is forbidden")])),
        (
            "CheckpointUnread",
            lambda: plan_of([node()], nvidia_plugin(), reports=[report("a", checkpoint_problem="garbled")]),
        ),
        (
            "NoCdiSpec",
            lambda: plan_of(
                [node()],
                nvidia_plugin(DEVICE_LIST_STRATEGY="cdi-cri"),
                reports=[report("a", problem="it has no current CDI spec; install the toolkit")],
            ),
        ),
        (
            "RuntimeWithoutCDI",
            lambda: plan_of(
                [node(resources={I915: 2}, nodeInfo={"containerRuntimeVersion": "containerd://1.6.1"})],
                intel_plugin("-shared-dev-num=2", "-resource-manager"),
                reports=[report("a", "intel")],
            ),
        ),
    ],
)
def test_blockers(code, plan):
    assert code in codes(plan())


def test_a_missing_cdi_spec_is_reported_with_its_problems_own_fix():
    problem = Problem("gpu-0", "it has no spec; nvidia-ctk fails", "upgrade it; then wait", "NotOffered")
    plain = report("a", problem=problem.advice)
    detailed = structs.replace(plain, status=structs.replace(plain.status, problem_details=(problem,)))

    (blocker,) = of_node(node(), detailed, needs_cdi=False)
    assert blocker.message.endswith(f"no libraries: {problem.cause}")
    assert blocker.fix == problem.fix

    (blocker,) = of_node(node(), plain, needs_cdi=False)
    assert blocker.message.endswith(f"no libraries: {problem.advice}")


def test_a_plain_pool_needs_no_cdi_where_the_old_plugin_needed_none():
    assert codes(plan_of([node()], nvidia_plugin(), reports=[report("a", runtime_problem="off; on")])) == []


@pytest.mark.parametrize(
    ("chart", "subchart", "switch"),
    [
        ("node-feature-discovery", "node-feature-discovery", "postDeleteCleanup"),
        ("gpu-operator", "node-feature-discovery", "node-feature-discovery.postDeleteCleanup"),
        ("nvidia-device-plugin", "nfd", "nfd.postDeleteCleanup"),
    ],
)
def test_a_release_tells_which_value_turns_its_pruning_off(chart, subchart, switch):
    for prunes, expected in ((True, switch), (False, None)):
        secret = from_builtins(helm_release("a", "b", chart, prunes=prunes, subchart=subchart), Secret)
        assert read_release(secret).prune_switch == expected


def test_a_secret_that_is_no_release_is_named():
    with pytest.raises(HerdError, match="holds no release"):
        read_release(Secret(metadata=ObjectMeta("a"), data={"release": b"AAAA"}))


def only_pool(plan):
    (found,) = plan.pools
    return found.spec


@pytest.mark.parametrize(
    ("policy", "expected"), [("", "none"), ("distributed", "none"), ("packed", "packed")]
)
def test_nvidias_policy_for_shared_gpus_is_carried_over(policy, expected):
    plugin = nvidia_plugin({"x": SLICED}, "x", SHARED_DEVICES_ALLOCATION_POLICY=policy)
    assert only_pool(plan_of([node(resources={NVIDIA: 4})], plugin)).allocation_policy == expected


@pytest.mark.parametrize(
    ("plugin", "expected"),
    [
        (lambda: nvidia_plugin(), ("Auto", "Auto", "Auto", ())),
        (lambda: nvidia_plugin(MOFED_ENABLED="true", GDS_ENABLED="false"), ("Never", "Always", "Auto", ())),
        (lambda: nvidia_plugin({"x": "imex: {channelIDs: [0]}"}, "x"), ("Auto", "Auto", "Auto", (0,))),
        (lambda: nvidia_plugin({"x": "flags: {gdrcopyEnabled: false}"}, "x"), ("Auto", "Auto", "Never", ())),
        (lambda: standalone_plugin("v0.18.2"), ("Never", "Never", "Never", ())),
        (lambda: standalone_plugin("v0.19.2"), ("Always", "Always", "Always", ())),
        (lambda: standalone_plugin("v0.19.3"), ("Never", "Never", "Never", ())),
    ],
)
def test_pods_keep_what_nvidias_plugin_gave_them_beside_gpus(plugin, expected):
    spec = only_pool(plan_of([node()], plugin()))
    assert (spec.nvidia_gds, spec.nvidia_mofed, spec.nvidia_gdrcopy, spec.nvidia_imex_channels) == expected


def standalone_plugin(tag):
    return part({"name": "nvidia-device-plugin-ctr", "image": f"nvidia/k8s-device-plugin:{tag}"})


@pytest.mark.parametrize(
    ("root", "expected"), [("/opt/nvidia/", "/opt/nvidia"), ("/", None), ("/run/nvidia/driver", None)]
)
def test_a_driver_root_is_carried_over_unless_it_is_searched_anyway(root, expected):
    assert (
        plan_of([node()], nvidia_plugin(NVIDIA_DRIVER_ROOT=root)).values.get("nvidiaDriverRoot") == expected
    )


def test_a_source_that_cannot_be_read_blocks_the_move_and_names_the_file():
    failed = keep_last_known("cpu", SourceReport(error="/proc/cpuinfo: Permission denied"), None)
    unread = report("a")
    features = FeatureReport(digest({}), {"cpu": failed})
    unread = HerdNode(metadata=unread.metadata, status=structs.replace(unread.status, features=features))
    labelled = node(labels=OPERATED | {f"{PREFIX}cpu-cpuid.AVX": "true"}, notes={TRACKED: "cpu-cpuid.AVX"})
    (blocker,) = plan_of([labelled], nvidia_plugin(), reports=[unread]).blockers({"a": labelled})
    assert (blocker.code, "/proc/cpuinfo" in blocker.message) == ("SourceFailed", True)
    assert codes(plan_of([node()], nvidia_plugin(), reports=[unread])) == []


@pytest.mark.parametrize(("labels", "annotated"), [({}, False), ({MIGRATION: DONE}, True)])
def test_a_node_that_was_given_back_is_left_to_the_autoscaler(labels, annotated):
    status = HerdNodeStatus(device_plugin=PluginStatus(slots="Fractional", rivals=(I915,)))
    found = HerdNode(metadata=ObjectMeta("a"), status=status)
    assert bool(autoscaler_metadata(node(labels=labels), found, [pod(asking())]).annotations) == annotated


def test_changes_are_grouped_and_one_that_is_selected_on_has_to_be_named():
    nodes = [node(name, {f"{PREFIX}hook": name, f"{PREFIX}x": "1"}, {TRACKED: "hook,x"}, {}) for name in "ab"]
    plan = plan_of(nodes, selectors={f"{PREFIX}x": ["DaemonSet a/b"]})
    selected, other = plan.changes(
        (name, one) for name, move in plan.migrations.items() for one in move.differences
    )
    assert (selected.selected_by, selected.nodes) == (["DaemonSet a/b"], ["a", "b"])
    assert str(other) == f"label {PREFIX}hook=a, b is lost"
    lost = Difference("label", "a/b", "1", None)
    assert [
        lost.is_accepted(["a/*"], False),
        lost.is_accepted(["a/*"], True),
        lost.is_accepted(["a/b"], True),
    ] == [True, False, True]


def test_a_label_is_selected_on_by_a_selector_or_by_either_kind_of_affinity():
    required, preferred = ({"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in "bc")
    affinity = {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [required]},
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": preferred}],
    }
    spec = from_builtins(
        {"nodeSelector": {"a": "1"}, "affinity": {"nodeAffinity": affinity}}, NodeConstraints
    )
    assert spec.keys == {"a", "b", "c"}


def test_a_daemon_set_keeps_its_own_affinity_and_is_patched_once():
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in "ab"]
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    }
    patch = json.loads(keep_off(part({"name": "intel-gpu-plugin"}, affinity=affinity)).split("'")[1])
    patched = part({"name": "intel-gpu-plugin"}, **patch["spec"]["template"]["spec"])
    assert [
        patched.selects(node(labels=labels)) for labels in ({"b": ""}, {"b": "", MIGRATION: DONE}, {})
    ] == [True, False, False]
    patched.workload.metadata.labels.update(patch["metadata"]["labels"])
    assert (keep_off(patched), patched.is_meant_for(node(labels={"a": "", MIGRATION: DONE}))) == (None, True)


def test_files_that_were_edited_are_not_written_over(tmp_path):
    plan = plan_of([node()], nvidia_plugin())
    write_files(plan, tmp_path, overwrite=False)
    write_files(plan, tmp_path, overwrite=False)
    (tmp_path / "values.yaml").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        write_files(plan, tmp_path, overwrite=False)
    assert (tmp_path / "values.yaml").read_text() == "mine"


def test_keys_move_to_our_record_and_back_with_no_value_changed():
    notes = {
        TRACKED: "a,example.com/b",
        "second.nfd.node.kubernetes.io/feature-labels": "c",
        "nfd.node.kubernetes.io/extended-resources": "gpu.intel.com/tiles",
        "nfd.node.kubernetes.io/taints": "example.com/t=1:NoSchedule",
    }
    labels = {
        f"{PREFIX}a": "1",
        "example.com/b": "2",
        f"{PREFIX}c": "3",
        "amd.com/gpu.vram": "64G",
        "mine": "4",
    }
    before = node(labels=labels, notes=notes)
    after = adopted(before, {NVIDIA: 1}, (), "pinned")
    assert after.metadata.annotations.keys() == {OWNED, ADOPTED}
    assert after.metadata.labels == labels | {MIGRATION: "joining", POOL_LABEL: "pinned"}
    assert owned_keys(after).taints == ("example.com/t:NoSchedule",)
    assert node_patches(after, NodeMetadata()).status["metadata"]["labels"].keys() == labels.keys() - {"mine"}
    assert adopted(after, {}, (), "pinned") == after
    assert restore_ownership(after) == before


def test_a_record_cannot_bring_other_annotations_back():
    record = json.dumps({"version": 1, "nfd": {TRACKED: "a", "example.com/trusted": "true"}})
    assert restore_ownership(node(notes={ADOPTED: record})).metadata.annotations == {TRACKED: "a"}


def test_what_the_vendors_labellers_have_left_is_ignored():
    labels = {
        "nvidia.com/gpu.count": "9",
        "gpu.intel.com/gpu-numbers2": "Z.1",
        "gpu.intel.com/xe-links": "0.0-1.0",
    }
    others = [NodeFeature(metadata=ObjectMeta(name)) for name in ("nvidia-features-for-a", "mine")]
    sources, others = without_vendor_labellers({"local": SourceReport(labels)}, others)
    assert (list(sources["local"].labels), [one.name for one in others]) == (
        ["gpu.intel.com/xe-links"],
        ["mine"],
    )


@pytest.mark.parametrize(
    ("ids", "mask", "expected"),
    [
        (["card0-7"], "", GpuAssignment("gpu0", (2,))),  # as annotated
        (["card0-7"], "1", GpuAssignment("gpu0", (1,))),
        (["card0-7"], "0.1", GpuAssignment("gpu0", (1,))),
        (["card1-0"], "", GpuAssignment("gpu1", (0,))),  # the plugin has taken it for another pod
    ],
)
def test_an_adopted_container_is_counted_where_its_slots_and_its_mask_say(ids, mask, expected):
    annotated = pod(
        asking(tiles=1), notes={"gas-container-cards": "card0", "gas-container-tiles": "card0:gt2"}
    )
    gpus = [card(0, tiles=3), card(1, tiles=3)]
    assert adopted_placement(annotated, [VendorAssignment("main", ids, mask)], gpus, [], "Share") == {
        "main": (expected,)
    }


def test_adopted_slots_stay_healthy_and_leave_the_capacity_as_it_is():
    settings = HerdNodeSpec(mode="DevicePlugin", fractional=True, max_shares=10)
    listed = list_slots(settings, [card(0)], HeldSlots({I915: ["card0-3", "share-9"]}))[I915]
    assert len(listed) == sum(slot.healthy for slot in listed) == 10
    assert {"card0-3", "share-9"} <= {slot.id for slot in listed}


def test_only_the_cdi_names_in_use_are_defined_again():
    gpus = {
        f"gpu{n}": gpu(n, plugin=DevicePluginIdentity(I915, f"card{n}"), device_nodes=(f"/dev/dri/card{n}",))
        for n in (0, 1)
    }
    used = ["intel.cdi.k8s.io/gpu=card1", "k8s.device-plugin.nvidia.com/gds=all", "nvidia.com/gpu=0"]
    ((file, _, spec),) = plugin_cdi_specs(used, inventory := Inventory(tuple(gpus.values())))
    assert file == "intel.cdi.k8s.io-gpu-card1.yaml"
    assert [one.path for one in spec.devices[0].container_edits.device_nodes] == ["/dev/dri/card1"]
    assert unrecoverable_cdi_kinds(used, inventory) == ("k8s.device-plugin.nvidia.com/gds",)


def test_a_node_of_intels_plugin_is_judged_as_gas_would():
    amounts = {I915: 20, "gpu.intel.com/millicores": 2000, "gpu.intel.com/memory.max": 16, NVIDIA: 1}
    theirs = HerdNode(metadata=ObjectMeta("a"), spec=HerdNodeSpec(served_by=(I915, NVIDIA)))
    seen = herd_node_from_gas_labels(
        theirs, node(labels={"gpu.intel.com/gpu-numbers": "0.1"}, resources=amounts)
    )
    running = pod(asking(memory=5), init=[asking("setup")], notes={"gas-container-cards": "card1"})
    room = build_node_allocations(
        seen, GasNodePolicy(), *recorded_allocations(seen, [running])
    ).free_capacity()
    assert [(one.status.device_id, one.memory) for one in room.gpus] == [("card0", 8), ("card1", 3)]
    assert [
        extender_decision(parse_gpu_request(pod(asking(resource=name))), seen) for name in (I915, NVIDIA)
    ] == [PLACE, PASS]
    assert herd_node_from_gas_labels(theirs, node(resources={I915: 20})) is theirs


@pytest.mark.parametrize(
    ("report", "asked", "uncounted"),
    [
        (served("Plain", max_shares=10), pod(), None),
        (served("Plain", max_shares=5), pod(), True),
        (served("Plain", max_shares=10), pod(asking(resource=NVIDIA)), True),
        (served("Fractional", was_adopted=True), pod(), None),
        (served("Fractional"), pod(asking(memory=1)), False),
        (served("Fractional"), pod(asking(**{"gpuherd.io/memory": 1})), True),
        (served("Fractional"), pod(init=[asking("side", sidecar=True)]), True),
    ],
)
def test_the_pods_that_the_old_plugin_could_not_serve(report, asked, uncounted):
    before = AdoptedKeys(
        1, {"nfd.node.kubernetes.io/extended-resources": "gpu.intel.com/millicores"}, (), {I915: 10}
    )
    assert (
        next((one.uncounted for one in find_rollback_risks(report, before, [asked], [])), None) == uncounted
    )


@pytest.mark.parametrize(("migration", "risks"), [("TakeOver", [True]), ("GiveBack", [])])
def test_a_pod_that_has_yet_to_start_is_gpuherds_until_the_node_is_given_back(migration, risks):
    before = AdoptedKeys(
        1, {"nfd.node.kubernetes.io/extended-resources": "gpu.intel.com/millicores"}, (), {I915: 10}
    )
    pods = [pod(asking(**{"gpuherd.io/memory": 1}), name="unstarted"), pod(asking(gpus=0), name="no-gpu")]
    pods = [replace(each, status=replace(each.status, phase="Pending")) for each in pods]
    found = find_rollback_risks(served("Fractional", migration=migration), before, pods, [])
    assert [risk.uncounted for risk in found] == risks


def test_gas_is_told_of_a_card_that_has_been_renumbered():
    report = served("Fractional")
    (record,) = report.status.device_plugin.placements
    assert gas_corrections(pod(notes={"gas-container-cards": "card0"}), record, report, 1) == {}
    assert (
        gas_corrections(pod(notes={"gas-container-cards": "card1"}), record, report, 1)["gas-container-cards"]
        == "card0"
    )


@pytest.mark.parametrize(
    ("mask", "tiles"), [("0.0,1", [(0,), (0,)]), ("0,1", [(0, 1), None]), ("2", [None, (0,)])]
)
def test_a_tile_mask_is_read_flat_or_composite(mask, tiles):
    gpus = card(1, tiles=2), card(2)
    assert [masked_tiles(mask, gpus).get(gpu.name) for gpu in gpus] == tiles


def test_the_plan_as_json():
    plan = plan_of([node()], nvidia_plugin({"sliced": SLICED}, "sliced"))
    changes = plan.changes(("a", difference) for difference in plan.migrations["a"].differences)
    printed = PlanReport(
        plan, ["a"], plan.blockers(["a"]), changes, build_instructions(plan, ["a"], changes, "migration")
    )
    check_golden_json("output/migrate-plan.json", as_data(printed))
