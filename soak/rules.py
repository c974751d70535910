"""What must hold at every moment. Each rule reads the record, and yields what it finds against it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator

from soak.record import CAPACITY, Pod, Record, Violation
from soak.schedule import CARDS, LOST

_IN_FLIGHT = 5.0  # a request to evict may be on its way when its GPU recovers
_READING = 1.0  # a kubelet's log is read a little after it is written


def capacity(record: Record) -> Iterator[str]:
    """The pods whose containers see a GPU at the same time ask for no more than it has."""
    for gpu, containers in record.containers_by_gpu().items():
        for moment in (container.began for container in containers):
            pods = {one.pod for one in containers if one.began <= moment <= one.last_seen}
            total = sum((Counter(record.pods[name].amounts) for name in pods), Counter[str]())
            if over := {kind: amount for kind, amount in total.items() if amount > CAPACITY[kind]}:
                yield f"{gpu} had {over} given out to {', '.join(sorted(pods))}"


def devices(record: Record) -> Iterator[str]:
    """A container has the device nodes of its pod's GPUs, and those of no other."""
    for container in record.containers.values():
        pod = record.pods[container.pod]
        nodes = record.machines[pod.node].devices
        own = [{node for gpu in gpus for node in nodes[gpu]} for gpus in pod.given if len(gpus) == pod.gpus]
        if container.devices not in own:
            given = " or ".join(str(sorted(map(str, gpus))) for gpus in pod.given) or "nothing"
            yield f"{container.pod} was given {given}, and saw {sorted(container.devices)}"


def healthy(record: Record) -> Iterator[str]:
    """A healthy GPU is not taken out of service, and its pods stay."""
    for at, gpu, where, faulty in record.sightings:
        if faulty and not any(blow.gpu == gpu and blow.began <= at <= blow.ended for blow in record.blows):
            yield f"{where} showed a fault on {gpu}, which had none"
    started = {container.pod for container in record.containers.values()}
    for name, pod in record.pods.items():
        # The watch has the last word, since an API server that is killed may not log its last request.
        gone = pod.evicted if pod.evicted < math.inf or pod.deleted <= pod.left else pod.left
        # One that a fault kept from starting may go after the recovery: its node has refused it for good.
        if gone < math.inf and not _on_a_sick_gpu(record, pod, gone if name in started else pod.came, gone):
            yield f"{name} was evicted from {sorted(str(gpu) for gpus in pod.given for gpu in gpus)}"
        ended = name in started and pod.rejected < pod.deleted
        if ended and not (
            _on_a_sick_gpu(record, pod, pod.rejected, pod.rejected) or _without_plugin(record, pod)
        ):
            yield f"{name} ran on a healthy GPU, and its kubelet ended it"


def remembered(record: Record) -> Iterator[str]:
    """A fault that the cluster has shown stays until the GPU is healed."""
    for at, gpu, where, faulty in record.sightings:
        for blow in record.blows:
            if not faulty and blow.gpu == gpu and blow.began < at < blow.healed:
                yield f"{where} no longer showed the fault {blow.fault.signal} of {gpu}"


def labels(record: Record) -> Iterator[str]:
    """No label changes, but that a count of cards may fall and rise once for each that is lost."""
    changes: Counter[tuple[str, str]] = Counter()
    for at, node, key, old, new in record.label_changes:
        changes[node, key] += 1
        lost = [b for b in record.blows if (b.fault.target, b.fault.signal) == (node, LOST) and b.began < at]
        if {old, new} != {str(CARDS), str(CARDS - 1)} or changes[node, key] > 2 * len(lost):
            yield f"the label {key} of {node} went from {old} to {new}"


RULES: tuple[Callable[[Record], Iterator[str]], ...] = (capacity, devices, healthy, remembered, labels)


def violations(record: Record) -> list[Violation]:
    return [Violation(rule.__name__, message) for rule in RULES for message in dict.fromkeys(rule(record))]


def _on_a_sick_gpu(record: Record, pod: Pod, since: float, until: float) -> bool:
    """At any time between the two."""
    own = {gpu for gpus in pod.given for gpu in gpus}
    return any(
        one.gpu in own and one.began <= until and since <= one.ended + _IN_FLIGHT for one in record.blows
    )


def _without_plugin(record: Record, pod: Pod) -> bool:
    """Whether its agent was down when it was rejected. A kubelet that starts then ends any plugin's pods."""
    kills = (
        blow for blow in record.blows if (blow.fault.kind, blow.fault.target) == ("kill-agent", pod.node)
    )
    return any(blow.began <= pod.rejected <= blow.ended + _READING for blow in kills)
