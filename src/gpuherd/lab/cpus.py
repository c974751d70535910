"""A simulated machine's CPUs."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from gpuherd.lab.fake_fs import FakeFs
from gpuherd.util.cpuset import Cpu, format_cpus

_SYSTEM_DIRECTORY = "sys/devices/system"


def own_cpus() -> list[Cpu]:
    """Returns the real CPUs that the lab may use, as one socket. Containers can be pinned to no others."""
    usable = sorted(os.sched_getaffinity(0))
    return [Cpu(cpu, cpu, usable[0], 0, 0) for cpu in usable]


def lay_out(fs: FakeFs, cpus: Sequence[Cpu]) -> None:
    """Writes the files in sysfs and /proc that describe these CPUs."""

    def sharing(key: Callable[[Cpu], object], cpu: Cpu) -> str:
        return format_cpus(other.id for other in cpus if key(other) == key(cpu))

    for cpu in cpus:
        directory = f"{_SYSTEM_DIRECTORY}/cpu/cpu{cpu.id}"
        siblings = sharing(lambda cpu: cpu.core, cpu)
        fs.write(f"{directory}/topology", thread_siblings_list=siblings, physical_package_id=cpu.socket)
        fs.write(f"{directory}/cache/index0", level=1, shared_cpu_list=siblings)
        fs.write(f"{directory}/cache/index3", level=3, shared_cpu_list=sharing(lambda cpu: cpu.cache, cpu))
        fs.write(
            f"{_SYSTEM_DIRECTORY}/node/node{cpu.numa_node}", cpulist=sharing(lambda cpu: cpu.numa_node, cpu)
        )
    fs.write(f"{_SYSTEM_DIRECTORY}/node", has_memory=format_cpus({cpu.numa_node or 0 for cpu in cpus}))
    fs.write("proc", cpuinfo="vendor_id : GenuineIntel\nmodel name : simulated\nflags : fpu")
    fs.write("proc", meminfo=Path("/proc/meminfo").read_text().splitlines()[0])
    fs.write(
        f"{_SYSTEM_DIRECTORY}/cpu",
        online=format_cpus(cpu.id for cpu in cpus),
        modalias="cpu:type:x86,ven0000",
    )
