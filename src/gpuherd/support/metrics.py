"""Metrics for Prometheus, worked out from the present state at each scrape."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from prometheus_client import Metric


class Family(NamedTuple):
    name: str  # a counter's ends in _total
    help: str
    labels: tuple[str, ...]
    samples: Mapping[tuple[str, ...], float]


def exposition(families: Iterable[Family]) -> bytes:
    # Imported here, so that a program that is never scraped does not carry it.
    from prometheus_client import core, generate_latest

    class Collector:
        def collect(self) -> Iterable["Metric"]:
            for family in families:
                kind = core.CounterMetricFamily if family.name.endswith("_total") else core.GaugeMetricFamily
                metric = kind(family.name, family.help, labels=family.labels)
                for labels, value in sorted(family.samples.items()):
                    metric.add_metric(labels, value)
                yield metric

    return generate_latest(Collector())
