"""What sysfs tells of one card's health."""

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpuherd.host.discovery import Vendor
from gpuherd.host.files import HostFiles
from gpuherd.host.pci import locate
from gpuherd.model.faults import Count, Reading, Sensor

_PCIE_ERRORS = {
    "fatal": "TOTAL_ERR_FATAL",
    "nonfatal": "TOTAL_ERR_NONFATAL",
    "correctable": "TOTAL_ERR_COR",
}


class Look(NamedTuple):
    on_bus: bool | None  # None: there is no telling
    reading: Reading = Reading()
    driver: str | None = None
    loaded: tuple[str, ...] = ()  # if it has none: the drivers that the kernel has


def look_at(root: Path, address: str, vendor: Vendor | None) -> Look:
    """This can hang with the driver, so it belongs on a thread of its own."""
    files = HostFiles(root)
    folder = locate(files, address)
    if folder is None:
        mounted = files.exists("/sys/bus/pci/devices") or files.exists("/sys/class/drm")
        return Look(False if mounted and not files.problems else None)
    card = HostFiles(files.local(folder))
    own = vendor.health(card) if vendor else Reading(complete=True)
    reading = replace(own, counts=own.counts | _pcie_errors(card), sensors=sensors(card))
    driver = card.link_name("/driver")
    loaded = () if driver else tuple(files.names("/sys/bus/pci/drivers"))
    return Look(True, replace(reading, complete=own.complete and not card.problems), driver, loaded)


def _pcie_errors(card: HostFiles) -> dict[str, Count]:
    counts = {}
    for kind, total in _PCIE_ERRORS.items():
        lines = (card.text(f"/aer_dev_{kind}") or "").splitlines()
        # A name may have spaces in it, and the total counts errors that set several bits once.
        numbers = {
            name: int(last) for name, _, last in (line.rpartition(" ") for line in lines) if _is_count(last)
        }
        if numbers:
            counts[f"pcie-{kind}"] = Count(numbers.get(total, sum(numbers.values())), f"{kind} PCIe errors")
    return counts


def _is_count(text: str) -> bool:
    return text.isdecimal() and len(text) < 19


def is_asleep(card: HostFiles) -> bool:
    return HostFiles(card.root).text("/power/runtime_status") == "suspended"


def sensors(card: HostFiles) -> tuple[Sensor, ...]:
    extras = HostFiles(card.root)  # drivers list some of these and fail every read, which is no problem
    if is_asleep(card):
        return ()  # a read would wake it, and asleep it is not hot
    found = []
    for chip in card.names("/hwmon", r"hwmon\d+"):
        for name in card.names(f"/hwmon/{chip}", r"temp\d+_input"):
            stem = f"/hwmon/{chip}/{name.removesuffix('_input')}"
            if (millidegrees := card.number(f"{stem}_input")) is None:
                card.problems.append(f"{stem}_input gives no temperature")
                continue
            label, limit = (
                extras.text(f"{stem}_label") or stem.rpartition("/")[2],
                extras.number(f"{stem}_crit"),
            )
            found.append(Sensor(f"its sensor {label[:40]}", millidegrees / 1000, limit and limit / 1000))
    return tuple(found)
