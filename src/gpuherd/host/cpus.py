"""Reads the node's CPUs, and the other facts that a performance profile is checked against."""

import os
import re

from gpuherd.host.files import HostFiles
from gpuherd.host.info import HostInfo, Processor
from gpuherd.util.cpuset import Cpu, CpuSet, parse_cpus

_CPUS = "/sys/devices/system/cpu"
_NODES = "/sys/devices/system/node"


def online_cpus(files: HostFiles) -> CpuSet:
    return _listed(files, f"{_CPUS}/online")


def memory_nodes(files: HostFiles) -> frozenset[int]:
    """Returns the NUMA nodes that have memory. A kernel without NUMA lists none, and has only node 0."""
    return _listed(files, f"{_NODES}/has_memory") or frozenset({0})


def topology(files: HostFiles, cpus: CpuSet) -> list[Cpu]:
    """Returns the core, last-level cache, socket and NUMA node of each of these CPUs."""
    nodes = {
        cpu: int(name.removeprefix("node"))
        for name in files.names(_NODES, r"node[0-9]+")
        for cpu in _listed(files, f"{_NODES}/{name}/cpulist")
    }

    def read(cpu: int) -> Cpu:
        directory = f"{_CPUS}/cpu{cpu}"
        threads = _listed(files, f"{directory}/topology/thread_siblings_list") or {cpu}
        caches = [f"{directory}/cache/{name}" for name in files.names(f"{directory}/cache", r"index[0-9]+")]
        last = max(caches, key=lambda cache: files.number(f"{cache}/level") or 0, default=None)
        cache = min(_listed(files, f"{last}/shared_cpu_list"), default=None) if last else None
        socket = files.number(f"{directory}/topology/physical_package_id")
        return Cpu(cpu, min(threads), cache, None if socket == -1 else socket, nodes.get(cpu), len(threads))

    return [read(cpu) for cpu in sorted(cpus)]


def read_host_info(files: HostFiles) -> HostInfo:
    directories: dict[int | None, str] = {None: "/sys/kernel/mm/hugepages"}
    directories |= {node: f"{_NODES}/node{node}/hugepages" for node in memory_nodes(files)}
    total = re.search(r"MemTotal:\s*([0-9]{1,15}) kB", files.text("/proc/meminfo") or "")
    return HostInfo(
        processor=_processor(files),
        cpus=online_cpus(files),
        memory=int(total[1]) * 1024 if total else None,
        memory_nodes=memory_nodes(files),
        kernel_args=tuple((files.text("/proc/cmdline") or "").split()),
        real_time=files.text("/sys/kernel/realtime") == "1"
        or "PREEMPT_RT" in (files.text("/proc/sys/kernel/version") or ""),
        page_size=f"{os.sysconf('SC_PAGESIZE') // 1024}k",
        huge_pages={
            (int(name[10:-2]), node): files.number(f"{directory}/{name}/nr_hugepages") or 0
            for node, directory in directories.items()
            for name in files.names(directory, r"hugepages-[0-9]+kB")
        },
    )


def _processor(files: HostFiles) -> Processor:
    """Returns the kind of processor, from the CPU's modalias.

    /proc/cpuinfo has the same information, but reading it interrupts each isolated CPU.
    """
    alias = files.text(f"{_CPUS}/modalias") or ""
    return "arm64" if "type:aarch64" in alias else "intel" if "ven0000" in alias else "amd"


def _listed(files: HostFiles, path: str) -> CpuSet:
    try:
        return parse_cpus(files.text(path) or "")
    except ValueError as error:
        files.report(path, str(error))
        return frozenset()
