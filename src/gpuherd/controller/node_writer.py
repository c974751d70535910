"""The one writer of Nodes' labels and extended resources."""

import logging
from collections.abc import Callable

from gpuherd.controller.queue import WorkQueue
from gpuherd.kube.client import Client
from gpuherd.kube.informer import Informer
from gpuherd.labels.marks import Marks, NewerFormatError, node_patch
from gpuherd.model.core import Node

log = logging.getLogger(__name__)


class NodeWriter:
    """`wanted` says what a node should carry, or None while that is not known. Then nothing changes."""

    def __init__(
        self, nodes: Informer[Node], wanted: Callable[[str], Marks | None], writer: Callable[[], Client]
    ) -> None:
        self.queue = WorkQueue("the labels of node", self._reconcile)
        self._nodes = nodes
        self._wanted = wanted
        self._writer = writer

    async def _reconcile(self, name: str) -> None:
        node = self._nodes.items.get(name)
        if node is None or (marks := self._wanted(name)) is None:
            return
        try:
            patch = node_patch(node, marks)
        except NewerFormatError as error:
            log.warning("%s", error)
            return
        if patch:
            self._nodes.remember(await self._writer().merge_status(node, patch, unchanged=True))
            log.info("node %s: %d labels and %d resources", name, len(marks.labels), len(marks.resources))
