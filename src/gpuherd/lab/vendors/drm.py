"""A simulated DRM driver, and the device nodes that the kernel makes for one."""

from collections.abc import Callable, Collection
from typing import ClassVar

from gpuherd.lab.fake_fs import DRM_MAJOR, FakeFs
from gpuherd.lab.gpu_models import FakeGpu
from gpuherd.lab.sysfs import Change, sysfs_folder, write_files
from gpuherd.lab.vendors.base import CardTotals, FakeDriver, FakeGpuProcess

FIRST_RENDER_MINOR = 128


class FakeDrmDriver(FakeDriver):
    """An ordinary DRM driver. Its cards can overheat or be wedged, and their use shows in fdinfo."""

    changes: ClassVar[dict[str, Change]] = {"temperature": write_files("hwmon/hwmon0", temp1_input=107_000)}
    events = ("wedged", "reset")

    def bind(self, card: FakeGpu) -> None:
        add_drm_nodes(self.fs, sysfs_folder(card), card.address)

    def unbind(self, card: FakeGpu) -> None:
        remove_drm_nodes(self.fs, sysfs_folder(card), card.address)
        super().unbind(card)

    def emit_event(self, card: FakeGpu, kind: str, send_uevent: Callable[[str], None]) -> None:
        outcome = "needs recovery" if kind == "wedged" else "but recovered through reset"
        self.kernel_log.write(f"{card.driver} {card.address}: [drm] device wedged, {outcome}")
        send_uevent("rebind,bus-reset" if kind == "wedged" else "none")

    def fdinfo_keys(self, process: FakeGpuProcess, busy_seconds: float, now: float) -> dict[str, str]:
        """Returns the process's engine and memory keys in fdinfo, without their prefix `drm-`."""
        return {"engine-render": nanoseconds(busy_seconds), "resident-vram": kibibytes(process.memory)}

    def show_process(self, process: FakeGpuProcess, busy_seconds: float, now: float) -> None:
        """Gives the process a descriptor of the render node. It appears twice, as after a dup."""
        fs = self.fs
        card = process.card
        folder = f"proc/{process.pid}"
        keys = {"driver": card.driver, "client-id": process.pid, "pdev": card.address}
        keys |= self.fdinfo_keys(process, busy_seconds, now)
        text = "pos:\t0\nflags:\t02100002\n" + "\n".join(
            f"drm-{key}:\t{value}" for key, value in keys.items()
        )
        node = min(fs.root.glob(f"{sysfs_folder(card)}/drm/renderD*")).name
        fs.write(f"{folder}/fdinfo", **{"3": text, "4": text})
        fs.write(f"{folder}/fd")
        for descriptor in ("3", "4"):
            link = fs.local(f"{folder}/fd/{descriptor}")
            if not link.is_symlink():
                link.symlink_to(f"/dev/dri/{node}")

    def show_totals(self, card: FakeGpu, totals: CardTotals) -> None:
        """Advances hwmon's energy counter, which is in microjoules."""
        hwmon = f"{sysfs_folder(card)}/hwmon/hwmon0"
        counter = self.fs.local(f"{hwmon}/energy1_input")
        before = int(counter.read_text()) if counter.exists() else 0
        self.fs.write(hwmon, energy1_input=before + round(10**6 * totals.watts * totals.seconds))


def add_drm_nodes(
    fs: FakeFs, owner: str, address: str | None, dev_folders: Collection[str] = ("dev",)
) -> int:
    """Creates a card node and a render node for the sysfs folder `owner`, and returns the card's number.

    With a PCI `address`, the nodes get links in by-path. The kernel makes the nodes in /dev, and a driver
    container has copies in another of `dev_folders`.
    """
    number = fs.first_free("dev/dri/card{}")
    render_minor = FIRST_RENDER_MINOR + number
    for kind, name, minor in (
        ("card", f"card{number}", number),
        ("render", f"renderD{render_minor}", render_minor),
    ):
        fs.link(f"{owner}/drm/{name}/device", owner)
        for dev in dev_folders:
            fs.device(f"{dev}/dri/{name}", DRM_MAJOR, minor)
            if address:
                fs.link(f"{dev}/dri/by-path/pci-{address}-{kind}", f"{dev}/dri/{name}")
        fs.link(f"sys/class/drm/{name}", f"{owner}/drm/{name}")
    return number


def remove_drm_nodes(
    fs: FakeFs, owner: str, address: str | None, dev_folders: Collection[str] = ("dev",)
) -> None:
    """Removes whatever `add_drm_nodes` has created with the same arguments."""
    for node in list(fs.root.glob(f"{owner}/drm/*")):
        fs.remove(f"sys/class/drm/{node.name}")
        for dev in dev_folders:
            fs.remove(f"{dev}/dri/{node.name}")
    fs.remove(f"{owner}/drm")
    if address:
        for dev in dev_folders:
            for link in list(fs.root.glob(f"{dev}/dri/by-path/pci-{address}-*")):
                fs.remove(link)


def nanoseconds(seconds: float) -> str:
    """Formats an engine's busy time as fdinfo does."""
    return f"{seconds * 1e9:.0f} ns"


def kibibytes(size: int) -> str:
    """Formats a number of bytes as fdinfo does."""
    return f"{size // 1024} KiB"
