"""What setting a memory limit adds to a container's start: the whole run of the runtime's hook.

The hook is taken from a real pod's CDI spec, and run on its node against the real agent. Each run is for a
new cgroup in that pod, and has to set both the pod's limit and its own. NVML is simulated.
"""

import json
import sys
from collections.abc import Iterator

from bench.figures import Figure, longest
from bench.labs import NODE, temporary_lab
from bench.options import Options
from bench.processes import children, peak_megabytes, pid_of
from gpuherd.cli.output import print_error
from gpuherd.lab import demo
from gpuherd.lab.gpu_models import GIB, a100
from gpuherd.lab.lab import LabSpec
from gpuherd.util.quantity import Quantity

RUNS = 50
# Runs on the node, with the hook, the simulated root of its cgroups, and the number of runs.
_TIMER = """
import json, pathlib, subprocess, sys, time
hook, root, runs = json.loads(sys.argv[1]), pathlib.Path(sys.argv[2]), int(sys.argv[3])
record = root / "nvidia-limits"
pod = root / record.read_text().splitlines()[-1].split()[1].lstrip("/")
arguments = [*hook["args"][:-1], hook["args"][-1].partition("=")[0] + "=1048576"]
for run in range(runs):
    (cgroup := pod / f"container-{run}").mkdir()
    process = subprocess.Popen(["sleep", "60"])
    (cgroup / "cgroup.procs").write_text(str(process.pid))
    record.write_text("")
    began = time.perf_counter()
    state = json.dumps({"pid": process.pid})
    subprocess.run(arguments, executable=hook["path"], input=state, text=True, check=True)
    print(1000 * (time.perf_counter() - began))
    assert len(record.read_text().splitlines()) == 2
    process.kill()
    process.wait()
    cgroup.rmdir()
"""


def measure(_: Options) -> Iterator[Figure]:
    pool = {"mode": "DRA", "maxShares": 4, "enforcement": "Required"}
    plan = LabSpec({NODE: [a100("0000:07:00.0")]}, pool=pool, memory_limits=True)
    if not plan.kubelets:
        print_error("Without root no container starts, so there is nothing to measure.")
        return
    with temporary_lab(plan) as lab:
        node = lab.node(NODE)
        demo.run_pods(lab, [demo.DemoRequest("limited", "nvidia", Quantity(GIB))])
        (spec,) = node.root.glob("run/cdi/*.json")
        edits = json.loads(spec.read_text())["devices"][0]["containerEdits"]
        (hook,) = (hook for hook in edits["hooks"] if hook["hookName"] == "createRuntime")
        timer = sys.executable, "-c", _TIMER, json.dumps(hook), str(node.root / "sys/fs/cgroup"), str(RUNS)
        times = list(map(float, lab.run(node.inside(*timer)).split()))
        yield longest("Setting a container's memory limit", times, "ms", at_most=50)
        (nvml,) = children(pid_of(node.agent), "gpuherd.vendors.nvidia.nvml_limits_child")
        yield Figure("NVML's process for limits, peak", peak_megabytes(nvml), "MB", note="NVML is simulated")
