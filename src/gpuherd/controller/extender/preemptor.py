"""Preempting for a pod that no single GPU has room for.

The scheduler sees only a node's totals. Where those suffice it finds no victims, and asks no extender.
"""

import asyncio
from collections.abc import Callable, Sequence

from gpuherd.controller.books import Books
from gpuherd.controller.events import tell
from gpuherd.controller.queue import WorkQueue
from gpuherd.kube.client import Client
from gpuherd.kube.errors import ApiError
from gpuherd.model.core import Pod
from gpuherd.sharing.books import Holder
from gpuherd.sharing.demand import DemandError, demand_of
from gpuherd.sharing.preemption import Plan, plan_preemption

_HEAD_START = 1.0  # the scheduler's, which may be preempting for the pod on another node
_PLANS_COMPARED = 100
_ATTEMPTS = 10
_TIME_TO_ARRIVE = 60.0  # after the victims' grace


class Preemptor:
    def __init__(self, books: Books, writer: Callable[[], Client]) -> None:
        self.queue = WorkQueue("preempting for pod", self._preempt)
        self._books = books
        self._writer = writer
        self._refused: dict[str, tuple[Pod, Sequence[str]]] = {}

    def consider(self, pod: Pod, nodes: Sequence[str]) -> None:
        """`nodes` have passed all the scheduler's other filters."""
        if pod.spec.preemption_policy != "Never" and self._books.holds_any_below(pod.spec.priority):
            self._refused[pod.key] = pod, nodes
            asyncio.get_running_loop().call_later(_HEAD_START, self.queue.add, pod.key)

    async def _preempt(self, key: str) -> None:
        if (entry := self._refused.get(key)) is None:
            return
        asked, nodes = entry
        spared: set[str] = set()
        for _ in range(_ATTEMPTS):
            if not (found := await self._best_plan(asked, nodes, spared)):
                break
            pod, node, plan = found
            if blocked := [victim for victim in plan.victims if not await self._may_evict(victim)]:
                spared.update(victim.metadata.uid for victim in blocked)
            elif self._still_waiting(pod):
                await self._carry_out(pod, node, plan)
                break
        if self._refused.get(key) is entry:
            del self._refused[key]

    def _still_waiting(self, asked: Pod) -> Pod | None:
        """The pod as the API has it, since a caller's word is no reason to evict."""
        books, pod = self._books, self._books.current(asked)
        if not pod or pod.spec.node_name or pod.ending or pod.spec.preemption_policy == "Never":
            return None
        if any(pod.metadata.uid in held for held in books.binding.by_node.values()):
            return None
        being_cleared = any(other.ending for other in books.pods_on(pod.status.nominated_node_name))
        return pod if books.pods.in_touch and not being_cleared else None

    async def _best_plan(
        self, asked: Pod, nodes: Sequence[str], spared: set[str]
    ) -> tuple[Pod, str, Plan] | None:
        if not (pod := self._still_waiting(asked)):
            return None
        try:
            demand = demand_of(pod)
        except DemandError:
            return None
        books, plans = self._books, {}
        # Where room is already being made, no more victims are needed.
        for node in sorted(nodes, key=lambda node: pod.metadata.uid not in books.nominated.on(node)):
            weaker = any(other.spec.priority < pod.spec.priority for other in books.pods_on(node))
            if (
                not (weaker or pod.metadata.uid in books.nominated.on(node))
                or books.refusal(node, demand) is not None
            ):
                continue
            if plan := plan_preemption(pod, demand, books.ledger(node, pod), spared=spared):
                plans[node] = plan
                if not plan.victims or len(plans) == _PLANS_COMPARED:
                    break
            await asyncio.sleep(0)
        best = min(plans, key=lambda node: plans[node].cost, default=None)
        return (pod, best, plans[best]) if best else None

    async def _may_evict(self, victim: Pod) -> bool:
        """Ask first, so that no pod is evicted in vain because a disruption budget protects another."""
        try:
            await self._writer().evict(victim, dry_run=True)
        except ApiError:
            return False
        return True

    async def _carry_out(self, pod: Pod, node: str, plan: Plan) -> None:
        leaving = [*plan.victims, *(other for other in self._books.pods_on(node) if other.ending)]
        grace = max((other.spec.termination_grace_period_seconds for other in leaving), default=0)
        self._books.nominated.drop(pod.metadata.uid)
        self._books.nominated.make(node, Holder.of(pod, plan.placement), min(grace, 3600) + _TIME_TO_ARRIVE)
        for victim in plan.victims:
            await self._writer().evict(victim)
            # The victim's owner may have no right to know the other pod's name.
            message = (
                f"preempted by pod {pod.metadata.uid}, which has a higher priority, for a GPU of node {node}"
            )
            await tell(self._writer(), victim, "Preempted", message)
        if plan.victims:
            message = f"preempting {len(plan.victims)} pod(s) of lower priority for a GPU of node {node}"
            await tell(self._writer(), pod, "Preempting", message, warning=False)
