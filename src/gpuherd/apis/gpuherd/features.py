"""A node's features, the controller's requests for them, and the agent's report."""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, field

from gpuherd.util.codec import Record

Operator = Literal[
    "In", "NotIn", "InRegexp", "Exists", "DoesNotExist", "IsTrue", "IsFalse",
    "Gt", "Ge", "Lt", "Le", "GtLt", "GeLe",
]  # fmt: skip
Element = dict[str, str]


class MatchExpression(Record, frozen=True, forbid_unknown_fields=True):
    op: Operator
    value: tuple[str, ...] = ()
    type: Literal["", "version"] = ""

    def __str__(self) -> str:
        return f"{self.op} {', '.join(self.value)}".strip()


class Features(Record, frozen=True):
    """A node's features, keyed by names such as `cpu.cpuid`. An empty feature differs from an absent one."""

    flags: dict[str, tuple[str, ...]] = field(default_factory=dict)
    attributes: dict[str, Element] = field(default_factory=dict)
    instances: dict[str, tuple[Element, ...]] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.flags or name in self.attributes or name in self.instances

    @classmethod
    def merged(cls, parts: Iterable["Features"]) -> "Features":
        """Returns the union of `parts`. A later attribute value wins, and instances are concatenated."""
        whole = cls()
        for part in parts:
            for name, flags in part.flags.items():
                whole.flags[name] = tuple(sorted({*whole.flags.get(name, ()), *flags}))
            for name, attributes in part.attributes.items():
                whole.attributes[name] = whole.attributes.get(name, {}) | attributes
            for name, instances in part.instances.items():
                whole.instances[name] = whole.instances.get(name, ()) + instances
        return whole


class FeatureRequest(Record, frozen=True):
    """Selects the elements of one feature that some rule can match, for the agent to report."""

    names: tuple[str, ...] = ()
    patterns: tuple[MatchExpression, ...] = ()  # matched against the elements' names
    instances: tuple[dict[str, MatchExpression], ...] = ()  # an instance must match any one of these


FeatureRequests = dict[str, FeatureRequest]


class SourceReport(Record, frozen=True):
    """The labels and features from one source, such as `cpu` or `pci`."""

    labels: dict[str, str] = field(default_factory=dict)  # keys omit the default prefix
    features: Features = Features()
    error: str = ""  # if set, the last known values stand in for what could not be read
    partial: bool = False  # the source has failed, and no earlier values are known
    missing: str = ""  # names a file that every Linux has, and that the source has never found


class FeatureReport(Record, frozen=True):
    """The agent's report of its node's labels and of the features that the controller requested."""

    request: Annotated[str, Meta(description="A digest of the spec.features for which this report was made.")]
    sources: Annotated[
        dict[str, SourceReport],
        Meta(description="The labels, the features and any error of each source, such as cpu or pci."),
    ] = field(default_factory=dict)
    problems: Annotated[
        tuple[str, ...], Meta(description="Errors in the node's feature files and labelling settings.")
    ] = ()
