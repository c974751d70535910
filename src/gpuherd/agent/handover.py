"""Hands a node over from its agent to a new agent, so that no call of the kubelet goes unanswered.

A kubelet rejects a pod permanently if no device plugin answers for it. So in an upgrade both agents run:

1. The new agent connects to the old agent's socket, and reads what the old agent has registered.
2. The new agent registers the same. It now receives the kubelet's calls, and holds them back.
3. The new agent asks the old agent to stop. The old agent finishes its calls, closes its sockets, sends its
   final state, and releases the lock.
4. The new agent takes the lock, closes the connection, reads the checkpoint, and answers the calls.

The old agent then waits for the lock until its pod is deleted, and so serves again if the new agent ends.
Agents of different versions speak this protocol, so its messages can only gain fields.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress

from gpuherd.device_plugin.agent.manager import DevicePluginManager
from gpuherd.device_plugin.agent.server import DISCONNECT_DELAY, SlotHandler
from gpuherd.dra.agent.server import DraPlugin
from gpuherd.kubelet.sockets import CALL_ERRORS, cause_of
from gpuherd.node_state.lock import AgentLock
from gpuherd.util.codec import Record, decode, encode
from gpuherd.util.errors import HerdError

log = logging.getLogger(__name__)

_STOP = b"stop\n"
_TIMEOUT = 30.0  # seconds to wait for the other agent, whose watchdog ends a stuck process much sooner
_TO_REGISTER = 5.0  # the kubelet looks for new DRA drivers once a second
_POLL = 0.02


class _Registrations(Record, frozen=True):
    """What the old agent has registered with the kubelet: device plugin resources, and the DRA driver."""

    resources: tuple[str, ...] = ()
    dra: bool = False


class _FinalState(Record, frozen=True):
    """The old agent's last message, which says whether the kubelet may still be readmitting pods."""

    readmitting: bool = True  # sent last, since the kubelet may restart during the hand-over


class Handover:
    """Runs both sides of the protocol: `take_over` in the new agent, and `to_successor` in the old agent."""

    def __init__(
        self,
        lock: AgentLock,
        dra: DraPlugin,
        device_plugins: DevicePluginManager,
        handler: SlotHandler,
    ) -> None:
        self._socket = lock.directory / "handover.sock"
        self._lock = lock
        self._dra = dra
        self._device_plugins = device_plugins
        self._handler = handler

    async def take_over(self) -> None:
        """Takes the kubelet's calls, and then the lock, from the running agent.

        Returns without the lock if that agent does not hand over.
        """
        try:
            reader, writer = await asyncio.open_unix_connection(self._socket)
        except OSError as error:
            log.warning("the agent that serves this node cannot hand over: %s", cause_of(error))
            return
        with closing(writer):
            try:
                async with asyncio.timeout(_TIMEOUT):
                    registrations = decode(await reader.readline(), _Registrations)
            except (OSError, ValueError):
                log.warning("the agent that serves this node does not answer")
                return
            await self._register(registrations)
            writer.write(_STOP)
            await self._lock.acquire()
            with suppress(OSError, ValueError):  # an agent that has died sends no final state
                self._device_plugins.assignments.readmitting = decode(
                    await reader.readline(), _FinalState
                ).readmitting
        # The kubelet's checkpoint may not show the old agent's last allocation yet.
        self._device_plugins.assignments.note_allocation()
        log.info("took the node over from another agent")

    async def _register(self, registrations: _Registrations) -> None:
        try:
            if registrations.dra:
                await self._dra.listen()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TO_REGISTER):
                        while not (self._dra.registered or self._dra.refusal):  # noqa: ASYNC110
                            await asyncio.sleep(_POLL)
            await self._device_plugins.servers.supersede(registrations.resources, self._handler)
        except (HerdError, *CALL_ERRORS) as error:  # with no kubelet, there is no call to miss
            log.warning("cannot register with the kubelet before the old agent stops: %s", cause_of(error))

    @asynccontextmanager
    async def to_successor(self) -> AsyncIterator[None]:
        """Waits until a new agent has taken the kubelet's calls and has asked this agent to stop.

        The caller stops serving in the body of the `with`. The lock is released afterwards.
        """
        connections: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = asyncio.Queue()
        with closing(await self._listen(connections)):
            while True:
                reader, writer = await connections.get()
                if await self._is_asked_to_stop(reader, writer):
                    break
                writer.close()
                await self._take_calls_back()
        with closing(writer):
            log.info("handing the node over to a new agent")
            yield
            writer.write(encode(_FinalState(self._device_plugins.assignments.readmitting)) + b"\n")
            self._lock.release()
            with suppress(OSError):
                # Wait for the new agent to hang up, or this agent might retake the lock first.
                await reader.read()

    async def _listen(
        self, connections: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]]
    ) -> asyncio.Server:
        warned = False
        while True:
            try:
                server = await asyncio.start_unix_server(
                    lambda reader, writer: connections.put_nowait((reader, writer)), self._socket
                )
                self._socket.chmod(0o600)
            except OSError as error:
                if not warned:
                    log.warning("cannot listen on %s: %s", self._socket, cause_of(error))
                warned = True
                await asyncio.sleep(_TIMEOUT)
            else:
                return server

    async def _is_asked_to_stop(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        registrations = _Registrations(self._device_plugins.servers.offered, self._dra.registered)
        writer.write(encode(registrations) + b"\n")
        with suppress(OSError, ValueError):
            async with asyncio.timeout(_TIMEOUT):
                return await reader.readline() == _STOP
        return False

    async def _take_calls_back(self) -> None:
        """Registers this agent again after a hand-over that was not finished.

        The new agent may have registered before it ended, and the kubelet would go on calling its sockets.
        """
        log.warning("a new agent has begun to take the node over, but not finished")
        plugins = self._device_plugins.servers
        try:
            await plugins.supersede(plugins.offered, self._handler)
        except (HerdError, *CALL_ERRORS) as error:
            log.warning("cannot register with the kubelet again: %s", cause_of(error))
        await asyncio.sleep(DISCONNECT_DELAY)  # for the new agent's other sockets to close
        self._dra.remove_dead_sockets()
