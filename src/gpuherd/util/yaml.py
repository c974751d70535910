"""YAML as Kubernetes reads it, at a cost that is in proportion to the text."""

import math
import re
import unicodedata
from bisect import bisect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import yaml
from yaml.constructor import SafeConstructor

MAX_DEPTH = 64
# Both count aliases as expanded. A longer text may have more.
MAX_VALUES = 500_000
MAX_CHARACTERS = 16 * 2**20

_CHARACTERS_PER_VALUE = 4  # a manifest has about twice as many
_LONGEST_NUMBER = 64
# In a line's indentation, or after its dash or its key.
_STRAY_SPACE = re.compile(r"^[ -]*+(?:[\w./-]++: *+)?[\u00a0\u2000-\u200b\u202f\u3000]", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"

if TYPE_CHECKING or not yaml.__with_libyaml__:
    from yaml import SafeLoader
else:
    from yaml import CSafeLoader as SafeLoader


def yaml_documents(text: str) -> list[Any]:
    """Returns the YAML documents in the text. Raises ValueError, with a message of one line."""
    try:
        _check_size(text)
        _check_spaces(text)
        return list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        _check_spaces(text)
        raise ValueError(_describe_error(error, text)) from error
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from error


def _check_spaces(text: str) -> None:
    """Rejects stray no-break spaces, which text from a web page can have, and YAML takes for letters."""
    if text.isascii() or not _STRAY_SPACE.search(text):
        return
    stray = next(_outside_of_strings(text, (match.end() - 1 for match in _STRAY_SPACE.finditer(text))), None)
    if stray is None:
        return
    line, space = text.count("\n", 0, stray) + 1, text[stray]
    name = f"{unicodedata.name(space).lower()} (U+{ord(space):04X})"
    raise ValueError(f"line {line}: it has a {name} where YAML needs a plain space")


def _outside_of_strings(text: str, places: Iterable[int]) -> Iterator[int]:
    """Returns the positions that are neither within quotes nor in a block scalar."""
    starts, ends = [-1], [-1]
    with suppress(yaml.YAMLError):
        for event in yaml.parse(text, _Loader):
            if isinstance(event, yaml.ScalarEvent) and event.style and event.start_mark and event.end_mark:
                starts.append(event.start_mark.index)
                ends.append(event.end_mark.index)
    return (place for place in places if place >= ends[bisect(starts, place) - 1])


def _describe_error(error: yaml.MarkedYAMLError, text: str) -> str:
    """Describes a YAML error. It quotes at most one character, since a kubeconfig's lines hold secrets."""
    problem, mark = str(error.problem)[:300], error.problem_mark
    if mark and problem == "found character that cannot start any token":  # most often a tab
        problem += f": {text[mark.index : mark.index + 1]!r}"
    return f"line {mark.line + 1}: {problem}" if mark else problem


def _typed_or_text(loader: SafeConstructor, node: yaml.ScalarNode) -> object:
    """Reads a boolean or a number, or keeps it as text if JSON cannot represent it.

    12:30 stays text too, which PyYAML would read in base 60.
    """
    text = loader.construct_scalar(node)
    if len(text) <= _LONGEST_NUMBER and ":" not in text:
        with suppress(LookupError, ValueError):
            if math.isfinite(value := SafeConstructor.yaml_constructors[node.tag](loader, node)):
                return value
    return text


class _Loader(SafeLoader):
    """A loader that builds only JSON's types: a date stays text, and a tag such as !!set is refused."""

    yaml_constructors: ClassVar[dict[str | None, Any]] = {
        None: SafeConstructor.construct_undefined,
        f"{_TAG}null": SafeConstructor.construct_yaml_null,
        f"{_TAG}seq": SafeConstructor.construct_yaml_seq,
        f"{_TAG}map": SafeConstructor.construct_yaml_map,
        **{_TAG + name: SafeConstructor.construct_yaml_str for name in ("str", "timestamp", "value")},
        **{_TAG + name: _typed_or_text for name in ("bool", "int", "float")},
    }


class _Size(NamedTuple):
    values: int
    characters: int


def _check_size(text: str) -> None:
    """Rejects text that is too large or too deep once its aliases are expanded.

    Walking the parser's events builds nothing, so this runs before anything recurses or expands an alias.
    """
    most = _Size(max(MAX_VALUES, len(text) // _CHARACTERS_PER_VALUE), max(MAX_CHARACTERS, 2 * len(text)))
    values = characters = 0
    anchored: dict[str | None, _Size] = {}
    unclosed: list[tuple[str | None, int, int]] = []  # each collection's anchor, and the counts before it
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            values, characters = values + 1, characters + len(event.value)
            if event.anchor:
                anchored[event.anchor] = _Size(1, len(event.value))
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values, characters))
            values += 1
            if len(unclosed) > MAX_DEPTH:
                raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = unclosed.pop()
            if anchor:
                anchored[anchor] = _Size(values - values_before, characters - characters_before)
        elif isinstance(event, yaml.AliasEvent):
            if not (size := anchored.get(event.anchor)):
                raise ValueError(f"the alias *{event.anchor:.64} does not follow the value that it names")
            values, characters = values + size.values, characters + size.characters
        if values > most.values:
            raise ValueError(f"more than {most.values} values, with its aliases expanded")
        if characters > most.characters:
            raise ValueError(f"more than {most.characters} characters, with its aliases expanded")
