"""The agent's final decision on which GPUs a pod gets in a fractional pool."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuherd.apis.gpuherd.herd_node import GpuStatus, HerdNodeSpec
from gpuherd.apis.gpuherd.placement import GpuReservations, Placement
from gpuherd.apis.k8s.core import Pod
from gpuherd.placement.annotations import annotated_placement
from gpuherd.placement.capacity import NodeCapacity, free_capacity
from gpuherd.placement.fit import fits, place
from gpuherd.placement.gas_labels import read_gas_policy
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.placement.requests import InvalidGpuRequestError


class AdmissionResult(NamedTuple):
    """A pod's placement, or the `reason` why it has none.

    `as_promised` is true if the placement is the one in the pod's annotations.
    """

    placement: Placement | None
    as_promised: bool = False
    reason: str = ""
    final: bool = False  # the refusal stands even if every untainted GPU that is missing comes back


def admit(
    pod: Pod,
    settings: HerdNodeSpec,
    gpus: Sequence[GpuStatus],
    held: Sequence[GpuReservations],
    promised: Sequence[GpuReservations],
) -> AdmissionResult:
    """Chooses the pod's GPUs, or refuses the pod.

    The pod gets the GPUs in its annotations, if they are free and match its request. Otherwise it is placed
    afresh. `held` is what admitted pods hold, and `promised` is what the extender has given to other pods
    that have yet to start.
    """
    gas_policy = read_gas_policy(settings.steering, gpus)

    def capacity(
        reservations: Sequence[GpuReservations], counts: Callable[[GpuStatus], bool]
    ) -> NodeCapacity:
        # Ignore what is on offer: a node that has stopped offering still owes its bound pods their GPUs.
        counted = (
            replace(gpu, max_shares=settings.max_shares_with(gpu.memory_limit) if counts(gpu) else 0)
            for gpu in gpus
        )
        return free_capacity(
            counted, settings.allocation_policy, settings.unsized_containers, gas_policy, reservations
        )

    try:
        gpu_request = parse_gpu_request(pod)
    except InvalidGpuRequestError as error:
        return AdmissionResult(None, reason=str(error), final=True)
    # A cordon does not revoke a placement that was made before it.
    if (annotated := annotated_placement(pod, gpus)) and fits(
        gpu_request, capacity(held, lambda gpu: gpu.usable), annotated
    ):
        return AdmissionResult(annotated, as_promised=True)
    taken = [*held, *promised]
    if not isinstance(
        placement := place(gpu_request, capacity(taken, lambda gpu: gpu.present and not gpu.taints)), str
    ):
        return AdmissionResult(placement)
    seen = {gpu.resource for gpu in gpus}.issuperset(request.resource for request in gpu_request.containers)
    never_fits = isinstance(place(gpu_request, capacity(taken, lambda gpu: not gpu.taints)), str)
    return AdmissionResult(None, reason=placement, final=seen and never_fits)
