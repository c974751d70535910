"""Counts what each namespace uses of HAMi's quotas."""

from collections import Counter, defaultdict
from collections.abc import Callable

from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.core import Pod
from gpuherd.apis.k8s.manifests import ResourceQuota
from gpuherd.extender.controller.cache import SchedulerCache
from gpuherd.kube.informer import Informer
from gpuherd.placement.hami_quotas import (
    NamespaceQuota,
    QuotaLimit,
    Usage,
    limits_by_namespace,
    usage_of,
    usage_on,
)
from gpuherd.placement.requests import PodGpuRequest


class QuotaLedger:
    """Counts the bound pods and the binds under way of the namespaces that have a quota.

    A node is counted again only when it has changed and a pod with a quota asks. `_used` is always the sum
    of `_counted`.
    """

    def __init__(
        self, cache: SchedulerCache, quotas: Informer[ResourceQuota], herd_nodes: Informer[HerdNode]
    ) -> None:
        self.listeners: list[Callable[[], None]] = []  # each is called when a quota has changed
        self._cache = cache
        self._quotas = quotas
        self._herd_nodes = herd_nodes
        self._known_limits: dict[str, list[QuotaLimit]] | None = {}  # None once a quota has changed
        self._namespaces: set[str] = set()  # those whose pods are counted
        self._counted: dict[str, dict[tuple[str, str], Usage]] = {}  # by node, then by namespace and UID
        self._used: dict[str, Usage] = defaultdict(Counter)  # by namespace
        self._outdated: set[str] = set()  # nodes
        quotas.add_handler(self._quota_changed)
        cache.listeners.append(self._node_changed)

    def applies_to(self, pod: Pod) -> bool:
        """Returns whether the pod's namespace has a quota."""
        return pod.metadata.namespace in self._limits

    def restrict(self, pod: Pod, gpu_request: PodGpuRequest, *, with_nominees: bool = False) -> PodGpuRequest:
        """Returns the pod's request, confined to what its namespace's quotas have left now.

        `with_nominees` also counts the pods of no lower priority that wait for their victims to end.
        """
        if not self.applies_to(pod):
            return gpu_request._replace(quota_caps=()) if gpu_request.quota_caps else gpu_request
        while self._outdated:
            self._count(self._outdated.pop())
        namespace, uid = pod.metadata.namespace, pod.metadata.uid
        used = self._used[namespace].copy()
        for node, binds in self._cache.binding.by_node.items():
            if uid in binds:  # a pod whose bind is retried must not compete with itself
                used.subtract(self._counted.get(node, {}).get((namespace, uid), ()))
        if with_nominees:
            used.update(self._usage_of_nominees(pod))
        return NamespaceQuota(self._limits[namespace], used).restrict(gpu_request)

    def _usage_of_nominees(self, asking: Pod) -> Usage:
        used: Usage = Counter()
        for node, nominees in self._cache.nominated.by_node.items():
            for uid, (pod, placement, _) in nominees.items():
                if (
                    uid != asking.metadata.uid
                    and pod.metadata.namespace == asking.metadata.namespace
                    and pod.spec.priority >= asking.spec.priority
                    and (herd_node := self._herd_nodes.items.get(node))
                ):
                    used.update(usage_of(pod, herd_node, placement))
        return used

    @property
    def _limits(self) -> dict[str, list[QuotaLimit]]:
        if self._known_limits is None:
            self._known_limits = limits_by_namespace(self._quotas.items.values())
            if self._known_limits.keys() != self._namespaces:
                self._namespaces = set(self._known_limits)
                self._outdated.update(self._herd_nodes.items, self._counted)
        return self._known_limits

    def _quota_changed(self, _: ResourceQuota) -> None:
        self._known_limits = None
        for listener in self.listeners:
            listener()

    def _node_changed(self, node: str) -> None:
        if self._namespaces:
            self._outdated.add(node)

    def _count(self, node: str) -> None:
        for (namespace, _), usage in self._counted.pop(node, {}).items():
            self._used[namespace].subtract(usage)
        if not (herd_node := self._herd_nodes.items.get(node)):
            return
        bound = [pod for pod in self._cache.pods_on(node) if pod.metadata.namespace in self._namespaces]
        usages = list(usage_on(herd_node, bound)) if bound else []
        for pod, placement, _ in self._cache.binding.on(node).values():
            if pod.metadata.namespace in self._namespaces:
                usages.append((pod, usage_of(pod, herd_node, placement)))
        if usages:
            self._counted[node] = {(pod.metadata.namespace, pod.metadata.uid): usage for pod, usage in usages}
            for (namespace, _), usage in self._counted[node].items():
                self._used[namespace].update(usage)
