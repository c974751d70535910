"""gRPC on Unix sockets."""

import asyncio
import errno
import os
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from grpclib import GRPCError
from grpclib.client import Channel
from grpclib.exceptions import ProtocolError, StreamTerminatedError
from grpclib.protocol import H2Protocol
from grpclib.server import Server

from gpuherd.util.errors import HerdError

if TYPE_CHECKING:
    from grpclib._typing import IServable

CALL_ERRORS = (OSError, GRPCError, ProtocolError, StreamTerminatedError)
# Seconds. A kubelet starts, stops and probes no other pod while it waits for a device plugin to allocate.
LONGEST_CALL = 8
_IN_TRANSIT = 0.1  # for a call that the kubelet has begun, or an answer on its way back


class CallGate:
    """Holds back each of the kubelet's calls until `open`, and gives each call a deadline."""

    def __init__(self) -> None:
        self._opened = asyncio.Event()
        self._in_progress = 0

    def open(self) -> None:
        self._opened.set()

    @asynccontextmanager
    async def answering(self) -> AsyncIterator[None]:
        """Wraps one call: waits until the gate is open, and raises HerdError after `LONGEST_CALL`."""
        self._in_progress += 1
        try:
            async with asyncio.timeout(LONGEST_CALL):
                await self._opened.wait()
                yield
        except TimeoutError:
            raise HerdError(
                f"the agent did not answer within {LONGEST_CALL} s; a GPU's driver or the API server is slow"
            ) from None
        finally:
            self._in_progress -= 1

    async def drain(self, seconds: float) -> None:
        """Waits up to `seconds` until no call is in progress and the last answer has been sent."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                busy = True
                while busy or self._in_progress:
                    busy = bool(self._in_progress)
                    await asyncio.sleep(_IN_TRANSIT)


class ServedSocket:
    """A gRPC server on a Unix socket that only its owner may use."""

    def __init__(self, path: Path, *services: "IServable") -> None:
        self.path = path
        self._services = services
        self._server: Server | None = None

    @property
    def intact(self) -> bool:
        """Whether the server is running and its socket file has not been deleted."""
        return self._server is not None and os.path.exists(self.path)  # noqa: PTH110 - Path's raises on EACCES

    async def open(self) -> None:
        self.close()
        listener = socket.socket(socket.AF_UNIX)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.unlink(missing_ok=True)
            listener.bind(str(self.path))
            self.path.chmod(0o600)
            listener.listen()
        except OSError as error:
            listener.close()
            raise HerdError(f"cannot listen on {self.path}: {cause_of(error)}") from error
        self._server = Server(self._services)
        await self._server.start(sock=listener)

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None
            with suppress(OSError):
                self.path.unlink()


class _Channel(Channel):
    async def __connect__(self) -> H2Protocol:
        """Connects, and raises ConnectionResetError if the peer hangs up at once.

        grpclib by itself raises AttributeError in that case.
        """
        protocol = await super().__connect__()
        if protocol.connection.is_closing():
            raise ConnectionResetError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
        return protocol


@contextmanager
def short_path(path: Path) -> Iterator[str]:
    """Yields a short alias of `path`. Under --root, a path may be too long for a socket address."""
    handle = os.open(path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{handle}"
    finally:
        os.close(handle)


@asynccontextmanager
async def channel_to(path: Path) -> AsyncIterator[Channel]:
    with short_path(path) as address:
        async with _Channel(path=address) as channel:
            yield channel


def probe_socket(path: Path) -> None:
    """Raises OSError unless a process listens on the socket."""
    # BlockingIOError means a busy listener
    with socket.socket(socket.AF_UNIX) as probe, suppress(BlockingIOError):
        probe.setblocking(False)
        probe.connect(str(path))


def unique_tag() -> str:
    """Returns a random part for a socket's name.

    Kubelets distinguish two instances of a plugin by their sockets' paths.
    """
    return secrets.token_hex(3)


def remove_dead_sockets(directory: Path, pattern: str) -> None:
    """Removes the matching sockets on which nothing listens, which a killed process has left behind."""
    with suppress(OSError):
        for path in filter(Path.is_socket, directory.glob(pattern)):
            try:
                probe_socket(path)
            except (ConnectionRefusedError, FileNotFoundError):
                path.unlink(missing_ok=True)


def cause_of(error: Exception) -> str:
    """Returns a short description of a socket or gRPC error, for a message."""
    if isinstance(error, GRPCError):
        return error.message or error.status.name
    text = getattr(error, "strerror", None) or str(error) or "no answer in time"
    if isinstance(error, PermissionError):
        text += "; it needs root and, under SELinux, the type spc_t"
    return text
