"""The demo's pods: an ordinary pod, then for each vendor one with a whole GPU and two with halves."""

from dataclasses import dataclass
from typing import Any

from gpuherd.apis.k8s.resource import API_VERSION, DRIVER
from gpuherd.lab.gpu_models import DEFAULT_NODES
from gpuherd.lab.image import IMAGE
from gpuherd.lab.lab import Lab
from gpuherd.util.errors import HerdError
from gpuherd.util.quantity import Quantity

_LIST_DEVICES = "echo $(find /dev -type c | grep -E '^/dev/(dri|kfd|nvidia)' | sort); sleep 1d"


@dataclass(frozen=True)
class DemoRequest:
    """A pod of the demo, and the GPU that its claim asks for."""

    pod: str
    vendor: str
    memory: Quantity | None  # None asks for a whole GPU


@dataclass(frozen=True)
class DemoResult:
    """The GPU that a pod of the demo got, and the device nodes that its container sees."""

    request: DemoRequest
    node: str
    gpu: str
    sees: list[str] | None  # None where no container runs


def run_ordinary_pod(lab: Lab) -> str:
    """Runs a pod that asks for `nvidia.com/gpu: 1`, and then deletes it.

    Returns what the pod printed or, without kubelets, a sentence that names its node.
    """
    container = {"name": "main", "image": IMAGE, "command": ["nvidia-smi", "-L"]}
    limits = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
    spec = {"restartPolicy": "Never", "containers": [container | limits]}
    lab.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ordinary"}, "spec": spec})

    def outcome() -> str | None:
        pod = lab.get("pod/ordinary")
        if not lab.config.kubelets:
            node = pod["spec"].get("nodeName")
            return f"It was placed on node {node}." if node else None
        return lab.kubectl("logs", "ordinary") if pod["status"]["phase"] in ("Succeeded", "Failed") else None

    result = lab.wait("the ordinary pod", outcome, needs=["kube-scheduler"])
    lab.kubectl("delete", "pod", "ordinary", "--force")
    lab.wait("its GPU to be free", lambda: not lab.get("resourceclaims")["items"], needs=[])
    return result.strip()


def requests() -> list[DemoRequest]:
    """Returns the demo's requests: for each vendor, one whole GPU and two halves."""
    wanted = []
    for vendor, cards in DEFAULT_NODES.items():
        half = Quantity(max(card.memory or 0 for card in cards) // 2)
        wanted += [DemoRequest(f"{vendor}-whole", vendor, None)]
        wanted += [DemoRequest(f"{vendor}-half-{number}", vendor, half) for number in (1, 2)]
    return wanted


def run_pods(lab: Lab, wanted: list[DemoRequest]) -> list[DemoResult]:
    """Creates a pod and a claim for each request, and waits until all run or, without kubelets, are bound."""

    def all_tried() -> bool:
        return all(pod["status"].get("conditions") for pod in lab.get("pods")["items"])

    for request in wanted:  # in a burst, the scheduler of 1.34 can refuse a share that fits
        lab.apply(*_manifests(request))
        lab.wait("the scheduler", all_tried, needs=["kube-scheduler"])

    def all_there() -> bool:
        pods = lab.get("pods")["items"]
        running = all(pod["status"]["phase"] == "Running" for pod in pods)
        return running if lab.config.kubelets else all(pod["spec"].get("nodeName") for pod in pods)

    def devices_seen(pod: str) -> list[str]:
        return lab.wait(f"the output of {pod}", lambda: lab.kubectl("logs", pod).split(), needs=[])

    try:
        lab.wait("the pods", all_there, needs=["kube-scheduler"])
    except HerdError as error:
        warnings = lab.get("events", "--field-selector=type=Warning")["items"]
        raise HerdError(f"{error}: {warnings[-1]['message']}") if warnings else error from None
    claims = {claim["metadata"]["name"]: claim for claim in lab.get("resourceclaims")["items"]}
    outcomes = []
    for request in wanted:
        (result,) = claims[request.pod]["status"]["allocation"]["devices"]["results"]
        sees = devices_seen(request.pod) if lab.config.kubelets else None
        outcomes.append(DemoResult(request, result["pool"], result["device"], sees))
    return outcomes


def ask_for_too_much(lab: Lab) -> str:
    """Submits a pod that fits nowhere while the others run, and returns its name."""
    memory = max(card.memory or 0 for card in DEFAULT_NODES["amd"])
    lab.apply(*_manifests(request := DemoRequest("latecomer", "amd", Quantity(memory // 2))))
    return request.pod


def _manifests(request: DemoRequest) -> list[dict[str, Any]]:
    gpu = f'device.attributes["{DRIVER}"]'
    exactly: dict[str, Any] = {
        "deviceClassName": DRIVER,
        "selectors": [{"cel": {"expression": f'{gpu}.vendor == "{request.vendor}" && !{gpu}.integrated'}}],
    }
    if request.memory:
        exactly["capacity"] = {"requests": {"memory": str(request.memory)}}
    claim = {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}
    container = {"name": "main", "image": IMAGE, "command": ["sh", "-c", _LIST_DEVICES]}
    pod = {
        "resourceClaims": [{"name": "gpu", "resourceClaimName": request.pod}],
        "containers": [container | {"resources": {"claims": [{"name": "gpu"}]}}],
    }
    return [
        {
            "apiVersion": API_VERSION,
            "kind": "ResourceClaim",
            "metadata": {"name": request.pod},
            "spec": claim,
        },
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": request.pod}, "spec": pod},
    ]
