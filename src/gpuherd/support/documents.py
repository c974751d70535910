"""Reading YAML and JSON that someone else wrote."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Any

import yaml

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 500_000  # counted with aliases expanded. A longer text may have one for each two characters

ALL = "*"

_NOT_SPACE = re.compile(r"\S")
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def parse_documents(content: bytes, max_bytes: int = MAX_BYTES) -> list[Any]:
    """The non-empty documents in `content`. Raises ValueError, with a message of one line."""
    if len(content) > max_bytes:
        raise ValueError(f"larger than {max_bytes // 2**20} MiB")
    text = content.decode(json.detect_encoding(content))
    with suppress(json.JSONDecodeError, RecursionError):
        return list(_json_values(text))  # PyYAML refuses some JSON, such as tabs and surrogate pairs
    try:
        _check_size(text)
        return [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{place}{error.problem}") from error
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from error


def tidied(value: Any, depth: int = 0, *, keep: str = "") -> Any:
    """As the API server would take it: a null is absent, and what YAML took for a date is text.

    Under the key `keep`, or with ALL anywhere, a null has a meaning and stays.
    """
    if depth > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, dict):
        present = ((tidied(str(key)), one) for key, one in value.items() if one is not None or keep == ALL)
        return {
            key: tidied(one, depth + 1, keep=ALL if keep and key == keep else keep) for key, one in present
        }
    if isinstance(value, list):
        return [tidied(one, depth + 1, keep=keep) for one in value if one is not None]
    return value.isoformat().replace("+00:00", "Z") if isinstance(value, date) else value


def _json_values(text: str) -> Iterator[Any]:
    """One after another, as several calls of kubectl leave them in a file."""
    decoder, end = json.JSONDecoder(), 0
    while start := _NOT_SPACE.search(text, end):
        if end and start[0] != "{":
            raise json.JSONDecodeError("Extra data", text, end)
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _check_size(text: str) -> None:
    """Walk the parser's events, which builds nothing, before anything recurses or expands an alias."""
    count, most = 0, max(MAX_VALUES, len(text) // 2)
    anchored: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        count += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchored[anchor] = count - start
        if len(open_collections) > MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
        if count > most:
            raise ValueError(f"more than {most} values")
