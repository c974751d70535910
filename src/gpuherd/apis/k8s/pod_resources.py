"""How much of a node's resources a pod takes. Amounts are in billionths, as Quantity keeps them."""

from collections import Counter
from functools import lru_cache

from gpuherd.apis.k8s.core import ContainerResources, PodSpec
from gpuherd.util.quantity import Quantity, Written


def is_extended(resource: str) -> bool:
    return "/" in resource


def cpu_and_memory_of(spec: PodSpec) -> tuple[int, int]:
    """Returns two of `amounts_of`, and is quick for the usual pod, since the controller reads every pod."""
    if spec.init_containers or spec.resources or spec.overhead:
        amounts = amounts_of(spec)
        return amounts["cpu"], amounts["memory"]
    cpu = memory = 0
    for container in spec.containers:
        asked = container.resources.limits | container.resources.requests
        cpu += _nanos(asked.get("cpu", "0"))
        memory += _nanos(asked.get("memory", "0"))
    return cpu, memory


def amounts_of(spec: PodSpec) -> Counter[str]:
    """Returns the most of each resource that the pod needs at any one time. Zero amounts are left out."""
    running, peak = Counter[str](), Counter[str]()
    for container in spec.init_containers:
        if container.restart_policy == "Always":
            running.update(_asked(container.resources))
        else:
            peak |= running + Counter(_asked(container.resources))
    for container in spec.containers:
        running.update(_asked(container.resources))
    if peak:
        running |= peak
    if spec.resources:
        stated = _asked(spec.resources)
        # A limit stands in for the pod's request only where no container requests the resource.
        running = Counter({**stated, **running, **{name: stated[name] for name in spec.resources.requests}})
    if spec.overhead:
        running.update(_asked(ContainerResources(requests=spec.overhead)))
    return +running


def _asked(resources: ContainerResources) -> dict[str, int]:
    """Returns the requests, defaulted to the limits: a manifest that the API server has not seen may lack
    them.
    """
    return {name: _nanos(amount) for name, amount in (resources.limits | resources.requests).items()}


@lru_cache(maxsize=4096)
def _nanos(amount: Written) -> int:
    try:
        return Quantity(amount).nanos
    except ValueError:  # the API server lets through larger exponents
        return Quantity(2**63).nanos
