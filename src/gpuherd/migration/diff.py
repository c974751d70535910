"""Works out what a node would have under gpuherd, and how that differs from what it has."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from msgspec.structs import replace

from gpuherd.apis.external.nfd import NodeFeature
from gpuherd.apis.gpuherd.gpu_pool import GpuPool
from gpuherd.apis.gpuherd.herd_node import HerdNode, PluginStatus
from gpuherd.apis.gpuherd.label_settings import MasterSettings
from gpuherd.apis.k8s.core import Node
from gpuherd.device_plugin.slots import HeldSlots, list_slots
from gpuherd.health.taints import with_health
from gpuherd.labels.device_plugin import device_plugin_metadata
from gpuherd.labels.evaluation import evaluate
from gpuherd.labels.key_validation import OWN_DOMAIN
from gpuherd.labels.node_patch import NO_SCALE_DOWN, OWNED, NodeMetadata, node_patches, taint_key
from gpuherd.labels.ownership import plugin_capacity, without_vendor_labellers
from gpuherd.labels.rules import Expand, ParsedRule
from gpuherd.labels.source_reports import gpu_sources
from gpuherd.pools.gpu_status import gpu_statuses
from gpuherd.pools.membership import settings_of
from gpuherd.util.codec import encode
from gpuherd.vendors.pool_settings import apply_pool_settings

Kind = Literal["limit", "capacity", "resource", "taint", "label", "annotation", "setting"]


class Difference(NamedTuple):
    """One thing that the move would change on a node."""

    kind: Kind
    key: str
    before: str | None  # None: absent
    after: str | None  # for a setting, the effect of losing it; for a limit, the cause

    def needs_consent(self, selected: bool) -> bool:
        """Returns whether the user must accept this difference. `selected`: something selects on the key.

        An addition does no harm, unless it attracts pods or keeps them off.
        """
        if self.before is not None:
            return not self.key.startswith(f"{OWN_DOMAIN}/") or selected
        return self.kind in ("taint", "capacity") or (selected and not self.key.startswith(f"{OWN_DOMAIN}/"))

    def is_accepted(self, patterns: Sequence[str], selected: bool) -> bool:
        """Returns whether the difference needs no consent, or one of the `--accept` patterns covers it.

        A limit, and a label that something selects on, have to be named in full.
        """
        if selected or self.kind == "limit":
            named = self.key in patterns
        else:
            named = self.key in patterns or any(fnmatchcase(self.key, pattern) for pattern in patterns)
        return named or not self.needs_consent(selected)


def as_served(herd_node: HerdNode, pool: GpuPool | None) -> HerdNode:
    """Returns the HerdNode as the agent would report it in `pool`, with no other plugin on the node."""
    status = herd_node.status
    if not (pool and (discovered := status.discovered)):
        return herd_node
    spec = settings_of(pool)
    inventory = apply_pool_settings(
        discovered.inventory, spec, runtime_has_cdi=not discovered.runtime_problem
    )
    faults = {gpu.card: gpu.fault for gpu in status.gpus if gpu.fault}
    gpus = with_health(gpu_statuses(spec, inventory, (), spec.max_shares), faults, spec)
    plugin = PluginStatus(slots="Fractional" if spec.fractional else "Plain", vendors=inventory.vendors)
    status = replace(status, gpus=gpus, device_plugin=plugin)
    if features := status.features:
        fresh = gpu_sources(inventory, spec, discovered.machine, {})
        sources = {
            name: fresh[name] if name in fresh and not (source.error or fresh[name].error) else source
            for name, source in features.sources.items()
        }
        status = replace(status, features=replace(features, sources=sources))
    return replace(herd_node, spec=spec, status=status)


class Labeller:
    """Works out a migrated node's metadata as the controller will. Equal nodes are evaluated once."""

    def __init__(self, rules: Sequence[ParsedRule], settings: MasterSettings, expand: Expand) -> None:
        self.settings = settings
        self._rules = rules
        self._expand = expand
        self._known: dict[bytes, NodeMetadata] = {}

    def metadata(self, herd_node: HerdNode, others: Sequence[NodeFeature]) -> NodeMetadata:
        features = herd_node.status.features
        sources, others = without_vendor_labellers(features.sources if features else {}, others)
        key = hashlib.sha256(encode([sorted(sources.items()), [other.spec for other in others]])).digest()
        if key not in self._known:
            self._known[key] = evaluate(sources, others, self._rules, self.settings, self._expand).metadata
        return self._known[key] | (device_plugin_metadata(herd_node) or NodeMetadata())

    def unwritten(self, node: Node, wanted: NodeMetadata) -> Iterator[Difference]:
        """Yields what the controller has yet to change on a node whose keys have been adopted."""
        allowed, taints = self.settings.extra_label_ns, self.settings.enable_taints
        status, rest = node_patches(node, wanted, allowed, with_taints=taints)
        metadata = (rest or status or {}).get("metadata", {})
        yield from _changed("label", node.metadata.labels, metadata.get("labels", {}))
        own = OWNED, NO_SCALE_DOWN  # the second comes and goes with the node's pods
        annotations = {key: value for key, value in metadata.get("annotations", {}).items() if key not in own}
        yield from _changed("annotation", node.metadata.annotations, annotations)
        amounts = (status or {}).get("status", {}).get("capacity", {})
        yield from _changed(
            "resource",
            {key: str(int(amount)) for key, amount in node.status.capacity.items()},
            {key: amount if amount is None else str(int(amount)) for key, amount in amounts.items()},
        )
        if rest:
            before, after = (
                {taint_key(taint): taint.value for taint in listed}
                for listed in (node.spec.taints, rest["spec"]["taints"])
            )
            yield from _changed("taint", before, dict.fromkeys(before) | after)


def capacity_differences(node: Node, served: HerdNode) -> Iterator[Difference]:
    """Yields the differences between the old plugins' capacity and the slots that `served` would offer.

    A plugin that has been stopped leaves its capacity for five minutes, with nothing allocatable. That
    capacity is counted as usable.
    """

    def shown(capacity: int, usable: int) -> str:
        return f"{capacity}" if usable == capacity else f"{capacity} ({usable} usable)"

    listed = (
        list_slots(served.spec, served.status.gpus, HeldSlots()) if served.status.device_plugin.slots else {}
    )
    before = {
        name: shown(capacity, int(node.status.allocatable.get(name, 0)) or capacity)
        for name, capacity in plugin_capacity(node).items()
    }
    after = {name: shown(len(same), sum(slot.healthy for slot in same)) for name, same in listed.items()}
    return _changed("capacity", before, dict.fromkeys(before) | after)


def _changed(kind: Kind, before: Mapping[str, str], after: Mapping[str, str | None]) -> Iterator[Difference]:
    return (
        Difference(kind, key, before.get(key), new) for key, new in after.items() if before.get(key) != new
    )
