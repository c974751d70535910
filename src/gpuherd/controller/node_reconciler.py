"""Writing the labels, annotations, taints and extended resources that a Node records as gpuherd's."""

import logging
from collections.abc import Collection
from dataclasses import replace

from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.label_settings import MasterSettings
from gpuherd.apis.gpuherd.migration import DONE, JOINING, MIGRATION, RETURNING
from gpuherd.apis.k8s.core import Node, Pod
from gpuherd.extender.controller.cache import SchedulerCache
from gpuherd.kube.manager import Manager
from gpuherd.labels.autoscaler import autoscaler_metadata
from gpuherd.labels.controller.evaluator import LabelEvaluator
from gpuherd.labels.device_plugin import device_plugin_metadata
from gpuherd.labels.held_amounts import totals_to_keep
from gpuherd.labels.node_patch import (
    EVERYTHING,
    NO_SCALE_DOWN,
    NewerFormatError,
    NodeMetadata,
    is_tracked_by_nfd,
    node_patches,
    owned_keys,
)
from gpuherd.util.rate_limit import PATCHES_PER_SECOND, RateLimiter

log = logging.getLogger(__name__)

_WORKERS = 8


class NodeReconciler:
    """Writes each Node's metadata, merged from the node's features and from its pool.

    No other part of the controller writes that metadata.
    """

    def __init__(self, manager: Manager, labels: LabelEvaluator | None, cache: SchedulerCache) -> None:
        self._queue = manager.add_reconciler(
            "the labels of node", self._reconcile, workers=_WORKERS, depth_metric="labels"
        )
        self._nodes = manager.informer(Node)
        self._herd_nodes = manager.informer(HerdNode)
        self._labels = labels
        self._scheduler_cache = cache
        self._leader_client = manager.leader_client
        self._keeping_totals: set[str] = set()  # nodes whose resource totals will fall when pods end
        self._limiter = RateLimiter(PATCHES_PER_SECOND)
        # By the Node's UID: the metadata last computed from its features, and from its pool.
        self._last: dict[str, tuple[NodeMetadata, NodeMetadata]] = {}
        self._nodes.add_handler(self._node_changed)
        self._herd_nodes.add_handler(lambda herd_node: self._queue.add(herd_node.name))
        cache.listeners.append(self._allocations_changed)
        if labels:
            labels.listeners.append(self._queue.add)

    def _node_changed(self, node: Node) -> None:
        self._queue.add(node.name)
        present = self._nodes.items.get(node.name)
        if not present or present.metadata.uid != node.metadata.uid:
            self._forget(node)

    def _forget(self, node: Node) -> None:
        self._last.pop(node.metadata.uid, None)
        self._keeping_totals.discard(node.name)
        if self._labels:
            self._labels.groups.forget(node.name)

    def _allocations_changed(self, name: str) -> None:
        if name in self._keeping_totals or self._has_become_busy_or_idle(name):
            self._queue.add(name)

    def _has_become_busy_or_idle(self, name: str) -> bool:
        node, herd_node = self._nodes.items.get(name), self._herd_nodes.items.get(name)
        if not (node and herd_node and herd_node.status.device_plugin.slots == "Fractional"):
            return False
        return bool(self._pods_on(name)) != (NO_SCALE_DOWN in node.metadata.annotations)

    def _pods_on(self, name: str) -> Collection[Pod] | None:
        """Returns the node's GPU pods, or None until the pod cache has synced."""
        cache = self._scheduler_cache
        return cache.pods_on(name) if cache.pods.synced.is_set() else None

    async def _reconcile(self, name: str) -> None:
        try:
            if (node := self._nodes.items.get(name)) and (node_metadata := await self._wanted(node)):
                await self._write(node, node_metadata)
        except NewerFormatError as error:
            log.warning("%s", error)

    async def _wanted(self, node: Node) -> NodeMetadata | None:
        """Returns the metadata that the Node should have, or None to leave the Node alone.

        While an input is unknown, the last computed metadata is still restored, and nothing is removed.
        """
        herd_node, uid = self._herd_nodes.items.get(node.name), node.metadata.uid
        if (phase := node.metadata.labels.get(MIGRATION)) in (JOINING, RETURNING):
            return None  # a report made during a migration would remove metadata that both stacks set
        has_agent = bool(herd_node and herd_node.status.conditions) or owned_keys(node).reported
        from_pool = (
            (device_plugin_metadata(herd_node) if herd_node else None) if has_agent else NodeMetadata()
        )
        if from_pool and herd_node:
            from_pool |= self._totals_to_keep(from_pool, node, herd_node) | autoscaler_metadata(
                node, herd_node, self._pods_on(node.name)
            )
        from_features: NodeMetadata | None = (
            NodeMetadata(kept=EVERYTHING) if is_tracked_by_nfd(node) else NodeMetadata()
        )
        if self._labels and not is_tracked_by_nfd(node):
            from_features = await self._labels.metadata(node.name, herd_node, has_agent, phase == DONE)
        if from_pool and from_features:
            self._last[uid] = from_features, from_pool
            return replace(from_features | from_pool, reported=has_agent)
        if last := self._last.get(uid):
            return replace(last[0] | (from_pool or last[1]), kept=EVERYTHING)
        return from_pool and replace(from_pool, kept=EVERYTHING, reported=has_agent)

    def _totals_to_keep(self, wanted: NodeMetadata, node: Node, herd_node: HerdNode) -> NodeMetadata:
        kept = totals_to_keep(wanted, node, herd_node, self._pods_on(node.name))
        if kept.resources:
            self._keeping_totals.add(node.name)
        else:
            self._keeping_totals.discard(node.name)
        return kept

    async def _write(self, node: Node, node_metadata: NodeMetadata) -> None:
        settings = self._labels.settings if self._labels else MasterSettings()
        status, rest = node_patches(
            node, node_metadata, settings.extra_label_ns, with_taints=settings.enable_taints
        )
        if not (status or rest):
            return
        await self._limiter.wait()
        if status:
            node = self._nodes.store_write(
                await self._leader_client().merge_patch_status(node, status, unchanged=True)
            )
        if rest:
            self._nodes.store_write(await self._leader_client().merge_patch(node, rest, unchanged=True))
        log.info(
            "node %s: %d labels and %d resources",
            node.name,
            len(node_metadata.labels),
            len(node_metadata.resources),
        )
