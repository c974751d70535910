"""A lab's directory and configuration, and the means to run programs in the lab."""

import json
import os
import socket
import subprocess
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from gpuherd.lab.api_client import ApiClient
from gpuherd.lab.binaries import Binaries
from gpuherd.lab.linux import enter_network
from gpuherd.lab.pki import Authority
from gpuherd.lab.process import Process, wait_until
from gpuherd.lab.teardown import MARKER
from gpuherd.lab.vendors.nvidia.layouts import DEFAULT_LAYOUT
from gpuherd.util.codec import Record, decode
from gpuherd.util.errors import HerdError
from gpuherd.util.subprocess import python_command

T = TypeVar("T")

FORMAT_VERSION = 1
NAMESPACE = "gpuherd"
# Inside the lab's network the API server holds the `kubernetes` Service's address: no kube-proxy is needed.
SERVICE_ADDRESS = "10.96.0.1"
SIMULATED_ROOT = "/var/lib/simulated"  # on each node: what an agent's pod takes for the node's root
KUBELET_DROP_INS = "/var/lib/kubelet/config.d"
# With profiles a loop keeps each kubelet running, as systemd would.
RESTART_KUBELET = (
    "pid=$(cat /run/kubelet.pid); kill -KILL $pid; while kill -0 $pid 2>/dev/null; do sleep 0.1; done"
)
KUBELET_TIMEOUT = 30
DRA_GATES: tuple[str, ...] = (
    "DRAConsumableCapacity",
    "DRADeviceTaints",
    "DRAExtendedResource",
    "DRAPartitionableDevices",
    "ResourceHealthStatus",
)


class LabConfig(Record, frozen=True):
    """A lab's settings, which are stored in its directory for later commands."""

    version: int
    kubernetes: str
    gates: tuple[str, ...]
    kubelets: bool  # with them, the lab has a network namespace of its own
    scan_interval: float  # seconds between an agent's scans
    port: int  # the API server's, on the machine's loopback
    extender_port: int = 0  # where the scheduler calls the extender; 0 if it does not
    profiles: bool = False  # whether PerformanceProfiles are applied
    usage_interval: float = 0.0  # if given, the programs serve their metrics, and `top` finds the agents
    image: str = ""  # an archive that each node loads; with one, the programs do not run as processes
    memory_limits: bool = False  # whether the nodes have cgroups v2 and a driver of NVIDIA's with limits
    nvidia_layout: str = DEFAULT_LAYOUT
    nvidia_tools: str = ""  # a directory with real programs of NVIDIA's, to use in place of the stand-ins
    containerd_2: bool = False
    hami: bool = False  # whether the scheduler and the webhook act as with the chart's `scheduler.hami`


class LabDirectory:
    """Opens an existing lab's directory, and runs processes, kubectl and Helm against that lab."""

    def __init__(self, directory: Path) -> None:
        self.dir = directory
        self.config = decode((directory / MARKER).read_bytes(), LabConfig)
        self.binaries = Binaries(self.config.kubernetes, containerd_2=self.config.containerd_2)
        self.kubeconfig = directory / "kubeconfig"
        self.audit_log = directory / "logs" / "audit.log"
        self.server = f"https://127.0.0.1:{self.config.port}"
        self.inner_server = f"https://{SERVICE_ADDRESS}" if self.config.kubelets else self.server
        self.gates_flag = "--feature-gates=" + ",".join(f"{gate}=true" for gate in self.config.gates)
        self.program = python_command("gpuherd")  # what agents and controllers are started with
        # Not the caller's environment: its proxies and its kubeconfig must not affect the lab.
        self.env = {"PATH": self.binaries.path, "HOME": str(directory), "LANG": "C.UTF-8"}
        self.env |= {name: os.environ[name] for name in ("GOGC",) if name in os.environ}

    @cached_property
    def authority(self) -> Authority:
        return Authority(self.dir / "pki")

    @cached_property
    def _api(self) -> ApiClient:
        return ApiClient(self.config.port, self.authority.certificate, self.dir / "pki/admin.pem")

    def process(self, name: str) -> Process:
        return Process(self.dir, name)

    def in_network(self, *command: str) -> list[str]:
        """Returns a command line that runs `command` in the lab's network namespace, if it has one."""
        if not self.config.kubelets:
            return list(command)
        gateway = self.process("gateway")
        gateway.check()
        return ["nsenter", f"--net=/proc/{gateway.pid}/ns/net", *command]

    def listen(self) -> socket.socket:
        """Returns a socket on a free port of the API server's address in the lab's network.

        The socket is for a relay in front of the API server.
        """

        def inside() -> socket.socket:
            gateway = self.process("gateway")
            if not (pid := gateway.pid):
                raise HerdError("the lab has no network of its own")
            enter_network(pid)
            return socket.create_server((SERVICE_ADDRESS, 0))

        with ThreadPoolExecutor(1) as thread:  # the thread ends; its socket stays in that network
            return thread.submit(inside).result()

    def start(self, name: str, *command: str) -> None:
        self.process(name).start(self.in_network(*command), self.env, self.dir)

    def wait(self, what: str, check: Callable[[], T | None], needs: Iterable[str]) -> T:
        """Polls until `check` returns something true. Raises HerdError if a process in `needs` ends."""

        def attempt() -> T | None:
            for name in needs:
                self.process(name).check()
            return check()

        return wait_until(what, attempt)

    def run(self, command: list[str], stdin: str = "") -> str:
        """Runs a command in the lab's environment, and returns its output. Raises HerdError on failure."""
        try:
            done = subprocess.run(
                command, input=stdin, capture_output=True, text=True, env=self.env, timeout=180
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise HerdError(str(error)) from error
        if done.returncode:
            raise HerdError(f"{command[0]}: {done.stderr.strip() or f'exit code {done.returncode}'}")
        return done.stdout

    def succeeds(self, command: list[str]) -> bool:
        try:
            self.run(command)
        except HerdError:
            return False
        return True

    def kubectl_command(self, *arguments: str) -> list[str]:
        return ["kubectl", f"--kubeconfig={self.kubeconfig}", *arguments]

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return self.run(self.kubectl_command(*arguments), stdin)

    def helm(self, *arguments: str, stdin: str = "") -> str:
        return self.run(["helm", f"--kubeconfig={self.kubeconfig}", *arguments], stdin)

    def apply(self, *objects: dict[str, Any]) -> None:
        """Applies the objects server-side, and overrides any conflict."""
        with suppress(HerdError):  # as in `get`
            if all(map(self._api.apply, objects)):
                return
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.kubectl("apply", "--server-side", "--force-conflicts", "--filename=-", stdin=listed)

    def get(self, *arguments: str) -> Any:
        """Returns what `kubectl get -o json` prints, decoded.

        If `ApiClient` fails, kubectl itself is run, since it can wait out a 429, for example.
        """
        with suppress(HerdError):
            if obj := self._api.get(*arguments):
                return obj
        return json.loads(self.kubectl("get", "--output=json", *arguments))

    def token(self, account: str, *options: str) -> str:
        """Returns a new token for a service account in gpuherd's namespace."""
        return self.kubectl(
            "create", "token", account, f"--namespace={NAMESPACE}", "--duration=2160h", *options
        ).strip()
