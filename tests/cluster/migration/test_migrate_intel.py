"""From Intel's plugin in fractional mode, GAS and NFD, to gpuherd and back, on Kubernetes 1.31."""

import time
from dataclasses import replace

import pytest

from gpuherd.apis.gpuherd.migration import MIGRATION
from gpuherd.lab.gpu_models import flex_170
from gpuherd.lab.process import wait_until
from tests.support.builders.labels import rule, rules_object, term
from tests.support.builders.migration import plain_object, workload
from tests.support.cluster.slots import PLACEMENT, Team, devices, restart_kubelet, wait_allocatable
from tests.support.cluster.tenant import nodes_of
from tests.support.fakes.old_stack import (
    FEATURE_FILES,
    INTEL_AMOUNTS,
    NOWHERE,
    Nfd,
    NodeWatch,
    commands_of,
    idle,
    in_thread,
    migrate,
    observed_lab,
    paste,
    planned,
    plugin_set,
    pods_of,
    upgrade,
)
from tests.support.helpers import I915, asking

HOME, PLUGIN = "inteldeviceplugins-system", "intel-gpu-plugin"
CARDS = [replace(flex_170(f"0000:0{bus}:00.0"), memory=8 * 10**9) for bus in (3, 4)]
NODES = {"canary": CARDS, "other": CARDS}
OF_PLUGIN = {
    "cards": "card0.card1",
    "gpu-numbers": "0.1",
    "numa-gpu-map": "0-0.1",
    "millicores": 2000,
    "memory.max": 16 * 10**9,
    "tiles": 2,
}


def plugin_settings(lab, name):
    node = lab.node(name)

    def answer(*cards):
        paths = nodes_of(node, *(card.address for card in cards))
        return {"devices": [{"container_path": one, "host_path": one, "permissions": "rw"} for one in paths]}

    slots = {f"card{number}-{slot}": answer(card) for number, card in enumerate(CARDS) for slot in range(3)}
    file = f"{node.root}{FEATURE_FILES}/intel-gpu-resources.txt"
    return {
        "resources": {
            I915: ["gpu.intel.com-i915.sock", slots],
            f"{I915}_monitoring": ["gpu.intel.com-i915_monitoring.sock", {"all": answer(*CARDS)}],
        },
        "writes": {file: "".join(f"gpu.intel.com/{key}={value}\n" for key, value in OF_PLUGIN.items())},
        "removes": [file],
        "server": lab.inner_server,
        "ca": str(lab.authority.certificate),
        "identity": str(lab.dir / "pki/admin.pem"),
    }


def old_stack(lab):
    flags = ["-shared-dev-num", "3", "-resource-manager", "-enable-monitoring", "-monitoring-mode=split"]
    gas = idle(
        "gasext", args=["--cert=/gas/cert/tls.crt"], volumeMounts=[{"name": "tls", "mountPath": "/gas/cert"}]
    )
    amounts = rule(
        "amounts",
        term("local.label", **dict.fromkeys(INTEL_AMOUNTS, "Exists")),
        extendedResources={key: f"@local.label.{key}" for key in INTEL_AMOUNTS},
    )
    return [
        plugin_set(lab, PLUGIN, HOME, {name: plugin_settings(lab, name) for name in NODES}, args=flags),
        workload(
            "Deployment",
            "gas",
            HOME,
            gas,
            volumes=[{"name": "tls", "secret": {"secretName": "gas-tls"}}],
            **NOWHERE,
        ),
        plain_object("Secret", "gas-tls", HOME, stringData={"tls.crt": "certificate", "tls.key": "key"}),
        plain_object(
            "Service", "gas-service", HOME, spec={"selector": {"app": "gas"}, "ports": [{"port": 9001}]}
        ),
        workload("Deployment", "nfd-master", HOME, idle("nfd-master"), **NOWHERE),
        rules_object("intel-gpu", amounts),
    ]


@pytest.fixture
def lab(tmp_path):
    with observed_lab(tmp_path / "lab", NODES, kubernetes="1.31.4", extender=True) as lab:
        lab.kubectl("create", "namespace", HOME)
        lab.apply(*old_stack(lab))
        with in_thread(lab, Nfd(lab, HOME, {}).run):
            for name in NODES:
                wait_allocatable(lab, name, **{I915: 6, f"{I915}_monitoring": 1, "gpu.intel.com/tiles": 2})
            yield lab


def card_of(team, pod):
    """The one that its container can open."""
    (card,) = (path.rpartition("/")[2] for path in devices(team.seen(pod)) if "card" in path)
    return card


def annotations(team, pod):
    return team.get("pod", pod)["metadata"]["annotations"]


def start_initializing(team, name, node):
    """Starts a pod whose GPU container waits for an init container. Returns the call that ends the wait."""
    made = team.make(name, asking(memory="1G"), init=[asking("download", gpus=0)], on=node)
    made["spec"]["initContainers"][0]["command"][-1] += "; while [ -e $out ]; do sleep 0.2; done"
    team.add(made)
    team.seen(name, "download")
    return team.report(name, "download").unlink


def test_there_and_back(lab, tmp_path):
    team, watch, before = Team(lab, "team"), NodeWatch(), lab.get("node/canary")["metadata"]
    running = {}

    def start(name, node, memory, **more):
        team.start(name, asking(memory=memory), on=node, **more)
        team.wait_running(name)
        running[name] = team.containers(name)
        return card_of(team, name)

    def refused(node, memory):
        team.add(team.make("extra", asking(memory=memory), on=node))
        team.wait_refusal("extra", f"no GPU has {memory} of memory free")
        team.kubectl("delete", "pod", "extra")

    def as_gas_binds(node, card):
        return {"nodeName": node, "notes": {"gas-container-cards": card, "gas-ts": str(time.time_ns())}}

    with in_thread(lab, watch.run):
        assert start("big", None, "5G", **as_gas_binds("canary", "card0")) == "card0"
        assert start("small", None, "2G", **as_gas_binds("canary", "card1")) == "card1"
        assert start("first", None, "5G", **as_gas_binds("other", "card0")) == "card0"
        # Intel's plugin can give a pod another card than GAS has chosen.
        team.kubectl("annotate", "pod", "big", "gas-container-cards=card1", "--overwrite")

        plan = planned(lab, "--output-dir", tmp_path)
        assert (plan["ready"], plan["accept"]) == (True, [])
        assert (
            plan["pools"][0]["spec"].items()
            >= {"fractional": True, "maxShares": 3, "monitoring": "split"}.items()
        )
        assert plan["values"]["extender"]["tlsSecret"] == "gas-tls"
        assert "only observes" in migrate(lab, "apply", "canary", code=1)
        plugins = pods_of(lab, HOME, PLUGIN)
        for words in ("pools.yaml", "patch secret", "patch service", "--replicas=0", "patch daemonset"):
            paste(lab, commands_of(plan), words)
        assert lab.get("secret/gas-tls", "--namespace=gpuherd")["data"]
        upgrade(lab, plan["values"] | {"extender": {}}, *lab.extender_flags(lab.config.extender_port))
        assert planned(lab)["ready"]

        lab.node("canary").agent.stop()
        printed = migrate(lab, "apply", "--all", "--timeout=1", "--ignore=NoReport", code=1)
        assert "stopped with 0 of 2 done" in printed
        lab.node("canary").agent.start_again()
        assert MIGRATION not in lab.get("node/other")["metadata"]["labels"]
        assert planned(lab)["ready"]
        assert "moved to pool default with 2 GPU pods" in migrate(lab, "apply", "canary")
        wait_until("only its plugin to go", lambda: pods_of(lab, HOME, PLUGIN) == {"other": plugins["other"]})
        wait_until("the true card", lambda: annotations(team, "big")["gas-container-cards"] == "card0")

        # One scheduler, and both kinds of node.
        assert start("new", "canary", "4G") == "card1"
        assert start("second", "other", "5G") == "card1"
        assert PLACEMENT not in annotations(team, "second")
        refused("canary", "4G")
        refused("other", "4G")

        restart_kubelet(lab.node("canary"))
        assert team.seen("small") == team.restart("small")
        running["small"] = team.containers("small")
        team.start("native", asking(**{"gpuherd.io/memory": "1G"}), on="canary")

        listed = migrate(lab, "rollback", "canary", code=1)
        assert "GAS does not count gpuherd.io/memory" in listed
        assert [name for name in ("big", "small", "new", "native") if f"team/{name}" in listed] == [
            "new",
            "native",
        ]
        team.kubectl("delete", "pod", "native")
        proceed = start_initializing(team, "late", "canary")
        migrate(lab, "rollback", "canary")
        proceed()
        assert card_of(team, "late") == annotations(team, "late")["gas-container-cards"]
        team.kubectl("delete", "pod", "late")
        after = lab.get("node/canary")["metadata"]
        assert (after["labels"], after["annotations"]) == (before["labels"], before["annotations"])

        assert annotations(team, "new")["gas-container-cards"] == "card1"
        wait_until("the extender to know", lambda: lab.get("herdnode/canary")["spec"].get("servedBy"))
        refused("canary", "4G")
        assert start("last", "canary", "3G") == "card0"
        assert {name: team.containers(name) for name in running} == running
        assert team.seen("new") == team.restart("new")

        migrate(lab, "apply", "other")
        team.start("shared", asking(memory="1G"), on="other")
        team.start("uncounted", asking(**{"gpuherd.io/memory": "1G"}), on="other")
        printed = migrate(lab, "rollback", "--all", "--drain")
        assert {name: team.containers(name) for name in ("first", "second")}.items() <= running.items()
        assert all(f"evicted pod team/{name}" in printed for name in ("shared", "uncounted")), printed
        # The rollback waits until they have ended. The kubelet deletes the objects some time after that.
        wait_until("the evicted pods to go", lambda: team.names().isdisjoint({"shared", "uncounted"}))
        assert not lab.get("node/other")["spec"].get("unschedulable")
        paste(lab, printed.splitlines(), "kubectl ", "gas")
        assert lab.get("service/gas-service", f"--namespace={HOME}")["spec"]["clusterIP"]

    assert (watch.changes("canary"), watch.changes("other")) == ({}, {})
