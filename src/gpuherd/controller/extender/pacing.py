"""Keeping a scheduler's connections alive through a burst."""

import asyncio
from collections import deque
from contextlib import suppress

_LONGEST_HOLD = 0.1


class Pacer:
    """Go's client keeps two idle connections and closes the rest, so binds that end together cost handshakes.

    A finished bind is therefore answered when the next one begins, which has just taken an idle
    connection. Its pod is bound already, and waits for nothing.
    """

    def __init__(self) -> None:
        self._finished: deque[asyncio.Event] = deque()
        self._last_began = 0.0
        self._burst = False

    def begin(self) -> None:
        now = asyncio.get_running_loop().time()
        self._burst, self._last_began = now - self._last_began < _LONGEST_HOLD, now
        if self._finished:
            self._finished.popleft().set()

    async def finish(self) -> None:
        if self._burst:
            self._finished.append(turn := asyncio.Event())
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LONGEST_HOLD):
                        await turn.wait()
            finally:
                if not turn.is_set():
                    self._finished.remove(turn)
