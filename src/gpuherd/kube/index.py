"""Looking up an informer's objects by something other than their keys."""

import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Generic

from gpuherd.kube.client import K

if TYPE_CHECKING:
    from gpuherd.kube.informer import Informer


class Index(Generic[K]):
    """Looks up an informer's objects by a value derived from them. An object may have several, or none."""

    def __init__(self, informer: "Informer[K]", values_of: Callable[[K], Iterable[str]]) -> None:
        self.informer = informer
        self._values_of = values_of
        # By value. The inner dicts are never empty, and stand for sets, which take three times the memory.
        self._keys: dict[str, dict[str, None]] = {}
        self._handlers: list[Callable[[str], None]] = []

    def add_handler(self, handler: Callable[[str], None]) -> None:
        """Adds a handler, which gets each value for which an object was added, changed or removed."""
        self._handlers.append(handler)

    @property
    def values(self) -> Collection[str]:
        """The values that at least one object has."""
        return self._keys.keys()

    def get(self, value: str) -> list[K]:
        """Returns the objects with this value, in the order of their keys."""
        items = self.informer.items
        return [items[key] for key in sorted(self._keys.get(value, ())) if key in items]

    def view(self, value: str) -> Collection[K]:
        """Returns the objects with this value, the newest last. Counting them decompresses none."""
        return _View(self._keys.get(value, ()), self.informer.items)

    def sample(self, value: str, most: int) -> list[K]:
        """Returns up to `most` of the objects with this value, chosen at random."""
        keys = list(self._keys.get(value, ()))
        return [self.informer.items[key] for key in random.sample(keys, min(most, len(keys)))]

    def remove(self, obj: K) -> None:
        """Removes an object that has left the informer's cache. No handler is called."""
        for value in self._values_of(obj):
            self._discard(value, obj.key)

    def update(self, key: str, changed: K) -> None:
        """Takes note of an object that the informer has added, changed or removed."""
        values, present = tuple(self._values_of(changed)), self.informer.items.get(key)
        # An old version must not remove a value that the new one has too, since handlers run in between.
        valid = values
        if present != changed:
            valid = tuple(self._values_of(present)) if present else ()
        for value in values:
            if value in valid:
                self._keys.setdefault(value, {})[key] = None
            else:
                self._discard(value, key)
            for handler in self._handlers:
                handler(value)

    def _discard(self, value: str, key: str) -> None:
        if keys := self._keys.get(value):
            keys.pop(key, None)
            if not keys:
                del self._keys[value]


class _View(Collection[K]):
    def __init__(self, keys: Collection[str], items: Mapping[str, K]) -> None:
        self._keys = keys
        self._items = items

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[K]:
        return (self._items[key] for key in self._keys if key in self._items)

    def __contains__(self, obj: object) -> bool:
        return obj in list(self)
