"""The webhooks, which every replica serves."""

import asyncio
import base64
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec
from aiohttp import web
from msgspec import field

from gpuherd.apis.gpuherd.gpu_quota import GpuQuota
from gpuherd.apis.k8s import core
from gpuherd.apis.k8s.core_full import Pod
from gpuherd.apis.k8s.resource import ResourceClaim
from gpuherd.extender.controller.routes import MAX_BODY, json_response, read_json
from gpuherd.kube.client import Client, ListOptions
from gpuherd.kube.errors import ApiError
from gpuherd.kube.index import Index
from gpuherd.quotas import webhooks
from gpuherd.quotas.admitted import ByQuota, charged_for
from gpuherd.quotas.charges import Amounts, Charge, cost
from gpuherd.quotas.claims import allocated_charge
from gpuherd.quotas.controller.prices import Prices
from gpuherd.quotas.gate import gating_patch
from gpuherd.quotas.ledger import serves_resources
from gpuherd.quotas.reservations import with_reservation
from gpuherd.util.codec import Record, decode_stored, encode
from gpuherd.util.errors import HerdError

T = TypeVar("T")

_PATIENCE_SECONDS = webhooks.TIMEOUT_SECONDS - 2
_RETRY_SECONDS = 0.05


class _Request(Record, frozen=True):
    uid: str
    namespace: str
    subject: msgspec.Raw = field(name="object")
    dry_run: bool = False


class _Review(Record, frozen=True):
    request: _Request


class _Labels(Record, frozen=True):
    labels: dict[str, str] = field(default_factory=dict)


class _NewPod(Record, frozen=True):
    """A pod before it has been given a name and a UID."""

    spec: core.PodSpec
    metadata: _Labels = _Labels()


class QuotaAdmission:
    """Gates new pods, and reserves room for whatever gets GPUs without having passed the gate."""

    def __init__(
        self, client: Client, quotas: Index[GpuQuota], prices: Prices, synced: asyncio.Event
    ) -> None:
        self._client = client
        self._quotas = quotas
        self._prices = prices
        self._synced = synced
        # One for each namespace, so that a replica's own requests do not conflict with each other.
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_BODY)
        application.router.add_post(webhooks.GATE_PATH, self._gate)
        application.router.add_post(webhooks.POD_PATH, self._check)
        application.router.add_post(webhooks.ALLOCATION_PATH, self._check)
        return application

    async def _gate(self, http: web.Request) -> web.Response:
        request: _Request = (await read_json(http, _Review)).request
        pod = _subject(request, _NewPod)
        if not (patch := gating_patch(pod.spec, pod.metadata.labels)):
            return _answer(request, allowed=True)
        return _answer(
            request, allowed=True, patchType="JSONPatch", patch=base64.b64encode(encode(patch)).decode()
        )

    async def _check(self, http: web.Request) -> web.Response:
        request: _Request = (await read_json(http, _Review)).request
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._synced.wait()
                if http.path == webhooks.POD_PATH:
                    await self._check_pod(request)
                else:
                    await self._check_allocation(request)
        except TimeoutError:
            message = "the namespace's GpuQuotas could not be checked in time; see `gpuherd doctor`"
        except HerdError as error:
            message = str(error)
        else:
            return _answer(request, allowed=True)
        return _answer(
            request, allowed=False, status={"code": 403, "reason": "Forbidden", "message": message}
        )

    async def _check_pod(self, request: _Request) -> None:
        pod = _subject(request, Pod)
        charge = await self._prices.apply(lambda pricing: pricing.of_slots(pod))
        await self._reserve(request, pod.metadata.uid, charge, {})

    async def _check_allocation(self, request: _Request) -> None:
        claim = _subject(request, ResourceClaim)
        if claim.pod_groups:  # such a claim names none of its pods
            pods = await self._client.list(ListOptions(Pod, request.namespace, "spec.nodeName="))
        else:
            named = [await self._client.find(Pod, pod.name, request.namespace) for pod in claim.pods[:1]]
            pods = [pod for pod in named if pod]
        if not (claim.pods and any(serves_resources(claim, pod) for pod in pods)):
            charge = allocated_charge(claim, self._prices.fleet)
            await self._reserve(request, claim.metadata.uid, charge, charged_for(claim, pods))

    async def _reserve(self, request: _Request, uid: str, charge: Charge, counted: ByQuota) -> None:
        """Reserves room in each of the namespace's quotas, for what it has not `counted` at the gate.

        Raises OverQuotaError if any has none.
        """
        quotas = self._quotas.get(request.namespace)
        if counted and all(_uncounted(charge, quota, counted) == Amounts() for quota in quotas):
            return  # as for nearly every claim, so it is worth saving the request
        async with self._locks.setdefault(request.namespace, asyncio.Lock()):
            while not await self._try_to_reserve(request, uid, charge, counted):  # noqa: ASYNC110 - a retry
                await asyncio.sleep(_RETRY_SECONDS)

    async def _try_to_reserve(self, request: _Request, uid: str, charge: Charge, counted: ByQuota) -> bool:
        """Returns False if the leader has yet to count a quota, or if someone else wrote its status first."""
        changes = []
        for quota in await self._client.list_if_served(ListOptions(GpuQuota, request.namespace)):
            if not (status := quota.current_status):
                return False
            reserved = with_reservation(quota, status, uid, _uncounted(charge, quota, counted))
            if reserved != status:
                changes.append((quota, reserved))
        try:
            for quota, status in () if request.dry_run else changes:
                await self._client.json_patch(quota, {"/status": status})
        except ApiError as error:
            if error.is_conflict_or_gone:
                return False
            raise
        return True


def _uncounted(charge: Charge, quota: GpuQuota, counted: ByQuota) -> Amounts:
    return cost(charge, quota.spec).beyond(counted.get(quota.name, Amounts()))


def _subject(request: _Request, type_: type[T]) -> T:
    try:
        return decode_stored(request.subject, type_)
    except ValueError as error:
        raise web.HTTPBadRequest(text=f"{str(error)[:300]}\n") from None


def _answer(request: _Request, **response: Any) -> web.Response:
    review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
    return json_response({**review, "response": {"uid": request.uid, **response}})
