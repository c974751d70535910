"""Looks up the node's pods in the kubelet or, failing that, in the API server."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from gpuherd.apis.k8s.core import Pod
from gpuherd.host.processes import pod_names
from gpuherd.kube.client import Client
from gpuherd.kubelet.api import KubeletApi, KubeletDownError
from gpuherd.kubelet.device_checkpoint import PodDeviceEntry
from gpuherd.kubelet.pod_resources import list_device_holders
from gpuherd.util.backoff import Backoff
from gpuherd.util.errors import HerdError

log = logging.getLogger(__name__)

_MIRROR_OF = "kubernetes.io/config.mirror"  # on a mirror pod: the static pod's UID on the node


class PodLookup:
    """Fetches pods on demand.

    Pods are fetched only when a container starts, since even a call to the kubelet costs the API server
    authentication and authorisation reviews.
    """

    def __init__(
        self,
        kubelet: KubeletApi,
        client: Client,
        root: Path,
        kubelet_dir: Path,
        on_change: Callable[[], None],
    ) -> None:
        self.problem = ""  # why the last attempt to list the kubelet's pods failed
        self._kubelet = kubelet
        self._client = client
        self._root = root
        self._kubelet_dir = kubelet_dir
        self._on_change = on_change
        self._pause = Backoff(first=2.0, limit=60.0)
        self._ask_at = 0.0

    async def listing(self, address: str) -> dict[str, Pod] | None:
        """Returns all the node's pods by UID, or None if the kubelet at `address` cannot list them now."""
        if time.monotonic() < self._ask_at or not address:
            return None
        try:
            pods = await self._kubelet.pods(address)
        except HerdError as error:
            if not isinstance(error, KubeletDownError):
                self._ask_at = time.monotonic() + self._pause.next()
            self._set_problem(f"the kubelet at {address} does not list its pods: {error}")
            return None
        self._pause.reset()
        self._set_problem("")
        return {pod.metadata.uid: pod for pod in pods}

    async def fetch(self, uid: str, namespace: str, name: str) -> Pod | None:
        """Returns the pod from the API server, or None if no pod of that name has this UID."""
        if not (pod := await self._client.find(Pod, name, namespace)):
            return None
        return pod if uid in (pod.metadata.uid, pod.metadata.annotations.get(_MIRROR_OF)) else None

    async def fetch_each(self, uids: Iterable[str], entries: Sequence[PodDeviceEntry]) -> dict[str, Pod]:
        """Returns, by UID, the pods in `uids` that can be found in the API server."""
        pods = {}
        for uid in uids:
            name = await self._name_of(uid, entries)
            if name and (pod := await self.fetch(uid, *name)):
                pods[uid] = pod
        return pods

    async def _name_of(self, uid: str, entries: Iterable[PodDeviceEntry]) -> tuple[str, str] | None:
        """Returns a pod's namespace and name, if the node knows them.

        The kubelet's checkpoint has only the UID, and the API server cannot look a pod up by UID.
        """
        if name := pod_names(self._root).get(uid):
            return name
        with suppress(HerdError):
            holders = await list_device_holders(self._kubelet_dir)
            for slot in ((entry.resource, entry.ids[0]) for entry in entries if entry.pod_uid == uid):
                if slot in holders:
                    return holders[slot]
        return None

    def _set_problem(self, problem: str) -> None:
        if problem != self.problem:
            message = f"{problem}; asking the API server" if problem else "the kubelet lists its pods again"
            log.log(logging.WARNING if problem else logging.INFO, "%s", message)
            self.problem = problem
            self._on_change()
