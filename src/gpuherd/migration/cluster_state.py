"""A snapshot of a cluster that is to be migrated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuherd.apis.external.intel import GpuDevicePlugin
from gpuherd.apis.external.nfd import NodeFeature
from gpuherd.apis.gpuherd.gpu_pool import GpuPool
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.label_settings import MasterSettings
from gpuherd.apis.gpuherd.names import Program
from gpuherd.apis.k8s.core import Node, Pod
from gpuherd.apis.k8s.core_full import Namespace
from gpuherd.apis.k8s.manifests import AdmissionPolicy, Service, WebhookConfiguration
from gpuherd.diagnostics.install_state import Component, InstallState, Unread
from gpuherd.labels.evaluation import in_merge_order
from gpuherd.labels.rules import ParsedRule
from gpuherd.migration.components import ComponentKind, StackComponent
from gpuherd.migration.helm import Release


@dataclass(frozen=True)
class ClusterState:
    install: InstallState  # gpuherd's own workloads and policies
    nodes: Mapping[str, Node]
    herd_nodes: Mapping[str, HerdNode]
    pools: Sequence[GpuPool] = ()
    components: Sequence[StackComponent] = ()
    intel_objects: Sequence[GpuDevicePlugin] = ()
    services: Sequence[Service] = ()  # in GAS's namespace
    releases: Sequence[Release | Unread] = ()  # the releases that installed NFD, or why one is unknown
    rules: Sequence[ParsedRule] = ()
    features: Mapping[str, Sequence[NodeFeature]] = field(default_factory=dict)  # by node; not NFD's workers'
    namespaces: Mapping[str, Namespace] = field(default_factory=dict)
    selectors: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by label, what selects on it
    gpu_pods: Mapping[str, Sequence[Pod]] = field(default_factory=dict)  # by node; only under HAMi or MPS
    hami_webhooks: Sequence[WebhookConfiguration] = ()

    def of_kind(self, *kinds: ComponentKind) -> list[StackComponent]:
        return [component for component in self.components if component.kind in kinds]

    def features_of(self, node: str, settings: MasterSettings) -> list[NodeFeature]:
        """Returns the node's NodeFeatures that the settings allow, in the order in which NFD merges them."""
        return in_merge_order(self.features.get(node, ()), settings, self.namespace, self.namespaces)

    def component(self, program: Program) -> Component | None:
        """Returns gpuherd's own agent or controller, if it is installed."""
        return next(
            (component for component in self.install.components if component.program == program), None
        )

    @property
    def namespace(self) -> str:
        """The namespace of gpuherd's controller, or `gpuherd` if there is none."""
        controller = self.component("controller")
        return controller.namespace if controller else "gpuherd"

    @property
    def observe_only(self) -> bool:
        """Whether gpuherd is installed only to observe.

        The flags of programs outside the cluster cannot be seen, so for them the chart's admission policy is
        the evidence.
        """
        if any(component.workload for component in self.install.components):
            return any(component.has_flag("--observe-only") for component in self.install.components)
        return not self.install.part("placement", AdmissionPolicy)

    @property
    def nfd_runs(self) -> bool:
        return any(
            component.runs and "prune" not in component.flags
            for component in self.of_kind(ComponentKind.NFD_MASTER)
        )
