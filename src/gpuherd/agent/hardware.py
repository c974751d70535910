"""The agent's view of its GPUs."""

import asyncio
import logging
from collections.abc import Callable

from gpuherd.agent.state import StateFile
from gpuherd.host.discovery import Discovery
from gpuherd.model.api import HerdNodeSpec
from gpuherd.model.gpu import Gpu, Inventory
from gpuherd.pools.gpu_status import adjusted
from gpuherd.support.tasks import on_thread

log = logging.getLogger(__name__)


class Hardware:
    def __init__(self, discovery: Discovery, state: StateFile, on_change: Callable[[], None]) -> None:
        self.scanned = asyncio.Event()
        self._discovery = discovery
        self._state = state
        self._on_change = on_change
        self.found = Inventory()
        self._adjusted = self.found, HerdNodeSpec(), self.found
        self._scan: asyncio.Task[None] | None = None

    @property
    def inventory(self) -> Inventory:
        state = self._state.current
        return self.inventory_for(
            state.serving.settings if state.serving else state.settings or HerdNodeSpec()
        )

    def inventory_for(self, settings: HerdNodeSpec) -> Inventory:
        if self._adjusted[:2] != (self.found, settings):
            self._adjusted = self.found, settings, adjusted(self.found, settings)
        return self._adjusted[2]

    @property
    def usable(self) -> dict[str, Gpu]:
        return {gpu.name: gpu for gpu in self.inventory.gpus if not gpu.problem}

    async def rescan(self) -> None:
        """Callers that arrive during a scan share it."""
        if self._scan is None or self._scan.done():
            self._scan = asyncio.create_task(self._run_scan())
        await asyncio.shield(self._scan)

    async def _run_scan(self) -> None:
        settings = self._state.current.settings
        self._discovery.nvidia.pause = settings.nvidia_pause if settings else ""
        before, self.found = self.found, await on_thread(self._discovery.scan)
        self.scanned.set()
        if self.found == before:
            return
        old, new = ({gpu.name for gpu in inventory.gpus} for inventory in (before, self.found))
        for verb, names in (("found", new - old), ("no longer finding", old - new)):
            if names:
                log.info("%s %s", verb, ", ".join(sorted(names)))
        for problem in self.found.problems:
            if problem not in before.problems:
                log.warning("%s", problem)
        self._on_change()
