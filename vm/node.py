"""A lab whose one node is the virtual machine, with the chart's agent as a pod on it."""

import json
import shutil
from pathlib import Path

import yaml

from gpuherd.lab import chart
from gpuherd.lab.binaries import Progress
from gpuherd.lab.image import write_image
from gpuherd.lab.lab import Lab, LabSpec
from gpuherd.lab.process import wait_until
from gpuherd.lab.workdir import NAMESPACE
from vm.images import store_with
from vm.machine import ADDRESS, PATIENCE, VirtualMachine

NODE = "modern"  # as in guest/etc/hostname


def plan() -> LabSpec:
    """The control plane and the controller stay outside, where they are not emulated."""
    # A virtio-gpu cannot answer xe's query for its memory.
    return LabSpec(
        nodes={},
        pool={"memoryOverrides": {"8086:e20b": "12Gi"}},
        containerd_2=True,
        extender=True,
        profiles=True,
    )


def join(lab: Lab, image: Path, progress: Progress) -> VirtualMachine:
    """`image` is an archive of gpuherd's container image."""
    progress("Loading the images")
    write_image(busybox := lab.dir / "busybox.tar", lab.binaries.find("busybox"))
    store = store_with(lab, [busybox, image])
    shares = {Path("/opt/node"): _node_files(lab), Path("/opt/kubernetes"): lab.binaries.kubectl_dir.parent}
    (machine := VirtualMachine(lab)).boot(shares, progress, vdb=store)
    progress("Starting containerd and the kubelet")
    machine.run("disguise-gpus; mount --mkdir /dev/vdb /var/lib/containerd; systemctl start kubelet")
    progress("Waiting for the agent's pod")
    lab.apply(_agents(lab, image))
    wait_until("the agent to report", lambda: _has_reported(lab), PATIENCE, pause=2)
    return machine


def _node_files(lab: Lab) -> Path:
    (folder := lab.dir / NODE).mkdir()
    identity = lab.authority.issue(f"system:node:{NODE}", ADDRESS, group="system:nodes")
    lab.authority.write_kubeconfig(folder / "kubeconfig", lab.inner_server, identity)
    shutil.copy(Path(__file__).with_name("dmem_stand_in.py"), folder / "sitecustomize.py")
    shutil.copy(identity, folder / "identity.pem")
    shutil.copy(lab.authority.certificate, folder / "ca.crt")
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "tlsCertFile": "identity.pem",
        "tlsPrivateKeyFile": "identity.pem",
        "authentication": {"x509": {"clientCAFile": "ca.crt"}},
        "cgroupDriver": "systemd",
        "clusterDNS": ["10.96.0.10"],
        "featureGates": dict.fromkeys(lab.config.gates, True),
        "makeIPTablesUtilChains": False,
        "resolvConf": "",
        "runtimeRequestTimeout": "5m",
    }
    (folder / "kubelet.json").write_text(json.dumps(kubelet))
    lab.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}})
    # Admission adds this taint, and the lab runs no node lifecycle controller to lift it.
    lab.kubectl("taint", "node", NODE, "node.kubernetes.io/not-ready-")
    return folder


def _agents(lab: Lab, image: Path) -> dict[str, object]:
    """The chart's DaemonSet. It has default values, but for the image, profiles and `dmem_stand_in.py`."""
    values = {"image": chart.image_values(image)["image"], "performanceProfiles": {"enabled": True}}
    flags = [f"--namespace={NAMESPACE}", f"--kube-version={lab.config.kubernetes}", "--values=-"]
    flags.append("--show-only=templates/agent.yaml")
    rendered = lab.helm("template", "gpuherd", str(chart.CHART), *flags, stdin=json.dumps(values))
    daemon_set = dict(yaml.safe_load(rendered))
    (agent,) = daemon_set["spec"]["template"]["spec"]["containers"]
    agent["env"].append({"name": "PYTHONPATH", "value": "/host/opt/node"})
    return daemon_set


def _has_reported(lab: Lab) -> bool:
    return any(chart.holds(report, "Ready") for report in lab.get("herdnodes")["items"])
