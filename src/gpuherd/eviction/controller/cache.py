"""The cache from which evictions are planned: each node's taints, and the pods that hold its GPUs."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from gpuherd.accounting.controller.pod_cache import GpuPodCache
from gpuherd.accounting.holders import GpuHolder, gpu_holders, nodes_of, strip_claim
from gpuherd.apis.gpuherd.gpu_cordon import GpuCordon
from gpuherd.apis.gpuherd.gpu_repair import GpuRepair
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.core import Pod
from gpuherd.apis.k8s.resource import DRIVER, ResourceClaim, SliceTaints
from gpuherd.apis.k8s.taints import CLOSED_ANNOTATION, CLOSED_LABEL, RULE_VERSIONS, DeviceTaintRule
from gpuherd.eviction.planner import (
    NodeTaints,
    Origin,
    PlannedEviction,
    has_evicting_taint,
    may_evict,
    plan_evictions,
)
from gpuherd.health.taints import selects_our_driver
from gpuherd.kube.client import K, ListOptions
from gpuherd.kube.index import Index
from gpuherd.kube.informer import RECHECK_ABSENT, Informer
from gpuherd.kube.manager import Manager
from gpuherd.util.compression import Compressor
from gpuherd.util.tasks import wait_for_event


class EvictionCache:
    """Holds each node's taints and GPU holders, and the evictions that follow from them.

    Pods, claims and slices are watched only from the moment that something could evict a pod, or a pod needs
    an Event.
    """

    def __init__(self, manager: Manager, pods: GpuPodCache, enqueue_spec: Callable[[str], None]) -> None:
        self.ready = False
        self.herd_nodes = manager.informer(HerdNode)
        self.nodes_to_evict_from: set[str] = set()  # the nodes with a taint that may evict
        self.listeners: list[Callable[[str], None]] = []  # each gets a node whose evictions may have changed
        self._enqueue_spec = enqueue_spec
        self._gpu_pods = pods
        self._needed = asyncio.Event()
        self._wide_rule_changed = asyncio.Event()
        self._evictions: dict[str, list[PlannedEviction]] = {}

        def informer(list_options: ListOptions[K], **options: Any) -> Informer[K]:
            return Informer(manager.client, list_options, recheck_absent=RECHECK_ABSENT, **options)

        # These three are started by `run`. Each index is by node.
        claims = informer(
            ListOptions(ResourceClaim),
            transform=strip_claim,
            compressor=Compressor(ResourceClaim),
            gradual=True,
        )
        slices = informer(ListOptions(SliceTaints, fields=f"spec.driver={DRIVER}"), transform=_tainted_only)
        self.closed_claims = claims.add_index(_nodes_if_closed)
        self.claims = claims.add_index(nodes_of)
        self._slices = slices.add_index(lambda resource_slice: [resource_slice.spec.node_name])
        self._pods = pods.by_node
        self.claims.add_handler(self._holders_changed)
        self._slices.add_handler(self.node_changed)
        self._pods.add_handler(self._holders_changed)

        cordons = manager.add_informer(informer(ListOptions(GpuCordon)))
        self.cordons = cordons.add_index(lambda cordon: [cordon.spec.node])
        self.cordons.add_handler(self._desired_taints_changed)
        repairs = manager.add_informer(informer(ListOptions(GpuRepair)))
        self.repairs = repairs.add_index(lambda repair: [] if repair.stage == "Done" else [repair.spec.node])
        self.repairs.add_handler(self._desired_taints_changed)
        # An interrupted leader may have left a claim closed, with nothing else to start the watches.
        closed_claims = informer(ListOptions(ResourceClaim, labels=CLOSED_LABEL), transform=strip_claim)
        manager.add_informer(closed_claims).add_handler(lambda _: self._needed.set())
        self._rules: list[Index[DeviceTaintRule]] = []
        for kind in RULE_VERSIONS:
            rules = manager.add_informer(informer(ListOptions(kind), transform=_if_ours))
            self._rules.append(rules.add_index(lambda rule: [rule.spec.selector.pool]))
            self._rules[-1].add_handler(self._rules_changed)
        self.herd_nodes.add_handler(lambda herd_node: self.node_changed(herd_node.name))

    def rules(self, node: str) -> list[DeviceTaintRule]:
        """Returns the DeviceTaintRules that name this node's ResourceSlice pool, or name none."""
        rules = self._served_rules
        return rules.get(node) + rules.get("")

    @property
    def _served_rules(self) -> Index[DeviceTaintRule]:
        """The rules at the newest API version that answers. A cluster upgrade can remove a version."""
        return max(
            self._rules,
            key=lambda by_node: (
                by_node.informer.served and by_node.informer.watching,
                by_node.informer.served,
            ),
        )

    def is_current(self, origin: Origin) -> bool:
        """Returns whether the watches are up that would show the removal of a taint of this origin."""
        sources: dict[Origin, Informer[Any]] = {
            "fault": self.herd_nodes,
            "overuse": self.herd_nodes,
            "drain": self.cordons.informer,
            "repair": self.repairs.informer,
            "rule": self._served_rules.informer,
        }
        return all(
            informer.watching for informer in (sources[origin], self._pods.informer, self.claims.informer)
        )

    def watch_holders(self) -> None:
        """Starts the watches of pods and claims, unless they run. `ready` says when they have synced."""
        self._needed.set()

    def pods(self, node: str) -> list[Pod]:
        return self._pods.get(node)

    def still_runs(self, pod: Pod) -> bool:
        """Returns whether this very pod still exists and is not terminating."""
        cached = self._pods.informer.items.get(pod.key)
        return bool(cached and cached.metadata.uid == pod.metadata.uid and not cached.ending)

    async def run(self) -> None:
        """Starts the watches once they are needed, and sets `ready` when they have synced."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._apply_wide_rules())
            await self._needed.wait()
            self._gpu_pods.needed.set()
            tasks.create_task(self.claims.informer.run())
            tasks.create_task(self._slices.informer.run())
            for source in (self.claims, self._slices, self._pods):
                await source.informer.synced.wait()
            self.ready = True
            for node in {*self.nodes_to_evict_from, *self.claims.values, *self._pods.values}:
                self._holders_changed(node)

    async def _apply_wide_rules(self) -> None:
        """Revisits every node when a rule that names no ResourceSlice pool changes.

        One pass, which yields between nodes, covers any number of such changes.
        """
        while True:
            await wait_for_event(self._wide_rule_changed, None)
            for node in list(self.herd_nodes.items):
                self._desired_taints_changed(node)
                await asyncio.sleep(0)

    def has_evicting_taint(self, node: str, gpu: str) -> bool:
        """Returns whether the GPU has any taint that evicts, not only that of a drain."""
        return bool((node_taints := self._taints(node)) and has_evicting_taint(node_taints, gpu))

    def evictions(self, node: str) -> list[PlannedEviction]:
        """Returns the node's planned evictions, which are cached until their inputs change."""
        if (
            node not in self._evictions
            and self.ready
            and node in self.nodes_to_evict_from
            and (node_taints := self._taints(node))
        ):
            self._evictions[node] = plan_evictions(node_taints, self.holders(node_taints.herd_node))
        return self._evictions.get(node, [])

    def holders(self, herd_node: HerdNode) -> Iterator[GpuHolder]:
        node = herd_node.name
        return gpu_holders(herd_node, self.claims.get(node), self._pods.informer.items, self._pods.get(node))

    def node_changed(self, node: str) -> None:
        """Re-evaluates whether the node's taints may evict, and notifies the listeners."""
        node_taints = self._taints(node)
        might_evict = bool(node_taints and may_evict(node_taints))
        # Where a fault would evict, start the watches before the first fault.
        if might_evict or (
            node_taints
            and (node_taints.herd_node.spec.on_fault != "Taint" or node_taints.herd_node.status.overuse)
        ):
            self._needed.set()
        if (
            node_taints
            and node_taints.herd_node.spec.serves
            and any(gpu.fault for gpu in node_taints.herd_node.status.gpus)
        ):
            self._needed.set()  # for the Events on the faulty GPU's pods
        if node_taints and node_taints.herd_node.status.claims_with_fewer_gpus:
            self._needed.set()  # for the Events on those claims' pods
        if self.repairs.get(node):
            self._needed.set()  # a repair has to know that its cards are free
        if might_evict:
            self.nodes_to_evict_from.add(node)
        else:
            self.nodes_to_evict_from.discard(node)
        self._holders_changed(node)

    def _taints(self, node: str) -> NodeTaints | None:
        if not (herd_node := self.herd_nodes.items.get(node)):
            return None
        published = {
            device.name: device.taints
            for slice_taints in self._slices.get(node)
            for device in slice_taints.spec.devices
        }
        return NodeTaints(
            herd_node, published, self.cordons.get(node), self.rules(node), self.repairs.get(node)
        )

    def _holders_changed(self, node: str) -> None:
        self._evictions.pop(node, None)
        for listener in self.listeners:
            listener(node)

    def _desired_taints_changed(self, node: str) -> None:
        self._enqueue_spec(node)
        self.node_changed(node)

    def _rules_changed(self, node: str) -> None:
        if node:
            self._desired_taints_changed(node)
        else:
            self._evictions.clear()  # at once, since the rule may have been deleted
            self._wide_rule_changed.set()


def _nodes_if_closed(claim: ResourceClaim) -> set[str]:
    return nodes_of(claim) if CLOSED_ANNOTATION in claim.metadata.annotations else set()


def _if_ours(rule: DeviceTaintRule) -> DeviceTaintRule | None:
    return rule if selects_our_driver(rule) else None


def _tainted_only(slice_taints: SliceTaints) -> SliceTaints | None:
    tainted = tuple(device for device in slice_taints.spec.devices if device.taints)
    return replace(slice_taints, spec=replace(slice_taints.spec, devices=tainted)) if tainted else None
