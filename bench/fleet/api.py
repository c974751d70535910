"""An administrator's client that sends plain JSON, and helpers for waiting."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from gpuherd.kube.transport import Transport

Json = dict[str, Any]
PODS = "/api/v1/namespaces/default/pods"

_AT_ONCE = 16
_TIMEOUT_SECONDS = 900.0


class Api(Transport):
    async def send(self, method: str, path: str, body: object = None) -> Json:
        content = None if body is None else json.dumps(body).encode()
        async with self.open(method, path, body=content, seconds=_TIMEOUT_SECONDS) as response:
            answer: Json = await response.json()
            return answer


async def in_parallel(jobs: Iterable[Awaitable[object]], at_once: int = _AT_ONCE) -> None:
    async def work() -> None:
        for job in queue:
            await job

    queue = iter(jobs)
    await asyncio.gather(*(work() for _ in range(at_once)))


async def until(what: str, check: Callable[[], object], pause: float = 0.2) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not check():
        if time.monotonic() > deadline:
            raise SystemExit(f"Gave up waiting for {what}.")
        await asyncio.sleep(pause)
