"""Having the scheduler try a refused pod again, once there is room for it.

It does so by itself when a pod ends. But it may ask before we have heard of that, and it knows
nothing of a GPU that comes back. It would then wait five minutes.
"""

import asyncio
import logging
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gpuherd.controller.books import Books
from gpuherd.kube.client import Client
from gpuherd.kube.errors import KubeError
from gpuherd.model.core import Pod
from gpuherd.sharing.demand import Demand, DemandError, demand_of
from gpuherd.support.tasks import wait_for_event

log = logging.getLogger(__name__)

RETRY_ANNOTATION = "gpuherd.io/retry"  # any change to a waiting pod puts it back in the scheduler's queue
_HEAD_START = 1.0  # the scheduler's, which mostly makes the write needless
_WOKEN_AT_ONCE = 10  # their binds are events too, and wake the rest


@dataclass
class _Queue:
    pods: dict[str, Pod] = field(default_factory=dict)  # by UID
    refused_by: set[str] = field(default_factory=set)


class Waiting:
    def __init__(self, books: Books, writer: Callable[[], Client]) -> None:
        self._books = books
        self._writer = writer
        self._queues: dict[Demand, _Queue] = {}
        self._changed: set[str] = set()
        self._wake = asyncio.Event()
        books.listeners.append(self._node_changed)

    def add(self, pod: Pod, demand: Demand, nodes: Iterable[str]) -> None:
        queue = self._queues.setdefault(demand, _Queue())
        queue.pods[pod.metadata.uid] = self._books.current(pod) or pod
        queue.refused_by.update(map(sys.intern, nodes))

    async def run(self) -> None:
        try:
            self._inherit()
            while True:
                await wait_for_event(self._wake, 60)
                await asyncio.sleep(_HEAD_START)
                changed, self._changed = self._changed, set()
                for demand, queue in list(self._queues.items()):
                    await self._review(demand, queue, changed)
        finally:
            self._queues.clear()

    def _inherit(self) -> None:
        """What the former leader has refused is not known, so any node may have."""
        nodes = self._books.node_names
        for pod in self._books.pods.items.values():
            with suppress(DemandError):
                if not pod.spec.node_name and pod.unschedulable:
                    self.add(pod, demand_of(pod), nodes)
        for node in nodes:
            self._node_changed(node)

    def _node_changed(self, node: str) -> None:
        if self._queues:
            self._changed.add(node)
            self._wake.set()

    async def _review(self, demand: Demand, queue: _Queue, changed: set[str]) -> None:
        current = filter(None, map(self._books.current, queue.pods.values()))
        queue.pods = {pod.metadata.uid: pod for pod in current if not (pod.spec.node_name or pod.ending)}
        if not queue.pods:
            del self._queues[demand]
            return
        pods = sorted(queue.pods.values(), key=lambda pod: -pod.spec.priority)[:_WOKEN_AT_ONCE]
        nodes = list(queue.refused_by & changed)
        verdicts = self._books.verdicts(pods[0], demand, nodes)
        opened = {node for node, verdict in zip(nodes, verdicts, strict=True) if not isinstance(verdict, str)}
        queue.refused_by -= opened
        note = {"metadata": {"annotations": {RETRY_ANNOTATION: datetime.now(UTC).isoformat()}}}
        for pod in pods if opened else ():
            try:
                await self._writer().merge_status(pod, note)
            except KubeError as error:
                log.debug("cannot wake pod %s: %s", pod.key, error)
        await asyncio.sleep(0)
