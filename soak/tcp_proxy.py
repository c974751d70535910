"""A TCP proxy that can be cut. It never looks inside TLS."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class TcpProxy:
    """Forwards connections. While it is cut it carries nothing, and tells neither end."""

    def __init__(self, listener: socket.socket, connect: Callable[[], Awaitable[Streams]]) -> None:
        self.port: int = listener.getsockname()[1]
        self.held_up = 0  # pieces of data that have met a cut
        self._listener = listener
        self._connect = connect
        self._connected = asyncio.Event()
        self._connected.set()
        self._links: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:

            def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
                self._links.add(link := tasks.create_task(self._link(reader, writer)))
                link.add_done_callback(self._links.discard)
                link.add_done_callback(lambda _: writer.transport.abort())

            server = await asyncio.start_server(accept, sock=self._listener)
            try:
                await asyncio.Future()
            finally:
                server.close()

    def cut(self) -> None:
        self._connected.clear()

    def restore(self, *, reset: bool) -> None:
        """Ends the cut. With `reset` the connections are dropped; otherwise the held data arrives late."""
        if reset:
            for link in self._links:
                link.cancel()
        self._connected.set()

    async def _link(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            from_server, to_server = await self._connect()
            try:
                await asyncio.gather(self._copy(from_client, to_server), self._copy(from_server, to_client))
            finally:
                to_server.transport.abort()

    async def _copy(self, source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await source.read(2**16):
                self.held_up += not self._connected.is_set()
                await self._connected.wait()
                target.write(data)
                await target.drain()
        await self._connected.wait()
        target.close()
