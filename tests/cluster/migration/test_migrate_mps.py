"""From NVIDIA's plugin with MPS, whose daemon must not run beside gpuherd's, and back."""

import json

import pytest

from gpuherd.lab.gpu_models import a100
from gpuherd.lab.process import wait_until
from gpuherd.lab.vendors.nvidia.driver import uuid_of
from tests.support.builders.migration import mounting, plain_object, variables, workload
from tests.support.cluster.slots import Team, wait_allocatable
from tests.support.fakes.old_stack import (
    commands_of,
    idle,
    migrate,
    observed_lab,
    paste,
    planned,
    plugin_set,
    pods_of,
    upgrade,
)
from tests.support.helpers import asking

pytestmark = pytest.mark.long

HOME, DAEMON, NVIDIA, CAPABLE = "nvdp", "mps-control-daemon", "nvidia.com/gpu", "nvidia.com/mps.capable"
CARD = a100("0000:07:00.0")
CONFIG = json.dumps({"version": "v1", "sharing": {"mps": {"resources": [{"name": NVIDIA, "replicas": 4}]}}})


def nvidias_stack(lab):
    slots = {f"{uuid_of(CARD)}::{number}": {} for number in range(4)}
    mounts, volumes = mounting("config", "/config")
    settings = {"a": {"resources": {NVIDIA: ["nvidia-gpu.sock", slots]}}}
    env = variables(CONFIG_FILE="/config/any")
    plugin = plugin_set(lab, "nvidia-device-plugin", HOME, settings, env=env, **volumes)
    plugin["spec"]["template"]["spec"]["containers"][0]["volumeMounts"] += mounts["volumeMounts"]
    return [
        plain_object("ConfigMap", "config", HOME, data={"any": CONFIG}),
        plugin,
        workload("DaemonSet", DAEMON, HOME, idle(DAEMON), nodeSelector={CAPABLE: "true"}),
    ]


def test_there_and_back(tmp_path):
    with observed_lab(tmp_path / "lab", {"a": [CARD]}) as lab:
        lab.kubectl("create", "namespace", HOME)
        lab.kubectl("label", "node", "a", f"{CAPABLE}=true")
        lab.apply(*nvidias_stack(lab))
        wait_allocatable(lab, "a", **{NVIDIA: 4})
        team = Team(lab, "team")
        team.start("client", asking(resource=NVIDIA))

        plan = planned(lab, "--output-dir", tmp_path)
        assert plan["pools"][0]["spec"].items() >= {"maxShares": 4, "cooperativeLimits": True}.items()
        accept = [f"--accept={key}" for key in plan["accept"]]
        for words in ("pools.yaml", "patch daemonset"):
            paste(lab, commands_of(plan), words)
        upgrade(lab, plan["values"])
        lab.kubectl("cordon", "a")
        planned(lab)
        assert "blocker: Mps" in migrate(lab, "apply", "a", *accept, code=1)
        assert pods_of(lab, HOME, DAEMON)

        team.leave()
        migrate(lab, "apply", "a", *accept)
        wait_until("NVIDIA's daemon to go", lambda: not pods_of(lab, HOME, DAEMON))
        labels = lab.get("node/a")["metadata"]["labels"]
        assert (labels[CAPABLE], labels["nvidia.com/gpu.sharing-strategy"]) == ("true", "mps")
        lab.kubectl("uncordon", "a")
        team.start("ours", asking(resource=NVIDIA))
        wait_until("its record", lambda: "team/ours" in migrate(lab, "rollback", "a", "--dry-run"))

        assert "needs the GPUs to itself" in migrate(lab, "rollback", "a", code=1)
        assert not pods_of(lab, HOME, DAEMON)
        assert "given back" in migrate(lab, "rollback", "a", "--drain")
        wait_until("NVIDIA's daemon to be back", lambda: pods_of(lab, HOME, DAEMON))
        assert not team.names()

        # An empty node is cordoned too, since a new pod would meet NVIDIA's daemon as that starts.
        lab.kubectl("cordon", "a")
        migrate(lab, "apply", "a", *accept)
        lab.kubectl("uncordon", "a")
        assert "a: cordoned" in migrate(lab, "rollback", "a")
        assert not lab.get("node/a")["spec"].get("unschedulable")
