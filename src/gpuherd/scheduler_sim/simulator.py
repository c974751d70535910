"""The scheduler's verdict on a pod, over all nodes."""

from collections import Counter
from dataclasses import replace as replace_fields
from functools import cache, cached_property

from msgspec.structs import replace

from gpuherd.apis.external import hami
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.core_full import Pod
from gpuherd.apis.k8s.meta import ApiObject
from gpuherd.apis.k8s.pod_resources import amounts_of, is_extended
from gpuherd.apis.k8s.resource import ClaimStatus, ResourceClaim
from gpuherd.apis.k8s.versions import SchedulerBug
from gpuherd.placement.capacity import NodeCapacity
from gpuherd.placement.fit import score
from gpuherd.placement.gas_labels import read_gas_policy
from gpuherd.placement.hami_quotas import NamespaceQuota, usage_on
from gpuherd.placement.node_allocations import (
    PLACE,
    NodeAllocations,
    Reject,
    build_node_allocations,
    extender_decision,
    recorded_allocations,
)
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.placement.requests import InvalidGpuRequestError, PodGpuRequest
from gpuherd.scheduler_sim.allocation_state import SearchContext
from gpuherd.scheduler_sim.cluster import Cluster, Scheduler
from gpuherd.scheduler_sim.device_index import DeviceIndex
from gpuherd.scheduler_sim.device_state import DeviceStates
from gpuherd.scheduler_sim.match_table import MatchTable
from gpuherd.scheduler_sim.node_filters import NodeRequests, filter_node
from gpuherd.scheduler_sim.node_results import NodeResult, NodeResults
from gpuherd.scheduler_sim.reasons import FailureReason, ReasonCode
from gpuherd.scheduler_sim.requests import Alternatives, ClaimConstraint, resolve_requests
from gpuherd.scheduler_sim.search import StepLimit
from gpuherd.scheduler_sim.selectors import CelCache, Selectors

STEPS = 200_000
_MIN_FEASIBLE_NODES = 100  # the scheduler may stop looking once it has found this many nodes


class Simulator:
    """Simulates the scheduling of pods in one cluster, and caches whatever does not depend on the pod."""

    def __init__(self, cluster: Cluster, scheduler: Scheduler, cel_cache: CelCache) -> None:
        self.cluster = cluster
        self.scheduler = scheduler
        self.cel_cache = cel_cache
        self.quotas: dict[str, NamespaceQuota] = {}  # by namespace, those that have been counted
        # By node. It takes much memory, so only a caller that simulates many pods sets it.
        self.capacities: dict[str, tuple[NodeAllocations, NodeCapacity]] | None = None

    @classmethod
    def of(cls, cluster: Cluster, cel_cache: CelCache) -> "Simulator":
        return cls(cluster.with_assumed_nodes(), Scheduler.of(cluster), cel_cache)

    @cached_property
    def device_index(self) -> DeviceIndex:
        return DeviceIndex(self.cluster.slices.values(), self.cluster.nodes, self.scheduler.version)

    @cached_property
    def selectors(self) -> Selectors:
        return Selectors(self.device_index, self.cel_cache)

    @cached_property
    def states(self) -> DeviceStates:
        return DeviceStates(self.cluster, self.scheduler, self.device_index, self.selectors)

    @cached_property
    def node_requests(self) -> NodeRequests:
        return NodeRequests(self.cluster)

    def quota_of(self, namespace: str) -> NamespaceQuota:
        """Returns the namespace's limits on HAMi's resources, and what its bound pods use of them."""
        if namespace not in self.quotas:
            limits, used = self.cluster.quota_limits.get(namespace, []), Counter[str]()
            for name, herd_node in self.cluster.herd_nodes.items() if limits else ():
                own = [pod for pod in self.node_requests.pods_on(name) if pod.metadata.namespace == namespace]
                for _, usage in usage_on(herd_node, own):
                    used.update(usage)
            self.quotas[namespace] = NamespaceQuota(limits, used)
        return self.quotas[namespace]

    def simulate(self, pod: Pod, steps: int = STEPS) -> "SimulationResult":
        """Simulates the scheduling of the pod on every node.

        Like the scheduler, the simulation deallocates a claim that blocks the pod and serves no other pod.
        """
        if pod.spec.node_name and pod.key in self.cluster.pods:  # a bound pod must not compete with itself
            return self.having([], [pod]).simulate(pod, steps)
        simulation = SimulationResult(self, pod, steps)
        if simulation.verdict is False and (claim := simulation.claim_to_deallocate()):
            simulation = self.having([replace(claim, status=ClaimStatus())]).simulate(pod, steps)
            simulation.deallocated_claims.append(claim.name)
        return simulation

    def having(self, objects: list[ApiObject], without: list[ApiObject] | None = None) -> "Simulator":
        """Returns a simulator for the cluster with `objects` added or replaced, and `without` removed.

        The device index is reused, so the change may only affect pods, claims, templates, classes or quotas,
        or uncordon a node.
        """
        simulator = Simulator(self.cluster.having(objects, without or ()), self.scheduler, self.cel_cache)
        simulator.device_index, simulator.selectors = self.device_index, self.selectors
        claims = [obj for obj in (*objects, *(without or ())) if isinstance(obj, ResourceClaim)]
        freed = [old for claim in claims if (old := self.cluster.claims.get(claim.key)) and old.results]
        taken = any(isinstance(obj, ResourceClaim) and obj.results for obj in objects)
        if simulator.cluster.classes is self.cluster.classes and not taken:
            simulator.states = self.states.without(freed) if freed else self.states
        if not without:
            simulator.node_requests = self.node_requests
        return simulator

    def without(self, bugs: frozenset[SchedulerBug]) -> "Simulator":
        """Returns a simulator whose scheduler does not have these bugs."""
        simulator = self.having([])
        simulator.scheduler = self.scheduler._replace(defects=self.scheduler.defects - bugs)
        if SchedulerBug.SHARES_HOLD_NO_COUNTERS in bugs and any(
            state.counters for state in self.states.states
        ):
            del simulator.states
        return simulator

    def only(self, node: str, pod: Pod) -> "Simulator":
        """Returns a simulator for one node, with only the slices, claims and pods that bear on the
        pod there.
        """
        cluster, device_index = self.cluster, self.device_index
        specs = (device_index.specs[pool.slices[0]] for pool in device_index.pools.get(node, ()))
        slices = [index for spec in specs for index in device_index.members[spec.driver, spec.pool.name]]
        claims = [
            claim
            for index in slices
            for device in device_index.spans[index]
            for claim in self.states.holders(device)
        ]
        claims += cluster.claims_of(pod)
        users = (
            cluster.pods.get(f"{claim.metadata.namespace}/{user.name}")
            for claim in claims
            for user in claim.pods
        )
        small = replace_fields(
            cluster,
            nodes={node: cluster.nodes[node]},
            slices={device_index.slices[index].key: device_index.slices[index] for index in slices},
            claims={claim.key: claim for claim in claims},
            pods={other.key: other for other in (*self.node_requests.pods_on(node), *users) if other},
        )
        return Simulator(small, self.scheduler, self.cel_cache)

    def node_allocations(self, node: str) -> NodeAllocations:
        """Returns the extender's record of what is allocated on the node's GPUs."""
        herd_node = self.cluster.reports[node]
        gas_policy = read_gas_policy(self.cluster.nodes[node].metadata.labels, herd_node.status.gpus)
        return build_node_allocations(
            herd_node, gas_policy, *recorded_allocations(herd_node, self.node_requests.pods_on(node))
        )

    def allocations_and_capacity(self, node: str) -> tuple[NodeAllocations, NodeCapacity]:
        """Returns the node's allocations, and what they leave free."""
        known = {} if self.capacities is None else self.capacities
        if node not in known:
            allocations = self.node_allocations(node)
            known[node] = allocations, allocations.free_capacity()
        return known[node]


class SimulationResult:
    """The outcome of scheduling one pod: the result on each node, and the overall verdict."""

    def __init__(self, simulator: Simulator, pod: Pod, steps: int, *, search: bool = True) -> None:
        """Without `search` there is no verdict, and the caller asks `results_ignoring` about some nodes."""
        self.simulator = simulator
        self.pod = pod
        self.device_requests = resolve_requests(pod, simulator.cluster, simulator.scheduler)
        self.deallocated_claims: list[str] = []  # the claims that were deallocated to reach this result
        self.amounts = amounts_of(pod.spec)
        self.gpu_request = PodGpuRequest(())
        try:
            self.gpu_request = parse_gpu_request(pod)
        except InvalidGpuRequestError as error:
            if simulator.scheduler.extender:
                self.device_requests.problems.append(FailureReason(ReasonCode.INVALID_REQUEST, str(error)))
        if simulator.scheduler.extender:
            for name in hami.IGNORED_RESOURCES:  # as the configuration that calls the extender says
                self.amounts.pop(name, None)
            self.gpu_request = simulator.quota_of(pod.metadata.namespace).restrict(self.gpu_request)
        self._steps = steps
        self._requests = tuple(self.device_requests.requests)
        # The pod's extended resources that DRA can serve.
        self._may_use_dra = {request.resource for request in self.device_requests.all_alternatives} - {""}
        self._nodes = {} if self.device_requests.problems else simulator.cluster.nodes
        self.node_filter_failure = cache(self._node_filter_failure)
        self.shortage = cache(self._shortage)
        self.plugin_failure = cache(self._plugin_failure)
        self.node_results = (
            self.results_ignoring(frozenset(), list(self._nodes)) if self._nodes and search else {}
        )

    @cached_property
    def table(self) -> MatchTable:
        simulator = self.simulator
        return MatchTable(
            self.device_requests.all_alternatives,
            simulator.cluster,
            simulator.scheduler,
            simulator.selectors,
            simulator.states,
        )

    def results_ignoring(
        self, ignored: frozenset[ClaimConstraint | ReasonCode], nodes: list[str]
    ) -> dict[str, NodeResult]:
        """Returns the search's result on each of the nodes, with some constraints or all counters ignored."""
        simulator, scheduler = self.simulator, self.simulator.scheduler
        bugs = scheduler.defects if scheduler.shares else scheduler.defects - {SchedulerBug.CAPACITY_BY_SLOT}
        context = SearchContext(simulator.device_index, simulator.states, self.table, bugs, ignored)
        results = NodeResults(context, scheduler, StepLimit(self._steps))
        return {node: results.on(node, self.requests_on(node)) for node in nodes}

    def requests_on(self, node: str) -> tuple[Alternatives, ...]:
        """Returns the pod's DRA requests on the node. An extended resource that the node itself has needs
        none.
        """
        if not self._may_use_dra:
            return self._requests
        own = self.plugin_resources(node)
        requests = tuple(choices for choices in self._requests if choices[0].resource not in own)
        doubled = SchedulerBug.PLUGIN_AND_DRA in self.simulator.scheduler.defects and (
            requests or self.device_requests.allocated
        )
        return self._requests if doubled else requests

    def plugin_resources(self, node: str) -> list[str]:
        """Returns the pod's extended resources that a device plugin, and not DRA, must serve on the node."""
        offered = self._nodes[node].status.allocatable
        zero_counts = SchedulerBug.ZERO_ALLOCATABLE in self.simulator.scheduler.defects
        return [
            name
            for name in filter(is_extended, self.amounts)
            if name not in self._may_use_dra or ((own := offered.get(name)) and (zero_counts or own.nanos))
        ]

    def _node_filter_failure(self, node: str) -> FailureReason | None:
        return (
            None
            if Node.kind in self.simulator.cluster.list_errors
            else filter_node(self.pod, self._nodes[node])
        )

    def _shortage(self, node: str) -> FailureReason | None:
        ordinary = ["pods", *(name for name in self.amounts if not is_extended(name))]
        return self.simulator.node_requests.shortage(self._nodes[node], self.amounts, ordinary)

    def _plugin_failure(self, node: str) -> FailureReason | None:
        """Returns why the node's device plugins cannot serve the pod, or None.

        The extender's accounting is checked first, and then the scheduler's.
        """
        resources, gpu_request = self.plugin_resources(node), self.gpu_request
        simulator, herd_node = self.simulator, self.simulator.cluster.reports.get(node)
        # The extender also refuses a node on which DRA would give the pod a GPU without its amounts.
        if (
            herd_node
            and simulator.scheduler.extender
            and (
                gpu_request.needs_placing
                or any(request.resource in resources for request in gpu_request.containers)
            )
        ):
            decision = extender_decision(gpu_request, herd_node)
            if decision is PLACE:
                fit = score(gpu_request, simulator.allocations_and_capacity(node)[1])
                if isinstance(fit, str):
                    return FailureReason(ReasonCode.EXTENDER_REFUSED, fit)
                if not self._nodes[node].status.allocatable:
                    return None
            elif isinstance(decision, Reject):
                return FailureReason(ReasonCode.EXTENDER_REFUSED, decision.reason)
        if not resources:
            return None
        if not self._nodes[node].status.allocatable:
            return FailureReason(
                ReasonCode.INSUFFICIENT_RESOURCE, f"the node has no {resources[0]}", resources[0]
            )
        return simulator.node_requests.shortage(self._nodes[node], self.amounts, resources)

    def _out_of_reach(self, node: str) -> list[ResourceClaim]:
        labels = self._nodes[node].metadata.labels
        selectors = (
            (claim, claim.status.allocation and claim.status.allocation.node_selector)
            for claim in self.device_requests.allocated
        )
        return [claim for claim, selector in selectors if selector and not selector.matches(node, labels)]

    def allocated_elsewhere(self, node: str) -> FailureReason | None:
        """Returns a reason if one of the pod's claims already has devices that the node cannot reach."""
        for claim in self._out_of_reach(node):
            devices = f"{claim.results[0].pool}/{claim.results[0].device}" if claim.results else "its devices"
            message = f"claim {claim.name} already has {devices}, which the node does not reach"
            return FailureReason(ReasonCode.ALLOCATED_ELSEWHERE, message, claim.key)
        return None

    def is_searched(self, node: str) -> bool:
        """Returns whether the scheduler gets as far as the claims on this node."""
        return not (self.node_filter_failure(node) or self.plugin_failure(node) or self.shortage(node))

    @cached_property
    def aborting_nodes(self) -> list[str]:
        """Returns the nodes on which the scheduler may abandon the pod's whole attempt."""
        return [node for node, result in self.node_results.items() if result.abort and self.is_searched(node)]

    @cached_property
    def candidate_nodes(self) -> list[str]:
        """Returns the nodes that pass every other check, and on which the pod's claims may fit."""
        nodes = (node for node, result in self.node_results.items() if result.may_fit)
        return [node for node in nodes if self.is_searched(node) and not self.allocated_elsewhere(node)]

    @cached_property
    def nodes(self) -> list[str]:
        """Returns the nodes on which the pod certainly fits, or none if any node may abort the attempt."""
        return (
            []
            if self.aborting_nodes
            else sorted(node for node in self.candidate_nodes if self.node_results[node].fits)
        )

    @cached_property
    def verdict(self) -> bool | None:
        """Returns whether the pod can be scheduled, or None if that cannot be determined."""
        if any(problem.code == ReasonCode.UNDECIDED for problem in self.device_requests.problems):
            return None
        if self.nodes or not self.candidate_nodes:
            return bool(self.nodes)
        stopped = (
            any(self.node_results[node].always_aborts for node in self.aborting_nodes)
            and len(self.candidate_nodes) < _MIN_FEASIBLE_NODES
        )
        return False if stopped else None

    def claim_to_deallocate(self) -> ResourceClaim | None:
        """Returns an allocated claim that keeps the pod off a node that suits it, and that no other pod
        reserves.
        """
        if self.aborting_nodes or not self.device_requests.allocated:
            return None
        nodes = (node for node, result in self.node_results.items() if result.fits and self.is_searched(node))
        claims = (claim for node in nodes for claim in self._out_of_reach(node))
        uid = self.pod.metadata.uid
        return next(
            (claim for claim in claims if all(user.uid == uid for user in claim.status.reserved_for)), None
        )
