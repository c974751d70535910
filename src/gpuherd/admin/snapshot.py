"""Reading what `why` needs of a live cluster. It only lists and gets."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace

from gpuherd.admin.files import SHAPES
from gpuherd.allocation.cluster import Cluster
from gpuherd.explanation.subjects import Subject, Target
from gpuherd.kube.client import Client, Selection
from gpuherd.kube.credentials import Credentials
from gpuherd.kube.errors import ApiError, KubeError
from gpuherd.model.api import HerdNode
from gpuherd.model.core import UNENDED_PODS, Event
from gpuherd.model.dra import DeviceClass, ResourceClaim, ResourceClaimTemplate, ResourceSlice
from gpuherd.model.errors import HerdError
from gpuherd.model.meta import ApiObject
from gpuherd.model.older import DRA_GROUP, DRA_VERSIONS
from gpuherd.model.scheduling import WORKLOADS, Namespace, Node, Pod, Workload
from gpuherd.model.taints import DeviceTaintRule
from gpuherd.support.objects import from_json

_ESSENTIAL = (ResourceSlice, ResourceClaim, DeviceClass)


async def read_cluster(
    credentials: Credentials, target: Target | None, namespaces: set[str]
) -> tuple[Cluster, list[Subject]]:
    async with Client(credentials, "cli") as client:
        reader = _Reader(client)
        version = await client.version()
        await _all(
            reader.read_gates(),
            *(reader.read(Selection(kind)) for kind in (*_ESSENTIAL, Node, DeviceTaintRule, HerdNode)),
            reader.read(Selection(Pod, fields=UNENDED_PODS)),
            *(reader.read(Selection(ResourceClaimTemplate, namespace)) for namespace in namespaces),
            *(reader.read_namespace(namespace) for namespace in namespaces),
        )
        if lacking := [f"{kind.plural}.{DRA_GROUP}" for kind in _ESSENTIAL if kind.kind in reader.unread]:
            raise HerdError(
                f"you may not list {', '.join(lacking)} across the cluster, and no answer is sound without "
                "that; docs/why.md has a role that will do"
            )
        await _all(*(reader.read_target(target, namespace) for namespace in namespaces))
    cluster = Cluster(version, reader.gates).having(reader.objects)
    return replace(cluster, unread=reader.unread), reader.workloads


class _Reader:
    def __init__(self, client: Client) -> None:
        self.objects: list[ApiObject] = []
        self.workloads: list[Subject] = []
        self.gates: dict[str, bool] = {}
        self.unread: dict[str, str] = {}
        self._client = client

    async def read(self, selection: Selection[ApiObject]) -> None:
        """In the newest version that is served. A kind that is not served has no objects."""
        kind = selection.kind
        dra = kind.api_version.startswith(f"{DRA_GROUP}/")
        for api_version in [f"{DRA_GROUP}/{one}" for one in DRA_VERSIONS] if dra else [kind.api_version]:
            try:
                async for page in self._client.pages(replace(selection, kind=_served_as(kind, api_version))):
                    for raw in page.items or ():
                        self.objects += (one for _, one in from_json(raw, SHAPES, api_version, kind.kind))
                return
            except ValueError as error:
                raise KubeError(f"the cluster's {error}") from None
            except ApiError as error:
                if error.forbidden:
                    self.unread[kind.kind] = f"you may not list {kind.plural}"
                    return
                if not error.not_found:
                    raise

    async def read_gates(self) -> None:
        with suppress(KubeError):  # few may read them, and the objects mostly show them
            self.gates = await self._client.feature_gates()

    async def read_namespace(self, name: str) -> None:
        with suppress(ApiError):  # only admin access depends on it
            self.objects.append(await self._client.get(Namespace, name))

    async def read_target(self, target: Target | None, namespace: str) -> None:
        """It may have ended, and its owner may be allowed to read no other namespace."""
        if Pod.kind in self.unread:
            await self.read(Selection(Pod, namespace))
        if target and target.kind == Pod.kind:
            name = target.name.replace("\\", "\\\\").replace(",", "\\,").replace("=", "\\=")
            await self.read(
                Selection(Event, namespace, f"involvedObject.kind=Pod,involvedObject.name={name}")
            )
            self.objects += await self._get(Pod, target.name, namespace)
        elif target and target.kind in WORKLOADS:
            kind = _served_as(Workload, WORKLOADS[target.kind], f"{target.kind.lower()}s")
            self.workloads += (
                Subject(target.kind, one.key, one) for one in await self._get(kind, target.name, namespace)
            )

    async def _get(self, kind: type[ApiObject], name: str, namespace: str) -> list[ApiObject]:
        try:
            return [await self._client.get(kind, name, namespace)]
        except ApiError as error:
            if error.not_found:
                return []
            raise


def _served_as(kind: type[ApiObject], api_version: str, plural: str = "") -> type[ApiObject]:
    return type(kind.__name__, (kind,), {"api_version": api_version, "plural": plural or kind.plural})


async def _all(*work: Awaitable[None]) -> None:
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if outcome:
            raise outcome
