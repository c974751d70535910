"""What `doctor` reports."""

from collections.abc import Iterable
from typing import Literal, NamedTuple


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
