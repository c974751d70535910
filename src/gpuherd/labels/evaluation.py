"""Works out a Node's metadata from its report, other programs' NodeFeatures and the rules."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from gpuherd.apis.external.nfd import PREFIX, FeatureRule, NodeFeature
from gpuherd.apis.gpuherd.features import Features, SourceReport
from gpuherd.apis.gpuherd.label_settings import BUILT_IN_SOURCES, SOURCES, MasterSettings
from gpuherd.apis.k8s.core_full import Namespace
from gpuherd.apis.k8s.taints import Taint
from gpuherd.labels import key_validation
from gpuherd.labels.feature_requests import dynamic
from gpuherd.labels.matching import regexp
from gpuherd.labels.node_patch import EVERYTHING, NodeMetadata
from gpuherd.labels.rules import Expand, ParsedRule, RuleResult, run_rules
from gpuherd.util.quantity import Quantity
from gpuherd.vendors.registry import VENDORS
from gpuherd.vendors.resources import GPU_RESOURCE

T = TypeVar("T")

# The limits for one node. More could get its whole patch refused, and would burden every client that watches
# Nodes.
MAX_PER_NODE = {"label": 1000, "annotation": 64, "resource": 64, "taint": 32}
_LONGEST_ANNOTATION = 1024
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
# The prefixes of each source's label keys, for the sources where they are known.
_PREFIXES = {
    **{source: (f"{PREFIX}{source}-",) for source in BUILT_IN_SOURCES},
    **{name: vendor.label_prefixes for name, vendor in VENDORS.items() if vendor.label_prefixes},
    "gpu": (f"{key_validation.OWN_DOMAIN}/", f"{PREFIX}pci-", f"{PREFIX}amd-"),
}


class RejectedKey(NamedTuple):
    """A label, annotation, resource or taint that was left out: where it came from, and why."""

    origin: ParsedRule | str
    message: str


@dataclass
class Evaluation:
    """A node's metadata, with the labels' origins, the rules' results and the rejected keys."""

    metadata: NodeMetadata
    origins: dict[str, ParsedRule | str] = field(default_factory=dict)  # by label
    results: list[RuleResult] = field(default_factory=list)
    rejected_keys: list[RejectedKey] = field(default_factory=list)


def features_of(sources: Mapping[str, SourceReport], others: Iterable[NodeFeature]) -> Features:
    """Returns the node's reported features, merged with those of other programs' NodeFeatures."""
    return Features.merged(
        [*(source.features for source in sources.values()), *(other.spec.features for other in others)]
    )


def evaluate(
    sources: Mapping[str, SourceReport],
    others: Sequence[NodeFeature],
    rules: Iterable[ParsedRule],
    settings: MasterSettings,
    expand: Expand,
) -> Evaluation:
    """Runs the rules on a node's features, and returns the metadata that is valid and allowed.

    A later label wins: the node's own come first, then the NodeFeatures', then the rules'. Keys that depend
    on a partly read source are listed as kept, so that a failed read removes nothing.
    """
    results, features = run_rules(rules, features_of(sources, others), expand)
    outputs = [(result.entry, result.output) for result in results if result.output]
    limits = settings.restrictions
    builder = _MetadataBuilder(features, settings)
    for source in (source for source in SOURCES if source in sources):
        builder.add_labels(key_validation.prefixed(sources[source].labels), f"source {source}", source)
    if not limits.deny_node_feature_labels:
        for other in others:
            builder.add_labels(builder.prefixed(other.spec.labels), f"{other.kind} {other.key}")
    for entry, output in outputs:
        builder.add_labels(builder.prefixed(output.labels), entry)
        builder.add_annotations(output.annotations, entry)
        builder.add_resources(output.extended_resources, entry)
        builder.add_taints(output.taints, entry)
    partial = {source for source, report in sources.items() if report.partial}
    uncertain_rules = list(_rules_that_read(partial, (result.entry.rule for result in results)))
    node_metadata = NodeMetadata(
        labels={} if limits.disable_labels else builder.labels,
        resources={} if limits.disable_extended_resources else builder.resources,
        annotations={} if limits.disable_annotations else builder.annotations,
        taints=tuple(builder.taints.values()) if settings.enable_taints and not limits.disable_taints else (),
        kept=tuple(key for rule in uncertain_rules for key in _keys(rule, settings)),
        kept_labels=EVERYTHING
        if any(rule.labels_template for rule in uncertain_rules)
        else _prefixes(partial),
    )
    return Evaluation(node_metadata, builder.origins, results, builder.rejected_keys)


def _rules_that_read(sources: set[str], rules: Iterable[FeatureRule | None]) -> Iterator[FeatureRule]:
    """Yields the rules that read these sources, or that may read what such a rule has set."""
    if not sources:
        return
    reached = set(sources)
    for rule in filter(None, rules):
        values = (*rule.labels.values(), *rule.extended_resources.values())
        read = [
            *(term.feature.lower() for term in rule.terms),
            *(value[1:] for value in values if dynamic(value)),
        ]
        if any(feature.partition(".")[0] in reached for feature in read):
            reached.add("rule")
            yield rule


def _keys(rule: FeatureRule, settings: MasterSettings) -> list[str]:
    written = key_validation.prefixed(
        rule.labels | rule.annotations | rule.extended_resources, settings.auto_default_ns
    )
    return [*written, *(taint.key for taint in rule.taints)]


def _prefixes(sources: set[str]) -> tuple[str, ...]:
    return tuple(prefix for source in sorted(sources) for prefix in _PREFIXES.get(source, EVERYTHING))


class _MetadataBuilder:
    """Collects the entries that are valid and allowed. A rejected entry does not affect the others."""

    def __init__(self, features: Features, settings: MasterSettings) -> None:
        self.labels: dict[str, str] = {}
        self.annotations: dict[str, str] = {}
        self.resources: dict[str, Quantity] = {}
        self.taints: dict[str, Taint] = {}
        self.origins: dict[str, ParsedRule | str] = {}
        self.rejected_keys: list[RejectedKey] = []
        self._features = features
        self._settings = settings

    def prefixed(self, entries: dict[str, str]) -> dict[str, str]:
        return key_validation.prefixed(entries, self._settings.auto_default_ns)

    def add_labels(self, labels: dict[str, str], origin: ParsedRule | str, source: str = "") -> None:
        """Adds labels. `source` is set for labels from the node's own report, where `@` is no reference."""
        listed = self._settings.label_white_list
        for key, written in labels.items():
            domain, _, name = key.rpartition("/")
            if listed and not regexp(listed)(name):
                continue
            value, refusal = (written, "") if source else self._resolved(written)
            refusal = refusal or key_validation.label_refusal(
                key, value, self._settings, from_node=bool(source)
            )
            if key_validation.within(domain, key_validation.OWN_DOMAIN) and not (
                source == "gpu" and name.startswith("gpu.")
            ):
                refusal = f"the namespace {domain} is protected"
            if self._take("label", self.labels, key, value, origin, refusal):
                self.origins[key] = origin

    def add_annotations(self, annotations: dict[str, str], origin: ParsedRule) -> None:
        for key, value in self.prefixed(annotations).items():
            too_long = ""
            if len(value.encode()) > _LONGEST_ANNOTATION:
                too_long = f"it has more than {_LONGEST_ANNOTATION} bytes"
            self._take(
                "annotation",
                self.annotations,
                key,
                value,
                origin,
                key_validation.key_refusal(key) or too_long,
            )

    def add_resources(self, resources: dict[str, str], origin: ParsedRule) -> None:
        for key, written in self.prefixed(resources).items():
            value, refusal = self._resolved(written)
            amount = Quantity(0)
            try:
                amount = Quantity(value)
                if not Quantity(0) <= amount < Quantity(2**63) or amount != Quantity(int(amount)):
                    raise ValueError(f"{value} is not a whole amount")
            except ValueError as error:
                refusal = refusal or str(error)
            if not refusal and GPU_RESOURCE.fullmatch(key):
                refusal = "only device plugins and pools may set a GPU resource"
            self._take(
                "resource", self.resources, key, amount, origin, key_validation.key_refusal(key) or refusal
            )

    def add_taints(self, taints: Iterable[Taint], origin: ParsedRule) -> None:
        for taint in taints:
            refusal = key_validation.key_refusal(taint.key)
            if taint.effect not in _EFFECTS or not key_validation.is_value(taint.value):
                refusal = refusal or f"it needs a valid value, and one of the effects {', '.join(_EFFECTS)}"
            plain = Taint(taint.key, taint.effect, taint.value)
            self._take("taint", self.taints, f"{taint.key}:{taint.effect}", plain, origin, refusal)

    def _take(
        self, kind: str, taken: dict[str, T], key: str, value: T, origin: ParsedRule | str, refusal: str
    ) -> bool:
        if not refusal and key not in taken and len(taken) >= MAX_PER_NODE[kind]:
            refusal = f"a node gets {MAX_PER_NODE[kind]} at most"
        if not refusal:
            taken[key] = value
        elif len(self.rejected_keys) < MAX_PER_NODE["label"]:
            self.rejected_keys.append(RejectedKey(origin, f"the {kind} {key[:320]} is left out: {refusal}"))
        return not refusal

    def _resolved(self, value: str) -> tuple[str, str]:
        """Resolves a value of the form `@source.feature.element`. Returns (value, "") or ("", the reason)."""
        if not value.startswith("@"):
            return value, ""
        feature, element = dynamic(value) or ("", "")
        resolved = self._features.attributes.get(feature, {}).get(element)
        return ("", f"the node has no attribute {value[:100]}") if resolved is None else (resolved, "")


def in_merge_order(
    node_features: Iterable[NodeFeature],
    settings: MasterSettings,
    own_namespace: str,
    namespaces: Mapping[str, Namespace],
) -> list[NodeFeature]:
    """Returns the NodeFeatures whose namespaces the settings allow, in the order in which NFD merges."""
    if selector := settings.restrictions.node_feature_namespace_selector:
        allowed = {
            name for name, namespace in namespaces.items() if selector.matches(namespace.metadata.labels)
        }
        node_features = (
            node_feature for node_feature in node_features if node_feature.metadata.namespace in allowed
        )
    return sorted(
        node_features,
        key=lambda node_feature: (
            node_feature.metadata.namespace != own_namespace,
            node_feature.name,
            node_feature.key,
        ),
    )
