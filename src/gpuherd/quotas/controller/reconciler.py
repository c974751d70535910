"""The leader's part: it counts each namespace's use, and lifts the gates of the pods that fit."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus
from typing import TypeVar

from gpuherd.apis.gpuherd.conditions import READY
from gpuherd.apis.gpuherd.events import QUOTA_EXCEEDED, WAITING_FOR_CLAIM
from gpuherd.apis.gpuherd.gpu_quota import (
    GATED_LABEL,
    GpuQuota,
    GpuQuotaStatus,
    QuotaReservation,
    has_quota_gate,
)
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.core import UNENDED_PODS, Node
from gpuherd.apis.k8s.core_full import Pod
from gpuherd.apis.k8s.meta import condition, set_transition_times
from gpuherd.apis.k8s.resource import DeviceClass, ResourceClaim
from gpuherd.kube.batch import for_each
from gpuherd.kube.client import Client, ListOptions
from gpuherd.kube.errors import ApiError
from gpuherd.kube.events import emit_event
from gpuherd.kube.index import Index
from gpuherd.kube.informer import RECHECK_ABSENT, Informer
from gpuherd.kube.manager import Manager
from gpuherd.quotas.controller.configuration import WebhookReconciler
from gpuherd.quotas.controller.prices import Prices
from gpuherd.quotas.gate import lifting_patch
from gpuherd.quotas.ledger import Admitted, Decision, Ledger, Pricing, Waiting
from gpuherd.quotas.reservations import RESERVATION_SECONDS, total_reserved
from gpuherd.quotas.trimming import strip_claim, strip_pod

T = TypeVar("T")

_WORKERS = 4
_SETTLE_SECONDS = 1.0  # for the last writes of the previous leader to be stored
_RETRY_SECONDS = 0.1  # while a watch is down
_NODE_DELAY_SECONDS = 0.3  # nodes change in bursts, and each change may concern every namespace


class _Namespace:
    """The leader's state of one namespace. Its watches begin with a fresh list, so they miss no admission."""

    def __init__(self, client: Client, name: str) -> None:
        self.pods = Informer(client, ListOptions(Pod, name, UNENDED_PODS), transform=strip_pod, compact=True)
        self.claims = Informer(
            client,
            ListOptions(ResourceClaim, name),
            transform=strip_claim,
            compact=True,
            recheck_absent=RECHECK_ABSENT,
        )
        self.on_node = self.pods.add_index(lambda pod: [pod.spec.node_name] if pod.spec.containers else [])
        self.ledger = Ledger()
        self.seen: set[str] = set()  # the pods and allocated claims that have come, and may have gone again
        self.reserved_since: dict[str, float] = {}
        self.lifting: set[str] = set()  # the pods whose gate may be gone, though the cache still shows it
        self.waiting: dict[str, Waiting] = {}
        self.told: set[tuple[str, tuple[str, ...]]] = set()
        self.pods.add_handler(lambda pod: self.seen.add(pod.metadata.uid))
        self.claims.add_handler(self._claim_changed)
        self.tasks: list[asyncio.Task[None]] = []

    def open_reservations(self, quotas: Sequence[GpuQuota]) -> dict[str, tuple[QuotaReservation, ...]]:
        """Returns, by quota, the reservations whose pod or allocation may still be on its way."""
        stored = {quota.name: quota.status.reservations if quota.status else () for quota in quotas}
        now = time.monotonic()
        self.reserved_since = {
            entry.uid: self.reserved_since.get(entry.uid, now)
            for entries in stored.values()
            for entry in entries
        }
        if self.reserved_since:
            self.seen.update(pod.metadata.uid for pod in self.pods.items.values())
            for claim in self.claims.items.values():
                self._claim_changed(claim)
        self.seen &= self.reserved_since.keys()
        still_open = {
            uid
            for uid, since in self.reserved_since.items()
            if uid not in self.seen and now < since + RESERVATION_SECONDS
        }
        return {
            name: tuple(entry for entry in entries if entry.uid in still_open)
            for name, entries in stored.items()
        }

    def stop(self) -> None:
        for task in self.tasks:
            task.cancel()

    def _claim_changed(self, claim: ResourceClaim) -> None:
        if claim.status.allocation:
            self.seen.add(claim.metadata.uid)


class QuotaReconciler:
    """Reconciles one namespace at a time, so that each pod is decided with all earlier ones counted."""

    def __init__(
        self,
        manager: Manager,
        watch_client: Client,
        quotas: Index[GpuQuota],
        prices: Prices,
        webhooks: WebhookReconciler,
    ) -> None:
        self._watch_client = watch_client
        self._leader_client = manager.leader_client
        self._quotas = quotas
        self._prices = prices
        self._webhooks = webhooks
        self._namespaces: dict[str, _Namespace] = {}
        self._fleet_version = 0
        self._settled = asyncio.Event()
        self._queue = manager.add_reconciler(
            "quotas of", self._reconcile, workers=_WORKERS, after=self._settled
        )
        self._events = manager.add_reconciler("quotas' Events in", self._tell)
        # This finds the pods whose namespace has lost its last quota, even while no controller was running.
        gated = Informer(
            manager.client, ListOptions(Pod, labels=GATED_LABEL), transform=strip_pod, compact=True
        )
        self._gated = manager.add_informer(gated).add_index(lambda pod: [pod.metadata.namespace])
        self._gated.add_handler(self._queue.add)
        quotas.add_handler(self._queue.add)
        webhooks.on_change = self._queue.add
        manager.informer(Node).add_handler(self._node_changed)
        manager.informer(HerdNode).add_handler(self._node_changed)
        manager.informer(DeviceClass).add_handler(self._class_changed)
        manager.add_task("watching the namespaces with quotas", self._lead, leader_only=True)

    async def _lead(self) -> None:
        try:
            if self._quotas.values:
                await asyncio.sleep(_SETTLE_SECONDS)
            self._settled.set()
            for name in self._quotas.values:
                self._queue.add(name)
            await asyncio.Event().wait()
        finally:
            self._settled.clear()
            while self._namespaces:
                self._namespaces.popitem()[1].stop()

    def _node_changed(self, node: Node | HerdNode) -> None:
        if not self._namespaces:
            return
        before, self._fleet_version = self._fleet_version, self._prices.fleet.version()
        for name, namespace in self._namespaces.items():
            may_report_pods = isinstance(node, HerdNode) and node.name in namespace.on_node.values
            if may_report_pods or before != self._fleet_version:
                self._queue.add_after(name, _NODE_DELAY_SECONDS)

    def _class_changed(self, _: DeviceClass) -> None:
        for name in self._namespaces:
            self._queue.add(name)

    async def _reconcile(self, name: str) -> None:
        if name not in self._quotas.values:
            await self._release(name)
            return
        namespace = self._namespaces.get(name) or self._watch(name)
        if not (namespace.pods.watching and namespace.claims.watching):
            self._queue.add_after(name, _RETRY_SECONDS)
            return
        quotas, reservations, decision = await self._prices.apply(partial(self._decide, name, namespace))
        # The status comes first. Its write fails if another replica has reserved room meanwhile.
        for quota in quotas:
            await self._write_status(quota, decision, reservations[quota.name])
        namespace.lifting = {admitted.pod.metadata.uid for admitted in decision.admitted}
        namespace.waiting = {waiting.pod.metadata.uid: waiting for waiting in decision.waiting}
        self._events.add(name)
        if any(reservations.values()):
            self._queue.add_after(name, RESERVATION_SECONDS / 10)
        await _try_each(decision.admitted, partial(self._lift, namespace))

    def _decide(
        self, name: str, namespace: _Namespace, pricing: Pricing
    ) -> tuple[list[GpuQuota], dict[str, tuple[QuotaReservation, ...]], Decision]:
        quotas = self._quotas.get(name)
        reservations = namespace.open_reservations(quotas)
        reserved = {quota: total_reserved(entries) for quota, entries in reservations.items()}
        pods, claims = namespace.pods.items.values(), namespace.claims.items
        return (
            quotas,
            reservations,
            namespace.ledger.decide(quotas, pods, claims, pricing, reserved, namespace.lifting),
        )

    def _watch(self, name: str) -> _Namespace:
        namespace = self._namespaces[name] = _Namespace(self._watch_client, name)
        for informer in (namespace.pods, namespace.claims):
            informer.add_handler(lambda _: self._queue.add(name))
            namespace.tasks.append(asyncio.create_task(informer.run()))
        return namespace

    async def _release(self, name: str) -> None:
        """Lets the pods of a namespace with no quota go."""
        if namespace := self._namespaces.pop(name, None):
            namespace.stop()

        async def lift(pod: Pod) -> None:
            await self._leader_client().merge_patch(pod, lifting_patch(pod), unchanged=True)

        await _try_each((pod for pod in self._gated.get(name) if has_quota_gate(pod.spec)), lift)

    async def _lift(self, namespace: _Namespace, admitted: Admitted) -> None:
        patch = lifting_patch(admitted.pod, admitted.annotation)
        namespace.pods.store_write(
            await self._leader_client().merge_patch(admitted.pod, patch, unchanged=True)
        )

    async def _write_status(
        self, quota: GpuQuota, decision: Decision, reservations: tuple[QuotaReservation, ...]
    ) -> None:
        problem = self._webhooks.problem(quota.metadata.namespace)
        ready = condition(READY, not problem, "NotEnforced" if problem else "Enforced", problem)
        before = quota.status.conditions if quota.status else ()
        status = GpuQuotaStatus(
            used=decision.used[quota.name].stored,
            observed_generation=quota.metadata.generation,
            waiting_pods=sum(quota.name in waiting.quotas for waiting in decision.waiting),
            reservations=reservations,
            conditions=set_transition_times([ready], before, datetime.now(UTC)),
        )
        if status != quota.status:
            self._quotas.informer.store_write(
                await self._leader_client().json_patch(quota, {"/status": status})
            )

    async def _tell(self, name: str) -> None:
        """Gives each waiting pod one Event for each cause. This has its own queue, so it delays no pod."""
        if not (namespace := self._namespaces.get(name)):
            return
        namespace.told = {entry for entry in namespace.told if entry[0] in namespace.waiting}
        for uid in list(namespace.waiting):
            if (waiting := namespace.waiting.get(uid)) and (uid, waiting.quotas) not in namespace.told:
                await emit_event(
                    self._leader_client(),
                    waiting.pod,
                    QUOTA_EXCEEDED if waiting.quotas else WAITING_FOR_CLAIM,
                    f"The pod waits, since {waiting.message}",
                    dedup_key=f"quotas {waiting.quotas}",
                    insist=True,
                )
                namespace.told.add((uid, waiting.quotas))


async def _try_each(pods: Iterable[T], lift: Callable[[T], Awaitable[None]]) -> None:
    """Tries every pod before it raises a refusal, since a site's policy may forbid patches of some pods."""
    refusals: list[ApiError] = []

    async def attempt(pod: T) -> None:
        try:
            await lift(pod)
        except ApiError as error:
            if error.is_conflict_or_gone or error.code == HTTPStatus.TOO_MANY_REQUESTS:
                raise
            refusals.append(error)

    await for_each(pods, attempt)
    if refusals:
        raise refusals[0]
