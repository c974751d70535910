"""The extender's cache of which pods hold which GPUs on each node.

Everything in it follows from API objects, except the binds under way and the room kept for nominated pods.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from msgspec.structs import replace

from gpuherd.accounting.controller.pod_cache import GpuPodCache
from gpuherd.apis.external import hami
from gpuherd.apis.external.hami_protocol import REGISTER
from gpuherd.apis.gpuherd.gpu_preemption import GpuPreemption
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.core import Node, Pod
from gpuherd.kube.index import Index
from gpuherd.kube.informer import Informer
from gpuherd.placement.gas_labels import gas_labels, read_gas_policy
from gpuherd.placement.gas_node import herd_node_from_gas_labels
from gpuherd.placement.node_allocations import (
    PASS,
    ExtenderDecision,
    NodeAllocations,
    PodAllocation,
    Reject,
    build_node_allocations,
    extender_decision,
    recorded_allocations,
)
from gpuherd.placement.requests import PodGpuRequest

K = TypeVar("K")
V = TypeVar("V")

_MAX_CACHED = 32
_SERVED_BY_HAMI = Reject(
    "HAMi's plugin serves the node, and refuses pods that its own scheduler has not bound"
)
_UNKNOWN_NODE = Reject("gpuherd has no HerdNode for the node yet")


class AssumedPods:
    """Reserves GPU capacity, for a limited time, for pods that the API does not yet show on their node."""

    def __init__(self, on_change: Callable[[str], None]) -> None:
        self.by_node: dict[str, dict[str, PodAllocation]] = {}
        self._timers: dict[str, dict[str, asyncio.TimerHandle]] = {}  # by UID and node
        self._on_change = on_change

    def on(self, node: str) -> dict[str, PodAllocation]:
        """Returns the node's reservations, by pod UID."""
        return self.by_node.get(node, {})

    def assume(self, node: str, allocation: PodAllocation, seconds: float) -> None:
        """Reserves the allocation on the node until it is forgotten, or `seconds` have passed."""
        uid = allocation.pod.metadata.uid
        self.forget(uid, node)
        self.by_node.setdefault(node, {})[uid] = allocation
        timer = asyncio.get_running_loop().call_later(seconds, self.forget, uid, node)
        self._timers.setdefault(uid, {})[node] = timer
        self._on_change(node)

    def forget(self, uid: str, only: str | None = None) -> None:
        """Drops the pod's reservations on every node, or on the node `only`."""
        timers = self._timers.get(uid, {})
        for node in [node for node in timers if only in (None, node)]:
            timers.pop(node).cancel()
            del self.by_node[node][uid]
            if not self.by_node[node]:
                del self.by_node[node]
            self._on_change(node)
        if not timers:
            self._timers.pop(uid, None)


class SchedulerCache:
    """Holds the GPU pods of each node.

    A pod counts until it has ended or is gone, so a terminating pod still holds its GPUs.
    """

    def __init__(self, pods: GpuPodCache, nodes: Informer[Node], herd_nodes: Informer[HerdNode]) -> None:
        self.pods = pods.informer
        self._bound = self.pods.add_index(_node_if_bound)
        self._ending = self.pods.add_index(lambda pod: _node_if_bound(pod) if pod.ending else ())
        self._by_node = pods.by_node
        self.pods.add_handler(self._pod_changed)
        self.binding = AssumedPods(self.node_changed)
        self.nominated = AssumedPods(self.node_changed)  # nominated pods yield to a higher priority
        self.listeners: list[Callable[[str], None]] = []  # each gets a node whose allocations have changed
        # Gets each pod that the scheduler nominates.
        self.on_nomination: Callable[[Pod], None] = lambda _: None
        self._preemptions: Index[GpuPreemption] | None = None  # those that keep room, by node
        self._nodes = nodes
        self._herd_nodes = herd_nodes
        self._priorities: Counter[int] = Counter()  # of the bound pods
        self._allocations: dict[str, list[PodAllocation]] = {}  # for the most recently used nodes
        nodes.on_change_of(_relevant_in_node, self.node_changed)
        herd_nodes.on_change_of(_relevant_in_herd_node, self.node_changed)

    def follow(self, preemptions: Informer[GpuPreemption]) -> None:
        self._preemptions = preemptions.add_index(lambda each: [each.spec.node] if each.keeps_room else [])
        self._preemptions.add_handler(self.node_changed)

    def keeps_room(self, node: str) -> bool:
        """Returns whether a GpuPreemption keeps room on the node, so that other pods may be refused there."""
        return self._preemptions is not None and node in self._preemptions.values

    def pods_on(self, node: str) -> Collection[Pod]:
        return self._bound.view(node)

    def has_ending_pods(self, node: str) -> bool:
        return node in self._ending.values

    def unbound_pods(self) -> list[Pod]:
        return self._by_node.get("")

    def sample_of_pods(self, size: int) -> Iterator[Pod]:
        """Yields about `size` bound pods, and up to as many waiting ones.

        Every node has some in the sample, so that a rare kind of node is not missed.
        """
        nodes = self._bound.values
        for node in nodes:
            yield from self._bound.sample(node, math.ceil(size / len(nodes)))
        yield from self._by_node.sample("", size)

    @property
    def node_names(self) -> list[str]:
        return list(self._herd_nodes.items)

    def knows(self, node: str) -> bool:
        return node in self._herd_nodes.items

    def is_fractional_and_only_ours(self, node: str) -> bool:
        herd_node = self._herd_node(node) if self.knows(node) else None
        if herd_node is None or herd_node.spec.served_by:
            return False
        return herd_node.status.device_plugin.slots == "Fractional"

    def holds_any_below(self, priority: int) -> bool:
        """Returns whether any bound GPU pod has a lower priority than this."""
        return any(number and other < priority for other, number in self._priorities.items())

    def current(self, pod: Pod) -> Pod | None:
        """Returns the cached version of the pod with this UID, or None."""
        cached = self.pods.items.get(pod.key)
        return cached if cached and cached.metadata.uid == pod.metadata.uid else None

    def node_changed(self, node: str) -> None:
        """Tells the listeners to drop what they have computed for the node."""
        for listener in self.listeners:
            listener(node)

    def after_first_sync(self) -> None:
        """Announces every node and each nominated pod, since the first list of pods announces nothing."""
        for node in self._herd_nodes.items:
            self.node_changed(node)
        for pod in self.unbound_pods():
            self._pod_changed(pod)

    def _herd_node(self, node: str) -> HerdNode:
        herd_node = self._herd_nodes.items[node]
        return (
            herd_node_from_gas_labels(herd_node, self._nodes.items.get(node))
            if herd_node.spec.served_by
            else herd_node
        )

    def decision(self, node: str, gpu_request: PodGpuRequest) -> ExtenderDecision:
        """Returns whether the extender must choose the pod's GPUs on the node, pass the pod, or reject it."""
        if node not in self._herd_nodes.items:
            return _UNKNOWN_NODE if gpu_request.containers else PASS
        herd_node = self._herd_node(node)
        if self._is_served_by_hami(herd_node) and any(
            request.resource == hami.NVIDIA.gpus for request in gpu_request.containers
        ):
            return _SERVED_BY_HAMI
        return extender_decision(gpu_request, herd_node)

    def _is_served_by_hami(self, herd_node: HerdNode) -> bool:
        """Returns whether a node has yet to move from HAMi. The annotation alone outlasts HAMi's removal."""
        if not (herd_node.spec.fractional and hami.NVIDIA.gpus in herd_node.spec.served_by):
            return False
        node = self._nodes.items.get(herd_node.name)
        return node is not None and REGISTER in node.metadata.annotations

    def allocations(self, node: str, asking: Pod | None = None) -> NodeAllocations:
        """Returns the node's allocations as the `asking` pod must see them.

        Binds under way count. Nominated pods count only against an `asking` pod of no higher priority.
        """
        herd_node, kube_node = self._herd_node(node), self._nodes.items.get(node)
        expected = dict(self.binding.on(node))
        if asking:
            nominees = self.nominated.on(node).items()
            expected |= {
                uid: allocation
                for uid, allocation in nominees
                if allocation.pod.spec.priority >= asking.spec.priority
            }
            expected.pop(asking.metadata.uid, None)
        gas_policy = read_gas_policy(kube_node.metadata.labels if kube_node else {}, herd_node.status.gpus)
        names = {gpu.name for gpu in herd_node.status.gpus}  # they change when the node changes hands
        earlier = (
            allocation
            for allocation in self._allocations.get(node, ())
            if names.issuperset(allocation.reservations)
        )
        allocations, unplaced = recorded_allocations(herd_node, self.pods_on(node), earlier)
        keep_recent(self._allocations, node, allocations)
        return build_node_allocations(herd_node, gas_policy, [*allocations, *expected.values()], unplaced)

    def _pod_changed(self, changed: Pod) -> None:
        uid, node, pod = changed.metadata.uid, changed.spec.node_name, self.current(changed)
        if not changed.spec.containers:
            return  # it has only claims
        if node:
            self._priorities[changed.spec.priority] += 1 if pod == changed else -1
        if not self.pods.synced.is_set():
            return  # the listeners hear of the first list in `after_first_sync`
        if pod is not None and pod != changed:
            return  # the pod's old version; the new version follows
        if node or not pod:
            self.binding.forget(uid)
            self.nominated.forget(uid)
        elif pod.status.nominated_node_name:
            self.on_nomination(pod)
        if node:
            self.node_changed(node)


def _node_if_bound(pod: Pod) -> list[str]:
    """Leaves out a pod that has only claims, of which the cache keeps no containers."""
    return [pod.spec.node_name] if pod.spec.node_name and pod.spec.containers else []


def _relevant_in_node(node: Node) -> object:
    """Returns all that the cache and its listeners read of a Node. A kubelet's updates seldom change that."""
    labels = gas_labels(node.metadata.labels)
    return labels, REGISTER in node.metadata.annotations, node.spec.taints, node.status.allocatable


def _relevant_in_herd_node(node: HerdNode) -> object:
    """Leaves out what a new label rule changes, since that reaches every node at once."""
    return replace(node.spec, features={}), replace(node.status, features=None, observed_generation=0)


def keep_recent(cache: dict[K, V], key: K, value: V) -> None:
    """Stores the value, and drops the one that was stored longest ago if there are too many."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > _MAX_CACHED:
        del cache[next(iter(cache))]
