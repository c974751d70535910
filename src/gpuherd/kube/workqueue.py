"""A work queue of keys to reconcile, like client-go's."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping

from gpuherd.kube.errors import ApiError, KubeError
from gpuherd.util.backoff import Backoff
from gpuherd.util.metrics import Family

log = logging.getLogger(__name__)


class WorkQueue:
    """Hands keys to workers that reconcile them, and retries failures with a back-off.

    A key is queued at most once, however often it is added, and no two workers process it at a time. A key
    that is added while it is being processed is handed out again afterwards.
    """

    def __init__(self, label: str, reconcile: Callable[[str], Awaitable[None]]) -> None:
        self._label = label
        self._reconcile = reconcile
        self._ready: asyncio.Queue[str] = (
            asyncio.Queue()
        )  # the keys in `_dirty` that are not in `_processing`
        self._dirty: set[str] = set()
        self._processing: set[str] = set()
        self._backoffs: dict[str, Backoff] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}

    @property
    def depth(self) -> int:
        """The number of keys that are due. A key that waits for its timer does not count."""
        return len(self._dirty)

    def add(self, key: str) -> None:
        if key not in self._dirty:
            self._dirty.add(key)
            if key not in self._processing:
                self._ready.put_nowait(key)

    def add_after(self, key: str, seconds: float) -> None:
        """Adds the key after a delay. A key has at most one timer, the earliest."""
        loop, timer = asyncio.get_running_loop(), self._timers.get(key)
        if not timer or loop.time() + seconds < timer.when():
            if timer:
                timer.cancel()
            self._timers[key] = loop.call_later(seconds, self._timer_fired, key)

    def _timer_fired(self, key: str) -> None:
        del self._timers[key]
        self.add(key)

    async def work(self) -> None:
        """Runs one worker until cancelled."""
        while True:
            key = await self._ready.get()
            self._dirty.discard(key)
            self._processing.add(key)
            try:
                await self._reconcile(key)
                self._backoffs.pop(key, None)
            except KubeError as error:
                lost_race = isinstance(error, ApiError) and error.is_conflict_or_gone
                log.log(logging.DEBUG if lost_race else logging.WARNING, "%s %s: %s", self._label, key, error)
                delay = self._backoffs.setdefault(key, Backoff()).next(error.retry_after)
                self.add_after(key, delay)
            except Exception:  # one strange object must not stop the work on the others
                log.exception("%s %s", self._label, key)
                self.add_after(key, self._backoffs.setdefault(key, Backoff()).next())
            except asyncio.CancelledError:
                self._dirty.add(key)  # unfinished, for the next time that we lead
                raise
            finally:
                self._processing.discard(key)
                if key in self._dirty:
                    self._ready.put_nowait(key)
            await asyncio.sleep(0)  # a long run of keys with nothing to do must not starve the Lease


def queue_metrics(queues: Mapping[str, WorkQueue]) -> Iterator[Family]:
    yield Family(
        "gpuherd_workqueue_depth",
        "Nodes that wait for the leader to look at them.",
        ("queue",),
        {(name,): queue.depth for name, queue in queues.items()},
    )
