"""The child process that reads and sets NVML's memory limits, for `limiter.py`."""

import resource
from typing import Any

from gpuherd.vendors.nvidia import lean_imports  # noqa: F401 - it must come first

# isort: split
import pynvml as nvml

from gpuherd.apis.gpuherd.limits import LimitProblem
from gpuherd.util.errors import HerdError
from gpuherd.util.worker_child import serve
from gpuherd.vendors.nvidia.nvml_calls import start_nvml

_TOO_OLD = LimitProblem(
    "UnsupportedDriver",
    "NVIDIA's driver cannot limit memory",
    "use driver 615 or later, or set cooperativeLimits",
)
_REFUSED = LimitProblem(
    "UnsupportedDriver",
    "NVIDIA's driver refuses to limit memory",
    "see that its option RmMemacctMode is not 0",
)
# Depending on its back end, the driver gives either error for a cgroup that has no limit.
_NO_LIMIT = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_NOT_FOUND)


def read(uuid: str, cgroup: bytes) -> int | None:
    gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)
    limits = nvml.c_nvmlGetMemoryLimits_v1_t(nameSpace=cgroup)
    try:
        nvml.nvmlDeviceGetMemoryLimits_v1(gpu, limits)
    except nvml.NVMLError as error:
        if error.value in _NO_LIMIT:
            return None
        raise
    # A lifted limit reads as the largest number, or as all of the GPU's memory.
    return int(limits.hardLimit) if limits.hardLimit < nvml.nvmlDeviceGetMemoryInfo(gpu).total else None


def write(uuid: str, cgroup: bytes, limit: int | None) -> None:
    # The soft limit stays 0. The driver would add it to every ancestor, and leave it there.
    hard = limit or nvml.NVML_DEVICE_MEMORY_LIMIT_MAX
    limits = nvml.c_nvmlSetMemoryLimits_v1_t(nameSpace=cgroup, softLimit=0, hardLimit=hard)
    nvml.nvmlDeviceSetMemoryLimits_v1(nvml.nvmlDeviceGetHandleByUUID(uuid), limits)


def handle(verb: str, *arguments: Any) -> object:
    """Returns the call's result, or a LimitProblem if the driver has no limits."""
    calls: dict[str, Any] = {"start": start_nvml, "read": read, "write": write}
    try:
        return calls[verb](*arguments)
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            return _TOO_OLD
        if error.value == nvml.NVML_ERROR_NOT_SUPPORTED:
            return _REFUSED
        raise HerdError(f"NVML: {error}") from None
    except OSError as error:
        raise HerdError(f"NVML: {error}") from None


if __name__ == "__main__":
    serve(handle, resource.RLIM_INFINITY)
