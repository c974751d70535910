"""The demo's last part: a GPU fails, its pod moves, and the GPU comes back."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from gpuherd.apis.k8s.resource import API_VERSION, DRIVER
from gpuherd.lab.image import IMAGE
from gpuherd.lab.lab import Lab

# The quiet time is a minute by default, which nobody wants to watch.
POOL = {"maxShares": 4, "onFault": "Evict", "faultQuietSeconds": 2}
_NODE = "nvidia"


class TimelineEntry(NamedTuple):
    seconds: float  # since the fault
    text: str


def fail_and_recover(lab: Lab, progress: Callable[[str], None]) -> list[TimelineEntry]:
    """Breaks the GPU of a Deployment's pod, repairs it, and returns a timeline of what happened.

    The earlier pods on the NVIDIA node are deleted first.
    """
    progress("Starting a Deployment on an NVIDIA GPU, and breaking that GPU")
    how = "--now" if lab.config.kubelets else "--force"  # only a kubelet ends a graceful deletion
    lab.kubectl("delete", "pods", f"--field-selector=spec.nodeName={_NODE}", how)
    lab.apply(*_manifests())
    first, faulty_gpu = _wait(lab, "the Deployment's pod", lambda: _placed(lab, None))
    began, timeline = time.monotonic(), list[TimelineEntry]()

    def note(text: str) -> None:
        timeline.append(TimelineEntry(time.monotonic() - began, text))

    note(f"pod {first} is on {faulty_gpu}, which now falls off the bus")
    lab.node(_NODE).fault(faulty_gpu, "xid-79")
    (taint,) = _wait(lab, "the taint", lambda: _taints(lab, faulty_gpu))
    note(f"the GPU has the taint {taint['key']}={taint['value']}")
    selector = f"--field-selector=involvedObject.name={first},reason=GpuEviction"
    _wait(lab, "the eviction", lambda: lab.get("events", selector)["items"])
    note(f"pod {first} is evicted")
    second, spare = _wait(lab, "the pod's successor", lambda: _placed(lab, first))
    note(f"pod {second} is on {spare}")
    # Until the agent has also read the GPU's state, the XID alone makes a fault that only a person ends.
    _wait(lab, "the agent to read the GPU", lambda: _can_recover(lab, faulty_gpu))
    progress("Repairing the GPU")
    lab.node(_NODE).mend(faulty_gpu)
    note(f"{faulty_gpu} is repaired")
    _wait(lab, "the recovery", lambda: _taints(lab, faulty_gpu) == [])
    note("after a quiet time its taint is removed, and it is on offer again")
    return timeline


def _wait(lab: Lab, what: str, check: Callable[[], Any]) -> Any:
    return lab.wait(what, check, needs=["controller", f"{_NODE}.agent"])


def _can_recover(lab: Lab, gpu: str) -> bool:
    listed = lab.get(f"herdnode/{_NODE}")["status"]["gpus"]
    return any(
        status["name"] == gpu and "fault" in status and not status["fault"].get("latched")
        for status in listed
    )


def _taints(lab: Lab, gpu: str) -> list[dict[str, str]] | None:
    slices = lab.get("resourceslices", f"--field-selector=spec.nodeName={_NODE}")["items"]
    devices = (device for resource_slice in slices for device in resource_slice["spec"]["devices"])
    return next((device.get("taints", []) for device in devices if device["name"] == gpu), None)


def _placed(lab: Lab, other_than: str | None) -> tuple[str, str] | None:
    """Returns the Deployment's pod and its GPU once the pod runs or, without kubelets, is bound."""
    for pod in lab.get("pods", "--selector=app=trainer")["items"]:
        there = pod["status"]["phase"] == "Running" if lab.config.kubelets else pod["spec"].get("nodeName")
        if there and pod["metadata"]["name"] != other_than:
            claim = lab.get("resourceclaim", pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"])
            return pod["metadata"]["name"], claim["status"]["allocation"]["devices"]["results"][0]["device"]
    return None


def _manifests() -> list[dict[str, Any]]:
    named, labels = {"name": "trainer"}, {"app": "trainer"}
    claim = {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": DRIVER}}]}}
    pod = {
        "nodeSelector": {"kubernetes.io/hostname": _NODE},
        "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "trainer"}],
        "containers": [{"name": "main", "image": IMAGE, "resources": {"claims": [{"name": "gpu"}]}}],
    }
    deployment = {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    return [
        {
            "apiVersion": API_VERSION,
            "kind": "ResourceClaimTemplate",
            "metadata": named,
            "spec": {"spec": claim},
        },
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": named, "spec": deployment},
    ]
