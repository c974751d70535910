"""Parsing of Kubernetes objects from kubectl's output and from hand-written manifests."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from gpuherd.apis.k8s.core_full import WORKLOADS, Workload
from gpuherd.apis.k8s.meta import ApiObject
from gpuherd.apis.k8s.resource import ResourceClaim, ResourceClaimTemplate
from gpuherd.snapshot.conversion import is_older, upgrade
from gpuherd.snapshot.validation import stray_fields
from gpuherd.util.codec import Record, decode, from_builtins, place_and_cause
from gpuherd.util.documents import normalize, parse_documents

MAX_JSON_BYTES = 2**30
MAX_YAML_BYTES = 64 * 2**20

TypesByKind = Mapping[str, type[ApiObject]]
KindAndObject = tuple[str, ApiObject]  # an object with its kind, which a Workload does not store

_STRICT = (ResourceClaim, ResourceClaimTemplate)  # a field that is dropped would make any pod fit
_JSON = re.compile(rb"(?:\xef\xbb\xbf)?(?=\s*\{)")
# How kubectl begins an object that is not a list. Matching this saves a pass over the rest of the text.
_OBJECT = re.compile(rb'\{\s*"apiVersion":\s*"([\w./-]+)",\s*"kind":\s*"(\w+)(?<!List)"')


class _Header(Record, frozen=True):
    api_version: str = ""
    kind: str = ""
    items: list[msgspec.Raw] | None = None


def read_objects(content: bytes, types: TypesByKind) -> list[KindAndObject]:
    """Parses JSON or YAML into objects. Raises ValueError with a one-line message.

    An object whose kind is not in `types` is read as a Workload if it can be.
    """
    if len(content) > MAX_JSON_BYTES:
        raise ValueError(f"larger than {MAX_JSON_BYTES // 2**30} GiB")
    if start := _JSON.match(content):
        # Most large files are one JSON list, which need not be turned into dicts first.
        try:
            return list(from_json(msgspec.Raw(memoryview(content)[start.end() :]), types))
        except msgspec.DecodeError as error:
            if len(content) > MAX_YAML_BYTES:  # a smaller one may be several objects, or YAML in braces
                raise ValueError(place_and_cause(error)) from None
    elif len(content) > MAX_YAML_BYTES:
        raise ValueError(f"larger than {MAX_YAML_BYTES // 2**20} MiB; save it with -o json")
    documents = parse_documents(content, MAX_YAML_BYTES)
    objects: list[KindAndObject] = []
    for number, document in enumerate(documents, 1):
        try:
            objects += _from_builtins(normalize(document), types, "", "")
        except ValueError as error:
            where = f"document {number}: " if len(documents) > 1 else ""
            raise ValueError(f"{where}{error}") from None
    return objects


def from_json(
    raw: msgspec.Raw, types: TypesByKind, api_version: str = "", kind: str = "", *, listed: bool = False
) -> Iterator[KindAndObject]:
    """Yields the object that `raw` holds, or the objects of a list.

    `api_version` and `kind` are defaults, because the entries of a typed list do not repeat them.
    """
    start = _OBJECT.match(raw)
    header = _Header(start[1].decode(), start[2].decode()) if start else decode(raw, _Header)
    api_version, kind = header.api_version or api_version, header.kind or kind
    if kind.endswith("List") and not listed:  # each further level would be another pass over the text
        for item in header.items or ():
            yield from from_json(item, types, api_version, kind.removesuffix("List"), listed=True)
        return
    if (type_ := _type_for(api_version, kind, types)) and not is_older(api_version):
        with suppress(msgspec.ValidationError):
            if (obj := decode(raw, type_)).metadata.uid or type_ not in _STRICT:
                yield kind, obj
                return
    yield from _from_builtins(normalize(decode(raw, object)), types, api_version, kind)


def _from_builtins(manifest: Any, types: TypesByKind, api_version: str, kind: str) -> Iterator[KindAndObject]:
    if isinstance(manifest, dict):
        api_version, kind = manifest.get("apiVersion") or api_version, manifest.get("kind") or kind
    if isinstance(manifest, list) or (isinstance(manifest, dict) and str(kind).endswith("List")):
        items = manifest if isinstance(manifest, list) else manifest.get("items", [])
        for item in items if isinstance(items, list) else [items]:
            yield from _from_builtins(item, types, api_version, str(kind).removesuffix("List"))
        return
    if not (
        isinstance(manifest, dict) and all(isinstance(value, str) and value for value in (api_version, kind))
    ):
        raise ValueError("it holds something with no apiVersion or no kind, which is not a Kubernetes object")
    name, type_ = "", _type_for(api_version, kind, types)
    if isinstance(metadata := manifest.get("metadata"), dict):
        if "generateName" in metadata:
            metadata.setdefault("name", str(metadata["generateName"]).rstrip("-."))
        name = f" {str(metadata.get('name', ''))[:253]}".rstrip()
    if kind not in types:
        letters = re.sub("[^a-z]", "", kind.lower())
        for meant in (known for known in types if known.lower() == letters):
            shown = kind if kind.isalpha() else repr(kind[:64])
            raise ValueError(f"there is no kind {shown}, but there is {meant}")
    try:
        if type_:
            upgrade(api_version, kind, manifest)
        if type_ and type_ in _STRICT:
            for stray in stray_fields(manifest, type_):
                raise ValueError(stray)
        yield kind, from_builtins(manifest, type_ or Workload)
    except ValueError as error:
        if type_ or kind in WORKLOADS:
            raise ValueError(f"{kind}{name}: {place_and_cause(error)}") from None


def _type_for(api_version: str, kind: str, types: TypesByKind) -> type[ApiObject] | None:
    """Returns the type for the kind, or None. The API group is checked, since other projects have a Node or
    Event too.
    """
    if not (type_ := types.get(kind)) or type_.api_version == api_version:
        return type_
    group, expected = (version.rpartition("/")[0] for version in (api_version, type_.api_version))
    return type_ if group == expected or is_older(api_version) else None
