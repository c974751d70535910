"""The rules that must hold at every moment. Each reads the record, and yields its violations."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator

from soak.record import CAPACITY, Pod, Record, Violation
from soak.repair_invariants import checked, once, unheld
from soak.schedule import CARDS, LOST, Fault

_EVICTION_DELAY = 5.0  # a request to evict may be on its way when its GPU recovers
_LOG_DELAY = 1.0  # a kubelet's log is read a little after it is written
_REGISTRATION_SECONDS = 0.1  # for a plugin to notice a new kubelet, register, and list its devices
_SCHEDULER_DELAY = 20.0  # a kubelet reports its slots every 10 s
_RELABEL_DELAY = 60.0
_SURELY_ENDED = 3.0  # a running container shows itself every second
_POOL_DEPENDENT_LABEL = re.compile(r"nvidia\.com/|amd\.com/|intel\.|gpu\.memory")
_CARD_NUMBER_LABEL = re.compile(r"gpu\.intel\.com/(cards|gpu-numbers|numa-gpu-map)")
_AGENT_AWAY = ("kill-agent", "freeze-agent")


def capacity(record: Record) -> Iterator[str]:
    """The pods whose containers see a GPU at the same time ask for no more than it has."""
    for gpu, containers in record.containers_by_gpu().items():
        for moment in (container.began for container in containers):
            pods = {
                container.pod for container in containers if container.began <= moment <= container.last_seen
            }
            total = sum((Counter(record.pods[name].amounts) for name in pods), Counter[str]())
            if over := {kind: amount for kind, amount in total.items() if amount > CAPACITY[kind]}:
                yield f"{gpu} had {over} given out to {', '.join(sorted(pods))}"


def devices(record: Record) -> Iterator[str]:
    """A container has the device nodes of its pod's GPUs, and those of no other."""
    for container in record.containers.values():
        pod = record.pods[container.pod]
        nodes = record.numbering_for(container)
        own = [{node for gpu in gpus for node in nodes[gpu]} for gpus in pod.given if len(gpus) == pod.gpus]
        if container.devices not in own:
            given = " or ".join(str(sorted(map(str, gpus))) for gpus in pod.given) or "nothing"
            yield f"{container.pod} was given {given}, and saw {sorted(container.devices)}"


def healthy(record: Record) -> Iterator[str]:
    """A healthy GPU is not taken out of service, and its pods stay."""
    for at, gpu, where, faulty in record.taint_changes:
        if faulty and not any(
            injected.hits(gpu) and injected.began <= at <= injected.ended
            for injected in record.injected_faults
        ):
            yield f"{where} showed a fault on {gpu}, which had none"
    started = {container.pod for container in record.containers.values()}
    for name, pod in record.pods.items():
        # The watch has the last word, since an API server that is killed may not log its last request.
        gone = pod.evicted if pod.evicted < math.inf or pod.deleted <= pod.left else pod.left
        if gone == math.inf or (name not in started and _withdrawn_by_an_edit(record, pod)):
            continue
        # A pod that a fault kept from starting may go after the recovery: its node's refusal is final.
        if not _on_a_faulty_gpu(record, pod, gone if name in started else pod.created, gone):
            yield f"{name} was evicted from {sorted(str(gpu) for gpus in pod.given for gpu in gpus)}"


def admitted(record: Record) -> Iterator[str]:
    """A kubelet ends no pod that has run, on whatever GPU, and rejects no new one that it could take."""
    started = {container.pod for container in record.containers.values()}
    for name, pod in record.pods.items():
        # A pod that is on its way out has given up its slots. `healthy` judges the eviction.
        if pod.rejected >= min(pod.deleted, pod.evicted) or _without_plugin(record, pod):
            continue
        if name in started:
            if not _had_finished(record, name):
                yield f"{name} had run, and its kubelet ended it"
        elif not _placed_on_stale_slots(record, pod):
            yield f"{name} was rejected, though its node had withdrawn nothing"


def truthful(record: Record) -> Iterator[str]:
    """`get gpus` calls no GPU well that is known to be faulty, and none faulty that is well."""
    for began, ended, gpu, health, available in record.answers:
        injected_faults = [injected for injected in record.injected_faults if injected.hits(gpu)]
        if any(
            injected.gpu == gpu and injected.shown < began and ended < injected.healed
            for injected in injected_faults
        ):
            if health == "Healthy" or available:
                yield f"`get gpus` showed {gpu} as {health}, available {available}, while it was faulty"
        elif health not in ("Healthy", "Unknown") and not any(
            injected.overlaps(began, ended) for injected in injected_faults
        ):
            yield f"`get gpus` showed {gpu} as {health}, and it had no fault"


def remembered(record: Record) -> Iterator[str]:
    """A fault that the cluster has shown stays until the GPU is healed."""
    for at, gpu, where, faulty in record.taint_changes:
        for injected in record.injected_faults:
            if faulty or injected.gpu != gpu or not injected.began < at < injected.healed:
                continue
            # A GPU may return to its slice, after an earlier fault, before the agent has detected this one.
            if any(
                seen.faulty and seen.gpu == gpu and injected.began <= seen.at < at
                for seen in record.taint_changes
            ):
                yield f"{where} no longer showed the fault {injected.fault.signal} of {gpu}"


def labels(record: Record) -> Iterator[str]:
    """No label changes, but that a count of cards may fall and rise once for each that is lost.

    The vendors' labels and the memory also depend on what a pool offers. Intel's labels for GAS list the
    cards by their numbers, which a reset can change.
    """
    changes: Counter[tuple[str, str]] = Counter()
    for at, node, key, old, new in record.label_changes:
        new_settings = record.faults_on(node, "edit-pool", "change-mode", "clear-gpu")
        if _POOL_DEPENDENT_LABEL.search(key) and any(
            new_setting.overlaps(at - _RELABEL_DELAY, at) for new_setting in new_settings
        ):
            continue
        if follows_renumbering(record, node, key, at - _RELABEL_DELAY, at):
            continue
        changes[node, key] += 1
        lost = [
            injected
            for injected in record.injected_faults
            if injected.fault.target == node and _leaves_the_bus(injected.fault) and injected.began < at
        ]
        if {old, new} != {str(CARDS), str(CARDS - 1)} or changes[node, key] > 2 * len(lost):
            yield f"the label {key} of {node} went from {old} to {new}"


Rule = Callable[[Record], Iterator[str]]
RULES: tuple[Rule, ...] = (
    capacity,
    devices,
    healthy,
    admitted,
    remembered,
    truthful,
    labels,
    unheld,
    once,
    checked,
)


def violations(record: Record, rules: tuple[Rule, ...] = RULES) -> list[Violation]:
    return [Violation(rule.__name__, message) for rule in rules for message in dict.fromkeys(rule(record))]


def follows_renumbering(record: Record, node: str, label: str, since: float, until: float) -> bool:
    """Returns whether the label lists cards by number, and a reset has renumbered one in that time."""
    return bool(_CARD_NUMBER_LABEL.fullmatch(label)) and any(
        injected.overlaps(since, until)
        for injected in record.injected_faults
        if injected.fault.target == node
        and injected.fault.repair
        and injected.fault.repair.behaviour == "renumber"
    )


def _leaves_the_bus(fault: Fault) -> bool:
    return fault.signal == LOST or bool(fault.repair and fault.repair.behaviour == "lose")


def _on_a_faulty_gpu(record: Record, pod: Pod, since: float, until: float) -> bool:
    """Returns whether one of the pod's GPUs had a fault at any time from `since` to `until`."""
    own = {gpu for gpus in pod.given for gpu in gpus}
    return any(
        any(map(injected.hits, own)) and injected.began <= until and since <= injected.ended + _EVICTION_DELAY
        for injected in record.injected_faults
    )


def _withdrawn_by_an_edit(record: Record, pod: Pod) -> bool:
    """Returns whether a fractional pod was evicted after an edit of its pool had withdrawn its room.

    The agent refuses such a pod if it has not started yet, and the eviction lets a replacement go elsewhere.
    """
    if pod.kind != "fraction" or pod.evicted == math.inf:
        return False
    edits = record.faults_on(pod.node, "edit-pool")
    return any(edit.fault.edit != "taint" and edit.overlaps(pod.created, pod.evicted) for edit in edits)


def _had_finished(record: Record, name: str) -> bool:
    """Returns whether the pod is a job whose container had ended by itself before the rejection.

    A kubelet frees such a pod's slots. If it restarts before it has told the API server, it then tries to
    admit the pod as a new one.
    """
    pod = record.pods[name]
    last_seen = max(container.last_seen for container in record.containers.values() if container.pod == name)
    return pod.runs_once and last_seen < pod.rejected - _SURELY_ENDED


def _without_plugin(record: Record, pod: Pod) -> bool:
    """Returns whether the pod was rejected while the agent was down, or before it could register."""
    if pod.time_to_register < _REGISTRATION_SECONDS:
        return True
    away = record.faults_on(pod.node, *_AGENT_AWAY)
    return any(injected.overlaps(pod.rejected - _LOG_DELAY, pod.rejected) for injected in away)


def _placed_on_stale_slots(record: Record, pod: Pod) -> bool:
    """Returns whether the pod's node had withdrawn slots too recently for the scheduler to know."""
    since = pod.created - _SCHEDULER_DELAY
    outages = record.faults_on(pod.node, "cut-off", "kill-api-server", "kill-kubelet", "kill-containerd")
    for injected in sorted(outages, key=lambda injected: -injected.ended):
        if injected.overlaps(since, pod.rejected):
            since = min(since, injected.began - _SCHEDULER_DELAY)
    withdrawals = record.faults_on(pod.node, *_AGENT_AWAY, "kill-kubelet", "fill-disk", "edit-pool")
    if any(injected.overlaps(since, pod.rejected) for injected in withdrawals):
        return True
    # A faulty GPU's slots go when it fails, and the held ones when their pods end.
    by_gpu = record.containers_by_gpu()
    return any(
        injected.overlaps(since, pod.rejected)
        and (
            bool(injected.fault.repair)  # it withdraws the linked cards later
            or since <= injected.shown
            or any(since <= container.last_seen for container in by_gpu.get(injected.gpu, ()))
        )
        for injected in record.injected_faults
        if injected.gpu and injected.gpu.node == pod.node
    )
