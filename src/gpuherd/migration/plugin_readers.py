"""Reads how each vendor's plugin is configured on a node."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from gpuherd.apis.external.intel import GpuDevicePlugin
from gpuherd.apis.gpuherd.gpu_pool import GpuPoolSpec
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.diagnostics.doctor.findings import Finding
from gpuherd.migration.cluster_state import ClusterState
from gpuherd.migration.components import PLUGINS, ComponentKind, StackComponent, is_true
from gpuherd.migration.hami import read_hami_config
from gpuherd.migration.nvidia import read_nvidia_config
from gpuherd.migration.plugin_config import PluginConfig, pool_selector
from gpuherd.pools.intel_plugin import INVALID_PLUGIN, read_plugin
from gpuherd.util.codec import place_and_cause
from gpuherd.util.quantity import Quantity

_INTEL_FIELDS = {
    "allocation-policy": "preferredAllocationPolicy",
    "monitoring-mode": "monitoringMode",
    "bypath": "bypathMode",
    "allow-ids": "allowIDs",
    "deny-ids": "denyIDs",
}


def read_plugin_config(
    cluster: ClusterState, node: Node, vendor: str, resources: Sequence[str]
) -> PluginConfig | None:
    """Returns the configuration of the plugin that offers `resources`, or None if it is not found.

    A configuration that cannot be read gives a pool of mode Observe, with a blocker.
    """
    candidates = (candidate for kind in PLUGINS[vendor] for candidate in cluster.of_kind(kind))
    component = next((candidate for candidate in candidates if candidate.is_meant_for(node)), None)
    try:
        if vendor == "intel":
            return _intel(cluster, node, component)
        if not component:
            return None
        if component.kind == ComponentKind.HAMI_PLUGIN:
            return read_hami_config(cluster, node, component, resources)
        return read_nvidia_config(node, component, resources) if vendor == "nvidia" else _amd(component)
    except ValueError as error:
        message = f"{component or 'a GpuDevicePlugin'}: {place_and_cause(error)}"
        blocker = Finding("SettingsUnread", message, "fix the settings, or pass --ignore SettingsUnread")
        unread = PluginConfig(vendor, GpuPoolSpec(mode="Observe"), blockers=(blocker,))
        if component and component.kind == ComponentKind.HAMI_PLUGIN:
            return unread._replace(limits=("memory", "compute"), hami=True)
        return unread


def _amd(component: StackComponent) -> PluginConfig:
    mixed = component.flags.get("resource_naming_strategy") == "mixed"
    spec = GpuPoolSpec(mode="DevicePlugin", vendor="amd", node_selector=pool_selector(component))
    return PluginConfig("amd", replace(spec, partition_strategy="mixed" if mixed else "single"))


def _intel(cluster: ClusterState, node: Node, component: StackComponent | None) -> PluginConfig | None:
    flags, env = (component.flags, component.env) if component else ({}, {})
    objects = (plugin for plugin in cluster.intel_objects if _selects(plugin, node))
    if source := next(objects, None) or (component and _as_object(component)):
        spec, conditions = read_plugin(source, "DevicePlugin", None)
    else:
        return None
    for wrong in (condition for condition in conditions if condition.reason == INVALID_PLUGIN):
        raise ValueError(wrong.message)
    herd_node, override = cluster.herd_nodes.get(node.name), int(env.get("GPU_MEMORY_OVERRIDE", 0))
    gpus = (gpu for gpu in (herd_node.status.gpus if herd_node and override else ()) if gpu.vendor == "intel")
    reserved, limit = int(env.get("GPU_MEMORY_RESERVED", 0)), int(flags.get("temp-limit", 0))
    spec = replace(
        spec,
        node_selector=pool_selector(component)
        if component and not source.metadata.uid
        else spec.node_selector,
        # Intel's plugin takes its override only for a GPU whose memory it cannot read.
        memory_overrides={
            gpu.pci_id: Quantity(override)
            for gpu in gpus
            if gpu.pci_id and gpu.memory_bytes in (None, override)
        },
        memory_reserved=Quantity(reserved) if reserved else None,
        pci_grouping_level=int(env.get("GPU_PCI_GROUPING_LEVEL", 0)),
        max_temperature=limit if 30 <= limit <= 150 else None,
    )
    losses = []
    if spec.fractional:
        spec = replace(spec, allocation_policy="none")  # the plugin ignores its own
        for gas in cluster.of_kind(ComponentKind.GAS)[:1]:
            spec = replace(
                spec, allocation_policy="balanced" if gas.flags.get("balancedResource") else "none"
            )
            losses = [
                (flag, f"GAS ignores the pod annotation {annotation}, and gpuherd follows it")
                for flag, annotation in (("enableAllowlist", "gas-allow"), ("enableDenylist", "gas-deny"))
                if not is_true(gas.flags.get(flag, "")) and annotation in cluster.selectors
            ]
    return PluginConfig("intel", spec, tuple(losses))


def _selects(source: GpuDevicePlugin, node: Node) -> bool:
    return (
        read_plugin(source, "DevicePlugin", None).spec.node_selector.items() <= node.metadata.labels.items()
    )


def _as_object(component: StackComponent) -> GpuDevicePlugin:
    """Returns the GpuDevicePlugin from which Intel's operator would make the component's flags."""
    flags = component.flags
    spec: dict[str, Any] = {name: flags[flag] for flag, name in _INTEL_FIELDS.items() if flag in flags}
    spec |= {
        "image": component.container.image,
        "sharedDevNum": int(flags.get("shared-dev-num", 1)),
        "resourceManager": is_true(flags.get("resource-manager", "")),
        "enableMonitoring": is_true(flags.get("enable-monitoring", "")),
    }
    return GpuDevicePlugin(metadata=ObjectMeta(component.workload.name), spec=spec)
