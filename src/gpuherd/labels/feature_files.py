"""The files in features.d, by which other programs label their node."""

import re
from dataclasses import dataclass, field
from datetime import datetime

MAX_BYTES = 65_536  # as in NFD

_LINE_END = re.compile(r"\r\n?|\n")  # splitlines() would also cut a value at a form feed, and more
_DIRECTIVE = re.compile(r"# \+([\w-]+)(?:=(.*))?")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)")


@dataclass
class FeatureFile:
    """The labels and features of one file, without the entries that have expired."""

    labels: dict[str, str] = field(default_factory=dict)
    features: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    expiry: datetime | None = None  # when the next of its entries ends


def parse(text: str, now: datetime) -> FeatureFile:
    """Parses a feature file in NFD's format, with the directives no-label, no-feature and expiry-time."""
    feature_file, until, left_out = FeatureFile(), None, set[str]()
    for number, line in enumerate(map(str.strip, _LINE_END.split(text)), 1):
        if directive := _DIRECTIVE.fullmatch(line):
            name, value = directive[1], (directive[2] or "").strip()
            if name in ("no-label", "no-feature"):
                left_out.add(name)
            elif name == "expiry-time" and (expiry := _parse_time(value)):
                until = expiry
            else:
                feature_file.problems.append(f"line {number}: {line[:80]!r} is not understood")
        elif line and not line.startswith("#"):
            key, equals, value = line.partition("=")
            if not until or now < until:
                for entries, directive_name in (
                    (feature_file.labels, "no-label"),
                    (feature_file.features, "no-feature"),
                ):
                    entries[key] = value if equals else "true"
                    if directive_name in left_out:
                        del entries[key]
                feature_file.expiry = min(filter(None, (feature_file.expiry, until)), default=None)
            left_out.clear()
    return feature_file


def _parse_time(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if _TIME.fullmatch(text) else None
    except ValueError:
        return None
