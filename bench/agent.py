"""Measures one agent in the lab: its memory, and what it costs at rest.

The node has eight simulated GPUs of all three vendors, and 16 pods hold half of one each.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpuherd.cli.output import complain, print_table
from gpuherd.lab import demo
from gpuherd.lab.cards import a100, flex_170, mi210
from gpuherd.lab.lab import Lab, Plan
from gpuherd.lab.nvidia import LIBRARIES
from gpuherd.model.quantity import Quantity

TARGET_MB = 56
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


def nvml_peak(library: Path) -> float:
    """The child lives for a moment only, so it is run once more and reports its own peak."""
    script = (
        "import sys; from gpuherd.host.nvml_child import main; main(sys.argv[1]);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", script, library], capture_output=True, check=True)
    return int(done.stderr) * 1024 / 1e6


def agent_requests(lab: Lab) -> set[str]:
    entries = map(json.loads, lab.audit_log.read_text().split("\n")[:-1])
    return {entry["auditID"] for entry in entries if entry["user"]["username"].endswith("gpuherd-agent")}


def measure(lab: Lab, rest: float) -> list[tuple[str, str, str]]:
    node = lab.node("bench")
    halves = [
        demo.Request(f"{vendor}-{number}-{half}", vendor, Quantity((card.memory or 0) // 2))
        for vendor, cards in CARDS.items()
        for number, card in enumerate(cards)
        for half in "ab"
    ]
    demo.run_pods(lab, halves)
    complain(f"Letting the agent rest for {rest:g} s")
    agent, controller = node.agent.pid, lab.process("controller").pid
    requests, cpu = agent_requests(lab), cpu_seconds(agent)
    time.sleep(rest)
    peak = megabytes(agent, "VmHWM")
    stored = json.dumps(lab.get("herdnode/bench", "--show-managed-fields"), separators=(",", ":"))
    return [
        ("Agent memory, resident", f"{megabytes(agent, 'VmRSS'):.1f} MB", ""),
        (
            "Agent memory, peak",
            f"{peak:.1f} MB",
            f"{TARGET_MB} MB: {'met' if peak <= TARGET_MB else 'MISSED'}",
        ),
        (
            "NVML's process, peak (simulated NVML)",
            f"{nvml_peak(node.root / LIBRARIES / 'libnvidia-ml.so.1'):.1f} MB",
            "",
        ),
        ("Agent CPU at rest", f"{(cpu_seconds(agent) - cpu) / rest:.2%} of a core", ""),
        (f"Agent requests in {rest:g} s at rest", str(len(agent_requests(lab) - requests)), "4 an hour"),
        ("HerdNode as JSON", f"{len(stored) / 1000:.1f} KB", "12 KB"),
        ("Controller memory, peak, one node", f"{megabytes(controller, 'VmHWM'):.1f} MB", ""),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rest", type=float, default=60, help="seconds to watch the agent at rest")
    rest = parser.parse_args().rest
    plan = Plan(nodes={"bench": [card for cards in CARDS.values() for card in cards]})
    if not plan.kubelets:
        complain("Without root no claim is prepared, so the agent will be a little smaller than in use.")
    with tempfile.TemporaryDirectory() as folder, Lab.temporary(Path(folder, "lab"), plan, complain) as lab:
        print_table([("MEASURE", "RESULT", "TARGET"), *measure(lab, rest)])


if __name__ == "__main__":
    main()
