"""Which of a node's features the rules can see. Only those leave the node."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from gpuherd.labels.matching import RuleError, holds, passes
from gpuherd.labels.rules import Entry
from gpuherd.model.codec import encode
from gpuherd.model.features import Expression, Features, Request, Wanted
from gpuherd.model.label_settings import SOURCES

_NARROWING = ("class", "vendor")  # enough to leave out most PCI and USB devices
_OF_INSTANCES = (
    "pci.device",
    "usb.device",
    "network.device",
    "network.virtual",
    "storage.block",
    "memory.nv",
)


def request_of(rules: Iterable[Entry]) -> Request:
    names, patterns = defaultdict[str, set[str]](set), defaultdict[str, set[Expression]](set)
    filters = defaultdict[str, dict[bytes, dict[str, Expression]]](dict)
    for rule in filter(None, (entry.rule for entry in rules)):
        for term in rule.terms:
            feature, expressions = term.feature.lower(), term.match_expressions or {}
            narrow = {
                key: expressions[key] for key in _NARROWING if key in expressions and not term.match_name
            }
            filters[feature][encode(narrow)] = narrow
            names[feature].update(expressions)
            patterns[feature].update(filter(None, [term.match_name]))
        for value in (*rule.labels.values(), *rule.extended_resources.values()):
            if reference := dynamic(value):
                names[reference[0]].add(reference[1])

    def wanted(feature: str) -> Wanted:
        instances = (
            ({},) if b"{}" in filters[feature] else tuple(one for _, one in sorted(filters[feature].items()))
        )
        if feature in _OF_INSTANCES:
            return Wanted(instances=instances)
        both = instances if feature == "fake.instance" else ()
        return Wanted(tuple(sorted(names[feature])), tuple(sorted(patterns[feature], key=encode)), both)

    return {feature: wanted(feature) for feature in sorted(names) if feature.partition(".")[0] in SOURCES}


def dynamic(value: str) -> tuple[str, str] | None:
    """The feature and the element that `@source.feature.element` names."""
    parts = value.removeprefix("@").split(".", 2)
    return (f"{parts[0]}.{parts[1]}", parts[2]) if value.startswith("@") and len(parts) == 3 else None


def selected(features: Features, request: Request) -> Features:
    def is_wanted(feature: str, name: str) -> bool:
        wanted = request[feature]
        return name in wanted.names or any(_may(partial(holds, one, name)) for one in wanted.patterns)

    def instance_wanted(feature: str, instance: dict[str, str]) -> bool:
        return any(_may(partial(passes, one, instance)) for one in request[feature].instances)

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
            feature: tuple(one for one in instances if instance_wanted(feature, one))
            for feature, instances in features.instances.items()
            if feature in request
        },
    )


def _may(test: Callable[[], bool]) -> bool:
    """What makes a rule fail must reach the controller too."""
    try:
        return test()
    except RuleError:
        return True
