"""Writes the HerdNode's status."""

import logging
import time

from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeStatus
from gpuherd.kube.client import Client
from gpuherd.kube.dropped_fields import DroppedFieldsGuard
from gpuherd.kube.informer import Informer
from gpuherd.util.backoff import Backoff

log = logging.getLogger(__name__)


class StatusWriter:
    """Writes the HerdNode's status when it differs from the stored status.

    An outdated CRD drops fields, so the stored status never matches. The same status is then resent only with
    backoff, which prevents a write loop.
    """

    def __init__(self, client: Client, herd_nodes: Informer[HerdNode]) -> None:
        self._client = client
        self._herd_nodes = herd_nodes
        self._guard = DroppedFieldsGuard[HerdNodeStatus]()
        self._pause = Backoff(first=10.0, limit=300.0)
        self._resend_at = 0.0

    async def write(self, node: HerdNode, status: HerdNodeStatus) -> None:
        if status == node.status:
            return
        was_sent = self._guard.is_current(node.name, wanted=status, stored=node.status)
        if was_sent and time.monotonic() < self._resend_at:
            return
        stored = self._herd_nodes.store_write(await self._client.json_patch(node, {"/status": status})).status
        if stored == status:
            self._pause.reset()
        else:
            log.warning("the API server has dropped fields of the status; upgrade gpuherd's CRDs")
            self._guard.record(node.name, sent=status, stored=stored)
            self._resend_at = time.monotonic() + self._pause.next()
