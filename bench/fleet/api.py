"""Plain JSON to the API server as its administrator, and waiting for what comes of it."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from gpuherd.kube.transport import Transport

Json = dict[str, Any]
PODS = "/api/v1/namespaces/default/pods"

_AT_ONCE = 16
_PATIENCE = 900.0


class Api(Transport):
    async def send(self, method: str, path: str, body: object = None) -> Json:
        content = None if body is None else json.dumps(body).encode()
        async with self.open(method, path, body=content, seconds=_PATIENCE) as response:
            answer: Json = await response.json()
            return answer


async def in_parallel(jobs: Iterable[Awaitable[object]], at_once: int = _AT_ONCE) -> None:
    async def work() -> None:
        for job in queue:
            await job

    queue = iter(jobs)
    await asyncio.gather(*(work() for _ in range(at_once)))


async def until(what: str, check: Callable[[], object], pause: float = 0.2) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not check():
        if time.monotonic() > deadline:
            raise SystemExit(f"Gave up waiting for {what}.")
        await asyncio.sleep(pause)
