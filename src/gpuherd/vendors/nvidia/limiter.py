"""Limits the memory of NVIDIA's GPUs, through NVML."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.apis.gpuherd.limits import LimitProblem
from gpuherd.host import cgroups
from gpuherd.util.errors import HerdError
from gpuherd.util.worker import Worker
from gpuherd.vendors.limiter import CannotLimitError, MemoryLimiter
from gpuherd.vendors.nvidia.driver_root import NvidiaDriverRoot

_TIMEOUT = 20.0  # without persistence mode, NVML's start wakes every GPU


class NvmlLimiter(MemoryLimiter):
    """Calls NVML in a child process, which runs from its first use until it is released.

    The process that watches for faults cannot do this work. It restarts whenever a GPU is drained or
    partitioned, and without persistence mode the driver then drops the limits of each GPU that is idle.
    `installation` returns the driver, and raises HerdError while NVML must not be used.
    """

    controllers = ("dmem", "misc")
    kernel_fix = "use a kernel that is built with CONFIG_CGROUP_DMEM or CONFIG_CGROUP_MISC"

    def __init__(self, installation: Callable[[], NvidiaDriverRoot]) -> None:
        self._installation = installation
        self._worker = Worker("NVML", "gpuherd.vendors.nvidia.nvml_limits_child", _TIMEOUT)
        self._lock = threading.Lock()  # a scan probes on one thread, while a container starts on another
        self._started: NvidiaDriverRoot | None = None

    def read(self, cgroup: Path, gpu: Gpu) -> int | None:
        limit: int | None = self._call("read", gpu.uuid, _usual_path(cgroup))
        return limit

    def write(self, cgroup: Path, gpu: Gpu, limit: int | None) -> None:
        self._call("write", gpu.uuid, _usual_path(cgroup), limit)

    def stay_ready(self, ready: bool) -> None:
        with self._session():
            if ready:
                self._start()
            else:
                self._stop()

    def _call(self, *arguments: object) -> Any:
        with self._session():
            self._start()
            return self._ask_child(*arguments)

    def _ask_child(self, *arguments: object) -> Any:
        answer = self._worker.call(*arguments)
        if isinstance(answer, LimitProblem):
            raise CannotLimitError(answer)
        return answer

    @contextmanager
    def _session(self) -> Iterator[None]:
        """Holds the lock, and ends the child after an error, since NVML may have lost the driver."""
        if not self._lock.acquire(timeout=_TIMEOUT):
            raise HerdError("an earlier call to NVML does not return")
        try:
            yield
        except CannotLimitError:
            raise
        except HerdError:
            self._stop()
            raise
        finally:
            self._lock.release()

    def _start(self) -> None:
        if (installation := self._installation()) != self._started:
            self._stop()
            self._ask_child("start", installation.library)
            self._started = installation

    def _stop(self) -> None:
        self._started = None
        self._worker.stop()


def _usual_path(cgroup: Path) -> bytes:
    """Returns the cgroup's path under /sys/fs/cgroup, where NVML expects it, if that is the same cgroup."""
    usual = Path(cgroups.ROOT + str(cgroup).partition(cgroups.ROOT)[2])
    with suppress(OSError):
        if usual.samefile(cgroup):
            return bytes(usual)
    return bytes(cgroup)
