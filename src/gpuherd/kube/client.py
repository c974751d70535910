"""Typed requests to the API server."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar
from urllib.parse import quote

import msgspec

from gpuherd.apis.k8s.core import Pod
from gpuherd.apis.k8s.meta import ApiObject
from gpuherd.apis.k8s.versions import KubeVersion
from gpuherd.kube.credentials import Credentials
from gpuherd.kube.errors import ApiError, KubeError, Status
from gpuherd.kube.transport import Transport
from gpuherd.util.codec import Record, decode_stored, encode, to_builtins

T = TypeVar("T")
K = TypeVar("K", bound=ApiObject)

PAGE_SIZE = 500
_ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
# The server would decode a patch twice, to warn of unknown fields. Callers read back what it has stored.
_NO_WARNINGS = {"fieldValidation": "Ignore"}
_GATE = re.compile(rb'\nkubernetes_feature_enabled\{name="(\w+)"[^}]*\} ([01])')


@dataclass(frozen=True)
class ListOptions(Generic[K]):
    """Selects objects of one kind for a list or a watch. An empty namespace means all namespaces."""

    kind: type[K]
    namespace: str = ""
    fields: str = ""
    labels: str = ""

    @property
    def path(self) -> str:
        return _path(self.kind, self.namespace)

    @property
    def query(self) -> dict[str, str]:
        return {
            key: value
            for key, value in (("fieldSelector", self.fields), ("labelSelector", self.labels))
            if value
        }


class ListMeta(Record, frozen=True):
    resource_version: str = ""
    continue_token: str = msgspec.field(default="", name="continue")


class Page(Record, frozen=True):
    """One page of a list, with its items not yet decoded."""

    metadata: ListMeta
    items: list[msgspec.Raw] | None = None


class WatchEvent(Record, frozen=True):
    type: str
    object: msgspec.Raw  # its shape depends on the type


class _VersionInfo(Record, frozen=True):
    git_version: str


class _Review(Record, frozen=True):
    status: msgspec.Raw


class Client:
    """A typed client of the API server. A request that fails raises KubeError.

    A parameter named `seen` is the object as the caller last read it.
    """

    def __init__(self, credentials: Credentials, program: str, *, many_watches: bool = False) -> None:
        self._transport = Transport(credentials, program, many_watches=many_watches)
        self.forbidden = self._transport.forbidden
        self.metrics = self._transport.metrics

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._transport.close()

    async def version(self) -> KubeVersion:
        return KubeVersion.parse((await self._call("GET", "/version", _VersionInfo)).git_version)

    async def serves(self, group: str) -> bool:
        """Returns whether the API server serves an API group."""
        try:
            await self._call("GET", f"/apis/{group}", Record)
        except ApiError as error:
            if error.not_found:
                return False
            raise
        return True

    async def feature_gates(self) -> dict[str, bool]:
        """Returns the API server's feature gates, which only its metrics expose."""
        async with self._transport.open("GET", "/metrics") as response:
            return {name.decode(): on == b"1" for name, on in _GATE.findall(await response.read())}

    async def get(self, kind: type[K], name: str, namespace: str = "") -> K:
        return await self._call("GET", _path(kind, namespace, name), kind)

    async def find(self, kind: type[K], name: str, namespace: str = "") -> K | None:
        """Returns the object, or None if it does not exist."""
        try:
            return await self.get(kind, name, namespace)
        except ApiError as error:
            if error.not_found:
                return None
            raise

    async def log(self, pod: Pod, container: str, *, lines: int, size: int, previous: bool = False) -> bytes:
        """Returns the last lines of a container's log, cut off at `size` bytes.

        With `previous`, the log is from before the container's last restart.
        """
        query = {"container": container, "tailLines": str(lines), "limitBytes": str(size)}
        query["previous"] = str(previous).lower()
        async with self._transport.open("GET", _path_of(pod) + "/log", query=query, seconds=10) as response:
            return await response.read()

    async def proxied(self, pod: ApiObject, port: int, route: str, type_: type[T], seconds: float) -> T:
        """Sends a GET request to a pod through the API server's proxy, and decodes the answer."""
        path = f"{_path_of(pod)}:{port}/proxy{route}"
        async with self._transport.open("GET", path, seconds=seconds) as response:
            return _parse(await response.read(), type_)

    async def proxied_to_service(
        self, namespace: str, target: str, route: str, query: Mapping[str, str], seconds: float
    ) -> bytes:
        """Sends a GET request through the API server's proxy to `target`, which is SERVICE:PORT."""
        path = f"/api/v1/namespaces/{quote(namespace, safe='')}/services/{quote(target, safe=':')}/proxy"
        async with self._transport.open("GET", path + route, query=query, seconds=seconds) as response:
            return await response.read()

    async def create(self, new: K, *, dry_run: bool = False) -> K:
        body = {"apiVersion": new.api_version, "kind": new.kind, **to_builtins(new)}
        path, query = _path(type(new), new.metadata.namespace), {"dryRun": "All"} if dry_run else None
        return await self._call("POST", path, type(new), query=query, body=body)

    async def json_patch(self, seen: K, fields: Mapping[str, object]) -> K:
        """Replaces whole fields, given as JSON pointers. It fails if the object has changed since `seen`."""
        fields = {"/metadata/resourceVersion": seen.metadata.resource_version, **fields}
        patch = [{"op": "add", "path": pointer, "value": value} for pointer, value in fields.items()]
        path = _path_of(seen) + ("/status" if any(field.startswith("/status") for field in fields) else "")
        return await self._call("PATCH", path, type(seen), query=_NO_WARNINGS, body=patch)

    async def annotate(self, seen: K, key: str, value: str | None) -> K:
        """Sets one annotation, or removes it for None, even if the object has changed since `seen`."""
        return await self.merge_patch(seen, {"metadata": {"annotations": {key: value}}})

    async def merge_patch(self, seen: K, patch: Mapping[str, Any], *, unchanged: bool = False) -> K:
        """Applies a merge patch. With `unchanged`, it fails if the object has changed since `seen`."""
        if unchanged:
            metadata = {**patch.get("metadata", {}), "resourceVersion": seen.metadata.resource_version}
            patch = {**patch, "metadata": metadata}
        return await self._call("PATCH", _path_of(seen), type(seen), body=patch)

    async def merge_patch_status(
        self, seen: K, patch: Mapping[str, Any], *, unchanged: bool = False, dry_run: bool = False
    ) -> K:
        """Applies a merge patch through the status subresource.

        It fails if the object has been replaced since `seen`, or with `unchanged`, if it has changed at all.
        The patch may set labels and annotations too, so the caller needs no right to change a spec.
        """
        guard = (
            {"resourceVersion": seen.metadata.resource_version} if unchanged else {"uid": seen.metadata.uid}
        )
        body = {**patch, "metadata": {**patch.get("metadata", {}), **guard}}
        query = _NO_WARNINGS | ({"dryRun": "All"} if dry_run else {})
        return await self._call("PATCH", _path_of(seen) + "/status", type(seen), query=query, body=body)

    async def strategic_patch_status(self, seen: K, patch: Mapping[str, Any]) -> K:
        """Patches a built-in kind's status. Unlike a merge patch, this can change a single condition."""
        body = {**patch, "metadata": {"uid": seen.metadata.uid}}
        return await self._call("PATCH", _path_of(seen) + "/status", type(seen), body=body, strategic=True)

    async def bind(self, pod: Pod, node: str, annotations: Mapping[str, str]) -> None:
        """Binds a pod to a node, and sets the annotations on the pod in the same write."""
        metadata = {"name": pod.name, "uid": pod.metadata.uid, "annotations": annotations}
        body = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": metadata,
            "target": {"kind": "Node", "name": node},
        }
        await self._call("POST", _path_of(pod) + "/binding", Record, body=body)

    async def evict(self, pod: Pod, *, dry_run: bool = False) -> None:
        """Posts an Eviction. Callers use `eviction.evict_pod`, which interprets the answer."""
        options = {"preconditions": {"uid": pod.metadata.uid}, "dryRun": ["All"] if dry_run else []}
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name},
            "deleteOptions": options,
        }
        await self._call("POST", _path_of(pod) + "/eviction", Record, body=body)

    async def review(self, api_version: str, kind: str, spec: object, status: type[T]) -> T:
        """Posts a review, such as a SubjectAccessReview, and returns its status. Nothing is stored."""
        body = {"apiVersion": api_version, "kind": kind, "spec": spec}
        answer = await self._call("POST", f"/apis/{api_version}/{kind.lower()}s", _Review, body=body)
        return _parse(answer.status, status)

    async def delete(self, seen: ApiObject, *, any_version: bool = False, foreground: bool = False) -> None:
        """Deletes the object, and never a later one of the same name.

        Without `any_version`, it fails if the object has changed since `seen`. With `foreground`, the object
        stays until all that it owns is gone.
        """
        version = None if any_version else seen.metadata.resource_version
        body = {
            "preconditions": {"uid": seen.metadata.uid, "resourceVersion": version},
            "propagationPolicy": "Foreground" if foreground else None,
        }
        await self._call("DELETE", _path_of(seen), Record, body=body)

    async def pages(self, list_options: ListOptions[K], size: int = PAGE_SIZE) -> AsyncIterator[Page]:
        """Yields one consistent list, a page at a time. If the list expires, the caller must start again."""
        query = {**list_options.query, "limit": str(size)}
        while True:
            page = await self._call("GET", list_options.path, Page, query=query)
            yield page
            if not page.metadata.continue_token:
                return
            query["continue"] = page.metadata.continue_token

    async def each(self, list_options: ListOptions[K]) -> AsyncIterator[K]:
        """Yields the selected objects, holding only one page in memory."""
        async for page in self.pages(list_options):
            for item in page.items or ():
                yield _parse(item, list_options.kind)

    async def names(self, list_options: ListOptions[K]) -> list[str]:
        """Returns the selected objects' names. The server sends only their metadata."""
        path, query = list_options.path, list_options.query
        async with self._transport.open("GET", path, query=query, accept=_ONLY_METADATA) as response:
            return [_parse(item, ApiObject).name for item in _parse(await response.read(), Page).items or ()]

    async def list(self, list_options: ListOptions[K]) -> list[K]:
        return [obj async for obj in self.each(list_options)]

    async def list_if_served(self, list_options: ListOptions[K]) -> Sequence[K]:
        """Lists the objects, or returns an empty list if the cluster does not serve the kind."""
        try:
            return await self.list(list_options)
        except ApiError as error:
            if error.not_found:
                return []
            raise

    async def watch(
        self,
        list_options: ListOptions[K],
        options: Mapping[str, str],
        on_open: Callable[[], None] = lambda: None,
    ) -> AsyncGenerator[WatchEvent]:
        """Yields watch events until the server ends the watch. The caller must set the timeout."""
        query = {**list_options.query, "watch": "true", "allowWatchBookmarks": "true", **options}
        async with self._transport.open("GET", list_options.path, query=query, seconds=None) as response:
            on_open()
            rest = b""
            async for chunk in response.content.iter_any():  # aiohttp limits a line to 512 KiB
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    event = _parse(line, WatchEvent)
                    if event.type == "ERROR":
                        raise ApiError(_parse(event.object, Status))
                    yield event

    async def _call(
        self,
        method: str,
        path: str,
        type_: type[T],
        *,
        query: Mapping[str, str] | None = None,
        body: object = None,
        strategic: bool = False,
    ) -> T:
        patch_type = "json-patch" if isinstance(body, list) else "merge-patch"
        if strategic:
            patch_type = "strategic-merge-patch"
        async with self._transport.open(
            method,
            path,
            query=query,
            body=None if body is None else encode(body),
            content_type=f"application/{patch_type}+json" if method == "PATCH" else "application/json",
        ) as response:
            return _parse(await response.read(), type_)


def _path(kind: type[ApiObject], namespace: str, name: str = "") -> str:
    parts = ["apis" if "/" in kind.api_version else "api", kind.api_version]
    parts += ["namespaces", quote(namespace, safe="")] if namespace else []
    parts += [kind.plural, quote(name, safe="")] if name else [kind.plural]
    return "/" + "/".join(parts)


def _path_of(seen: ApiObject) -> str:
    return _path(type(seen), seen.metadata.namespace, seen.name)


def _parse(data: bytes | msgspec.Raw, type_: type[T]) -> T:
    try:
        return decode_stored(data, type_)
    except msgspec.DecodeError as error:
        raise KubeError(f"the API server's answer is not a {type_.__name__}: {error}") from error
