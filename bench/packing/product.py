"""gpuherd's own placement as a policy: the extender's ranker, scores and search, with no API server."""

import random
from functools import cache
from itertools import count

from bench.packing.simulation import Cluster, Integers, Place
from bench.packing.trace import WHOLE, Mix, PodShape
from gpuherd.apis.gpuherd.herd_node import GpuStatus
from gpuherd.apis.gpuherd.placement import GpuReservation, GpuReservations
from gpuherd.apis.k8s.core import Container, ContainerResources, Pod, PodSpec
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.lab.gpu_models import GIB
from gpuherd.packing import scores
from gpuherd.packing.demand import Demand, HostAmounts, of_containers
from gpuherd.packing.ranker import NodeRoom, Ranker
from gpuherd.placement.capacity import NodeCapacity, free_capacity
from gpuherd.placement.fit import place_on_best
from gpuherd.placement.gas_labels import GasNodePolicy
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.placement.requests import PodGpuRequest
from gpuherd.vendors import resources

RESOURCE = "nvidia.com/gpu"
GPU_MEMORY = 40 * GIB  # the trace gives shares in thousandths, and so all GPUs are alike
MAX_SHARES = 20  # as many as of the trace's smallest
_MIB = 2**20


def limits_of(pod: PodShape) -> dict[str, str]:
    """Returns a container's resources in a fractional pool."""
    limits = {RESOURCE: str(pod.gpus)} if pod.gpus else {}
    if pod.gpus and pod.each < WHOLE:
        limits |= {resources.MEMORY: str(memory_of(pod)), resources.MILLICORES: str(pod.each)}
    return limits


def memory_of(pod: PodShape) -> int:
    return GPU_MEMORY * pod.each // WHOLE


class Gpuherd:
    """Takes the node with the best score, and one at random where several have it, as the scheduler does."""

    def __init__(self, cluster: Cluster, _: Mix) -> None:
        self._cluster = cluster
        self._ranker = Ranker()
        self._rng = random.Random(0)
        self._uids = map(str, count())
        self._names = list(map(str, range(len(cluster.nodes))))
        self._held: list[list[GpuReservations]] = [[] for _ in cluster.nodes]
        self._unscored = [HostAmounts()] * len(cluster.nodes)
        self._scores_other_pods = False
        self._capacities: dict[int, NodeCapacity] = {}
        for node in range(len(cluster.nodes)):
            self._update(node)

    def choose(self, pod: PodShape, fitting: Integers) -> Place | None:
        request, demand = _parsed(pod)
        if pod.gpus:
            self._ranker.observe(next(self._uids), RESOURCE, demand)
        if not (names := [self._names[node] for node in fitting.tolist()]):
            return None
        costs = self._ranker.costs(demand, RESOURCE, names)
        if not pod.gpus:
            self._scores_other_pods = True
            return Place(int(self._rng.choice(list(scores.for_other_pod(names, costs)) or names)), ())
        name = next(iter(scores.for_gpu_pod(names, costs, yielding=False)))
        best = self._ranker.best_gpus(demand, RESOURCE, name)
        if isinstance(placement := place_on_best(request, self._capacities[int(name)], best), str):
            raise SystemExit(f"gpuherd refuses {pod}: {placement}.")
        return Place(int(name), [int(assignment.gpu) for assignment in placement["main"]])

    def changed(self, pod: PodShape, place: Place, sign: int) -> None:
        each = GpuReservation(1, memory_of(pod), pod.each, whole=pod.each == WHOLE)
        reservations, held = dict.fromkeys(map(str, place.gpus), each), self._held[place.node]
        if sign > 0:
            held.append(reservations)
        else:
            held.remove(reservations)
        if not (pod.gpus or self._scores_other_pods):
            self._unscored[place.node] = self._unscored[place.node].less(_parsed(pod)[1].host, -sign)
        self._update(place.node)

    def _update(self, node: int) -> None:
        cluster = self._cluster
        statuses = map(_status, range(cluster.nodes[node].gpus))
        capacity = free_capacity(statuses, "none", "WholeGpu", GasNodePolicy(), self._held[node])
        free = HostAmounts(int(cluster.cpu[node]), int(cluster.memory[node]) * _MIB)
        self._capacities[node] = capacity
        allocatable = HostAmounts(cluster.nodes[node].cpu, cluster.nodes[node].memory * _MIB)
        room = NodeRoom(capacity.gpus, free, allocatable, unscored=self._unscored[node])
        self._ranker.set_node(self._names[node], room)


@cache
def _status(number: int) -> GpuStatus:
    return GpuStatus(
        name=str(number),
        vendor="nvidia",
        pci_address=f"0000:1{number}:00.0",
        health="Healthy",
        memory_bytes=GPU_MEMORY,
        max_shares=MAX_SHARES,
        resource=RESOURCE,
    )


@cache
def _parsed(pod: PodShape) -> tuple[PodGpuRequest, Demand]:
    container = Container("main", resources=ContainerResources(limits={**limits_of(pod)}))
    request = parse_gpu_request(Pod(ObjectMeta("pod"), PodSpec(containers=(container,))))
    return request, of_containers(request.containers, HostAmounts(pod.cpu, pod.memory * _MIB))
