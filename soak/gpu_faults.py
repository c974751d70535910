"""The life of a GPU's fault: it is made, reported and acted on, and the card is healed and comes back."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial

from gpuherd.lab.vendors.nvidia.driver import uuid_of
from soak import api, convergence
from soak.api import Api
from soak.cluster import Cluster
from soak.record import Gpu, InjectedFault
from soak.recorder import Recorder
from soak.schedule import EVENTS, Fault

_AGAIN = 3.0
_FOR_A_POD = 10.0


class GpuFaults:
    def __init__(self, cluster: Cluster, recorder: Recorder, client: Api, patience: float) -> None:
        self._cluster = cluster
        self._witness = recorder
        self._client = client
        self._expect = partial(convergence.expect, record=recorder.record, patience=patience)

    async def wait_for_a_pod(self, fault: Fault) -> None:
        """For a while, so that most thorough faults have one to evict."""
        gpu = self._witness.record.machines[fault.target].gpus[fault.card]
        deadline = time.monotonic() + (_FOR_A_POD if fault.thorough else 0.0)
        while not self._witness.pods_on(gpu) and time.monotonic() < deadline:  # noqa: ASYNC110 - no event
            await asyncio.sleep(0.2)

    async def carry_out(self, injected: InjectedFault, hold: Callable[[], Awaitable[object]]) -> bool:
        fault, recorder = injected.fault, self._witness
        node = self._cluster.nodes[fault.target]
        injected.gpu = gpu = recorder.record.machines[fault.target].gpus[fault.card]
        await asyncio.to_thread(node.fault, gpu.name, fault.signal)
        reported = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            if fault.signal in EVENTS:  # an agent's very first start acts on no earlier one
                tasks.create_task(_repeat(partial(node.fault, gpu.name, fault.signal), reported))
            await self._expect("remembered", partial(convergence.out_of_service, recorder, gpu))
            reported.set()
        injected.shown = time.time()
        await hold()
        if fault.thorough:
            await self._expect("remembered", partial(convergence.emptied, recorder, gpu))

        injected.healed = time.time()
        if fault.kind == "clear-gpu":  # as the manual advises for a card that is gone for good
            await self._clear_until(gpu, partial(convergence.forgotten, recorder, gpu), only_latched=False)
            await hold()
        if fault.kind == "swap-gpu":  # before a pod can be given its slots
            card = node.card(gpu.name)
            recorder.record.machines[gpu.node].slots[uuid_of(replace(card, serial=card.serial + 1))] = gpu
        await asyncio.to_thread(node.mend, gpu.name, swap=fault.kind == "swap-gpu")
        await self._clear_until(gpu, partial(convergence.in_service, recorder, gpu))
        return True

    async def _clear_until(
        self, gpu: Gpu, amiss: Callable[[], Iterable[str]], *, only_latched: bool = True
    ) -> None:
        async with asyncio.TaskGroup() as tasks:
            clearing = tasks.create_task(self._clear(gpu, only_latched))
            await self._expect("settles", amiss)
            clearing.cancel()

    async def _clear(self, gpu: Gpu, only_latched: bool) -> None:
        """As `gpuherd clear` does. A fault that is not latched would end by itself."""
        asked = None
        while True:
            fault = self._witness.report(gpu).get("fault", {})
            if fault and (fault.get("latched") or not only_latched) and fault["since"] != asked:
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
