"""Watches GPUs through NVML: `python -m gpuherd.host.nvml_watch_child LIBRARY ADDRESS...`.

It prints a line of readings by address each second, and one for each XID. It opens no other GPU, so those
can be reset meanwhile. It ends when nobody reads any more.
"""

import ctypes
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml as nvml

from gpuherd.host.nvml_child import ABSENT, start_nvml
from gpuherd.model.codec import encode
from gpuherd.model.faults import Count, Reading, Sensor

_INTERVAL = 1.0
_RECOVERY_ACTION_FIELD = 230
# The other actions concern links, and are no fault of this GPU's.
_RECOVERY_ACTIONS = {1: "a reset", 2: "a reboot", 4: "a drain and a reset", 6: "a bus reset", 7: "a reboot"}


class _Poll:
    """One GPU's state. A query that fails leaves the reading incomplete, and hides no other's answer."""

    def __init__(self) -> None:
        self.states: dict[str, str] = {}
        self.complete = True

    def ask(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                self.states["unreachable"] = "its driver can no longer reach it"
            elif error.value == nvml.NVML_ERROR_RESET_REQUIRED:
                self.states["recovery-action"] = "its driver asks for a reset"
            self.complete &= error.value in ABSENT
            return None

    def read(self, handle: Any) -> Reading:
        if action := _RECOVERY_ACTIONS.get(self.ask(_recovery_action, handle)):
            self.states["recovery-action"] = f"its driver asks for {action}"
        if rows := self.ask(nvml.nvmlDeviceGetRemappedRows, handle):
            corrected, uncorrected, pending, failed = rows
            pending = pending and (uncorrected or not corrected)  # a row that ECC corrects can wait
        else:  # before Ampere
            pending, failed = self.ask(nvml.nvmlDeviceGetRetiredPagesPendingStatus, handle), False
        if failed:
            self.states["remap-failed"] = "it could not remap a bad row of its memory"
        if pending:
            self.states["remap-pending"] = "it needs a reset to retire bad memory"
        kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        errors = self.ask(nvml.nvmlDeviceGetTotalEccErrors, handle, *kind)
        celsius = self.ask(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU)
        limit = self.ask(
            nvml.nvmlDeviceGetTemperatureThreshold, handle, nvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN
        )
        return Reading(
            states=self.states,
            counts={} if errors is None else {"ecc-uncorrected": Count(errors, "uncorrected ECC errors")},
            sensors=() if celsius is None else (Sensor("its core", celsius, limit),),
            complete=self.complete,
        )


def _recovery_action(handle: Any) -> int:
    (answer,) = nvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_ACTION_FIELD])
    if answer.nvmlReturn:
        raise nvml.NVMLError(answer.nvmlReturn)
    return int(answer.value.uiVal)


class _Watch:
    def __init__(self) -> None:
        self._events = _Poll().ask(nvml.nvmlEventSetCreate)
        self._handles: dict[str, Any] = {}

    def poll(self, address: str) -> Reading:
        poll = _Poll()
        if address not in self._handles:
            if (handle := poll.ask(nvml.nvmlDeviceGetHandleByPciBusId, address)) is None:
                return Reading(states=poll.states)
            if self._events:
                poll.ask(
                    nvml.nvmlDeviceRegisterEvents, handle, nvml.nvmlEventTypeXidCriticalError, self._events
                )
            if not poll.complete:
                return poll.read(handle)  # and register at the next poll
            self._handles[address] = handle
        return poll.read(self._handles[address])

    def wait(self, seconds: float) -> dict[str, Reading]:
        """A failed wait names no GPU, so it blames none: the next poll finds the one that is lost."""
        began = time.monotonic()
        with suppress(nvml.NVMLError):
            if self._events:
                event = nvml.nvmlEventSetWait(self._events, max(1, int(1000 * seconds)))
                xid = Reading(
                    events={f"xid-{event.eventData}": f"its driver has reported XID {event.eventData}"}
                )
                # By the handle itself, since a GPU that has fallen off the bus answers no question.
                return {at: xid for at, handle in self._handles.items() if _same(handle, event.device)}
        time.sleep(max(0.0, began + seconds - time.monotonic()))
        return {}


def _same(one: Any, other: Any) -> bool:
    return ctypes.cast(one, ctypes.c_void_p).value == ctypes.cast(other, ctypes.c_void_p).value


def _say(readings: dict[str, Reading]) -> None:
    sys.stdout.buffer.write(encode(readings) + b"\n")
    sys.stdout.buffer.flush()


def main(library: str, *addresses: str) -> None:
    try:
        start_nvml(library)
        watch = _Watch()
        while True:
            due = time.monotonic() + _INTERVAL
            for address in addresses:
                _say({address: watch.poll(address)})
            while True:  # at least once, however long the polls took
                if found := watch.wait(max(0.0, due - time.monotonic())):
                    _say(found)
                if time.monotonic() >= due + _INTERVAL * bool(found):
                    break
    except (OSError, nvml.NVMLError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
