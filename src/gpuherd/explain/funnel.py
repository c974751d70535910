"""Funnels, which narrow all devices down to the devices that a request can have, and the nearest miss."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from gpuherd.explain.analysis import Analysis
from gpuherd.explain.answer import DeviceRow, Funnel, FunnelRow, NearestNode, Reason
from gpuherd.explain.device_filter import DeviceFilter, FilterOutcome, FilterStage
from gpuherd.scheduler_sim.reasons import FailureReason, ReasonCode
from gpuherd.util.text import abbreviate, pluralize, some_of

_CODES_WITH_DEVICE_NAMES = (
    ReasonCode.TAINTED,
    ReasonCode.SELECTOR_ERROR,
)  # where people go on to look at the very device


class Exclusion(NamedTuple):
    """A group of devices that drop out of a funnel for the same reason."""

    stage: FilterStage
    code: ReasonCode
    devices: list[int]
    message: str
    by_node: bool = False  # the reason lies with the nodes, and not with the devices


class FunnelBuilder:
    """Combines a filter's outcomes with the problems of the nodes that have the suitable devices."""

    def __init__(self, analysis: Analysis, device_filter: DeviceFilter) -> None:
        self.device_filter = device_filter
        self.total = sum(map(len, device_filter.groups.values()))
        self.available: list[int] = []
        self._analysis = analysis
        self._groups: dict[FilterOutcome, list[int]] = defaultdict(list)
        self._ruled_out: dict[FailureReason, list[int]] = defaultdict(list)
        known: dict[tuple[int, FilterStage], FailureReason | None] = {}
        for outcome, devices in device_filter.groups.items():
            if outcome.stage < FilterStage.STATE:
                self._groups[outcome] = devices
                continue
            for device in devices:
                nodes = device_filter.nodes_of(device)
                if (key := (id(nodes), outcome.stage)) not in known:
                    known[key] = self._node_problem(nodes, outcome.stage)
                if problem := known[key]:
                    self._ruled_out[problem].append(device)
                else:
                    (self._groups[outcome] if outcome.code else self.available).append(device)

    @cached_property
    def exclusions(self) -> list[Exclusion]:
        exclusions = [
            Exclusion(outcome.stage, outcome.code, devices, self.device_filter.describe(outcome, devices))
            for outcome, devices in self._groups.items()
            if outcome.code
        ]
        return exclusions + [
            Exclusion(
                FilterStage.STATE, problem.code, devices, f"ruled out, since {problem.message}", by_node=True
            )
            for problem, devices in self._ruled_out.items()
        ]

    def at(self, stage: FilterStage) -> list[Exclusion]:
        return [exclusion for exclusion in self.exclusions if exclusion.stage == stage]

    def left_after(self, stage: FilterStage) -> int:
        return self.total - sum(
            len(exclusion.devices) for exclusion in self.exclusions if exclusion.stage <= stage
        )

    def funnel(self) -> Funnel:
        device_filter = self.device_filter
        noun = device_filter.noun if self.total == 1 else f"{device_filter.noun}s"
        rows = [FunnelRow(self.total, noun)]
        for stage, left in (
            (FilterStage.CLASS, device_filter.in_class_text),
            (FilterStage.FEASIBILITY, "suitable"),
            (FilterStage.STATE, "available"),
        ):
            exclusions = [] if stage == FilterStage.CLASS and device_filter.in_class else self.at(stage)
            rows += (
                FunnelRow(len(exclusion.devices), self._with_names(exclusion), exclusion.code)
                for exclusion in exclusions
            )
            if exclusions or (
                stage != FilterStage.FEASIBILITY and self.left_after(FilterStage(max(stage - 1, 0))) > 0
            ):
                rows.append(FunnelRow(self.left_after(stage), left))
        return Funnel(device_filter.label, device_filter.asks, tuple(rows))

    def reasons(self) -> Iterator[Reason]:
        """Yields a reason for each exclusion that is not due to a node.

        Devices of another class are a reason only if the request's own class has no devices.
        """
        for exclusion in self.exclusions:
            if not exclusion.by_node and (
                exclusion.stage > FilterStage.CLASS or not self.device_filter.in_class
            ):
                message = (
                    f"{pluralize(len(exclusion.devices), self.device_filter.noun)} "
                    f"{self._with_names(exclusion)}"
                )
                yield Reason(exclusion.code, len(exclusion.devices), message, self.device_filter.label)

    def listing(self) -> list[DeviceRow]:
        """Returns a row for every device, saying whether the device is available and if not, why."""
        device_filter = self.device_filter
        rows = dict.fromkeys(self.available, ("available", None)) | {
            device: (
                exclusion.message
                if exclusion.by_node
                else device_filter.describe(device_filter.outcome_of(device), [device]),
                exclusion.code,
            )
            for exclusion in self.exclusions
            for device in exclusion.devices
        }
        return [
            DeviceRow(device_filter.label, device_filter.name_of(device), *rows[device])
            for device in sorted(rows)
        ]

    def _with_names(self, exclusion: Exclusion) -> str:
        if exclusion.code not in _CODES_WITH_DEVICE_NAMES:
            return exclusion.message
        return (
            f"{exclusion.message}: "
            f"{abbreviate([self.device_filter.name_of(device) for device in exclusion.devices])}"
        )

    def _node_problem(self, nodes: Sequence[str], stage: FilterStage) -> FailureReason | None:
        """Returns a problem of the nodes that reach a device, but only if every such node has a problem."""
        reason = None
        for node in nodes:
            filter_failure = self._analysis.node_filter_failure(node)
            shortage = (
                self._analysis.simulation.shortage(node)
                if stage == FilterStage.NONE and not filter_failure
                else None
            )
            if not (filter_failure or shortage):
                return None
            reason = shortage or reason or filter_failure
        return reason


def node_reasons(analysis: Analysis) -> list[Reason]:
    """Returns a reason for each problem that keeps the pod off nodes whose devices would do."""
    nodes = defaultdict(list)
    for node, problem in analysis.node_problems():
        nodes[problem].append(node)
    return [
        Reason(problem.code, len(names), f"on {some_of('node', names)}, {problem.message}")
        for problem, names in nodes.items()
    ]


def nearest_miss(analysis: Analysis) -> NearestNode | None:
    """Returns the node on which the pod is nearest to fitting, with what is in the way there.

    Returns None if even that node has no device of any class that the pod needs, or if no obstacle is known.
    """
    if not analysis.nodes:
        return None
    node_analysis = analysis.nodes[0]
    has_no_device = [
        availability.absent == device_filter.count or not device_filter.in_class
        for device_filter, availability in node_analysis.availabilities
    ]
    if has_no_device and all(has_no_device):
        return None
    obstacles = []
    for device_filter, availability in node_analysis.availabilities:
        which = f" for {device_filter.label}" if len(analysis.filters) > 1 else ""
        for outcome, devices in device_filter.grouped(availability.blocked).items():
            names = device_filter.names_on(node_analysis.node, devices)
            verb = "is" if len(devices) == 1 else "are"
            obstacles.append(f"{names}{which} {verb} {device_filter.describe(outcome, devices)}")
        if availability.absent == device_filter.count:
            obstacles.append(f"it has no {device_filter.noun}{which}")
        elif availability.absent:
            has = pluralize(device_filter.count - availability.absent, device_filter.noun)
            obstacles.append(f"it has only {has}{which}, of the {device_filter.count} that are needed")
    lack = (
        analysis.lack(node_analysis.node)
        if node_analysis.enough
        else analysis.simulation.shortage(node_analysis.node)
    )
    obstacles += (problem.message for problem in (node_analysis.node_filter_failure, lack) if problem)
    return NearestNode(node_analysis.node, tuple(obstacles)) if obstacles else None
