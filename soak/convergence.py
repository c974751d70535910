"""The states that the cluster must reach in time. Each check yields what is still wrong."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from soak.api import Object
from soak.invariants import follows_renumbering
from soak.record import CAPACITY, SMALLEST, Gpu, Record, Violation, ViolationError
from soak.recorder import Recorder, has_fault_taint
from soak.schedule import CARDS

# Kubernetes' clients and gpuherd's back off for up to 30 s, and a recovery may need several in a row.
TIMEOUT_SECONDS = 120.0


async def expect(
    rule: str,
    problems: Callable[[], Iterable[str]],
    record: Record,
    seconds: float = TIMEOUT_SECONDS,
    own_kind: str = "",
) -> None:
    """Waits until `problems` yields nothing, and raises ViolationError after `seconds`.

    The time counts from the end of the last fault other than a GPU's. A fault that waits for its own effect
    names its kind, or it would wait for itself.
    """
    began = time.time()
    while remaining := list(problems()):
        others = (each for each in record.injected_faults if not each.gpu and each.fault.kind != own_kind)
        calm_since = max([began, *(injected.ended for injected in others)])
        if time.time() - calm_since > seconds:
            raise ViolationError(
                *(Violation(rule, f"after {seconds:g} s, {problem}") for problem in remaining)
            )
        await asyncio.sleep(0.2)


def out_of_service(recorder: Recorder, gpu: Gpu) -> Iterator[str]:
    """Checks that the GPU's fault is reported, and that its slice has tainted or withdrawn the GPU."""
    if not has_fault_taint(recorder.report(gpu)):
        yield f"the fault of {gpu} is not reported"
    if any(
        device["name"] == gpu.name and not has_fault_taint(device) for device in recorder.published(gpu.node)
    ):
        yield f"{gpu} is faulty, and its slice offers it"


def emptied(recorder: Recorder, gpu: Gpu) -> Iterator[str]:
    return (f"{pod} still runs on {gpu}, which is faulty" for pod in recorder.pods_on(gpu))


def forgotten(recorder: Recorder, gpu: Gpu) -> Iterator[str]:
    if recorder.report(gpu):
        yield f"{gpu} has been cleared while it is away, and is still listed"


def in_service(recorder: Recorder, gpu: Gpu) -> Iterator[str]:
    report = recorder.report(gpu)
    if (report.get("health"), report.get("maxShares")) != ("Healthy", CAPACITY["shares"]):
        yield f"{gpu} is not on offer: {report.get('message', 'it has no report')}"
    elif any(recorder.shown_faulty(gpu)):
        yield f"{gpu} is healthy and has a taint"


def repairs_over(recorder: Recorder, node: str) -> Iterator[str]:
    for name, repair in recorder.repairs.items():
        if repair["spec"]["node"] == node and (status := repair.get("status", {})).get("stage") != "Done":
            yield f"the repair {name} is not done: {status}"
    if progress := recorder.herd_nodes[node]["status"].get("repairs"):
        yield f"the agent of {node} still has the repairs {progress}"


def on_offer(recorder: Recorder) -> Iterator[str]:
    """Checks that every pool is ready, every node is labelled, and the scheduler sees every GPU."""
    for gpu in recorder.record.gpus:
        yield from in_service(recorder, gpu)
    for name in recorder.record.machines:
        for kind, obj in (("HerdNode", recorder.herd_nodes.get(name)), ("pool", recorder.pools.get(name))):
            if (conditions := _true_conditions(obj or {})).keys() - {"Sharing"} != {"Ready"}:
                yield f"{kind} {name} has the conditions {conditions}"
        node = recorder.nodes.get(name, {})
        if node.get("metadata", {}).get("labels", {}).get("gpuherd.io/gpu.count") != str(CARDS):
            yield f"node {name} lacks the count of its GPUs"
        if (offered := _offered(recorder, name)) != CARDS * CAPACITY["shares"]:
            yield f"the scheduler sees {offered} shares on {name}"


def labels_restored(recorder: Recorder) -> Iterator[str]:
    """Checks that each label has its first value again, unless the mode or a card's number has changed."""
    first: dict[tuple[str, str], str | None] = {}
    for change in recorder.record.label_changes:
        first.setdefault((change.node, change.key), change.old)
    for (node, key), value in first.items():
        if recorder.record.faults_on(node, "change-mode"):
            continue
        if follows_renumbering(recorder.record, node, key, 0.0, math.inf):
            continue
        if recorder.nodes[node]["metadata"]["labels"].get(key) != value:
            yield f"the label {key} of {node} is not back at {value}"


def cleaned_up(recorder: Recorder) -> Iterator[str]:
    """Checks that no pod is left, nor anything that was kept for a pod."""
    yield from (f"pod {name} is still there" for name in recorder.pods)
    yield from (f"claim {name} is still there" for name in recorder.claims)
    for name, machine in recorder.record.machines.items():
        status = recorder.herd_nodes[name]["status"]
        if status.get("claimsPrepared") or status.get("devicePlugin", {}).get("placements"):
            yield f"HerdNode {name} still lists pods"
        if any("scale-down" in key for key in recorder.nodes[name]["metadata"]["annotations"]):
            yield f"node {name} is still kept from the autoscaler"
        for path in machine.root.glob("run/cdi/*"):
            if "slots" not in path.name:
                yield f"node {name} still has {path.name}"


def running(recorder: Recorder, pods: Iterable[str]) -> Iterator[str]:
    started = {container.pod for container in recorder.record.containers.values()}
    for name in pods:
        status = recorder.pods.get(name, {}).get("status", {})
        if name not in started or status.get("phase") != "Running":
            messages = [source.get("message") for source in (status, *status.get("conditions", ()))]
            yield f"pod {name} does not run: {status.get('phase')} {' '.join(filter(None, messages))}"


def gone(recorder: Recorder, pods: Iterable[str]) -> Iterator[str]:
    return (f"pod {name} is still there" for name in pods if name in recorder.pods)


def with_room(recorder: Recorder, node: str) -> list[Gpu]:
    """Returns the node's healthy GPUs that could take one more of the smallest pods."""
    record = recorder.record
    taken: dict[Gpu, Counter[str]] = defaultdict(Counter)
    for name, pod in recorder.pods.items():
        if pod["status"]["phase"] in ("Pending", "Running"):
            for gpu in {gpu for gpus in record.pods[name].given for gpu in gpus}:
                taken[gpu].update(record.pods[name].amounts)
    return [
        gpu
        for gpu in record.machines[node].gpus
        if not record.is_faulty(gpu)
        and all(taken[gpu][kind] + amount <= CAPACITY[kind] for kind, amount in SMALLEST.items())
    ]


def quiet(record: Record, seconds: float, since: float = -math.inf) -> Iterator[str]:
    """Checks that gpuherd has made no request for `seconds`, apart from renewing the Lease."""
    at, request = record.last_request
    if time.time() - max(at, since) < seconds:
        yield f"there have been no {seconds:g} s without a request; the last was {request}"


def _true_conditions(obj: Object) -> dict[str, str]:
    conditions = obj.get("status", {}).get("conditions", ())
    return {
        condition["type"]: condition.get("message", "")
        for condition in conditions
        if condition["status"] == "True"
    }


def _offered(recorder: Recorder, node: str) -> int:
    resources = recorder.nodes.get(node, {}).get("status", {}).get("allocatable", {})
    slots = (int(amount) for name, amount in resources.items() if name.endswith(("/gpu", "/i915")))
    return sum(slots) + sum(int(device["capacity"]["shares"]["value"]) for device in recorder.published(node))
