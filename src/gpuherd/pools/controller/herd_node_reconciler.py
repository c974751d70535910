"""Keeping a HerdNode for each Node, with all that its agent is to do in its spec."""

import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec.structs import replace

from gpuherd.apis.gpuherd.gpu_pool import GpuPool
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.apis.k8s.resource import DRIVER, SliceSummary
from gpuherd.kube.client import ListOptions
from gpuherd.kube.informer import RECHECK_ABSENT, Informer
from gpuherd.kube.manager import Manager
from gpuherd.placement.gas_labels import gas_policy_labels
from gpuherd.pools.membership import (
    force_observe_mode,
    matching_pools,
    node_spec,
    other_gpu_stacks,
    with_migration,
)
from gpuherd.util.rate_limit import PATCHES_PER_SECOND, RateLimiter
from gpuherd.vendors.registry import VENDORS

log = logging.getLogger(__name__)

_WORKERS = 8
# Nobody applies a HerdNode. Once its managed fields are cleared, the API server stops tracking them, which
# makes every later write cheaper. A create cannot clear them.
_NO_FIELD_TRACKING: dict[str, object] = {"/metadata/managedFields": [{}]}


class SpecInput(NamedTuple):
    """The objects from which one node's spec is built."""

    node: Node
    present: HerdNode | None
    pools: list[GpuPool]  # the pools that select the node


SpecBuilder = Callable[[SpecInput, HerdNodeSpec], Awaitable[HerdNodeSpec]]


class HerdNodeReconciler:
    """Writes each HerdNode's spec: the pool's settings, and then whatever the features add.

    A feature registers a builder that returns the spec with its own fields set, and calls `enqueue` when
    those fields may have changed. The `mode_builders` run first, so the others can rely on `spec.mode`.
    """

    def __init__(self, manager: Manager, *, observe_only: bool) -> None:
        self.mode_builders: list[SpecBuilder] = []
        self.spec_builders: list[SpecBuilder] = []
        self._nodes = manager.informer(Node)
        self._herd_nodes = manager.informer(HerdNode)
        self._pools = manager.informer(GpuPool)
        self._leader_client = manager.leader_client
        self._observe_only = observe_only
        self._request_limiter = RateLimiter(PATCHES_PER_SECOND)
        self._queue = manager.add_reconciler("node", self._reconcile, workers=_WORKERS, depth_metric="nodes")
        slices = manager.add_informer(
            Informer(manager.client, ListOptions(SliceSummary), recheck_absent=RECHECK_ABSENT, compact=True)
        )
        self.slices_by_node = slices.add_index(lambda resource_slice: [resource_slice.spec.node_name])
        slices.add_handler(self._slice_changed)
        self._nodes.add_handler(lambda node: self.enqueue(node.name))
        self._herd_nodes.add_handler(lambda herd_node: self.enqueue(herd_node.name))
        self._pools.on_change_of(lambda pool: pool.spec, lambda _: self.enqueue_all())

    def enqueue(self, node: str) -> None:
        self._queue.add(node)

    def enqueue_all(self) -> None:
        for name in self._nodes.items:
            self._queue.add(name)

    def _slice_changed(self, changed: SliceSummary) -> None:
        if changed.spec.driver != DRIVER:
            self.enqueue(changed.spec.node_name)

    async def _build_spec(self, node: Node, present: HerdNode | None) -> HerdNodeSpec:
        """Returns the spec that the node's HerdNode should have."""
        pools = matching_pools(node, self._pools.items.values(), present)
        drivers = {resource_slice.spec.driver for resource_slice in self.slices_by_node.get(node.name)}
        spec = node_spec(pools, other_gpu_stacks(node, drivers - {DRIVER}, present), present)
        # A node that is in several pools keeps its present spec, which may have these from before.
        spec = replace(spec, features={}, profile=None, kubelet="")
        for vendor in VENDORS.values():
            spec = vendor.record_pause(spec, node.metadata.labels)
        for build in (*self.mode_builders, *self.spec_builders):
            spec = await build(SpecInput(node, present, pools), spec)
        spec = with_migration(force_observe_mode(spec) if self._observe_only else spec, node)
        if spec.fractional:
            spec = replace(
                spec, kubelet=node.kubelet_address, steering=gas_policy_labels(node.metadata.labels)
            )
        return spec

    async def _reconcile(self, name: str) -> None:
        node, present = self._nodes.items.get(name), self._herd_nodes.items.get(name)
        if node is None:
            return  # the garbage collector removes its HerdNode
        spec = await self._build_spec(node, present)
        if self._herd_nodes.items.get(name) is not present:
            return  # it changed while a builder was waiting, so the node is in the queue again
        if present and spec != present.spec == replace(spec, features=present.spec.features):
            await self._request_limiter.wait()  # a new rule concerns the whole fleet, and is not urgent
        owners = (node.as_owner(),)
        if present is None:
            written = await self._leader_client().create(
                HerdNode(metadata=ObjectMeta(name, owner_references=owners), spec=spec)
            )
        elif (present.spec, present.metadata.owner_references) != (spec, owners):
            fields = {"/spec": spec, "/metadata/ownerReferences": owners, **_NO_FIELD_TRACKING}
            written = await self._leader_client().json_patch(present, fields)
        else:
            return
        self._herd_nodes.store_write(written)
        log.info("node %s: pool %s, mode %s", name, spec.pool or "(none)", spec.mode)
