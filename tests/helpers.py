import json
import subprocess
import sys
from pathlib import Path

from gpuherd.host.discovery import Discovery
from gpuherd.model.claims import ClaimId, Grant, PreparedClaim
from gpuherd.model.gpu import Gpu, gpu_name

ROOT = Path(__file__).parent.parent
GPUHERD = [sys.executable, "-m", "gpuherd"]
GIB = 2**30


def run(*arguments, **options):
    return subprocess.run([*GPUHERD, *map(str, arguments)], capture_output=True, text=True, **options)


def run_json(*arguments, **options):
    done = run(*arguments, "-o", "json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def scan(machine, **options):
    """The machine's GPUs by name, and its problems."""
    inventory = Discovery(machine.tree.root, **options).scan().with_memory({})
    return {gpu.name: gpu for gpu in inventory.gpus}, inventory.problems


def gpu(bus=3, **facts):
    address = f"0000:{bus:02x}:00.0"
    usual = {"name": gpu_name(address), "pci_address": address, "memory_bytes": 16 * GIB}
    return Gpu(**usual | {"vendor": "intel", "pci_id": "8086:56c0", "kernel_driver": "i915"} | facts)


def claim(name, *grants, **more):
    return PreparedClaim(ClaimId(uid=f"uid-{name}", namespace="team", name=name), grants, **more)


def grant(bus=3, request="gpu", admin=False, **amounts):
    return Grant(request, gpu(bus).name, amounts and {"shares": 1, **amounts}, admin)
