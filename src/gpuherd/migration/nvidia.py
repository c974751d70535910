"""Reads the configuration of NVIDIA's device plugin."""

import posixpath
import re
from collections.abc import Sequence
from typing import Any

from msgspec import field

from gpuherd.apis.external.gpu_operator import NVIDIA_DRIVER_ROOTS
from gpuherd.apis.gpuherd.gpu_pool import MAX_SHARES, GpuPoolSpec, Inclusion
from gpuherd.apis.k8s.core import Node
from gpuherd.migration.components import StackComponent, env_of, is_true
from gpuherd.migration.plugin_config import Limit, PluginConfig, pool_selector
from gpuherd.util.codec import Record, from_builtins, place_and_cause
from gpuherd.util.documents import normalize, parse_documents

_CONFIG_LABEL = "nvidia.com/device-plugin.config"
_SOURCE = "CONFIG_FILE_SRCDIR"
_ALL_EXTRAS_BY_DEFAULT = re.compile(r"k8s-device-plugin:v?0\.19\.[012](?![0-9])")


class _Replicated(Record, frozen=True):
    name: str
    replicas: int


class _Sharing(Record, frozen=True):
    resources: tuple[_Replicated, ...] = ()
    rename_by_default: bool = False
    fail_requests_greater_than_one: bool | None = None  # the default is true only with MPS


class _Methods(Record, frozen=True):
    time_slicing: _Sharing = _Sharing()
    mps: _Sharing | None = None  # if it is present, `time_slicing` is ignored


class _NvidiaConfig(Record, frozen=True):
    flags: dict[str, Any] = field(default_factory=dict)
    imex: dict[str, Any] = field(default_factory=dict)
    sharing: _Methods = _Methods()


def read_nvidia_config(node: Node, component: StackComponent, resources: Sequence[str]) -> PluginConfig:
    """Converts the plugin's configuration for `node` into a pool's settings. Raises ValueError."""
    name, chosen_by, text = _nvidia_config(node, component)
    try:
        config = from_builtins(
            normalize(next(iter(parse_documents(text.encode())), None) or {}), _NvidiaConfig
        )
    except ValueError as error:
        raise ValueError(f"its configuration {name}: {place_and_cause(error)}") from None
    if not isinstance(own := config.flags.get("plugin", {}), dict):
        raise ValueError(f"its configuration {name}: flags.plugin is not a mapping")
    imex = {"imexChannelIDs": config.imex.get("channelIDs"), "imexRequired": config.imex.get("required")}
    flags = config.flags | own | imex
    file_settings = {key.lower(): value for key, value in flags.items()}

    def setting(flag: str) -> str:
        """Returns a setting from its flag, or else its environment variable, or else the file."""
        variable, key = flag.upper().replace("-", "_"), flag.replace("-", "")
        in_file = "" if file_settings.get(key) is None else file_settings[key]
        return str(component.flags.get(flag) or component.env.get(variable) or in_file)

    def inclusion(flag: str) -> Inclusion:
        if given := setting(flag):
            return "Always" if is_true(given) else "Never"
        if _ALL_EXTRAS_BY_DEFAULT.search(component.container.image):
            return "Always"
        return "Auto" if component.switches else "Never"  # the operator's entry point looks for the modules

    sharing = config.sharing.mps or config.sharing.time_slicing
    offered = {resource.removesuffix(".shared") for resource in resources}
    shares = min(
        (
            resource.replicas
            for resource in sharing.resources
            if f"nvidia.com/{resource.name.rpartition('/')[2]}" in offered
        ),
        default=1,
    )
    mps = config.sharing.mps is not None and shares > 1
    spec = GpuPoolSpec(
        mode="DevicePlugin",
        vendor="nvidia",
        node_selector=pool_selector(component) | chosen_by,
        max_shares=min(max(shares, 1), MAX_SHARES),
        rename_shared=sharing.rename_by_default and shares > 1,
        cooperative_limits=mps,
        partition_strategy="mixed" if setting("mig-strategy") == "mixed" else "single",
        allocation_policy="packed" if setting("shared-devices-allocation-policy") == "packed" else "none",
        nvidia_gds=inclusion("gds-enabled"),
        nvidia_mofed=inclusion("mofed-enabled"),
        nvidia_gdrcopy=inclusion("gdrcopy-enabled"),
        nvidia_imex_channels=tuple(map(int, re.findall("[0-9]+", setting("imex-channel-ids")))),
    )
    losses = []
    if spec.nvidia_imex_channels and is_true(setting("imex-required")):
        losses.append(("imex-required", "a node that lacks the IMEX channel still offers its GPUs"))
    only_one = (
        mps if sharing.fail_requests_greater_than_one is None else sharing.fail_requests_greater_than_one
    )
    if only_one and shares > 1:
        losses.append(("failRequestsGreaterThanOne", "a container may ask for several shares"))
    if mps:
        losses.append(("exclusive-process", "a program that bypasses MPS can use the GPU, with no limit"))
    # Else NVIDIA's runtime is there to act on NVIDIA_VISIBLE_DEVICES.
    needs_cdi = "envvar" not in (setting("device-list-strategy") or "envvar")
    limits: tuple[Limit, ...] = ("memory", "compute") if mps else ()
    pool_name = "-".join(("nvidia", *chosen_by.values()))
    return PluginConfig(pool_name, spec, tuple(losses), needs_cdi=needs_cdi, limits=limits)


def _nvidia_config(node: Node, component: StackComponent) -> tuple[str, dict[str, str], str]:
    """Returns the name of the node's configuration, the label that chooses it, and its text.

    A sidecar of the plugin may pick a configuration for each node.
    """
    spec = component.workload.spec.template.spec
    managers = (env for env in map(env_of, (*spec.containers, *spec.init_containers)) if _SOURCE in env)
    for env in managers:
        directory, label = posixpath.normpath(env[_SOURCE]), env.get("NODE_LABEL", _CONFIG_LABEL)
        files = {
            posixpath.basename(path): text
            for path, text in component.files.items()
            if posixpath.dirname(path) == directory
        }
        wanted = node.metadata.labels.get(label, "")
        if name := wanted or env.get("DEFAULT_CONFIG", ""):
            if name not in files:
                raise ValueError(f"its ConfigMap has no configuration {name!r}")
            return name, {label: wanted} if wanted else {}, files[name]
        for fallback in env.get("FALLBACK_STRATEGIES", "").split(","):
            names = {"named": ["default"], "single": list(files)}.get(fallback, [])
            if len(names) == 1 and names[0] in files:
                return names[0], {}, files[names[0]]
        return "", {}, ""
    if (
        path := component.flags.get("config-file") or component.env.get("CONFIG_FILE", "")
    ) and path not in component.files:
        raise ValueError(f"its configuration {path} is in no ConfigMap")
    return path, {}, component.files.get(path, "")


def driver_root(component: StackComponent) -> str | None:
    """Returns the plugin's driver root, or None if gpuherd searches that directory by default."""
    given = component.flags.get("driver-root") or component.flags.get("nvidia-driver-root")
    root = posixpath.normpath(given or component.env.get("NVIDIA_DRIVER_ROOT", "/"))
    return None if root in NVIDIA_DRIVER_ROOTS else root
