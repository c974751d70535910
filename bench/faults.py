"""Measures the time from a fault in the simulated hardware to its taint, and to the request to evict.

Both ends are taken from the API server's audit log, on the same clock as the fault.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import Any

from gpuherd.cli.output import complain, print_table
from gpuherd.lab.cards import a100, flex_170, mi210
from gpuherd.lab.image import IMAGE
from gpuherd.lab.lab import Lab, Plan
from gpuherd.lab.process import wait_until
from gpuherd.lab.site import python
from gpuherd.model.dra import API_VERSION, DRIVER
from gpuherd.model.gpu import gpu_name

CARDS = {
    "gpu.intel.com/i915": [flex_170(f"0000:0{bus}:00.0") for bus in (3, 4)],
    "nvidia.com/gpu": [a100(f"0000:1{bus}:00.0") for bus in range(4)],
    "amd.com/gpu": [mi210(f"0000:6{bus}:00.0") for bus in range(2)],
}
FAULTS = {
    "xid-79": "nvidia.com/gpu",
    "remap-failed": "nvidia.com/gpu",
    "ras-uncorrected": "amd.com/gpu",
    "pcie-fatal": "gpu.intel.com/i915",
    "lost": "amd.com/gpu",
}
MODES: dict[str, dict[str, Any]] = {
    "DRA": {},
    "DRA, gate off": {"dra_gates": False},
    "Plain": {"pool": {"mode": "DevicePlugin"}},
    "Fractional": {"pool": {"mode": "DevicePlugin", "fractional": True}, "extender": True},
}


def start_pod(lab: Lab, name: str, resource: str, with_claim: bool) -> str:
    """Returns its GPU."""
    container: dict[str, Any] = {"name": "main", "image": IMAGE, "resources": {"limits": {resource: 1}}}
    spec: dict[str, Any] = {"containers": [container]}
    if with_claim:
        card = CARDS[resource][0]
        at = f'device.attributes["resource.kubernetes.io"].pciBusID == "{card.address}"'
        request = {
            "name": "gpu",
            "exactly": {"deviceClassName": DRIVER, "selectors": [{"cel": {"expression": at}}]},
        }
        claim = {"devices": {"requests": [request]}}
        lab.apply(
            {"apiVersion": API_VERSION, "kind": "ResourceClaim", "metadata": {"name": name}, "spec": claim}
        )
        container["resources"] = {"claims": [{"name": "gpu"}]}
        spec["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
    lab.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    lab.kubectl("wait", f"pod/{name}", "--for=condition=Ready", "--timeout=120s")
    if with_claim:
        return gpu_name(card.address)
    uid = lab.get(f"pod/{name}")["metadata"]["uid"]

    def record() -> Any:
        placements = lab.get("herdnode/bench")["status"]["devicePlugin"].get("placements", ())
        return next((one for one in placements if one["uid"] == uid), None)

    return str(wait_until("the pod's GPU", record)["containers"]["main"][0]["gpu"])


def one_fault(lab: Lab, name: str, kind: str, with_claim: bool) -> tuple[float, float]:
    node, gpu = lab.node("bench"), start_pod(lab, name, FAULTS[kind], with_claim)
    time.sleep(1 + random.random())  # for the last report, and to fall anywhere between two polls
    with lab.audit_log.open() as log:
        log.seek(0, 2)
        began, text = time.time(), ""
        node.fault(gpu, kind)

        def entries() -> list[Any] | None:
            nonlocal text
            text += log.read()
            return (
                list(map(json.loads, text.split("\n")[:-1]))
                if "eviction" in text.rpartition("\n")[0]
                else None
            )

        logged = wait_until("the eviction", entries)

    def seconds_to(wanted: str, field: str) -> float:
        entry = next(
            one for one in logged if one["verb"] in ("patch", "create") and wanted in one["requestURI"]
        )
        return datetime.fromisoformat(entry[field]).timestamp() - began

    # In mode DevicePlugin the kubelet is told first, and then the report brings the taint to the extender.
    taint = seconds_to("/resourceslices/" if with_claim else "/herdnodes/", "stageTimestamp")
    eviction = seconds_to("/eviction", "requestReceivedTimestamp")
    node.mend(gpu)
    clear = ["gpuherd", "clear", "bench", f"--kubeconfig={lab.kubeconfig}"]
    wait_until("the fault to be cleared", lambda: lab.succeeds(python(*clear)))
    return taint, eviction


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds", type=int, default=2, help="how often each kind of fault is tried in each mode"
    )
    rounds, rows = parser.parse_args().rounds, []
    for mode, options in MODES.items():
        options["pool"] = {"onFault": "Evict", **options.get("pool", {})}
        plan = Plan(nodes={"bench": [card for cards in CARDS.values() for card in cards]}, **options)
        if not plan.kubelets:
            raise SystemExit("This needs root, for a kubelet.")
        with (
            tempfile.TemporaryDirectory() as folder,
            Lab.temporary(Path(folder, "lab"), plan, complain) as lab,
        ):
            # One fault after another would soon wait its turn.
            lab.kubectl(
                "patch", "gpubreaker/default", "--type=merge", '--patch={"spec": {"gpusPerMinute": 100}}'
            )
            kinds = enumerate([*FAULTS] * rounds)
            times = [one_fault(lab, f"pod{number}", kind, mode.startswith("DRA")) for number, kind in kinds]
        cells = (
            f"{statistics.median(column):.2f} s, {max(column):.2f} s" for column in zip(*times, strict=True)
        )
        rows.append((mode, *cells))
    print_table(
        [("MODE", "TO THE TAINT: MEDIAN, LONGEST", "TO THE EVICTION"), *rows, ("Target", "2 s", "3 s")]
    )


if __name__ == "__main__":
    main()
