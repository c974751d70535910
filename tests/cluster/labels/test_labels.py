"""Labelling, with a real API server and real agents on simulated hardware."""

import asyncio
import json
import signal
from contextlib import contextmanager

import pytest

from gpuherd.apis.external.nfd import PREFIX, WORKER_ANNOTATION
from gpuherd.apis.gpuherd.label_settings import MasterSettings
from gpuherd.controller.main import ControllerOptions, run_controller
from gpuherd.extender.controller.server import ExtenderPorts
from gpuherd.kube.client import Client
from gpuherd.kube.credentials import Credentials
from gpuherd.kube.informer import Informer
from gpuherd.lab import chart
from gpuherd.lab.gpu_models import DEFAULT_NODES, flex_170
from gpuherd.lab.lab import Lab
from gpuherd.lab.process import wait_until
from gpuherd.labels.node_patch import OWNED
from gpuherd.labels.worker.features.collect import FEATURE_FILES
from tests.support.builders.labels import nfd_object, node_feature, rule, rules_object, short, term
from tests.support.cluster.plans import sharing_plan
from tests.support.cluster.queries import (
    Audit,
    expire_history,
    findings,
    wait_condition,
    wait_finding,
    wait_logged,
)
from tests.support.cluster.relay import eventually
from tests.support.helpers import example, run_json

MASTER = {"enableTaints": True}
NVIDIA = term("pci.device", vendor="In 10de")
NODE_WRITE = ("patch", "nodes")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    plan = sharing_plan(
        {name: DEFAULT_NODES[name] for name in ("nvidia", "amd")}, kubelets=False, scan_interval=0.5
    )
    with Lab.temporary(tmp_path_factory.mktemp("labels"), plan) as lab:
        chart.install_without_pods(lab, {"labels": {"master": MASTER}})
        lab.process("controller").stop(signal.SIGTERM)
        lab.process("controller").start_again(f"--master-settings={json.dumps(MASTER)}")
        for name in plan.nodes:
            wait_label(lab, name, "gpuherd.io/gpu.count", "2")
        yield lab


def labels(lab, node):
    return short(lab.get(f"node/{node}")["metadata"].get("labels", {}))


def wait_label(lab, node, key, value="true"):
    wait_until(f"{key}={value} on {node}", lambda: labels(lab, node).get(key) == value)


@contextmanager
def applied(lab, *objects):
    lab.apply(*objects)
    try:
        yield
    finally:
        for one in objects:
            namespace = one["metadata"].get("namespace", "default")
            lab.kubectl("delete", one["kind"], one["metadata"]["name"], f"--namespace={namespace}")


def barrier(lab, node):
    """Returns once the controller has been over that node again. It costs one write of the Node."""
    before = labels(lab, node)
    lab.kubectl("label", "node", node, "gpuherd.io/gpu.present-")
    wait_label(lab, node, "gpuherd.io/gpu.present")
    assert labels(lab, node) == before


def wait_at_rest(lab):
    """With no kubelet, each agent says so half a minute after its start, and the pool follows."""
    for name in ("nvidia", "amd"):
        wait_condition(lab, f"herdnode/{name}", "Ready", "False", "NotRegistered")

    def followed():
        status = lab.get("gpupool/default")["status"]
        reasons = [one["reason"] for one in status["conditions"]]
        return (status["nodes"], status["readyNodes"]) == (2, 0) and "NotRegistered" in reasons

    wait_until("the pool to follow", followed)


def test_a_node_gets_what_the_command_shows_and_doctor_is_content(lab):
    for name in ("nvidia", "amd"):
        shown = short(run_json("labels", "--root", lab.node(name).root)["labels"])
        assert labels(lab, name) == shown | {"kubernetes.io/hostname": name, "gpuherd.io/simulated": "true"}
    assert labels(lab, "nvidia").keys() >= {"pci-10de.present", "nvidia.com/gpu.product"}
    assert labels(lab, "amd")["amd.com/gpu.vram"] == "64G"
    assert "RivalLabeller" not in findings(lab)


def test_an_agent_answers_a_new_rule_with_one_write(lab):
    wait_at_rest(lab)
    audit = Audit(lab, "gpuherd-agent", "amd")
    new = rule("linux", term("kernel.version", major="Exists"), labels={"linux": "true"})
    with applied(lab, rules_object("new", new)):
        for name in ("nvidia", "amd"):
            wait_label(lab, name, "linux")
        wait_until("the log of the write", audit.writes)
        assert audit.writes() == [("patch", "herdnodes")]
    for name in ("nvidia", "amd"):
        wait_label(lab, name, "linux", None)


def test_a_new_rule_fetches_what_it_needs_and_goes_with_all_that_it_set(lab):
    tree = lab.node("nvidia").machine.fs
    tree.write("usr/src/linux", **{".config": "CONFIG_HZ=250\nCONFIG_UNASKED=y"})
    lab.kubectl("taint", "node", "nvidia", "example.com/theirs=1:NoSchedule")
    before, audit = lab.get("node/nvidia"), Audit(lab, "gpuherd-controller")
    everything = rule(
        "everything",
        term("kernel.config", HZ="Gt 100"),
        labels={"hz": "@kernel.config.HZ"},
        annotations={"example.com/note": "some text"},
        extendedResources={"example.com/ticks": "@kernel.config.HZ"},
        taints=[{"key": "example.com/ours", "effect": "PreferNoSchedule"}],
    )
    with applied(lab, rules_object("new", everything)):
        wait_label(lab, "nvidia", "hz", "250")
        node = lab.get("node/nvidia")
        assert node["metadata"]["annotations"]["example.com/note"] == "some text"
        assert node["status"]["allocatable"]["example.com/ticks"] == "250"
        assert [taint["key"] for taint in node["spec"]["taints"]] == [
            "example.com/theirs",
            "example.com/ours",
        ]
        herd_node = lab.get("herdnode/nvidia", "--show-managed-fields")
        assert "UNASKED" not in json.dumps(herd_node)
        assert "managedFields" not in herd_node["metadata"]
        wait_until("the log of both writes", lambda: audit.writes().count(NODE_WRITE) >= 2)
    wait_label(lab, "nvidia", "hz", None)
    after = lab.get("node/nvidia")
    assert (after["spec"], after["status"]) == (before["spec"], before["status"])
    assert after["metadata"]["annotations"] == before["metadata"]["annotations"]
    assert audit.writes().count(NODE_WRITE) <= 4  # of the metadata and the status, for each of two changes
    lab.kubectl("taint", "node", "nvidia", "example.com/theirs-")


def test_the_example_file_labels_nodes_with_gpus(lab):
    lab.kubectl("apply", "-f", example("node-feature-rule.yaml"))
    wait_label(lab, "amd", "example.com/gpu-ready")
    assert labels(lab, "amd")["example.com/gpus"] == "2"
    lab.kubectl("delete", "-f", example("node-feature-rule.yaml"))
    for name in ("nvidia", "amd"):
        wait_label(lab, name, "example.com/gpu-ready", None)


def test_a_bad_rule_is_told_so_and_stops_no_other(lab):
    endless = "{{ range 99999 }}" * 3 + "{{ end }}" * 3
    rules = rules_object(
        "mixed",
        rule("pattern", term("pci.device", vendor="InRegexp (")),
        rule("endless", NVIDIA, labelsTemplate=endless),
        rule("role", labels={"node-role.kubernetes.io/master": ""}),
        rule("fine", NVIDIA),
    )

    def told():
        events = lab.get("events", "--all-namespaces", "--field-selector=reason=RuleFailed")["items"]
        return {(one["involvedObject"]["name"], one["message"].split("'")[1]) for one in events}

    with applied(lab, rules):
        wait_label(lab, "nvidia", "fine")
        wait_until("the Events", lambda: told() == {("mixed", one) for one in ("pattern", "endless", "role")})
    wait_label(lab, "nvidia", "fine", None)


def test_feature_files_and_others_labels(lab):
    tree = lab.node("amd").machine.fs
    lab.kubectl("label", "node", "amd", "example.com/taken=theirs")
    tree.write(FEATURE_FILES, team="rack=7\nexample.com/taken=ours\nnode-role.kubernetes.io/master=\n# +what")
    wait_label(lab, "amd", "rack", "7")
    assert "node-role.kubernetes.io/master" not in labels(lab, "amd")
    wait_finding(lab, "FeatureProblem", "features.d/team: line 4")
    tree.remove(f"{FEATURE_FILES}/team")
    wait_label(lab, "amd", "rack", None)
    assert labels(lab, "amd")["example.com/taken"] == "theirs"


def test_third_parties_features_and_groups(lab):
    lab.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "agentless"}})
    flags = {"flags": {"vendor.card": {"elements": {"fast": {}}}}}
    stale = node_feature("amd", "amd", labels={"stale": "true"})
    stale["metadata"]["annotations"] = {WORKER_ANNOTATION: "v0.18.3"}
    fast = term("vendor.card", fast="Exists")
    group = nfd_object(
        "NodeFeatureGroup",
        "quick",
        featureGroupRules=[{"name": "a", "matchFeatures": [one]} for one in (NVIDIA, fast)],
    )
    group["metadata"]["namespace"] = "gpuherd"

    def members():
        found = lab.get("nodefeaturegroup/quick", "--namespace=gpuherd").get("status", {})
        return [one["name"] for one in found.get("nodes", ())]

    with applied(lab, stale, group, rules_object("vendor", rule("fast", fast))):
        theirs = (
            node_feature(f"of-{name}", name, labels={"given": "1"}, features=flags)
            for name in ("amd", "agentless")
        )
        with applied(lab, *theirs):
            for name in ("amd", "agentless"):
                wait_label(lab, name, "fast")
                assert labels(lab, name)["given"] == "1"
            wait_until("three members", lambda: members() == ["agentless", "amd", "nvidia"])
            assert "stale" not in labels(lab, "amd")
        wait_until("one member", lambda: members() == ["nvidia"])
        wait_until("no labels", lambda: not labels(lab, "agentless"))
        wait_label(lab, "amd", "fast", None)
    lab.kubectl("delete", "node", "agentless")
    wait_until("its HerdNode to go with it", lambda: len(lab.get("herdnodes")["items"]) == 2)


def test_a_node_that_nfd_tracks_is_left_alone(lab):
    node = lab.node("tracked")
    node.create()
    node.machine.plug(flex_170("0000:03:00.0"))
    lab.kubectl("label", "node", "tracked", f"{PREFIX}old=true")
    lab.kubectl("annotate", "node", "tracked", "nfd.node.kubernetes.io/feature-labels=old")
    before = lab.get("node/tracked")["metadata"]
    node.boot()
    with applied(lab, rules_object("all", rule("everywhere"))):
        wait_label(lab, "amd", "everywhere")
        request = lab.get("herdnode/amd")["status"]["features"]["request"]
        wait_until(
            "its report",
            lambda: (
                lab.get("herdnode/tracked").get("status", {}).get("features", {}).get("request") == request
            ),
        )
        barrier(lab, "amd")
        assert lab.get("node/tracked")["metadata"] == before

        lab.kubectl("annotate", "node", "tracked", "nfd.node.kubernetes.io/feature-labels-")
        wait_label(lab, "tracked", "everywhere")
        assert labels(lab, "tracked")["old"] == "true"
    node.agent.stop()
    lab.kubectl("delete", "node", "tracked")
    for name in ("amd", "nvidia"):
        wait_label(lab, name, "everywhere", None)


@pytest.fixture
def ruled(lab):
    """Three objects, for a list of several pages. Nothing may write the Node `nvidia` meanwhile."""
    with applied(lab, *(rules_object(name, rule(name, NVIDIA)) for name in ("one", "two", "three"))):
        for name in ("one", "two", "three"):
            wait_label(lab, "nvidia", name)
        before = lab.get("node/nvidia")["metadata"]
        assert OWNED in before["annotations"]
        yield
        barrier(lab, "amd")
        assert lab.get("node/nvidia")["metadata"] == before
    for name in ("one", "two", "three"):
        wait_label(lab, "nvidia", name, None)


def restart(process, words):
    process.stop(signal.SIGTERM)
    since = len(process.log.read_text())
    process.start_again()
    wait_logged(process, words, since)


@pytest.mark.usefixtures("ruled")
def test_a_restart_writes_nothing(lab):
    wait_at_rest(lab)
    agent, controller = Audit(lab, "gpuherd-agent", "nvidia"), Audit(lab, "gpuherd-controller")
    restart(lab.node("nvidia").agent, "read the node's features")
    restart(lab.process("controller"), "leading")
    barrier(lab, "amd")
    assert not agent.writes()
    assert {write for write in controller.writes() if write[1] != "leases"} <= {NODE_WRITE}


@pytest.mark.usefixtures("ruled")
def test_a_silent_agent_and_a_deleted_herdnode_take_nothing_away(lab):
    agent = lab.node("nvidia").agent
    agent.stop()
    lab.kubectl("delete", "herdnode", "nvidia")
    wait_until("a new HerdNode", lambda: "nvidia" in lab.kubectl("get", "herdnodes", "-oname"))
    restart(lab.process("controller"), "leading")
    barrier(lab, "amd")
    agent.start_again()
    wait_until("its report", lambda: "features" in lab.get("herdnode/nvidia").get("status", {}))


@pytest.mark.usefixtures("ruled")
def test_a_source_that_fails_takes_nothing_away(lab):
    node = lab.node("nvidia")
    bus = node.machine.fs.local("sys/bus/pci/devices")
    unreadable = bus / "0000:ff:00.0/vendor"
    unreadable.mkdir(parents=True)
    restart(node.agent, "read the node's features")
    wait_finding(lab, "SourceFailed", "the source pci keeps its last labels")
    node.machine.fs.remove(unreadable.parent)
    restart(node.agent, "read the node's features")


@pytest.mark.usefixtures("ruled")
@pytest.mark.long
async def test_a_list_of_rules_that_expires_half_way_takes_nothing_away(lab, monkeypatch, caplog):
    pages, interrupted = Client.pages, []

    async def slow_pages(client, selection, size):
        async for page in pages(client, selection, size):
            yield page
            if selection.kind.kind == "NodeFeatureRule" and not interrupted:
                interrupted.append(True)
                await asyncio.to_thread(expire_history, lab)

    monkeypatch.setattr(Client, "pages", slow_pages)
    for name, value in {"streamed": False, "page_size": 1}.items():
        monkeypatch.setitem(Informer.__init__.__kwdefaults__, name, value)
    lab.process("controller").stop(signal.SIGTERM)
    options = ControllerOptions(
        "gpuherd", False, None, None, ExtenderPorts(), False, MasterSettings(), ("", "")
    )
    running = asyncio.create_task(
        run_controller(options, Credentials.find(str(lab.dir / "pki/controller.kubeconfig")))
    )
    try:
        await eventually(lambda: "continue parameter is too old" in caplog.text)
        await asyncio.to_thread(barrier, lab, "amd")
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
        lab.process("controller").start_again()
