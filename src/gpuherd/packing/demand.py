"""What a pod takes of a node, in one form for extended resources and for claims.

It only decides among nodes on which the pod fits, so it may simplify: a pod's GPUs are all taken to be alike.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuherd.accounting.allocations import of_claims, on_listed_gpu
from gpuherd.accounting.partitions import most_instances
from gpuherd.apis.gpuherd.herd_node import GpuStatus, HerdNodeStatus
from gpuherd.apis.gpuherd.mig import MigProfile
from gpuherd.apis.gpuherd.placement import GpuReservation, GpuReservations
from gpuherd.apis.k8s.core import Node, PodSpec
from gpuherd.apis.k8s.pod_resources import cpu_and_memory_of
from gpuherd.apis.k8s.resource import DRIVER, MEMORY, MILLICORES, DeviceSubRequest, ResourceClaim
from gpuherd.placement.capacity import GpuCapacity
from gpuherd.placement.requests import ContainerGpuRequest, GpuResources
from gpuherd.util.quantity import ONE, Quantity
from gpuherd.vendors.resources import MILLICORES_PER_GPU

_NONE = Quantity(0)
_PROFILE = re.compile(r"""==\s*["']\dg\.(\d{1,4})gb""")  # in a selector
_LEAST_PER_GB = 900_000_000  # a profile's name rounds its memory up


class HostAmounts(NamedTuple):
    """Amounts of a node's own resources."""

    cpu: int = 0  # in thousandths of a core
    memory: int = 0  # in bytes

    @classmethod
    def requested_by(cls, spec: PodSpec) -> "HostAmounts":
        return cls._of_nanos(*cpu_and_memory_of(spec))

    @classmethod
    def allocatable_on(cls, node: Node) -> "HostAmounts":
        return cls._of_nanos(*(node.status.allocatable.get(name, _NONE).nanos for name in ("cpu", "memory")))

    @classmethod
    def _of_nanos(cls, cpu: int, memory: int) -> "HostAmounts":
        return cls(cpu * 1000 // ONE, memory // ONE)

    def less(self, other: "HostAmounts", times: int = 1) -> "HostAmounts":
        return HostAmounts(self.cpu - other.cpu * times, self.memory - other.memory * times)


class Demand(NamedTuple):
    """A pod's number of GPUs, what it takes of each, and what it takes of the node."""

    gpus: int = 0
    memory: int = 0
    millicores: int = 0
    whole: bool = False
    memory_percent: int = 0  # of each GPU's own memory, in addition to `memory`
    unsized: bool = False  # it names no memory, so its pool decides whether it gets whole GPUs
    host: HostAmounts = HostAmounts()

    def takes_whole(self, gpu: GpuCapacity) -> bool:
        is_unsized = self.unsized and GpuResources(1, 0, self.millicores, 0).is_unsized_on(gpu.status)
        return self.whole or (is_unsized and gpu.unsized == "WholeGpu")


def of_containers(requests: Sequence[ContainerGpuRequest], host: HostAmounts) -> Demand:
    """Returns the demand of the containers that run together, or else of the first init container."""
    together = [request for request in requests if 0 in request.stages] or requests[:1]
    return _combined(
        (
            Demand(
                request.gpus,
                request.each.memory,
                request.each.millicores,
                whole=request.hami and request.each.millicores == MILLICORES_PER_GPU,
                memory_percent=request.memory_percent,
                unsized=not (request.each.memory or request.memory_percent),
            )
            for request in together
        ),
        host,
    )


def of_device_requests(requests: Iterable[DeviceSubRequest], host: HostAmounts) -> Demand:
    """Returns the demand of unallocated claims' requests for GPUs.

    One that names neither memory nor a MIG profile takes a whole GPU.
    """

    def of_request(request: DeviceSubRequest) -> Demand:
        asked = request.capacity.requests if request.capacity else {}
        amounts = {name.removeprefix(f"{DRIVER}/"): int(amount) for name, amount in asked.items()}
        memory = amounts.get(MEMORY, 0)
        if profile := _PROFILE.search(" ".join(one.cel.expression for one in request.selectors if one.cel)):
            memory = max(memory, int(profile[1]) * _LEAST_PER_GB)
        return Demand(request.count, memory, amounts.get(MILLICORES, 0), whole=not memory)

    return _combined(map(of_request, requests), host)


def of_reservations(reservations: GpuReservations, host: HostAmounts) -> Demand:
    """Returns the demand of a pod that has its GPUs."""
    most = max(reservations.values(), key=lambda held: (held.whole, held.memory, held.millicores))
    return Demand(len(reservations), most.memory, most.millicores, most.whole, host=host)


def reservations_of(claim: ResourceClaim, listed: Mapping[str, Collection[MigProfile]]) -> GpuReservations:
    """Returns what an allocated claim holds of each GPU. `listed` is as from `listed_gpus`."""
    reservations: GpuReservations = {}
    for allocation in of_claims([claim]):
        grant, _, _, _, result, instance, _ = on_listed_gpu(allocation, listed)
        if result and not grant.admin:
            # The cached claims have no share IDs, so only an instance's grant has amounts.
            consumed = grant.amounts if instance else result.consumed_capacity
            before = reservations.get(grant.gpu, GpuReservation())
            reservations[grant.gpu] = GpuReservation(
                shares=before.shares + 1,
                memory=before.memory + int(consumed.get(MEMORY) or 0),
                millicores=before.millicores + int(consumed.get(MILLICORES) or 0),
                whole=not consumed,
            )
    return reservations


def with_instances_as_shares(status: HerdNodeStatus) -> list[GpuStatus]:
    """Returns a node's GPUs, with one share for each instance that an on-demand card can have."""
    return [
        replace(gpu, max_shares=most)
        if gpu.max_shares and (most := most_instances(status.profiles_of(gpu)))
        else gpu
        for gpu in status.gpus
    ]


def _combined(demands: Iterable[Demand], host: HostAmounts) -> Demand:
    """Returns one demand for several. Shares are packed onto the same GPUs, and other GPUs add up."""
    parts = list(demands)
    if not parts:
        return Demand(host=host)
    if any(part.whole for part in parts):
        return Demand(sum(part.gpus for part in parts), whole=True, host=host)
    if any(part.unsized for part in parts):
        millicores = max(part.millicores for part in parts)
        return Demand(sum(part.gpus for part in parts), millicores=millicores, unsized=True, host=host)
    return Demand(
        max(part.gpus for part in parts),
        sum(part.memory for part in parts),
        sum(part.millicores for part in parts),
        memory_percent=sum(part.memory_percent for part in parts),
        host=host,
    )
