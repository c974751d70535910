"""Ending a process whose event loop is stuck, but not one that is merely waiting for a CPU or a disk.

The kernel does it, by a timer that sends SIGKILL. So it works on a process that is stopped, or in which no
thread can run Python any more, and needs no second process. It does not work on the first process of a PID
namespace, which ignores that signal.
"""

import asyncio
import ctypes
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CHECKS_PER_LIMIT = 8
_SIGEV_SIGNAL = 0


class _SignalEvent(ctypes.Structure):
    """Linux's `struct sigevent`."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("number", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("padding", ctypes.c_byte * 48),
    )


class _KillTimer:
    def __init__(self) -> None:
        # PyDLL keeps the interpreter's lock, which a thread that is short of CPU is slow to get back.
        self._libc = ctypes.PyDLL(None, use_errno=True)
        self._id = ctypes.c_void_p()
        event = _SignalEvent(number=signal.SIGKILL, notify=_SIGEV_SIGNAL)
        if self._libc.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._id)):
            raise OSError(ctypes.get_errno(), "cannot create the watchdog's timer")

    def set(self, seconds: int) -> None:
        once = (ctypes.c_long * 4)(0, 0, seconds, 0)  # a `struct itimerspec` with no interval
        self._libc.timer_settime(self._id, 0, once, None)

    def delete(self) -> None:
        self._libc.timer_delete(self._id)


class _Watchdog:
    def __init__(self, limit: int) -> None:
        self.ended = threading.Event()
        self._limit = limit
        self._loop = asyncio.get_running_loop()
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._stat = Path("/proc/thread-self/stat").resolve()
        self._cpu_at_answer = self._cpu_seconds()
        self._timer = _KillTimer()
        self._timer.set(limit)

    def run(self) -> None:
        cpu_before, warned = self._cpu_seconds(), False
        self._loop.call_soon_threadsafe(self._answer)
        while not self.ended.wait(self._limit / _CHECKS_PER_LIMIT):
            cpu = self._cpu_seconds()
            if cpu - self._cpu_at_answer > self._limit:
                _write_to_stderr(
                    f"the event loop has computed for {self._limit} s without a pause; ending the process"
                )
                os.kill(os.getpid(), signal.SIGKILL)
            if cpu > cpu_before or self._waits_for_a_cpu_or_a_disk():
                self._timer.set(self._limit)
                warned = False
            elif not warned:
                _write_to_stderr(
                    f"the event loop is blocked; the process ends if that lasts for {self._limit} s"
                )
                warned = True
            cpu_before = cpu
            self._loop.call_soon_threadsafe(self._answer)
        self._timer.delete()

    def _answer(self) -> None:
        self._cpu_at_answer = self._cpu_seconds()

    def _cpu_seconds(self) -> float:
        return time.clock_gettime(self._cpu_clock)

    def _waits_for_a_cpu_or_a_disk(self) -> bool:
        """Returns whether the event loop's thread is runnable, or in an uninterruptible wait.

        No signal ends a wait for a disk, so a kill would take effect only as the process resumes its work.
        """
        return self._stat.read_text().rpartition(")")[2].split()[0] in ("R", "D")


def _write_to_stderr(text: str) -> None:
    """Writes to standard error directly, since the stuck thread may hold the lock of `logging`."""
    with suppress(OSError):
        os.write(2, f"watchdog: {text}\n".encode())


@contextmanager
def watchdog(limit: int) -> Iterator[None]:
    """Kills the process if the running event loop blocks, or computes nonstop, for `limit` seconds."""
    guard = _Watchdog(limit)
    thread = threading.Thread(target=guard.run, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        guard.ended.set()
        thread.join()
