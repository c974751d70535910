"""Works through nodes a few at a time, and waits for each."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.migration import MIGRATION
from gpuherd.apis.k8s.core import Node
from gpuherd.kube.batch import poll
from gpuherd.kube.client import Client
from gpuherd.kube.errors import ApiError
from gpuherd.labels.ownership import metadata_patch
from gpuherd.util.errors import HerdError

_USUAL_DELAY = 8.0


class RollingRunner:
    """Runs the steps of a takeover or rollback, and reports progress. `seconds` limits each wait."""

    def __init__(self, client: Client, progress: Callable[[str], None], seconds: float) -> None:
        self.client = client
        self.progress = progress
        self.seconds = seconds

    async def run(self, nodes: Sequence[str], work: Callable[[str], Awaitable[str]], at_once: int) -> None:
        """Runs `work` on each node, `at_once` at a time. `work` returns the outcome to print.

        After a node has failed no other node is begun, and HerdError is raised once the running ones end.
        """
        queue, done, failures = iter(nodes), list[str](), list[str]()

        async def worker() -> None:
            while not failures and (name := next(queue, None)):
                try:
                    outcome = await work(name)
                except HerdError as error:
                    failures.append(f"node {name}: {error}")
                else:
                    done.append(name)
                    self.progress(f"{name}: {outcome} ({len(done)} of {len(nodes)})")

        await asyncio.gather(*(worker() for _ in range(at_once)))
        for failure in failures[1:]:
            self.progress(failure)
        if failures:
            raise HerdError(f"stopped with {len(done)} of {len(nodes)} done, at {failures[0]}")

    async def wait(
        self, name: str, awaited: Callable[[Node, HerdNode], Awaitable[str | None]], advice: str
    ) -> None:
        """Polls until `awaited`, which says what is yet to happen, returns None.

        Raises HerdError, with `advice`, when the time is up.
        """
        report_at = time.monotonic() + _USUAL_DELAY
        what: str | None = None
        async for _ in poll(self.seconds):
            if not (what := await awaited(*await self.read(name))):
                return
            if time.monotonic() > report_at:
                self.progress(f"{name}: waiting for {what}")
                report_at = float("inf")
        raise HerdError(f"gave up after {self.seconds:g} s waiting for {what}; {advice}")

    async def read(self, name: str) -> tuple[Node, HerdNode]:
        return await self.client.get(Node, name), await self.client.get(HerdNode, name)

    async def patch_metadata(self, name: str, changed: Callable[[Node], Node]) -> Node:
        """Writes the labels and annotations of `changed(node)` in one patch, and retries on a conflict.

        The patch applies only to the version of the Node that it was worked out from.
        """
        while True:
            node = await self.client.get(Node, name)
            try:
                return await self.client.merge_patch(
                    node, metadata_patch(node, changed(node)), unchanged=True
                )
            except ApiError as error:
                if not error.is_conflict_or_gone:
                    raise

    async def set_phase(self, node: Node, phase: str) -> None:
        await self.client.merge_patch(node, {"metadata": {"labels": {MIGRATION: phase}}})
