"""Scores the nodes for any pod, and keeps the ranker's picture of them current."""

import asyncio
from collections.abc import Iterator
from itertools import compress, filterfalse
from typing import NamedTuple

import numpy as np

from gpuherd.accounting.allocations import listed_gpus
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.placement import GpuReservations
from gpuherd.apis.k8s.core import Node, Pod
from gpuherd.apis.k8s.resource import DeviceClass
from gpuherd.dra.slices import in_first_fit_order
from gpuherd.extender.controller.cache import SchedulerCache
from gpuherd.extender.controller.claim_cache import ClaimCache
from gpuherd.extender.controller.fit_cache import FitCache
from gpuherd.extender.controller.host_loads import HostLoads
from gpuherd.extender.protocol import PodToSchedule
from gpuherd.kube.manager import Manager
from gpuherd.packing import demand as demands
from gpuherd.packing import scores
from gpuherd.packing.demand import Demand, HostAmounts
from gpuherd.packing.ranker import REMEMBERED_PODS, NodeRoom, Ranker
from gpuherd.placement.capacity import free_gpus
from gpuherd.placement.gas_labels import GasNodePolicy
from gpuherd.placement.request_parsing import container_requests
from gpuherd.placement.requests import InvalidGpuRequestError, PodGpuRequest
from gpuherd.util.tasks import wait_for_event

_EXPECT_SECONDS = 10.0  # from a pod's scores to its binding, in a burst
_MOST_UPDATES_IN_A_CALL = 100  # the others are left to `run`, so that no call takes long
_UPDATE_PAUSE_SECONDS = 1.0


class _Expected(NamedTuple):
    """A pod that the scheduler is about to bind to the node with the best score."""

    key: str
    node: str
    host: HostAmounts
    best_gpus: list[str]
    reservations: GpuReservations
    timer: asyncio.TimerHandle


class Scorer:
    """Scores nodes by the capacity that a pod would make useless there.

    The scheduler asks about the next pod before it has bound the last. So a pod counts on its best node from
    the moment that it is scored, or a burst would all go there. That affects only scores, never the filter.
    """

    def __init__(self, manager: Manager, cache: SchedulerCache, fits: FitCache) -> None:
        self._cache = cache
        self._fits = fits
        self._nodes = manager.informer(Node)
        self._herd_nodes = manager.informer(HerdNode)
        self._ranker = Ranker()
        self._outdated: dict[str, None] = {}  # the latest change last
        self._changed = asyncio.Event()
        self._expected: dict[str, _Expected] = {}  # by UID
        self._expected_on: dict[str, dict[str, _Expected]] = {}  # by node and UID
        self._in_mode_dra: set[str] = set()
        self._avoided: set[str] = set()  # the nodes that get a score only if there is no other
        self._loads = HostLoads(cache.pods, self._node_changed)
        self._claims = ClaimCache(manager.client, manager.informer(DeviceClass), self._node_changed)
        cache.listeners.append(self._node_changed)
        cache.pods.add_handler(self._pod_changed)
        manager.add_task("watching claims for scores", self._claims.run)
        manager.add_task("reading claims for scores", self._await_claims)
        manager.add_task("updating the nodes' scores", self._run)

    async def scores(
        self, pod: PodToSchedule, gpu_request: PodGpuRequest, nodes: list[str]
    ) -> dict[str, int]:
        """Returns the nodes' scores, from 1 to 10. A node that is left out has 0."""
        if self._in_mode_dra:
            self._claims.needed.set()
        host, resource = HostAmounts.requested_by(pod.spec), None
        if gpu_request.containers:
            demand = demands.of_containers(gpu_request.containers, host)
            resource = gpu_request.containers[0].resource
            self._ranker.observe(pod.metadata.uid, resource, demand)
        else:
            demand = demands.of_device_requests(await self._claims.gpu_requests(pod), host)
        self._forget(pod.metadata.uid)
        self._loads.note_scored(pod.key)
        self._update(_MOST_UPDATES_IN_A_CALL)
        if self._avoided:
            nodes = list(filterfalse(self._avoided.__contains__, nodes)) or nodes
        if gpu_request.preferences.node_policy:
            result = self._own_scores(pod, gpu_request, nodes)
        else:
            result = self._ranked(pod, gpu_request, demand, resource, nodes)
        if pod.has_preferences:
            return {node: score // scores.YIELDING for node, score in result.items()}
        return result

    def best_gpus(self, pod: Pod, gpu_request: PodGpuRequest, node: str) -> list[str]:
        """Returns the GPUs that are best for a pod that is being bound. It is then no longer expected."""
        expected = self._expected.get(pod.metadata.uid)
        self._forget(pod.metadata.uid)
        if expected and expected.node == node:
            return expected.best_gpus
        if node in self._outdated or node in self._expected_on:
            # The pods that were scored after this one have yet to be bound, so they must not count.
            self._ranker.set_node(node, self._room(node, expected={}))
            self._node_changed(node)
        demand = demands.of_containers(gpu_request.containers, self._loads.of_pod(pod.key))
        return self._ranker.best_gpus(demand, gpu_request.containers[0].resource, node)

    def _ranked(
        self,
        pod: PodToSchedule,
        gpu_request: PodGpuRequest,
        demand: Demand,
        resource: str | None,
        nodes: list[str],
    ) -> dict[str, int]:
        costs = self._ranker.costs(demand, resource, nodes)
        if not demand.gpus:
            result = scores.for_other_pod(nodes, costs)
            is_certain = len(result) == 1
        else:
            result = scores.for_gpu_pod(nodes, costs, yielding=pod.has_preferences)
            is_certain = bool(result)
        if is_certain and not pod.has_preferences:
            self._expect(pod, demand, resource, next(iter(result)))
        if gpu_request.containers and (unranked := np.isinf(costs)).any():
            result |= self._own_scores(pod, gpu_request, list(compress(nodes, unranked.tolist())))
        return result

    def _own_scores(self, pod: Pod, gpu_request: PodGpuRequest, nodes: list[str]) -> dict[str, int]:
        """Returns the scores that follow from each node alone, as they do in a pool that spreads pods."""
        results = zip(nodes, self._fits.score_nodes(pod, gpu_request, nodes).results, strict=True)
        return {node: score for node, score in results if isinstance(score, int) and score}

    def _expect(self, pod: Pod, demand: Demand, resource: str | None, node: str) -> None:
        uid, best = pod.metadata.uid, self._ranker.best_gpus(demand, resource, node) if demand.gpus else []
        reservations = self._ranker.reservations(demand, resource, node, best)
        timer = asyncio.get_running_loop().call_later(_EXPECT_SECONDS, self._forget, uid)
        self._expected[uid] = _Expected(pod.key, node, demand.host, best, reservations, timer)
        self._expected_on.setdefault(node, {})[uid] = self._expected[uid]
        self._node_changed(node)

    def _forget(self, uid: str) -> None:
        if expected := self._expected.pop(uid, None):
            expected.timer.cancel()
            del self._expected_on[expected.node][uid]
            if not self._expected_on[expected.node]:
                del self._expected_on[expected.node]
            self._node_changed(expected.node)

    def _pod_changed(self, pod: Pod) -> None:
        if pod.spec.node_name or not self._cache.current(pod):
            self._forget(pod.metadata.uid)
        if self._cache.pods.synced.is_set():
            self._observe(pod)

    def _observe(self, pod: Pod) -> None:
        try:
            requests = container_requests(pod)
        except InvalidGpuRequestError:
            return
        if requests:  # a pod that waits counts too, or the pods that never find room would never be missed
            demand = demands.of_containers(requests, self._loads.of_pod(pod.key))
            self._ranker.observe(pod.metadata.uid, requests[0].resource, demand)

    def _node_changed(self, node: str) -> None:
        self._outdated.pop(node, None)
        self._outdated[node] = None
        self._changed.set()

    async def _await_claims(self) -> None:
        await self._claims.informer.synced.wait()
        for node in self._in_mode_dra:
            self._node_changed(node)

    async def _run(self) -> None:
        await self._cache.pods.synced.wait()
        # The ranker would forget all but the last few thousand, so it gets a sample of that size.
        for pod in self._cache.sample_of_pods(REMEMBERED_PODS):
            self._observe(pod)
        while True:
            await wait_for_event(self._changed, None)
            while self._outdated:
                self._update(1)
                await asyncio.sleep(0)
            await asyncio.sleep(_UPDATE_PAUSE_SECONDS)  # a busy node is then worked out once, not many times

    def _update(self, most: int) -> None:
        for _ in range(min(most, len(self._outdated))):
            node, _ = self._outdated.popitem()
            taints = self._nodes.items[node].spec.taints if node in self._nodes.items else ()
            if self._cache.keeps_room(node) or any(taint.effect == "PreferNoSchedule" for taint in taints):
                self._avoided.add(node)
            else:
                self._avoided.discard(node)
            self._ranker.set_node(node, self._room(node, self._expected_on.get(node, {})))

    def _room(self, name: str, expected: dict[str, _Expected]) -> NodeRoom | None:
        """Returns what the node has free, or None if it is not to be packed."""
        node, herd_node = self._nodes.items.get(name), self._herd_nodes.items.get(name)
        self._in_mode_dra.discard(name)
        if not (node and herd_node and herd_node.spec.serves):
            return None
        spec, status = herd_node.spec, herd_node.status
        held: list[GpuReservations] = []
        holders: dict[str, str] = {}  # the keys of the pods that hold GPUs, by UID
        if spec.mode == "DRA":
            self._in_mode_dra.add(name)
            if not self._claims.informer.synced.is_set():
                return None
            statuses = in_first_fit_order(demands.with_instances_as_shares(status), largest_first=False)
            gas_policy = GasNodePolicy()
            held += self._held_by_claims(herd_node, holders)
        elif spec.allocation_policy != "balanced" and (spec.fractional or spec.max_shares == 1):
            allocations = self._cache.allocations(name)
            statuses, gas_policy = list(allocations.gpus), allocations.gas_policy
            held += (allocation.reservations for allocation in allocations.pods)
            holders |= {each.pod.metadata.uid: each.pod.key for each in allocations.pods}
        else:
            return None
        allocatable = HostAmounts.allocatable_on(node)
        free = allocatable.less(self._loads.on_node(name))
        for key in filter(self._loads.waits, holders.values()):
            free = free.less(self._loads.of_pod(key))
        for uid, pod in expected.items():
            if uid not in holders and not self._loads.is_bound(pod.key):
                free = free.less(pod.host)
                held.append(pod.reservations)
        return NodeRoom(
            free_gpus(
                statuses, "WholeGpu" if spec.mode == "DRA" else spec.unsized_containers, gas_policy, held
            ),
            free,
            allocatable,
            first_fit=spec.mode == "DRA",
            unscored=self._loads.unscored_on(name),
        )

    def _held_by_claims(self, node: HerdNode, holders: dict[str, str]) -> Iterator[GpuReservations]:
        """Yields what each of the node's claims holds. It adds their pods to `holders` and to the mix."""
        resources = {gpu.name: gpu.plugin_resource for gpu in node.status.gpus}
        listed = listed_gpus(node)
        for claim in self._claims.on_node.get(node.name):
            if reservations := demands.reservations_of(claim, listed):
                yield reservations
                for pod in claim.pods:
                    key = holders[pod.uid] = f"{claim.metadata.namespace}/{pod.name}"
                    if resource := resources.get(next(iter(reservations))):
                        demand = demands.of_reservations(reservations, self._loads.of_pod(key))
                        self._ranker.observe(pod.uid, resource, demand)
