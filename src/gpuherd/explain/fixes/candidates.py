"""Helpers for proposing fixes: the requests that are unmet, and the names that the user may have meant."""

import json
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from itertools import islice

from gpuherd.apis.k8s.taints import Taint, Toleration
from gpuherd.explain.analysis import Analysis
from gpuherd.explain.device_filter import NodeAvailability
from gpuherd.explain.dra_filter import DraFilter
from gpuherd.explain.text import named
from gpuherd.scheduler_sim.reasons import ReasonCode
from gpuherd.util.codec import to_builtins
from gpuherd.util.text import joined

EXAMPLES = 2000  # how many devices are searched for the name or value that may have been meant
MIXED_CASES = 20


def unmet(
    analysis: Analysis, code: ReasonCode | None = None
) -> Iterator[tuple[str, DraFilter, NodeAvailability]]:
    """Yields the node, filter and availability wherever a DRA request has too few devices, nearest node
    first.

    With `code`, the cases come first in which unblocking only the devices with that code would be enough, and
    those devices are the blocked ones. Up to MIXED_CASES other cases follow.
    """
    later: list[tuple[str, DraFilter, NodeAvailability]] = []
    for node_analysis in analysis.nodes:
        for need, (_, nearest) in zip(analysis.needs, node_analysis.availabilities, strict=True):
            if nearest.enough:
                continue
            for device_filter in need:
                if isinstance(device_filter, DraFilter) and not device_filter.request.resource:
                    availability = (
                        device_filter.on_unblocking(code, node_analysis.node)
                        if code
                        else device_filter.on(node_analysis.node)
                    )
                    if availability:
                        yield node_analysis.node, device_filter, availability
                    elif len(later) < MIXED_CASES:
                        later.append(
                            (node_analysis.node, device_filter, device_filter.on(node_analysis.node))
                        )
    yield from later


def where(device_filter: DraFilter) -> str:
    """Returns words that name the filter's request and the object that states it."""
    return f"request {device_filter.request.name} of {named(device_filter.request.source)}"


def similar(name: str, known: Iterable[str]) -> list[str]:
    """Returns the known names that `name` may have been meant as, the likeliest first."""
    spelt, lower = {other.lower(): other for other in sorted(known) if other != name}, name.lower()
    containing = sorted((other for other in spelt if re.search(rf"\b{re.escape(lower)}\b", other)), key=len)
    close = get_close_matches(lower, spelt) or get_close_matches(lower.rpartition("/")[2], spelt)
    return [spelt[other] for other in dict.fromkeys([*close[:1], *containing, *close])] if name else []


def toleration_text(taints: Iterable[Taint]) -> tuple[list[Toleration], str]:
    """Returns the narrowest tolerations for the taints, and a phrase that quotes them as a manifest would."""
    tolerations = list(
        dict.fromkeys(Toleration(taint.key, value=taint.value, effect=taint.effect) for taint in taints)
    )
    texts = [json.dumps(to_builtins(toleration)) for toleration in tolerations]
    noun = "tolerations" if len(tolerations) > 1 else "toleration"
    return tolerations, f"the {noun} {joined(texts)}"


def attribute_names(analysis: Analysis, devices: Iterable[int], field: str) -> set[tuple[str, str]]:
    """Returns the domain and name of each attribute or capacity of the first EXAMPLES devices."""
    device_index, known = analysis.simulation.simulator.device_index, set[tuple[str, str]]()
    for device in islice(devices, EXAMPLES):
        for key in getattr(device_index.devices[device], field):
            domain, _, name = key.rpartition("/")
            known.add((domain or device_index.driver_of(device), name))
    return known
