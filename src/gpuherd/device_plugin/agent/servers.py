"""A node's device plugins, one for each resource that it offers."""

import asyncio
import time
from collections.abc import Callable, Collection
from pathlib import Path

from gpuherd.device_plugin.agent.server import SOCKET_PATTERN, DevicePluginServer, SlotHandler
from gpuherd.device_plugin.slots import Slots
from gpuherd.kubelet.sockets import CallGate, remove_dead_sockets
from gpuherd.util.tasks import wait_for_event


class DevicePluginServers:
    """Starts and stops a `DevicePluginServer` for each resource that the node offers."""

    def __init__(
        self,
        plugin_dir: Path,
        gate: CallGate,
        on_change: Callable[[], None],
        on_new_kubelet: Callable[[], None],
    ) -> None:
        """Slots that the `on_new_kubelet` callback offers are in the first list that the new kubelet gets."""
        self._plugin_dir = plugin_dir
        self._gate = gate
        self._on_new_kubelet = on_new_kubelet
        self._on_change = on_change
        self._wanted: Slots = {}
        self._ceded: Collection[str] = ()
        self._pre_start = True
        self._servers: dict[str, DevicePluginServer] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()

    @property
    def registration_error(self) -> tuple[str, float]:
        """Why some resource is not registered, and for how many seconds that has been so."""
        for server in self._servers.values():
            if server.problem and server.resource in self._wanted:
                return server.problem, time.monotonic() - server.failing_since
        return "", 0.0

    @property
    def offered(self) -> tuple[str, ...]:
        return tuple(self._wanted)

    @property
    def all_connected(self) -> bool:
        return all(name in self._servers and self._servers[name].connected for name in self._wanted)

    def offer(self, slots: Slots, ceded: Collection[str], *, pre_start: bool) -> None:
        """Sets the slots of every resource.

        A `ceded` resource stays connected but sends no list: disconnecting would make the kubelet drop the
        resource's new plugin.
        """
        self._wanted = slots
        self._ceded = ceded
        self._pre_start = pre_start
        for resource, server in self._servers.items():
            server.offer(slots.get(resource), pre_start=pre_start)
        self._changed.set()

    def list_again(self) -> None:
        """Sends every list of slots again, which makes the kubelet rewrite its checkpoint."""
        for server in self._servers.values():
            server.send()

    def has_server(self, resource: str) -> bool:
        """Returns whether the resource has a server, even if the kubelet is not connected to it now."""
        return resource in self._servers

    async def register_again(self, resource: str) -> bool:
        """Registers the resource again. Returns False, and does nothing, if it is not on offer."""
        if resource not in self._wanted or not (server := self._servers.get(resource)):
            return False
        await server.register()
        return True

    def end_older_streams(self, resource: str) -> None:
        if server := self._servers.get(resource):
            server.end_older_streams()

    async def release(self, resource: str) -> None:
        """Disconnects the resource's plugin from the kubelet, even if the resource has been ceded."""
        self._servers.pop(resource, None)
        if task := self._running.pop(resource, None):
            task.cancel()
            await asyncio.wait([task])

    async def supersede(self, resources: Collection[str], handler: SlotHandler) -> None:
        """Takes the kubelet's calls for these resources from another agent.

        That agent's lists of slots stay in force until this agent offers its own.
        """
        attempts = (self._server_for(resource, handler).supersede() for resource in resources)
        for outcome in await asyncio.gather(*attempts, return_exceptions=True):
            if outcome:
                raise outcome

    async def run(self, handler: SlotHandler) -> None:
        """Keeps a server running for each offered resource, and releases those neither offered nor ceded."""
        remove_dead_sockets(self._plugin_dir, SOCKET_PATTERN)
        self._running.clear()  # tasks are left over if the last run failed
        async with asyncio.TaskGroup() as tasks:
            while True:
                for resource in {*self._wanted, *self._servers} - self._running.keys():
                    server = self._server_for(resource, handler)
                    self._running[resource] = tasks.create_task(self._serve(server))
                # let new tasks start: a task cancelled before then would not disconnect
                await asyncio.sleep(0)
                for resource in self._running.keys() - self._wanted.keys() - set(self._ceded):
                    if resource in self._servers:
                        await self._servers[resource].prepare_to_hang_up()
                    await self.release(resource)
                await wait_for_event(self._changed, None)

    def close(self) -> None:
        for server in self._servers.values():
            server.close()

    async def _serve(self, server: DevicePluginServer) -> None:
        try:
            await server.run(self._on_new_kubelet)
        finally:
            if self._servers.get(server.resource) is server:
                del self._servers[server.resource]

    def _server_for(self, resource: str, handler: SlotHandler) -> DevicePluginServer:
        if resource not in self._servers:
            server = DevicePluginServer(self._plugin_dir, resource, handler, self._gate, self._on_change)
            server.offer(self._wanted.get(resource), pre_start=self._pre_start)
            self._servers[resource] = server
        return self._servers[resource]
