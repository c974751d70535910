"""Runs gpuherd's commands as a user would, and compares their output with the record."""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

from soak.record import Answer, Gpu, Record
from soak.recorder import Recorder

_INTERVAL = 20.0


class Commands:
    """Runs `get gpus`, `doctor` and `why`."""

    def __init__(self, program: Sequence[str], kubeconfig: str, recorder: Recorder) -> None:
        self._program = program
        self._kubeconfig = kubeconfig
        self._recorder = recorder
        self._record = recorder.record

    async def poll_gpus(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL)
            await self.get_gpus()

    async def get_gpus(self) -> dict[Gpu, Any]:
        """Runs `get gpus`, and records and returns its items. There are none if the command fails."""
        began, listed = time.time(), await self._run("get", "gpus")
        gpus = {Gpu(item["node"], item["name"]): item for item in listed.get("items", ())}
        self._record.answers += [
            Answer(began, time.time(), gpu, item["health"], item.get("available", bool(item["maxShares"])))
            for gpu, item in gpus.items()
        ]
        return gpus

    async def wrong_answers(self) -> list[str]:
        """Returns where the commands disagree with the record. Call this only while nothing changes."""
        gpus, doctor = await self.get_gpus(), await self._run("doctor")
        wrong = [*self._in_gpus(gpus), *_in_findings(self._record, doctor.get("findings", ()))]
        for gpu in self._record.gpus:
            if self._record.is_faulty(gpu) and (pods := self._recorder.pods_on(gpu)):
                cause = (await self._run("why", pods[0])).get("cause")
                if cause != ["GpuUnhealthy"]:
                    wrong.append(
                        f"{pods[0]} runs on {gpu}, which is faulty, and `why` gives the cause {cause}"
                    )
        return wrong

    def _in_gpus(self, gpus: dict[Gpu, Any]) -> Iterator[str]:
        for gpu in self._record.gpus:
            item, healthy = gpus.get(gpu, {}), not self._record.is_faulty(gpu)
            shown = item.get("health") == "Healthy", item.get("available"), item.get("pods")
            truth = healthy, healthy, sorted(f"default/{pod}" for pod in self._recorder.pods_on(gpu))
            if shown != truth:
                yield f"`get gpus` has {shown} as the health, availability and pods of {gpu}, not {truth}"

    async def _run(self, *arguments: str) -> dict[str, Any]:
        command = [*self._program, *arguments, "--output=json", f"--kubeconfig={self._kubeconfig}"]
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
        try:
            output, _ = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        answer: dict[str, Any] = json.loads(output or "{}")
        return answer


def _in_findings(record: Record, findings: Sequence[dict[str, Any]]) -> Iterator[str]:
    faults = [finding for finding in findings if finding["code"] in ("GpuFault", "GpuLost")]
    for gpu in record.gpus:
        named = any(gpu.node in fault["nodes"] and gpu.name in fault["message"] for fault in faults)
        if named != record.is_faulty(gpu):
            yield f"`doctor` {'names' if named else 'does not name'} a fault of {gpu}"
