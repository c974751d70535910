"""Turns text into values that Kubernetes accepts for a label."""

import hashlib
import re

_LONGEST = 63


def as_value(text: str, longest: int = _LONGEST) -> str:
    """Turns any text into a valid label value. Long texts end in a hash, so that they stay distinct."""
    value = re.sub(r"[^-A-Za-z0-9_.]", "_", text).strip("-_.")
    if len(value) <= longest:
        return value
    return f"{value[: longest - 7].rstrip('-_.')}-{hashlib.sha256(value.encode()).hexdigest()[:6]}"
