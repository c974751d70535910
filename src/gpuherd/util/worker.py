"""Calls into a child process that ends itself when one takes too long or too much."""

import pickle
import signal
import subprocess
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import IO, Any, Self

from gpuherd.util.errors import HerdError
from gpuherd.util.subprocess import ChildError, python_command
from gpuherd.util.threads import in_background

# A wall-clock limit, for a stopped or blocked child. A child that computes ends itself much sooner.
CALL_SECONDS = 120.0
_KEPT_STDERR = 4096  # bytes, from the end


class OutOfTimeError(HerdError):
    """The child has used up the CPU time that `start_clock` gave it."""


class OutOfMemoryError(HerdError):
    """The child has reached its memory limit, or has crashed as native code does when that happens."""


class Worker:
    """Calls a handler in a child process, which starts when first needed, and again if it has died."""

    def __init__(self, label: str, module: str, timeout: float | None = None) -> None:
        self._label = label
        self._timeout = timeout
        self._command = python_command(module)
        self._child: subprocess.Popen[bytes] | None = None
        self._stderr: Future[str] = Future()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, *arguments: object) -> Any:
        """Returns the result of the child's handler. A HerdError in the child is raised here."""
        child = self.start()
        assert child.stdin
        assert child.stdout
        began = time.monotonic()
        timeout = self._timeout or CALL_SECONDS
        deadline = threading.Timer(timeout, child.kill)
        deadline.daemon = True
        deadline.start()
        try:
            pickle.dump(arguments, child.stdin)
            child.stdin.flush()
            answer = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            child.wait()
            errors = self._stderr.result()
            self.stop()
            if time.monotonic() - began >= timeout:
                raise ChildError(f"{self._label} gave no answer within {timeout:g} s") from None
            if child.returncode == -signal.SIGPROF:
                raise OutOfTimeError from None
            # Native code crashes when it gets no memory.
            if child.returncode in (-signal.SIGSEGV, -signal.SIGABRT) or "MemoryError" in errors:
                raise OutOfMemoryError from None
            last_line = errors.strip().rpartition("\n")[2][:300] or f"exit code {child.returncode}"
            raise ChildError(f"{self._label} cannot be run: {last_line}") from None
        finally:
            deadline.cancel()
        if isinstance(answer, HerdError):
            raise answer
        return answer

    def start(self) -> subprocess.Popen[bytes]:
        if not self._child:
            pipe = subprocess.PIPE
            self._child = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=pipe)
            # It is read all the time, since a child that has filled the pipe would block.
            stderr, self._child.stderr = self._child.stderr, None
            assert stderr
            self._stderr = in_background(lambda: _end_of(stderr))
        return self._child

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            with suppress(BrokenPipeError), child:
                child.kill()


def _end_of(stream: IO[bytes]) -> str:
    kept = b""
    with stream:
        while content := stream.read(_KEPT_STDERR):
            kept = (kept + content)[-_KEPT_STDERR:]
    return kept.decode(errors="replace")
