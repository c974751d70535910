"""The agent's wiring and its two loops: one follows the hardware, the other the API server."""

import asyncio
import logging
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from gpuherd.agent.claims import Claims
from gpuherd.agent.hardware import Hardware
from gpuherd.agent.slices import Slices
from gpuherd.agent.state import StateFile, exclusive_use
from gpuherd.host.discovery import Discovery
from gpuherd.kube.client import Client, Selection
from gpuherd.kube.credentials import Credentials
from gpuherd.kube.errors import ApiError, KubeError
from gpuherd.kube.informer import Informer
from gpuherd.kubelet.cdi import ClaimFiles
from gpuherd.kubelet.dra_plugin import DraPlugin, plugin_dir
from gpuherd.model.api import READY, HerdNode
from gpuherd.model.errors import HerdError
from gpuherd.model.gpu import Gpu
from gpuherd.model.meta import find_condition
from gpuherd.model.versions import KubeVersion
from gpuherd.pools.node_status import NOT_REGISTERED, Findings, node_status, offered, shares_were_dropped
from gpuherd.sharing.devices import layout
from gpuherd.support.backoff import Backoff
from gpuherd.support.tasks import wait_for_event

log = logging.getLogger(__name__)

_REGISTRATION_GRACE = 30.0  # a kubelet takes about a second, unless it is itself starting


@dataclass(frozen=True)
class Options:
    node_name: str
    root: Path
    kubelet_dir: Path
    cdi_dir: Path
    nvidia_driver_root: str | None
    scan_interval: float


async def run_agent(options: Options, credentials: Credentials) -> None:
    with exclusive_use(plugin_dir(options.kubelet_dir)):
        async with Client(credentials, f"agent {options.node_name}") as client:
            await Agent(options, client).run()


class Agent:
    def __init__(self, options: Options, client: Client) -> None:
        self._options = options
        self._client = client
        self._changed = asyncio.Event()
        self._started = time.monotonic()
        self._version: KubeVersion | None = None
        self._recoveries = 0

        name, wake, home = options.node_name, self._changed.set, plugin_dir(options.kubelet_dir)
        self._state = StateFile(home)
        discovery = Discovery(options.root, options.nvidia_driver_root, options.cdi_dir)
        self._hardware = Hardware(discovery, self._state, wake)
        files = ClaimFiles(options.cdi_dir, home / "by-path")
        self._claims = Claims(name, client, self._state, self._hardware, files, options.kubelet_dir)
        self._plugin = DraPlugin(options.kubelet_dir, name, self._claims, wake)
        self._herd_nodes = Informer(
            client, Selection(HerdNode, fields=f"metadata.name={name}"), lambda _: wake()
        )
        self._slices = Slices(name, client, wake)

    async def run(self) -> None:
        try:
            await self._plugin.listen()  # first of all: the kubelet must not wait for the API server
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._herd_nodes.run())
                tasks.create_task(self._slices.informer.run())
                tasks.create_task(self._follow_hardware())
                tasks.create_task(self._follow_cluster())
        finally:
            self._plugin.close()  # slices and CDI files stay: pods run on while the agent is replaced

    async def _follow_hardware(self) -> None:
        while True:
            await self._hardware.rescan()
            self._claims.restore()
            await self._plugin.listen()
            await asyncio.sleep(self._options.scan_interval)

    async def _follow_cluster(self) -> None:
        await self._herd_nodes.synced.wait()
        if not self._herd_nodes.items:
            log.warning("waiting for the controller to create HerdNode %s", self._options.node_name)
        await self._slices.informer.synced.wait()
        backoff = Backoff()
        while True:
            try:
                await self._reconcile()
            except HerdError as error:
                lost_race = isinstance(error, ApiError) and error.outdated
                log.log(logging.DEBUG if lost_race else logging.WARNING, "will try again: %s", error)
                await asyncio.sleep(backoff.next(error.retry_after if isinstance(error, KubeError) else 0.0))
            else:
                backoff.reset()
                await wait_for_event(self._changed, self._options.scan_interval)

    async def _reconcile(self) -> None:
        """Compare, and write only what differs. At rest this makes no request."""
        node = self._herd_nodes.items.get(self._options.node_name)
        if node is None:
            return  # the last settings hold, and slices have no owner to be given
        self._state.update(settings=node.spec)
        await self._claims.recover()
        await self._hardware.scanned.wait()
        inventory = self._hardware.inventory
        # After an outage, the server may be back with another version or other gates.
        recoveries = self._herd_nodes.recoveries
        shares_dropped = shares_were_dropped(node) and recoveries == self._recoveries
        if self._version is None or recoveries != self._recoveries:
            if self._version:
                self._slices.informer.recheck()
            self._version, self._recoveries = await self._client.version(), recoveries
        refusal: ApiError | None = None
        try:
            if self._slices.informer.served:
                shares_dropped = await self._offer(
                    node, offered(node.spec, inventory), self._version, shares_dropped
                )
        except ApiError as error:
            if error.outdated:
                raise
            refusal = error
        findings = Findings(
            dra_served=self._slices.informer.served,
            shares_dropped=shares_dropped,
            publish_error=str(refusal or ""),
            registration_error=self._registration_error(node),
        )
        status = node_status(node, inventory, findings, datetime.now(UTC))
        if status != node.status:
            self._herd_nodes.remember(await self._client.update(node, {"/status": status}))
        if refusal:
            raise refusal

    async def _offer(
        self, node: HerdNode, gpus: list[Gpu], version: KubeVersion, shares_dropped: bool
    ) -> bool:
        """Publish the GPUs, and say whether the cluster turned out unable to share them."""
        # A GPU stays shareable while shares are out, or the scheduler would take it for a free one.
        wants_shares = bool(gpus) and (node.spec.max_shares > 1 or self._claims.any_shared)
        whole = layout(gpus, None, version)
        if wants_shares:
            if shares_dropped and self._slices.match(whole):
                return True
            shared = layout(gpus, node.spec.max_shares, version)
            if not self._slices.match(shared):
                await self._slices.publish(shared, node.metadata.owner_references)
            if self._slices.shareable:
                return False
        if not self._slices.match(whole):
            await self._slices.publish(whole, node.metadata.owner_references)
        return wants_shares

    def _registration_error(self, node: HerdNode) -> str:
        if self._plugin.registered:
            return ""
        if self._plugin.refusal:
            return f"the kubelet refused the agent: {self._plugin.refusal}"
        ready = find_condition(node.status.conditions, READY)
        if (
            ready and ready.reason == NOT_REGISTERED
        ) or time.monotonic() - self._started > _REGISTRATION_GRACE:
            return f"no kubelet has registered the agent; is its folder {self._options.kubelet_dir}?"
        return ""
