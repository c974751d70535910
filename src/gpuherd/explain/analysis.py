"""A breakdown of a simulation's result by request and by node."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from gpuherd.explain.device_filter import DeviceFilter, NodeAvailability
from gpuherd.explain.dra_filter import DraFilter
from gpuherd.explain.plugin_filter import ExtendedResourceFilter, PluginGpuFilter, is_countable, plugin_gpus
from gpuherd.scheduler_sim.reasons import FailureReason, ReasonCode
from gpuherd.scheduler_sim.simulator import SimulationResult

# What is added to a node's distance (see `FilterOutcome.distance`) if the pod may not use the node, and if
# the node has the devices but lacks another resource.
_NODE_FILTER_PENALTY = 2.5
_SHORTAGE_PENALTY = 1.0

Need = Sequence[DeviceFilter]  # alternatives, of which any one satisfies the need


class NodeAnalysis(NamedTuple):
    """How near the pod comes to fitting on one node, with the nearest alternative for each need."""

    node: str
    availabilities: list[tuple[DeviceFilter, NodeAvailability]]
    node_filter_failure: FailureReason | None
    distance: float

    @property
    def enough(self) -> bool:
        """Returns whether the node has enough available devices for each need, taken by itself."""
        return all(availability.enough for _, availability in self.availabilities)


class Analysis:
    """Works out, for one simulated pod, what each node offers each of the pod's requests."""

    def __init__(self, simulation: SimulationResult) -> None:
        self.simulation = simulation
        self.lack = cache(self._lack)

    @cached_property
    def needs(self) -> list[Need]:
        """Returns the pod's needs, each as a list of alternative filters.

        An extended resource has several, since it can come from DRA on one node and from a device plugin on
        another.
        """
        simulation = self.simulation
        if not simulation.node_results:
            return []
        needs: dict[object, list[DeviceFilter]] = defaultdict(list)
        for choices in simulation.device_requests.requests:
            key = (choices[0].resource, choices[0].container) if choices[0].resource else choices
            needs[key] += (DraFilter(simulation, request) for request in choices)
        gpus = plugin_gpus(simulation) if simulation.gpu_request.containers else []
        for resource in (name for name in simulation.amounts if is_countable(name, simulation)):
            requests = [
                request
                for request in simulation.gpu_request.containers
                if request.resource == resource and gpus
            ]
            ours = [PluginGpuFilter(simulation, request, gpus) for request in requests]
            others = ExtendedResourceFilter(simulation, resource)
            keys = [
                (resource, request.container)
                for request in simulation.device_requests.all_alternatives
                if request.resource == resource
            ]
            for device_filter in ours:
                keys.append((resource, device_filter.container))
                needs[resource, device_filter.container].append(device_filter)
            for need_key in dict.fromkeys(keys or [(resource, "")]):
                need = [*needs[need_key], others]
                needs[need_key] = [device_filter for device_filter in need if device_filter.in_class] or need[
                    :1
                ]
        return list(needs.values())

    @property
    def filters(self) -> list[DeviceFilter]:
        return list(dict.fromkeys(device_filter for need in self.needs for device_filter in need))

    @cached_property
    def nodes(self) -> list[NodeAnalysis]:
        """Returns the analysis of every node, starting with the node on which the pod is nearest to
        fitting.
        """
        return sorted(
            map(self._analyse_node, self.simulation.node_results), key=lambda node: (node.distance, node.node)
        )

    def node_filter_failure(self, node: str) -> FailureReason | None:
        """Returns why the pod may not use the node, counting claims that are allocated elsewhere, or None."""
        return self.simulation.node_filter_failure(node) or self.simulation.allocated_elsewhere(node)

    def _lack(self, node: str) -> FailureReason | None:
        """Returns what the node has too little of, apart from DRA devices."""
        return self.simulation.shortage(node) or self.simulation.plugin_failure(node)

    def _analyse_node(self, node: str) -> NodeAnalysis:
        availabilities = [
            min(
                ((device_filter, device_filter.on(node)) for device_filter in need),
                key=lambda pair: pair[1].distance,
            )
            for need in self.needs
        ]
        filter_failure = self.node_filter_failure(node)
        distance = sum(availability.distance for _, availability in availabilities)
        if not distance:  # adding up a node's pods is slow, and matters little if devices are lacking
            distance = _SHORTAGE_PENALTY if self.lack(node) else 0.0
        if filter_failure:
            distance += _NODE_FILTER_PENALTY
        return NodeAnalysis(node, availabilities, filter_failure, distance)

    def devices_fit(self, node_analysis: NodeAnalysis) -> bool:
        """Returns whether the pod's devices may fit on the node, whatever else keeps the pod off the node."""
        refusal = node_analysis.enough and self.simulation.plugin_failure(node_analysis.node)
        by_extender = refusal and refusal.code == ReasonCode.EXTENDER_REFUSED
        return (
            node_analysis.enough
            and self.simulation.node_results[node_analysis.node].may_fit
            and not by_extender
        )

    def node_problems(self) -> Iterator[tuple[str, FailureReason]]:
        """Yields each node whose devices would do but that has another problem, with that problem."""
        for node_analysis in self.nodes:
            if node_analysis.node_filter_failure and all(
                availability.suitable for _, availability in node_analysis.availabilities
            ):
                yield node_analysis.node, node_analysis.node_filter_failure
            elif (
                not node_analysis.node_filter_failure
                and node_analysis.enough
                and (lack := self.lack(node_analysis.node))
            ):
                yield node_analysis.node, lack
