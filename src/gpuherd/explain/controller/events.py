"""Events that say why pods wait.

The reasons come from the explainer, a child process that runs while pods wait, and in a large cluster all the
time. The explainer also plans the mode changes of pools in mode Auto, and preemptions.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import msgspec

from gpuherd.apis.gpuherd.gpu_pool import GpuPool
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.core import Pod, PodSpec
from gpuherd.apis.k8s.resource import ResourceClaim
from gpuherd.autoscaling.controller.scale_up_pods import ScaleUpPodReconciler
from gpuherd.explain.controller.leaked_claims import LeakedClaimReconciler
from gpuherd.explain.controller.metrics import waiting_metrics
from gpuherd.explain.protocol import (
    Cause,
    ExplainerOptions,
    LeakedClaim,
    Message,
    ModePlan,
    PendingPodReason,
    PreemptionCheck,
    PreemptionPlan,
    ScaleUpPlan,
)
from gpuherd.kube.client import Client
from gpuherd.kube.errors import KubeError
from gpuherd.kube.events import emit_event
from gpuherd.kube.informer import Informer
from gpuherd.kube.manager import Manager
from gpuherd.modes.controller.mode_changes import ModeChangeReconciler
from gpuherd.modes.rules import PlannedChange
from gpuherd.preemption.controller.reconciler import PreemptionReconciler
from gpuherd.util.backoff import Backoff
from gpuherd.util.codec import encode
from gpuherd.util.metrics import Family
from gpuherd.util.subprocess import ChildError, python_command, stream_lines
from gpuherd.util.tasks import wait_for_event

log = logging.getLogger(__name__)

REASON = "WaitingForGpu"
SETTLE_SECONDS = 3.0  # the delay before a pod's first Event, since most pods are placed sooner
_REPEAT_SECONDS = 5.0  # the least time between two Events on one pod
EVENTS_PER_SECOND = 2
_POLL_SECONDS = 0.2
_LINGER_SECONDS = 600.0  # an idle explainer stays this long, since a new one must list the cluster again
_SILENCE_SECONDS = 300.0
LARGE_CLUSTER = 200  # nodes; from here on, a new explainer takes seconds to list the cluster
_QUIET_SECONDS = 5.0  # between two looks at how busy the leader is
_BUSY_CPU_SECONDS = 1.0  # in that time
_BUSY_BACKLOG = 50  # nodes in the leader's queues
_SECONDS_AFTER_FAILURE = 3600.0  # for which the explainer runs only if a pod waits
_NO_SPEC = PodSpec()
_LINE: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)


class _Emitted(NamedTuple):
    cause: Cause  # empty before the first Event
    times: int
    due: float  # the earliest time for the pod's next Event


class PendingPodEvents:
    """Runs the explainer while a GPU pod is pending, and emits its reasons as Events on the pods."""

    def __init__(
        self,
        pending_pods: Informer[Pod],
        leader_client: Callable[[], Client],
        login: tuple[str, str],
        on_plan: Callable[[Iterable[PlannedChange]], None],
        options: ExplainerOptions,
        *,
        preemptions: PreemptionReconciler | None,
        scale_up: ScaleUpPodReconciler | None,
        leaked_claims: LeakedClaimReconciler,
    ) -> None:
        self.has_automatic_pool = asyncio.Event()  # with nothing else to do, nothing runs before this
        self._leader_client = leader_client
        self._command = python_command("gpuherd.explain.worker", *login, encode(options).decode())
        self._scale_up = scale_up
        self._preemptions = preemptions
        self._leaked_claims = leaked_claims
        self._on_plan = on_plan
        self._explain = options.explain
        self._pods = pending_pods
        pending_pods.add_handler(self._pod_changed)
        self._emitted: dict[str, _Emitted] = {}  # by the UID of each pod that waits, the oldest first
        self._causes: dict[str, Cause] = {}  # by pod UID, the latest cause, whether emitted or not
        self._to_emit: dict[str, PendingPodReason] = {}
        self._claim_causes: dict[str, dict[str, Cause]] = {}  # by pod, and then by claim
        self._last_waited = 0.0
        self._keeps_running = False
        self._failed_at = -_SECONDS_AFTER_FAILURE
        self._may_be_needed = asyncio.Event()
        self._has_new_reasons = asyncio.Event()

    async def lead(self) -> None:
        """Watches pending pods, supervises the explainer and emits Events. Only the leader runs this."""
        if not (self._explain or self._preemptions or self._scale_up):
            await self.has_automatic_pool.wait()
        async with asyncio.TaskGroup() as tasks:
            for work in (self._pods.run(), self._supervise(), self._emit_all()):
                tasks.create_task(work)

    async def run_ahead(self, is_large: Callable[[], bool], backlog: Callable[[], int]) -> None:
        """Keeps the explainer running in a large cluster, so that a pod's Event need not wait for its lists.

        It starts once the leader has little to do: those lists would slow down its own requests.
        """
        self._keeps_running = was_quiet = False
        while self._explain:
            cpu = time.process_time()
            await asyncio.sleep(_QUIET_SECONDS)
            is_busy = time.process_time() - cpu > _BUSY_CPU_SECONDS or backlog() >= _BUSY_BACKLOG
            has_failed = time.monotonic() < self._failed_at + _SECONDS_AFTER_FAILURE
            is_wanted = is_large() and not has_failed
            is_quiet = is_wanted and not is_busy
            self._keeps_running = is_wanted and (self._keeps_running or (was_quiet and is_quiet))
            was_quiet = is_quiet
            if self._keeps_running:
                self._may_be_needed.set()

    def metrics(self) -> Iterator[Family]:
        if self._explain and self._pods.synced.is_set():
            yield from waiting_metrics(self._pods.items.values(), self._causes, datetime.now(UTC))

    def _pod_changed(self, pod: Pod) -> None:
        uid, present = pod.metadata.uid, self._pods.items.get(pod.key)
        if present and present.metadata.uid == uid:
            self._emitted.setdefault(uid, _Emitted((), 0, time.monotonic() + SETTLE_SECONDS))
            self._may_be_needed.set()
        else:
            for known in (self._emitted, self._causes, self._to_emit, self._claim_causes):
                known.pop(uid, None)

    def _is_needed(self) -> bool:
        now = time.monotonic()
        if self._keeps_running or any(each.times or each.due <= now for each in self._emitted.values()):
            self._last_waited = now
        return bool(self._last_waited) and now < self._last_waited + _LINGER_SECONDS

    async def _supervise(self) -> None:
        backoff = Backoff(first=10.0, limit=300.0)
        while True:
            while not self._is_needed():
                await wait_for_event(self._may_be_needed, _POLL_SECONDS if self._emitted else None)
            try:
                await self._listen()
                backoff.reset()
            except ChildError as error:
                log.warning(
                    "the explainer is down, so waiting pods get no Event, change of mode or preemption: %s",
                    error,
                )
                # One that runs out of memory would otherwise list the cluster again and again for no pod.
                self._keeps_running, self._last_waited, self._failed_at = False, 0.0, time.monotonic()
                self._on_plan(())
                if self._scale_up:
                    self._scale_up.apply_plan(())
                await asyncio.sleep(backoff.next())

    async def _listen(self) -> None:
        async with aclosing(stream_lines("the explainer", self._command, _SILENCE_SECONDS)) as lines:
            async for line in lines:
                if not self._is_needed():
                    return
                try:
                    message = _LINE.decode(line)
                except msgspec.DecodeError:
                    if words := line.decode(errors="replace").strip():
                        log.warning("the explainer: %s", words)
                else:
                    self._handle(message)
        raise ChildError("the explainer has ended")

    def _handle(self, message: Message) -> None:
        match message:
            case PendingPodReason():
                self._note_reason(message)
            case ModePlan():
                self._on_plan(message.changes)
            case PreemptionPlan() if self._preemptions:
                self._preemptions.propose(message.spec)
            case PreemptionCheck() if self._preemptions:
                self._preemptions.note_check(message.preemption, message.objection)
            case ScaleUpPlan() if self._scale_up:
                self._scale_up.apply_plan(message.requests)
            case LeakedClaim():
                self._leaked_claims.add(message)

    def _note_reason(self, reason: PendingPodReason) -> None:
        emitted = self._emitted.get(uid := reason.pod.uid)
        if emitted:
            self._causes[uid] = reason.cause
        if emitted and reason.cause and reason.cause != emitted.cause:
            self._to_emit[uid] = reason
            self._has_new_reasons.set()
        else:
            self._to_emit.pop(uid, None)

    async def _emit_all(self) -> None:
        """Emits the Events that are due, at a limited rate. A pod's later cause replaces any that is still
        queued.
        """
        while True:
            now = time.monotonic()
            if not (uid := next((uid for uid in self._to_emit if self._emitted[uid].due <= now), None)):
                await wait_for_event(self._has_new_reasons, _POLL_SECONDS if self._to_emit else None)
                continue
            reason, before = self._to_emit.pop(uid), self._emitted[uid]
            self._emitted[uid] = _Emitted(reason.cause, before.times + 1, now + _REPEAT_SECONDS)
            try:
                await self._emit(reason, before.times + 1)
            except KubeError as error:
                log.warning("cannot emit the Event that says why pod %s waits: %s", reason.pod.name, error)
                if uid in self._emitted:
                    self._emitted[uid] = before._replace(due=time.monotonic() + _REPEAT_SECONDS)
                    self._to_emit.setdefault(uid, reason)

    async def _emit(self, reason: PendingPodReason, times: int) -> None:
        """Emits the Event on the pod and its claims. A claim that several pods wait for gets each
        cause once.
        """
        uid, cause = reason.pod.uid, reason.cause
        already_emitted = {
            claim
            for by_claim in self._claim_causes.values()
            for claim, claim_cause in by_claim.items()
            if claim_cause == cause
        }
        claims = (
            ResourceClaim(metadata=claim) for claim in reason.claims if claim.uid not in already_emitted
        )
        for subject in (Pod(metadata=reason.pod, spec=_NO_SPEC), *claims):
            try:
                await emit_event(
                    self._leader_client(),
                    subject,
                    REASON,
                    reason.message,
                    occasion=times,
                    dedup_key=",".join(cause),
                    insist=True,
                )
            finally:
                await asyncio.sleep(1 / EVENTS_PER_SECOND)
        if uid in self._emitted:
            self._claim_causes[uid] = {claim.uid: cause for claim in reason.claims}


def setup(
    manager: Manager,
    pending_pods: Informer[Pod],
    modes: ModeChangeReconciler,
    login: tuple[str, str],
    options: ExplainerOptions,
    *,
    preemptions: PreemptionReconciler | None,
    scale_up: ScaleUpPodReconciler | None,
) -> None:
    """Registers the explainer and its metrics with the manager."""
    events = PendingPodEvents(
        pending_pods,
        manager.leader_client,
        login,
        modes.apply_plan,
        options,
        preemptions=preemptions,
        scale_up=scale_up,
        leaked_claims=LeakedClaimReconciler(manager),
    )

    def pool_changed(pool: GpuPool) -> None:
        if pool.spec.mode == "Auto":
            events.has_automatic_pool.set()

    def metrics() -> Iterator[Family]:
        if manager.elector.leading:  # a standby does not watch pending pods
            yield from events.metrics()

    def is_large() -> bool:
        """A cluster that has gpuherd only for its labels does not count."""
        nodes = manager.informer(HerdNode).items.values()
        return len(nodes) >= LARGE_CLUSTER and any(node.spec.serves and node.status.gpus for node in nodes)

    manager.informer(GpuPool).add_handler(pool_changed)
    manager.add_metrics(metrics)
    manager.add_task("explaining", events.lead, leader_only=True)
    run_ahead = partial(events.run_ahead, is_large, lambda: manager.backlog)
    manager.add_task("starting the explainer ahead", run_ahead, leader_only=True)
