"""The agent's side of the directory in which the hook leaves its requests."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpuherd.limits.hook import LimitRequest
from gpuherd.util.codec import Record, decode, encode

log = logging.getLogger(__name__)


class LimitedContainer(Record, frozen=True):
    """The agent's record of one request, which it keeps for as long as the container's cgroup exists."""

    request: LimitRequest
    failures: dict[str, str]  # by GPU, why the container has started without its limit


class RequestDirectory:
    """A request NAME has the files NAME.request and NAME.answer, until NAME.record replaces both.

    The directory is usually in /run, which a full disk does not affect, and which a reboot empties.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def pending(self) -> Iterator[tuple[str, LimitRequest]]:
        """Yields the name and content of each request that has not been answered, the oldest first."""
        for file in sorted(self.path.glob("*.request"), key=_age):
            try:
                yield file.stem, LimitRequest.parse(file.read_text())
            except FileNotFoundError:
                pass  # its hook has given up
            except ValueError as error:
                log.warning("%s cannot be read: %s", file, error)
                self.finish(file.stem)

    def open_answer(self, name: str) -> int | None:
        """Returns the pipe on which the hook waits, or None if the container has already started."""
        try:
            return os.open(self.path / f"{name}.answer", os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return None

    def finish(self, name: str) -> None:
        for suffix in ("answer", "request"):
            (self.path / f"{name}.{suffix}").unlink(missing_ok=True)

    def records(self) -> dict[str, LimitedContainer]:
        records = {}
        for file in self.path.glob("*.record"):
            try:
                records[file.stem] = decode(file.read_bytes(), LimitedContainer)
            except ValueError:  # the agent was killed while it wrote this, so the request is still there
                file.unlink()
        return records

    def save(self, name: str, record: LimitedContainer) -> None:
        (self.path / f"{name}.record").write_bytes(encode(record))

    def forget(self, name: str) -> None:
        (self.path / f"{name}.record").unlink(missing_ok=True)


def _age(file: Path) -> int:
    with suppress(FileNotFoundError):
        return file.stat().st_mtime_ns
    return 0
