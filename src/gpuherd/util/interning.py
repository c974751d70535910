"""Storing equal values only once, since a fleet's objects repeat them thousands of times."""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar, get_origin

from msgspec.structs import astuple, fields, replace

from gpuherd.util.codec import Record, encode
from gpuherd.util.overlay import Overlay

T = TypeVar("T")

_GENERATION = 8192  # values per generation; a value unused for two generations is forgotten
_FEWEST_ENTRIES = 6  # a smaller dict takes no more memory than an overlay


class Interner:
    """Makes values share the parts that they have in common. An interned value must never be mutated.

    A record's field of the type Mapping may also become an `Overlay`. One of the type dict stays a dict.
    """

    def __init__(self) -> None:
        # A string is its own key. Anything else may hold dicts, so its key is the hash of its JSON. The
        # base of overlays is found by its keys.
        self._young: dict[str | int | tuple[str, ...], Any] = {}
        self._old: dict[str | int | tuple[str, ...], Any] = {}

    def __call__(self, value: T, previous: T | None = None) -> T:
        """Returns an equal value whose parts are shared with earlier values.

        `previous` is the interned version that the value replaces. Its unchanged parts are taken as they are.
        """
        self._age()
        shared: T = self._shared(value, previous)
        return shared

    def mapping(self, value: Mapping[str, T]) -> Mapping[str, T]:
        """Returns an equal mapping, which is an overlay if an earlier one has most of its entries."""
        self._age()
        return self._overlaid(value)

    def _age(self) -> None:
        if len(self._young) >= _GENERATION:
            self._old, self._young = self._young, {}

    def _overlaid(self, value: Mapping[str, T]) -> Mapping[str, T]:
        if type(value) is not dict or len(value) < _FEWEST_ENTRIES:
            shared: Mapping[str, T] = self._shared(value)
            return shared
        keys = tuple(value)
        base: dict[str, T] = self._young.get(keys) or self._old.get(keys, {})
        own = [key for key, entry in value.items() if base[key] != entry] if base else []
        if not base or len(own) > len(keys) / 2:
            base, own = self._shared(value), []
        self._young[tuple(base)] = base
        if not own:
            return base
        positions = self._shared({key: position for position, key in enumerate(own)})
        return Overlay(base, positions, tuple(self._shared(value[key]) for key in own))

    def _shared(self, value: Any, previous: Any = None) -> Any:
        kind = type(value)
        if kind is str:
            return self._young.get(value) or self._young.setdefault(value, self._old.get(value, value))
        if not (kind is dict or kind is tuple or isinstance(value, Record)):
            return value
        key = hash(encode(value)) ^ id(kind)
        if (known := self._young.get(key, self._old.get(key))) != value:
            known = self._rebuilt(value, previous)
        self._young[key] = known
        return known

    def _rebuilt(self, value: Any, previous: Any) -> Any:
        shared = self._shared
        if type(value) is dict:
            return dict(zip(map(shared, value), map(shared, value.values()), strict=True))
        if type(value) is tuple:
            return tuple(map(shared, value))
        type_: type[Record] = type(value)
        changes, young = {}, self._young
        for (name, default, is_mapping), child in zip(_fields_of(type_), astuple(value), strict=True):
            # A default must stay the same object, since the encoder would write out an equal copy.
            if child is default or type(child) is int:
                continue
            if type(child) is str and child in young:  # most fields, so they are spared a call
                changes[name] = young[child]
            elif type(previous) is type_ and (earlier := getattr(previous, name)) == child:
                changes[name] = earlier
            elif is_mapping:
                changes[name] = self._overlaid(child)
            else:
                changes[name] = shared(child, getattr(previous, name, None))
        return replace(value, **changes)


@cache
def _fields_of(type_: type[Record]) -> tuple[tuple[str, object, bool], ...]:
    """Returns each field's name and default, and whether its type is Mapping."""
    return tuple((field.name, field.default, get_origin(field.type) is Mapping) for field in fields(type_))


interned = Interner()
