"""Gives the virtual machine's agent a `dmem` controller, which keeps its one limit in `memory.high`.

No virtual GPU has a region in `dmem`. With this module as the agent's `sitecustomize`, the rest of the way
is real: the runtime's hook, systemd's cgroups, and a file of the kernel that a container can read.
"""

from pathlib import Path

from gpuherd.host import cgroups
from gpuherd.host.files import HostFiles

_CARDS = Path("/sys/bus/pci/devices")
_real_controllers = cgroups.controllers
_real_undelegated = cgroups.undelegated


def _controllers(files: HostFiles) -> list[str]:
    return [*(_real_controllers(files) or ()), "dmem"]


def _undelegated(files: HostFiles, controller: str) -> str | None:
    return _real_undelegated(files, "memory")


def _regions(files: HostFiles | None = None) -> list[str]:
    return [f"drm/{card.name}/vram0" for card in _CARDS.iterdir()]


def _read(cgroup: Path) -> dict[str, int]:
    limit = (cgroup / "memory.high").read_text().strip()
    return {} if limit == "max" else dict.fromkeys(_regions(), int(limit))


def _write(cgroup: Path, region: str, limit: int | None) -> None:
    (cgroup / "memory.high").write_text(str(limit or "max"))


cgroups.controllers = _controllers
cgroups.undelegated = _undelegated
cgroups.dmem_regions = _regions
cgroups.read_dmem_limits = _read
cgroups.write_dmem_limit = _write
