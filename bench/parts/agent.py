"""One agent in the lab: its memory, and what it costs at rest.

The node has eight simulated GPUs of all three vendors, and 16 pods hold half of one each, in each mode.
Its processor, kernel and system are this machine's, and a NodeFeatureRule is in force. In mode DRA, a
PerformanceProfile has handed its CPUs over. Each pod has a simulated process, and the metrics are scraped.
In a third run, the simulated drivers can limit memory, so each pod is held to its half.
"""

import asyncio
import re
import signal
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from bench.audit import Audit
from bench.figures import Figure
from bench.labs import EXAMPLES, FRACTIONAL, MIXED_CARDS, NODE, ONE_NODE, stored_kilobytes, temporary_lab
from bench.options import Options
from bench.process_tree import ProcessTree
from bench.processes import peak_megabytes, pid_of
from gpuherd.accounting.client.read import read_gpus
from gpuherd.apis.gpuherd.names import HEALTH_PORT
from gpuherd.cli.output import print_error
from gpuherd.kube.credentials import Credentials
from gpuherd.lab import demo
from gpuherd.lab.image import IMAGE
from gpuherd.lab.lab import Lab, LabSpec
from gpuherd.lab.node import LabNode
from gpuherd.lab.process import wait_until
from gpuherd.util.quantity import Quantity

COPIED_HOST_FILES = (
    "/proc/cpuinfo",
    "/proc/config.gz",
    "/proc/modules",
    "/proc/sys/kernel/osrelease",
    "/etc/os-release",
)
_LEAST_REST = 300.0  # includes the agent's rarest regular work, the renewal of NVML's answer
_START_SECONDS = 15.0
VENDORS = {"gpu.intel.com/i915": "intel", "nvidia.com/gpu": "nvidia", "amd.com/gpu": "amd"}


def label(lab: Lab, node: LabNode) -> None:
    for path in filter(Path.exists, map(Path, COPIED_HOST_FILES)):
        node.machine.fs.write(str(path.parent))
        node.machine.fs.local(str(path)).write_bytes(path.read_bytes())
    lab.kubectl("apply", f"--filename={EXAMPLES / 'node-feature-rule.yaml'}")
    wait_until(
        "the rule's label", lambda: "example.com/gpus" in lab.get(f"node/{NODE}")["metadata"]["labels"]
    )


def apply_profile(lab: Lab) -> None:
    example = (EXAMPLES / "performance-profile.yaml").read_text()
    lab.kubectl("apply", "--filename=-", stdin=example.replace("nvidia", NODE))
    lab.kubectl("wait", "performanceprofiles", "--all", "--for=condition=Available", "--timeout=120s")


def run_claims(lab: Lab) -> None:
    halves = [
        demo.DemoRequest(f"{vendor}-{number}-{half}", vendor, Quantity((card.memory or 0) // 2))
        for resource, vendor in VENDORS.items()
        for number, card in enumerate(MIXED_CARDS[resource])
        for half in "ab"
    ]
    demo.run_pods(lab, halves)


def run_fractions(lab: Lab) -> None:
    for resource, vendor in VENDORS.items():
        limits = {resource: 1, "gpuherd.io/millicores": 500, "gpuherd.io/memory": "1Gi"}
        spec = {"containers": [{"name": "main", "image": IMAGE, "resources": {"limits": limits}}]}
        names = (f"{vendor}-{number}" for number in range(2 * len(MIXED_CARDS[resource])))
        lab.apply(
            *({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec} for name in names)
        )
    lab.kubectl("wait", "pods", "--all", "--for=condition=Ready", "--timeout=120s")


def start_gpu_processes(lab: Lab, node: LabNode) -> None:
    uids = {pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in lab.get("pods", "-A")["items"]}
    for gpu in asyncio.run(read_gpus(Credentials.find(str(lab.kubeconfig)))):
        for pod in gpu.pods:
            node.use(uids[pod.partition("/")[2]], gpu.name, 2**30, 0.3)
    scrape = lab.in_network("busybox", "wget", "-qO-", f"http://{node.address}:{HEALTH_PORT}/metrics")
    wait_until("16 pods' figures", lambda: lab.run(scrape).count("\ngpuherd_pod_gpu_busy_seconds") == 16)


def seconds_to_register(node: LabNode) -> float:
    """Restarts the kubelet, and returns the time from its new socket to the last registration."""
    since = len(node.agent.log.read_text())
    node.kubelet.stop(signal.SIGTERM)
    node.start_kubelet()

    def times() -> list[str] | None:
        registered = re.findall(r"(?m)^(\S+ \S+) INFO registered \S+/", node.agent.log.read_text()[since:])
        return registered if len(registered) == len(VENDORS) else None

    last = datetime.fromisoformat(wait_until("the agent to register", times)[-1]).astimezone()
    return last.timestamp() - (node.root / "var/lib/kubelet/device-plugins/kubelet.sock").stat().st_ctime


def peak_of_a_start(node: LabNode) -> float:
    """Restarts the agent, and returns the peak memory while it first asks NVML and nvidia-ctk, in MB."""
    node.agent.stop(signal.SIGTERM)
    node.start_agent()
    tree = ProcessTree(wait_until("the agent's process", lambda: node.agent.pid))
    tree.follow(_START_SECONDS)
    return tree.peak_megabytes


def one_mode(lab: Lab, mode: str, rest: float) -> Iterator[Figure]:
    node, fractional = lab.node(NODE), bool(lab.config.extender_port)
    label(lab, node)
    if lab.config.profiles:
        apply_profile(lab)
    run_fractions(lab) if fractional else run_claims(lab)
    if lab.config.kubelets:
        start_gpu_processes(lab, node)
    rest = max(rest, _LEAST_REST)
    print_error(f"Letting the agent rest for {rest:g} s")
    time.sleep(2)  # for its last report
    agent, audit = pid_of(node.agent), Audit(lab)
    main_peak, tree = peak_megabytes(agent), ProcessTree(agent)
    began, before = time.monotonic(), tree.cpu_seconds()
    tree.follow(rest)
    cpu = 100 * (tree.cpu_seconds() - before) / (time.monotonic() - began)
    memory, note = tree.peak_megabytes, f"it started {tree.started} processes in {rest:g} s"
    yield Figure(f"{mode}: memory of all the agent's processes, peak", memory, "MB", at_most=70, note=note)
    yield Figure(f"{mode}: memory of its main process, peak", max(main_peak, peak_megabytes(agent)), "MB")
    yield Figure(f"{mode}: CPU of all its processes at rest", cpu, "% of a core", at_most=0.7)
    yield Figure(f"{mode}: requests at rest", len(audit.of("agent")), note=f"in {rest:g} s")
    yield Figure(f"{mode}: HerdNode as JSON", stored_kilobytes(lab, f"herdnode/{NODE}"), "KB", at_most=12)
    if fractional:
        yield Figure(f"{mode}: registering with a new kubelet", seconds_to_register(node), "s", at_most=0.5)
    note = "with the lab's nvidia-ctk, which is a Python program"
    yield Figure(f"{mode}: memory of all its processes as it starts", peak_of_a_start(node), "MB", note=note)


def measure(options: Options) -> Iterator[Figure]:
    plan = LabSpec(ONE_NODE, pool={"mode": "DRA", "maxShares": 4}, usage_interval=10.0)
    plans = {"DRA": replace(plan, profiles=plan.kubelets)}
    if plan.kubelets:
        plans["Fractional"] = replace(plan, pool=FRACTIONAL | {"maxShares": 4}, extender=True)
        plans["DRA with memory limits"] = replace(plans["DRA"], memory_limits=True)
    else:
        print_error("Without root no claim is prepared, so the agent will be a little smaller than in use.")
    for mode, lab_spec in plans.items():
        with temporary_lab(lab_spec) as lab:
            yield from one_mode(lab, mode, options.rest)
