"""The circuit breaker. It counts physical cards, each as NODE/GPU."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from gpuherd.model.controls import Circuit, GpuBreaker, GpuBreakerSpec, GpuBreakerStatus

WINDOW = timedelta(minutes=1)
CLOSED = Circuit("Closed")


def after_resets(breaker: GpuBreaker) -> GpuBreakerStatus:
    """A reset forgets which cards were let through. It does not lift the rate."""
    status, resets = breaker.status or GpuBreakerStatus(CLOSED, CLOSED), breaker.spec.resets
    if status.observed_resets == resets:
        return status
    evict, report = (replace(CLOSED, recent=circuit.recent) for circuit in (status.evict, status.report))
    return GpuBreakerStatus(evict, report, resets)


def decide(
    circuit: Circuit,
    limits: GpuBreakerSpec,
    wanted: Sequence[str],
    still_faulty: Callable[[str], bool],
    fleet: int,
    now: datetime,
) -> Circuit:
    """Let through what may go of `wanted`, the faulty cards that have pods due, in their order.

    The share counts the cards that wait their turn too. So the rate buys the time to see a fault that has hit
    the whole fleet, and the breaker opens long before the share is spent.
    """
    now = now.replace(microsecond=0)
    circuit = replace(circuit, gpus=tuple(filter(still_faulty, circuit.gpus)))
    through = set(circuit.gpus)
    waiting = [card for card in wanted if card not in through]
    most = max(1, fleet * limits.max_percent // 100)
    if circuit.state == "Closed" and waiting and (touched := len(through) + len(waiting)) > most:
        message = f"faults would empty {touched} of {fleet} GPUs, and at most {most} may be"
        circuit = replace(circuit, state="Open", since=now, message=message)
    if circuit.state == "Open":
        waiting = [] if through else waiting[:1]
    recent = tuple(moment for moment in circuit.recent if now - moment <= WINDOW)
    if going := waiting[: max(0, limits.gpus_per_minute - len(recent))]:
        return replace(circuit, gpus=(*circuit.gpus, *going), recent=(*recent, *[now] * len(going)))
    return circuit
