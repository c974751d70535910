"""A device's nodes under /dev/dri."""

from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from gpuherd.apis.gpuherd.problems import Problem
from gpuherd.host.files import HostFiles

T = TypeVar("T")

DRI = "/dev/dri"
BY_PATH = f"{DRI}/by-path"


def drm_names(files: HostFiles, device: str) -> list[str]:
    """Returns the card and render nodes that the kernel has registered for a sysfs device."""
    return files.names(f"{device}/drm", r"(card|renderD)\d+")


def drm_nodes(files: HostFiles, device: str) -> tuple[str, ...]:
    """Returns the paths of the device's card and render nodes that exist in /dev/dri."""
    return tuple(path for name in drm_names(files, device) if files.exists(path := f"{DRI}/{name}"))


def by_path_links(files: HostFiles) -> dict[str, str]:
    """Returns each link in /dev/dri/by-path, with the path of the node that it leads to."""
    return {name: files.resolve(f"{BY_PATH}/{name}") for name in files.names(BY_PATH)}


def links_to(nodes: tuple[str, ...], links: dict[str, str]) -> dict[str, str]:
    """Returns the `links` that lead to one of `nodes`, each with its node's file name."""
    # By target, not by name: a firmware framebuffer leaves a dangling link that has the card's address.
    return {name: node.rpartition("/")[2] for name, node in links.items() if node in nodes}


def no_nodes_problem(address: str) -> Problem:
    return Problem(address, f"the driver is bound, but the GPU has no device node in {DRI}")


class DriverAnswers(Generic[T]):
    """Caches what a driver has answered about each device node.

    Opening a node wakes a sleeping card, so the driver is asked again only if the node is recreated.
    """

    def __init__(self) -> None:
        self._answers: dict[str, tuple[object, T]] = {}

    def get(self, files: HostFiles, node: str, ask: Callable[[Path], T]) -> T:
        """Returns the cached answer for the node, or calls `ask` with its local path. Raises OSError."""
        path = files.local(node)
        status = path.stat()
        identity = (status.st_ino, status.st_ctime_ns)
        if node not in self._answers or self._answers[node][0] != identity:
            self._answers[node] = identity, ask(path)
        return self._answers[node][1]
