"""The extended resources by which pods ask for GPUs without DRA."""

import re

from gpuherd.apis.external import hami
from gpuherd.apis.k8s.core import Pod
from gpuherd.vendors.registry import VENDORS

GPU_RESOURCE = re.compile("|".join(vendor.resource_pattern for vendor in VENDORS.values()))
MONITORING_RESOURCE = re.compile(r"gpu\.intel\.com/(i915_|xe_)?monitoring")


def is_plugin_resource(name: str) -> bool:
    """Returns whether `name` is a GPU or monitoring resource, which gpuherd's device plugin can serve."""
    return bool(GPU_RESOURCE.fullmatch(name) or MONITORING_RESOURCE.fullmatch(name))


def asks_for_slots(pod: Pod) -> bool:
    """Returns whether the pod asks for any resource that gpuherd's device plugin serves."""
    return any(
        is_plugin_resource(name)
        for container in pod.spec.all_containers
        for name in container.resources.limits
    )


def unshared(resource: str) -> str:
    return resource.removesuffix(".shared")


# Amounts, in fractional pools.
MEMORY = "gpuherd.io/memory"
MILLICORES = "gpuherd.io/millicores"
INTEL_MEMORY = "gpu.intel.com/memory.max"
INTEL_MILLICORES = "gpu.intel.com/millicores"
INTEL_TILES = "gpu.intel.com/tiles"
AMOUNTS = frozenset({MEMORY, MILLICORES, INTEL_MEMORY, INTEL_MILLICORES, INTEL_TILES})

MILLICORES_PER_GPU = 1000


def waits_for_gpus(pod: Pod) -> bool:
    """Returns whether the pod has a claim or asks for a GPU resource, and still waits to be scheduled.

    A pod behind a scheduling gate is not waiting for the scheduler.
    """
    spec = pod.spec
    containers = spec.all_containers
    asks = spec.resource_claims or any(
        GPU_RESOURCE.fullmatch(name) or name in hami.AMOUNTS
        for container in containers
        for name in container.resources.limits
    )
    return bool(asks) and not (spec.node_name or spec.scheduling_gates or pod.ending)
