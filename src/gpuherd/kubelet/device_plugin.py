"""The gRPC side of a device plugin: a socket for each resource, kept registered with the kubelet."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from grpclib import GRPCError, Status
from grpclib.server import Stream

from gpuherd.kubelet.device_checkpoint import GPUS_ANNOTATION
from gpuherd.kubelet.proto import device_plugin_pb2 as wire
from gpuherd.kubelet.proto.device_plugin_grpc import DevicePluginBase, RegistrationStub
from gpuherd.kubelet.sockets import CALL_ERRORS, ServedSocket, cause_of, channel_to, knock
from gpuherd.model.cdi import Edits
from gpuherd.model.errors import HerdError
from gpuherd.model.resources import GPU_RESOURCE
from gpuherd.sharing.slots import Slot, Slots
from gpuherd.support.tasks import wait_for_event

log = logging.getLogger(__name__)

# A restarted kubelet admits its pods again after about a second, and rejects those whose plugin is not back.
_KNOCK_INTERVAL = 0.1
_PATIENCE = 5.0
KUBELET_SOCKET = "kubelet.sock"


class Allocation(NamedTuple):
    edits: Edits
    cdi_ids: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()  # their names, which the kubelet's checkpoint keeps for us


class SlotHandler(Protocol):
    """The text of a HerdError reaches the pod's owner."""

    def prefer(self, available: Sequence[str], required: Sequence[str], size: int) -> list[str]: ...

    async def allocate(self, resource: str, ids: Sequence[str]) -> Allocation: ...

    async def pre_start(self, resource: str, ids: Sequence[str]) -> None: ...


async def register(folder: Path, resource: str, socket: str, options: wire.Options | None = None) -> None:
    """The kubelet answers once it has connected to `socket`."""
    request = wire.RegisterRequest(
        version="v1beta1", endpoint=socket, resource_name=resource, options=options
    )
    async with asyncio.timeout(_PATIENCE), channel_to(folder / KUBELET_SOCKET) as channel:
        await RegistrationStub(channel).Register(request)


class DevicePlugins:
    def __init__(self, folder: Path, on_change: Callable[[], None]) -> None:
        self._folder = folder
        self._on_change = on_change
        self._wanted: Slots = {}
        self._ceded: Collection[str] = ()
        self._endpoints: dict[str, _Endpoint] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()

    @property
    def trouble(self) -> tuple[str, float]:
        """Why some resource is not registered, and for how many seconds that has been so."""
        for endpoint in self._endpoints.values():
            if endpoint.problem and endpoint.resource in self._wanted:
                return endpoint.problem, time.monotonic() - endpoint.failing_since
        return "", 0.0

    def offer(self, slots: Slots, ceded: Collection[str]) -> None:
        """A resource that is `ceded` stays connected, and silent: a hang-up would cut off its new plugin."""
        self._wanted, self._ceded = slots, ceded
        self._changed.set()

    def list_again(self) -> None:
        """The kubelet rewrites its checkpoint at each list."""
        for endpoint in self._endpoints.values():
            endpoint.send()

    def is_connected(self, resource: str) -> bool:
        return resource in self._endpoints

    async def register_again(self, resource: str) -> bool:
        """False if it is not on offer."""
        if endpoint := self._endpoints.get(resource) if resource in self._wanted else None:
            await endpoint.register()
        return bool(endpoint)

    def end_older_streams(self, resource: str) -> None:
        if endpoint := self._endpoints.get(resource):
            endpoint.end_older_streams()

    async def release(self, resource: str) -> None:
        """Hang up, even if the resource has been ceded."""
        self._endpoints.pop(resource, None)
        if task := self._running.pop(resource, None):
            task.cancel()
            await asyncio.wait([task])

    async def run(self, handler: SlotHandler) -> None:
        running = self._running
        async with asyncio.TaskGroup() as tasks:
            while True:
                await wait_for_event(self._changed, None)
                for resource in running.keys() - self._wanted.keys() - set(self._ceded):
                    await self.release(resource)
                for resource in self._wanted.keys() - running.keys():
                    self._endpoints[resource] = _Endpoint(self._folder, resource, handler, self._on_change)
                    running[resource] = tasks.create_task(self._endpoints[resource].run())
                for resource, endpoint in self._endpoints.items():
                    endpoint.offer(self._wanted.get(resource))


class _Endpoint(DevicePluginBase):
    def __init__(
        self, folder: Path, resource: str, handler: SlotHandler, on_change: Callable[[], None]
    ) -> None:
        self.resource = resource
        self.problem = ""
        self.failing_since = 0.0
        self._kubelet = folder / KUBELET_SOCKET
        self._socket = ServedSocket(folder / f"gpuherd-{resource.replace('/', '-')}.sock", self)
        self._handler = handler
        self._on_change = on_change
        self._slots: tuple[Slot, ...] | None = None  # None: silent
        self._watchers: list[asyncio.Event] = []  # one for each of the kubelet's streams, the newest last
        self._listed = asyncio.Event()
        self._registering = asyncio.Lock()
        self._ended = False
        self._look = asyncio.Event()
        monitoring = not GPU_RESOURCE.fullmatch(resource)
        self._options = wire.Options(
            pre_start_required=not monitoring, get_preferred_allocation_available=True
        )

    def offer(self, slots: tuple[Slot, ...] | None) -> None:
        if slots != self._slots:
            self._slots = slots
            self.send()
        self._look.set()

    def send(self) -> None:
        for watcher in self._watchers:
            watcher.set()

    def end_older_streams(self) -> None:
        self.send()
        del self._watchers[:-1]

    async def run(self) -> None:
        try:
            while True:
                if self._slots is None or (self._watchers and self._socket.intact):
                    await wait_for_event(self._look, None)
                    continue
                try:
                    # First, since a starting kubelet deletes all sockets before it listens.
                    knock(self._kubelet)
                except OSError as error:
                    self._note(f"no kubelet answers at {self._kubelet}: {cause_of(error)}")
                    await asyncio.sleep(_KNOCK_INTERVAL)
                    continue
                try:
                    await self.register()
                except (HerdError, *CALL_ERRORS) as error:
                    self._note(f"cannot register {self.resource} with the kubelet: {cause_of(error)}")
                    await asyncio.sleep(
                        _KNOCK_INTERVAL if time.monotonic() - self.failing_since < _PATIENCE else 2
                    )
        finally:
            try:
                await self._hang_up()
            finally:
                self._socket.close()

    async def _hang_up(self) -> None:
        """Closing the socket leaves the kubelet's connection open, and it would go on offering the slots."""
        self._ended = True
        self.send()
        with suppress(TimeoutError):
            async with asyncio.timeout(1.0):
                while self._watchers:
                    await wait_for_event(self._look, None)

    async def register(self) -> None:
        async with self._registering, asyncio.timeout(_PATIENCE):
            if not self._socket.intact:
                await self._socket.open()
            self._listed.clear()
            await register(self._kubelet.parent, self.resource, self._socket.path.name, self._options)
            await self._listed.wait()
        log.info("registered %s with the kubelet", self.resource)
        self._note("")

    def _note(self, problem: str) -> None:
        if problem != self.problem:
            if problem:
                log.warning("%s", problem)
            self.failing_since = self.failing_since if self.problem else time.monotonic()
            self.problem = problem
            self._on_change()

    async def GetDevicePluginOptions(self, stream: Stream[wire.Empty, wire.Options]) -> None:
        await stream.recv_message()
        await stream.send_message(self._options)

    async def ListAndWatch(self, stream: Stream[wire.Empty, wire.SlotList]) -> None:
        await stream.recv_message()
        self._watchers.append(changed := asyncio.Event())
        self._listed.set()
        self._look.set()
        try:
            while not self._ended and changed in self._watchers:
                if self._slots is not None:
                    await stream.send_message(wire.SlotList(slots=map(_slot, self._slots)))
                await wait_for_event(changed, None)
        finally:
            self._watchers = [other for other in self._watchers if other is not changed]
            self._look.set()

    async def GetPreferredAllocation(self, stream: Stream[wire.Offers, wire.Choices]) -> None:
        offers = await stream.recv_message() or wire.Offers()
        chosen = (
            self._handler.prefer(offer.available, offer.must_include, offer.size)
            for offer in offers.containers
        )
        await stream.send_message(wire.Choices(containers=[wire.SlotIds(ids=ids) for ids in chosen]))

    async def Allocate(self, stream: Stream[wire.Choices, wire.Allocations]) -> None:
        choices = await stream.recv_message() or wire.Choices()
        async with self._refusing():
            granted = [
                await self._handler.allocate(self.resource, sorted(one.ids)) for one in choices.containers
            ]
        await stream.send_message(wire.Allocations(containers=map(_allocation, granted)))

    async def PreStartContainer(self, stream: Stream[wire.SlotIds, wire.Empty]) -> None:
        request = await stream.recv_message() or wire.SlotIds()
        async with self._refusing():
            await self._handler.pre_start(self.resource, sorted(request.ids))
        await stream.send_message(wire.Empty())

    @asynccontextmanager
    async def _refusing(self) -> AsyncIterator[None]:
        try:
            yield
        except (HerdError, OSError) as error:
            log.warning("refused a container %s: %s", self.resource, error)
            raise GRPCError(Status.FAILED_PRECONDITION, str(error)) from error


def _slot(slot: Slot) -> wire.Slot:
    topology = None if slot.numa_node is None else wire.Topology(nodes=[wire.NumaNode(id=slot.numa_node)])
    return wire.Slot(id=slot.id, health="Healthy" if slot.healthy else "Unhealthy", topology=topology)


def _allocation(allocation: Allocation) -> wire.Allocation:
    edits = allocation.edits
    return wire.Allocation(
        envs=dict(entry.split("=", 1) for entry in edits.env),
        mounts=[
            wire.Mount(container_path=mount.container_path, host_path=mount.host_path, read_only=True)
            for mount in edits.mounts
        ],
        devices=[
            wire.DeviceNode(container_path=node.path, host_path=node.host_path or node.path, permissions="rw")
            for node in edits.device_nodes
        ],
        annotations={GPUS_ANNOTATION: ",".join(allocation.gpus)} if allocation.gpus else None,
        cdi_devices=[wire.CdiDevice(name=name) for name in allocation.cdi_ids],
    )
