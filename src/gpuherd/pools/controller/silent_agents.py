"""Marking the HerdNode of a silent agent."""

import logging
import time
from datetime import UTC, datetime

from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.names import AGENT_PODS, AgentPod
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.resource import DRIVER, SliceSummary
from gpuherd.kube.client import ListOptions
from gpuherd.kube.index import Index
from gpuherd.kube.informer import Informer
from gpuherd.kube.manager import Manager
from gpuherd.pools.silence import SilenceEvidence, evidence_of_silence, silent_conditions
from gpuherd.util.rate_limit import PATCHES_PER_SECOND, RateLimiter

log = logging.getLogger(__name__)

# Longer than a kubelet takes to report a new agent's slots. With the watchdog's 8 s, and the 30 s after
# which a kubelet removes a driver's slices, it is still under a minute.
_GRACE = 15.0
# An agent can outlive its kubelet. If the agent then ends too, no new evidence comes from that node.
_WHILE_NODE_IS_DOWN = 300.0
_WORKERS = 8


class SilentAgentReconciler:
    """Sets a HerdNode's conditions to Unknown when other objects suggest that its agent is gone.

    An agent that is still running writes its status again. The evidence that it has thereby disproved is
    then ignored for as long as it lasts.
    """

    def __init__(self, manager: Manager, slices_by_node: Index[SliceSummary]) -> None:
        self._queue = manager.add_reconciler("the agent of node", self._reconcile, workers=_WORKERS)
        self._nodes = manager.informer(Node)
        self._herd_nodes = manager.informer(HerdNode)
        self._slices_by_node = slices_by_node
        self._leader_client = manager.leader_client
        agent_pods = ListOptions(AgentPod, manager.namespace, labels=AGENT_PODS)
        pods = manager.add_informer(Informer(manager.client, agent_pods, compact=True))
        self._pods_by_node = pods.add_index(lambda pod: [pod.spec.node_name])
        pods.add_handler(self._pod_changed)
        slices_by_node.informer.add_handler(self._slice_changed)
        self._nodes.add_handler(lambda node: self._queue.add(node.name))
        self._herd_nodes.add_handler(lambda herd_node: self._queue.add(herd_node.name))
        self._limiter = RateLimiter(PATCHES_PER_SECOND)
        self._agents_are_pods = False
        # By node: the evidence for which the HerdNode was last marked, and when the agent became suspect.
        self._marked_for: dict[str, set[SilenceEvidence]] = {}
        self._suspect_since: dict[str, float] = {}

    def _pod_changed(self, pod: AgentPod) -> None:
        self._agents_are_pods = True
        self._queue.add(pod.spec.node_name)

    def _slice_changed(self, changed: SliceSummary) -> None:
        if changed.spec.driver == DRIVER:
            self._queue.add(changed.spec.node_name)

    async def _reconcile(self, name: str) -> None:
        node, herd_node = self._nodes.items.get(name), self._herd_nodes.items.get(name)
        evidence: set[SilenceEvidence] = set()
        if node and herd_node:
            has_pod = any(pod.running for pod in self._pods_by_node.get(name))
            has_slices = any(summary.spec.driver == DRIVER for summary in self._slices_by_node.get(name))
            evidence = evidence_of_silence(
                node, herd_node, has_slices=has_slices, pod_missing=self._agents_are_pods and not has_pod
            )
        marked_for = self._marked_for.pop(name, set()) & evidence
        if herd_node and herd_node.silent:
            marked_for = evidence
        if marked_for:
            self._marked_for[name] = marked_for
        answered = evidence == marked_for
        if not herd_node or herd_node.silent or (answered and SilenceEvidence.NODE_DOWN not in evidence):
            self._suspect_since.pop(name, None)
            return
        timeout = _WHILE_NODE_IS_DOWN if answered else _GRACE
        waited = time.monotonic() - self._suspect_since.setdefault(name, time.monotonic())
        if waited < timeout:
            self._queue.add_after(name, timeout - waited)
            return
        await self._limiter.wait()
        conditions = silent_conditions(herd_node, evidence, datetime.now(UTC))
        self._herd_nodes.store_write(
            await self._leader_client().json_patch(herd_node, {"/status/conditions": conditions})
        )
        self._marked_for[name] = evidence
        del self._suspect_since[name]
        log.warning("node %s: %s", name, conditions[0].message)
