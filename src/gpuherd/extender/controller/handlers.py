"""The handlers of the extender's filter, prioritize and bind calls."""

import asyncio
import logging
import time
from itertools import filterfalse
from typing import TYPE_CHECKING, NamedTuple, cast

from gpuherd.apis.k8s.core import Pod
from gpuherd.apis.k8s.meta import ApiObject
from gpuherd.extender.controller.cache import SchedulerCache
from gpuherd.extender.controller.metrics import BindRefusal, ExtenderMetrics, FilterRefusal
from gpuherd.extender.controller.preemptor import Preemptor
from gpuherd.extender.controller.quotas import QuotaLedger
from gpuherd.extender.controller.requeue import UnschedulablePods
from gpuherd.extender.protocol import BindArgs, BindResult, FilterArgs, FilterResult, HostPriority, NodeList
from gpuherd.kube.errors import ApiError, KubeError
from gpuherd.kube.manager import Manager
from gpuherd.placement.annotations import annotations_for
from gpuherd.placement.fit import FitResult, place_on_best
from gpuherd.placement.node_allocations import PASS, PodAllocation, Reject
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.placement.requests import InvalidGpuRequestError, MalformedPodError, PodGpuRequest
from gpuherd.util.codec import decode
from gpuherd.util.errors import HerdError

if TYPE_CHECKING:
    from gpuherd.extender.controller.fit_cache import FitCache
    from gpuherd.extender.controller.scorer import Scorer

log = logging.getLogger(__name__)

_HANDOVER_SECONDS = 1.0  # seconds for the former leader's last binds to arrive through our watch
_ASSUME_SECONDS = 300.0
_LONG_LIST = 100


class _Evaluation(NamedTuple):
    nodes: list[str]
    results: list[FitResult]
    out_of_time: bool
    gpu_request: PodGpuRequest | None  # None if the pod's request is invalid

    @property
    def refusal(self) -> FilterRefusal:
        """The metric's reason for a filter call that passes no node."""
        if self.gpu_request is None:
            return "InvalidRequest"
        return "OutOfTime" if self.out_of_time else "NoRoom"


class _RefusedError(HerdError):
    def __init__(self, reason: BindRefusal, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Extender:
    """Answers kube-scheduler's calls from the scheduler cache, and binds pods with their placements."""

    def __init__(
        self,
        manager: Manager,
        cache: SchedulerCache,
        fits: "FitCache",
        quotas: QuotaLedger,
        scorer: "Scorer",
        metrics: ExtenderMetrics,
    ) -> None:
        client, leader_client = manager.client, manager.leader_client
        self.metrics = metrics
        self._scorer = scorer
        self.unschedulable = UnschedulablePods(cache, fits, quotas, leader_client)
        self.preemptor = Preemptor(client, cache, fits, quotas, leader_client)
        self._client = client
        self._cache = cache
        self._fits = fits
        self._quotas = quotas
        self._leader_client = leader_client
        self._may_bind = asyncio.Event()

    async def lead(self) -> None:
        """Enables binds, and runs requeueing and preemption, while this replica is the leader."""
        try:
            await asyncio.sleep(_HANDOVER_SECONDS)
            self._may_bind.set()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.unschedulable.run())
                tasks.create_task(self.preemptor.queue.work())
        finally:
            self._may_bind.clear()

    def filter(self, args: FilterArgs) -> FilterResult:
        """Passes every node on which the pod fits, so that the scheduler's own preferences still apply.

        If no node passes, the leader queues the pod for a later retry and for preemption.
        """
        nodes, results, _, gpu_request = evaluation = self._evaluate(args)
        result_types = set(map(type, results))
        if str not in result_types:
            failed, passed = {}, nodes
        elif int not in result_types:
            failed, passed = dict(zip(nodes, cast(list[str], results), strict=True)), []
        else:
            failed = {
                node: reason for node, reason in zip(nodes, results, strict=True) if type(reason) is str
            }
            passed = list(filterfalse(failed.__contains__, nodes))
        if failed and not passed:
            self.metrics.refuse_filter(evaluation.refusal)
        if gpu_request and failed and not passed and self._may_bind.is_set():
            self.unschedulable.add(args.pod, gpu_request, nodes)
            self.preemptor.enqueue(args.pod, nodes)
        elif passed:
            self.preemptor.cancel(args.pod)
        if args.node_names is None and args.nodes:
            items = zip(nodes, args.nodes.items or (), strict=True)
            return FilterResult(
                nodes=NodeList([raw for node, raw in items if node not in failed]), failed_nodes=failed
            )
        return FilterResult(node_names=passed, failed_nodes=failed)

    async def prioritize(self, args: FilterArgs) -> list[HostPriority]:
        """Returns the nodes' scores for any pod, whether it has extended resources, claims or no GPU."""
        nodes, gpu_request = _node_names(args), self._request_of(args.pod)
        scores = (
            {} if isinstance(gpu_request, str) else await self._scorer.scores(args.pod, gpu_request, nodes)
        )
        # An omitted node scores 0, and the scheduler reads a long list slowly.
        listed = scores if len(nodes) > _LONG_LIST else nodes
        return [HostPriority(node, scores.get(node, 0)) for node in listed]

    async def bind(self, args: BindArgs) -> BindResult:
        """Chooses the pod's GPUs and binds the pod. A failure is returned in the result, not raised."""
        try:
            await self._bind(args)
        except HerdError as error:
            log.info("not binding pod %s/%s to %s: %s", args.pod_namespace, args.pod_name, args.node, error)
            self.metrics.refuse_bind(_reason(error))
            return BindResult(str(error))
        return BindResult()

    def _evaluate(self, args: FilterArgs) -> _Evaluation:
        nodes, gpu_request = _node_names(args), self._request_of(args.pod)
        if isinstance(gpu_request, str):
            return _Evaluation(nodes, [gpu_request] * len(nodes), False, None)
        return _Evaluation(nodes, *self._fits.score_nodes(args.pod, gpu_request, nodes), gpu_request)

    def _request_of(self, pod: Pod) -> PodGpuRequest | str:
        """Returns the pod's request, or why it is invalid."""
        try:
            return self._quotas.restrict(pod, parse_gpu_request(pod))
        except MalformedPodError:
            raise
        except InvalidGpuRequestError as error:
            return str(error)

    async def _bind(self, args: BindArgs) -> None:
        """Places and binds the pod.

        Nothing is awaited between finding room and reserving it, so no other bind can take the same room,
        on a GPU or in a quota.
        """
        cache, node, uid = self._cache, args.node, args.pod_uid
        if not self._may_bind.is_set():
            await asyncio.sleep(_HANDOVER_SECONDS)
        pod = cache.pods.items.get(f"{args.pod_namespace}/{args.pod_name}")
        if not (pod and pod.metadata.uid == uid):
            pod = await self._client.get(Pod, args.pod_name, args.pod_namespace)
            pod = cache.current(pod) or pod
        if pod.metadata.uid != uid:
            raise _RefusedError("PodChanged", "the pod was deleted, and a new pod has its name")
        if pod.spec.node_name:
            if pod.spec.node_name == node:
                return  # the answer to an earlier call was lost
            raise _RefusedError("PodChanged", f"the pod is already bound to node {pod.spec.node_name}")
        gpu_request = self._quotas.restrict(pod, parse_gpu_request(pod))
        decision = cache.decision(node, gpu_request)
        if isinstance(decision, Reject):
            raise _RefusedError("NoRoom", decision.reason)
        if decision is PASS:
            await self._leader_client().bind(pod, node, {})
            return
        if not (self._may_bind.is_set() and cache.pods.connected):
            raise _RefusedError("OutOfDate", "gpuherd's view of the cluster's pods may be out of date")
        leader_client = self._leader_client()
        capacity = self._fits.capacity(node, pod)
        earlier = cache.binding.on(node).get(uid)
        # An earlier write that got no answer may yet land, so a retry must use the same placement.
        placement = (
            earlier.placement
            if earlier
            else place_on_best(gpu_request, capacity, self._scorer.best_gpus(pod, gpu_request, node))
        )
        if isinstance(placement, str):
            raise _RefusedError("NoRoom", placement)
        cache.nominated.forget(uid)
        gpus = [gpu.status for gpu in capacity.gpus]
        cache.binding.assume(node, PodAllocation.of(pod, placement, gpus), _ASSUME_SECONDS)
        try:
            await leader_client.bind(pod, node, annotations_for(pod, placement, gpus, time.time_ns()))
        except ApiError as error:
            if error.code < 500 and not earlier:
                cache.binding.forget(uid, node)
            raise


def _node_names(args: FilterArgs) -> list[str]:
    if args.node_names is not None:
        return args.node_names
    return [decode(raw, ApiObject).name for raw in (args.nodes.items if args.nodes else None) or ()]


def _reason(error: HerdError) -> BindRefusal:
    if isinstance(error, _RefusedError):
        return error.reason
    return "RequestFailed" if isinstance(error, KubeError) else "InvalidRequest"
