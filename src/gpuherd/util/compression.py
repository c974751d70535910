"""A mapping that keeps its values compressed, for the pods and claims of a whole cluster.

A claim takes over 1,000 bytes as structs and strings, and about 150 in this form. Reading it back takes a few
microseconds.
"""

import zlib
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, Generic, TypeVar

from gpuherd.util.codec import Record, decode, encode

R = TypeVar("R", bound=Record)

# Deflate with no header. Its window of 4 KiB and little memory make it quick to set up for each value.
_WINDOW, _MEMORY_LEVEL = -12, 3


class Compressor(Generic[R]):
    """Compresses records of one type. The first is the dictionary for all, since they repeat most of it."""

    def __init__(self, type_: type[R]) -> None:
        self._type = type_
        self._dictionary = b""
        # An object is mostly read again just after it was stored or read.
        self._last: tuple[bytes, R] | None = None

    def compress(self, value: R) -> bytes:
        if self._last and self._last[1] is value:
            return self._last[0]
        text = encode(value)
        self._dictionary = self._dictionary or text
        deflate = zlib.compressobj(wbits=_WINDOW, memLevel=_MEMORY_LEVEL, zdict=self._dictionary)
        self._last = deflate.compress(text) + deflate.flush(), value
        return self._last[0]

    def expand(self, stored: bytes) -> R:
        if not (self._last and self._last[0] is stored):
            text = zlib.decompressobj(_WINDOW, self._dictionary).decompress(stored)
            self._last = stored, decode(text, self._type)
        return self._last[1]


class CompressedDict(MutableMapping[str, R]):
    """Works like a dict, except that a read may give an equal copy of the value.

    So a caller that goes through all the values should keep their keys, and not the values.
    """

    def __init__(self, compressor: Compressor[R]) -> None:
        self._compressor = compressor
        self._stored: dict[str, bytes] = {}

    def __getitem__(self, key: str) -> R:
        return self._compressor.expand(self._stored[key])

    def __setitem__(self, key: str, value: R) -> None:
        stored = self._compressor.compress(value)
        self._stored.pop(key, None)  # or it would keep its old string for the key, beside the caller's
        self._stored[key] = stored

    def __delitem__(self, key: str) -> None:
        del self._stored[key]

    def __contains__(self, key: object) -> bool:
        return key in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __copy__(self) -> "CompressedDict[R]":
        copy = CompressedDict(self._compressor)
        copy._stored = self._stored.copy()
        return copy


def differing_keys(some: Mapping[str, R], others: Mapping[str, R]) -> list[str]:
    """Returns the keys of `some` for which `others` has another value, or none. It expands nothing.

    Both must be plain dicts, or have the same compressor.
    """
    theirs = _as_stored(others)
    return [key for key, value in _as_stored(some).items() if theirs.get(key) != value]


def _as_stored(values: Mapping[str, R]) -> Mapping[str, Any]:
    return values._stored if isinstance(values, CompressedDict) else values
