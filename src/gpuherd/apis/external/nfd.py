"""The objects of node-feature-discovery (NFD), which gpuherd reads as they are."""

from typing import Any

from msgspec import field

from gpuherd.apis.gpuherd.features import Element, Features, MatchExpression
from gpuherd.apis.k8s.meta import ApiObject
from gpuherd.apis.k8s.taints import Taint
from gpuherd.util.codec import Record

API_VERSION = "nfd.k8s-sigs.io/v1alpha1"
PREFIX = "feature.node.kubernetes.io/"  # the default for a key with no prefix
NODE_LABEL = "nfd.node.kubernetes.io/node-name"
WORKER_ANNOTATION = "nfd.node.kubernetes.io/worker.version"  # on the NodeFeatures of NFD's own workers
NFD_CONFIG_DIR = "/etc/kubernetes/node-feature-discovery"
MATCHED = "rule.matched"  # the feature that holds earlier rules' labels and vars


class FeatureMatcherTerm(Record, frozen=True, forbid_unknown_fields=True):
    feature: str
    match_expressions: dict[str, MatchExpression] | None = None
    match_name: MatchExpression | None = None

    @property
    def expressions(self) -> dict[str, MatchExpression]:
        """All the term's expressions. `match_name` is included under the key `matchName`."""
        return (self.match_expressions or {}) | ({"matchName": self.match_name} if self.match_name else {})


class MatchAnyElem(Record, frozen=True, forbid_unknown_fields=True):
    match_features: tuple[FeatureMatcherTerm, ...] = ()


class FeatureRule(Record, frozen=True, forbid_unknown_fields=True):
    name: str
    labels: dict[str, str] = field(default_factory=dict)
    labels_template: str = ""
    annotations: dict[str, str] = field(default_factory=dict)
    vars: dict[str, str] = field(default_factory=dict)
    vars_template: str = ""
    taints: tuple[Taint, ...] = ()
    extended_resources: dict[str, str] = field(default_factory=dict)
    match_features: tuple[FeatureMatcherTerm, ...] = ()
    match_any: tuple[MatchAnyElem, ...] = ()

    @property
    def terms(self) -> list[FeatureMatcherTerm]:
        """All the rule's terms, from both `match_features` and `match_any`."""
        return [
            *self.match_features,
            *(term for match_any_elem in self.match_any for term in match_any_elem.match_features),
        ]


# Each rule is decoded by itself, so that a malformed rule does not invalidate the others.
class NodeFeatureRuleSpec(Record, frozen=True):
    rules: tuple[Any, ...]


class NodeFeatureRule(ApiObject, frozen=True):
    api_version = API_VERSION
    kind = "NodeFeatureRule"
    plural = "nodefeaturerules"
    free_form = True

    spec: NodeFeatureRuleSpec


class NodeFeatureGroupSpec(Record, frozen=True):
    feature_group_rules: tuple[Any, ...]


class FeatureGroupNode(Record, frozen=True):
    name: str


class NodeFeatureGroupStatus(Record, frozen=True):
    nodes: tuple[FeatureGroupNode, ...] = ()


class NodeFeatureGroup(ApiObject, frozen=True):
    api_version = API_VERSION
    kind = "NodeFeatureGroup"
    plural = "nodefeaturegroups"
    free_form = True

    spec: NodeFeatureGroupSpec
    status: NodeFeatureGroupStatus = NodeFeatureGroupStatus()


class _Flags(Record, frozen=True):
    elements: dict[str, Any] | None = None


class _Attributes(Record, frozen=True):
    elements: Element | None = None


class _Instance(Record, frozen=True):
    attributes: Element = field(default_factory=dict)


class _Instances(Record, frozen=True):
    elements: tuple[_Instance, ...] | None = None


class _Features(Record, frozen=True):
    flags: dict[str, _Flags] = field(default_factory=dict)
    attributes: dict[str, _Attributes] = field(default_factory=dict)
    instances: dict[str, _Instances] = field(default_factory=dict)


class NodeFeatureSpec(Record, frozen=True):
    labels: dict[str, str] = field(default_factory=dict)
    stated: _Features = field(default=_Features(), name="features")

    @property
    def features(self) -> Features:
        """The spec's features, converted from NFD's format to gpuherd's."""
        stated = self.stated
        return Features(
            {name: tuple(feature.elements or ()) for name, feature in stated.flags.items()},
            {name: feature.elements or {} for name, feature in stated.attributes.items()},
            {
                name: tuple(instance.attributes for instance in feature.elements or ())
                for name, feature in stated.instances.items()
            },
        )


class NodeFeature(ApiObject, frozen=True):
    api_version = API_VERSION
    kind = "NodeFeature"
    plural = "nodefeatures"

    spec: NodeFeatureSpec = NodeFeatureSpec()
