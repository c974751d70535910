"""Writes objects straight into the lab's etcd, since 50,000 pods take too long through the API."""

import asyncio
import ssl
from collections.abc import Iterable
from itertools import islice

import aiohttp

from bench.fleet.api import Api, Json
from bench.processes import arguments, pid_of
from gpuherd.kube.errors import ApiError
from gpuherd.lab.lab import Lab
from gpuherd.util.codec import encode

_MOST_PUTS = 64  # in one transaction, which may have 1.5 MiB
_ETCD_PREFIXES = {"Node": "minions"}  # the rest are called by their plural


async def seed(lab: Lab, api: Api, objects: Iterable[Json], *, watched: bool) -> None:
    """Writes the objects, and waits until the API server's caches have them all.

    The objects of one transaction share a version, and a watch that resumed among them would skip the rest.
    So `watched` objects are written one by one.
    """
    flag = "--advertise-client-urls="
    etcd = next(arg.removeprefix(flag) for arg in arguments(pid_of(lab.process("etcd"))) if flag in arg)
    tls = ssl.create_default_context(cafile=lab.authority.certificate)
    tls.load_cert_chain(lab.authority.issue("bench"))
    rest, last_of_kind = iter(objects), dict[str, Json]()
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        while batch := list(islice(rest, 1 if watched else _MOST_PUTS)):
            last_of_kind.update((obj["kind"], obj) for obj in batch)
            puts = [{"requestPut": {"key": _key(obj).encode(), "value": encode(obj)}} for obj in batch]
            async with session.post(f"{etcd}/v3/kv/txn", data=encode({"success": puts}), ssl=tls) as answer:
                await answer.read()
    for obj in last_of_kind.values():
        while not await _is_cached(api, obj):  # noqa: ASYNC110
            await asyncio.sleep(0.5)


async def _is_cached(api: Api, obj: Json) -> bool:
    version, metadata = obj["apiVersion"], obj["metadata"]
    scope = f"namespaces/{metadata['namespace']}/" if "namespace" in metadata else ""
    path = f"/{'apis' if '/' in version else 'api'}/{version}/{scope}{_plural(obj)}/{metadata['name']}"
    try:
        await api.send("GET", f"{path}?resourceVersion=0")
    except ApiError as error:
        if error.not_found:
            return False
        raise
    return True


def _key(obj: Json) -> str:
    parts = (
        _ETCD_PREFIXES.get(obj["kind"], _plural(obj)),
        obj["metadata"].get("namespace"),
        obj["metadata"]["name"],
    )
    return "/registry/" + "/".join(filter(None, parts))


def _plural(obj: Json) -> str:
    return f"{obj['kind'].lower()}s"
