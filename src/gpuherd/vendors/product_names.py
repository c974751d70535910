"""Looks up product names in the node's own lists, for cards whose driver gives none."""

import re
from functools import lru_cache
from pathlib import Path

from gpuherd.host.files import HostFiles

_PCI_IDS = ("/usr/share/hwdata/pci.ids", "/usr/share/misc/pci.ids", "/usr/share/pci.ids")
_MAX_BYTES = 8 * 2**20  # pci.ids has about 1.5 MB


def from_pci_ids(files: HostFiles, pci_id: str, brand: str) -> str | None:
    """Returns the product's name in pci.ids, with `brand` in front, or None.

    pci.ids names a chip, and after it in brackets the product: `Battlemage G21 [Arc Pro B60]`.
    """
    vendor, device = pci_id.split(":")
    # A vendor's devices are the indented lines that follow its own, with comments among them.
    name = look_up(files, _PCI_IDS, rf"^{vendor}  .*\n(?:[\t#].*\n)*?\t{device}  (.+)")
    if name is None:
        return None
    product = re.search(r"\[(.+)\]", name)
    return f"{brand} {product[1] if product else name}"


def look_up(files: HostFiles, paths: tuple[str, ...], pattern: str) -> str | None:
    """Returns the pattern's first group in the first of these files that has a match."""
    for path in paths:
        local = files.local(path)
        try:
            name = _search(local, local.stat().st_ctime_ns, pattern) if local.is_file() else None
        except OSError as error:
            files.report(path, f"cannot be read: {error.strerror}")
            continue
        if name:
            return name
    return None


@lru_cache(maxsize=64)
def _search(path: Path, _changed_at: int, pattern: str) -> str | None:
    """Returns the pattern's first group in the file.

    Every scan asks, so it is cached until the file changes.
    """
    with path.open("rb") as file:
        match = re.search(pattern.encode(), file.read(_MAX_BYTES), re.MULTILINE | re.IGNORECASE)
    return match[1].decode(errors="replace").strip() if match else None
