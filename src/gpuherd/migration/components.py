"""Recognises the old stack's programs among a cluster's workloads, and reads how they are started."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

from gpuherd.apis.external.gpu_operator import OPERATOR_SWITCH, PAUSED
from gpuherd.apis.gpuherd.migration import MIGRATION
from gpuherd.apis.k8s.meta import ApiObject
from gpuherd.apis.k8s.workloads import Container, Volume, Workload


class ComponentKind(StrEnum):
    NFD_MASTER = "NFD's master"
    NFD_WORKER = "NFD's worker"
    NFD_GC = "NFD's garbage collector"
    NVIDIA_PLUGIN = "NVIDIA's device plugin"
    NVIDIA_LABELLER = "NVIDIA's labeller"
    NVIDIA_MPS = "NVIDIA's MPS daemon"
    HAMI_PLUGIN = "HAMi's device plugin"
    HAMI_SCHEDULER = "HAMi's scheduler"
    INTEL_PLUGIN = "Intel's device plugin"
    GAS = "GPU Aware Scheduling"
    AMD_PLUGIN = "AMD's device plugin"
    AMD_LABELLER = "AMD's labeller"


PLUGINS = {
    "nvidia": (ComponentKind.HAMI_PLUGIN, ComponentKind.NVIDIA_PLUGIN),
    "intel": (ComponentKind.INTEL_PLUGIN,),
    "amd": (ComponentKind.AMD_PLUGIN,),
}
ANY_PLUGIN = tuple(kind for kinds in PLUGINS.values() for kind in kinds)
PER_NODE = (
    *ANY_PLUGIN,
    ComponentKind.NVIDIA_LABELLER,
    ComponentKind.NVIDIA_MPS,
    ComponentKind.AMD_LABELLER,
)  # these can be stopped node by node

# Other programs that come in the same images. A registry's path may have any word, so it is not searched for
# these.
_OTHERS = re.compile("config-manager|sandbox|validat|levelzero|topology-updater")
# Patterns for a container's name, program or image. Several programs share an image, so the first match
# counts.
_PATTERNS = {
    r"nfd-master": ComponentKind.NFD_MASTER,
    r"nfd-worker": ComponentKind.NFD_WORKER,
    r"nfd-gc": ComponentKind.NFD_GC,
    r"mps-control": ComponentKind.NVIDIA_MPS,
    r"vgpu-scheduler-extender": ComponentKind.HAMI_SCHEDULER,
    r"gpu-feature-discovery": ComponentKind.NVIDIA_LABELLER,
    r"k8s-node-labeller|amdgpu-labeller|rocm/k8s-device-plugin:labeller": ComponentKind.AMD_LABELLER,
    r"nvidia-device-plugin|nvidia/k8s-device-plugin": ComponentKind.NVIDIA_PLUGIN,
    r"rocm/k8s-device-plugin|amdgpu-dp-|amdgpu-device-plugin": ComponentKind.AMD_PLUGIN,
    r"intel-gpu-plugin": ComponentKind.INTEL_PLUGIN,
    r"gasext|gpu-extender": ComponentKind.GAS,
}


@dataclass(frozen=True)
class StackComponent:
    """One program of the old stack: a container, and the workload that runs it."""

    kind: ComponentKind
    workload: Workload
    container: Container
    config_maps: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # the data of those it mounts

    def __str__(self) -> str:
        return f"{self.workload.kind} {self.workload.key}"

    @property
    def runs(self) -> bool:
        return self.workload.spec.replicas != 0

    @cached_property
    def env(self) -> dict[str, str]:
        return env_of(self.container)

    @cached_property
    def flags(self) -> dict[str, str]:
        """The container's flags as Go parses them. A flag with no value is "true"."""
        words: list[str] = []
        for word in (*self.container.command, *self.container.args):
            word = re.sub(r"\$\((\w+)\)", lambda match: self.env.get(match[1], match[0]), word)
            words += word.split() if "-c" in words[-1:] else [word]
        flags = {}
        for word, following in zip(words, [*words, "-"][1:], strict=True):
            if word.startswith("-"):
                name, equals, value = word.lstrip("-").partition("=")
                flags[name] = value if equals else "true" if following.startswith("-") else following
        return flags

    @cached_property
    def switches(self) -> list[str]:
        """The keys in the node selector by which NVIDIA's operator turns the component on for a node."""
        return [
            key for key in self.workload.spec.template.spec.node_selector if key.startswith(OPERATOR_SWITCH)
        ]

    def selects(self, node: ApiObject, changed: Mapping[str, str] | None = None) -> bool:
        """Returns whether the workload selects the node, with `changed` applied to the node's labels."""
        return self.workload.spec.template.spec.admits(node.name, {**node.metadata.labels, **(changed or {})})

    def is_meant_for(self, node: ApiObject) -> bool:
        """Returns whether the component runs on the node, or would if it were not migrated or paused."""
        labels = dict(node.metadata.labels)
        for key in self.switches:
            moved_or_paused = MIGRATION in labels or PAUSED in labels.get(key, "")
            labels |= {key: "true"} if moved_or_paused else {}
        labels.pop(MIGRATION, None)
        return self.workload.spec.template.spec.admits(node.name, labels)

    def volume_at(self, directory: str) -> Volume | None:
        return next(
            (volume for path, volume, _ in self._mounts if path == posixpath.normpath(directory)), None
        )

    @cached_property
    def files(self) -> dict[str, str]:
        """The text of each file that the pod has from a ConfigMap, by path."""
        files = {}
        for directory, volume, sub_path in self._mounts:
            data, items = self.config_maps.get(volume.config_map.name, {}), volume.config_map.items
            named = {item.path: data[item.key] for item in items if item.key in data} if items else data
            for name, text in named.items():
                if sub_path in ("", name):
                    files[directory if sub_path else posixpath.join(directory, name)] = text
        return files

    @property
    def _mounts(self) -> Iterator[tuple[str, Volume, str]]:
        spec = self.workload.spec.template.spec
        volumes = {volume.name: volume for volume in spec.volumes}
        for container in (*spec.init_containers, *spec.containers):
            for mount in (mount for mount in container.volume_mounts if mount.name in volumes):
                yield posixpath.normpath(mount.mount_path), volumes[mount.name], mount.sub_path


def env_of(container: Container) -> dict[str, str]:
    """Returns the container's variables that have a literal value."""
    return {variable.name: variable.value for variable in container.env if variable.value}


def is_true(text: str) -> bool:
    return text.lower() in ("1", "t", "true")


def find_components(workloads: Iterable[Workload]) -> Iterator[StackComponent]:
    """Yields a component for each container whose name, program or image is one of the old stack's."""
    for workload in workloads:
        for container in workload.spec.template.spec.containers:
            named = " ".join((container.name, *container.command[:1]))
            if _OTHERS.search(f"{named} {container.image.rpartition('/')[2]}"):
                continue
            fingerprint = f"{named} {container.image}"
            if kind := next(
                (kind for pattern, kind in _PATTERNS.items() if re.search(pattern, fingerprint)), None
            ):
                # HAMi's fork has kept the program's name. The variable says where its library goes.
                if kind == ComponentKind.NVIDIA_PLUGIN and "HOOK_PATH" in env_of(container):
                    kind = ComponentKind.HAMI_PLUGIN
                yield StackComponent(kind, workload, container)
