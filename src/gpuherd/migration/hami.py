"""Reads the configuration of HAMi, and finds what of it a fractional pool cannot carry over."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import field
from msgspec.structs import replace

from gpuherd.apis.external.hami import MEMORY_PERCENTAGE, MIB, NVIDIA, PRIORITY, SCHEDULER_NAME
from gpuherd.apis.external.hami_protocol import (
    CORDONED,
    REGISTER,
    RegisteredGpu,
    registered_gpus,
)
from gpuherd.apis.gpuherd.gpu_pool import MAX_SHARES
from gpuherd.apis.gpuherd.herd_node import GpuStatus
from gpuherd.apis.k8s.core import Node
from gpuherd.diagnostics.doctor.findings import Finding
from gpuherd.migration.cluster_state import ClusterState
from gpuherd.migration.components import ComponentKind, StackComponent
from gpuherd.migration.nvidia import read_nvidia_config
from gpuherd.migration.plugin_config import Limit, PluginConfig
from gpuherd.util.codec import Record, decode, from_builtins, place_and_cause
from gpuherd.util.documents import normalize, parse_documents
from gpuherd.util.quantity import Quantity

_NODE_CONFIG = "/config/config.json"


class _Settings(Record, frozen=True):
    """The section `nvidia` of HAMi's device configuration, with the defaults of its chart."""

    resource_count_name: str = NVIDIA.gpus
    resource_memory_name: str = NVIDIA.memory
    resource_memory_percentage_name: str = MEMORY_PERCENTAGE
    resource_core_name: str = NVIDIA.cores
    resource_priority_name: str = PRIORITY
    overwrite_env: bool = False
    runtime_class_name: str = ""
    default_memory: int = 0
    default_cores: int = 0
    default_gpus: int = field(default=1, name="defaultGPUNum")
    memory_factor: int = 1
    disable_core_limit: bool = False
    gpu_core_policy: str = "default"
    # A node can have its own value for each of the following.
    device_split_count: int = 10
    device_memory_scaling: float = 1
    device_core_scaling: float = 1
    pre_configured_device_memory: int = 0
    enable_numa_topology: bool = False


class _DeviceConfig(Record, frozen=True):
    nvidia: _Settings


class _NodeSettings(Record, frozen=True, rename="lower"):
    name: str = ""
    operatingmode: str = ""
    devicesplitcount: int = 0
    devicememoryscaling: float = 0
    devicecorescaling: float = 0
    preconfigureddevicememory: int = 0
    enablenumatopology: bool = False


class _NodeConfig(Record, frozen=True):
    nodeconfig: tuple[_NodeSettings, ...] = ()


def read_hami_config(
    cluster: ClusterState, node: Node, component: StackComponent, resources: Sequence[str]
) -> PluginConfig:
    """Converts HAMi's configuration for `node` into a fractional pool's settings. Raises ValueError."""
    settings, mode = _settings(node, component)
    registered = _registered(node)
    herd_node = cluster.herd_nodes.get(node.name)
    gpus = [gpu for gpu in herd_node.status.gpus if gpu.vendor == "nvidia"] if herd_node else []
    scheduler = next(iter(cluster.of_kind(ComponentKind.HAMI_SCHEDULER)), None)
    flags = scheduler.flags if scheduler else {}
    # HAMi's plugin is a fork of NVIDIA's, and has its flags.
    inherited = read_nvidia_config(node, component, resources)

    name, overrides = "hami", {}
    if settings.device_memory_scaling < 1:
        name = f"hami-memory-{round(100 * settings.device_memory_scaling)}"
    if settings.device_memory_scaling < 1 or (
        settings.pre_configured_device_memory and settings.device_memory_scaling == 1
    ):
        overrides = {
            gpu.pci_id: Quantity(registered[gpu.uuid].devmem * MIB)
            for gpu in gpus
            if gpu.pci_id and gpu.uuid in registered
        }
    spec = replace(
        inherited.spec,
        fractional=True,
        max_shares=min(max(settings.device_split_count, 1), MAX_SHARES),
        allocation_policy="balanced" if _gpu_policy(flags) == "spread" else "none",
        memory_overrides=overrides,
    )
    limits: tuple[Limit, ...] = ("memory", "compute")
    if settings.disable_core_limit or settings.gpu_core_policy == "disable":
        limits = ("memory",)
    blockers = (
        *_of_settings(settings, scheduler),
        *_of_gpus(cluster, node, gpus, mode, registered),
        *_of_pods(cluster, node, settings),
    )
    losses = (*inherited.losses, *_plugin_losses(settings), *_scheduler_losses(flags))
    return PluginConfig(name, spec, losses, blockers, needs_cdi=True, limits=limits, hami=True)


def kube_scheduler_image(scheduler: StackComponent) -> str:
    """Returns the image of the kube-scheduler that runs beside HAMi's extender, or "" if there is none."""
    containers = scheduler.workload.spec.template.spec.containers
    return next((container.image for container in containers if container.name == "kube-scheduler"), "")


def _settings(node: Node, component: StackComponent) -> tuple[_Settings, str]:
    """Returns the settings that hold on the node, and its operating mode."""
    path = component.flags.get("config-file") or component.env.get("CONFIG_FILE", "")
    if path not in component.files:
        raise ValueError(f"its configuration {path} is in no ConfigMap")
    try:
        document: object = next(iter(parse_documents(component.files[path].encode())), {})
        settings = from_builtins(normalize(document), _DeviceConfig).nvidia
        path = _NODE_CONFIG
        document = normalize(decode(component.files.get(path, "{}"), object))
        by_node = from_builtins(_in_lower_case(document), _NodeConfig).nodeconfig
    except ValueError as error:
        raise ValueError(f"its configuration {path}: {place_and_cause(error)}") from None
    mode = "hami-core"
    for own in by_node:
        if own.name == node.name:
            mode = own.operatingmode or mode
            settings = replace(
                settings,
                device_split_count=own.devicesplitcount or settings.device_split_count,
                device_memory_scaling=own.devicememoryscaling or settings.device_memory_scaling,
                device_core_scaling=own.devicecorescaling or settings.device_core_scaling,
                pre_configured_device_memory=own.preconfigureddevicememory
                or settings.pre_configured_device_memory,
                enable_numa_topology=own.enablenumatopology or settings.enable_numa_topology,
            )
    if not settings.device_memory_scaling > 0:
        raise ValueError("its deviceMemoryScaling is not above 0")
    return settings, mode


def _in_lower_case(value: Any) -> Any:
    """Returns the value with its keys in lower case, since Go reads JSON's keys in any case."""
    if isinstance(value, dict):
        return {key.lower(): _in_lower_case(child) for key, child in value.items()}
    return list(map(_in_lower_case, value)) if isinstance(value, list) else value


def _registered(node: Node) -> dict[str, RegisteredGpu]:
    """Returns the GPUs that HAMi's plugin offers on the node, by UUID."""
    try:
        return {gpu.id: gpu for gpu in registered_gpus(node.metadata.annotations.get(REGISTER, ""))}
    except ValueError:
        return {}  # that has a blocker of its own


def _gpu_policy(flags: dict[str, str]) -> str:
    return flags.get("gpu-scheduler-policy", "spread")


def _plugin_losses(settings: _Settings) -> Iterator[tuple[str, str]]:
    if settings.device_memory_scaling > 1:
        yield "deviceMemoryScaling", "a GPU's memory is not oversubscribed, so fewer new pods fit"
    if settings.device_core_scaling != 1:
        yield "deviceCoreScaling", "the gpucores of a GPU's pods add up to 100 at most"
    if settings.default_memory:
        yield "defaultMemory", "a container that names no memory takes a whole GPU"
    if settings.default_cores:
        yield "defaultCores", "a container that names no gpucores reserves none"
    if settings.default_gpus > 1:
        yield "defaultGPUNum", "a container that needs several GPUs has to ask for them"
    if settings.overwrite_env:
        yield "overwriteEnv", "a container with no GPU keeps its image's NVIDIA_VISIBLE_DEVICES"
    if name := settings.runtime_class_name:
        yield "runtimeClassName", f"new pods do not get RuntimeClass {name}; keep it while any pod names it"
    if settings.enable_numa_topology:
        yield "enableNumaTopology", "the kubelet does not align a container's CPUs with its GPU"


def _scheduler_losses(flags: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yields what is lost of the scheduler's flags. A pool has one policy for both its nodes and its GPUs."""
    policy = _gpu_policy(flags)
    if policy not in ("binpack", "spread"):
        yield "gpu-scheduler-policy", f"shares are packed onto GPUs, in place of {policy}"
    if policy == "spread" and flags.get("node-scheduler-policy") != "spread":
        yield "node-scheduler-policy", "shares are spread over the nodes too, and not only over a node's GPUs"
    if policy != "spread" and flags.get("node-scheduler-policy") == "spread":
        yield "node-scheduler-policy", "shares are packed onto nodes too, and not only onto a node's GPUs"
    if (name := flags.get("scheduler-name", SCHEDULER_NAME)) != SCHEDULER_NAME:
        yield "scheduler-name", f"gpuherd answers to {SCHEDULER_NAME}, so a pod that names {name} waits"


def _of_settings(settings: _Settings, scheduler: StackComponent | None) -> Iterator[Finding]:
    usual = _Settings()
    for name, standard in (
        (settings.resource_count_name, usual.resource_count_name),
        (settings.resource_memory_name, usual.resource_memory_name),
        (settings.resource_memory_percentage_name, usual.resource_memory_percentage_name),
        (settings.resource_core_name, usual.resource_core_name),
    ):
        if name not in ("", standard):
            message = f"pods ask HAMi for {name}, which gpuherd knows only as {standard}"
            yield Finding("HamiUnits", message, "first move HAMi and the pods' manifests to that name")
    if settings.memory_factor > 1:
        message = f"HAMi counts gpumem in units of {settings.memory_factor} MiB, and gpuherd in MiB"
        yield Finding("HamiUnits", message, "first move HAMi and the pods' manifests to a memoryFactor of 1")
    if scheduler and not kube_scheduler_image(scheduler):
        message = "HAMi has no kube-scheduler of its own, so another scheduler's configuration names it"
        fix = "set the chart's scheduler.image, and pass --ignore HamiExtender; remove that entry with HAMi"
        yield Finding("HamiExtender", message, fix)


def _of_gpus(
    cluster: ClusterState,
    node: Node,
    gpus: Sequence[GpuStatus],
    mode: str,
    registered: dict[str, RegisteredGpu],
) -> Iterator[Finding]:
    if mode == "mig" or any(gpu.profile for gpu in gpus):
        message = "HAMi hands out MIG devices there, and gpuherd neither creates nor adopts those"
        fix = "end the pods, and first move these nodes to HAMi's mode hami-core with MIG off"
        yield Finding("HamiMig", message, fix)
        return
    herd_node = cluster.herd_nodes.get(node.name)
    tainted = {desired.gpu for desired in herd_node.spec.taints} if herd_node else set()
    cordoned = set(map(str.strip, node.metadata.annotations.get(CORDONED, "").split(",")))
    withheld = [
        f"{node.name}/{gpu.name}"
        for gpu in gpus
        if gpu.uuid and (gpu.uuid not in registered or gpu.uuid in cordoned)
        if tainted.isdisjoint(("", gpu.name))
    ]
    if withheld and registered:
        message = f"gpuherd would offer GPUs that HAMi withholds, by filterdevices or {CORDONED}"
        yield Finding("HamiFilter", message, " ".join(("gpuherd cordon", *withheld)))


def _of_pods(cluster: ClusterState, node: Node, settings: _Settings) -> Iterator[Finding]:
    if any(
        settings.resource_priority_name in container.resources.limits
        for pod in cluster.gpu_pods.get(node.name, ())
        for container in pod.spec.all_containers
    ):
        message = (
            f"pods there have {settings.resource_priority_name}, for which HAMi's monitor pauses other pods; "
            "a pod that is paused when the monitor stops is not resumed"
        )
        yield Finding("HamiPriority", message, "end the pods that have it, or wait until they have ended")
