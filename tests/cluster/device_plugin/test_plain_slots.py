"""Plain pools on real kubelets. The node `old` has a runtime without CDI."""

import json
import re
import signal
import sys
from dataclasses import replace

import pytest

from gpuherd.lab.fake_fs import COMPUTE_MAJOR
from gpuherd.lab.gpu_models import GIB, Mig, a100, flex_170, mi210
from gpuherd.lab.process import wait_until
from gpuherd.lab.sysfs import sysfs_folder
from gpuherd.lab.vendors.nvidia.driver import uuid_of
from tests.cluster.conftest import module_lab
from tests.support.cluster.queries import (
    add_pool,
    findings,
    listed_gpus,
    offered,
    patch,
    set_pool,
    wait_condition,
    wait_logged,
)
from tests.support.cluster.slots import (
    FRACTIONAL,
    allocatable,
    devices,
    links,
    registering,
    restart_kubelet,
    wait_allocatable,
)
from tests.support.cluster.tenant import nodes_of
from tests.support.cluster.tenant import request as claim_for
from tests.support.helpers import I915, asking

FLEX = [replace(flex_170(f"0000:0{bus}:00.0"), numa_node=bus // 5) for bus in range(3, 7)]
A100, MI210 = a100("0000:07:00.0"), mi210("0000:63:00.0")
SPLIT = replace(a100("0000:47:00.0"), mig=(Mig("3g.20gb", 20 * GIB, 1), Mig("3g.20gb", 20 * GIB, 2)))
NODES = {"old": [*FLEX, A100, MI210], "new": [A100, SPLIT, MI210, mi210("0000:83:00.0")]}
USUAL = {
    "mode": "DevicePlugin",
    "fractional": False,
    "maxShares": 5,
    "allocationPolicy": "none",
    "byPath": "single",
    "monitoring": "none",
    "partitionStrategy": "single",
    "renameShared": False,
    "nvidiaRuntime": False,
}

_lab = module_lab(nodes=NODES, pool=USUAL)


@pytest.fixture(scope="module", autouse=True)
def without_cdi(lab):
    node = lab.node("old")
    # For monitoring. The scan that follows the runtime's restart finds it.
    node.machine.fs.write(f"{sysfs_folder(FLEX[0])}/i915.mei-gscfi.768/mei/mei1")
    node.machine.fs.device("dev/mei1", COMPUTE_MAJOR, 200)
    config = node.dir / "containerd.toml"
    config.write_text(config.read_text().replace("enable_cdi = true", "enable_cdi = false"))
    node.containerd.stop(signal.SIGTERM)
    node.containerd.start_again()
    wait_logged(node.agent, "CDI turned off")


@pytest.fixture(autouse=True)
def usual(lab):
    yield
    set_pool(lab, **USUAL)


def held_slots(node, team, pod):
    uid = team.get("pod", pod)["metadata"]["uid"]
    checkpoint = json.loads(
        (node.root / "var/lib/kubelet/device-plugins/kubelet_internal_checkpoint").read_text()
    )
    (entry,) = (entry for entry in checkpoint["Data"]["PodDeviceEntries"] if entry["PodUID"] == uid)
    return {one: numa for numa, ids in entry["DeviceIDs"].items() for one in ids}


def test_each_vendor_works_without_cdi(lab, team):
    node = lab.node("old")
    wait_allocatable(lab, "old", **{I915: 20, "nvidia.com/gpu": 5, "amd.com/gpu": 5})
    intel = team.start("intel", asking(gpus=2), on="old")
    assert devices(intel) == nodes_of(node, FLEX[0].address, FLEX[1].address)
    assert intel[f"/dev/dri/by-path/pci-{FLEX[1].address}-render"] == "../renderD129"
    assert len(links(intel)) == 4
    nvidia = team.start("nvidia", asking(resource="nvidia.com/gpu"), on="old")
    assert nvidia == nodes_of(node, A100.address) | {"NVIDIA_VISIBLE_DEVICES": uuid_of(A100)}
    assert devices(team.start("amd", asking(resource="amd.com/gpu"), on="old")) == nodes_of(
        node, MI210.address
    )
    assert list(held_slots(node, team, "nvidia")) == [f"{uuid_of(A100)}::0"]
    wait_until(
        "the pod in `get gpus`",
        lambda: listed_gpus(lab)["old", "gpu-0000-04-00-0"]["pods"] == [f"{team.namespace}/intel"],
    )
    assert lab.get("node/old")["metadata"]["labels"]["gpu.intel.com/product"] == "Flex_170"
    assert not findings(lab)


def test_example_1_with_numa_hints(lab, team):
    set_pool(lab, allocationPolicy="balanced")
    team.start("balanced", asking(gpus=4), on="old")
    assert held_slots(lab.node("old"), team, "balanced") == {
        "card0-0": "0",
        "card1-0": "0",
        "card2-0": "1",
        "card3-0": "1",
    }
    team.leave()
    set_pool(lab, allocationPolicy="packed")
    team.start("packed", asking(gpus=4), on="old")
    assert sorted(held_slots(lab.node("old"), team, "packed")) == ["card0-0", "card0-1", "card0-2", "card0-3"]
    assert "several shares of one" in team.wait_event("packed", "FewerGpus")


def test_by_path_choices_and_monitoring(lab, team):
    node = lab.node("old")
    set_pool(lab, byPath="all", monitoring="single")
    assert len(links(team.start("all", on="old"))) == len(list(node.root.glob("dev/dri/by-path/*")))
    watching = team.start("watching", asking(resource="gpu.intel.com/monitoring"), on="old")
    assert watching.keys() == {*nodes_of(node, *(card.address for card in FLEX)), "/dev/mei1"}
    set_pool(lab, byPath="none", monitoring="split")
    assert links(team.start("none", on="old")) == []
    wait_allocatable(lab, "old", **{"gpu.intel.com/i915_monitoring": 1, "gpu.intel.com/monitoring": 0})


def test_mig_and_shared_names_with_the_toolkits_libraries(lab, team):
    team.start("earlier", asking(resource="nvidia.com/gpu"), on="new")
    set_pool(lab, partitionStrategy="mixed", renameShared=True)
    seen = team.start("mig", asking(resource="nvidia.com/mig-3g.20gb.shared"), on="new")
    assert seen["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert seen["libcuda.so.1"] == seen["libnvidia-ml.so.1"] == "library"
    assert len([path for path in seen if "nvidia-caps" in path]) == 2
    assert allocatable(lab, "new")["amd.com/spx_nps1"] == 10
    before = team.seen("earlier")
    assert team.restart("earlier") == before


def test_a_pool_can_leave_the_driver_to_nvidias_runtime_where_cdi_works(lab, team):
    set_pool(lab, nvidiaRuntime=True)
    seen = team.start("nvidia", asking(resource="nvidia.com/gpu"), on="new")
    assert seen == nodes_of(lab.node("new"), A100.address) | {"NVIDIA_VISIBLE_DEVICES": uuid_of(A100)}


def test_a_fractional_pool_says_that_it_needs_cdi(lab):
    patch(lab, "gpupool/default", spec=FRACTIONAL)
    assert (
        "enable_cdi" in wait_condition(lab, "herdnode/old", "Ready", "False", "RuntimeWithoutCDI")["message"]
    )
    wait_allocatable(lab, "old", **{I915: 0})
    assert findings(lab).keys() == {"RuntimeWithoutCDI", "NoExtender"}


@pytest.mark.parametrize(
    ("name", "resource", "cards"), [("new", "amd.com/gpu", NODES["new"][2:]), ("old", I915, FLEX[:2])]
)
def test_a_container_does_not_restart_on_another_gpu_after_a_renumbering(
    lab, team, request, name, resource, cards
):
    node = lab.node(name)

    def renumber(order):
        node.machine.unplug(cards)
        node.machine.plug(*order)

    wait_allocatable(lab, name, **{resource: 10 if name == "new" else 20})
    assert devices(team.start("pod", asking(resource=resource), on=name)) == nodes_of(node, cards[0].address)
    with registering(node):  # to be asked before a container starts
        renumber(reversed(cards))
    request.addfinalizer(lambda: renumber(cards))
    team.report("pod").unlink()
    lab.succeeds(lab.kubectl_command("exec", "-n", team.namespace, "pod", "--", "kill", "1"))
    assert "renumbered" in team.wait_event("pod", "Failed")
    assert not team.report("pod")


@pytest.mark.parametrize("resource", ["amd.com/gpu", "nvidia.com/gpu"])
def test_a_container_restarts_while_the_agent_is_away(lab, team, request, resource):
    node = lab.node("new")
    before = team.start("pod", asking(resource=resource), on="new")
    request.addfinalizer(stop_agent(node))
    assert team.restart("pod") == before


def test_a_container_keeps_its_own_gpu_through_a_renumbering_that_the_agent_has_missed(lab, team, request):
    node = lab.node("old")
    team.start("pod", on="old")
    request.addfinalizer(stop_agent(node))
    before = nodes_of(node, FLEX[0].address)
    for order in (reversed(FLEX[:2]), FLEX[:2]):
        node.machine.unplug(FLEX[:2])
        node.machine.plug(*order)
        own = nodes_of(node, FLEX[0].address)
        assert (own == before) == (order == FLEX[:2])
        assert sorted(devices(team.restart("pod")).values()) == sorted(own.values())


def stop_agent(node):
    """Returns what starts it again."""

    def settle():
        wait_until("the kubelet to ask the agent no more", lambda: not pre_start_required(node))

    def start_again():
        with registering(node):
            node.agent.start_again()
        settle()

    settle()
    node.agent.stop()
    return start_again


def pre_start_required(node):
    last = dict(re.findall(r"registered (\S+) with the kubelet(.*)", node.agent.log.read_text()))
    served = {path.name for path in node.root.glob("var/lib/kubelet/device-plugins/gpuherd-*")}
    return any(more for name, more in last.items() if any(name.replace("/", "-") in one for one in served))


@pytest.mark.long
def test_a_change_of_mode_waits_for_the_old_modes_pods(lab, team):
    lab.kubectl("label", "node", "new", "mode=other")
    team.start("slot", asking(resource="amd.com/gpu"), on="new")
    team.start("done", asking(resource="amd.com/gpu"), on="new", seconds=0)
    add_pool(lab, "other", mode="DRA", nodeSelector={"mode": "other"})
    try:
        wait_condition(lab, "gpupool/other", "Ready", "False", "ChangePending")
        wait_allocatable(lab, "new", **{"amd.com/gpu": 1, "nvidia.com/gpu": 0})  # the one that is held
        assert offered(lab, "new") == []
        running = team.containers("slot")
        restart_kubelet(lab.node("new"))
        assert team.containers("slot") == running
        assert team.restart("slot")

        team.kubectl("delete", "pod", "slot")
        team.run("claim", "new", claim_for(at=MI210.address))
        patch(lab, "gpupool/other", spec={"mode": "DevicePlugin"})
        assert "claims" in wait_condition(lab, "gpupool/other", "Ready", "False", "ChangePending")["message"]
        wait_allocatable(lab, "new", **{"amd.com/gpu": 0})
        assert offered(lab, "new") == []
        team.kubectl("delete", "pod", "claim")
        wait_allocatable(lab, "new", **{"amd.com/gpu": 2})
    finally:
        lab.kubectl("delete", "gpupool", "other")


def test_its_own_resources_are_never_taken_for_a_rivals(lab, team):
    node = lab.node("new")
    before = team.start("pod", asking(resource="amd.com/gpu"), on="new")
    lab.kubectl("delete", "herdnode", "new")
    wait_until("a new HerdNode", lambda: lab.succeeds(lab.kubectl_command("get", "herdnode/new")))
    wait_condition(lab, "herdnode/new", "Ready", "True")
    node.agent.stop()
    (node.root / "var/lib/kubelet/plugins/gpu.gpuherd.io/state.json").unlink()
    with registering(node):
        node.agent.start_again()
    assert team.restart("pod") == before
    wait_until("no rival", lambda: "servedBy" not in lab.get("herdnode/new")["spec"])


def test_it_stands_aside_when_a_vendors_plugin_appears(lab, team):
    node = lab.node("new")
    team.start("pod", asking(resource="nvidia.com/gpu"), on="new")
    listen = "import socket, time; s = socket.create_server('nvidia-gpu.sock', family=1); time.sleep(200)"
    rival = lab.process("rival")
    rival.start([sys.executable, "-c", listen], lab.env, node.root / "var/lib/kubelet/device-plugins")
    wait_condition(lab, "herdnode/new", "Ready", "False", "ServedElsewhere")
    wait_allocatable(lab, "new", **{"amd.com/gpu": 0})
    wait_until(
        "it to be remembered", lambda: lab.get("herdnode/new")["spec"].get("servedBy") == ["nvidia.com/gpu"]
    )
    assert (node.root / "run/cdi/gpu.gpuherd.io-slots.json").exists()  # its own pod still needs it
    team.leave()
    rival.stop()
    node.agent.stop()  # which ends the connection that it has kept for the rival's sake
    wait_allocatable(lab, "new", **{"nvidia.com/gpu": 0})
    node.agent.start_again()
    wait_until(
        "its report", lambda: "rivals" not in lab.get("herdnode/new")["status"].get("devicePlugin", {})
    )
    lab.kubectl("delete", "herdnode", "new")
    wait_allocatable(lab, "new", **{"nvidia.com/gpu": 15})
