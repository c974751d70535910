"""What `doctor` reports."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

_NAMES_SHOWN = 3


class Finding(NamedTuple):
    code: str
    message: str
    fix: str
    nodes: tuple[str, ...] = ()
    severity: Literal["error", "note"] = "error"


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for all the nodes that have the same."""
    nodes: dict[Finding, set[str]] = {}
    for finding in findings:
        nodes.setdefault(finding._replace(nodes=()), set()).update(finding.nodes)
    return [finding._replace(nodes=tuple(sorted(names))) for finding, names in nodes.items()]


def some_of(noun: str, names: Sequence[str]) -> str:
    """`node a`, `nodes a, b`, or `nodes a, b, c and 4997 more`."""
    more = len(names) - _NAMES_SHOWN
    return f"{noun}{'s' * (len(names) > 1)} {', '.join(names[:_NAMES_SHOWN])}" + f" and {more} more" * (
        more > 0
    )
