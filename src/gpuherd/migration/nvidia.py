"""Reading the configuration of NVIDIA's device plugin."""

import posixpath
from collections.abc import Sequence
from typing import Any

from msgspec import field

from gpuherd.diagnosis.findings import Finding
from gpuherd.migration.offer import Offer, pool_selector
from gpuherd.migration.parts import Part, env_of
from gpuherd.model.api import MAX_SHARES, GpuPoolSpec
from gpuherd.model.codec import Record, from_plain, place_and_cause
from gpuherd.model.core import Node
from gpuherd.support.documents import parse_documents, tidied

MPS = Finding(
    "Mps",
    "NVIDIA's plugin shares GPUs through MPS, which gpuherd does not serve",
    "switch these nodes to time-slicing once their pods have ended, or leave them with that plugin",
)
_CONFIG_LABEL = "nvidia.com/device-plugin.config"
_SOURCE = "CONFIG_FILE_SRCDIR"
_NVIDIA_EXTRAS = {
    "gds-enabled": "GPUDirect Storage",
    "mofed-enabled": "MOFED",
    "gdrcopy-enabled": "GDRCopy",
    "imex-channel-ids": "IMEX",
}


class _Replicated(Record, frozen=True):
    name: str
    replicas: int


class _Sharing(Record, frozen=True):
    resources: tuple[_Replicated, ...] = ()
    rename_by_default: bool = False
    fail_requests_greater_than_one: bool = False


class _Methods(Record, frozen=True):
    time_slicing: _Sharing = _Sharing()
    mps: _Sharing = _Sharing()


class _NvidiaConfig(Record, frozen=True):
    flags: dict[str, Any] = field(default_factory=dict)
    imex: dict[str, Any] = field(default_factory=dict)
    sharing: _Methods = _Methods()


def nvidia_offer(node: Node, part: Part, resources: Sequence[str]) -> Offer:
    name, chosen_by, text = _nvidia_config(node, part)
    try:
        config = from_plain(tidied(next(iter(parse_documents(text.encode())), None) or {}), _NvidiaConfig)
    except ValueError as error:
        raise ValueError(f"its configuration {name}: {place_and_cause(error)}") from None
    if not isinstance(own := config.flags.get("plugin", {}), dict):
        raise ValueError(f"its configuration {name}: flags.plugin is not a mapping")
    flags = config.flags | own | {"imexChannelIDs": config.imex.get("channelIDs")}
    filed = {key.lower(): value for key, value in flags.items()}

    def setting(flag: str) -> str:
        """A flag goes before its variable, and that before the file."""
        variable, key = flag.upper().replace("-", "_"), flag.replace("-", "")
        return str(part.flags.get(flag) or part.env.get(variable) or filed.get(key) or "")

    slicing, offered = config.sharing.time_slicing, {one.removesuffix(".shared") for one in resources}
    shares = min(
        (one.replicas for one in slicing.resources if f"nvidia.com/{one.name.rpartition('/')[2]}" in offered),
        default=1,
    )
    spec = GpuPoolSpec(
        mode="DevicePlugin",
        vendor="nvidia",
        node_selector=pool_selector(part) | chosen_by,
        max_shares=min(max(shares, 1), MAX_SHARES),
        rename_shared=slicing.rename_by_default and shares > 1,
        partition_strategy="mixed" if setting("mig-strategy") == "mixed" else "single",
    )
    losses = [
        (flag, f"new containers do not get the devices of {feature}")
        for flag, feature in _NVIDIA_EXTRAS.items()
        if setting(flag).lower() not in ("", "false", "0")
    ]
    if slicing.fail_requests_greater_than_one and shares > 1:
        losses.append(("failRequestsGreaterThanOne", "a container may ask for several shares"))
    # Else NVIDIA's runtime is there to act on NVIDIA_VISIBLE_DEVICES.
    needs_cdi = "envvar" not in (setting("device-list-strategy") or "envvar")
    blockers = (MPS,) * bool(config.sharing.mps.resources)
    return Offer("-".join(("nvidia", *chosen_by.values())), spec, tuple(losses), blockers, needs_cdi)


def _nvidia_config(node: Node, part: Part) -> tuple[str, dict[str, str], str]:
    """Its name, the label that chooses it, and its text. A sidecar may pick one for each node."""
    spec = part.workload.spec.template.spec
    managers = (env for env in map(env_of, (*spec.containers, *spec.init_containers)) if _SOURCE in env)
    for env in managers:
        folder, label = posixpath.normpath(env[_SOURCE]), env.get("NODE_LABEL", _CONFIG_LABEL)
        files = {
            posixpath.basename(path): text
            for path, text in part.files.items()
            if posixpath.dirname(path) == folder
        }
        wanted = node.metadata.labels.get(label, "")
        if name := wanted or env.get("DEFAULT_CONFIG", ""):
            if name not in files:
                raise ValueError(f"its ConfigMap has no configuration {name!r}")
            return name, {label: wanted} if wanted else {}, files[name]
        for fallback in env.get("FALLBACK_STRATEGIES", "").split(","):
            names = ["default"] if fallback == "named" else list(files) * (fallback == "single")
            if len(names) == 1 and names[0] in files:
                return names[0], {}, files[names[0]]
        return "", {}, ""
    if (path := part.flags.get("config-file") or part.env.get("CONFIG_FILE", "")) and path not in part.files:
        raise ValueError(f"its configuration {path} is in no ConfigMap")
    return path, {}, part.files.get(path, "")
