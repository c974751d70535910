"""The annotations by which HAMi's scheduler counts a pod that gpuherd has placed or adopted."""

from collections.abc import Iterable
from math import ceil

from gpuherd.apis.external.hami import ALL, MIB
from gpuherd.apis.external.hami_protocol import (
    ALLOCATED,
    ASSIGNED_NODE,
    Grant,
    format_allocated,
    parse_allocated,
)
from gpuherd.apis.gpuherd.herd_node import GpuStatus
from gpuherd.apis.gpuherd.placement import Placement
from gpuherd.apis.k8s.core import Container, Pod
from gpuherd.placement.hami_amounts import MILLICORES_PER_CORE
from gpuherd.placement.request_parsing import container_requests


def hami_corrections(pod: Pod, placement: Placement, gpus: Iterable[GpuStatus]) -> dict[str, str]:
    """Returns the annotations to patch so that HAMi counts the pod on its GPUs, or none if it already would.

    The bind phase is left out, since HAMi's plugin takes any pending pod that has it for the one to serve.
    """
    by_name = {gpu.name: gpu for gpu in gpus if gpu.vendor == "nvidia"}
    requests = {request.container: request for request in container_requests(pod)}

    def grants(container: Container) -> list[Grant]:
        granted = []
        for assignment in placement.get(container.name, ()):
            if (gpu := by_name.get(assignment.gpu)) and gpu.uuid and container.name in requests:
                asked = requests[container.name].on(gpu)
                if assignment.whole:
                    granted.append(Grant(gpu.uuid, (gpu.memory_bytes or 0) // MIB, ALL))
                else:
                    cores = ceil(asked.millicores / MILLICORES_PER_CORE)
                    granted.append(Grant(gpu.uuid, ceil(asked.memory / MIB), cores))
        return granted

    wanted, present = list(map(grants, pod.spec.all_containers)), pod.metadata.annotations
    # HAMi counts an init container only where it needs more than the other containers, even if it is a
    # sidecar. A segment beyond the last container counts as an ordinary container's.
    sidecars = [
        grants(container) for container in pod.spec.init_containers if container.restart_policy == "Always"
    ]
    counted = _uuids(parse_allocated(present.get(ALLOCATED, "")))
    is_right = counted in (_uuids(wanted), _uuids([*wanted, *sidecars]))
    if not any(wanted) or (is_right and present.get(ASSIGNED_NODE) == pod.spec.node_name):
        return {}
    return {
        ASSIGNED_NODE: pod.spec.node_name,
        ALLOCATED: format_allocated([*wanted, *filter(None, sidecars)]),
    }


def _uuids(containers: Iterable[list[Grant]]) -> list[set[str]]:
    return [{grant.uuid for grant in grants} for grants in containers if grants]
