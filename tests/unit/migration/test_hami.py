"""The plan for HAMi's nodes, the fence against its scheduler, and the pods that pass between the two."""

import base64
import json
from dataclasses import replace

import pytest
from msgspec import structs

from gpuherd.apis.external.hami_protocol import ALLOCATED, ASSIGNED_NODE, LOCK, REGISTER, Grant
from gpuherd.apis.gpuherd.gpu import DevicePluginIdentity, Inventory
from gpuherd.apis.gpuherd.herd_node import DesiredTaint, HerdNodeSpec
from gpuherd.apis.gpuherd.limits import LimitProblem
from gpuherd.apis.gpuherd.migration import ADOPTED, AdoptedKeys, DiscoveredHardware
from gpuherd.apis.gpuherd.placement import GpuAssignment
from gpuherd.apis.k8s.taints import CORDON, NO_SCHEDULE, Taint
from gpuherd.apis.k8s.workloads import Deployment
from gpuherd.cli.migrate_output import print_changes
from gpuherd.device_plugin.adoption import VendorAssignment, adopted_placement
from gpuherd.kubelet.device_checkpoint import FILE_NAME, read_checkpoint
from gpuherd.kubelet.proto.device_plugin_pb2 import ContainerAllocateResponse
from gpuherd.labels.ownership import adopted, restore_ownership
from gpuherd.migration.components import ComponentKind
from gpuherd.migration.hami_annotations import hami_corrections
from gpuherd.migration.hami_steps import steps_to_hami
from gpuherd.migration.instructions import build_instructions
from gpuherd.migration.rollback_checks import find_rollback_risks
from gpuherd.pools.gpu_status import gpu_statuses
from gpuherd.util.errors import HerdError
from gpuherd.vendors.resources import GPU_RESOURCE
from tests.support.builders.hami import MIB, nvidia, nvidia_card
from tests.support.builders.migration import hami_parts, hami_register
from tests.support.builders.migration_plans import NVIDIA, codes, node, part, plan_of, pool, report, served
from tests.support.helpers import GIB, asking, gpu, pod

UUIDS = [f"GPU-{digit * 8}-aaaa-bbbb-cccc-0123456789{digit * 2}" for digit in "01"]
CARDS = [nvidia_card(number, uuid=uuid, device_id=uuid) for number, uuid in enumerate(UUIDS)]
OLD_DRIVER = LimitProblem("UnsupportedDriver", "driver 580 cannot limit memory", "install driver 615")


def hami_node(name="a", slots=20, register=None, **notes):
    return node(name, {}, {REGISTER: register or hami_register(UUIDS)} | notes, {NVIDIA: slots})


def hami_report(name="a", **facts):
    usual = {"vendor": "nvidia", "pci_id": "10de:20b0", "memory_bytes": 40 * GIB, "limit_problem": OLD_DRIVER}
    gpus = (
        gpu(number, uuid=uuid, plugin=DevicePluginIdentity(NVIDIA, uuid), **usual | facts)
        for number, uuid in enumerate(UUIDS)
    )
    inventory, plain = Inventory(tuple(gpus), vendors=("nvidia",)), report(name)
    statuses, discovered = gpu_statuses(HerdNodeSpec(), inventory, (), 0), DiscoveredHardware(inventory)
    return structs.replace(plain, status=structs.replace(plain.status, gpus=statuses, discovered=discovered))


def hami_plan(settings=None, by_node=(), flags=(), nodes=None, reports=None, replicas=1, **more):
    parts = hami_parts(settings, by_node, flags)
    plugin = replace(part(parts.plugin, volumes=parts.volumes), config_maps=parts.config_maps)
    scheduler = part(parts.scheduler[1], kind=Deployment, sidecars=parts.scheduler[:1])
    spec = structs.replace(scheduler.workload.spec, replicas=replicas)
    scheduler = replace(scheduler, workload=structs.replace(scheduler.workload, spec=spec))
    nodes = nodes or [hami_node()]
    return plan_of(
        nodes, plugin, scheduler, reports=reports or [hami_report(one.name) for one in nodes], **more
    )


def differences(plan, kind, name="a"):
    return {one.key: one.after for one in plan.migrations[name].differences if one.kind == kind}


def test_the_defaults_make_a_fractional_pool_and_a_scheduler():
    plan = hami_plan()
    kinds = [one.kind for one in plan.cluster.components]
    assert kinds == [ComponentKind.HAMI_PLUGIN, ComponentKind.HAMI_SCHEDULER]
    spec = plan.pools[0].spec
    assert (spec.fractional, spec.max_shares, spec.allocation_policy) == (True, 10, "balanced")
    assert not spec.cooperative_limits
    assert plan.values["scheduler"] == {"enabled": True, "image": "example.com/kube-scheduler:v1.34.3"}
    assert (codes(plan), differences(plan, "capacity")) == ([], {})


def test_a_nodes_own_settings_give_it_a_pool_of_its_own():
    by_node = [
        {"name": "b", "DeviceSplitCount": 4, "devicecorescaling": 0},
        {"name": "c", "devicememoryscaling": 0.5},
    ]
    nodes = [hami_node(), hami_node("b", 8), hami_node("c", register=hami_register(UUIDS, mebibytes=20480))]
    plan = hami_plan(by_node=by_node, nodes=nodes)
    specs = [plan.migrations[name].pool.spec for name in "abc"]
    assert [(spec.max_shares, [*map(int, spec.memory_overrides.values())]) for spec in specs] == [
        (10, []),
        (4, []),
        (10, [20 * GIB]),
    ]
    assert "deviceCoreScaling" not in differences(plan, "setting", "b")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("deviceMemoryScaling", 1.5),
        ("deviceCoreScaling", 2),
        ("defaultMemory", 1000),
        ("defaultCores", 10),
        ("defaultGPUNum", 2),
        ("overwriteEnv", True),
        ("enableNumaTopology", True),
    ],
)
def test_a_setting_with_no_equivalent_has_to_be_accepted(key, value):
    plan = hami_plan({key: value}, flags=["--node-scheduler-policy=spread"])
    assert list(differences(plan, "setting")) == [key]
    assert not plan.pools[0].spec.memory_overrides


@pytest.mark.parametrize(
    ("flags", "policy", "lost"),
    [
        ([], "balanced", ["node-scheduler-policy"]),
        (["--gpu-scheduler-policy=binpack"], "none", []),
        (
            ["--gpu-scheduler-policy=binpack", "--node-scheduler-policy=spread"],
            "none",
            ["node-scheduler-policy"],
        ),
        (["--gpu-scheduler-policy=topology-aware"], "none", ["gpu-scheduler-policy"]),
        (["--gpu-scheduler-policy=binpack", "--scheduler-name=mine"], "none", ["scheduler-name"]),
    ],
)
def test_the_schedulers_flags(flags, policy, lost):
    plan = hami_plan(flags=flags)
    assert (plan.pools[0].spec.allocation_policy, list(differences(plan, "setting"))) == (policy, lost)


@pytest.mark.parametrize(
    ("code", "given"),
    [
        ("HamiUnits", {"settings": {"resourceMemoryName": "example.com/mem"}}),
        ("HamiUnits", {"settings": {"memoryFactor": 1024}}),
        ("HamiMig", {"by_node": [{"name": "a", "operatingmode": "mig"}]}),
        ("HamiFilter", {"nodes": [hami_node(register=hami_register(UUIDS[:1]))]}),
        ("HamiFilter", {"nodes": [hami_node(**{"hami.io/device-cordon": f"x, {UUIDS[1]}"})]}),
        ("HamiAmd", {"nodes": [hami_node(**{"hami.io/node-amd-register": "[]"})]}),
        ("HamiVersion", {"nodes": [hami_node(register=f"{UUIDS[0]},10,40960,100,NVIDIA-A100,0,true:")]}),
        ("HamiPool", {"pools": [pool("mine", mode="DevicePlugin", max_shares=10)]}),
        ("HamiPriority", {"gpu_pods": {"a": [pod(nvidia(**{"nvidia.com/priority": 0}))]}}),
        ("SettingsUnread", {"settings": {"deviceSplitCount": "many"}}),
    ],
)
def test_blockers(code, given):
    assert set(codes(hami_plan(**given))) - {"UnknownPlugin"} == {code}


def test_a_gpu_that_hami_withholds_can_move_once_it_is_cordoned():
    nodes = [hami_node(register=hami_register(UUIDS[:1]))]
    (blocker,) = hami_plan(nodes=nodes).blockers(["a"])
    assert blocker.fix == f"gpuherd cordon a/{gpu(1).name}"
    spec = HerdNodeSpec(taints=(DesiredTaint(Taint(CORDON, NO_SCHEDULE), gpu(1).name),))
    assert codes(hami_plan(nodes=nodes, reports=[structs.replace(hami_report(), spec=spec)])) == []


def own_pool(**spec):
    return {"pools": [pool("mine", mode="DevicePlugin", fractional=True, max_shares=10, **spec)]}


LIMITED = {"reports": [hami_report(memory_limit="kernel", limit_problem=None)]}


@pytest.mark.parametrize(
    ("given", "lost"),
    [
        ({}, ["memory-limit", "compute-limit"]),
        (LIMITED, ["compute-limit"]),
        (LIMITED | {"settings": {"gpuCorePolicy": "disable"}}, []),
        (LIMITED | own_pool(enforcement=False), ["memory-limit", "compute-limit"]),
        (own_pool(enforcement="Required"), []),  # such a GPU is offered only whole
        (own_pool(cooperative_limits=True), []),
        ({"settings": {"deviceSplitCount": 1}}, []),
    ],
)
def test_the_limits_that_are_lost(given, lost):
    assert list(differences(hami_plan(**given), "limit")) == lost


def test_limits_are_lost_and_hami_is_fenced_even_if_its_daemon_set_is_gone():
    plan = plan_of([hami_node()], reports=[hami_report()], **own_pool())
    assert plan.migrations["a"].from_hami
    assert list(differences(plan, "limit")) == ["memory-limit", "compute-limit"]


def test_each_node_that_loses_a_limit_is_named_with_its_cause(capsys):
    reports = [hami_report(name) for name in "abcde"]
    reports += [hami_report("f", limit_problem=LimitProblem("CgroupsV1", "it has cgroups v1"))]
    reports += [hami_report("g", memory_limit="kernel", limit_problem=None)]
    plan = hami_plan(nodes=list(map(hami_node, "abcdefg")), reports=reports)
    lost = [
        (name, one)
        for name, move in plan.migrations.items()
        for one in move.differences
        if one.key == "memory-limit"
    ]
    print_changes(plan.changes(lost))
    assert " ".join(capsys.readouterr().out.split()) == (
        "On nodes a, b, c, d, e: - memory-limit is lost for new pods: driver 580 cannot limit memory; "
        "install driver 615 On node f: - memory-limit is lost for new pods: it has cgroups v1"
    )
    accepted = [lost[0][1].is_accepted([pattern], False) for pattern in ("*", "memory-*", "memory-limit")]
    assert accepted == [False, False, True]


def test_the_schedulers_name_changes_hands_after_the_last_node_and_before_a_rollback():
    plan = hami_plan()
    commands = " ".join(
        command for step in build_instructions(plan, ["a"], [], ".") for command in step.commands
    )
    order = [commands.index(words) for words in ("migrate apply", "scheduler.hami=true", "--replicas=0")]
    assert order == sorted(order)
    assert not list(steps_to_hami(plan.cluster))

    stopped = hami_plan(replicas=0)
    assert stopped.values["scheduler"]["hami"]
    start, give_up = steps_to_hami(stopped.cluster)
    assert "--replicas=1" in start.commands[0]
    assert "scheduler.hami=false" in give_up.commands[0]


def test_the_fence_keeps_hamis_gpus_listed_and_is_lifted_without_a_trace():
    before = hami_node()
    after = adopted(before, {NVIDIA: 20}, (), hami=True)
    assert [(one["id"], one["health"]) for one in json.loads(after.metadata.annotations[REGISTER])] == [
        (uuid, False) for uuid in UUIDS
    ]
    assert after.metadata.annotations[LOCK].startswith("9999")
    assert adopted(after, {}, (), hami=True) == after
    lifted = restore_ownership(after).metadata.annotations
    assert (lifted[REGISTER], LOCK in lifted) == (before.metadata.annotations[REGISTER], False)


def test_lifting_the_fence_keeps_what_hami_has_written_since():
    fenced = adopted(hami_node(), {NVIDIA: 20}, (), hami=True)
    newer = {REGISTER: hami_register(UUIDS[:1]), LOCK: "2026-01-01T00:00:00Z,team,pod"}
    fenced.metadata.annotations.update(newer)
    assert restore_ownership(fenced).metadata.annotations.items() >= newer.items()


def test_a_record_with_a_damaged_register_is_refused():
    with pytest.raises(HerdError, match="is damaged"):
        restore_ownership(node(notes={ADOPTED: json.dumps({"version": 1, "hamiRegister": "[1]"})}))


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"envs": {"NVIDIA_VISIBLE_DEVICES": UUIDS[1]}}, (Grant(UUIDS[1], 3000),)),
        (
            {"cdi_devices": [{"name": f"k8s.device-plugin.nvidia.com/gpu={UUIDS[1]}"}]},
            (Grant(UUIDS[1], 3000),),
        ),
        (
            {"mounts": [{"container_path": f"/var/run/nvidia-container-devices/{UUIDS[1]}"}]},
            (Grant(UUIDS[1], 3000),),
        ),
        ({"envs": {"NVIDIA_VISIBLE_DEVICES": "1"}}, ()),
    ],
)
def test_the_kubelets_checkpoint_tells_the_gpu_that_hami_gave(tmp_path, answer, expected):
    response = ContainerAllocateResponse(**answer)
    response.envs["CUDA_DEVICE_MEMORY_LIMIT_0"] = "3000m"
    entry = {"PodUID": "u", "ContainerName": "main", "ResourceName": NVIDIA}
    entry["AllocResp"] = base64.b64encode(response.SerializeToString()).decode()
    entries = [entry | {"DeviceIDs": {"-1": [slot]}} for slot in (f"{UUIDS[0]}-7", UUIDS[0])]
    (tmp_path / FILE_NAME).write_text(
        json.dumps({"Data": {"PodDeviceEntries": entries, "RegisteredDevices": {}}})
    )
    of_hami, of_nvidia = read_checkpoint(tmp_path, GPU_RESOURCE).entries
    assert (of_hami.from_hami, of_hami.hami_grants) == (True, expected)
    assert (of_nvidia.from_hami, of_nvidia.ids_of_gpus) == (False, (UUIDS[0],))


@pytest.mark.parametrize(
    ("container", "grants", "expected"),
    [
        (nvidia(mem=3000), [Grant(UUIDS[1], 3000)], GpuAssignment("gpu1")),
        (nvidia(mem=3000), [], GpuAssignment("gpu0")),  # named by index, so the annotation decides
        (nvidia(percent=33), [Grant(UUIDS[1], 13516)], GpuAssignment("gpu1")),
        (nvidia(mem=3000, cores=100), [Grant(UUIDS[1], 3000)], GpuAssignment("gpu1", whole=True)),
        (nvidia(percent=50), [Grant(UUIDS[1], 30720)], GpuAssignment("gpu1", whole=True)),  # oversubscribed
    ],
)
def test_an_adopted_container_is_counted_on_its_real_gpu_with_no_less_than_hami_gave(
    container, grants, expected
):
    made = pod(asking("plain", gpus=0), container, notes={ALLOCATED: f"{UUIDS[0]},NVIDIA,3000,0:;"})
    given = VendorAssignment("main", [f"{UUIDS[0]}-3"], "", grants)
    assert adopted_placement(made, [given], CARDS, [], "WholeGpu") == {"main": (expected,)}


def test_a_container_whose_gpu_nothing_names_takes_that_of_its_slots_whole():
    given = VendorAssignment("main", [f"{UUIDS[1]}-3"], "", [])
    placement = adopted_placement(pod(nvidia(mem=1)), [given], CARDS, [], "WholeGpu")
    assert placement == {"main": (GpuAssignment("gpu1", whole=True),)}


def test_hami_is_told_of_each_container_in_its_own_units():
    own = asking("own", resource=NVIDIA, **{"gpuherd.io/memory": MIB + 1, "gpuherd.io/millicores": 101})
    sidecar = nvidia("side", percent=25) | {"restartPolicy": "Always"}
    containers = (asking("none", gpus=0), own, nvidia("whole"))
    placement = {
        "side": (GpuAssignment("gpu0"),),
        "own": (GpuAssignment("gpu0"),),
        "whole": (GpuAssignment("gpu1", whole=True),),
    }
    notes = hami_corrections(pod(*containers, init=[sidecar], nodeName="a"), placement, CARDS)
    side = f"{UUIDS[0]},NVIDIA,10240,0:;"
    assert notes == {
        ASSIGNED_NODE: "a",
        ALLOCATED: f"{side};{UUIDS[0]},NVIDIA,2,11:;{UUIDS[1]},NVIDIA,40960,100:;{side}",
    }
    assert (
        hami_corrections(pod(*containers, init=[sidecar], nodeName="a", notes=notes), placement, CARDS) == {}
    )


@pytest.mark.parametrize(("assigned", "uuid", "corrected"), [("a", 0, False), ("a", 1, True), ("b", 0, True)])
def test_hamis_own_annotations_stay_unless_they_are_wrong(assigned, uuid, corrected):
    notes = {ASSIGNED_NODE: assigned, ALLOCATED: f"{UUIDS[uuid]},NVIDIA,1000,0:;"}
    made = pod(asking("none", gpus=0), nvidia(mem=1000), nodeName="a", notes=notes)
    assert bool(hami_corrections(made, {"main": (GpuAssignment("gpu0"),)}, CARDS)) == corrected


@pytest.mark.parametrize(("slots", "uncounted"), [("Fractional", False), ("Plain", True)])
def test_hami_counts_any_share_that_has_a_size(slots, uncounted):
    before = AdoptedKeys(1, resources={NVIDIA: 0}, hami_register=hami_register(UUIDS))
    asked = pod(asking(resource=NVIDIA, **{"gpuherd.io/memory": GIB}))
    (risk,) = find_rollback_risks(served(slots), before, [asked], [])
    assert risk.uncounted == uncounted
