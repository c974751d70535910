"""CPUs, and lists of them as Linux writes them: `0-3,8`."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

CPU_DRIVER = "cpu.gpuherd.io"
MAX_CPUS = 8192  # the most that Linux can be built for

CpuSet = frozenset[int]


class Cpu(NamedTuple):
    """One logical CPU's place in the machine's topology.

    A core and a cache are identified by their lowest CPU, since the kernel's IDs repeat in each socket.
    """

    id: int
    core: int
    cache: int | None  # of the last level
    socket: int | None
    numa_node: int | None
    threads: int = 1  # of its core


def parse_cpus(text: str) -> CpuSet:
    """Parses a list of CPUs such as `0-3,8`. Raises ValueError if it is malformed."""
    bits = 0
    if text.strip():
        for part in text.split(","):
            if not (match := re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)):
                raise ValueError(f"{text[:64]!r} is not a list of CPUs such as 0-3,8")
            first, last = int(match[1]), int(match[2] or match[1])
            if first > last:
                raise ValueError(f"the range {first}-{last} runs backwards")
            if last >= MAX_CPUS:
                raise ValueError(f"no machine has a CPU {last}")
            bits |= (2 << last) - (1 << first)
    return frozenset(cpu for cpu, bit in enumerate(reversed(f"{bits:b}")) if bit == "1")


def format_cpus(cpus: Iterable[int]) -> str:
    runs = ([cpu for _, cpu in run] for _, run in groupby(enumerate(sorted(cpus)), lambda at: at[1] - at[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
