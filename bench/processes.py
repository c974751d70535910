"""What /proc tells of a process."""

import os
from contextlib import suppress
from pathlib import Path

from gpuherd.lab.process import Process


def pid_of(process: Process) -> int:
    process.check()
    assert process.pid
    return process.pid


def peak_megabytes(pid: int) -> float:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    """Its own time, and that of its children that have ended."""
    return sum(map(int, _stat(pid)[11:15])) / os.sysconf("SC_CLK_TCK")


def arguments(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/cmdline").read_text().split("\0")


def children(parent: int, module: str = "") -> list[int]:
    """With a `module`, only those that run it."""
    found = []
    for pid in (int(entry.name) for entry in Path("/proc").glob("[0-9]*")):
        with suppress(OSError):
            if int(_stat(pid)[1]) == parent and (not module or module in arguments(pid)):
                found.append(pid)
    return found


def _stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
