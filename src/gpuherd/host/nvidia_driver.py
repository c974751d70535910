"""Where NVIDIA's driver is installed, and what it says through NVML."""

import platform
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

import msgspec

from gpuherd.host.files import HostFiles
from gpuherd.host.nvml_report import NvmlReport
from gpuherd.model.codec import decode
from gpuherd.model.faults import Reading
from gpuherd.support.child import ChildError, lines_from, output_of, python

# gpu-operator's first: where it runs the driver, a library left on the node is not the loaded one's.
DEFAULT_ROOTS = ("/run/nvidia/driver", "/")
LIBRARY = "libnvidia-ml.so.1"
NVML_TIMEOUT = 20.0  # without persistence mode, NVML takes seconds to wake eight GPUs

_MULTIARCH = f"{platform.machine()}-linux-gnu"
_LIBRARY_FOLDERS = (
    "usr/lib64",
    f"usr/lib/{_MULTIARCH}",
    "lib64",
    f"lib/{_MULTIARCH}",
    "usr/lib",
    "usr/local/lib",
)


@dataclass(frozen=True)
class Driver:
    root: str  # on the node, with no slash at the end: empty for `/`
    library: str  # where this process finds NVML

    @classmethod
    def find(cls, files: HostFiles, roots: tuple[str, ...]) -> "Driver | None":
        for root in roots:
            under_root = HostFiles(files.local(root))  # its absolute links mean its own root
            for folder in _LIBRARY_FOLDERS:
                if under_root.exists(path := f"/{folder}/{LIBRARY}"):
                    return cls(root.rstrip("/"), str(under_root.local(path)))
        return None

    def read_nvml(self) -> NvmlReport:
        command = python("gpuherd.host.nvml_child", self.library)
        try:
            return decode(output_of("NVML", command, NVML_TIMEOUT), NvmlReport)
        except msgspec.DecodeError as error:
            raise ChildError(f"NVML's answer cannot be read: {error}") from error

    async def watch(
        self, addresses: Sequence[str], usage_interval: float
    ) -> AsyncGenerator[tuple[str, Reading]]:
        """Readings until it is closed, or until NVML fails or hangs and it raises ChildError."""
        command = python("gpuherd.host.nvml_watch_child", self.library, str(usage_interval), *addresses)
        complaint = "it has ended"
        async with aclosing(lines_from("NVML's watch", command, NVML_TIMEOUT)) as lines:
            async for line in lines:
                try:
                    readings = decode(line, dict[str, Reading])
                except (msgspec.DecodeError, UnicodeDecodeError):
                    complaint = line.decode(errors="replace").strip()[:200]
                    continue
                for entry in readings.items():
                    yield entry
        raise ChildError(f"NVML's watch failed: {complaint}")
