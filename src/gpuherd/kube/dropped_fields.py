"""Prevents a write loop when the API server drops fields, for an outdated CRD or a disabled feature gate."""

from typing import Generic, TypeVar

T = TypeVar("T")


class DroppedFieldsGuard(Generic[T]):
    """Remembers, by an object's name, the value that was last sent and what the API server stored of it."""

    def __init__(self) -> None:
        self._last_writes: dict[str, tuple[T, T]] = {}

    def record(self, name: str, *, sent: T, stored: T) -> None:
        self._last_writes[name] = sent, stored

    def is_current(self, name: str, *, wanted: T, stored: T) -> bool:
        """Returns whether `stored` equals `wanted`, or is what the server kept of `wanted` the last time."""
        return wanted == stored or self._last_writes.get(name) == (wanted, stored)
