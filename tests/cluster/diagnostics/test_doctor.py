"""Each thing that `doctor` knows is broken, named, and mended."""

import json
from dataclasses import replace

import pytest

from gpuherd.lab.gpu_models import flex_170
from gpuherd.lab.lab import Lab
from gpuherd.lab.process import wait_until
from tests.cluster.conftest import need_root
from tests.support.cluster.plans import sharing_plan
from tests.support.cluster.queries import (
    Audit,
    add_pool,
    findings,
    offered,
    patch,
    run_fix,
    wait_finding,
    wait_healthy,
)
from tests.support.helpers import run, run_json


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    need_root()
    plan = sharing_plan(
        nodes={"a": [flex_170("0000:03:00.0")]}, dra_gates=False, max_shares=1, scan_interval=0.5
    )
    with Lab.temporary(tmp_path_factory.mktemp("doctor"), plan) as lab:
        wait_healthy(lab)
        yield lab


@pytest.fixture(autouse=True)
def ends_healthy(lab):
    yield
    wait_healthy(lab)


def json_patch(lab, target, **operation):
    lab.kubectl("patch", target, "--type=json", f"--patch={json.dumps([operation])}")


def test_a_healthy_cluster(lab):
    done = run("doctor", "--kubeconfig", lab.kubeconfig, "--ignore=NoMemoryLimit")
    assert (done.returncode, done.stdout) == (0, "No problems found.\n")
    lines = run("status", "--kubeconfig", lab.kubeconfig).stdout.splitlines()
    assert "default DRA 1 1/1 NodesReady" in [" ".join(line.split()) for line in lines]
    assert lines[-1] == "No node or pool reports a problem."


@pytest.mark.parametrize("binding", ["clusterrolebinding/gpuherd-agent", "rolebinding/gpuherd-controller"])
def test_a_wrong_binding(lab, binding):
    account = binding.partition("/")[2]
    patch(
        lab,
        binding,
        "-n=gpuherd",
        subjects=[{"kind": "ServiceAccount", "name": account, "namespace": "default"}],
    )
    assert f"gpuherd/{account} may not" in wait_finding(lab, "MissingPermission")["message"]
    wrong = findings(lab)["WrongBinding"]
    assert f"names default/{account}" in wrong["message"]
    run_fix(lab, wrong)


def test_a_missing_permission(lab):
    rules = lab.get("clusterrole/gpuherd-agent")["rules"]
    patch(
        lab,
        "clusterrole/gpuherd-agent",
        rules=[rule for rule in rules if rule["resources"] != ["resourceclaims"]],
    )
    assert wait_finding(lab, "MissingPermission")["message"] == (
        "service account gpuherd/gpuherd-agent may not get resourceclaims.resource.k8s.io"
    )
    assert "WrongBinding" not in findings(lab)
    patch(lab, "clusterrole/gpuherd-agent", rules=rules)


def test_a_policy_that_is_not_enforced(lab):
    patch(lab, "validatingadmissionpolicybinding/gpuherd-agent", spec={"validationActions": ["Warn"]})
    assert findings(lab).keys() == {"AgentUnconfined"}
    patch(lab, "validatingadmissionpolicybinding/gpuherd-agent", spec={"validationActions": ["Deny"]})


def test_a_disabled_gate(lab):
    patch(lab, "gpupool/default", spec={"maxShares": 2})
    assert "kube-scheduler" in wait_finding(lab, "GateDisabled", "DRAConsumableCapacity")["fix"]
    (trouble,) = run_json("status", "--kubeconfig", lab.kubeconfig)["conditions"]
    assert (trouble["reason"], trouble["nodes"]) == ("ConsumableCapacityDisabled", ["a"])
    patch(lab, "gpupool/default", spec={"maxShares": 1})


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("enable_cdi = true", "enable_cdi = false", "has CDI turned off"),
        ("/var/run/cdi", "/etc/cdi", "reads CDI specs from /etc/cdi"),
    ],
)
def test_a_runtime_without_cdi(lab, right, wrong, cause):
    node = lab.node("a")
    config = node.dir / "containerd.toml"
    usual = config.read_text()

    def restart_with(text):
        node.containerd.stop()
        config.write_text(text)
        node.containerd.start_again()

    restart_with(usual.replace(right, wrong))
    assert wait_finding(lab, "RuntimeWithoutCDI", cause)["nodes"] == ["a"]
    assert offered(lab, "a") == []  # a pod would start, and have no GPU
    restart_with(usual)
    wait_until("its GPU", lambda: offered(lab, "a"))


def test_a_runtime_that_cannot_be_asked(lab):
    node = lab.node("a")
    node.agent.stop()
    node.start_agent("--runtime-socket=/run/typo.sock")
    assert wait_finding(lab, "RuntimeUnknown", "/run/typo.sock")["severity"] == "note"
    node.agent.stop()
    node.start_agent()


@pytest.mark.long
def test_an_agent_that_its_kubelet_has_not_registered(lab):
    node = lab.node("a")
    node.agent.stop()
    node.start_agent("--kubelet-dir=/var/lib/elsewhere")
    assert "kubeletDir" in wait_finding(lab, "NotRegistered", "/var/lib/elsewhere")["fix"]
    node.agent.stop()
    node.start_agent()


@pytest.mark.long
def test_a_socket_that_cannot_be_made_is_named_at_once_and_tried_again(lab):
    node = lab.node("a")
    registry = node.root / "var/lib/kubelet/plugins_registry"
    node.agent.stop()
    aside = registry.rename(registry.with_name("aside"))
    registry.touch()
    node.start_agent()
    wait_finding(lab, "NotRegistered", "cannot listen on /var/lib/kubelet/plugins_registry/gpu.gpuherd.io-")
    registry.unlink()
    aside.rename(registry)
    node.kubelet.stop()  # it has lost its watch on that folder
    node.start_kubelet()


def test_a_rival_plugin(lab):
    pool = {"name": "a", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpu.intel.com", "nodeName": "a", "pool": pool}
    lab.apply(
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {"name": "rival"},
            "spec": spec,
        }
    )
    assert wait_finding(lab, "RivalPlugin", "offers gpu.intel.com")["severity"] == "error"
    patch(lab, "gpupool/default", spec={"mode": "Observe"})
    wait_until("it to be only a note", lambda: findings(lab)["RivalPlugin"]["severity"] == "note")
    patch(lab, "gpupool/default", spec={"mode": "DRA"})
    lab.kubectl("delete", "resourceslice/rival")
    assert "delete herdnode" in wait_finding(lab, "RivalPlugin", "has offered gpu.intel.com")["fix"]
    lab.kubectl("delete", "herdnode/a")


def test_a_rival_labeller(lab):
    lab.kubectl("annotate", "node/a", "nfd.node.kubernetes.io/feature-labels=cpu-cpuid.AVX")
    assert "node-feature-discovery" in findings(lab)["RivalLabeller"]["message"]
    assert not findings(lab, "--ignore=RivalLabeller")
    lab.kubectl("annotate", "node/a", "nfd.node.kubernetes.io/feature-labels-")


def test_a_gpu_with_no_driver(lab):
    card = replace(flex_170("0000:09:00.0"), driver=None, pci_id="8086:56a0")
    lab.node("a").machine.plug(card)
    wait_finding(lab, "GpuWithoutDriver", "0000:09:00.0: GPU 8086:56a0 has no driver bound; it needs i915")
    patch(lab, "gpupool/default", spec={"denyIDs": ["8086:56a0"]})


def test_overlapping_pools(lab):
    add_pool(lab, "second")
    assert findings(lab)["OverlappingPools"]["message"].startswith("pools default and second overlap")
    lab.kubectl("delete", "gpupool/second")


@pytest.mark.long
def test_a_stale_crd_is_named_and_causes_no_loop_of_writes(lab):
    node = lab.node("a")
    fields = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/gpus/items/properties"
    json_patch(lab, "crd/herdnodes.gpuherd.io", op="remove", path=f"{fields}/pciID")
    stale = findings(lab)["StaleCRD"]
    assert stale["message"].endswith("lacks field v1alpha1.status.gpus.pciID")
    wait_until("the field to be dropped", lambda: "pciID" not in lab.get("herdnode/a")["status"]["gpus"][0])

    audit = Audit(lab, "gpuherd-agent", "a")
    for _ in range(8):  # each time, the agent goes round again
        lab.kubectl("delete", "resourceslices", "--all")
        wait_until("its GPU", lambda: offered(lab, node.name))
    assert audit.writes().count(("patch", "herdnodes")) < 4
    run_fix(lab, stale)
    wait_until("the field to return", lambda: "pciID" in lab.get("herdnode/a")["status"]["gpus"][0])


def test_no_controller(lab):
    controller = lab.process("controller")
    controller.stop()
    lab.kubectl("delete", "lease/gpuherd-controller", "-n=gpuherd")
    assert findings(lab).keys() == {"NoLeader"}
    controller.start_again()


def test_what_a_user_may_not_read_is_not_taken_for_missing(lab):
    lab.kubectl("create", "clusterrole", "look", "--verb=list", "--resource=herdnodes,gpupools,nodes")
    lab.kubectl("create", "clusterrolebinding", "look", "--clusterrole=look", "--user=guest")
    guest = lab.authority.write_kubeconfig(lab.dir / "guest", lab.server, lab.authority.issue("guest"))
    shown = wait_until("the role", lambda: (done := run("status", "--kubeconfig", guest)).stdout and done)
    assert "Flex 170" in shown.stdout
    assert "you may not list" in shown.stderr
    assert findings(lab, "--kubeconfig", guest).keys() == {"NotChecked"}
    assert "is forbidden" in run("uninstall", "--kubeconfig", guest).stderr


def test_an_uninstall_that_cannot_finish_is_taken_back(lab):
    node = lab.node("a")
    node.agent.stop()
    done = run("uninstall", "--kubeconfig", lab.kubeconfig, "--timeout=1")
    assert done.returncode == 1
    assert "node a; run it again" in done.stderr
    node.start_agent()
    assert not findings(lab)
    assert offered(lab, "a")
