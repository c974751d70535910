"""The device filters for what device plugins offer: gpuherd's GPUs, and the bare counts of other plugins."""

from collections import Counter
from collections.abc import Iterator, Sequence
from operator import ge
from typing import NamedTuple

from gpuherd.apis.external import hami
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.core_full import Pod
from gpuherd.apis.k8s.pod_resources import amounts_of, is_extended
from gpuherd.explain.device_filter import AVAILABLE, DeviceFilter, FilterOutcome, FilterStage
from gpuherd.placement.capacity import GpuCapacity
from gpuherd.placement.fit import describe_request, why_whole
from gpuherd.placement.node_allocations import PLACE, NodeAllocations, Reject, extender_decision
from gpuherd.placement.requests import ContainerGpuRequest, GpuResources
from gpuherd.scheduler_sim.cluster import Cluster
from gpuherd.scheduler_sim.reasons import ReasonCode
from gpuherd.scheduler_sim.simulator import SimulationResult
from gpuherd.util.quantity import ONE, Quantity
from gpuherd.util.text import format_counts, joined, pluralize
from gpuherd.vendors.resources import AMOUNTS, GPU_RESOURCE

_MOST_ON_A_NODE = 512
_MOST_IN_ALL = 200_000


class NodeGpu(NamedTuple):
    """A GPU of a node in mode DevicePlugin, with its free capacity and the node's allocations."""

    nodes: list[str]  # the GPU's one node, as a list that all the node's GPUs share
    allocations: NodeAllocations
    capacity: GpuCapacity


def is_countable(resource: str, simulation: SimulationResult) -> bool:
    """Returns whether the resource counts devices. A resource of which nodes have very many is an amount."""
    if not is_extended(resource) or resource in AMOUNTS or resource in hami.IGNORED_RESOURCES:
        return False
    cluster = simulation.simulator.cluster
    others = (node for name, node in cluster.nodes.items() if not _is_ours(cluster, name, resource))
    counts = [_units(cluster, node, resource) for node in others]
    return max(counts, default=0) <= _MOST_ON_A_NODE and sum(counts) <= _MOST_IN_ALL


def plugin_gpus(simulation: SimulationResult) -> list[NodeGpu]:
    """Returns the GPUs of the nodes on which gpuherd offers GPUs as an extended resource."""
    simulator, gpus = simulation.simulator, list[NodeGpu]()
    for name, herd_node in simulator.cluster.reports.items():
        if name in simulator.cluster.nodes and any(gpu.resource for gpu in herd_node.status.gpus):
            nodes, allocations = [name], simulator.node_allocations(name)
            gpus += (NodeGpu(nodes, allocations, capacity) for capacity in allocations.free_capacity().gpus)
    return gpus


class PluginGpuFilter(DeviceFilter):
    """Classifies the GPUs of gpuherd's device plugins for one container's request."""

    noun = "GPU"

    def __init__(
        self, simulation: SimulationResult, request: ContainerGpuRequest, gpus: list[NodeGpu]
    ) -> None:
        self.request, self.count, self.gpus = request, request.gpus, gpus
        self._gpu_request, self._herd_nodes = simulation.gpu_request, simulation.simulator.cluster.reports
        several = len({container.container for container in self._gpu_request.containers}) > 1
        self.resource = request.resource
        self.container = request.container if several else ""
        self.label = f"{request.resource} of container {request.container}" if several else request.resource
        self.asks = pluralize(request.gpus, "GPU")
        if amounts := describe_request(request):
            self.asks += f", with {amounts}"
        if any(
            gpu.capacity.is_taken_whole_by(request)
            for gpu in gpus
            if gpu.capacity.status.resource == request.resource
        ):
            self.asks += f", whole, since it {why_whole(request)}"
        self.in_class_text = f"offered as {request.resource}"
        self.outcomes = [self._outcome(gpu.nodes[0], gpu.capacity) for gpu in gpus]

    def name_of(self, device: int) -> str:
        return f"{self.gpus[device].nodes[0]}/{self.gpus[device].capacity.status.name}"

    def nodes_of(self, device: int) -> Sequence[str]:
        return self.gpus[device].nodes

    def holders(self, device: int) -> Iterator[tuple[str, str]]:
        _, allocations, capacity = self.gpus[device]
        return (
            (Pod.kind, pod.pod.key) for pod in allocations.pods if capacity.status.name in pod.reservations
        )

    def describe(self, outcome: FilterOutcome, devices: list[int]) -> str:
        gpus, name = [self.gpus[device].capacity for device in devices], str(outcome.detail)
        match outcome.code:
            case ReasonCode.SELECTOR_MISMATCH if outcome.stage == FilterStage.CLASS:
                return f"offered as {format_counts(Counter(gpu.status.resource for gpu in gpus))}"
            case ReasonCode.SELECTOR_MISMATCH:
                models = Counter(f"{gpu.status.product or ''} [{gpu.status.pci_id}]".strip() for gpu in gpus)
                return f"rejected by the pod's {self._gpu_request.gpu_filter}, being {format_counts(models)}"
            case ReasonCode.INSUFFICIENT_CAPACITY:
                idle = outcome.stage == FilterStage.FEASIBILITY
                asked = " or ".join(dict.fromkeys(_shown(self.request.on(gpu.status), name) for gpu in gpus))
                amounts = format_counts(
                    Counter(_shown(gpu.total if idle else gpu.free, name) for gpu in gpus)
                )
                if idle:
                    return f"too small, giving at most {amounts} of {name} where it asks for {asked}"
                sharers = self.held_by(devices)
                return f"short of {name}, with {amounts} free where it takes {asked}, and shared{sharers}"
            case ReasonCode.IN_USE:
                return f"in use{self.held_by(devices)}"
        return name

    def _outcome(self, node: str, capacity: GpuCapacity) -> FilterOutcome:
        gpu, gpu_filter = capacity.status, self._gpu_request.gpu_filter
        each = self.request.on(gpu)
        if gpu.resource != self.request.resource:
            return FilterOutcome(FilterStage.CLASS, ReasonCode.SELECTOR_MISMATCH)
        if isinstance(decision := extender_decision(self._gpu_request, self._herd_nodes[node]), Reject):
            return FilterOutcome(
                FilterStage.FEASIBILITY, ReasonCode.EXTENDER_REFUSED, f"ruled out, since {decision.reason}"
            )
        if gpu_filter and not gpu_filter.accepts(gpu):
            return FilterOutcome(FilterStage.FEASIBILITY, ReasonCode.SELECTOR_MISMATCH)
        if not all(map(ge, capacity.total[1:], each[1:])):
            return _short(FilterStage.FEASIBILITY, capacity.total, each)
        if decision is PLACE and (reason := self._gpu_request.over_quota_on(gpu)):
            return FilterOutcome(FilterStage.STATE, ReasonCode.QUOTA_EXCEEDED, f"ruled out, since {reason}")
        if capacity.unschedulable and gpu.taints:
            taints = joined([f"{taint}:{taint.effect}" for taint in gpu.taints])
            return FilterOutcome(
                FilterStage.STATE, ReasonCode.TAINTED, f"tainted {taints} by gpuherd's agent"
            )
        if capacity.unschedulable:
            return FilterOutcome(FilterStage.STATE, ReasonCode.EXTENDER_REFUSED, capacity.unschedulable)
        if not capacity.shares or capacity.is_too_busy_for(self.request):
            return FilterOutcome(FilterStage.STATE, ReasonCode.IN_USE, gap=1.0)
        return (
            AVAILABLE if all(map(ge, capacity.free, each)) else _short(FilterStage.STATE, capacity.free, each)
        )


class ExtendedResourceFilter(DeviceFilter):
    """Classifies the units of an extended resource that no agent reports on. Only their number is known."""

    noun = "device"
    in_class_text = "on offer"

    def __init__(self, simulation: SimulationResult, resource: str) -> None:
        self.label = self.resource = resource
        self.count = -(-simulation.amounts[resource] // ONE)
        self.asks = f"{self.count} from a device plugin"
        self._node_requests = simulation.simulator.node_requests
        self._units: list[tuple[list[str], int]] = []
        self.outcomes = outcomes = list[FilterOutcome | None]()
        cluster = simulation.simulator.cluster
        for name, node in cluster.nodes.items():
            offered = int(node.status.allocatable.get(resource, Quantity(0)))
            if (total := _units(cluster, node, resource)) and not _is_ours(cluster, name, resource):
                free, nodes = max(self._node_requests.free(node, resource) // ONE, 0), [name]
                outcomes += [FilterOutcome(FilterStage.STATE, ReasonCode.IN_USE, gap=1.0)] * (
                    offered - free
                ) + [AVAILABLE] * free
                outcomes += [FilterOutcome(FilterStage.STATE, ReasonCode.INSUFFICIENT_RESOURCE)] * (
                    total - offered
                )
                self._units += ((nodes, number) for number in range(total))

    def name_of(self, device: int) -> str:
        nodes, number = self._units[device]
        return f"{nodes[0]}/{number + 1}"

    def names_on(self, node: str, devices: list[int]) -> str:
        return pluralize(len(devices), self.noun)

    def nodes_of(self, device: int) -> Sequence[str]:
        return self._units[device][0]

    def holders(self, device: int) -> Iterator[tuple[str, str]]:
        pods = self._node_requests.pods_on(self.nodes_of(device)[0])
        return ((Pod.kind, pod.key) for pod in pods if amounts_of(pod.spec)[self.resource])

    def describe(self, outcome: FilterOutcome, devices: list[int]) -> str:
        if outcome.code != ReasonCode.IN_USE:
            return "unhealthy, says their device plugin"
        one_of_each_node = {self.nodes_of(device)[0]: device for device in devices}
        return f"in use{self.held_by(one_of_each_node.values())}"


def _units(cluster: Cluster, node: Node, resource: str) -> int:
    """Returns how many devices the node's plugin has, the unhealthy ones too."""
    herd_node = cluster.herd_nodes.get(node.name)
    is_in_dra = herd_node and herd_node.spec.mode == "DRA" and not herd_node.spec.served_by
    if is_in_dra and GPU_RESOURCE.fullmatch(resource):
        # After a change of mode, the kubelet keeps the old plugin's capacity for five minutes.
        return int(node.status.allocatable.get(resource, Quantity(0)))
    return max(
        int(amounts.get(resource, Quantity(0))) for amounts in (node.status.capacity, node.status.allocatable)
    )


def _is_ours(cluster: Cluster, node: str, resource: str) -> bool:
    herd_node = cluster.reports.get(node)
    return bool(herd_node and any(gpu.resource == resource for gpu in herd_node.status.gpus))


def _short(stage: FilterStage, available: GpuResources, asked: GpuResources) -> FilterOutcome:
    name, has, needs = next(
        amounts
        for amounts in zip(GpuResources._fields, available, asked, strict=True)
        if amounts[0] != "shares" and amounts[1] < amounts[2]
    )
    return FilterOutcome(stage, ReasonCode.INSUFFICIENT_CAPACITY, name, 1 - has / needs)


def _shown(amounts: GpuResources, name: str) -> str:
    number: int = getattr(amounts, name)
    return Quantity(number).shortest if name == "memory" else str(number)
