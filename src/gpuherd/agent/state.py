"""What the agent keeps on disk."""

import fcntl
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuherd.model.api import GpuStatus, HerdNodeSpec
from gpuherd.model.claims import CpuClaim, PreparedClaim
from gpuherd.model.codec import Record, decode, encode
from gpuherd.model.errors import HerdError
from gpuherd.model.faults import CardRecords
from gpuherd.model.placement import AdmittedPod
from gpuherd.support.files import write_atomically

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RETRY = 5.0


class _Versioned(Record, frozen=True):
    version: int


class Serving(Record, frozen=True):
    """What the device plugin goes by. These settings outlast the pool's while pods hold their slots."""

    settings: HerdNodeSpec
    gpus: tuple[GpuStatus, ...]


class State(_Versioned, frozen=True):
    settings: HerdNodeSpec | None = None  # None until the first word from the controller
    claims: dict[str, PreparedClaim] = msgspec.field(default_factory=dict)  # by UID
    serving: Serving | None = None
    resources: tuple[str, ...] = ()  # those of the kubelet's that we have registered
    pods: dict[str, AdmittedPod] = msgspec.field(default_factory=dict)  # by UID
    refused: dict[str, str] = msgspec.field(default_factory=dict)  # why each such pod was, by UID
    cards: CardRecords = CardRecords()
    cpu_claims: dict[str, CpuClaim] = msgspec.field(default_factory=dict)  # by UID
    isolated: str = ""  # the CPUs that the last profile handed over; they are offered until the hand-back


class StateFile:
    """`current` never runs ahead of the disk: if a write fails, the change has not happened.

    The exception is what `keep` is given.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "state.json"
        self.current = self.stored = self._load()
        self._retry_at = 0.0
        self._complaint = ""

    def keep(self, **changes: object) -> str:
        """For what holds whether or not it can be written. Returns why the disk lags behind, if it does."""
        self.current = replace(self.current, **changes)
        if self.current != self.stored and time.monotonic() >= self._retry_at:
            try:
                self._write(self.current)
            except HerdError as error:
                self._complaint, self._retry_at = str(error), time.monotonic() + _RETRY
        return self._complaint if self.current != self.stored else ""

    def update(self, **changes: object) -> None:
        state = replace(self.current, **changes)
        if state != self.current:
            self._write(state)

    def _write(self, state: State) -> None:
        try:
            write_atomically(self._path, encode(state), mode=0o600)
        except OSError as error:
            raise HerdError(f"cannot write {self._path}: {error.strerror}") from error
        self.current = self.stored = state

    def _load(self) -> State:
        try:
            content = self._path.read_bytes()
            if (version := decode(content, _Versioned).version) > FORMAT_VERSION:
                raise HerdError(f"{self._path} has format {version}, which only a newer gpuherd can read")
            return decode(content, State)
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            kept = self._path.replace(self._path.with_suffix(".damaged"))
            log.error(
                "%s is damaged (%s); it is kept as %s, and will be rebuilt", self._path, error, kept.name
            )
        return State(version=FORMAT_VERSION)


@contextmanager
def exclusive_use(folder: Path) -> Iterator[None]:
    """Two agents on one node would each give out the same GPUs."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise HerdError(
            f"cannot use {folder}: {error.strerror}; the agent needs root, or --kubelet-dir"
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HerdError(f"another agent is using {folder}") from None
        yield
