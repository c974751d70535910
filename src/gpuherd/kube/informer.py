"""A cache of API objects, kept current by one list and then watches."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import aclosing
from http import HTTPStatus
from typing import Any, Generic

import msgspec

from gpuherd.apis.k8s.meta import ApiObject
from gpuherd.kube.client import PAGE_SIZE, Client, K, ListOptions, WatchEvent
from gpuherd.kube.errors import ApiError, KubeError, UnreachableError
from gpuherd.kube.index import Index
from gpuherd.kube.summaries import Summaries
from gpuherd.util.backoff import Backoff
from gpuherd.util.codec import Record, decode_stored, shallow
from gpuherd.util.compression import CompressedDict, Compressor, differing_keys
from gpuherd.util.interning import interned
from gpuherd.util.tasks import wait_for_event

log = logging.getLogger(__name__)

RECHECK_ABSENT = 300.0  # seconds between the controller's checks for a kind that is not served

# Long, so that an idle agent's two watches cost 2.3 requests an hour on average, and four at most.
WATCH_SECONDS = (2700, 3600)
# Once a watch has carried anything, the server follows with a bookmark every minute.
SILENCE_SECONDS = 90.0
# During a list, the timer for silence is reset at most this often. A reset for each object would be slow.
_TIMER_RESET_SECONDS = 0.01
_HEALTHY_SECONDS = 30.0
# How servers turn down a streamed list: the gate is off (1.31, 1.33), or etcd is too old.
_NO_STREAMING = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY, HTTPStatus.INTERNAL_SERVER_ERROR)


class _BookmarkMeta(Record, frozen=True):
    resource_version: str
    annotations: dict[str, str] = msgspec.field(default_factory=dict)


class _Bookmark(Record, frozen=True):
    metadata: _BookmarkMeta


class Informer(Generic[K]):
    """Caches the selected objects of one kind, and calls handlers when they change.

    `items` is a complete picture of some moment: a list replaces it only once the list is whole. A handler
    gets each object that was added, changed or removed; for a change, it gets the old version first.

    A `gradual` informer is the exception until it has synced: it stores and announces each object as that
    arrives. Calling the handlers for a whole cluster's pods at once would hold up the Lease for seconds.

    With `recheck_absent`, a kind that the cluster does not serve counts as empty, and is asked for again
    after about that many seconds. `transform` returns the part of an object to cache, or None to leave the
    object out. A `compact` cache spends a little time on each object to store equal values only once. With
    a `compressor` it takes far less memory still, but each read of an object decodes it.
    """

    def __init__(
        self,
        client: Client,
        list_options: ListOptions[K],
        handler: Callable[[K], None] | None = None,
        *,
        recheck_absent: float | None = None,
        transform: Callable[[K], K | None] = lambda whole: whole,
        compact: bool = False,
        compressor: Compressor[K] | None = None,
        gradual: bool = False,
        streamed: bool = True,
        page_size: int = PAGE_SIZE,
    ) -> None:
        self._compressor = compressor
        self.items = self._new_items()
        self.synced = asyncio.Event()
        self.served = True
        self.recoveries = 0  # reconnections after a failure; the server may have changed meanwhile
        self.summaries: Summaries[K, Any] | None = None  # set this before `run`
        self._client = client
        self.list_options = list_options
        # Each also gets the string that `items` has as the key, so that an index need not store another.
        self._handlers: list[Callable[[str, K], None]] = []
        if handler:
            self.add_handler(handler)
        self._part_handlers: list[tuple[Callable[[K], object], Callable[[str], None]]] = []
        self._known_keys: dict[str, str] = {}  # during a list, so that it reuses those strings too
        self._indexes: list[Index[K]] = []
        self._recheck_absent = recheck_absent
        self._transform = transform
        self._compact = compact
        self._gradual = gradual
        self._streamed = streamed
        self._page_size = page_size
        self._version = ""  # where the next watch starts; empty while a list is due
        self._failing = False
        self._watch_is_open = False
        self._catching_up = False
        self._refused = False  # whether the server has turned a request down since `catch_up` began
        self._recheck = asyncio.Event()

    def add_handler(self, handler: Callable[[K], None]) -> None:
        """Adds a handler. Handlers are called in the order of their addition, after `items` has changed."""
        self._handlers.append(lambda _, changed: handler(changed))

    def on_change_of(self, part: Callable[[K], object], handler: Callable[[str], None]) -> None:
        """Adds a handler that gets the key of each object that was added or removed, or whose `part` changed.

        It is called after the other handlers have had the change.
        """
        self._part_handlers.append((part, handler))

    def add_index(self, values_of: Callable[[K], Iterable[str]]) -> Index[K]:
        """Returns an index of the objects by some values, such as their nodes. Call this before `run`."""
        index = Index(self, values_of)
        self._indexes.append(index)
        self._handlers.append(index.update)
        return index

    @property
    def connected(self) -> bool:
        """Whether the cache has synced, and no request has failed since the server last sent data."""
        return self.synced.is_set() and not self._failing

    @property
    def watching(self) -> bool:
        """Whether a change would reach the cache now."""
        return self.synced.is_set() and (not self.served or (self._watch_is_open and bool(self._version)))

    async def run(self) -> None:
        """Lists and watches until cancelled, retrying every failure with a back-off."""
        backoff = Backoff()
        while True:
            started = time.monotonic()
            wait = 0.0
            try:
                if not self._version:
                    self._begin_list()
                if not self._version and not self._streamed:
                    await self._list()
                await self._watch()
            except KubeError as error:
                wait = self._handle(error)
            except Exception:  # a fresh list gets past an event that cannot be read
                log.exception("watching %s", self.list_options.kind.plural)
                self._version, self._failing = "", True
            if time.monotonic() - started > _HEALTHY_SECONDS:
                backoff.reset()
            await wait_for_event(self._recheck, backoff.next(wait))
            if self._catching_up:
                self._version = ""  # a resumed watch would not tell when it has delivered its backlog

    async def catch_up(self) -> None:
        """Waits until the cache is current. If the watch is down, the informer lists again at once.

        This also returns if the server refuses the list, since that may last until someone acts.
        """
        if self.watching:
            return
        self._catching_up, self._refused = True, False
        self._recheck.set()
        try:
            while not (self.watching or self._refused):  # noqa: ASYNC110 - `watching` depends on several things
                await asyncio.sleep(0.05)
        finally:
            self._catching_up = False

    def recheck(self) -> None:
        """Asks again at once for a kind that was not served."""
        if not self.served:
            self._recheck.set()

    async def recheck_now(self) -> None:
        """Asks again at once for a kind that was not served, and waits for the answer."""
        if not self.served:
            self.synced.clear()
            self._recheck.set()
            await self.synced.wait()

    def store_write(self, written: K) -> K:
        """Caches and returns the result of our own write.

        Otherwise the write could be repeated before its watch event arrives.
        """
        if self._version and int(written.metadata.resource_version) > int(self._version):
            self._store(self._kept(written) or written)
        return written

    def forget(self, deleted: K) -> None:
        """Removes an object that we have deleted, ahead of its watch event. No handler is called."""
        if self.items.get(deleted.key) == deleted:
            del self.items[deleted.key]
            for index in self._indexes:
                index.remove(deleted)

    def _handle(self, error: KubeError) -> float:
        """Prepares the next attempt after an error, and returns the least time to wait."""
        if isinstance(error, ApiError):
            # For a kind that was there, 404 more likely comes from a proxy or an older server.
            was_served = self.synced.is_set() and self.served
            if error.not_found and self._recheck_absent is not None and not was_served:
                self.served = False
                self._replace(self._new_items(), "")
                return self._recheck_absent * random.uniform(1, 1.5)
            if error.code in _NO_STREAMING and self._streamed and not self._version:
                log.debug("%s: falling back to paged lists: %s", self.list_options.kind.plural, error)
                self._streamed = False
                return 0.0
            if error.expired:
                self._version = ""
            elif error.code != HTTPStatus.TOO_MANY_REQUESTS:
                self._refused = True
        log.warning("watching %s: %s", self.list_options.kind.plural, error)
        self._failing = True
        return error.retry_after

    def _new_items(self) -> MutableMapping[str, K]:
        return CompressedDict(self._compressor) if self._compressor else {}

    def _begin_list(self) -> None:
        self._known_keys = {key: key for key in self.items}
        if self.summaries:
            self.summaries.begin_list()

    def _add_listed(self, raw: msgspec.Raw, listed: MutableMapping[str, K]) -> None:
        if obj := self._read(raw):
            key = obj.key
            key = self._known_keys.get(key, key)
            listed[key] = obj
            if self._gradual and not self.synced.is_set():
                self._store(obj, key)

    async def _list(self) -> None:
        listed = self._new_items()
        async for page in self._client.pages(self.list_options, self._page_size):
            for raw in page.items or ():
                self._add_listed(raw, listed)
        self.served = True
        self._replace(listed, page.metadata.resource_version)

    async def _watch(self) -> None:
        lifetime = random.randint(*WATCH_SECONDS)
        options = {"timeoutSeconds": str(lifetime), "resourceVersion": self._version}
        listing: MutableMapping[str, K] | None = None
        if not self._version:
            options |= {"sendInitialEvents": "true", "resourceVersionMatch": "NotOlderThan"}
            listing = self._new_items()
        loop, last_reset = asyncio.get_running_loop(), 0.0
        try:
            # A watch that resumes on a quiet kind may rightly stay silent; TCP keep-alive covers that case.
            async with (
                asyncio.timeout(SILENCE_SECONDS + (lifetime if self._version else 0)) as silence,
                aclosing(self._client.watch(self.list_options, options, self._opened)) as events,
            ):
                async for event in events:
                    if listing is None:
                        self._apply(event)
                        silence.reschedule(loop.time() + SILENCE_SECONDS)
                    elif self._collect(event, listing):
                        listing = None
                        silence.reschedule(loop.time() + SILENCE_SECONDS + lifetime)
                    elif loop.time() > last_reset + _TIMER_RESET_SECONDS:
                        last_reset = loop.time()
                        silence.reschedule(last_reset + SILENCE_SECONDS)
        except TimeoutError:
            raise UnreachableError("the connection has gone silent") from None
        finally:
            self._watch_is_open = False

    def _opened(self) -> None:
        self._watch_is_open = True

    def _collect(self, event: WatchEvent, listing: MutableMapping[str, K]) -> bool:
        """Adds an event of a streamed list to `listing`, and returns whether the list is complete."""
        if event.type == "BOOKMARK":
            mark = decode_stored(event.object, _Bookmark).metadata
            if "k8s.io/initial-events-end" in mark.annotations:
                self.served = True
                self._replace(listing, mark.resource_version)
                return True
        else:
            self._add_listed(event.object, listing)
        return False

    def _apply(self, event: WatchEvent) -> None:
        self._version = decode_stored(event.object, _Bookmark).metadata.resource_version
        self._mark_connected()
        if event.type == "BOOKMARK":
            return
        if event.type != "DELETED" and (obj := self._read(event.object)):
            self._store(obj)
        elif self.items or self.summaries:  # it is gone, or there is no longer anything to keep of it
            key = decode_stored(event.object, ApiObject).key
            if self.summaries and event.type == "DELETED":
                self.summaries.drop(key)
            if key in self.items and int(self.items[key].metadata.resource_version) <= int(self._version):
                self._notify(key, old := self.items.pop(key))
                self._notify_of_parts(key, old, None)

    def _store(self, new: K, key: str = "") -> None:
        key = key or new.key
        old = self.items.get(key)
        if old and int(old.metadata.resource_version) >= int(new.metadata.resource_version):
            return  # the watch has yet to catch up with a write that `store_write` cached
        self.items[key] = new
        if old:
            self._notify(key, old)
        self._notify(key, new)
        self._notify_of_parts(key, old, new)

    def _replace(self, listed: MutableMapping[str, K], version: str) -> None:
        before, self.items, self._version = self.items, listed, version
        self._known_keys = {}
        if self.summaries:
            self.summaries.end_list()
        self.synced.set()
        self._mark_connected()
        outdated, fresh = differing_keys(before, listed), differing_keys(listed, before)
        for side, keys in ((before, outdated), (listed, fresh)):
            for key in keys:
                self._notify(key, side[key])
        if self._part_handlers:
            for key in dict.fromkeys(outdated + fresh):
                self._notify_of_parts(key, before.get(key), listed.get(key))

    def _notify(self, key: str, changed: K) -> None:
        for handler in self._handlers:
            try:
                handler(key, changed)
            except Exception:  # the other handlers, and the other objects' changes, must still get through
                log.exception("%s %s", self.list_options.kind.kind, key)

    def _notify_of_parts(self, key: str, old: K | None, new: K | None) -> None:
        for part, handler in self._part_handlers:
            try:
                if old is None or new is None or part(old) != part(new):
                    handler(key)
            except Exception:
                log.exception("%s %s", self.list_options.kind.kind, key)

    def _mark_connected(self) -> None:
        self.recoveries += self._failing
        self._failing = False

    def _read(self, raw: msgspec.Raw) -> K | None:
        """Decodes and transforms an object.

        An unreadable object keeps its last readable version, because it must not look deleted.
        """
        try:
            kind = self.list_options.kind
            whole = decode_stored(shallow(raw) if kind.free_form else raw, kind)
            if self.summaries:
                self.summaries.note(whole)
            return self._kept(whole)
        except Exception as error:  # `transform` can fail on a strange object too
            key = decode_stored(raw, ApiObject).key
            log.error("%s %s cannot be read: %s", self.list_options.kind.kind, key, error)
            return self.items.get(key)

    def _kept(self, whole: K) -> K | None:
        """Returns the transformed object to cache, or None.

        An unchanged object is not stored anew; otherwise a second list would double the memory in use.
        """
        if (kept := self._transform(whole)) is None:
            return None
        if (cached := self.items.get(kept.key)) == kept:
            return cached
        return interned(kept, cached) if self._compact and not self._compressor else kept
