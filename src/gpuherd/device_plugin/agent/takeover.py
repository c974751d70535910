"""Passes a resource between a vendor's device plugin and ours, so that the node is never without it.

A kubelet calls whichever plugin has registered last. But when the connection to any plugin of a resource
ends, the kubelet drops that last plugin, and counts no healthy device until the plugin registers again. A
vendor's plugin never does. So before the unneeded plugin stops, `make_kubelet_forget` clears the kubelet's
record of the last plugin.
"""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuherd.apis.gpuherd.migration import MigrationAction
from gpuherd.device_plugin.agent.server import DISCONNECT_DELAY, SOCKET_PATTERN, make_kubelet_forget, register
from gpuherd.device_plugin.agent.servers import DevicePluginServers
from gpuherd.kubelet.proto.device_plugin_grpc import DevicePluginStub
from gpuherd.kubelet.proto.device_plugin_pb2 import Empty
from gpuherd.kubelet.sockets import CALL_ERRORS, cause_of, channel_to, probe_socket, unique_tag
from gpuherd.util.errors import HerdError
from gpuherd.util.tasks import wait_for_event
from gpuherd.vendors.registry import VENDORS
from gpuherd.vendors.resources import is_plugin_resource

log = logging.getLogger(__name__)

_SOCKETS = {
    vendor.plugin_socket: f"{vendor.resource_domain}/" for vendor in VENDORS.values() if vendor.plugin_socket
}
# Seconds for a plugin that has begun to listen to register, which cannot be seen from outside the kubelet.
_TO_REGISTER = 2.0
_RETRY = 2.0
_TIMEOUT = 5.0


class VendorPlugin(NamedTuple):
    """A vendor's running device plugin: its socket's name, and the socket's ctime."""

    socket: str
    since: float


def find_vendor_plugins(plugin_dir: Path) -> dict[str, VendorPlugin]:
    """Returns the vendors' plugins that are listening now, by resource. Socket names identify them."""
    plugins = {}
    for path in plugin_dir.glob("*"):
        for pattern, domain in _SOCKETS.items():
            if (name := re.fullmatch(pattern, path.name)) and is_plugin_resource(domain + name[1]):
                with suppress(OSError):
                    probe_socket(path)
                    plugins[domain + name[1]] = VendorPlugin(path.name, path.stat().st_ctime)
    return plugins


class PluginTakeover:
    """Takes resources over from vendors' plugins, or gives them back, as the pool's migration requires."""

    def __init__(
        self,
        plugin_dir: Path,
        servers: DevicePluginServers,
        on_change: Callable[[], None],
        after_giving_back: Callable[[], Awaitable[None]],
    ) -> None:
        self._plugin_dir = plugin_dir
        self._servers = servers
        self._on_change = on_change
        self._after_giving_back = after_giving_back
        self._wanted: dict[str, tuple[MigrationAction, VendorPlugin]] = {}
        self._done: dict[str, tuple[MigrationAction, VendorPlugin]] = {}
        self._changed = asyncio.Event()

    @property
    def settled(self) -> tuple[str, ...]:
        """The resources that two plugins offer, and for which the kubelet calls the intended plugin."""
        return tuple(sorted(name for name, state in self._wanted.items() if self._done.get(name) == state))

    @property
    def under_way(self) -> bool:
        """Whether a takeover or a hand-back is in progress.

        Until it ends, a registration of ours could cut off the plugin that is to stay.
        """
        return bool(self._wanted or self._done)

    def sync(self, action: MigrationAction, vendor_plugins: Mapping[str, VendorPlugin]) -> None:
        """Sets what `run` should do about each vendor's plugin.

        With no action, a resource of ours for which a vendor's plugin has appeared is given back to that
        plugin.
        """
        wanted = {
            name: (action or "GiveBack", vendor_plugin)
            for name, vendor_plugin in vendor_plugins.items()
            if action or self._servers.has_server(name)
        }
        if wanted != self._wanted:
            self._wanted = dict(wanted)
            self._changed.set()

    async def run(self) -> None:
        while True:
            await wait_for_event(self._changed, None if self._done == self._wanted else _RETRY)
            names = {*self._wanted, *self._done}
            await asyncio.gather(*(self._reconcile(name) for name in names))
            self._on_change()

    async def _reconcile(self, resource: str) -> None:
        if (wanted := self._wanted.get(resource)) == self._done.get(resource):
            return
        age = max(0.0, time.time() - wanted[1].since) if wanted else 0.0
        await asyncio.sleep(max(0.0, _TO_REGISTER - age) if wanted else DISCONNECT_DELAY)
        if wanted != self._wanted.get(resource):
            return
        try:
            if not wanted:
                # or the kubelet would not notice our plugin disconnecting
                await self._servers.register_again(resource)
                del self._done[resource]
                return
            action, vendor_plugin = wanted
            await (
                self._displace(resource) if action == "TakeOver" else self._reinstate(resource, vendor_plugin)
            )
            self._done[resource] = wanted
        except (HerdError, *CALL_ERRORS) as error:
            log.warning("cannot take over or give back %s: %s", resource, cause_of(error))

    async def _displace(self, resource: str) -> None:
        if not await self._servers.register_again(resource):
            raise HerdError("the agent does not offer it yet")
        await make_kubelet_forget(self._plugin_dir, resource)
        self._servers.end_older_streams(resource)
        log.info("took %s over from the vendor's plugin, which can now be stopped", resource)

    async def _reinstate(self, resource: str, vendor_plugin: VendorPlugin) -> None:
        """Gives the resource back to the vendor's plugin.

        The agent registers on that plugin's behalf, since a displaced plugin does not know that it was
        displaced.
        """
        async with asyncio.timeout(_TIMEOUT), channel_to(self._plugin_dir / vendor_plugin.socket) as channel:
            # fails if this is not a device plugin
            await DevicePluginStub(channel).GetDevicePluginOptions(Empty())
        await self._register_for(resource, vendor_plugin)
        await make_kubelet_forget(self._plugin_dir, resource)
        await self._servers.release(resource)
        await asyncio.sleep(DISCONNECT_DELAY)
        await self._register_for(resource, vendor_plugin)
        await self._after_giving_back()
        log.info("gave %s back to the vendor's plugin", resource)

    async def _register_for(self, resource: str, vendor_plugin: VendorPlugin) -> None:
        """Registers the vendor's plugin through a symlink with a new name.

        Newer kubelets refuse a socket that they are already connected to.
        """
        alias = self._plugin_dir / SOCKET_PATTERN.replace("*", f"for-vendor-{unique_tag()}")
        alias.symlink_to(vendor_plugin.socket)
        try:
            await register(self._plugin_dir, resource, alias.name)
        finally:
            alias.unlink(missing_ok=True)  # the connection stays
