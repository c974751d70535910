"""Converting Intel's GpuDevicePlugin to a pool's spec, and the pool's status back."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from gpuherd.apis.external.intel import GpuDevicePlugin, GpuDevicePluginStatus
from gpuherd.apis.gpuherd.conditions import FIELDS_IGNORED, GPUS_LEFT_OUT, READY
from gpuherd.apis.gpuherd.gpu_pool import (
    MAX_SHARES,
    AllocationPolicy,
    ByPath,
    GpuPool,
    GpuPoolSpec,
    GpuPoolStatus,
    Monitoring,
)
from gpuherd.apis.gpuherd.herd_node import Mode
from gpuherd.apis.k8s.meta import Condition, OwnerReference, condition
from gpuherd.pools.status import PoolNode, summary
from gpuherd.util.codec import Record

POOL_PREFIX = "gpudeviceplugin-"
INVALID_PLUGIN = "InvalidPlugin"

_DEFAULT_SELECTOR = {"kubernetes.io/arch": "amd64"}  # the operator's
_FROM_THE_CHART = "the chart sets it for the agent"
_WHY_IGNORED = {
    "image": _FROM_THE_CHART,
    "initImage": "the agent needs none",
    "tolerations": _FROM_THE_CHART,
    "logLevel": _FROM_THE_CHART,
}
_WHY_IGNORED_IN_DRA = {
    "preferredAllocationPolicy": "the scheduler picks the GPU",
    "enableMonitoring": "there is no monitoring resource",
    "monitoringMode": "there is no monitoring resource",
    "bypathMode": "a container gets the links of its own GPUs",
    "resourceManager": "claims name their amounts",
}
# Values that ask for nothing, or for what gpuherd does anyway.
_NO_DIFFERENCE = {"preferredAllocationPolicy": "none", "bypathMode": "single", "monitoringMode": "single"}


class _ForSlots(Record, frozen=True):
    preferred_allocation_policy: Literal[AllocationPolicy, ""] = ""
    enable_monitoring: bool = False
    monitoring_mode: Literal["single", "split", ""] = ""
    bypath_mode: Literal[ByPath, ""] = ""
    resource_manager: bool = False


class _Used(Record, frozen=True):
    node_selector: dict[str, str] | None = None
    shared_dev_num: int = 1
    allow_ids: str = msgspec.field(default="", name="allowIDs")
    deny_ids: str = msgspec.field(default="", name="denyIDs")


class ConvertedPlugin(NamedTuple):
    """A pool's spec made from a GpuDevicePlugin, with conditions on ignored or invalid fields."""

    spec: GpuPoolSpec
    conditions: list[Condition]


def read_plugin(plugin: GpuDevicePlugin, mode: Mode, present: GpuPoolSpec | None) -> ConvertedPlugin:
    """Converts a GpuDevicePlugin to a pool's spec.

    An invalid object leaves the `present` spec unchanged. If there is no pool yet, the mode is Observe.
    """
    conditions = [_ignored(plugin.spec, mode)]
    selector = _DEFAULT_SELECTOR
    try:
        used = msgspec.convert(plugin.spec, _Used)
        slots = msgspec.convert(plugin.spec if mode == "DevicePlugin" else {}, _ForSlots)
        selector = used.node_selector or selector
        if not 0 <= used.shared_dev_num <= MAX_SHARES:
            raise ValueError(f"sharedDevNum must be from 1 to {MAX_SHARES}")
        allowed, denied = _pci_ids("allowIDs", used.allow_ids), _pci_ids("denyIDs", used.deny_ids)
    except (ValueError, msgspec.ValidationError) as error:
        invalid = condition(READY, False, INVALID_PLUGIN, f"GpuDevicePlugin {plugin.name}: {error}")
        kept = present or GpuPoolSpec(mode="Observe", vendor="intel", node_selector=selector)
        return ConvertedPlugin(kept, [*conditions, invalid])
    spec = replace(
        present or GpuPoolSpec(),  # settings that Intel's object lacks are made in the pool itself
        mode=mode,
        max_shares=used.shared_dev_num or 1,
        vendor="intel",
        allow_ids=allowed,
        deny_ids=denied,
        node_selector=selector,
        fractional=slots.resource_manager,
        unsized_containers="Share" if slots.resource_manager else "WholeGpu",
        allocation_policy=slots.preferred_allocation_policy or "none",
        monitoring=(slots.monitoring_mode or _monitoring_mode(plugin)) if slots.enable_monitoring else "none",
        by_path=slots.bypath_mode or "single",
    )
    return ConvertedPlugin(spec if mode == "DRA" else replace(spec, fault_effect="NoSchedule"), conditions)


def source_of(pool: GpuPool) -> OwnerReference | None:
    """Returns the reference to the GpuDevicePlugin that owns the pool, if there is one."""
    return next(
        (owner for owner in pool.metadata.owner_references if owner.kind == GpuDevicePlugin.kind), None
    )


def left_out(members: Sequence[PoolNode]) -> list[Condition]:
    """Returns a condition if the pool's nodes have GPUs of other vendors, which are then not offered.

    A node has only one pool, and an integrated Intel GPU is enough to put the whole node in this one.
    """
    mixed = {
        member.name: condition(GPUS_LEFT_OUT, True, "OtherVendors", f"its {gpu.vendor} GPUs are not offered")
        for member in sorted(members, key=lambda member: member.name)
        if member.herd_node
        for gpu in member.herd_node.status.gpus
        if gpu.vendor != "intel"
    }
    return [left] if (left := summary(GPUS_LEFT_OUT, True, mixed)) else []


def plugin_status(pool: GpuPoolStatus, members: Sequence[PoolNode]) -> GpuDevicePluginStatus | None:
    """Returns the status for the GpuDevicePlugin.

    Returns None while Intel's own plugin serves one of the nodes, since its operator would overwrite the
    status.
    """
    herd_nodes = [member.herd_node for member in members if member.herd_node]
    if any(name.startswith("gpu.intel.com/") for node in herd_nodes for name in node.spec.served_by):
        return None
    return GpuDevicePluginStatus(
        desired_number_scheduled=pool.nodes,
        number_ready=pool.ready_nodes,
        node_names=tuple(sorted(node.name for node in herd_nodes if node.status.conditions)),
    )


def _monitoring_mode(plugin: GpuDevicePlugin) -> Monitoring:
    """Infers the monitoring mode from the image's tag.

    Before version 0.36, Intel's plugin had a resource for each driver, and no field to say so.
    """
    tag = re.search(r":v?0\.([0-9]{1,3})\.", str(plugin.spec.get("image", "")))
    return "split" if tag and int(tag[1]) < 36 else "single"


def _pci_ids(field: str, listed: str) -> tuple[str, ...]:
    entries = [entry.strip() for entry in listed.split(",")] if listed else []
    for entry in entries:
        if not re.fullmatch("0x[0-9a-f]{4}", entry):
            raise ValueError(f"{field}: {entry[:40]!r} is not a device ID such as 0x56a0")
    return tuple(f"8086:{entry[2:]}" for entry in entries)


def _ignored(spec: dict[str, Any], mode: Mode) -> Condition:
    used = {*_Used.__struct_encode_fields__, *(_WHY_IGNORED_IN_DRA if mode == "DevicePlugin" else ())}
    names = sorted(spec.keys() - used)
    reasons = _WHY_IGNORED | _WHY_IGNORED_IN_DRA
    notes = [
        f"{name[:60]} ({reasons.get(name, 'unknown to gpuherd')})"
        for name in names[:20]
        if spec[name] and spec[name] != _NO_DIFFERENCE.get(name)
    ]
    if not notes:
        return condition(FIELDS_IGNORED, False, "AllFieldsUsed")
    return condition(
        FIELDS_IGNORED, True, "NoMeaningHere", f"these fields have no effect: {'; '.join(notes)}"
    )
