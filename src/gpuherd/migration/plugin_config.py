"""What a vendor's plugin offers on a node, in the terms of a pool."""

from typing import Literal, NamedTuple

from gpuherd.apis.external.gpu_operator import OPERATOR_SWITCH
from gpuherd.apis.gpuherd.gpu_pool import GpuPoolSpec
from gpuherd.diagnostics.doctor.findings import Finding
from gpuherd.migration.components import StackComponent

Limit = Literal["memory", "compute"]


class PluginConfig(NamedTuple):
    """One plugin's configuration on a node, as the spec of an equivalent pool."""

    name: str
    spec: GpuPoolSpec  # its selector is the plugin's own, and may match more nodes
    losses: tuple[tuple[str, str], ...] = ()  # the settings that have no equivalent, each with its effect
    blockers: tuple[Finding, ...] = ()
    needs_cdi: bool = False  # even in a plain pool
    limits: tuple[Limit, ...] = ()  # what the old stack holds each share to
    hami: bool = False


def pool_selector(component: StackComponent) -> dict[str, str]:
    """Returns the node selector of a pool that replaces the component.

    The move turns off the label by which NVIDIA's operator enables the component, so the operator's label for
    all GPU nodes is used in its place.
    """
    given = component.workload.spec.template.spec.node_selector
    rest = {key: value for key, value in given.items() if not key.startswith(OPERATOR_SWITCH)}
    return rest | ({"nvidia.com/gpu.present": "true"} if component.switches else {})
