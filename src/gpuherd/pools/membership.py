"""Which pool a node is in, and the settings that follow."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from msgspec.structs import replace

from gpuherd.apis.gpuherd.conditions import CHANGE_PENDING, READY
from gpuherd.apis.gpuherd.gpu_pool import GpuPool, PoolSettings
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec, Mode, PluginStatus
from gpuherd.apis.gpuherd.migration import MIGRATION, MIGRATION_ACTIONS
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.meta import find_condition
from gpuherd.util.quantity import Quantity
from gpuherd.vendors.registry import VENDORS
from gpuherd.vendors.resources import GPU_RESOURCE

S = TypeVar("S", bound=PoolSettings)

VENDOR_DRA_DRIVERS = {vendor.dra_driver for vendor in VENDORS.values() if vendor.dra_driver}


def matching_pools(
    node: Node, pools: Collection[GpuPool], herd_node: HerdNode | None = None
) -> list[GpuPool]:
    """Returns the pools that select the node. More than one is a conflict.

    A pool with no node selector gets only the nodes that no other pool selects.
    """
    # Any vendor's pool can match until the agent has reported, or while a card may lack its driver.
    if herd_node and (
        herd_node.status.gpus or (herd_node.status.conditions and not herd_node.status.problems)
    ):
        vendors = {None, *(gpu.vendor for gpu in herd_node.status.gpus)}
        pools = [pool for pool in pools if pool.spec.vendor in vendors]
    labels = node.metadata.labels.items()
    selecting = [
        pool for pool in pools if pool.spec.node_selector and pool.spec.node_selector.items() <= labels
    ]
    return selecting or [pool for pool in pools if not pool.spec.node_selector]


def other_gpu_stacks(
    node: Node, slice_drivers: Iterable[str], herd_node: HerdNode | None = None
) -> tuple[str, ...]:
    """Returns the other device plugins' resources and DRA drivers that offer this node's GPUs."""
    plugin = herd_node.status.device_plugin if herd_node else PluginStatus()
    offered = {name for name, amount in node.status.allocatable.items() if amount > Quantity(0)}
    resources = filter(GPU_RESOURCE.fullmatch, offered.difference(plugin.resources).union(plugin.rivals))
    return tuple(sorted({*resources, *VENDOR_DRA_DRIVERS.intersection(slice_drivers)}))


def starts_automatic(pools: list[GpuPool], present: HerdNode | None) -> bool:
    """Returns whether the node is in a pool of mode Auto, and has no mode yet that it could keep."""
    return [pool.spec.mode for pool in pools] == ["Auto"] and (not present or present.spec.mode == "Observe")


def node_spec(
    pools: list[GpuPool],
    served_by: tuple[str, ...],
    present: HerdNode | None,
) -> HerdNodeSpec:
    """Returns the HerdNode's spec as it follows from the node's pools.

    A node in no pool is only observed. A node in several keeps its present spec until a person decides.
    Another GPU stack stays in `served_by` once it has been seen: it offers nothing while it restarts, yet its
    pods keep running.
    """
    if present:  # the kubelet may have shown a resource before the agent said that it is its own
        earlier = set(present.spec.served_by).difference(present.status.device_plugin.resources)
        served_by = tuple(sorted(earlier.union(served_by)))
    if len(pools) == 1:
        spec = replace(settings_of(pools[0]), served_by=served_by)
        if spec.automatic and present and not starts_automatic(pools, present):
            return replace(spec, mode=_mode_to_keep(present), changing_to=present.spec.changing_to)
        return spec
    return replace(present.spec if pools and present else HerdNodeSpec(), served_by=served_by)


def _mode_to_keep(herd_node: HerdNode) -> Mode:
    """Returns the mode in which a node of mode Auto continues.

    If pods of the other mode still hold GPUs, the node serves in their mode rather than in none.
    """
    ready = find_condition(herd_node.status.conditions, READY)
    if herd_node.current and ready and ready.reason == CHANGE_PENDING:
        return "DevicePlugin" if herd_node.status.device_plugin.slots else "DRA"
    return herd_node.spec.mode


def force_observe_mode(settings: S) -> S:
    """Returns the settings as they apply in an install that only observes."""
    settings = replace(settings, mode="Observe", fractional=False)
    return (
        replace(settings, automatic=False, changing_to=None)
        if isinstance(settings, HerdNodeSpec)
        else settings
    )


def settings_of(pool: GpuPool) -> HerdNodeSpec:
    """Returns the spec for a node of this pool. For the mode Auto, the node's mode is DevicePlugin."""
    settings = {name: getattr(pool.spec, name) for name in PoolSettings.__struct_fields__}
    if pool.spec.mode == "Auto":
        settings |= {"mode": "DevicePlugin", "automatic": True}
    if not pool.spec.enforcement:
        settings["enforcement"] = "Off"
    elif pool.spec.enforcement == "Required":  # a share with no size could have no limit
        settings["unsized_containers"] = "WholeGpu"
    return HerdNodeSpec(pool=pool.name, **settings)


def with_migration(spec: HerdNodeSpec, node: Node) -> HerdNodeSpec:
    """Returns the spec with the migration action from the label that `gpuherd migrate` sets on the Node.

    The agent of such a node handles the vendors' device plugins itself, so they leave `served_by`.
    """
    action = (
        MIGRATION_ACTIONS.get(node.metadata.labels.get(MIGRATION, ""), "")
        if spec.mode == "DevicePlugin"
        else ""
    )
    served_by = tuple(name for name in spec.served_by if not action or name in VENDOR_DRA_DRIVERS)
    return replace(spec, migration=action, served_by=served_by)
