"""A cgroup for each node's pods.

With cgroups v1 it lies under the caller's own, so that the lab stays within the caller's limits.
With v2 a cgroup that holds processes cannot have limited children, so it lies at the top.
"""

import errno
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuherd.lab.fake_fs import FakeFs
from gpuherd.lab.process import wait_until

_ROOT = Path("/sys/fs/cgroup")


class Hierarchy(NamedTuple):
    """One mounted cgroup file system."""

    mount_point: str
    kind: str
    options: str


def unified() -> bool:
    """Returns whether the machine uses cgroups v2."""
    return (_ROOT / "cgroup.controllers").exists()


def can_hold_pods() -> bool:
    """Returns whether cgroups for pods can be created here.

    They cannot in a container on cgroups v2, whose top cgroup is not the real root and already has processes.
    """
    return not (
        unified() and (_ROOT / "cgroup.type").exists() and (_ROOT / "cgroup.procs").read_text().strip()
    )


def hierarchies() -> list[Hierarchy]:
    mounts = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    return [
        Hierarchy(*fields[1:4])
        for fields in mounts
        if fields[2].startswith("cgroup") and fields[1].startswith(str(_ROOT))
    ]


def version_2() -> Path | None:
    """Returns where cgroups v2 are mounted, alone or beside v1, or None if they are not."""
    return next((Path(mount.mount_point) for mount in hierarchies() if mount.kind == "cgroup2"), None)


def simulate_version_2(fs: FakeFs, name: str) -> None:
    """Gives a simulated machine the root of cgroups v2, with the controller `misc` and without `dmem`.

    At its boot, the node mounts its real cgroup `name` there, so that its containers' cgroups show.
    """
    controllers = "cpuset cpu io memory pids misc"
    fs.write(str(_ROOT), **{"cgroup.controllers": controllers, "cgroup.subtree_control": controllers})
    fs.write(str(_ROOT / name))
    programs = ("sh", "cat", "head", "mkdir", "mkfifo", "mv", "rm", "timeout")
    fs.write("bin", **dict.fromkeys(programs, "the node runs the machine's own"))


def directories(name: str) -> list[Path]:
    """Returns the directory for the cgroup `name` in each hierarchy."""
    if unified():
        return [_ROOT / name]
    own = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    mounted = []
    for hierarchy in hierarchies():
        controllers = set(hierarchy.options.split(",")) if hierarchy.kind == "cgroup" else {""}
        path = next(path for _, names, path in own if set(names.split(",")) <= controllers)
        parent = Path(hierarchy.mount_point + path)
        # In a container, the mount point can be the caller's own cgroup.
        mounted.append((parent if parent.is_dir() else Path(hierarchy.mount_point)) / name)
    return mounted


def create(directory: Path) -> None:
    """Creates a cgroup. With v2, this first enables every controller for the root's children."""
    if unified():
        for controller in (_ROOT / "cgroup.controllers").read_text().split():
            with suppress(OSError):  # the kubelet names any that it cannot do without
                (_ROOT / "cgroup.subtree_control").write_text(f"+{controller}")
    directory.mkdir(exist_ok=True)
    if not unified():
        for setting in ("cpuset.cpus", "cpuset.mems"):  # a new cpuset is empty, and takes no process
            if (directory / setting).exists():
                (directory / setting).write_text((directory.parent / setting).read_text())


def remove(directory: Path) -> None:
    """Removes a cgroup and its children, and waits for their processes to end."""

    def attempt() -> bool:
        try:
            for path, _, _ in os.walk(directory, topdown=False):
                Path(path).rmdir()
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.ENOENT):  # its processes are still exiting
                raise
        return not directory.exists()

    wait_until(f"{directory} to empty", attempt, seconds=30)
