"""The gRPC side of the device plugin for one resource, kept registered with the kubelet.

A kubelet calls whichever plugin of a resource has registered last, and reads its options only then. Up to
1.34 at least, when any plugin of the resource disconnects, the kubelet drops the plugin that registered last.
Later kubelets refuse a second registration of the same socket. So each registration uses a new socket, and
the earlier sockets stay open.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from grpclib import GRPCError, Status
from grpclib.server import Stream

from gpuherd.apis.cdi import ContainerEdits
from gpuherd.device_plugin.slots import Slot
from gpuherd.kubelet.device_checkpoint import GPUS_ANNOTATION
from gpuherd.kubelet.proto import device_plugin_pb2 as wire
from gpuherd.kubelet.proto.device_plugin_grpc import DevicePluginBase, RegistrationStub
from gpuherd.kubelet.sockets import (
    CALL_ERRORS,
    CallGate,
    ServedSocket,
    cause_of,
    channel_to,
    probe_socket,
    unique_tag,
)
from gpuherd.util.errors import HerdError
from gpuherd.util.tasks import wait_for_event
from gpuherd.vendors.resources import GPU_RESOURCE

log = logging.getLogger(__name__)

# Seconds between probes of the kubelet's socket. A restarted kubelet admits its pods again after about a
# second, and rejects those whose plugin is not back.
_PROBE_INTERVAL = 0.1
# A kubelet that is short of processor time admits its pods only moments after it has begun to listen.
_QUICK_PROBE_INTERVAL = 0.005
_QUICK_PROBES_FOR = 60.0
_TIMEOUT = 5.0
_MOST_STREAMS = 3
# Seconds for the kubelet to notice that a connection has ended. That takes milliseconds, but cannot be seen
# from outside.
DISCONNECT_DELAY = 1.0
KUBELET_SOCKET = "kubelet.sock"
SOCKET_PATTERN = "gpuherd-*.sock"


class AllocateResult(NamedTuple):
    """What one container gets in the response to `Allocate`."""

    edits: ContainerEdits
    cdi_ids: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()  # the GPUs' names, which the kubelet's checkpoint keeps for us


class SlotHandler(Protocol):
    """Answers the kubelet's device plugin calls. The text of a HerdError reaches the pod's owner."""

    async def prefer(self, available: Sequence[str], required: Sequence[str], size: int) -> list[str]: ...

    async def allocate(self, resource: str, ids: Sequence[str]) -> AllocateResult: ...

    async def pre_start(self, resource: str, ids: Sequence[str]) -> None: ...


async def register(
    plugin_dir: Path, resource: str, socket: str, options: wire.DevicePluginOptions | None = None
) -> None:
    """Registers `socket` as the resource's plugin. Returns once the kubelet has connected to it."""
    request = wire.RegisterRequest(
        version="v1beta1", endpoint=socket, resource_name=resource, options=options
    )
    async with asyncio.timeout(_TIMEOUT), channel_to(plugin_dir / KUBELET_SOCKET) as channel:
        await RegistrationStub(channel).Register(request)


async def make_kubelet_forget(plugin_dir: Path, resource: str) -> None:
    """Clears the kubelet's record of which plugin registered the resource last.

    Until the next registration, the kubelet then drops no plugin when a connection ends. A failed
    registration has this effect and no other. This one names the kubelet's own socket, which serves no
    plugin.
    """
    with suppress(GRPCError):
        await register(plugin_dir, resource, KUBELET_SOCKET)


class DevicePluginServer(DevicePluginBase):
    """The device plugin for one resource, which registers again whenever the kubelet restarts."""

    def __init__(
        self,
        plugin_dir: Path,
        resource: str,
        handler: SlotHandler,
        gate: CallGate,
        on_change: Callable[[], None],
    ) -> None:
        self.resource = resource
        self.problem = ""
        self.failing_since = 0.0
        self._plugin_dir = plugin_dir
        self._handler = handler
        self._gate = gate
        self._on_change = on_change
        self._slots: tuple[Slot, ...] | None = None  # None: send the kubelet no list
        self._sockets: list[ServedSocket] = []  # the newest last
        self._watchers: list[asyncio.Event] = []  # one for each of the kubelet's streams, the newest last
        self._current_watcher: asyncio.Event | None = None  # the stream of the last registration
        self._listed = asyncio.Event()
        self._registering = asyncio.Lock()
        self._ended = False
        self._wake = asyncio.Event()
        self._options = self._announced = self._registered = self._options_with(pre_start=True)
        self._forgotten = False  # the kubelet would not notice if this plugin disconnected

    @property
    def connected(self) -> bool:
        """Whether the last registration's socket still exists, and the kubelet's stream on it is open."""
        return bool(self._sockets) and self._sockets[-1].intact and self._current_watcher in self._watchers

    @property
    def _registration_is_outdated(self) -> bool:
        return self._forgotten or self._registered != self._options

    def offer(self, slots: tuple[Slot, ...] | None, *, pre_start: bool) -> None:
        """Sets the slots to list.

        With None, the plugin sends no list and does not register. With `pre_start`, the kubelet calls the
        agent before each container starts, so none starts while the agent is down.
        """
        self._options = self._options_with(pre_start=pre_start)
        if slots != self._slots:
            self._slots = slots
            self.send()
        self._wake.set()

    def _options_with(self, *, pre_start: bool) -> wire.DevicePluginOptions:
        monitoring = not GPU_RESOURCE.fullmatch(self.resource)
        return wire.DevicePluginOptions(
            pre_start_required=pre_start and not monitoring, get_preferred_allocation_available=True
        )

    def send(self) -> None:
        """Sends the current slots on all of the kubelet's streams."""
        for watcher in self._watchers:
            watcher.set()

    def end_older_streams(self) -> None:
        """Ends all `ListAndWatch` streams but the newest."""
        self.send()
        del self._watchers[:-1]

    async def run(self, on_new_kubelet: Callable[[], None]) -> None:
        """Keeps the plugin registered until cancelled. Calls `on_new_kubelet` when the kubelet is lost."""
        try:
            while True:
                if self._slots is None or (self.connected and not self._registration_is_outdated):
                    await wait_for_event(self._wake, None)
                    continue
                try:
                    # Probe before opening a socket, since a starting kubelet deletes all sockets before it
                    # listens.
                    probe_socket(self._plugin_dir / KUBELET_SOCKET)
                except OSError as error:
                    problem = f"no kubelet answers at {self._plugin_dir / KUBELET_SOCKET}: {cause_of(error)}"
                    if problem != self.problem:
                        on_new_kubelet()  # now, since a hand-over may register ahead of this loop
                    self._set_problem(problem)
                    just_gone = time.monotonic() - self.failing_since < _QUICK_PROBES_FOR
                    await asyncio.sleep(_QUICK_PROBE_INTERVAL if just_gone else _PROBE_INTERVAL)
                    continue
                try:
                    if self.connected:
                        await self._renew_registration()
                    else:
                        on_new_kubelet()
                        await self.register()
                except (HerdError, *CALL_ERRORS) as error:
                    self._set_problem(f"cannot register {self.resource} with the kubelet: {cause_of(error)}")
                    await asyncio.sleep(
                        _PROBE_INTERVAL if time.monotonic() - self.failing_since < _TIMEOUT else 2
                    )
        finally:
            try:
                await self._hang_up()
            finally:
                self.close()

    async def supersede(self) -> None:
        """Takes over the kubelet's calls, so that the resource's other connections can end unnoticed."""
        try:
            await self.register()
            await make_kubelet_forget(self._plugin_dir, self.resource)
        finally:  # after a failure too, `run` has to register again
            self._forgotten = True
            self._wake.set()

    async def prepare_to_hang_up(self) -> None:
        """Registers again if the kubelet would otherwise not notice this plugin disconnecting.

        Such a kubelet would go on offering the last slots that it was sent.
        """
        if self._forgotten and self.connected:
            with suppress(HerdError, *CALL_ERRORS):
                await self.register()

    async def _renew_registration(self) -> None:
        if len(self._watchers) >= _MOST_STREAMS:
            await self.supersede()
            self.end_older_streams()
        if self._forgotten:
            # Cut the pause short if the kubelet restarts meanwhile, since a new kubelet does not wait.
            until = time.monotonic() + DISCONNECT_DELAY
            while self.connected and time.monotonic() < until:
                await wait_for_event(self._wake, _PROBE_INTERVAL)
        if self._slots is not None and self.connected and self._registration_is_outdated:
            await self.register()

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()

    async def _hang_up(self) -> None:
        """Ends the kubelet's streams.

        Closing the socket alone leaves the kubelet's connection open, and the kubelet would go on offering
        the slots.
        """
        self._ended = True
        self.send()
        with suppress(TimeoutError):
            async with asyncio.timeout(1.0):
                while self._watchers:
                    await wait_for_event(self._wake, None)

    async def register(self) -> None:
        """Registers on a new socket, and waits until the kubelet has opened its stream."""
        async with self._registering, asyncio.timeout(_TIMEOUT):
            while len(self._sockets) > len(self._watchers):
                self._sockets.pop(0).close()
            name = SOCKET_PATTERN.replace("*", f"{self.resource.replace('/', '-')}-{unique_tag()}")
            await (socket := ServedSocket(self._plugin_dir / name, self)).open()
            self._announced = self._options
            self._listed.clear()
            try:
                await register(self._plugin_dir, self.resource, name, self._announced)
                await self._listed.wait()
            except BaseException:
                socket.close()
                self._forgotten = True  # any failed registration clears the kubelet's record
                raise
            self._sockets.append(socket)
            self._registered = self._announced
            self._forgotten = False
            self._wake.set()
        if self._registered.pre_start_required:
            log.info("registered %s with the kubelet, which asks before it starts a container", self.resource)
        else:
            log.info("registered %s with the kubelet", self.resource)
        self._set_problem("")

    def _set_problem(self, problem: str) -> None:
        if problem != self.problem:
            if problem:
                log.warning("%s", problem)
            self.failing_since = self.failing_since if self.problem else time.monotonic()
            self.problem = problem
            self._on_change()

    async def GetDevicePluginOptions(self, stream: Stream[wire.Empty, wire.DevicePluginOptions]) -> None:
        await stream.recv_message()
        await stream.send_message(self._announced)

    async def ListAndWatch(self, stream: Stream[wire.Empty, wire.ListAndWatchResponse]) -> None:
        await stream.recv_message()
        self._watchers.append(changed := asyncio.Event())
        if not self._listed.is_set():
            self._current_watcher = changed
            self._listed.set()
        try:
            while not self._ended and changed in self._watchers:
                if self._slots is not None:
                    await stream.send_message(wire.ListAndWatchResponse(devices=map(_device, self._slots)))
                await wait_for_event(changed, None)
        finally:
            self._watchers = [other for other in self._watchers if other is not changed]
            self._wake.set()

    async def GetPreferredAllocation(
        self, stream: Stream[wire.PreferredAllocationRequest, wire.PreferredAllocationResponse]
    ) -> None:
        request = await stream.recv_message() or wire.PreferredAllocationRequest()
        response = wire.PreferredAllocationResponse()
        async with self._refusing():
            for container in request.container_requests:
                ids = await self._handler.prefer(
                    container.available_deviceIDs, container.must_include_deviceIDs, container.allocation_size
                )
                response.container_responses.add(deviceIDs=ids)
        await stream.send_message(response)

    async def Allocate(self, stream: Stream[wire.AllocateRequest, wire.AllocateResponse]) -> None:
        request = await stream.recv_message() or wire.AllocateRequest()
        async with self._refusing():
            results = [
                await self._handler.allocate(self.resource, sorted(container.devices_ids))
                for container in request.container_requests
            ]
        await stream.send_message(
            wire.AllocateResponse(container_responses=map(_container_response, results))
        )

    async def PreStartContainer(
        self, stream: Stream[wire.PreStartContainerRequest, wire.PreStartContainerResponse]
    ) -> None:
        request = await stream.recv_message() or wire.PreStartContainerRequest()
        async with self._refusing():
            await self._handler.pre_start(self.resource, sorted(request.devices_ids))
        await stream.send_message(wire.PreStartContainerResponse())

    @asynccontextmanager
    async def _refusing(self) -> AsyncIterator[None]:
        """Runs a call through the gate, and turns an error into a gRPC refusal."""
        try:
            async with self._gate.answering():
                yield
        except (HerdError, OSError) as error:
            log.warning("refused a container's request for %s: %s", self.resource, error)
            raise GRPCError(Status.FAILED_PRECONDITION, str(error)) from error


def _device(slot: Slot) -> wire.Device:
    topology = None if slot.numa_node is None else wire.TopologyInfo(nodes=[wire.NUMANode(ID=slot.numa_node)])
    return wire.Device(ID=slot.id, health="Healthy" if slot.healthy else "Unhealthy", topology=topology)


def _container_response(allocation: AllocateResult) -> wire.ContainerAllocateResponse:
    edits = allocation.edits
    return wire.ContainerAllocateResponse(
        envs=dict(entry.split("=", 1) for entry in edits.env),
        mounts=[
            wire.Mount(
                container_path=mount.container_path,
                host_path=mount.host_path,
                read_only="rw" not in mount.options,
            )
            for mount in edits.mounts
        ],
        devices=[
            wire.DeviceSpec(container_path=node.path, host_path=node.host_path or node.path, permissions="rw")
            for node in edits.device_nodes
        ],
        annotations={GPUS_ANNOTATION: ",".join(allocation.gpus)} if allocation.gpus else None,
        cdi_devices=[wire.CDIDevice(name=name) for name in allocation.cdi_ids],
    )
