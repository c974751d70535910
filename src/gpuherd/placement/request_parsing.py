"""Reads a pod's request for GPUs from its resources and annotations, and checks it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from gpuherd.apis.external import hami
from gpuherd.apis.gpuherd.names import PCI_ID_PATTERN
from gpuherd.apis.k8s.core import Container, Pod
from gpuherd.placement import hami_amounts, hami_annotations
from gpuherd.placement.requests import (
    ALLOW,
    CONSTRAINT_ANNOTATIONS,
    DENY,
    PCI_ID,
    PRODUCT,
    SAME_GPU,
    SINGLE_NUMA,
    XE_LINK,
    ContainerGpuRequest,
    GpuFilter,
    GpuResources,
    InvalidGpuRequestError,
    MalformedPodError,
    PodGpuRequest,
    product_words,
)
from gpuherd.util.quantity import Quantity, Written
from gpuherd.vendors import resources

MAX_CONTAINERS = 64
_MAX_ANNOTATION_LENGTH = 4096
_LEAST_MEMORY = 2**20  # less than this is a number that was meant to have a unit


def parse_gpu_request(pod: Pod) -> PodGpuRequest:
    """Returns the pod's validated GPU requests and constraints. Raises InvalidGpuRequestError."""
    annotations, requests = pod.metadata.annotations, container_requests(pod)
    _check_amounts(pod, requests)
    _check_hami_amounts(pod)
    if not requests:
        return PodGpuRequest(())
    if len(requests) > MAX_CONTAINERS:
        raise InvalidGpuRequestError(f"the pod has more than {MAX_CONTAINERS} containers that ask for GPUs")
    if len({(request.container, request.resource) for request in requests}) < len(requests):
        raise MalformedPodError("two of the pod's containers have the same name")
    if annotations.keys().isdisjoint(CONSTRAINT_ANNOTATIONS):
        return PodGpuRequest(requests)
    _check_lengths(annotations)
    hami_vendors = dict.fromkeys(filter(None, (hami.vendor_of(request.resource) for request in requests)))
    gpu_filter = GpuFilter(
        allowed=_listed(annotations, ALLOW),
        denied=_listed(annotations, DENY),
        products=frozenset(map(product_words, _listed(annotations, PRODUCT))),
        pci_ids=frozenset(map(str.lower, _listed(annotations, PCI_ID))),
        hami_rules=tuple(hami_annotations.rules(annotations, hami_vendors)),
    )
    if not all(re.fullmatch(PCI_ID_PATTERN, pci_id) for pci_id in gpu_filter.pci_ids):
        raise InvalidGpuRequestError(f"the pod's {PCI_ID} must list PCI IDs such as 8086:56a0")
    if hami_annotations.wants_idle_gpus(annotations):
        requests = tuple(request._replace(idle_only=True) for request in requests)
    single_numa = SINGLE_NUMA if SINGLE_NUMA in annotations else ""
    if hami.NVIDIA in hami_vendors and hami_annotations.binds_numa(annotations):
        single_numa = hami.NUMA_BIND
    gpu_request = PodGpuRequest(
        requests,
        gpu_filter if any(gpu_filter) else None,
        _listed(annotations, SAME_GPU),
        XE_LINK in annotations,
        single_numa,
        hami_annotations.preferences(annotations),
    )
    if SAME_GPU in annotations:
        _check_same_gpu(pod, gpu_request)
    if gpu_request.xe_link and any(
        request.gpus % 2 or (request.each.tiles, request.tiles) != (1, request.gpus) for request in requests
    ):
        raise InvalidGpuRequestError(
            f"with {XE_LINK}, each container needs an even number of GPUs, and as many tiles"
        )
    return gpu_request


def asks_for_gpus(container: Container) -> bool:
    return any(
        map(resources.GPU_RESOURCE.fullmatch, (*container.resources.limits, *container.resources.requests))
    )


def container_requests(pod: Pod) -> tuple[ContainerGpuRequest, ...]:
    """Returns the containers' requests, read from the pod's spec alone, which cannot change.

    A container's amounts are divided among its GPUs, rounding down, except that HAMi's count for each GPU.
    """
    requests: tuple[ContainerGpuRequest, ...] = ()
    for container, stages in _container_stages(pod):
        asked = container.resources.requests | container.resources.limits
        requests += _parse_container(container.name, tuple(asked.items()), stages)
    return requests


@lru_cache(maxsize=1024)  # pods often arrive in runs with equal requests
def _parse_container(
    container: str, limits: tuple[tuple[str, Written], ...], stages: tuple[int, ...]
) -> tuple[ContainerGpuRequest, ...]:
    asked = dict(limits)
    counts = {name: _amount(asked, name) for name in sorted(asked) if resources.GPU_RESOURCE.fullmatch(name)}
    if not (total := sum(counts.values())):
        return ()
    tiles = _amount(asked, resources.INTEL_TILES)
    each = GpuResources(
        shares=1,
        memory=_amount(asked, resources.MEMORY, resources.INTEL_MEMORY) // total,
        millicores=_amount(asked, resources.MILLICORES, resources.INTEL_MILLICORES) // total,
        tiles=tiles // total,
    )
    return tuple(
        _with_hami_amounts(ContainerGpuRequest(container, name, gpus, each, tiles, stages), asked)
        for name, gpus in counts.items()
        if gpus
    )


def _with_hami_amounts(request: ContainerGpuRequest, asked: Mapping[str, Written]) -> ContainerGpuRequest:
    vendor = hami.vendor_of(request.resource)
    if not (vendor and vendor.gpus == request.resource and (named := _named(asked, vendor.amounts))):
        return request
    memory, percent, millicores = hami_amounts.amounts_per_gpu(vendor, named)
    return request._replace(each=GpuResources(1, memory, millicores, 0), hami=True, memory_percent=percent)


def _container_stages(pod: Pod) -> Iterator[tuple[Container, tuple[int, ...]]]:
    """Yields the containers in the order in which they start, each with the stages in which it runs."""
    init_containers = [container for container in pod.spec.init_containers if asks_for_gpus(container)]
    alone = [
        number for number, container in enumerate(init_containers, 1) if container.restart_policy != "Always"
    ]
    del alone[MAX_CONTAINERS:]  # the rest count as sidecars, or the stages would grow quadratically
    for number, container in enumerate(init_containers, 1):
        yield container, (number,) if number in alone else (0, *(stage for stage in alone if stage > number))
    for container in pod.spec.containers:
        yield container, (0,)


def _check_amounts(pod: Pod, requests: tuple[ContainerGpuRequest, ...]) -> None:
    """Rejects gpuherd's amounts on a container with no GPU, and memory that lacks a unit.

    Intel's resource names are left unchecked, since GAS takes any amount on any container.
    """
    with_gpus = {request.container for request in requests}
    for container in pod.spec.all_containers:
        asked = container.resources.requests | container.resources.limits
        named = [name for name in (resources.MEMORY, resources.MILLICORES) if _amount(asked, name)]
        if named and container.name not in with_gpus:
            raise InvalidGpuRequestError(
                f"container {container.name} asks for {named[0]} but for no GPU; "
                "add a GPU's resource, such as nvidia.com/gpu: 1"
            )
        if 0 < (memory := _amount(asked, resources.MEMORY)) < _LEAST_MEMORY:
            raise InvalidGpuRequestError(
                f"container {container.name} asks for {memory} bytes of {resources.MEMORY}; "
                f"give a unit, as in {memory}Mi"
            )


def _check_hami_amounts(pod: Pod) -> None:
    """Rejects HAMi's amounts where they are out of range, lack a GPU, or stand beside gpuherd's own."""
    for container in pod.spec.all_containers:
        asked = container.resources.requests | container.resources.limits
        for vendor in hami.VENDORS:
            if not (named := _named(asked, vendor.amounts)):
                continue
            asks, first = f"container {container.name} asks for", next(iter(named))
            if problem := hami_amounts.amounts_problem(vendor, named):
                raise InvalidGpuRequestError(f"{asks} {problem}")
            # A count of 0 is how a chart turns its GPU off.
            if vendor.gpus not in asked:
                raise InvalidGpuRequestError(f"{asks} {first} but for no GPU; add {vendor.gpus}: 1")
            for other in sorted(resources.AMOUNTS):
                if _amount(asked, other):
                    raise InvalidGpuRequestError(
                        f"{asks} both {first}, which counts for each GPU, and {other}, "
                        "which is divided among its GPUs; use only HAMi's amounts, or none of them"
                    )


def _check_lengths(annotations: Mapping[str, str]) -> None:
    for key in CONSTRAINT_ANNOTATIONS:
        # Only the presence of these two counts.
        if key not in (XE_LINK, SINGLE_NUMA) and len(annotations.get(key, "")) > _MAX_ANNOTATION_LENGTH:
            raise InvalidGpuRequestError(
                f"the pod's {key} is longer than {_MAX_ANNOTATION_LENGTH} characters"
            )


def _check_same_gpu(pod: Pod, gpu_request: PodGpuRequest) -> None:
    if gpu_request.xe_link:
        raise InvalidGpuRequestError(f"the pod has both {SAME_GPU} and {XE_LINK}; remove one")
    if len(gpu_request.same_gpu) < 2:
        raise InvalidGpuRequestError(f"the pod's {SAME_GPU} must name two or more of its containers")
    containers = {container.name: container for container in pod.spec.all_containers}
    for name in sorted(gpu_request.same_gpu):
        if name not in containers:
            raise InvalidGpuRequestError(
                f"the pod's {SAME_GPU} names {name[:63]!r}, which is none of its containers"
            )
        asked = containers[name].resources.requests | containers[name].resources.limits
        single = [
            (request.gpus, request.each.tiles)
            for request in gpu_request.containers
            if request.container == name
        ] == [(1, 0)]
        if not single or any(map(resources.MONITORING_RESOURCE.fullmatch, asked)):
            raise InvalidGpuRequestError(
                f"with {SAME_GPU}, container {name} must ask for one GPU, and no tiles or monitoring"
            )


def _amount(asked: Mapping[str, Written], *names: str) -> int:
    """Returns the largest amount that is asked for under any of these resource names."""
    try:
        largest = 0
        for name in names:
            if name in asked:
                largest = max(largest, _number(asked[name]))
        return largest
    except ValueError as error:
        raise MalformedPodError(
            f"the pod's {' or '.join(name for name in names if name in asked)}: {error}"
        ) from None


def _named(asked: Mapping[str, Written], names: Iterable[str]) -> dict[str, int]:
    """Returns the amounts of those resources that are named, even if with 0."""
    return {name: _amount(asked, name) for name in names if name in asked}


@lru_cache(maxsize=4096, typed=True)
def _number(text: Written) -> int:
    if (number := int(Quantity(text))) < 0:
        raise ValueError(f"{text} is out of range")
    return min(number, 2**63 - 1)  # as Kubernetes does


def _listed(annotations: Mapping[str, str], key: str) -> frozenset[str]:
    return frozenset(filter(None, map(str.strip, annotations.get(key, "").split(","))))
