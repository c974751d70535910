"""Reads the old stack, and what depends on it, from the cluster.

A list request that fails ends the command, since a plan from partial data would mislead.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpuherd.accounting.client.read import list_node_names
from gpuherd.apis.external.gpu_operator import MPS_CAPABLE
from gpuherd.apis.external.hami_protocol import WEBHOOK
from gpuherd.apis.external.intel import GpuDevicePlugin
from gpuherd.apis.external.nfd import NODE_LABEL, WORKER_ANNOTATION, NodeFeature, NodeFeatureRule
from gpuherd.apis.gpuherd.gpu_pool import GpuPool
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.names import release_of
from gpuherd.apis.k8s.core import UNENDED_PODS, Node, Pod, Secret
from gpuherd.apis.k8s.core_full import Namespace
from gpuherd.apis.k8s.manifests import (
    AdmissionPolicy,
    ConfigMap,
    PolicyBinding,
    Service,
    ServiceAccount,
    WebhookConfiguration,
)
from gpuherd.apis.k8s.workloads import ConstrainedPod, DaemonSet, Deployment, Job, Workload
from gpuherd.diagnostics.client.install_state import read_install
from gpuherd.diagnostics.install_state import Unread
from gpuherd.kube.client import Client, ListOptions
from gpuherd.kube.errors import ApiError
from gpuherd.labels.feature_requests import RuleLimits
from gpuherd.labels.rules import parse_rules
from gpuherd.migration.cluster_state import ClusterState
from gpuherd.migration.components import ComponentKind, StackComponent, find_components
from gpuherd.migration.helm import Release, read_release
from gpuherd.placement.node_allocations import strip_pod
from gpuherd.placement.requests import ALLOW, DENY
from gpuherd.util.errors import HerdError, InputError

_INSTALL = (Deployment, DaemonSet, ServiceAccount, AdmissionPolicy, PolicyBinding)


async def read_cluster_state(client: Client) -> ClusterState:
    daemon_sets = await client.list(ListOptions(DaemonSet))
    workloads: list[Workload] = [*daemon_sets, *await client.list(ListOptions(Deployment))]
    workloads += await client.list(ListOptions(Job))
    components = [await _with_config(client, component) for component in find_components(workloads)]
    pools = await client.list_if_served(ListOptions(GpuPool))
    rules, admit = await client.list_if_served(ListOptions(NodeFeatureRule)), RuleLimits().admit
    gas_namespaces = {
        component.workload.metadata.namespace
        for component in components
        if component.kind == ComponentKind.GAS
    }
    nodes = {node.name: node for node in await client.list(ListOptions(Node))}
    has_hami = any(
        component.kind in (ComponentKind.HAMI_PLUGIN, ComponentKind.HAMI_SCHEDULER)
        for component in components
    )
    has_mps = any(node.metadata.labels.get(MPS_CAPABLE) == "true" for node in nodes.values())
    return ClusterState(
        install=await read_install(client, _INSTALL),
        nodes=nodes,
        herd_nodes={
            herd_node.name: herd_node for herd_node in await client.list_if_served(ListOptions(HerdNode))
        },
        pools=pools,
        components=components,
        intel_objects=await client.list_if_served(ListOptions(GpuDevicePlugin)),
        services=[
            service
            for namespace in gas_namespaces
            for service in await client.list(ListOptions(Service, namespace))
        ],
        releases=await _releases(client, components),
        rules=[
            admit(entry)
            for rule in sorted(rules, key=lambda node_feature_rule: node_feature_rule.name)
            for entry in parse_rules(rule.name, rule.spec.rules)
        ],
        features=await node_features(client, of_workers=False),
        namespaces={namespace.name: namespace for namespace in await client.list(ListOptions(Namespace))},
        selectors=await _selectors(client, daemon_sets, pools),
        gpu_pods=await _gpu_pods(client) if has_hami or has_mps else {},
        hami_webhooks=await _hami_webhooks(client) if has_hami else (),
    )


async def chosen_nodes(
    client: Client, cluster: ClusterState, names: Sequence[str], selector: str
) -> list[str]:
    """Returns the nodes among `names` that match `selector`. With neither, returns all nodes."""
    for name in names:
        if name not in cluster.nodes:
            raise InputError(f"there is no node {name}")
    matching = await list_node_names(client, selector) if selector else cluster.nodes
    chosen = [name for name in dict.fromkeys(names or sorted(cluster.nodes)) if name in matching]
    if selector and not chosen:
        raise InputError(f"no node matches {selector}")
    return chosen


async def pods_on(client: Client, node: str) -> list[Pod]:
    """Returns the node's pods that have not ended."""
    return await client.list(ListOptions(Pod, fields=f"{UNENDED_PODS},spec.nodeName={node}"))


async def node_features(client: Client, node: str = "", *, of_workers: bool) -> dict[str, list[NodeFeature]]:
    """Returns the NodeFeatures by node, for `node` or else for all nodes.

    The objects of NFD's workers are large, and are left out unless `of_workers` is set.
    """
    by_node = defaultdict(list)
    try:
        async for node_feature in client.each(
            ListOptions(NodeFeature, labels=f"{NODE_LABEL}={node}".rstrip("="))
        ):
            if of_workers or WORKER_ANNOTATION not in node_feature.metadata.annotations:
                by_node[node_feature.metadata.labels[NODE_LABEL]].append(node_feature)
    except ApiError as error:
        if not error.not_found:
            raise
    return {
        name: sorted(same, key=lambda node_feature: (node_feature.name, node_feature.key))
        for name, same in by_node.items()
    }


async def _gpu_pods(client: Client) -> dict[str, list[Pod]]:
    """Returns the pods that ask for a GPU and have not ended, by node."""
    by_node = defaultdict(list)
    async for pod in client.each(ListOptions(Pod, fields=UNENDED_PODS)):
        if stripped := strip_pod(pod):
            by_node[pod.spec.node_name].append(stripped)
    return dict(by_node)


async def _hami_webhooks(client: Client) -> list[WebhookConfiguration]:
    return [
        configuration
        for configuration in await client.list(ListOptions(WebhookConfiguration))
        if any(webhook.name == WEBHOOK for webhook in configuration.webhooks)
    ]


async def _with_config(client: Client, component: StackComponent) -> StackComponent:
    config_maps, namespace = {}, component.workload.metadata.namespace
    for name in {volume.config_map.name for volume in component.workload.spec.template.spec.volumes} - {""}:
        for config_map in await client.list(ListOptions(ConfigMap, namespace, f"metadata.name={name}")):
            config_maps[name] = config_map.data
    return replace(component, config_maps=config_maps)


async def _releases(client: Client, components: Iterable[StackComponent]) -> list[Release | Unread]:
    """Returns each Helm release that has installed NFD, or the reason why it cannot be read."""
    releases: list[Release | Unread] = []
    of_nfd = (
        component
        for component in components
        if component.kind in (ComponentKind.NFD_MASTER, ComponentKind.NFD_WORKER)
    )
    for namespace, name in sorted(
        set(filter(None, (release_of(component.workload) for component in of_nfd)))
    ):
        try:
            latest = ListOptions(Secret, namespace, labels=f"owner=helm,name={name},status!=superseded")
            secrets = sorted(await client.list(latest), key=lambda secret: (len(secret.name), secret.name))
            releases.append(
                read_release(secrets[-1]) if secrets else Unread(f"release {namespace}/{name} has no Secret")
            )
        except HerdError as error:
            releases.append(Unread(str(error)))
    return releases


async def _selectors(
    client: Client, daemon_sets: Iterable[DaemonSet], pools: Iterable[GpuPool]
) -> dict[str, list[str]]:
    """Returns, by label key, the DaemonSets, pools and pods that select on it.

    A pod's annotations `gas-allow` and `gas-deny` choose among cards, and are listed under those names.
    """
    by_key = defaultdict(list)
    for daemon_set in daemon_sets:
        for key in daemon_set.spec.template.spec.keys:
            by_key[key].append(f"DaemonSet {daemon_set.key}")
    for pool in pools:
        for key in pool.spec.node_selector:
            by_key[key].append(f"GpuPool {pool.name}")
    async for pod in client.each(ListOptions(ConstrainedPod, fields=UNENDED_PODS)):
        if all(owner.kind != DaemonSet.kind for owner in pod.metadata.owner_references):
            for key in pod.spec.keys | ({ALLOW, DENY} & pod.metadata.annotations.keys()):
                by_key[key].append(f"pod {pod.key}")
    return dict(by_key)
