"""The node's cgroups v2 hierarchy, and the files of its `dmem` controller, which limits GPU memory."""

import os
from pathlib import Path

from gpuherd.host.files import HostFiles

ROOT = "/sys/fs/cgroup"


def controllers(files: HostFiles) -> list[str] | None:
    """Returns the controllers that the kernel has, or None if the node does not use cgroups v2."""
    content = files.content(f"{ROOT}/cgroup.controllers")
    return None if content is None else content.decode().split()


def undelegated(files: HostFiles, controller: str) -> str | None:
    """Returns a cgroup above the pods that does not enable the controller for its children, or None."""
    for cgroup in (ROOT, *(f"{ROOT}/{name}" for name in files.names(ROOT, r"kubepods(\.slice)?"))):
        if controller not in (files.text(f"{cgroup}/cgroup.subtree_control") or "").split():
            return cgroup
    return None


def dmem_regions(files: HostFiles) -> list[str]:
    """Returns the names of the regions of GPU memory that drivers have registered."""
    return list(files.table(f"{ROOT}/dmem.capacity"))


def read_dmem_limits(cgroup: Path) -> dict[str, int]:
    """Returns the cgroup's own limits in bytes, by region. Raises OSError."""
    limits = dict(line.split() for line in (cgroup / "dmem.max").read_text().splitlines())
    return {region: int(limit) for region, limit in limits.items() if limit != "max"}


def write_dmem_limit(cgroup: Path, region: str, limit: int | None) -> None:
    """Sets or lifts the cgroup's limit for one region, which is all that one write can do. Raises OSError."""
    descriptor = os.open(cgroup / "dmem.max", os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, f"{region} {limit or 'max'}\n".encode())
    finally:
        os.close(descriptor)
