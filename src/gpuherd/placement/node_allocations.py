"""Which pods hold what on one node, derived from API objects alone."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Final, NamedTuple

from msgspec.structs import replace

from gpuherd.apis.gpuherd.gpu_pool import AllocationPolicy, Unsized
from gpuherd.apis.gpuherd.herd_node import GpuStatus, HerdNode
from gpuherd.apis.gpuherd.placement import GpuReservations, Placement
from gpuherd.apis.k8s.core import UNSCHEDULABLE, Container, ContainerResources, Pod, PodStatus
from gpuherd.apis.k8s.taints import TOLERATIONS_ANNOTATION
from gpuherd.placement.annotations import PROTECTED, annotated_placement
from gpuherd.placement.capacity import NodeCapacity, free_capacity
from gpuherd.placement.fit import matches_request, place
from gpuherd.placement.gas_labels import DESCHEDULE_LABEL, DESCHEDULE_MARK, GasNodePolicy
from gpuherd.placement.request_parsing import asks_for_gpus, container_requests, parse_gpu_request
from gpuherd.placement.requests import CONSTRAINT_ANNOTATIONS, InvalidGpuRequestError, PodGpuRequest
from gpuherd.placement.reservations import resources_per_gpu

_KEPT = frozenset({*CONSTRAINT_ANNOTATIONS, *PROTECTED, DESCHEDULE_MARK, TOLERATIONS_ANNOTATION})
_STEPS_FOR_UNPLACED = 200  # few, since the guess is repeated at each change, and the agent decides


class Accept(Enum):
    """The extender lets the pod onto the node."""

    PLACE = auto()  # the extender must choose the pod's GPUs there
    PASS = auto()  # the pod may go there without that


class Reject(NamedTuple):
    """The extender keeps the pod off the node."""

    reason: str


ExtenderDecision = Accept | Reject
PLACE: Final = Accept.PLACE
PASS: Final = Accept.PASS

_SERVED_BY_ANOTHER = Reject("another device plugin serves the node's GPUs")
_NO_FRACTIONAL_SLOTS = Reject("the node's agent offers no fractional slots yet; see `gpuherd doctor`")
_NOT_FRACTIONAL = Reject("the node is in no fractional pool, so it cannot promise amounts or particular GPUs")


class PodAllocation(NamedTuple):
    """A pod with its placement, and what that reserves on each GPU."""

    pod: Pod
    placement: Placement
    reservations: GpuReservations

    @classmethod
    def of(cls, pod: Pod, placement: Placement, gpus: Iterable[GpuStatus]) -> "PodAllocation":
        return cls(pod, placement, resources_per_gpu(container_requests(pod), placement, gpus))


class NodeAllocations(NamedTuple):
    """A node's GPUs and placement settings, with the pods that hold the GPUs."""

    gpus: Sequence[GpuStatus]
    policy: AllocationPolicy
    unsized: Unsized
    gas_policy: GasNodePolicy
    pods: list[PodAllocation]

    def free_capacity(self, without: Iterable[str] = ()) -> NodeCapacity:
        """Returns the capacity that would be free if the pods with these UIDs were gone."""
        gone = set(without)
        reservations = (
            allocation.reservations for allocation in self.pods if allocation.pod.metadata.uid not in gone
        )
        return free_capacity(self.gpus, self.policy, self.unsized, self.gas_policy, reservations)


def allocation_from_annotations(pod: Pod, gpus: Sequence[GpuStatus]) -> PodAllocation | None:
    """Returns the allocation in the pod's annotations, or None if they are missing or do not match.

    The amounts always come from the pod's spec.
    """
    with suppress(InvalidGpuRequestError):
        placement = annotated_placement(pod, gpus) or {}
        # GAS's annotations have no place for init containers.
        unplaced = {container.name for container in pod.spec.init_containers} - placement.keys()
        requests = tuple(request for request in container_requests(pod) if request.container not in unplaced)
        if placement and matches_request(PodGpuRequest(requests), placement):
            return PodAllocation(pod, placement, resources_per_gpu(requests, placement, gpus))
    return None


def recorded_allocations(
    node: HerdNode, pods: Iterable[Pod], earlier: Iterable[PodAllocation] = ()
) -> tuple[list[PodAllocation], list[Pod]]:
    """Returns the pods' allocations, and the pods for which none is recorded.

    The agent's record overrides a pod's annotations. `earlier` is a previous result, and only saves work.
    """
    plugin = node.status.device_plugin
    records = {record.uid: record for record in plugin.placements}
    known = {allocation.pod.metadata.uid: allocation for allocation in earlier}
    allocations, unplaced = [], []
    for pod in pods:
        record, allocation = records.get(pod.metadata.uid), known.get(pod.metadata.uid)
        if allocation and allocation.pod == pod and (not record or record.containers == allocation.placement):
            allocations.append(allocation)
            continue
        with suppress(InvalidGpuRequestError):
            if record and not record.refusal:
                allocations.append(PodAllocation.of(pod, record.containers, node.status.gpus))
            elif record and pod.status.phase != "Running":
                continue  # it is about to be evicted
            elif plugin.slots == "Fractional" and (
                allocation := allocation_from_annotations(pod, node.status.gpus)
            ):
                allocations.append(allocation)
            else:
                unplaced.append(pod)
    return allocations, unplaced


def build_node_allocations(
    node: HerdNode, gas_policy: GasNodePolicy, recorded: Iterable[PodAllocation], unplaced: Iterable[Pod]
) -> NodeAllocations:
    """Returns the node's allocations, with a guess for each `unplaced` pod.

    A pod that bypassed the extender is counted where the agent is about to put it.
    """
    spec = node.spec
    allocations = NodeAllocations(
        node.status.gpus, spec.allocation_policy, spec.unsized_containers, gas_policy, list(recorded)
    )
    steps = _STEPS_FOR_UNPLACED
    for pod in unplaced:
        with suppress(InvalidGpuRequestError):
            gpu_request = parse_gpu_request(pod)
            if (steps := steps - (allowed := 2 * len(gpu_request.containers) + 4)) < 0:
                break
            if not isinstance(placement := place(gpu_request, allocations.free_capacity(), allowed), str):
                allocations.pods.append(PodAllocation.of(pod, placement, allocations.gpus))
    return allocations


def extender_decision(gpu_request: PodGpuRequest, node: HerdNode) -> ExtenderDecision:
    """Returns what the extender must do with a pod on this node."""
    if not gpu_request.containers:
        return PASS
    others = node.spec.served_by
    served_by_another = others and any(request.resource in others for request in gpu_request.containers)
    if node.status.device_plugin.slots == "Fractional" and not served_by_another:
        return PLACE
    if others:
        return _SERVED_BY_ANOTHER if gpu_request.needs_placing else PASS
    if node.spec.fractional:
        return _NO_FRACTIONAL_SLOTS
    return _NOT_FRACTIONAL if gpu_request.needs_placing else PASS


def strip_pod(pod: Pod) -> Pod | None:
    """Returns the pod with only the fields that placement needs, or None if it asks for no GPU."""
    spec, metadata = pod.spec, pod.metadata
    if not any(map(asks_for_gpus, (*spec.containers, *spec.init_containers))):
        return None

    def stripped(container: Container) -> Container:
        asked = container.resources.requests | container.resources.limits
        limits = {name: amount for name, amount in asked.items() if "/" in name}
        return Container(
            container.name, container.restart_policy, resources=ContainerResources(limits=limits)
        )

    return Pod(
        metadata=replace(
            metadata,
            labels={key: value for key, value in metadata.labels.items() if key == DESCHEDULE_LABEL},
            annotations={key: value for key, value in metadata.annotations.items() if key in _KEPT},
            owner_references=(),
        ),
        spec=replace(
            spec,
            containers=tuple(map(stripped, spec.containers)),
            init_containers=tuple(map(stripped, spec.init_containers)),
            resource_claims=(),
        ),
        status=PodStatus(
            pod.status.phase, pod.status.nominated_node_name, (UNSCHEDULABLE,) if pod.unschedulable else ()
        ),
    )
