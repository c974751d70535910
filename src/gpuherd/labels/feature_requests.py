"""Works out which of a node's features the rules read. Only those features leave the node."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from gpuherd.apis.gpuherd.features import FeatureRequest, FeatureRequests, Features, MatchExpression
from gpuherd.apis.gpuherd.label_settings import SOURCES
from gpuherd.labels.matching import MAX_PATTERNS, RuleError, holds, passes
from gpuherd.labels.rules import ParsedRule
from gpuherd.util.codec import encode

MAX_BYTES = 64 * 1024  # of a request, which each HerdNode holds
_MOST_OPERANDS = 32  # a longer list is not worth sending to each node
# Filtering on these attributes is enough to leave out most PCI and USB devices. Other features' instances
# come and go with pods, so they are filtered on all expressions.
_NARROWING = dict.fromkeys(("pci.device", "usb.device"), ("class", "vendor"))
_REFERENCE = re.compile(r"@(\w+\.\w+)\.([-\w./]*)(\{\{)?")  # in a template, which may finish the name
_INSTANCE_FEATURES = (
    "pci.device",
    "usb.device",
    "network.device",
    "network.virtual",
    "storage.block",
    "memory.nv",
)


class RuleLimits:
    """Limits the size of the feature request, and the number of patterns, of all rules together."""

    def __init__(self) -> None:
        self._parts: set[bytes] = set()
        self._patterns: set[MatchExpression] = set()

    def admit(self, entry: ParsedRule) -> ParsedRule:
        """Counts a rule towards the limits and returns it, or returns it with an error if it exceeds them."""
        parts = self._parts.union(map(encode, build_requests([entry]).items()))
        expressions = (
            expression
            for term in (entry.rule.terms if entry.rule else ())
            for expression in term.expressions.values()
        )
        patterns = self._patterns.union(
            expression for expression in expressions if expression.op == "InRegexp"
        )
        if len(patterns) > MAX_PATTERNS:
            return entry._replace(
                rule=None, error=f"with it, the rules use InRegexp in over {MAX_PATTERNS} ways"
            )
        if sum(map(len, parts)) > MAX_BYTES:
            return entry._replace(
                rule=None, error=f"with it, the rules name over {MAX_BYTES // 1024} KiB of elements"
            )
        self._parts, self._patterns = parts, patterns
        return entry


def build_requests(rules: Iterable[ParsedRule]) -> FeatureRequests:
    """Returns the request for the features that these rules read."""
    names, patterns = defaultdict[str, set[str]](set), defaultdict[str, set[MatchExpression]](set)
    filters = defaultdict[str, dict[bytes, dict[str, MatchExpression]]](dict)
    for rule in filter(None, (entry.rule for entry in rules)):
        for term in rule.terms:
            feature, expressions = term.feature.lower(), term.match_expressions or {}
            narrow = {
                key: expression
                for key, expression in expressions.items()
                if key in _NARROWING.get(feature, (key,))
                and len(expression.value) <= _MOST_OPERANDS
                and not term.match_name
            }
            filters[feature][encode(narrow)] = narrow
            names[feature].update(expressions)
            patterns[feature].update(filter(None, [term.match_name]))
        for value in (*rule.labels.values(), *rule.extended_resources.values()):
            if reference := dynamic(value):
                names[reference[0]].add(reference[1])
        for feature, name, unfinished in _REFERENCE.findall(rule.labels_template):
            names[feature].add(name)
            patterns[feature].update(
                [MatchExpression("InRegexp", (f"^{re.escape(name)}",))] if unfinished else ()
            )

    def wanted(feature: str) -> FeatureRequest:
        instances = (
            ({},)
            if b"{}" in filters[feature]
            else tuple(expressions for _, expressions in sorted(filters[feature].items()))
        )
        if feature in _INSTANCE_FEATURES:
            return FeatureRequest(instances=instances)
        both = instances if feature == "fake.instance" else ()
        return FeatureRequest(
            tuple(sorted(names[feature])), tuple(sorted(patterns[feature], key=encode)), both
        )

    return {feature: wanted(feature) for feature in sorted(names) if feature.partition(".")[0] in SOURCES}


def dynamic(value: str) -> tuple[str, str] | None:
    """Returns the feature and the element that `@source.feature.element` names, or None for other values."""
    parts = value.removeprefix("@").split(".", 2)
    return (f"{parts[0]}.{parts[1]}", parts[2]) if value.startswith("@") and len(parts) == 3 else None


def selected(features: Features, request: FeatureRequests) -> Features:
    """Returns the part of `features` that `request` asks for."""

    def is_wanted(feature: str, name: str) -> bool:
        wanted = request[feature]
        return name in wanted.names or any(
            _true_or_error(partial(holds, pattern, name)) for pattern in wanted.patterns
        )

    def instance_wanted(feature: str, instance: dict[str, str]) -> bool:
        return any(
            _true_or_error(partial(passes, expressions, instance))
            for expressions in request[feature].instances
        )

    return Features(
        {
            feature: tuple(name for name in flags if is_wanted(feature, name))
            for feature, flags in features.flags.items()
            if feature in request
        },
        {
            feature: {name: value for name, value in attributes.items() if is_wanted(feature, name)}
            for feature, attributes in features.attributes.items()
            if feature in request
        },
        {
            feature: tuple(instance for instance in instances if instance_wanted(feature, instance))
            for feature, instances in features.instances.items()
            if feature in request
        },
    )


def _true_or_error(test: Callable[[], bool]) -> bool:
    """Returns the test's result, or True if it raises.

    A value that makes a rule fail must reach the controller too.
    """
    try:
        return test()
    except RuleError:
        return True
