"""Starts a lab."""

import os
import shutil
import subprocess
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuherd.apis.gpuherd.names import HEALTH_PORT
from gpuherd.apis.k8s.versions import KubeVersion
from gpuherd.lab import apt, cgroups, chart
from gpuherd.lab.binaries import Binaries, Progress
from gpuherd.lab.control_plane import SCHEDULER_CLIENT, free_ports, start_control_plane
from gpuherd.lab.gpu_models import DEFAULT_NODES, FakeGpu
from gpuherd.lab.node import LabNode
from gpuherd.lab.process import Process
from gpuherd.lab.teardown import MARKER, take_down, taken_down_on_exit
from gpuherd.lab.vendors.nvidia.layouts import DEFAULT_LAYOUT
from gpuherd.lab.vendors.nvidia.software import RealSoftware
from gpuherd.lab.workdir import DRA_GATES, FORMAT_VERSION, NAMESPACE, SERVICE_ADDRESS, LabConfig, LabDirectory
from gpuherd.util.codec import encode
from gpuherd.util.errors import InputError

KUBERNETES = "1.34.3"
CONTAINERD_2_VARIABLE = "GPUHERD_LAB_CONTAINERD_2"


def state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "gpuherd"


def why_no_kubelets() -> str | None:
    """Returns the reason why this machine cannot run kubelets, or None if it can."""
    if os.geteuid() != 0:
        return "not running as root"
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        return "unshare and nsenter, of util-linux, are not installed"
    if subprocess.run(
        ["unshare", "--net", "--mount", "--pid", "--fork", "true"], capture_output=True
    ).returncode:
        return "root may not create namespaces here"
    if not apt.distribution()[1] and not (shutil.which("containerd") and shutil.which("busybox")):
        return "containerd and a static busybox are not installed, and there is no apt to fetch them"
    if not cgroups.can_hold_pods():
        return "this container's cgroup cannot hold pods"
    return None


@dataclass(frozen=True)
class LabSpec:
    """Describes the lab to start."""

    nodes: Mapping[str, Sequence[FakeGpu]] = field(default_factory=lambda: DEFAULT_NODES)
    kubernetes: str = KUBERNETES
    containerd_2: bool = field(default_factory=lambda: bool(os.environ.get(CONTAINERD_2_VARIABLE)))
    dra_gates: bool = True
    gates_left_off: Collection[str] = ()  # DRA gates that stay off even with `dra_gates`
    kubelets: bool = field(default_factory=lambda: why_no_kubelets() is None)
    pool: Mapping[str, object] = field(default_factory=dict)  # overrides for the chart's default pool
    nvidia_layout: str = DEFAULT_LAYOUT
    layouts: Mapping[str, str] = field(default_factory=dict)  # overrides `nvidia_layout`, by node
    nvidia_tools: Path | None = None  # a folder with real programs of NVIDIA's
    extender: bool = False  # without an image: the scheduler asks the controller
    profiles: bool = False  # apply PerformanceProfiles
    scan_interval: float = 5.0
    usage_interval: float = 0.0  # with kubelets and no image: serve metrics, and let `top` reach the agents
    image: Path | None = None  # run the programs as pods, from this archive
    install: bool = True  # False leaves installing to the caller


class Lab(LabDirectory):
    """A lab: its control plane, its nodes and gpuherd's programs."""

    @classmethod
    def up(cls, folder: Path, plan: LabSpec, progress: Progress) -> "Lab":
        """Starts a lab that outlives this process. If the start fails, the whole lab is removed."""
        folder = _prepare_folder(folder, plan, progress)
        with taken_down_on_exit(folder) as keep:
            lab = cls(folder)
            lab._start(plan, progress)
            keep()
        return lab

    @classmethod
    @contextmanager
    def temporary(cls, folder: Path, plan: LabSpec, progress: Progress = lambda _: None) -> Iterator["Lab"]:
        """Starts a lab, and takes it down when the block ends."""
        folder = _prepare_folder(folder, plan, progress)
        with taken_down_on_exit(folder):
            lab = cls(folder)
            lab._start(plan, progress)
            yield lab

    def node(self, name: str) -> LabNode:
        return LabNode(self, name)

    def start_controller(self, name: str = "controller", *flags: str, server: str = "") -> Process:
        """Starts a replica of the controller as a process, under the chart's service account."""
        token = self.token("gpuherd-controller")
        kubeconfig = self.authority.write_kubeconfig(
            self.dir / f"pki/{name}.kubeconfig", server or self.inner_server, token
        )
        command = [*self.program, "controller", f"--kubeconfig={kubeconfig}", f"--namespace={NAMESPACE}"]
        if self.config.profiles:
            command.append("--performance-profiles")
        self.start(name, *command, *flags)
        return self.process(name)

    def extender_flags(self, port: int) -> list[str]:
        """Returns the controller's flags that serve the extender at `port`."""
        identity = self.dir / "pki/extender.pem"
        if not identity.exists():  # replicas have to share it
            self.authority.issue("extender", "127.0.0.1")
        files = {"tls-cert": identity, "tls-key": identity, "client-ca": self.authority.certificate}
        flags = {"extender-address": f"127.0.0.1:{port}", "client-name": SCHEDULER_CLIENT, **files}
        return [f"--{name}={value}" for name, value in flags.items()]

    def _start(self, plan: LabSpec, progress: Progress) -> None:
        progress(f"Starting the control plane of Kubernetes {plan.kubernetes}")
        start_control_plane(self)

        values: dict[str, Any] = {"defaultPool": {"spec": dict(plan.pool)}}
        if plan.profiles:
            values |= chart.PROFILE_VALUES
        if plan.image:
            shutil.copy(plan.image, self.dir / self.config.image)  # a node does not see all of this machine
        elif plan.install:
            progress("Installing gpuherd")
            chart.install_without_pods(self, values)
            flags = self.extender_flags(self.config.extender_port) if plan.extender else []
            if self.config.usage_interval:
                flags.append(f"--health-address={SERVICE_ADDRESS}:{HEALTH_PORT}")
            self.start_controller("controller", *flags)

        if plan.nodes:
            progress(f"Starting nodes with simulated GPUs: {', '.join(plan.nodes)}")
            for name, cards in plan.nodes.items():
                self.node(name).create(plan.layouts.get(name))
                self.node(name).machine.plug(*cards)
            with ThreadPoolExecutor() as threads:
                list(threads.map(LabNode.boot, map(self.node, plan.nodes)))
        self._wait("the nodes", self._takes_pods)
        if plan.image and plan.install:
            progress("Installing gpuherd with Helm")
            chart.install(self, values | chart.image_values(plan.image))
        if plan.install and self.config.usage_interval:
            chart.stand_in_for_agents(self, list(plan.nodes))
        if plan.install:
            progress("Waiting for the agents to report")
            self._wait("the agents", lambda: self._settled(plan))

    def _wait(self, what: str, check: Callable[[], bool]) -> None:
        self.wait(what, check, needs=[process.name for process in Process.all(self.dir)])

    def _takes_pods(self) -> bool:
        objects = self.get("nodes,serviceaccounts")["items"]
        nodes = [item for item in objects if item["kind"] == "Node"]
        # No pod can be made before its namespace has a service account.
        return len(objects) > len(nodes) and all(chart.holds(node, "Ready") for node in nodes)

    def _settled(self, plan: LabSpec) -> bool:
        pool, *herd_nodes = self.get("gpupools,herdnodes")["items"]
        reports = [node["status"] for node in herd_nodes if "status" in node]
        healthy = sum(gpu["health"] == "Healthy" for report in reports for gpu in report.get("gpus", ()))
        counted = [pool.get("status", {}).get(key) for key in ("nodes", "gpus")]
        return (
            len(reports) == len(plan.nodes)
            and counted == [len(reports), healthy]
            and self._slots_show(herd_nodes)
        )

    def _slots_show(self, herd_nodes: list[dict[str, Any]]) -> bool:
        """Returns whether the Nodes list the device plugins' resources.

        A kubelet takes up to ten seconds to report them.
        """
        wanted = {
            (node["metadata"]["name"], gpu["resource"])
            for node in herd_nodes
            for gpu in node["status"].get("gpus", ())
            if self.config.kubelets and gpu.get("maxShares") and gpu.get("resource")
        }
        nodes = self.get("nodes")["items"] if wanted else ()
        return wanted <= {
            (node["metadata"]["name"], name) for node in nodes for name in node["status"]["allocatable"]
        }


def _prepare_folder(folder: Path, plan: LabSpec, progress: Progress) -> Path:
    """Checks `plan`, fetches the programs, and sets up `folder` for a new lab.

    The folder is deleted with the lab, so it must hold nothing else.
    """
    folder = folder.resolve()
    if plan.image:
        chart.image_values(plan.image)
        if not plan.kubelets:
            raise InputError(f"an image needs kubelets: {why_no_kubelets()}")
    if plan.nvidia_tools:
        RealSoftware.in_folder(plan.nvidia_tools)
    if plan.profiles and not plan.kubelets:
        raise InputError(f"profiles need kubelets: {why_no_kubelets()}")
    if any(process.running for process in Process.all(folder)):
        raise InputError(f"a lab is already up in {folder}; see `gpuherd lab status` and `gpuherd lab down`")
    take_down(folder)  # a lab that a restart of the machine has left behind
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use for something else; choose a new or empty folder")
    Binaries(plan.kubernetes, containerd_2=plan.containerd_2).fetch(progress)
    gates = DRA_GATES if plan.dra_gates and KubeVersion.parse(plan.kubernetes) >= (1, 34) else ()
    gates = tuple(gate for gate in gates if gate not in plan.gates_left_off)
    port, extender_port = free_ports(2)
    config = LabConfig(
        FORMAT_VERSION,
        plan.kubernetes,
        gates,
        plan.kubelets,
        plan.scan_interval,
        port=port,
        extender_port=extender_port if plan.extender else 0,
        profiles=plan.profiles,
        usage_interval=plan.usage_interval if plan.kubelets and not plan.image else 0.0,
        image="image.tar" if plan.image else "",
        containerd_2=plan.containerd_2,
        nvidia_layout=plan.nvidia_layout,
        nvidia_tools=str(plan.nvidia_tools.resolve()) if plan.nvidia_tools else "",
    )
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)  # it holds keys
    with (folder / MARKER).open("xb") as marker:
        marker.write(encode(config))
    return folder
