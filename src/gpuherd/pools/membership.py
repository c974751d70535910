"""Which pool a node is in, and the settings that follow."""

import re
from collections.abc import Collection, Iterable
from typing import TypeVar

from msgspec.structs import replace

from gpuherd.model.api import GpuPool, HerdNode, HerdNodeSpec, Settings
from gpuherd.model.core import Node
from gpuherd.model.quantity import Quantity

S = TypeVar("S", bound=Settings)

_RIVAL_DRIVERS = {"gpu.intel.com", "gpu.nvidia.com", "gpu.amd.com"}
_RIVAL_RESOURCE = re.compile(
    r"gpu\.intel\.com/(i915|xe)|nvidia\.com/(gpu|mig-.+?)(\.shared)?|amd\.com/(gpu|[a-z]px_nps\d)"
)


def claimants(node: Node, pools: Collection[GpuPool], report: HerdNode | None = None) -> list[GpuPool]:
    """The pools that want the node. More than one is a conflict."""
    # Until an agent has said which GPUs there are, and while one may be waiting for its driver, any can be.
    if report and (report.status.gpus or (report.status.conditions and not report.status.problems)):
        vendors = {None, *(gpu.vendor for gpu in report.status.gpus)}
        pools = [pool for pool in pools if pool.spec.vendor in vendors]
    labels = node.metadata.labels.items()
    selecting = [
        pool for pool in pools if pool.spec.node_selector and pool.spec.node_selector.items() <= labels
    ]
    return selecting or [pool for pool in pools if not pool.spec.node_selector]


def rivals(node: Node, slice_drivers: Iterable[str]) -> tuple[str, ...]:
    """The other device plugins and DRA drivers that offer this node's GPUs."""
    resources = {name for name, amount in node.status.allocatable.items() if amount > Quantity(0)}
    return tuple(
        sorted({*filter(_RIVAL_RESOURCE.fullmatch, resources), *_RIVAL_DRIVERS.intersection(slice_drivers)})
    )


def node_spec(pools: list[GpuPool], served_by: tuple[str, ...], present: HerdNodeSpec | None) -> HerdNodeSpec:
    """A node in no pool is only observed. One in several keeps what it has, until a person decides.

    A rival that was seen once is remembered. It offers nothing while it restarts, yet its pods run on.
    """
    served_by = tuple(sorted({*served_by, *(present.served_by if present else ())}))
    if len(pools) == 1:
        return replace(settings_of(pools[0]), served_by=served_by)
    return replace(present if pools and present else HerdNodeSpec(), served_by=served_by)


def observing(settings: S) -> S:
    """What is left of any settings in an install that only observes."""
    return replace(settings, mode="Observe")


def settings_of(pool: GpuPool) -> HerdNodeSpec:
    return HerdNodeSpec(
        pool=pool.name, **{name: getattr(pool.spec, name) for name in Settings.__struct_fields__}
    )
