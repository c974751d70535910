"""How the webhook changes a new pod, as JSON patches."""

from collections.abc import Iterator
from typing import Any

from gpuherd.apis.external import hami
from gpuherd.apis.gpuherd.names import SCHEDULER_NAME
from gpuherd.apis.k8s.core import DEFAULT_SCHEDULER, PodSpec
from gpuherd.placement.request_parsing import asks_for_gpus

Patch = list[dict[str, Any]]

_TO_OUR_SCHEDULER = {"op": "add", "path": "/spec/schedulerName", "value": SCHEDULER_NAME}
_HAMI_RESOURCES = frozenset({*hami.AMOUNTS, *(vendor.gpus for vendor in hami.VENDORS)})


def route_gpu_pod(spec: PodSpec) -> Patch:
    """Assigns a GPU pod to gpuherd's scheduler, unless the pod names a node or another scheduler."""
    if _is_undecided(spec) and any(map(asks_for_gpus, spec.all_containers)):
        return [_TO_OUR_SCHEDULER]
    return []


def complete_hami_pod(spec: PodSpec) -> Patch:
    """Does what HAMi's webhook does for a pod: it adds the counts that were left out, and routes the pod."""
    if spec.scheduler_name not in (DEFAULT_SCHEDULER, SCHEDULER_NAME, hami.SCHEDULER_NAME):
        return []
    patch = list(_missing_counts(spec))
    names = (name for container in spec.all_containers for name in container.resources.limits)
    if _is_undecided(spec) and not _HAMI_RESOURCES.isdisjoint(names):
        patch.append(_TO_OUR_SCHEDULER)
    return patch


def _is_undecided(spec: PodSpec) -> bool:
    return spec.scheduler_name == DEFAULT_SCHEDULER and not spec.node_name


def _missing_counts(spec: PodSpec) -> Iterator[dict[str, Any]]:
    """Yields the operations that give one NVIDIA GPU to each container that names only the amounts."""
    count = hami.NVIDIA.gpus.replace("/", "~1")
    for field, containers in (("initContainers", spec.init_containers), ("containers", spec.containers)):
        for index, container in enumerate(containers):
            limits = container.resources.limits
            if hami.NVIDIA.gpus not in limits and not limits.keys().isdisjoint(hami.NVIDIA.amounts):
                yield {"op": "add", "path": f"/spec/{field}/{index}/resources/limits/{count}", "value": "1"}
