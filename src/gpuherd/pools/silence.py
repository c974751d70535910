"""Detecting a silent agent from other objects, since agents send no heartbeat."""

from collections.abc import Collection
from datetime import datetime
from enum import Enum

from gpuherd.apis.gpuherd.conditions import AGENT_SILENT, DEGRADED, READY
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.names import UNINSTALL_ANNOTATION
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.meta import Condition, set_transition_times
from gpuherd.util.quantity import Quantity


class SilenceEvidence(Enum):
    """A sign that an agent is gone. The members are in order, with the nearest to the cause first."""

    NODE_DOWN = "its node is not ready"
    POD_NOT_RUNNING = "its pod is not running"
    SLOTS_GONE = "the kubelet counts none of the GPUs that it offered"
    SLICES_GONE = "the kubelet has removed its ResourceSlices"


def evidence_of_silence(
    node: Node, herd_node: HerdNode, *, has_slices: bool, pod_missing: bool
) -> set[SilenceEvidence]:
    """Returns the signs that the node's agent is gone.

    No sign is proof. A wrong verdict is corrected, though: a running agent writes its report again after any
    change to it.
    """
    if (
        not (herd_node.ready and herd_node.status.gpus)
        or UNINSTALL_ANNOTATION in herd_node.metadata.annotations
    ):
        return set()
    evidence = set()
    if node.down:
        evidence.add(SilenceEvidence.NODE_DOWN)
    if pod_missing:
        evidence.add(SilenceEvidence.POD_NOT_RUNNING)
    offered = [gpu for gpu in herd_node.status.gpus if gpu.max_shares]
    if not offered or herd_node.ready.status == "False":  # then the agent has said why the kubelet has none
        return evidence
    if herd_node.status.device_plugin.slots:
        if all(node.status.allocatable.get(gpu.resource, Quantity(0)) == Quantity(0) for gpu in offered):
            evidence.add(SilenceEvidence.SLOTS_GONE)
    elif not has_slices:
        evidence.add(SilenceEvidence.SLICES_GONE)
    return evidence


def silent_conditions(
    herd_node: HerdNode, evidence: Collection[SilenceEvidence], now: datetime
) -> tuple[Condition, ...]:
    """Returns the HerdNode's conditions with Ready and Degraded set to Unknown, naming the first sign."""
    cause = next(sign.value for sign in SilenceEvidence if sign in evidence)
    message = f"the agent does not answer, and {cause}"
    conditions = [
        Condition(condition.type, "Unknown", AGENT_SILENT, message)
        if condition.type in (READY, DEGRADED)
        else condition
        for condition in herd_node.status.conditions
    ]
    return set_transition_times(conditions, herd_node.status.conditions, now)
