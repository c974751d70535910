"""Preempting for a pod that no single GPU has room for.

The scheduler sees only a node's totals. Where the totals fall short, the scheduler proposes victims, and the
extender amends them. Where the totals suffice, the scheduler finds no victims and asks no extender, so
gpuherd evicts pods itself.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gpuherd.apis.k8s.core import Pod
from gpuherd.extender.controller.cache import SchedulerCache
from gpuherd.extender.controller.quotas import QuotaLedger
from gpuherd.extender.protocol import PreemptArgs, PreemptResult, Victim, Victims
from gpuherd.kube.client import Client
from gpuherd.kube.errors import KubeError
from gpuherd.kube.events import emit_event
from gpuherd.kube.eviction import evict_pod
from gpuherd.kube.workqueue import WorkQueue
from gpuherd.placement.node_allocations import PASS, PLACE
from gpuherd.placement.preemption import PreemptionPlan, plan_preemption
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.placement.requests import InvalidGpuRequestError, PodGpuRequest

if TYPE_CHECKING:
    from gpuherd.extender.controller.fit_cache import FitCache

_HEAD_START = 1.0  # seconds for the scheduler, which may be preempting for the pod on another node
_PLANNING = 1.0  # seconds, after which the best plan so far will do
_AMENDMENTS_CHECKED = 3
_ATTEMPTS = 10
_LEFT_ALONE = 600.0
_TIME_TO_ARRIVE = 60.0  # after the victims' grace


@dataclass
class _Case:
    pod: Pod
    nodes: list[str]
    spared: set[str] = field(default_factory=set)  # the UIDs that a disruption budget protects


class Preemptor:
    """Amends the scheduler's preemptions, and preempts by itself where the scheduler will not."""

    def __init__(
        self,
        client: Client,
        cache: SchedulerCache,
        fits: "FitCache",
        quotas: QuotaLedger,
        leader_client: Callable[[], Client],
    ) -> None:
        self.queue = WorkQueue("preempting for pod", self._preempt)
        self._client = client
        self._cache = cache
        self._fits = fits
        self._quotas = quotas
        self._leader_client = leader_client
        self._cases: dict[str, _Case] = {}
        self._refusals: dict[str, float] = {}  # by node: until when no preemption is tried there
        cache.on_nomination = self._reserve

    async def adjust_victims(self, args: PreemptArgs) -> PreemptResult:
        """Answers the preempt call: replaces the proposed GPU pods with pods that clear a GPU.

        A node on which no such pods are found is dropped.

        If the pod then still lacks something else, the scheduler preempts again.
        """
        if (gpu_request := self._gpu_request_or_none(args.pod)) is None:
            return PreemptResult({})
        cache, kept = self._cache, dict[str, Victims]()
        amended: dict[str, tuple[PreemptionPlan, set[str], set[str]]] = {}
        deadline = time.monotonic() + _PLANNING
        for node, victims in args.proposals.items():
            await asyncio.sleep(0)
            extension = 0.0 if kept or amended else _PLANNING  # to find at least one node
            if time.monotonic() > deadline + extension:
                break
            if (decision := cache.decision(node, gpu_request)) is not PLACE:
                kept |= {node: victims} if decision is PASS else {}
                continue
            proposed, allocations = (
                {victim.uid for victim in victims.pods or ()},
                cache.allocations(node, args.pod),
            )
            plan = plan_preemption(args.pod, gpu_request, allocations, willing=proposed)
            if plan and proposed.issuperset(pod.metadata.uid for pod in plan.victims):
                kept[node] = victims
            elif plan:
                amended[node] = plan, proposed, proposed - {pod.pod.metadata.uid for pod in allocations.pods}
        # The scheduler has weighed disruption budgets for its own victims only.
        for node in sorted(amended, key=lambda node: amended[node][0].cost)[:_AMENDMENTS_CHECKED]:
            plan, proposed, without_gpu = amended[node]
            if all([await self._may_evict(pod) for pod in plan.victims if pod.metadata.uid not in proposed]):
                uids = sorted({*without_gpu, *(pod.metadata.uid for pod in plan.victims)})
                kept[node] = Victims(list(map(Victim, uids)), args.proposals[node].budget_violations)
        return PreemptResult(kept)

    def enqueue(self, pod: Pod, nodes: list[str]) -> None:
        """Schedules preemption for a pod, if it may preempt and a pod of lower priority exists.

        `nodes` have passed all the scheduler's other filters, and none has passed the extender's.
        """
        if pod.spec.preemption_policy != "Never" and self._cache.holds_any_below(pod.spec.priority):
            self._cases[pod.key] = _Case(pod, nodes)
            asyncio.get_running_loop().call_later(_HEAD_START, self.queue.add, pod.key)

    def cancel(self, pod: Pod) -> None:
        self._cases.pop(pod.key, None)

    def _reserve(self, pod: Pod) -> None:
        """Reserves GPUs for a pod that the scheduler has nominated. The scheduler reserves only totals."""
        node, gpu_request = pod.status.nominated_node_name, self._gpu_request_or_none(pod)
        if (
            not gpu_request
            or self._cache.decision(node, gpu_request) is not PLACE
            or pod.metadata.uid in self._cache.nominated.on(node)
        ):
            return
        if plan := plan_preemption(pod, gpu_request, self._cache.allocations(node, pod)):
            self._nominate(pod, node, plan)

    async def _preempt(self, key: str) -> None:
        if (case := self._cases.get(key)) is None:
            return
        for _ in range(_ATTEMPTS):
            if not (best := await self._best_plan(case)):
                break
            node, plan = best
            if blocked := [victim for victim in plan.victims if not await self._may_evict(victim)]:
                case.spared.update(victim.metadata.uid for victim in blocked)
            elif self._cases.get(key) is case and (waiting := self._still_unschedulable(case)):
                await self._carry_out(waiting[0], node, plan)
                break
        if self._cases.get(key) is case:
            del self._cases[key]

    def _still_unschedulable(self, case: _Case) -> tuple[Pod, PodGpuRequest] | None:
        """Returns the pod and its request if it still needs preemption, and otherwise None.

        The pod comes from the cache, since what a caller has sent is no reason to evict.
        """
        cache, pod = self._cache, self._cache.current(case.pod)
        if not pod or pod.spec.node_name or pod.ending or pod.spec.preemption_policy == "Never":
            return None
        if not cache.pods.connected or any(
            pod.metadata.uid in held for held in cache.binding.by_node.values()
        ):
            return None
        nominated = pod.status.nominated_node_name
        if not (gpu_request := self._gpu_request_or_none(pod)) or cache.has_ending_pods(nominated):
            return None
        nodes = [*case.nodes, nominated] if nominated else list(case.nodes)
        verdicts = self._fits.score_nodes(pod, gpu_request, nodes).results
        return None if int in map(type, verdicts) else (pod, gpu_request)

    async def _best_plan(self, case: _Case) -> tuple[str, PreemptionPlan] | None:
        if not (waiting := self._still_unschedulable(case)):
            return None
        (pod, gpu_request), cache, plans = waiting, self._cache, {}
        now = time.monotonic()
        self._refusals = {node: until for node, until in self._refusals.items() if until > now}
        # Where pods are ending anyway, no victim may be needed.
        for node in sorted(case.nodes, key=cache.has_ending_pods, reverse=True):
            await asyncio.sleep(0)
            movable = any(
                other.ending or other.spec.priority < pod.spec.priority for other in cache.pods_on(node)
            )
            if not movable or node in self._refusals or cache.decision(node, gpu_request) is not PLACE:
                continue
            if plan := plan_preemption(pod, gpu_request, cache.allocations(node, pod), spared=case.spared):
                plans[node] = plan
            if plans and (time.monotonic() > now + _PLANNING or (plan and not plan.victims)):
                break
        return min(plans.items(), key=lambda entry: entry[1].cost, default=None)

    async def _may_evict(self, victim: Pod) -> bool:
        """Returns whether a dry run of the eviction succeeds.

        Asking first means that no pod is evicted in vain because a disruption budget protects another.
        """
        try:
            return (await evict_pod(self._client, victim, dry_run=True)).evicted
        except KubeError:
            return False

    def _nominate(self, pod: Pod, node: str, plan: PreemptionPlan) -> None:
        leaving = [*plan.victims, *(other for other in self._cache.pods_on(node) if other.ending)]
        grace = max((other.spec.termination_grace_period_seconds for other in leaving), default=0)
        self._cache.nominated.forget(pod.metadata.uid)
        self._cache.nominated.assume(node, plan.allocation, min(grace, 3600) + _TIME_TO_ARRIVE)

    async def _carry_out(self, pod: Pod, node: str, plan: PreemptionPlan) -> None:
        self._nominate(pod, node, plan)
        # A victim's owner may have no right to know the other pod's name.
        cause = f"preempted by pod {pod.metadata.uid}, which has a higher priority, for a GPU of node {node}"
        for victim in plan.victims:
            result = await evict_pod(self._leader_client(), victim)
            if not result.evicted:  # a budget allowed each of its pods to go, but not all of them
                self._cache.nominated.forget(pod.metadata.uid)
                self._refusals[node] = time.monotonic() + _LEFT_ALONE
                result.raise_if_refused()
            await emit_event(self._leader_client(), victim, "Preempted", cause)
        if plan.victims:
            message = f"preempting {len(plan.victims)} pod(s) of lower priority for a GPU of node {node}"
            await emit_event(self._leader_client(), pod, "Preempting", message, warning=False)

    def _gpu_request_or_none(self, pod: Pod) -> PodGpuRequest | None:
        """Returns the pod's request within its quotas, so that no victim goes for a pod that must wait."""
        try:
            return self._quotas.restrict(pod, parse_gpu_request(pod), with_nominees=True)
        except InvalidGpuRequestError:
            return None
