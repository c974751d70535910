"""The agent's metrics."""

from collections.abc import Iterator

from gpuherd.agent.health import Health
from gpuherd.health.signals import severity
from gpuherd.model.gpu import gpu_name
from gpuherd.support.metrics import Family


def health_metrics(health: Health) -> Iterator[Family]:
    faults = {gpu_name(address): card.record.fault for address, card in health.cards.by_address.items()}
    yield Family(
        "gpuherd_gpu_faulty",
        "Whether the card has a fault.",
        ("gpu",),
        {(name,): bool(fault) for name, fault in faults.items()},
    )
    yield Family(
        "gpuherd_gpu_fault_start_time_seconds",
        "When the card's present fault began.",
        ("gpu", "kind", "latched"),
        {
            (name, fault.kind, str(fault.latched).lower()): fault.since.timestamp()
            for name, fault in faults.items()
            if fault
        },
    )
    yield Family(
        "gpuherd_gpu_signals_total",
        "Readings that showed the signal, whether or not it made a fault.",
        ("gpu", "signal", "severity"),
        {
            (gpu_name(address), signal, severity(signal, health.settings)): number
            for (address, signal), number in health.signals.items()
        },
    )
