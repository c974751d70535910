"""A plugin of the runtime's Node Resource Interface that sets containers' CPUs."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path

from google.protobuf.message import DecodeError
from grpclib import Status

from gpuherd.cpu_driver.pinning import PinnedContainer, Pinning
from gpuherd.kubelet import ttrpc
from gpuherd.kubelet.proto import nri_pb2 as wire
from gpuherd.kubelet.sockets import cause_of, short_path
from gpuherd.util.cpuset import CpuSet, format_cpus, parse_cpus
from gpuherd.util.errors import HerdError

_CREATE, _POST_START, _STOP, _REMOVE = 4, 7, 10, 11
_CREATED, _STOPPED = 1, 4  # a container's states
_HANDSHAKE_SECONDS = 15.0
_MAX_LISTING_BYTES = 64 * 2**20  # the limit for all the parts of a Synchronize request together


class NriPlugin:
    """Answers the runtime's NRI calls with the CPUs that each container should run on.

    `claimed` returns a container's claimed CPUs, given its namespace and its environment.
    """

    def __init__(
        self,
        pinning: Pinning,
        claimed: Callable[[str, Iterable[str]], CpuSet],
        memory_nodes: Callable[[CpuSet], Iterable[int]],
    ) -> None:
        self.connected = False
        self._pinning = pinning
        self._claimed = claimed
        self._memory_nodes = memory_nodes
        self._listing = bytearray()  # protobuf parses concatenated messages as one merged message

    async def serve(self, path: Path, on_connected: Callable[[], None]) -> None:
        """Registers with the runtime and answers its calls. Raises HerdError when the connection ends."""
        self._listing.clear()
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS) as handshake:
                with short_path(path) as address:
                    reader, writer = await asyncio.open_unix_connection(address)
                with closing(writer):
                    writer.writelines(ttrpc.frames(_registration()))
                    async for message in ttrpc.messages(reader):
                        writer.writelines(self._reply(message))
                        if self.connected and handshake.when():
                            handshake.reschedule(None)
                            on_connected()
        except EOFError as error:
            raise HerdError("it has hung up") from error
        except DecodeError as error:
            raise HerdError(f"it sends a message that cannot be read: {error}") from error
        except OSError as error:
            raise HerdError(cause_of(error)) from error
        finally:
            self.connected = False

    def _reply(self, message: ttrpc.Message) -> Iterable[bytes]:
        if message.connection == ttrpc.CALLING:
            if (status := wire.Response.FromString(message.payload).status).code:
                raise HerdError(f"it refuses the plugin: {status.message}")
            return ()
        call = wire.Request.FromString(message.payload)
        if len(self._listing) + len(call.payload) > _MAX_LISTING_BYTES:
            raise HerdError(f"it sends a list of more than {_MAX_LISTING_BYTES // 2**20} MiB")
        try:
            payload = self._answer(call.method, call.payload)
            answer = wire.Response(
                status=wire.Status(code=Status.UNIMPLEMENTED.value if payload is None else 0),
                payload=payload,
            )
        except HerdError as error:
            answer = wire.Response(status=wire.Status(code=Status.ABORTED.value, message=str(error)))
        return ttrpc.frames(message._replace(type=ttrpc.RESPONSE, payload=answer.SerializeToString()))

    def _answer(self, method: str, payload: bytes) -> bytes | None:
        """Returns the encoded response to a call, or None if the plugin does not implement the method."""
        match method:
            case "Configure":
                events = sum(1 << event - 1 for event in (_CREATE, _POST_START, _STOP, _REMOVE))
                return wire.ConfigureResponse(events=events).SerializeToString()
            case "Synchronize":
                return self._synchronize(payload).SerializeToString()
            case "CreateContainer":
                return self._create(wire.CreateContainerRequest.FromString(payload)).SerializeToString()
            case "StopContainer":
                moves = self._pinning.stop(wire.StopContainerRequest.FromString(payload).container.id)
                return wire.StopContainerResponse(update=self._updates(moves)).SerializeToString()
            case "StateChange":
                change = wire.StateChangeEvent.FromString(payload)
                self._on_event(change.event, change.container.id)
            # Newer runtimes send these two in place of StateChange.
            case "PostStartContainer":
                self._on_event(_POST_START, wire.PostStartContainerRequest.FromString(payload).container.id)
            case "RemoveContainer":
                self._on_event(_REMOVE, wire.RemoveContainerRequest.FromString(payload).container.id)
            case _:
                return None
        return b""

    def _on_event(self, event: int, container: str) -> None:
        if event == _POST_START:
            self._pinning.started(container)
        elif event == _REMOVE:
            self._pinning.forget(container)

    def _synchronize(self, part: bytes) -> wire.SynchronizeResponse:
        self._listing += part
        if wire.SynchronizeRequest.FromString(part).more:
            return wire.SynchronizeResponse(more=True)
        listing = wire.SynchronizeRequest.FromString(bytes(self._listing))
        namespaces = {pod.id: pod.namespace for pod in listing.pods}
        moves = self._pinning.synchronize(
            PinnedContainer(
                container.id,
                self._claimed(namespaces.get(container.pod_sandbox_id, ""), container.env),
                _current_cpus(container),
                time.monotonic() if container.state == _CREATED else None,
            )
            for container in listing.containers
            if container.state != _STOPPED
        )
        self._listing = bytearray()
        self.connected = True
        return wire.SynchronizeResponse(update=self._updates(moves))

    def _create(self, event: wire.CreateContainerRequest) -> wire.CreateContainerResponse:
        new = PinnedContainer(event.container.id, self._claimed(event.pod.namespace, event.container.env))
        moves = self._pinning.create(new, time.monotonic())
        creation = wire.CreateContainerResponse()
        if cpus := moves.pop(new.id, None):
            creation.adjust.linux.resources.CopyFrom(self._resources(cpus))
        creation.update.extend(self._updates(moves))
        return creation

    def _updates(self, moves: Mapping[str, CpuSet]) -> list[wire.ContainerUpdate]:
        """Returns the NRI updates for these moves.

        Failures are ignored: a container that has just ended must not fail another container's start.
        """
        return [
            wire.ContainerUpdate(
                container_id=name,
                linux=wire.LinuxContainerUpdate(resources=self._resources(cpus)),
                ignore_failure=True,
            )
            for name, cpus in moves.items()
        ]

    def _resources(self, cpus: CpuSet) -> wire.LinuxResources:
        mems = format_cpus(self._memory_nodes(cpus)) if cpus <= self._pinning.in_use else ""
        return wire.LinuxResources(cpu=wire.LinuxCPU(cpus=format_cpus(cpus), mems=mems))


def _registration() -> ttrpc.Message:
    payload = wire.RegisterPluginRequest(plugin_name="gpuherd", plugin_idx="10").SerializeToString()
    call = wire.Request(service="nri.pkg.api.v1alpha1.Runtime", method="RegisterPlugin", payload=payload)
    return ttrpc.Message(ttrpc.CALLING, 1, ttrpc.REQUEST, call.SerializeToString())


def _current_cpus(container: wire.Container) -> CpuSet | None:
    """Returns the CPUs that the container is pinned to now, or None if it has no valid cpuset."""
    try:
        return parse_cpus(container.linux.resources.cpu.cpus) or None
    except ValueError:
        return None
