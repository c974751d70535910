"""What each program may ask of the API server, and why.

The chart's roles and the docs' tables are generated from this. The programs and `doctor` check against it.
"""

from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Literal, NamedTuple

from gpuherd.apis.external.intel import GpuDevicePlugin
from gpuherd.apis.external.nfd import NodeFeature, NodeFeatureGroup, NodeFeatureRule
from gpuherd.apis.external.openshift import PerformanceProfile
from gpuherd.apis.gpuherd.gpu_breaker import BREAKER_NAME, GpuBreaker
from gpuherd.apis.gpuherd.gpu_cordon import GpuCordon
from gpuherd.apis.gpuherd.gpu_history import GpuHistory
from gpuherd.apis.gpuherd.gpu_pool import GpuPool
from gpuherd.apis.gpuherd.gpu_preemption import GpuPreemption
from gpuherd.apis.gpuherd.gpu_quota import GpuQuota
from gpuherd.apis.gpuherd.gpu_repair import GpuRepair
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.label_settings import MasterSettings
from gpuherd.apis.gpuherd.names import (
    CERTIFICATES_SECRET,
    LEASE_NAME,
    QUOTA_OBJECTS,
    SCHEDULER_ACCOUNT,
    Program,
)
from gpuherd.apis.k8s.core import DisruptionBudget, Event, Lease, Node, Pod, PodTemplate, Secret
from gpuherd.apis.k8s.core_full import Namespace
from gpuherd.apis.k8s.manifests import ResourceQuota, ValidatingWebhookConfiguration, WebhookConfiguration
from gpuherd.apis.k8s.meta import ApiObject
from gpuherd.apis.k8s.owners import OWNERS
from gpuherd.apis.k8s.resource import DeviceClass, ResourceClaim, ResourceClaimTemplate, ResourceSlice
from gpuherd.apis.k8s.taints import DeviceTaintRule
from gpuherd.apis.k8s.volumes import VolumeClaim

Feature = Literal[
    "always",
    "serve",
    "labels",
    "serve+labels",
    "serve+taints",
    "serve+namespaces",
    "serve+preemption",
    "serve+idle",
    "serve+profiles",
    "serve+testPods",
    "serve+drainNodes",
    "serve+startupTaint",
    "serve+scaleUpPods",
    "gpuDevicePlugins",
    "serve+gpuDevicePlugins",
    "extender",
    "scheduler",
    "webhook",
    "serve+quotas",
]

_USUAL_LABELS = MasterSettings()


class Permission(NamedTuple):
    """One verb on one resource."""

    verb: str
    group: str
    resource: str  # with its subresource: herdnodes/status
    name: str  # empty: any
    namespaced: bool  # in the program's own namespace only

    @property
    def target(self) -> str:
        """The resource as `kubectl auth can-i` spells it, such as `herdnodes.gpuherd.io/status`."""
        resource, slash, subresource = self.resource.partition("/")
        if self.group:
            resource += f".{self.group}"
        return f"{resource}{slash}{subresource}"


class RbacRule(NamedTuple):
    """Verbs that a program needs on one kind, with the reason.

    The rule applies only if `feature` is enabled. A `feature` of the form `a+b` needs both.
    """

    kind: type[ApiObject]
    verbs: str
    reason: str
    feature: Feature = "always"
    subresource: str = ""
    name: str = ""
    namespaced: bool = False

    @property
    def permissions(self) -> list[Permission]:
        group = self.kind.api_version.rpartition("/")[0]
        resource = f"{self.kind.plural}/{self.subresource}".rstrip("/")
        return [Permission(verb, group, resource, self.name, self.namespaced) for verb in self.verbs.split()]


RULES: dict[Program, tuple[RbacRule, ...]] = {
    "agent": (
        RbacRule(HerdNode, "list watch", "Read its node's settings."),
        RbacRule(HerdNode, "patch", "Report its node's GPUs and conditions.", subresource="status"),
        RbacRule(
            ResourceSlice,
            "list watch delete",
            "Compare its node's ResourceSlices with the hardware, and withdraw them.",
        ),
        RbacRule(ResourceSlice, "create patch", "Offer its node's GPUs to the scheduler.", "serve"),
        RbacRule(
            ResourceClaim, "get", "Learn which GPUs a claim got, when the kubelet prepares it.", "serve"
        ),
        RbacRule(
            Pod,
            "get",
            "Read a pod that has several GPU requests, or that the kubelet does not list.",
            "serve",
        ),
        RbacRule(
            Node, "get", "Read a pod from the kubelet, in a fractional pool.", "serve", subresource="pods"
        ),
        RbacRule(Node, "get", "Read the kubelet's settings.", "serve+profiles", subresource="configz"),
    ),
    "controller": (
        RbacRule(Node, "list watch", "Match pools to nodes, and notice another device plugin."),
        RbacRule(GpuPool, "list watch", "Read the pools' settings."),
        RbacRule(GpuPool, "patch", "Write each pool's status.", subresource="status"),
        RbacRule(HerdNode, "list watch create patch", "Give each node its settings, and read its report."),
        RbacRule(HerdNode, "patch", "Mark a node whose agent is silent.", subresource="status"),
        RbacRule(Pod, "list watch", "Notice that an agent's pod is not running.", namespaced=True),
        RbacRule(
            ResourceSlice, "list watch", "Notice another DRA driver or a silent agent, and read taints."
        ),
        RbacRule(
            Lease,
            "create",
            "Create the Lease for leader election. RBAC cannot limit a create to one name.",
            namespaced=True,
        ),
        RbacRule(
            Lease,
            "list watch patch",
            "Hold the leader's Lease, or wait for it.",
            name=LEASE_NAME,
            namespaced=True,
        ),
        RbacRule(
            DeviceClass,
            "list watch",
            "Watch gpuherd's DeviceClasses, and see what a waiting pod asks for.",
            "serve",
        ),
        RbacRule(DeviceClass, "create", "Create gpuherd's DeviceClasses, once the cluster has DRA.", "serve"),
        RbacRule(
            DeviceClass, "patch delete", "Keep the DeviceClasses for extended resources up to date.", "serve"
        ),
        RbacRule(
            Node,
            "patch",
            "Set the Nodes' labels, annotations, extended resources and conditions.",
            "serve",
            subresource="status",
        ),
        RbacRule(
            Pod, "get list watch", "Count what pods hold in fractional pools, and find a GPU's pods.", "serve"
        ),
        RbacRule(
            Pod,
            "create",
            "Bind a pod to a node, and record which GPUs it gets.",
            "serve",
            subresource="binding",
        ),
        RbacRule(Pod, "patch", "Annotate and label a GPU pod.", "serve", subresource="status"),
        RbacRule(
            Pod,
            "create",
            "Evict pods for a fault, a drain, a repair, over-use or a profile, or to make room.",
            "serve",
            subresource="eviction",
        ),
        RbacRule(Event, "create", "Report faults, evictions and why a pod waits.", "serve"),
        RbacRule(ResourceClaim, "list watch", "Find a GPU's pods, and their tolerations.", "serve"),
        RbacRule(
            ResourceClaim,
            "patch",
            "Keep new pods from joining a shared claim while its pods are evicted. Mark a leaked claim.",
            "serve",
        ),
        RbacRule(
            DisruptionBudget, "list", "Check that all the pods of a shared claim may be evicted.", "serve"
        ),
        RbacRule(
            DeviceTaintRule,
            "list watch",
            "Apply the rules' taints where Kubernetes does not, as in mode DevicePlugin.",
            "serve",
        ),
        RbacRule(ResourceClaimTemplate, "list watch", "See what a waiting pod asks for.", "serve"),
        RbacRule(
            VolumeClaim,
            "list watch",
            "Keep a node's mode while a volume is provisioned for a pod on that node.",
            "serve",
        ),
        RbacRule(
            GpuPreemption,
            "list watch create delete",
            "Record whom to evict for a waiting pod, and keep the room for it.",
            "serve+preemption",
        ),
        RbacRule(
            GpuPreemption, "patch", "Store each preemption's phase.", "serve+preemption", subresource="status"
        ),
        RbacRule(DisruptionBudget, "watch", "Choose victims that budgets let go.", "serve+preemption"),
        *(
            RbacRule(
                kind, "get", "Check that a pod which `defrag` moves will be replaced.", "serve+preemption"
            )
            for kind in OWNERS.values()
        ),
        RbacRule(
            Namespace, "list watch", "Find the namespaces whose idle pods may be evicted.", "serve+idle"
        ),
        RbacRule(NodeFeatureRule, "list watch", "Read the rules for labelling nodes.", "labels"),
        RbacRule(
            NodeFeature,
            "list watch",
            "Read the features and labels that other programs publish.",
            "serve+labels",
        ),
        RbacRule(NodeFeatureGroup, "list watch", "Read each group's rules.", "serve+labels"),
        RbacRule(
            NodeFeatureGroup,
            "patch",
            "Write the list of each group's nodes.",
            "serve+labels",
            subresource="status",
        ),
        RbacRule(Node, "patch", "Set the node taints that NodeFeatureRules ask for.", "serve+taints"),
        RbacRule(
            Namespace,
            "list watch",
            "Find the namespaces whose NodeFeatures are accepted.",
            "serve+namespaces",
        ),
        RbacRule(PerformanceProfile, "list watch", "Read the profiles to apply.", "serve+profiles"),
        RbacRule(
            PerformanceProfile,
            "patch",
            "Report each node's progress with a profile.",
            "serve+profiles",
            subresource="status",
        ),
        RbacRule(Node, "patch", "Cordon a Node while a profile is applied to it.", "serve+profiles"),
        RbacRule(GpuCordon, "list watch", "Read the cordons and drains to carry out.", "serve"),
        RbacRule(GpuCordon, "create delete", "Take a card out of service to change its partitions.", "serve"),
        RbacRule(
            GpuCordon, "patch", "Report the progress of cordons and drains.", "serve", subresource="status"
        ),
        RbacRule(GpuRepair, "list watch create delete", "Begin repairs, and delete old ones.", "serve"),
        RbacRule(GpuRepair, "patch", "Store each repair's stage.", "serve", subresource="status"),
        RbacRule(GpuHistory, "get create patch", "Record each card's faults.", "serve"),
        RbacRule(PodTemplate, "get", "Read a pool's test pod.", "serve+testPods", namespaced=True),
        RbacRule(
            Pod, "create delete", "Run a test pod on a repaired card.", "serve+testPods", namespaced=True
        ),
        RbacRule(Node, "patch", "Cordon a Node that needs a reboot or a new card.", "serve+drainNodes"),
        RbacRule(Node, "patch", "Lift a new node's startup taint.", "serve+startupTaint"),
        RbacRule(
            Pod, "create delete", "Ask cluster-autoscaler for a node.", "serve+scaleUpPods", namespaced=True
        ),
        RbacRule(GpuBreaker, "create", "Create the circuit breaker.", "serve"),
        RbacRule(
            GpuBreaker,
            "list watch",
            "Read the circuit breaker's limits and state.",
            "serve",
            name=BREAKER_NAME,
        ),
        RbacRule(
            GpuBreaker,
            "patch",
            "Store the circuit breaker's state.",
            "serve",
            subresource="status",
            name=BREAKER_NAME,
        ),
        RbacRule(ResourceQuota, "list watch", "Hold pods to the quotas on HAMi's resources.", "extender"),
        RbacRule(
            Secret,
            "list watch patch",
            "Store and read the certificates of the extender, the webhook and the chart's scheduler.",
            "scheduler",
            name=CERTIFICATES_SECRET,
            namespaced=True,
        ),
        RbacRule(
            WebhookConfiguration,
            "list watch patch",
            "Write the webhook's CA into its configuration.",
            "webhook",
            name=SCHEDULER_ACCOUNT,
        ),
        RbacRule(GpuQuota, "list watch", "Read the namespaces' quotas.", "serve+quotas"),
        RbacRule(GpuQuota, "patch", "Record each quota's use.", "serve+quotas", subresource="status"),
        RbacRule(Pod, "patch", "Lift the scheduling gate of a pod that fits its quotas.", "serve+quotas"),
        RbacRule(
            Secret,
            "list watch patch",
            "Store and read the certificate of the quotas' webhooks.",
            "serve+quotas",
            name=QUOTA_OBJECTS,
            namespaced=True,
        ),
        *(
            RbacRule(
                kind,
                "list watch patch",
                "Point the quotas' webhooks at the namespaces that have a quota.",
                "serve+quotas",
                name=QUOTA_OBJECTS,
            )
            for kind in (WebhookConfiguration, ValidatingWebhookConfiguration)
        ),
        RbacRule(GpuDevicePlugin, "list watch", "Read Intel's GpuDevicePlugin objects.", "gpuDevicePlugins"),
        RbacRule(GpuPool, "create patch", "Maintain a pool for each GpuDevicePlugin.", "gpuDevicePlugins"),
        RbacRule(
            GpuDevicePlugin,
            "patch",
            "Write each GpuDevicePlugin's status.",
            "serve+gpuDevicePlugins",
            subresource="status",
        ),
    ),
}


def enabled_features(
    *,
    observe_only: bool,
    labels: MasterSettings | None = _USUAL_LABELS,
    preemption: bool = True,
    reclaim_idle: bool = True,
    profiles: bool = False,
    gpu_device_plugins: bool = False,
    extender: bool = False,
    scheduler: bool = False,
    webhook: bool = False,
    quotas: bool = True,
    test_pods: bool = False,
    drain_nodes: bool = False,
    startup_taint: bool = False,
    scale_up_pods: bool = False,
) -> set[str]:
    """Returns the names, as in `RbacRule.feature`, that these settings enable."""
    switches = {
        "always": True,
        "serve": not observe_only,
        "labels": labels,
        "taints": labels and labels.enable_taints,
        "namespaces": labels and labels.restrictions.node_feature_namespace_selector,
        "preemption": preemption or reclaim_idle,
        "idle": reclaim_idle,
        "profiles": profiles,
        "gpuDevicePlugins": gpu_device_plugins,
        "extender": extender or scheduler or webhook,
        "scheduler": scheduler or webhook,
        "webhook": webhook,
        "quotas": quotas,
        "testPods": test_pods,
        "drainNodes": drain_nodes,
        "startupTaint": startup_taint,
        "scaleUpPods": scale_up_pods,
    }
    return {name for name, on in switches.items() if on}


def required_permissions(program: Program, enabled: Collection[str]) -> list[Permission]:
    """Returns the permissions that `program` needs with the `enabled` features."""
    rules = (rule for rule in RULES[program] if all(name in enabled for name in rule.feature.split("+")))
    return [permission for rule in rules for permission in rule.permissions]


def with_quota_objects(permissions: Iterable[Permission], name: str) -> list[Permission]:
    """Returns the permissions for an install in which the quotas' objects have this name."""
    return [one._replace(name=name) if one.name == QUOTA_OBJECTS else one for one in permissions]


def describe_missing(user: str, missing: Iterable[Permission], namespace: str) -> str:
    """Returns one line that names the account, and each verb and resource that the account lacks."""

    def target(permission: Permission) -> str:
        if permission.namespaced:
            return f"{permission.target} in namespace {namespace}"
        return permission.target

    prefix, _, account = user.partition("system:serviceaccount:")
    who = f"user {user}" if prefix or not account else f"service account {account.replace(':', '/')}"
    lacks = (
        f"{', '.join(permission.verb for permission in group)} {name}"
        for name, group in groupby(sorted(missing, key=target), target)
    )
    return f"{who} may not {'; '.join(lacks)}"
