"""The circuit breaker's decisions. For faults it counts cards, each named NODE/GPU."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from gpuherd.apis.gpuherd.gpu import gpu_name
from gpuherd.apis.gpuherd.gpu_breaker import Circuit, GpuBreaker, GpuBreakerSpec, GpuBreakerStatus
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.taints import CORDON, DRAIN
from gpuherd.health.taints import under_maintenance

WINDOW = timedelta(minutes=1)
CLOSED = Circuit("Closed")


def after_resets(breaker: GpuBreaker) -> GpuBreakerStatus:
    """Returns the breaker's status with any new reset applied.

    A reset closes both circuits and forgets which cards were admitted. The rate limit still applies.
    """
    status, resets = breaker.status or GpuBreakerStatus(CLOSED, CLOSED), breaker.spec.resets
    if status.observed_resets == resets:
        return status
    evict, report = (replace(CLOSED, recent=circuit.recent) for circuit in (status.evict, status.report))
    return GpuBreakerStatus(evict, report, resets)


class BreakerInput(NamedTuple):
    """The state of the fleet's cards, from which the breaker decides."""

    fleet: int  # the number of cards in the cluster
    faulty: Collection[str]
    wanted: Sequence[str]  # the cards with pods due for eviction, the longest waiting first
    still_faulty: Collection[str]  # among the cards that were admitted earlier


def uncordoned_faults(herd_node: HerdNode) -> set[str]:
    """Returns the node's faulty cards that are neither cordoned nor drained.

    A person is already dealing with a cordoned card, so it is no sign of a wider fault.
    """
    return {
        f"{herd_node.name}/{gpu_name(gpu.card)}"
        for gpu in herd_node.status.gpus
        if gpu.fault and not under_maintenance(herd_node.spec, gpu.card, CORDON, DRAIN)
    }


def decide(circuit: Circuit, limits: GpuBreakerSpec, state: BreakerInput, now: datetime) -> Circuit:
    """Returns the circuit with more cards admitted for eviction, and opened if too many are faulty.

    `max_percent` also counts the faulty cards that are idle or still waiting. The rate limit thus gives time
    to see a fault that has hit the whole fleet, and the breaker opens long before that percentage has been
    evicted. An open circuit admits a card only while no admitted card is still faulty.
    """
    now = now.replace(microsecond=0)
    circuit = replace(circuit, gpus=tuple(card for card in circuit.gpus if card in state.still_faulty))
    admitted = set(circuit.gpus)
    waiting = [card for card in state.wanted if card not in admitted]
    limit, faulty = max(1, state.fleet * limits.max_percent // 100), {*state.faulty, *state.wanted}
    if circuit.state == "Closed" and len(faulty) > limit:
        message = f"{len(faulty)} of {state.fleet} cards are faulty, and the limit is {limit}"
        circuit = replace(circuit, state="Open", since=now, message=message)
    if circuit.state == "Open":
        waiting = [] if admitted else waiting[:1]
    recent = tuple(moment for moment in circuit.recent if now - moment <= WINDOW)
    if newly_admitted := waiting[: max(0, limits.gpus_per_minute - len(recent))]:
        return replace(
            circuit, gpus=(*circuit.gpus, *newly_admitted), recent=(*recent, *[now] * len(newly_admitted))
        )
    return circuit


def admit_overuse(circuit: Circuit, limits: GpuBreakerSpec, wanted: Sequence[str], now: datetime) -> Circuit:
    """Returns the circuit with more pods admitted for eviction for over-use.

    Tenants can cause over-use at will, so it never opens the breaker, and gets at most half the rate.
    """
    now = now.replace(microsecond=0)
    if circuit.state == "Open":
        return replace(circuit, overused=())
    admitted = tuple(pod for pod in circuit.overused if pod in wanted)
    recent = tuple(moment for moment in circuit.recent if now - moment <= WINDOW)
    allowance = max(0, max(1, limits.gpus_per_minute // 2) - len(recent))
    if newly_admitted := [pod for pod in wanted if pod not in admitted][:allowance]:
        return replace(
            circuit, overused=(*admitted, *newly_admitted), recent=(*recent, *[now] * len(newly_admitted))
        )
    return replace(circuit, overused=admitted)
