"""Which pod each of the node's processes belongs to."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gpuherd.apis.gpuherd.usage import NoPod
from gpuherd.host.files import HostFiles

# cgroupfs has .../podUID/..., and systemd ...-podUID.slice/... with underscores. A static pod's is a hash.
_POD = re.compile(r"[/-]pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?:\.slice)?[/:]")


def pod_in(cgroups: str) -> str:
    """Returns the pod UID in the text of /proc/PID/cgroup, of v1 or v2, or "" if there is none.

    A pod can make cgroups below its own, so the first UID counts.
    """
    match = _POD.search(cgroups)
    return match[1].replace("_", "-") if match else ""


def pod_cgroup(cgroup: str) -> str | None:
    """Returns the path of the pod's cgroup that a container's cgroup is in, or None if there is none."""
    match = _POD.search(f"{cgroup}/")
    return cgroup[: match.end() - 1] if match and match[0].endswith("/") else None


def descriptors(proc: Path, pids: Iterable[int]) -> Iterator[tuple[str, Path]]:
    """Yields each device node that the processes have open, with its fdinfo file.

    No driver is called, so this cannot hang.
    """
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError), os.scandir(proc / f"{pid}/fd") as entries:
            for entry in entries:
                with suppress(FileNotFoundError, ProcessLookupError):
                    if (target := os.readlink(entry.path)).startswith("/dev/"):  # noqa: PTH115 - thousands
                        yield target.removesuffix(" (deleted)"), proc / f"{pid}/fdinfo/{entry.name}"


def pod_names(root: Path) -> dict[str, tuple[str, str]]:
    """Returns the namespace and name of each of the node's pods, by UID.

    They come from the directories in /var/log/pods, since asking the kubelet would cost requests.
    """
    directories = (name.split("_") for name in HostFiles(root).names("/var/log/pods", "[^_]+_[^_]+_[^_]+"))
    return {uid: (namespace, name) for namespace, name, uid in directories}


class Processes:
    """Maps the node's processes to pods.

    Each call lists /proc, but only the cgroups of new processes are read.
    """

    def __init__(self, root: Path) -> None:
        self.proc_dir = root / "proc"
        # Each process's pod, and how often it was read. The key is the PID and the inode, since a process
        # that reuses a PID has another inode.
        self._known: dict[tuple[int, int], tuple[str | NoPod, int]] = {}

    def pod_of(self, pid: int) -> str | NoPod:
        """Returns the UID of the process's pod, or why it has none."""
        try:
            return pod_in((self.proc_dir / f"{pid}/cgroup").read_text(errors="replace")) or NoPod.HOST
        except OSError:
            return NoPod.UNKNOWN

    def of_pods(self, uids: Collection[str]) -> dict[str, list[int]]:
        """Returns the PIDs of these pods, by UID. A pod with no visible process is left out."""
        if not uids:
            self._known = {}
            return {}
        known = {}
        pids_by_pod = defaultdict(list)
        for key in self._listed():
            pod, reads = self._known.get(key, (NoPod.UNKNOWN, 0))
            if reads < 2:  # a container's first process begins in its runtime's cgroup
                pod = self.pod_of(key[0])
                reads += 1
            known[key] = pod, reads
            if isinstance(pod, str) and pod in uids:
                pids_by_pod[pod].append(key[0])
        self._known = known
        return pids_by_pod

    def _listed(self) -> list[tuple[int, int]]:
        try:
            with os.scandir(self.proc_dir) as entries:
                return [(int(entry.name), entry.inode()) for entry in entries if entry.name.isdecimal()]
        except OSError:
            return []
