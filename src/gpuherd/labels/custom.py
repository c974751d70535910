"""The custom rules, which run on the node itself and allow a shorter syntax than a NodeFeatureRule."""

from collections.abc import Iterable, Iterator
from typing import Any

from gpuherd.labels.rules import ParsedRule, parse_rules

_BUILT_IN_RULES = (
    {
        "name": "RDMA is possible",
        "labels": {"rdma.capable": "true"},
        "matchFeatures": [{"feature": "pci.device", "matchExpressions": {"vendor": "15b3"}}],
    },
    {
        "name": "RDMA is ready",
        "labels": {"rdma.available": "true"},
        "matchFeatures": [{"feature": "kernel.loadedmodule", "matchExpressions": ["ib_uverbs", "rdma_ucm"]}],
    },
    {
        "name": "NVIDIA's operator is to validate RDMA",
        "labels": {"pci-15b3.present": "true"},
        "matchFeatures": [
            {"feature": "pci.device", "matchExpressions": {"vendor": "10de", "class": ["0300", "0302"]}},
            {"feature": "pci.device", "matchExpressions": {"vendor": "15b3", "class": ["0200", "0207"]}},
        ],
    },
)


def custom_rules(written: Iterable[tuple[str, Iterable[Any]]]) -> Iterator[ParsedRule]:
    """Parses the built-in rules, then those of `written`, which pairs each owner with its list of rules."""
    for owner, rules in (("gpuherd", _BUILT_IN_RULES), *written):
        named = (
            {"name": str(index)} | rule if isinstance(rule, dict) else rule
            for index, rule in enumerate(rules)
        )
        yield from parse_rules(owner, map(_expanded, named))


def _expanded(value: Any, key: str = "") -> Any:
    """Expands the short syntax into that of a NodeFeatureRule. `key` is the field that holds `value`."""
    if key == "matchExpressions" and isinstance(value, list):
        pairs = (str(item).partition("=") for item in value)
        value = {name: operand if equals else None for name, equals, operand in pairs}
    if key == "matchExpressions" and isinstance(value, dict):
        return {name: _expression(child) for name, child in value.items()}
    if key == "matchName" and value is not None:
        return _expression(value)
    if key in ("labels", "vars") and isinstance(value, dict):
        return {name: "" if child is None else _text(child) for name, child in value.items()}
    if isinstance(value, dict):
        return {name: _expanded(child, name) for name, child in value.items()}
    return [_expanded(child) for child in value] if isinstance(value, list) else value


def _expression(value: Any) -> Any:
    if value is None:
        return {"op": "Exists"}
    stated = value if isinstance(value, dict) else {"op": "In", "value": value}
    operands = stated.get("value", [])
    return stated | {
        "value": [_text(operand) for operand in (operands if isinstance(operands, list) else [operands])]
    }


def _text(scalar: Any) -> Any:
    return str(scalar).lower() if isinstance(scalar, bool | int | float) else scalar
