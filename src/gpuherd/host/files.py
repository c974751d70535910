"""Reads the node's files, wherever its root is mounted."""

import errno
import os
import re
from pathlib import Path, PurePosixPath

from gpuherd.apis.gpuherd.problems import Problem

_MAX_LINKS = 40
_MAX_BYTES = 2**20  # the largest real file, NVIDIA's table of MIG minors, has about 100 KB


class HostFiles:
    """The node's file system for one scan. Paths are the node's own, such as `/dev/dri/card0`.

    A missing file is normal and reads as None. A file that exists but cannot be read or understood
    reads as None too, and is added to `problems`.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.problems: list[Problem] = []
        self._directories: dict[str, str] = {}  # a cache of resolved directories

    def report(self, subject: str, cause: str) -> None:
        """Adds a problem. `subject` is a path, a card's PCI address or a GPU's name."""
        self.problems.append(Problem(subject, cause))

    def resolve(self, path: str) -> str:
        """Follows symbolic links as the node would: an absolute link starts again at the node's root."""
        directory, _, name = path.rpartition("/")
        if directory not in self._directories:
            self._directories[directory] = self._follow("/", directory)
        return self._follow(self._directories[directory], name)

    def _follow(self, resolved: str, path: str) -> str:
        pending = path.split("/")[::-1]
        links = 0
        while pending and links <= _MAX_LINKS:
            step = os.path.normpath(f"{resolved.rstrip('/')}/{pending.pop()}")
            try:
                target = os.readlink(f"{self.root}{step}")  # noqa: PTH115 - a scan does this thousands of times
            except OSError:
                resolved = step
                continue
            links += 1
            if target.startswith("/"):
                resolved = "/"
                target = self.on_node(target)
            pending += target.split("/")[::-1]
        return resolved

    def local(self, path: str) -> Path:
        """Returns where this process finds one of the node's paths."""
        return self.root / self.resolve(path).lstrip("/")

    def on_node(self, local: str) -> str:
        """Returns the node's path for a local path. A path outside the root is returned as it is."""
        path = PurePosixPath(local)
        return str("/" / path.relative_to(self.root)) if path.is_relative_to(self.root) else local

    def exists(self, path: str) -> bool:
        return os.path.exists(self.local(path))  # noqa: PTH110 - Path.exists raises on EACCES

    def names(self, directory: str, pattern: str = ".*") -> list[str]:
        """Returns the sorted names in the directory that match `pattern` in full."""
        try:
            entries = [entry.name for entry in self.local(directory).iterdir()]
        except OSError as error:
            self._note(directory, error)
            return []
        return sorted(name for name in entries if re.fullmatch(pattern, name, re.DOTALL))

    def link_name(self, path: str) -> str | None:
        """Returns the last part of a link's target, whether or not that target exists."""
        directory, _, name = path.rpartition("/")
        try:
            return (self.local(directory) / name).readlink().name
        except OSError:
            return None

    def content(self, path: str, limit: int = _MAX_BYTES) -> bytes | None:
        try:
            # Without O_NONBLOCK, a pipe in place of the file would stop the scan.
            with open(
                self.local(path), "rb", opener=lambda name, how: os.open(name, how | os.O_NONBLOCK)
            ) as file:
                return file.read(limit)
        except OSError as error:
            self._note(path, error)
            return None

    def text(self, path: str) -> str | None:
        """Returns the file's stripped text, or None if it is missing, unreadable or empty."""
        return (self.content(path) or b"").decode(errors="replace").strip(" \t\r\n\0") or None

    def number(self, path: str, base: int = 10) -> int | None:
        text = self.text(path)
        if text is None:
            return None
        try:
            if abs(value := int(text, base)) < 2**63:
                return value
        except ValueError:
            pass
        self.report(path, f"{text[:40]!r} is not a usable number")
        return None

    def table(self, path: str, separator: str | None = None) -> dict[str, str]:
        """Parses a file of `key value` lines."""
        pairs = (line.split(separator, 1) for line in (self.text(path) or "").splitlines())
        return {pair[0]: pair[1] for pair in pairs if len(pair) == 2}

    def _note(self, path: str, error: OSError) -> None:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            self.report(path, f"cannot be read: {error.strerror}")
