"""Making the scheduler retry a refused pod once there is room for it.

The scheduler retries by itself when a pod ends. But it may ask before the extender's cache shows that, and it
knows nothing of a GPU that comes back, or of a quota that is raised. It would then wait five minutes.
"""

import asyncio
import logging
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from gpuherd.apis.k8s.core import Pod
from gpuherd.extender.controller.cache import SchedulerCache
from gpuherd.extender.controller.quotas import QuotaLedger
from gpuherd.kube.client import Client
from gpuherd.kube.errors import KubeError
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.placement.requests import InvalidGpuRequestError, PodGpuRequest
from gpuherd.util.tasks import wait_for_event

if TYPE_CHECKING:
    from gpuherd.extender.controller.fit_cache import FitCache

log = logging.getLogger(__name__)

RETRY_ANNOTATION = "gpuherd.io/retry"  # any change to a waiting pod puts it back in the scheduler's queue
_HEAD_START_SECONDS = 1.0  # seconds for the scheduler's own retry, which mostly makes the write needless
_WOKEN_AT_ONCE = 10

Refusal = tuple[PodGpuRequest, tuple[str, ...]]  # what was asked for, and the nodes that had no room for it


class UnschedulablePods:
    """Holds the pods that the extender has refused, and annotates each when a node has room for it.

    A pod is woken once for each refusal. If it is refused again, it is added again.
    """

    def __init__(
        self,
        cache: SchedulerCache,
        fits: "FitCache",
        quotas: QuotaLedger,
        leader_client: Callable[[], Client],
    ) -> None:
        self._cache = cache
        self._fits = fits
        self._quotas = quotas
        self._leader_client = leader_client
        self._queues: dict[Refusal, dict[str, Pod]] = {}  # by UID
        self._queue_of: dict[str, dict[str, Pod]] = {}
        self._incoming: dict[str, tuple[Pod, PodGpuRequest, Iterable[str]]] = {}
        self._changed: set[str] = set()
        self._wake = asyncio.Event()
        cache.listeners.append(self._node_changed)
        quotas.listeners.append(self._wake.set)

    def add(self, pod: Pod, gpu_request: PodGpuRequest, nodes: Iterable[str]) -> None:
        """Records a refusal. The indexing is left to `run`, since the scheduler is waiting for its answer."""
        self._incoming[pod.metadata.uid] = pod, gpu_request, nodes
        self._wake.set()

    def _index(self, pod: Pod, gpu_request: PodGpuRequest, nodes: Iterable[str]) -> None:
        self._remove(uid := pod.metadata.uid)
        self._queue_of[uid] = self._queues.setdefault(
            (gpu_request, tuple(sorted(map(sys.intern, nodes)))), {}
        )
        self._queue_of[uid][uid] = self._cache.current(pod) or pod

    async def run(self) -> None:
        """Wakes the refused pods as nodes change, until cancelled."""
        try:
            self._add_existing_pods()
            while True:
                await wait_for_event(self._wake, 60)
                await asyncio.sleep(_HEAD_START_SECONDS)
                while self._incoming:
                    self._index(*self._incoming.pop(next(iter(self._incoming))))
                    await asyncio.sleep(0)
                changed, self._changed = self._changed, set()
                for refusal in list(self._queues):
                    await self._wake_pods_that_fit(refusal, changed)
        finally:
            self._queues, self._queue_of, self._incoming = {}, {}, {}

    def _add_existing_pods(self) -> None:
        """Treats each unschedulable pod as refused on all nodes: the former leader's refusals are unknown."""
        nodes = sorted(self._cache.node_names)
        for pod in self._cache.unbound_pods():
            with suppress(InvalidGpuRequestError):
                if pod.unschedulable:
                    self.add(pod, self._quotas.restrict(pod, parse_gpu_request(pod)), nodes)
        for node in nodes:
            self._node_changed(node)

    def _remove(self, uid: str) -> None:
        self._queue_of.pop(uid, {}).pop(uid, None)

    def _node_changed(self, node: str) -> None:
        if self._queues or self._incoming:
            self._changed.add(node)
            self._wake.set()

    async def _wake_pods_that_fit(self, refusal: Refusal, changed: set[str]) -> None:
        (gpu_request, refused_by), queue = refusal, self._queues[refusal]
        for uid, asked in list(queue.items()):
            if not (pod := self._cache.current(asked)) or pod.spec.node_name or pod.ending:
                self._remove(uid)
        if not queue:
            del self._queues[refusal]
        changed_nodes = list(changed.intersection(refused_by))
        patch = {"metadata": {"annotations": {RETRY_ANNOTATION: datetime.now(UTC).isoformat()}}}
        for pod in sorted(queue.values(), key=lambda pod: -pod.spec.priority)[:_WOKEN_AT_ONCE]:
            # Room in a quota can come from any node, and then opens all of them.
            under_quota = gpu_request.quota_caps or self._quotas.applies_to(pod)
            if not (nodes := list(refused_by) if under_quota else changed_nodes):
                continue
            scores = self._fits.score_nodes(pod, self._quotas.restrict(pod, gpu_request), nodes)
            results = zip(nodes, scores.results, strict=True)
            if with_room := [node for node, result in results if not isinstance(result, str)]:
                self._remove(pod.metadata.uid)
                for node in with_room:  # for the pods after these, if room is left
                    self._node_changed(node)
                try:
                    await self._leader_client().merge_patch_status(pod, patch)
                except KubeError as error:
                    log.debug("cannot make the scheduler retry pod %s: %s", pod.key, error)
            await asyncio.sleep(0)
