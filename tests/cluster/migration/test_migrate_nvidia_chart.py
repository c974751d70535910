"""From NVIDIA's plugin as its own Helm chart installs it, with renamed shares and GPUDirect Storage."""

import json

import pytest

from gpuherd.lab.gpu_models import a100
from gpuherd.lab.process import wait_until
from gpuherd.lab.vendors.nvidia.driver import uuid_of
from gpuherd.util.errors import HerdError
from tests.support.builders.migration import mounting, plain_object, variables
from tests.support.cluster.slots import Team, wait_allocatable
from tests.support.fakes.old_stack import (
    commands_of,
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

HOME, NAME, NVIDIA, SHARED = "nvdp", "nvidia-device-plugin", "nvidia.com/gpu", "nvidia.com/gpu.shared"
A100S = [a100("0000:07:00.0"), a100("0000:0f:00.0")]
SLICING = {"renameByDefault": True, "resources": [{"name": NVIDIA, "replicas": 3}]}
CONFIG = json.dumps({"version": "v1", "flags": {"gdsEnabled": True}, "sharing": {"timeSlicing": SLICING}})


def write_chart(lab):
    """As in NVIDIA's chart, the affinity and the update strategy come from the values."""
    whole = {uuid_of(card): {} for card in A100S}
    settings = {
        "first": [NVIDIA, "nvidia-gpu.sock", whole],
        "reconfigured": str(lab.dir / "reconfigured"),
        "resources": {
            SHARED: ["nvidia-gpu.shared.sock", {f"{one}::{n}": {} for one in whole for n in range(3)}]
        },
    }
    mounts, volumes = mounting("config", "/config")
    env = variables(CONFIG_FILE="/config/any")
    made = plugin_set(lab, NAME, HOME, {"a": settings}, env=env, affinity="AFFINITY", **volumes)
    made["spec"]["template"]["spec"]["containers"][0]["volumeMounts"] += mounts["volumeMounts"]
    made["metadata"]["labels"] = {"helm.sh/chart": f"{NAME}-0.20.0"}
    made["spec"]["updateStrategy"] = "STRATEGY"
    template = json.dumps(made).replace('"AFFINITY"', " {{ toJson .Values.affinity }} ")
    term = {"matchExpressions": [{"key": "gpuherd.io/simulated", "operator": "In", "values": ["true"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    files = {
        "Chart.yaml": json.dumps({"apiVersion": "v2", "name": NAME, "version": "0.20.0"}),
        "values.yaml": json.dumps(
            {"affinity": {"nodeAffinity": required}, "updateStrategy": {"type": "RollingUpdate"}}
        ),
        "templates/plugin.yaml": template.replace('"STRATEGY"', " {{ toJson .Values.updateStrategy }} "),
        "templates/config.yaml": json.dumps(plain_object("ConfigMap", "config", HOME, data={"any": CONFIG})),
    }
    (lab.dir / NAME / "templates").mkdir(parents=True)
    for name, text in files.items():
        (lab.dir / NAME / name).write_text(text)
    return str(lab.dir / NAME)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with observed_lab(tmp_path_factory.mktemp("chart"), {"a": A100S}) as lab:
        yield lab


def test_there_and_back(lab, tmp_path):
    chart, team = write_chart(lab), Team(lab, "team")
    lab.node("a").machine.fs.device("dev/nvidia-fs0", 123, 0)
    lab.helm("install", HOME, chart, f"--namespace={HOME}", "--create-namespace")
    wait_allocatable(lab, "a", **{NVIDIA: 2})
    (lab.dir / "reconfigured").touch()
    wait_allocatable(lab, "a", **{NVIDIA: 0, SHARED: 6})
    assert lab.get("node/a")["status"]["capacity"][NVIDIA] == "2"

    plan = planned(lab, "--output-dir", tmp_path)
    assert (plan["ready"], plan["accept"]) == (True, [])
    paste(lab, commands_of(plan), "pools.yaml")
    upgrade(lab, plan["values"])
    commands = [one.replace("REPOSITORY", str(lab.dir)) for one in commands_of(planned(lab))]
    paste(lab, commands, "patch daemonset")
    with pytest.raises(HerdError, match="would start the old plugin again"):
        lab.helm("upgrade", HOME, chart, f"--namespace={HOME}")
    plugin = pods_of(lab, HOME, NAME)
    paste(lab, commands, f"helm upgrade {HOME}")
    assert pods_of(lab, HOME, NAME) == plugin

    migrate(lab, "apply", "a")
    wait_until("the old plugin to go", lambda: not pods_of(lab, HOME, NAME))
    lab.helm("upgrade", HOME, chart, f"--namespace={HOME}", "--reuse-values")
    seen = [team.start(name, asking(resource=SHARED), on="a") for name in "abcd"]
    assert sorted(path for one in seen for path in one if path in ("/dev/nvidia0", "/dev/nvidia1")) == [
        *["/dev/nvidia0"] * 2,
        *["/dev/nvidia1"] * 2,
    ]
    assert all("/dev/nvidia-fs0" in one and one["NVIDIA_GDS"] == "enabled" for one in seen)
    assert not pods_of(lab, HOME, NAME)

    assert "given back" in migrate(lab, "rollback", "a")
    assert set(pods_of(lab, HOME, NAME)) == {"a"}
    team.leave()
