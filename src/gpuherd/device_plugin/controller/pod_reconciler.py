"""Acts on the placements that agents report, and on the labels that ask for pods to be descheduled."""

import time
from contextlib import suppress

from gpuherd.apis.gpuherd.events import EVICTION_PREFIX, NO_GPU_FITS
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.placement import Placement, PodPlacement
from gpuherd.apis.k8s.core import Node, Pod
from gpuherd.extender.controller.cache import SchedulerCache
from gpuherd.kube.events import emit_event
from gpuherd.kube.eviction import evict_pod
from gpuherd.kube.manager import Manager
from gpuherd.placement.annotations import PROTECTED, annotated_placement, annotations_for
from gpuherd.placement.fit import matches_request
from gpuherd.placement.gas_labels import DESCHEDULE_LABEL, DESCHEDULE_MARK, read_gas_policy
from gpuherd.placement.node_allocations import allocation_from_annotations
from gpuherd.placement.request_parsing import container_requests
from gpuherd.placement.requests import InvalidGpuRequestError, PodGpuRequest

_WORKERS = 8


def repeats_a_gpu(record: PodPlacement) -> bool:
    """Returns whether a container of the pod was given the same GPU more than once."""
    return any(len(set(assignments)) < len(assignments) for assignments in record.containers.values())


class PodPlacementReconciler:
    """Corrects pods' placement annotations, evicts refused pods, and labels pods for descheduling.

    An agent's report counts only for pods that the API server shows on that agent's node.
    """

    def __init__(self, manager: Manager, cache: SchedulerCache) -> None:
        self._queue = manager.add_reconciler(
            "the pods of node",
            self._reconcile,
            workers=_WORKERS,
            after=cache.pods.synced,
            depth_metric="placements",
        )
        self._cache = cache
        self._nodes = manager.informer(Node)
        self._herd_nodes = manager.informer(HerdNode)
        self._leader_client = manager.leader_client
        self._warned: dict[str, set[str]] = {}  # UIDs, by node
        cache.listeners.append(self._node_changed)

    def _node_changed(self, name: str) -> None:
        herd_node = self._herd_nodes.items.get(name)
        if name in self._warned or (
            herd_node and (herd_node.status.device_plugin.placements or herd_node.spec.steering)
        ):
            self._queue.add(name)

    async def _reconcile(self, name: str) -> None:
        node, herd_node = self._nodes.items.get(name), self._herd_nodes.items.get(name)
        warned = self._warned.pop(name, set())
        if not (node and herd_node):
            return
        plugin = herd_node.status.device_plugin
        gpus = herd_node.status.gpus
        records = {record.uid: record for record in plugin.placements}
        gas_policy = read_gas_policy(node.metadata.labels, gpus)
        for pod in [pod for pod in self._cache.pods_on(name) if not pod.ending]:
            record = records.get(pod.metadata.uid)
            if plugin.slots == "Plain" and record and repeats_a_gpu(record):
                if record.uid not in warned:
                    message = f"it asks for several GPUs, and node {name} has given it several shares of one"
                    await emit_event(self._leader_client(), pod, "FewerGpus", message)
                self._warned.setdefault(name, set()).add(record.uid)
            if plugin.slots != "Fractional":
                continue
            if record and record.refusal:
                await self._evict(pod, record.refusal)
                continue
            if record and record.containers != annotated_placement(pod, gpus):
                await self._correct(pod, record.containers, herd_node)
            if (
                gas_policy.descheduled
                or gas_policy.descheduled_tiles
                or DESCHEDULE_MARK in pod.metadata.annotations
            ):
                allocation = None if record else allocation_from_annotations(pod, gpus)
                placement = record.containers if record else allocation.placement if allocation else {}
                await self._label(pod, gas_policy.deschedules(placement))

    async def _evict(self, pod: Pod, refusal: str) -> None:
        if pod.status.phase == "Pending":  # a running pod was admitted once, whatever the agent reports now
            cause = f"it fits on none of the GPUs of node {pod.spec.node_name}: {refusal}"
            await emit_event(self._leader_client(), pod, NO_GPU_FITS, EVICTION_PREFIX + cause)
            (await evict_pod(self._leader_client(), pod)).raise_if_refused()

    async def _correct(self, pod: Pod, placement: Placement, herd_node: HerdNode) -> None:
        names = {assignment.gpu for assignments in placement.values() for assignment in assignments}
        with suppress(InvalidGpuRequestError):
            if matches_request(PodGpuRequest(container_requests(pod)), placement) and names <= {
                gpu.name for gpu in herd_node.status.gpus
            }:
                annotations = dict.fromkeys(PROTECTED) | annotations_for(
                    pod, placement, herd_node.status.gpus, time.time_ns()
                )
                await self._patch(pod, {"annotations": annotations})
                message = f"node {herd_node.name} has fitted it on {', '.join(sorted(names))}"
                await emit_event(self._leader_client(), pod, "FittedOnNode", message, warning=False)

    async def _label(self, pod: Pod, wanted: bool) -> None:
        """Adds or removes the deschedule label. A label that someone else has set is never removed."""
        labelled, ours = DESCHEDULE_LABEL in pod.metadata.labels, DESCHEDULE_MARK in pod.metadata.annotations
        if wanted and not labelled:
            await self._patch(
                pod, {"labels": {DESCHEDULE_LABEL: "gpu"}, "annotations": {DESCHEDULE_MARK: "true"}}
            )
        elif ours and not wanted:
            await self._patch(
                pod, {"labels": {DESCHEDULE_LABEL: None}, "annotations": {DESCHEDULE_MARK: None}}
            )

    async def _patch(self, pod: Pod, metadata: dict[str, object]) -> None:
        written = await self._leader_client().merge_patch_status(pod, {"metadata": metadata})
        if not written.ended:  # the watch no longer covers an ended pod, so would never remove it
            self._cache.pods.store_write(written)
