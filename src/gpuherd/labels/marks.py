"""The labels and extended resources that gpuherd keeps on a Node, and the patch that sets them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuherd.model.codec import Record, decode, encode
from gpuherd.model.core import Node
from gpuherd.model.errors import HerdError
from gpuherd.model.quantity import Quantity

OWNED = "gpuherd.io/owned"
FORMAT_VERSION = 1

_RESTRICTED = re.compile(r"(?!([^/]*\.)?node\.kubernetes\.io/)([^/]*\.)?(kubernetes|k8s)\.io/")
_NFD_LABELS = "nfd.node.kubernetes.io/feature-labels"
_NFD_RESOURCES = "nfd.node.kubernetes.io/extended-resources"


class NewerFormatError(HerdError):
    """The node has to be left alone."""


@dataclass(frozen=True)
class Marks:
    labels: dict[str, str] = field(default_factory=dict)
    resources: dict[str, int] = field(default_factory=dict)
    complete: bool = True  # False: they come from a partial read, so nothing may be removed


class Owned(Record, frozen=True):
    """The keys that gpuherd has set. It removes no others."""

    version: int
    labels: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()


def owned_keys(node: Node) -> Owned:
    try:
        owned = decode(node.metadata.annotations.get(OWNED, ""), Owned)
    except (msgspec.DecodeError, RecursionError):
        return Owned(FORMAT_VERSION)
    if owned.version > FORMAT_VERSION:
        raise NewerFormatError(f"node {node.name}: {OWNED} has format {owned.version}, from a newer gpuherd")
    # The node's kubelet can write the record too.
    return replace(owned, labels=tuple(key for key in owned.labels if not _RESTRICTED.match(key)))


def node_patch(node: Node, wanted: Marks) -> dict[str, Any] | None:
    """A merge patch, or None if nothing differs. The keys and their record change in this one write."""
    before, notes = owned_keys(node), node.metadata.annotations
    by_nfd = {key for name in (_NFD_LABELS, _NFD_RESOURCES) for key in notes.get(name, "").split(",")}
    labels = {
        key: value
        for key, value in wanted.labels.items()
        if key not in by_nfd
        and (key in before.labels or not (key in node.metadata.labels or _NFD_LABELS in notes))
    }
    # One that is there already is taken over: with another amount, the pool would not work.
    resources = {key: Quantity(amount) for key, amount in wanted.resources.items() if key not in by_nfd}

    def keys(now: Mapping[str, object], earlier: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted({*now, *(() if wanted.complete else earlier)} - by_nfd))

    def changes(
        present: Mapping[str, object], new: Mapping[str, object], dropped: set[str]
    ) -> dict[str, object]:
        removed = dict.fromkeys(sorted(dropped.intersection(present) - by_nfd))
        return {**removed, **{key: value for key, value in new.items() if present.get(key) != value}}

    after = Owned(FORMAT_VERSION, keys(labels, before.labels), keys(resources, before.resources))
    record = {OWNED: encode(after).decode()} if after.labels or after.resources else {}
    dropped = set(before.resources) - set(after.resources)
    patch = {
        "metadata": {
            "labels": changes(node.metadata.labels, labels, set(before.labels) - set(after.labels)),
            "annotations": changes(notes, record, {OWNED} - record.keys()),
        },
        "status": {
            "capacity": changes(node.status.capacity, resources, dropped),
            "allocatable": changes(node.status.allocatable, resources, dropped),
        },
    }
    patch = {part: {name: new for name, new in fields.items() if new} for part, fields in patch.items()}
    return patch if any(patch.values()) else None
