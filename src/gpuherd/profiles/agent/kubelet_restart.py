"""The agent's side of kubelet_restart.sh, the helper that restarts the kubelet on the host.

The agent and the helper communicate through files, so that either may die at any step.
"""

import asyncio
import fcntl
import shlex
import shutil
import time
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Literal, NamedTuple

from gpuherd.host import nsenter
from gpuherd.util.atomic_write import write_atomically
from gpuherd.util.codec import Record, decode, encode
from gpuherd.util.errors import HerdError

FORMAT_VERSION = 1

_ENV = {"PATH": nsenter.PATH}
_RELAUNCH_SECONDS = 5.0
_LAUNCH_SECONDS = 30.0


class ChangeOutcome(StrEnum):
    """How a change ended. The helper writes the value as the target of the link `outcome`."""

    KEPT = "kept"
    UNDONE = "undone"


class RestartOptions(NamedTuple):
    """How the helper restarts the kubelet. The values come only from the agent's flags."""

    unit: str
    command: str
    seconds: int


class KubeletConfigChange(Record, frozen=True):
    """The record, on disk, of one change to the kubelet's drop-in file."""

    version: int
    id: str
    drop_in: str  # the file, as the node names it
    new: str  # its content; empty for no file
    kubelet: str  # the `start` of the kubelet process that is to be replaced


class KubeletRestarter:
    """Manages the files of a change, and the helper that carries the change out.

    `directory` must have the same path on the host.
    """

    def __init__(self, directory: Path, kubelet_dir: Path, restart: RestartOptions) -> None:
        self._directory = directory.absolute()
        self._change = self._directory / "change"
        self._kubelet_dir = kubelet_dir.absolute()
        self._restart = restart
        self._launched = -_RELAUNCH_SECONDS

    @property
    def last(self) -> KubeletConfigChange | None:
        """The change that is recorded on disk, if any. Raises HerdError if the record cannot be read."""
        path = self._change / "record.json"
        try:
            if (change := decode(path.read_bytes(), KubeletConfigChange)).version > FORMAT_VERSION:
                raise ValueError("only a newer gpuherd can read it")
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise HerdError(f"{path}: {error}") from None
        return change

    @property
    def outcome(self) -> ChangeOutcome | None:
        """How the change ended, or None until the helper has finished."""
        target = self._link("outcome")
        return ChangeOutcome(target) if target else None

    @property
    def awaits_verdict(self) -> bool:
        """Whether the helper has restarted the kubelet, and waits for `decide`."""
        return (self._change / "restarted").exists() and not self._link("verdict")

    @property
    def reason(self) -> str:
        """Why the change was undone."""
        with suppress(OSError):
            return (self._change / "reason").read_text(errors="replace").strip()
        return "the new settings were not confirmed"

    def begin(self, change: KubeletConfigChange, old: str, checkpoints: list[str]) -> None:
        """Records a new change atomically, in place of the last. `keep_helper_running` then starts it.

        `old` is the drop-in's present text, and `checkpoints` names the kubelet's checkpoints to remove.
        """
        self.clear()
        draft = self._directory / "draft"
        draft.mkdir(parents=True)
        files = {"record.json": encode(change).decode(), "old": old, "new": change.new}
        for name, text in (files | {"checkpoints": " ".join(checkpoints) + "\n"}).items():
            if text:
                write_atomically(draft / name, text.encode())
        self._write_helper(change)
        draft.rename(self._change)
        self._launched = -_RELAUNCH_SECONDS

    def clear(self) -> None:
        """Removes the recorded change."""
        draft = self._directory / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(FileNotFoundError):
            self._change.rename(draft)  # half a change would look like a new one
            shutil.rmtree(draft)

    def decide(self, verdict: Literal["keep", "undo"], reason: str = "") -> None:
        """Tells the helper whether to keep or undo the change. Only the first verdict counts."""
        with suppress(FileExistsError):
            (self._change / "verdict").symlink_to(verdict)
            (self._change / "reason").write_text(reason)

    async def keep_helper_running(self) -> None:
        """Starts the helper unless it is running or was started a moment ago.

        If the helper cannot be started, a change that has not begun is recorded as undone. For a change that
        has begun, this raises HerdError.
        """
        if time.monotonic() - self._launched < _RELAUNCH_SECONDS or self._helper_runs():
            return
        self._launched = time.monotonic()
        try:
            await self._launch()
        except HerdError as error:
            if (self._change / "begun").exists() or self._helper_runs():
                raise HerdError(f"the helper on the host cannot be started again: {error}") from error
            self.decide("undo", f"the helper on the host cannot be started: {error}")
            (self._change / "outcome").symlink_to(ChangeOutcome.UNDONE)

    async def _launch(self) -> None:
        """Starts the helper in the host's namespaces. Raises HerdError if that fails."""
        command = nsenter.script_on_the_node(self._directory / "change.sh", "launch")
        try:
            child = await asyncio.create_subprocess_exec(
                *command, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT, env=_ENV
            )
        except OSError as error:
            raise HerdError(f"nsenter: {error.strerror}") from error
        try:
            output, _ = await asyncio.wait_for(child.communicate(), _LAUNCH_SECONDS)
        except TimeoutError:
            child.kill()
            raise HerdError(f"no answer within {_LAUNCH_SECONDS:g} s") from None
        if child.returncode:
            last_line = output.decode(errors="replace").strip().rpartition("\n")[2]
            raise HerdError(last_line or f"exit code {child.returncode}")

    def _write_helper(self, change: KubeletConfigChange) -> None:
        unit, command, seconds = self._restart
        values = {"drop_in": change.drop_in, "kubelet_dir": self._kubelet_dir, "seconds": seconds}
        values |= {"unit": unit if "." in unit else f"{unit}.service", "restart_command": command}
        lines = "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in values.items())
        write_atomically(self._directory / "settings", lines.encode(), mode=0o600)
        write_atomically(self._directory / "change.sh", Path(__file__).with_suffix(".sh").read_bytes())

    def _helper_runs(self) -> bool:
        with (self._directory / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _link(self, name: str) -> str | None:
        with suppress(OSError):
            return str((self._change / name).readlink())
        return None
