"""The gRPC side of a DRA driver: its two sockets, registration, prepare and unprepare."""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from grpclib.server import Stream

from gpuherd.apis.checkpoint import ClaimId
from gpuherd.apis.k8s.resource import DRIVER
from gpuherd.dra.agent import health_stream
from gpuherd.kubelet.proto import dra_pb2, registration_pb2
from gpuherd.kubelet.proto.dra_grpc import DRAPluginBase
from gpuherd.kubelet.proto.registration_grpc import RegistrationBase
from gpuherd.kubelet.sockets import CallGate, ServedSocket, remove_dead_sockets, unique_tag
from gpuherd.util.errors import HerdError

log = logging.getLogger(__name__)

T = TypeVar("T")


class PreparedDevice(NamedTuple):
    """One device in the answer to a prepare call."""

    request: str
    device: str
    cdi_ids: list[str]
    share_id: str = ""


class ClaimHandler(Protocol):
    """Prepares and unprepares one driver's claims.

    Both calls return a result for every claim, by UID, so that one claim's failure does not fail the others.
    """

    async def prepare(self, claims: Sequence[ClaimId]) -> Mapping[str, list[PreparedDevice] | HerdError]: ...

    async def unprepare(self, claims: Sequence[ClaimId]) -> Mapping[str, HerdError | None]: ...


def plugin_dir(kubelet_dir: Path, driver: str = DRIVER) -> Path:
    """Returns the driver's own directory under the kubelet's."""
    return kubelet_dir / "plugins" / driver


class DraPlugin(RegistrationBase):
    """Registers a DRA driver with the kubelet, and passes the kubelet's calls to a `ClaimHandler`."""

    def __init__(
        self,
        kubelet_dir: Path,
        pool: str,
        handler: ClaimHandler,
        gate: CallGate,
        on_change: Callable[[], None],
        driver: str = DRIVER,
    ) -> None:
        self._driver = driver
        self.registered = False
        self.refusal = ""  # why the driver is not registered, where that is known
        self._on_change = on_change
        self.health = health_stream.HealthStream(pool)
        tag = unique_tag()
        claims = _ClaimService(pool, handler, gate)
        self._service = ServedSocket(plugin_dir(kubelet_dir, driver) / f"dra-{tag}.sock", claims, self.health)
        self._registration = ServedSocket(kubelet_dir / "plugins_registry" / f"{driver}-{tag}-reg.sock", self)

    async def listen(self) -> None:
        """Opens both sockets unless both are intact. A new socket makes the kubelet register the driver."""
        if self._service.intact and self._registration.intact:
            return
        self.remove_dead_sockets()
        try:
            await self._service.open()
            await self._registration.open()
        except HerdError as error:  # not fatal: the error may clear, and meanwhile it is reported
            self._set_registration(False, str(error))

    def remove_dead_sockets(self) -> None:
        """Removes the sockets of instances of this driver that have ended.

        The kubelet calls the instance that registered last, for as long as that instance's socket exists.
        """
        remove_dead_sockets(self._registration.path.parent, f"{self._driver}-*.sock")
        remove_dead_sockets(self._service.path.parent, "dra*.sock")

    def _set_registration(self, registered: bool, refusal: str) -> None:
        if refusal and refusal != self.refusal:
            log.warning("%s", refusal)
        self.registered, self.refusal = registered, refusal
        self._on_change()

    def close(self) -> None:
        self._registration.close()
        self._service.close()

    async def GetInfo(
        self, stream: Stream[registration_pb2.InfoRequest, registration_pb2.PluginInfo]
    ) -> None:
        await stream.recv_message()
        endpoint = str(self._service.path.absolute())
        health = health_stream.SERVICES if self._driver == DRIVER else ()
        await stream.send_message(
            registration_pb2.PluginInfo(
                type="DRAPlugin",
                name=self._driver,
                endpoint=endpoint,
                supported_versions=["v1.DRAPlugin", *health],
            )
        )

    async def NotifyRegistrationStatus(
        self, stream: Stream[registration_pb2.RegistrationStatus, registration_pb2.RegistrationStatusResponse]
    ) -> None:
        if status := await stream.recv_message():
            if status.plugin_registered:
                self._set_registration(True, "")
                log.info("registered with the kubelet as %s", self._driver)
            else:
                self._set_registration(False, f"the kubelet refused the agent: {status.error}")
        await stream.send_message(registration_pb2.RegistrationStatusResponse())


class _ClaimService(DRAPluginBase):
    def __init__(self, pool: str, handler: ClaimHandler, gate: CallGate) -> None:
        self._pool = pool
        self._gate = gate
        self._handler = handler

    async def NodePrepareResources(
        self, stream: Stream[dra_pb2.NodePrepareResourcesRequest, dra_pb2.NodePrepareResourcesResponse]
    ) -> None:
        outcomes = await self._in_time(self._handler.prepare, _claim_ids(await stream.recv_message()))
        results = {uid: self._result(outcome) for uid, outcome in outcomes.items()}
        await stream.send_message(dra_pb2.NodePrepareResourcesResponse(claims=results))

    async def NodeUnprepareResources(
        self, stream: Stream[dra_pb2.NodeUnprepareResourcesRequest, dra_pb2.NodeUnprepareResourcesResponse]
    ) -> None:
        outcomes = await self._in_time(self._handler.unprepare, _claim_ids(await stream.recv_message()))
        results = {
            uid: dra_pb2.NodeUnprepareResourceResponse(error=str(error or ""))
            for uid, error in outcomes.items()
        }
        await stream.send_message(dra_pb2.NodeUnprepareResourcesResponse(claims=results))

    def _result(self, outcome: list[PreparedDevice] | HerdError) -> dra_pb2.NodePrepareResourceResponse:
        if isinstance(outcome, HerdError):
            return dra_pb2.NodePrepareResourceResponse(error=str(outcome))
        devices = [
            dra_pb2.Device(
                request_names=[request],
                pool_name=self._pool,
                device_name=name,
                cdi_device_ids=ids,
                share_id=share_id or None,
            )
            for request, name, ids, share_id in outcome
        ]
        return dra_pb2.NodePrepareResourceResponse(devices=devices)

    async def _in_time(
        self, call: Callable[[Sequence[ClaimId]], Awaitable[Mapping[str, T]]], claims: Sequence[ClaimId]
    ) -> Mapping[str, T | HerdError]:
        try:
            async with self._gate.answering():
                return await call(claims)
        except HerdError as error:
            log.warning("%s: %s", ", ".join(map(str, claims)), error)
            return {claim.uid: error for claim in claims}


def _claim_ids(
    request: dra_pb2.NodePrepareResourcesRequest | dra_pb2.NodeUnprepareResourcesRequest | None,
) -> list[ClaimId]:
    claims = request.claims if request else ()
    return [ClaimId(uid=claim.uid, namespace=claim.namespace, name=claim.name) for claim in claims]


async def prepare_each(
    claims: Sequence[ClaimId], prepare: Callable[[ClaimId], Awaitable[list[PreparedDevice]]]
) -> dict[str, list[PreparedDevice] | HerdError]:
    """Awaits `prepare` for one claim after another, and returns each claim's devices or error by UID."""
    outcomes: dict[str, list[PreparedDevice] | HerdError] = {}
    for claim in claims:
        try:
            outcomes[claim.uid] = await prepare(claim)
        except HerdError as error:
            log.warning("cannot prepare %s: %s", claim, error)
            outcomes[claim.uid] = error
    return outcomes


def unprepare_each(
    claims: Sequence[ClaimId], forget: Callable[[ClaimId], None]
) -> dict[str, HerdError | None]:
    """Calls `forget` for each claim, and returns each claim's error or None by UID."""
    outcomes: dict[str, HerdError | None] = dict.fromkeys(claim.uid for claim in claims)
    for claim in claims:
        try:
            forget(claim)
        except HerdError as error:
            log.warning("cannot unprepare %s: %s", claim, error)
            outcomes[claim.uid] = error
    return outcomes
