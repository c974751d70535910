"""HAMi's quotas: a ResourceQuota's `limits.nvidia.com/gpumem` and its like, which Kubernetes itself ignores.

Usage is in HAMi's units, by HAMi's resources, and adds up over a container's GPUs.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from gpuherd.apis.external import hami
from gpuherd.apis.gpuherd.herd_node import GpuStatus, HerdNode
from gpuherd.apis.gpuherd.placement import Placement
from gpuherd.apis.k8s.core import Pod
from gpuherd.apis.k8s.manifests import QuotaSpec, ResourceQuota
from gpuherd.placement.hami_amounts import MILLICORES_PER_CORE, MOST_MIB, percent_of
from gpuherd.placement.node_allocations import recorded_allocations
from gpuherd.placement.request_parsing import container_requests
from gpuherd.placement.requests import ContainerGpuRequest, InvalidGpuRequestError, PodGpuRequest, QuotaCap
from gpuherd.util.quantity import Quantity

Usage = Counter[str]

_KEYS = {
    f"limits.{resource}": (vendor, resource)
    for vendor in hami.VENDORS
    for resource in (vendor.memory, vendor.cores)
}


class QuotaLimit(NamedTuple):
    """One entry of a ResourceQuota that limits one of HAMi's resources."""

    quota: ResourceQuota
    key: str
    vendor: str
    resource: str
    hard: int


class NamespaceQuota(NamedTuple):
    """A namespace's limits, and what its pods use."""

    limits: Sequence[QuotaLimit]
    used: Usage

    def restrict(self, gpu_request: PodGpuRequest) -> PodGpuRequest:
        """Returns the request, confined to the GPUs on which it would stay within every limit."""
        caps = (self._cap(limit, gpu_request.containers) for limit in self.limits)
        return gpu_request._replace(quota_caps=tuple(filter(None, caps)))

    def _cap(self, limit: QuotaLimit, requests: Sequence[ContainerGpuRequest]) -> QuotaCap | None:
        def needed(gpu_mib: int) -> int:
            return _peak((request, request.gpus, gpu_mib) for request in requests)[limit.resource]

        left = max(0, limit.hard - self.used[limit.resource])
        if (most := needed(MOST_MIB)) <= left:
            return None
        largest, needs = -1, str(most)
        if needed(0) < most:  # it takes a part of whichever GPU it gets, so a small GPU may still do
            largest, needs = bisect_right(range(MOST_MIB), left, key=needed) - 1, "more"
        return QuotaCap(
            limit.vendor,
            largest,
            f"ResourceQuota {limit.quota.name} has {left} of its {limit.hard} {limit.key} left, "
            f"and the pod needs {needs}",
        )


def strip_quota(quota: ResourceQuota) -> ResourceQuota | None:
    """Returns the quota with only its limits on HAMi's resources, or None if it has no such limit."""
    if not (hard := {key: amount for key, amount in quota.spec.hard.items() if key in _KEYS}):
        return None
    return ResourceQuota(metadata=replace(quota.metadata, labels={}, annotations={}), spec=QuotaSpec(hard))


def limits_by_namespace(quotas: Iterable[ResourceQuota]) -> dict[str, list[QuotaLimit]]:
    """Returns the limits of each namespace that has any."""
    limits = defaultdict(list)
    for quota in sorted(quotas, key=lambda quota: quota.key):
        for key, (vendor, resource) in _KEYS.items():
            if key in quota.spec.hard:
                hard = 0  # an amount that cannot be read must not lift the limit
                with suppress(ValueError):
                    hard = int(Quantity(quota.spec.hard[key]))
                limits[quota.metadata.namespace].append(QuotaLimit(quota, key, vendor.name, resource, hard))
    return dict(limits)


def usage_on(node: HerdNode, pods: Collection[Pod]) -> Iterator[tuple[Pod, Usage]]:
    """Yields what each of these pods, which are bound to the node, counts against its quotas."""
    allocations, unplaced = recorded_allocations(node, pods)
    for allocation in allocations:
        yield allocation.pod, usage_of(allocation.pod, node, allocation.placement)
    for pod in unplaced:
        yield pod, usage_of(pod, node, {})


def usage_of(pod: Pod, node: HerdNode, placement: Placement) -> Usage:
    """Returns what the pod counts against its quotas on this node.

    Outside fractional pools only HAMi's amounts count, since it is HAMi that has placed such a pod.
    """
    with suppress(InvalidGpuRequestError):
        return _peak(
            (request, number, (gpu_bytes or 0) // hami.MIB)
            for request in container_requests(pod)
            if request.hami or node.status.device_plugin.slots == "Fractional"
            for number, gpu_bytes in _gpu_sizes(request, node.status.gpus, placement)
        )
    return Counter()


def _gpu_sizes(
    request: ContainerGpuRequest, gpus: Sequence[GpuStatus], placement: Placement
) -> list[tuple[int, int | None]]:
    """Returns the number and the memory of the request's GPUs. Unknown GPUs count as the node's largest."""
    vendor = hami.vendor_of(request.resource)
    sizes = {gpu.name: gpu.memory_bytes for gpu in gpus if vendor and gpu.vendor == vendor.name}
    assigned = [assignment.gpu for assignment in placement.get(request.container, ())]
    if known := [(1, sizes[name]) for name in assigned if name in sizes]:
        return known
    return [(request.gpus, max(filter(None, sizes.values()), default=None))]


def _peak(takings: Iterable[tuple[ContainerGpuRequest, int, int]]) -> Usage:
    """Returns the most that a pod uses at any one time, from each request's number of GPUs and their MiB."""
    by_stage: dict[int, Usage] = defaultdict(Counter)
    for request, number, gpu_mib in takings:
        if vendor := hami.vendor_of(request.resource):
            memory, cores = _of_one_gpu(request, gpu_mib)
            for stage in request.stages:
                by_stage[stage].update({vendor.memory: number * memory, vendor.cores: number * cores})
    peak: Usage = Counter()
    for usage in by_stage.values():
        peak |= usage
    return peak


def _of_one_gpu(request: ContainerGpuRequest, gpu_mib: int) -> tuple[int, int]:
    """Returns the MiB and the cores that the request counts for on one GPU. No size means the whole GPU."""
    cores = -(-request.each.millicores // MILLICORES_PER_CORE)
    if request.memory_percent:
        return percent_of(gpu_mib * hami.MIB, request.memory_percent) // hami.MIB, cores
    if request.each.memory:
        return -(-request.each.memory // hami.MIB), cores
    return gpu_mib, hami.ALL
