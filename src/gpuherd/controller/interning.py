"""A fleet says the same things thousands of times. The caches hold each once."""

import sys
from typing import Any, TypeVar

from msgspec.structs import replace

from gpuherd.model.api import HerdNode
from gpuherd.model.core import Node
from gpuherd.model.label_settings import SOURCES

T = TypeVar("T")

_RECENT = 8  # kinds of node


def shared_labels(node: Node) -> Node:
    labels = {sys.intern(key): sys.intern(value) for key, value in node.metadata.labels.items()}
    return replace(node, metadata=replace(node.metadata, labels=labels))


class Sharing:
    def __init__(self) -> None:
        self._recent: dict[str, list[Any]] = {}

    def report(self, node: HerdNode) -> HerdNode:
        spec, status = replace(node.spec, features=self._one("", node.spec.features)), node.status
        if status.features:
            sources = {
                name: self._one(name, one) for name, one in status.features.sources.items() if name in SOURCES
            }
            status = replace(status, features=replace(status.features, sources=sources))
        return replace(node, spec=spec, status=status)

    def _one(self, kind: str, value: T) -> T:
        recent: list[T] = self._recent.setdefault(kind, [])
        value = recent.pop(recent.index(value)) if value in recent else value
        recent[:] = [value, *recent[: _RECENT - 1]]
        return value
