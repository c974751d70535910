"""The lab's long-running processes. They outlive the command that starts them."""

import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from gpuherd.util.atomic_write import write_atomically
from gpuherd.util.codec import Record, decode, encode
from gpuherd.util.errors import HerdError

T = TypeVar("T")

# The program starts only once its ID is on disk, so an interrupted start cannot leave a stray process.
_LAUNCHER = 'cd "$0" && read -r go && exec "$@" </dev/null'


def wait_until(what: str, check: Callable[[], T | None], seconds: float = 120.0, pause: float = 0.3) -> T:
    """Polls until `check` returns something true, and returns that. Raises HerdError after `seconds`."""
    deadline = time.monotonic() + seconds
    next_pause = 0.02
    while not (result := check()):
        if time.monotonic() > deadline:
            raise HerdError(f"gave up after {seconds:g} s waiting for {what}")
        time.sleep(next_pause)
        next_pause = min(2 * next_pause, pause)
    return result


class _Launch(Record, frozen=True):
    pid: int
    birth: str  # boot ID and start time, which distinguish a later process with the same ID
    command: tuple[str, ...]
    env: dict[str, str]
    cwd: str
    forks: bool


class Process:
    """A handle on a process of the lab. Any command can make one from the lab's directory and a name."""

    def __init__(self, lab_dir: Path, name: str) -> None:
        self.name = name
        self.log = lab_dir / "logs" / f"{name}.log"
        self._record = lab_dir / "processes" / f"{name}.json"

    @classmethod
    def all(cls, lab_dir: Path) -> list["Process"]:
        return [cls(lab_dir, path.stem) for path in sorted(lab_dir.glob("processes/*.json"))]

    def start(
        self, command: Sequence[str], env: Mapping[str, str], cwd: Path, *, forks: bool = False
    ) -> None:
        """Starts `command` in a session of its own, with its output in `self.log`.

        `forks` says that the command is a wrapper, such as nsenter, whose child is the program.
        """
        if self.running:
            raise HerdError(f"{self.name} is already running")
        for path in (self.log, self._record):
            path.parent.mkdir(exist_ok=True)
        gate, opener = os.pipe()
        try:
            pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", _LAUNCHER, str(cwd), *command],
                env,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, gate, 0),
                    (os.POSIX_SPAWN_OPEN, 1, str(self.log), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                ],
                setsid=True,
                setsigdef=(signal.SIGPIPE, signal.SIGINT),
            )
            launch = _Launch(pid, _birth(pid) or "", tuple(command), dict(env), str(cwd), forks)
            write_atomically(self._record, encode(launch), mode=0o600)
            os.write(opener, b"go\n")
        finally:
            os.close(gate)
            os.close(opener)

    def start_again(self, *more_arguments: str) -> None:
        """Starts the last command again, with `more_arguments` added."""
        self.start_like(self, *more_arguments)

    def rename(self, other: "Process") -> None:
        """Makes `other` the handle of the running process, so that this handle can start a second.

        Both processes then write to the same log.
        """
        self._record.replace(other._record)

    def forget(self) -> None:
        """Deletes the record of the process, without stopping the process."""
        self._record.unlink()

    def start_like(self, other: "Process", *more_arguments: str) -> None:
        """Starts the command that `other` last ran, with `more_arguments` added."""
        launch = decode(other._record.read_bytes(), _Launch)
        self.start([*launch.command, *more_arguments], launch.env, Path(launch.cwd), forks=launch.forks)

    @property
    def running(self) -> bool:
        return self._live() is not None

    @property
    def pid(self) -> int | None:
        """The program's own ID, not its wrapper's."""
        if launch := self._live():
            return _child_of(launch.pid) if launch.forks else launch.pid
        return None

    def stop(self, how: signal.Signals = signal.SIGKILL) -> None:
        """Sends the signal to the program, and waits for it to end."""
        if launch := self._live():
            with suppress(ProcessLookupError):
                os.kill(self.pid or launch.pid, how)
            wait_until(f"{self.name} to end", lambda: not self.running, seconds=60)

    def pause(self) -> None:
        if launch := self._live():
            os.kill(self.pid or launch.pid, signal.SIGSTOP)

    def resume(self) -> None:
        """Continues a paused process. A wrapper stops with its child, and continues the child in turn."""
        if launch := self._live():
            if launch.forks:
                wait_until(f"{self.name} to have stopped", lambda: _stat(launch.pid)[:1] == ["T"], seconds=10)
            os.kill(launch.pid, signal.SIGCONT)

    def check(self) -> None:
        """Raises HerdError, with the last line of the log, if the program has ended."""
        if not self.running:
            lines = self.log.read_text(errors="replace").strip().splitlines() or ["it printed nothing"]
            raise HerdError(f"{self.name} has ended: {lines[-1][:400]}")

    def _live(self) -> _Launch | None:
        try:
            launch = decode(self._record.read_bytes(), _Launch)
        except FileNotFoundError:
            return None
        if _birth(launch.pid) != launch.birth:
            return None
        # A process shows as a zombie while its other threads still hold its ports and files.
        if _stat(launch.pid)[:1] == ["Z"] and _stat(launch.pid)[17:18] in (["1"], []):
            with suppress(ChildProcessError):
                os.waitpid(launch.pid, os.WNOHANG)
            return None
        return launch


def _stat(pid: int | str) -> list[str]:
    """Returns the fields of /proc/PID/stat after the name: state, parent, and so on."""
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return []


def _birth(pid: int) -> str | None:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{fields[19]}" if (fields := _stat(pid)) else None


def _child_of(parent: int) -> int | None:
    pids = (entry.name for entry in Path("/proc").iterdir() if entry.name.isdigit())
    return next((int(pid) for pid in pids if _stat(pid)[1:2] == [str(parent)]), None)
