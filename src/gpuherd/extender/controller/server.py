"""The extender's listening ports, and the certificate that each port uses."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from gpuherd.apis.gpuherd.names import CERTIFICATES_SECRET, SCHEDULER_ACCOUNT
from gpuherd.extender.controller.handlers import Extender
from gpuherd.extender.controller.leader_proxy import LeaderProxy, own_host
from gpuherd.extender.controller.routes import Routes
from gpuherd.extender.controller.webhook import webhook_application
from gpuherd.kube.leader_election import LeaderElector
from gpuherd.util.errors import HerdError
from gpuherd.util.probes import Address
from gpuherd.util.tasks import wait_for_event
from gpuherd.util.tls import Listener, TlsKeyPair

log = logging.getLogger(__name__)

_RELOAD_SECONDS = 10.0


@dataclass(frozen=True)
class ExtenderPorts:
    """The addresses and TLS settings of the extender. It is false if nothing is to be served."""

    extender_address: Address | None = None  # for the cluster's scheduler, with the user's certificates
    tls_files: tuple[Path, Path, Path] | None = None  # certificate, key and the clients' CA
    client_names: tuple[str, ...] = ()
    scheduler_address: Address | None = None  # for gpuherd's scheduler, with the Secret's certificates
    webhook_address: Address | None = None
    peer_port: int = 0

    @property
    def use_secret(self) -> bool:
        return bool(self.scheduler_address or self.webhook_address)

    def __bool__(self) -> bool:
        return bool(self.extender_address or self.use_secret)


class ExtenderServer:
    """Serves the extender, the webhook and the port for other replicas, and reloads their certificates."""

    def __init__(
        self, ports: ExtenderPorts, api_server: str, from_secret: Callable[[], TlsKeyPair | None]
    ) -> None:
        self.changed = asyncio.Event()
        self._ports = ports
        self._from_files = TlsKeyPair.read(*ports.tls_files) if ports.tls_files else None
        shared = from_secret if ports.use_secret else lambda: self._from_files
        listen_host, _ = ports.extender_address or ports.scheduler_address or ("", 0)
        host = own_host(api_server) if listen_host in ("", "0.0.0.0", "::") else listen_host
        self._for_peers = Listener((host, ports.peer_port), shared, mutual=False)
        self.peer_address = (
            f"[{host}]:{self._for_peers.port}" if ":" in host else f"{host}:{self._for_peers.port}"
        )
        self._for_cluster_scheduler = ports.extender_address and Listener(
            ports.extender_address, lambda: self._from_files, mutual=True
        )
        self._for_own_scheduler = ports.scheduler_address and Listener(
            ports.scheduler_address, from_secret, mutual=True
        )
        self._for_webhook = ports.webhook_address and Listener(
            ports.webhook_address, from_secret, mutual=False
        )
        self._listeners = list(
            filter(
                None,
                (self._for_peers, self._for_cluster_scheduler, self._for_own_scheduler, self._for_webhook),
            )
        )

    @property
    def why_unready(self) -> str:
        serving = all(listener.serving for listener in self._listeners)
        return (
            "" if serving else f"Secret {CERTIFICATES_SECRET} is missing, or has no usable certificates yet"
        )

    async def run(self, extender: Extender, elector: LeaderElector, synced: asyncio.Event) -> None:
        def leader() -> str:
            return elector.holder.partition("@")[2]

        try:
            async with aiohttp.ClientSession() as session:
                leader_proxy = LeaderProxy(session, leader, lambda: self._for_peers.serving)
                routes = Routes(extender, leader_proxy, lambda: elector.leading, synced)
                await self._for_peers.attach(routes.for_peers())
                if self._for_cluster_scheduler:
                    await self._for_cluster_scheduler.attach(routes.for_schedulers(self._ports.client_names))
                if self._for_own_scheduler:
                    await self._for_own_scheduler.attach(routes.for_schedulers([SCHEDULER_ACCOUNT]))
                if self._for_webhook:
                    await self._for_webhook.attach(webhook_application())
                while True:
                    await self._refresh()
                    await wait_for_event(self.changed, _RELOAD_SECONDS)
        finally:
            for listener in self._listeners:
                await listener.close()

    async def _refresh(self) -> None:
        try:
            if self._ports.tls_files:
                self._from_files = TlsKeyPair.read(*self._ports.tls_files)
        except HerdError as error:
            log.warning(
                "cannot reload the extender's certificate, so the previous one stays in use: %s", error
            )
        for listener in self._listeners:
            try:
                await listener.refresh()
            except HerdError as error:
                log.warning("Secret %s: %s", CERTIFICATES_SECRET, error)
