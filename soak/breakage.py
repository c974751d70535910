"""The life of a GPU's fault: it is made, reported and acted on, and the card is healed and comes back."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import partial

from soak import api, settling
from soak.api import Api
from soak.cluster import Cluster
from soak.record import Blow, Gpu
from soak.schedule import EVENTS, Fault
from soak.witness import Witness

_AGAIN = 3.0
_FOR_A_POD = 10.0


class Breakage:
    def __init__(self, cluster: Cluster, witness: Witness, client: Api, patience: float) -> None:
        self._cluster = cluster
        self._witness = witness
        self._client = client
        self._expect = partial(settling.expect, record=witness.record, patience=patience)

    async def wait_for_a_pod(self, fault: Fault) -> None:
        """For a while, so that most thorough faults have one to evict."""
        gpu = self._witness.record.machines[fault.target].gpus[fault.card]
        deadline = time.monotonic() + _FOR_A_POD * fault.thorough
        while not self._witness.pods_on(gpu) and time.monotonic() < deadline:  # noqa: ASYNC110 - no event
            await asyncio.sleep(0.2)

    async def carry_out(self, blow: Blow, hold: Callable[[], Awaitable[object]]) -> bool:
        fault, witness = blow.fault, self._witness
        node = self._cluster.nodes[fault.target]
        blow.gpu = gpu = witness.record.machines[fault.target].gpus[fault.card]
        await asyncio.to_thread(node.fault, gpu.name, fault.signal)
        reported = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            if fault.signal in EVENTS:  # one that comes while the agent is down is lost
                tasks.create_task(_repeat(partial(node.fault, gpu.name, fault.signal), reported))
            await self._expect("remembered", partial(settling.out_of_service, witness, gpu))
            reported.set()
        await hold()
        if fault.thorough:
            await self._expect("remembered", partial(settling.emptied, witness, gpu))

        blow.healed = time.time()
        await asyncio.to_thread(node.mend, gpu.name)
        async with asyncio.TaskGroup() as tasks:
            clearing = tasks.create_task(self._clear(gpu))
            await self._expect("settles", partial(settling.in_service, witness, gpu))
            clearing.cancel()
        return True

    async def _clear(self, gpu: Gpu) -> None:
        """As `gpuherd clear` does, for a fault that would not end by itself."""
        asked = None
        while True:
            fault = self._witness.report(gpu).get("fault", {})
            if fault.get("latched") and fault["since"] != asked:
                asked = fault["since"]
                note = {f"clear.gpuherd.io/{gpu.name}": datetime.fromisoformat(asked).isoformat()}
                await self._client.send(
                    "PATCH", f"{api.HERD_NODES}/{gpu.node}", {"metadata": {"annotations": note}}
                )
            await asyncio.sleep(0.2)


async def _repeat(signal: Callable[[], None], done: asyncio.Event) -> None:
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(done.wait(), _AGAIN)
            return
        await asyncio.to_thread(signal)
