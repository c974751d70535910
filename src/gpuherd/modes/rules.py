"""Which nodes may change their mode by themselves."""

from collections.abc import Collection

from gpuherd.apis.gpuherd.conditions import DRA_NOT_SERVED, READY, RUNTIME_WITHOUT_CDI
from gpuherd.apis.gpuherd.herd_node import HerdNode, ServingMode
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.meta import find_condition
from gpuherd.apis.k8s.versions import KubeVersion
from gpuherd.modes.extended_resources import dra_serves_both, why_not_dra
from gpuherd.util.codec import Record

CHANGE_SECONDS = 40.0  # a change that has taken longer is given up, and another node is tried
_FIXED_BY_A_MODE_CHANGE = (RUNTIME_WITHOUT_CDI, DRA_NOT_SERVED)


def other_mode(herd_node: HerdNode) -> ServingMode:
    return "DevicePlugin" if herd_node.spec.mode == "DRA" else "DRA"


def may_change(node: Node, herd_node: HerdNode, backed: Collection[str], server: KubeVersion) -> bool:
    """Returns whether the node may change to its other mode, once it is idle."""
    spec, ready = herd_node.spec, find_condition(herd_node.status.conditions, READY)
    if not (spec.automatic and spec.serves and herd_node.status.gpus) or node.down:
        return False
    if herd_node.status.device_plugin.rivals or spec.migration == "GiveBack":
        return False
    if not ready or not (ready.status == "True" or ready.reason in _FIXED_BY_A_MODE_CHANGE):
        return False
    if not (herd_node.current or spec.changing_to):  # its agent may be gone
        return False
    if spec.mode == "DRA":
        return not dra_serves_both(node, herd_node, backed, server)
    return not why_not_dra(node, herd_node)


class PlannedChange(Record, frozen=True):
    """The planner's request that a node change to a mode."""

    node: str
    mode: ServingMode
    pod: str  # the key of a pod that waits for the change
