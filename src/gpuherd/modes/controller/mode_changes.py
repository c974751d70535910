"""Changing a node's mode without getting a pod rejected.

1. `spec.changingTo` is set, and the node is closed: the scheduler sees none of its GPUs. The kubelet can
   still admit a pod that was already on its way.
2. The agent reports `idle` once its kubelet holds no GPU.
3. After a moment for bindings in flight, the API server is asked for the node's pods.
4. With none that has a GPU, `spec.mode` changes. Otherwise the change is abandoned.

A new leader has planned nothing yet, so it abandons the changes that it finds.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import get_args

from msgspec.structs import replace

from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec, ServingMode
from gpuherd.apis.gpuherd.names import SCHEDULER_NAME
from gpuherd.apis.k8s.core import DEFAULT_SCHEDULER, UNENDED_PODS, Node, Pod
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.apis.k8s.resource import ResourceClaim
from gpuherd.kube.client import ListOptions
from gpuherd.kube.events import emit_event
from gpuherd.kube.informer import Informer
from gpuherd.kube.manager import Manager
from gpuherd.modes.controller.resource_classes import ResourceClassReconciler
from gpuherd.modes.extended_resources import dra_serves_both, kubelet_lacks_the_gate
from gpuherd.modes.rules import CHANGE_SECONDS, PlannedChange, may_change, other_mode
from gpuherd.pools.controller.herd_node_reconciler import SpecInput
from gpuherd.pools.membership import starts_automatic
from gpuherd.snapshot.volume_waits import VolumeWaits
from gpuherd.util.metrics import Family
from gpuherd.util.quantity import Quantity
from gpuherd.vendors.resources import asks_for_slots

log = logging.getLogger(__name__)

GRACE_SECONDS = 1.0  # for the scheduler to see that the node is closed, and to finish a binding
# A kubelet writes its number of slots back every ten seconds, which opens the node for an instant. So the
# mode changes only just after such a write: by the next one the plugin has gone.
_AFTER_KUBELET_SECONDS = 4.0
_KUBELET_SILENT_SECONDS = 12.0
_LONGEST_CLOSURE_SECONDS = CHANGE_SECONDS + 10  # the planner gives up first, and so tries another node
_RETRY_SECONDS = 60.0  # after a change that was abandoned
_POLL_SECONDS = 0.25
_WORKERS = 8


@dataclass
class _ClosedNode:
    began: float
    closed_at: float | None = None  # since when the scheduler has seen no GPU on the node
    follows_kubelet: bool = False  # `closed_at` is just after a write of the kubelet's
    being_bound: set[str] = field(default_factory=set)  # pods perhaps assigned here before `closed_at`


class ModeChangeReconciler:
    """Changes nodes' modes by the steps in this module's docstring, and chooses a new node's mode."""

    def __init__(
        self,
        manager: Manager,
        classes: ResourceClassReconciler,
        pending_pods: Informer[Pod],
        add_taints: Callable[[str, HerdNodeSpec], HerdNodeSpec],
    ) -> None:
        self._queue = manager.add_reconciler("the mode of node", self._reconcile, workers=_WORKERS)
        self._has_begun_a_change = asyncio.Event()
        self._volume_waits = VolumeWaits(manager.client)
        self._nodes = manager.informer(Node)
        self._herd_nodes = manager.informer(HerdNode)
        self._classes = classes
        self._pending_pods = pending_pods
        self._leader_client = manager.leader_client
        self._add_taints = add_taints
        self._planned: dict[str, PlannedChange] = {}
        self._closed_nodes: dict[str, _ClosedNode] = {}
        self._not_before: dict[str, float] = {}
        self._outcomes = Counter[tuple[str, str]]()
        manager.before_leading(self._forget_all)
        manager.add_task("watching volumes", self._watch_volumes, leader_only=True)

    def apply_plan(self, plan: Iterable[PlannedChange]) -> None:
        """Replaces the previous plan with the explainer's latest, and queues the nodes of both."""
        before, self._planned = self._planned, {change.node: change for change in plan}
        for name in before.keys() | self._planned.keys():
            self._queue.add(name)

    def node_changed(self, name: str) -> None:
        herd_node = self._herd_nodes.items.get(name)
        if name in self._closed_nodes or (herd_node and herd_node.spec.automatic):
            self._queue.add(name)

    async def _forget_all(self) -> None:
        """Drops the state of an earlier term as leader, since another replica may have led meanwhile."""
        self._planned.clear()
        self._closed_nodes.clear()

    async def _watch_volumes(self) -> None:
        await self._has_begun_a_change.wait()  # most clusters never need these two watches
        await self._volume_waits.run()

    async def choose_mode(self, inputs: SpecInput, spec: HerdNodeSpec) -> HerdNodeSpec:
        """Returns the spec with `claims_only` set, and with a first mode if the node is new to mode Auto."""
        node, present, pools = inputs
        if starts_automatic(pools, present):
            await self._classes.catch_up()
            herd_node = replace(present or HerdNode(metadata=ObjectMeta(node.name)), spec=spec)
            spec = replace(spec, mode="DRA" if self._dra_serves_both(node, herd_node) else "DevicePlugin")
        if spec.automatic or spec.mode == "DRA":
            spec = replace(spec, claims_only=await self._is_claims_only(node))
        return spec

    async def _is_claims_only(self, node: Node) -> bool:
        if not self._classes.knows_version:
            await self._classes.catch_up()
        return self._classes.knows_version and kubelet_lacks_the_gate(node, self._classes.server_version)

    def metrics(self) -> Iterator[Family]:
        keys = ((mode, outcome) for mode in get_args(ServingMode) for outcome in ("changed", "abandoned"))
        yield Family(
            "gpuherd_mode_changes_total",
            "Changes of mode that this replica has made or abandoned in pools of mode Auto.",
            ("to", "outcome"),
            {key: self._outcomes[key] for key in keys},
        )

    def _dra_serves_both(self, node: Node, herd_node: HerdNode) -> bool:
        return dra_serves_both(node, herd_node, self._classes.backed, self._classes.server_version)

    def _reason(self, node: Node, herd_node: HerdNode) -> str | None:
        """Returns why the node should change to its other mode, or None if it should not."""
        if not may_change(node, herd_node, self._classes.backed, self._classes.server_version):
            return None
        if node.name in self._volume_waits.chosen_nodes().values():
            return None
        if herd_node.spec.mode == "DevicePlugin" and self._dra_serves_both(node, herd_node):
            idle = not herd_node.status.device_plugin.placements
            return "DRA serves ordinary pods too in this cluster" if idle else None
        change = self._planned.get(node.name)
        if change and change.mode == other_mode(herd_node) and change.pod in self._pending_pods.items:
            return f"pod {change.pod} waits for it"
        return None

    async def _reconcile(self, name: str) -> None:
        node, herd_node = self._nodes.items.get(name), self._herd_nodes.items.get(name)
        if not (node and herd_node):
            self._closed_nodes.pop(name, None)
            self._not_before.pop(name, None)
            return
        reason = self._reason(node, herd_node)
        closed_node = self._closed_nodes.get(name)
        now = time.monotonic()
        if not herd_node.spec.changing_to:
            self._closed_nodes.pop(name, None)
            if reason and now < self._not_before.get(name, 0.0):
                self._queue.add_after(name, self._not_before[name] - now)
            elif reason:
                await self._begin(herd_node, reason)
        elif not (reason and closed_node):
            await self._abandon(herd_node, "the change is no longer needed, or the node is in use")
        elif now - closed_node.began > _LONGEST_CLOSURE_SECONDS:
            self._not_before[name] = now + _RETRY_SECONDS
            await self._abandon(herd_node, "the node has not become idle")
        else:
            self._queue.add_after(name, _POLL_SECONDS)
            await self._close(node, herd_node, closed_node)
            if herd_node.current and herd_node.status.idle and self._has_settled(herd_node, closed_node):
                await self._finish(node, herd_node, closed_node, reason)

    async def _begin(self, herd_node: HerdNode, reason: str) -> None:
        self._has_begun_a_change.set()
        mode = other_mode(herd_node)
        await self._write(herd_node, replace(herd_node.spec, changing_to=mode))
        self._closed_nodes[herd_node.name] = _ClosedNode(time.monotonic())
        log.info("node %s: closed, to change to mode %s, since %s", herd_node.name, mode, reason)

    async def _close(self, node: Node, herd_node: HerdNode, closed_node: _ClosedNode) -> None:
        """Hides the node's GPUs from the scheduler, and notes the pods that may already be on their way.

        In mode DRA the agent withdraws its slices. A device plugin cannot withdraw its slots without failing
        the pods on their way, so the controller sets the Node's allocatable to zero instead.
        """
        if herd_node.spec.mode == "DRA":
            if not (herd_node.current and herd_node.status.idle):
                return
        elif zeros := dict.fromkeys(_offered_resources(node, herd_node), "0"):
            # If it had been closed already, the kubelet has just opened it, and the wait begins again.
            closed_node.follows_kubelet = closed_node.closed_at is not None
            closed_node.closed_at = None
            self._nodes.store_write(
                await self._leader_client().merge_patch_status(node, {"status": {"allocatable": zeros}})
            )
        if closed_node.closed_at is None:
            waiting = list(self._pending_pods.items.values())
            closed_node.being_bound = {
                pod.key for pod in waiting if await self._may_be_binding(pod, herd_node)
            }
            closed_node.closed_at = time.monotonic()

    async def _may_be_binding(self, pod: Pod, herd_node: HerdNode) -> bool:
        """Returns whether the scheduler may have chosen the node for the pod, and not bound it yet.

        Binding can be slow, as in a burst.
        """
        if pod.unschedulable or pod.spec.scheduler_name not in (DEFAULT_SCHEDULER, SCHEDULER_NAME):
            return False
        if herd_node.spec.mode == "DRA" and not pod.spec.resource_claims:
            return False
        # The scheduler does not look at a pod while one of its claims is missing or being deleted.
        usable = [claim for claim in await self._claims_of(pod) if not claim.metadata.deletion_timestamp]
        return len(usable) == len(pod.spec.resource_claims)

    def _has_settled(self, herd_node: HerdNode, closed_node: _ClosedNode) -> bool:
        """Returns whether the node has been closed for long enough that no pod can still be bound to it."""
        if (
            closed_node.closed_at is None
            or (seconds := time.monotonic() - closed_node.closed_at) < GRACE_SECONDS
        ):
            return False
        if not (self._nodes.watching and self._pending_pods.watching and self._volume_waits.watching):
            return False
        undecided = closed_node.being_bound - self._volume_waits.chosen_nodes().keys()
        if not all(
            self._pending_pods.items[key].unschedulable
            for key in undecided
            if key in self._pending_pods.items
        ):
            return False
        if herd_node.spec.mode == "DRA" or seconds > _KUBELET_SILENT_SECONDS:
            return True
        return closed_node.follows_kubelet and seconds < _AFTER_KUBELET_SECONDS

    async def _finish(self, node: Node, herd_node: HerdNode, closed_node: _ClosedNode, reason: str) -> None:
        if holder := await self._find_holder(node.name):
            if node.name in self._planned:
                del self._planned[node.name]  # the next plan knows of that pod
            else:
                self._not_before[node.name] = time.monotonic() + _RETRY_SECONDS
            await self._abandon(herd_node, f"pod {holder.key} was bound to the node")
            return
        if _offered_resources(self._nodes.items.get(node.name, node), herd_node):
            return  # the kubelet has opened it again while we were asking
        mode = other_mode(herd_node)
        await self._write(
            herd_node, self._add_taints(node.name, replace(herd_node.spec, mode=mode, changing_to=None))
        )
        self._closed_nodes.pop(node.name, None)
        self._outcomes[mode, "changed"] += 1
        message = f"its mode has changed to {mode}, since {reason}"
        await emit_event(
            self._leader_client(), node, "ModeChanged", message, warning=False, occasion=closed_node.began
        )

    async def _abandon(self, herd_node: HerdNode, why: str) -> None:
        """Cancels a change. The agent then publishes its slices again, or the kubelet restores its slots."""
        await self._write(herd_node, replace(herd_node.spec, changing_to=None))
        self._closed_nodes.pop(herd_node.name, None)
        self._outcomes[other_mode(herd_node), "abandoned"] += 1
        log.info("node %s: stays in mode %s, since %s", herd_node.name, herd_node.spec.mode, why)

    async def _find_holder(self, node: str) -> Pod | None:
        """Returns a pod on the node that has a GPU, if there is one.

        This asks the API server, since a cache could lack the very pod that matters.
        """
        for pod in await self._leader_client().list(
            ListOptions(Pod, fields=f"spec.nodeName={node},{UNENDED_PODS}")
        ):
            if asks_for_slots(pod) or any(claim.gpus for claim in await self._claims_of(pod)):
                return pod
        return None

    async def _claims_of(self, pod: Pod) -> list[ResourceClaim]:
        claims: list[ResourceClaim] = []
        for name in pod.claim_names.values():
            claims += await self._leader_client().list(
                ListOptions(ResourceClaim, pod.metadata.namespace, f"metadata.name={name}")
            )
        return claims

    async def _write(self, herd_node: HerdNode, spec: HerdNodeSpec) -> None:
        self._herd_nodes.store_write(await self._leader_client().json_patch(herd_node, {"/spec": spec}))


def _offered_resources(node: Node, herd_node: HerdNode) -> list[str]:
    """Returns the resources of gpuherd's device plugin that the Node shows as allocatable."""
    allocatable = node.status.allocatable
    return [
        resource
        for resource in herd_node.status.device_plugin.resources
        if allocatable.get(resource, Quantity(0)) > Quantity(0)
    ]
