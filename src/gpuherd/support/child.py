"""Running what can hang or crash in a process of its own."""

import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpuherd.model.errors import HerdError


class ChildError(HerdError):
    """The child could not start, failed, or ran out of time."""


# By label, a child that was killed and may not be dead yet.
_killed: dict[str, subprocess.Popen[bytes]] = {}


def output_of(
    label: str, command: Sequence[str], timeout: float, env: Mapping[str, str] | None = None
) -> bytes:
    """Run `command` and return what it printed. `env` adds to the present environment."""
    too_slow = ChildError(f"{label} gave no answer within {timeout:g} s")
    if label in _killed and _killed[label].poll() is None:
        raise too_slow  # another would only get stuck behind it
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **(env or {})},
            process_group=0,
        )
    except OSError as error:
        raise ChildError(f"{label} cannot be run: {error.strerror}") from error
    try:
        output, complaints = child.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        # A process stuck inside a driver outlives SIGKILL, so the caller must not wait for it.
        reaper = threading.Thread(target=child.communicate, daemon=True)
        reaper.start()
        reaper.join(1.0)
        _killed[label] = child
        raise too_slow from None
    if child.returncode < 0:
        raise ChildError(f"{label} crashed: {signal.strsignal(-child.returncode)}")
    if child.returncode:
        lines = complaints.decode(errors="replace").strip().splitlines()
        raise ChildError(f"{label} failed: {lines[-1][:300] if lines else f'exit code {child.returncode}'}")
    return output
