"""The agent's side of the directory in which the hook leaves its requests."""

import logging
import os
import select
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from gpuherd.limits.hook import LimitRequest
from gpuherd.util.codec import Record, decode, encode

log = logging.getLogger(__name__)


class ContainerRecord(Record, frozen=True):
    """The agent's record of one request, which it keeps for as long as the container's cgroup exists."""

    request: LimitRequest
    failures: dict[str, str]  # by GPU, why the container has started without its limit


class AnswerPipe:
    """The named pipe on which one run of the hook waits. The container starts once the hook has closed it."""

    def __init__(self, path: Path) -> None:
        self._descriptor: int | None = None
        with suppress(OSError):  # a pipe without a reader cannot be opened
            self._descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)

    def is_waiting(self) -> bool:
        if self._descriptor is None:
            return False
        poll = select.poll()
        poll.register(self._descriptor, select.POLLERR)
        return not poll.poll(0)

    def send(self, answer: str) -> None:
        if self._descriptor is not None:
            with suppress(BrokenPipeError):
                os.write(self._descriptor, f"{answer}\n".encode())

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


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

    def open_answer(self, name: str) -> closing[AnswerPipe]:
        return closing(AnswerPipe(self.path / f"{name}.answer"))

    def finish(self, name: str) -> None:
        for suffix in ("answer", "request"):
            (self.path / f"{name}.{suffix}").unlink(missing_ok=True)

    def records(self) -> dict[str, ContainerRecord]:
        records = {}
        for file in self.path.glob("*.record"):
            try:
                records[file.stem] = decode(file.read_bytes(), ContainerRecord)
            except ValueError:  # the agent was killed while it wrote this, so the request is still there
                file.unlink()
        return records

    def save(self, name: str, record: ContainerRecord) -> None:
        (self.path / f"{name}.record").write_bytes(encode(record))

    def forget(self, name: str) -> None:
        (self.path / f"{name}.record").unlink(missing_ok=True)


def _age(file: Path) -> int:
    with suppress(FileNotFoundError):
        return file.stat().st_mtime_ns
    return 0
