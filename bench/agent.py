"""Measures one agent in the lab: its memory, and what it costs at rest.

The node has eight simulated GPUs of all three vendors, and 16 pods hold half of one each, in each mode.
Its processor, kernel and system are this machine's, and a NodeFeatureRule is in force. In mode DRA, a
PerformanceProfile has handed its CPUs over.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from gpuherd.cli.output import complain, print_table
from gpuherd.lab import demo
from gpuherd.lab.cards import a100, flex_170, mi210
from gpuherd.lab.image import IMAGE
from gpuherd.lab.lab import Lab, Plan
from gpuherd.lab.node import LabNode
from gpuherd.lab.process import wait_until
from gpuherd.model.quantity import Quantity

EXAMPLE_RULE = Path(__file__).parent.parent / "examples/node-feature-rule.yaml"
OF_THIS_MACHINE = (
    "/proc/cpuinfo",
    "/proc/config.gz",
    "/proc/modules",
    "/proc/sys/kernel/osrelease",
    "/etc/os-release",
)
RESOURCES = {"intel": "gpu.intel.com/i915", "nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu"}
CARDS = {
    "intel": [flex_170(f"0000:0{bus}:00.0") for bus in (3, 4)],
    "nvidia": [a100(f"0000:1{bus}:00.0", "switch") for bus in range(4)],
    "amd": [mi210(f"0000:6{bus}:00.0") for bus in range(2)],
}


def megabytes(pid: int, field: str) -> float:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    """Its own time and its children's."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def nvml_peak() -> float:
    """Of the process that waits for NVML's events. This runs one lab at a time."""
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if b"\0gpuherd.host.nvml_watch_child\0" in command.read_bytes():
                return megabytes(int(command.parent.name), "VmHWM")
    raise SystemExit("The agent is not watching NVML.")


def reader_peak(node: LabNode) -> float:
    """Of the process that reads the features, run as the agent runs it."""
    script = "import runpy; runpy.run_module('gpuherd.host.features.child', run_name='__main__'); "
    script += "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0], file=sys.stderr)"
    command = [sys.executable, "-c", f"import sys; {script}", str(node.root), node.name, ""]
    return int(subprocess.run(command, input=b"{}", capture_output=True, check=True).stderr) * 1024 / 1e6


def label(lab: Lab, node: LabNode) -> None:
    for path in filter(Path.exists, map(Path, OF_THIS_MACHINE)):
        node.machine.tree.write(str(path.parent))
        node.machine.tree.local(str(path)).write_bytes(path.read_bytes())
    lab.kubectl("apply", f"--filename={EXAMPLE_RULE}")
    wait_until("the rule's label", lambda: "example.com/gpus" in lab.get("node/bench")["metadata"]["labels"])


def hand_over(lab: Lab) -> None:
    example = EXAMPLE_RULE.with_name("performance-profile.yaml").read_text()
    lab.kubectl("apply", "--filename=-", stdin=example.replace("nvidia", "bench"))
    lab.kubectl("wait", "performanceprofiles", "--all", "--for=condition=Available", "--timeout=120s")


def agent_requests(lab: Lab) -> set[str]:
    entries = map(json.loads, lab.audit_log.read_text().split("\n")[:-1])
    return {entry["auditID"] for entry in entries if entry["user"]["username"].endswith("gpuherd-agent")}


def run_claims(lab: Lab) -> None:
    halves = [
        demo.Request(f"{vendor}-{number}-{half}", vendor, Quantity((card.memory or 0) // 2))
        for vendor, cards in CARDS.items()
        for number, card in enumerate(cards)
        for half in "ab"
    ]
    demo.run_pods(lab, halves)


def run_fractions(lab: Lab) -> None:
    for vendor, cards in CARDS.items():
        limits = {RESOURCES[vendor]: 1, "gpuherd.io/millicores": 500}
        spec = {"containers": [{"name": "main", "image": IMAGE, "resources": {"limits": limits}}]}
        names = (f"{vendor}-{number}" for number in range(2 * len(cards)))
        lab.apply(
            *({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec} for name in names)
        )
    lab.kubectl("wait", "pods", "--all", "--for=condition=Ready", "--timeout=120s")


def seconds_to_register(node: LabNode) -> float:
    """From a restarted kubelet's socket to the last resource's list of slots."""
    since = len(node.agent.log.read_text())
    node.kubelet.stop(signal.SIGTERM)
    node.start_kubelet()

    def times() -> list[str] | None:
        found = re.findall(r"(?m)^(\S+ \S+) INFO registered \S+/", node.agent.log.read_text()[since:])
        return found if len(found) == len(CARDS) else None

    last = datetime.fromisoformat(wait_until("the agent to register", times)[-1]).astimezone()
    return last.timestamp() - (node.root / "var/lib/kubelet/device-plugins/kubelet.sock").stat().st_ctime


def measure(lab: Lab, rest: float, fractional: bool) -> list[str]:
    node = lab.node("bench")
    label(lab, node)
    if lab.config.profiles:
        hand_over(lab)
    run_fractions(lab) if fractional else run_claims(lab)
    complain(f"Letting the agent rest for {rest:g} s")
    time.sleep(2)  # for its last report
    agent, controller = node.agent.pid, lab.process("controller").pid
    requests, cpu = agent_requests(lab), cpu_seconds(agent)
    time.sleep(rest)
    stored = json.dumps(lab.get("herdnode/bench", "--show-managed-fields"), separators=(",", ":"))
    return [
        f"{megabytes(agent, 'VmHWM'):.1f} MB",
        f"{nvml_peak():.1f} MB",
        f"{reader_peak(node):.1f} MB",
        f"{(cpu_seconds(agent) - cpu) / rest:.2%} of a core",
        str(len(agent_requests(lab) - requests)),
        f"{len(stored) / 1000:.2f} KB",
        f"{megabytes(controller, 'VmHWM'):.1f} MB",
        f"{seconds_to_register(node):.2f} s" if fractional else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rest", type=float, default=60, help="seconds to watch the agent at rest")
    rest = parser.parse_args().rest
    plan = Plan(nodes={"bench": [card for cards in CARDS.values() for card in cards]})
    plans = {"DRA": replace(plan, profiles=plan.kubelets)}
    if plan.kubelets:
        plans["FRACTIONAL"] = replace(plan, pool={"mode": "DevicePlugin", "fractional": True}, extender=True)
    else:
        complain("Without root no claim is prepared, so the agent will be a little smaller than in use.")
    results = []
    for one in plans.values():
        with (
            tempfile.TemporaryDirectory() as folder,
            Lab.temporary(Path(folder, "lab"), one, complain) as lab,
        ):
            results.append(measure(lab, rest, one.extender))
    targets = {
        "Agent memory, peak": "64 MB",
        "NVML's process, peak (simulated NVML)": "",
        "The features' reader, which runs once a minute": "",
        "Agent CPU at rest": "",
        f"Agent requests in {rest:g} s at rest": "4 an hour",
        "HerdNode as JSON": "12 KB",
        "Controller memory, peak, one node": "",
        "Registering with a restarted kubelet": "0.5 s",
    }
    print_table([("MEASURE", *plans, "TARGET"), *zip(targets, *results, targets.values(), strict=True)])


if __name__ == "__main__":
    main()
