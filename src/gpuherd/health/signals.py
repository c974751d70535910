"""Extracts the signals from a reading, and looks up their severities."""

from collections import ChainMap
from collections.abc import Mapping

from gpuherd.apis.gpuherd.faults import SEVERITIES, TEMPERATURE, HealthReading, Severity
from gpuherd.apis.gpuherd.gpu_pool import PoolSettings
from gpuherd.vendors.registry import VENDORS

DEFAULT_SEVERITIES: dict[str, Severity] = SEVERITIES | {
    signal: severity for vendor in VENDORS.values() for signal, severity in vendor.signal_severities.items()
}
_USUAL_LIMIT = 100  # °C
_CREDIBLE_LIMITS = (50, 150)  # a driver that knows no limit gives 0, or a margin


def severity(signal: str, settings: PoolSettings) -> Severity:
    """Returns the signal's severity. The pool's settings override the defaults.

    A numbered signal that neither lists, such as `xid-999`, has the severity of its stem.
    """
    table = ChainMap(settings.fault_signals, DEFAULT_SEVERITIES)
    name = signal.partition("/")[0]
    return table.get(name) or table.get(name.rpartition("-")[0], "Transient")


def states(reading: HealthReading, settings: PoolSettings) -> dict[str, str]:
    """Returns the signals that last as long as their cause, such as a high temperature, with messages."""
    signals = dict(reading.states)
    for sensor in reading.sensors:
        credible = sensor.limit and _CREDIBLE_LIMITS[0] <= sensor.limit <= _CREDIBLE_LIMITS[1]
        limit = settings.max_temperature or (credible and sensor.limit) or _USUAL_LIMIT
        if sensor.celsius > limit:
            signals.setdefault(TEMPERATURE, f"{sensor.name} is at {sensor.celsius:.0f} °C, above {limit:.0f}")
    return signals


def events(reading: HealthReading, counted: Mapping[str, int]) -> dict[str, str]:
    """Returns the reading's one-off signals, with messages, including counts that differ from `counted`.

    A count that has fallen was reset, so all the errors that it shows are new.
    """
    risen = {
        key.partition("/")[0]: f"its count of {count.what} has reached {count.value}"
        for key, count in reading.counts.items()
        if count.value and count.value != counted.get(key, 0) and not count.contained
    }
    return reading.events | risen
