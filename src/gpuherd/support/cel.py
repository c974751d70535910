"""Users' CEL, run in a child process."""

import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from gpuherd.allocation.expressions import Clause, ExpressionError, Result, Row
from gpuherd.support.child import ChildError

SECONDS_FOR_ONE = 1  # device
SECONDS_FOR_ALL = 20
MAX_BYTES = 512 * 2**20


class Cel:
    """An evaluator. Its child starts on entry, to load while the caller reads, and again if it dies."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._running()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def clauses(self, expression: str) -> list[Clause]:
        return self._call("clauses", expression)

    def evaluate(self, clause: str, rows: Sequence[Row]) -> list[Result]:
        return self._call("evaluate", clause, rows)

    def _call(self, method: str, *arguments: object) -> list[Any]:
        child = self._running()
        assert child.stdin
        assert child.stdout
        try:
            pickle.dump((method, arguments), child.stdin)
            child.stdin.flush()
            answer: list[Any] | ExpressionError = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            complaints = child.communicate()[1].decode(errors="replace")
            self._stop()
            if child.returncode == -signal.SIGPROF:
                raise ExpressionError(f"it runs for more than {SECONDS_FOR_ONE} s on one device") from None
            if child.returncode < 0 or "MemoryError" in complaints:  # native code crashes when it gets none
                raise ExpressionError(f"it needs more than {MAX_BYTES // 2**20} MiB of memory") from None
            raise ChildError(
                f"CEL cannot be run: {complaints.strip().rpartition(chr(10))[2][:300]}"
            ) from None
        if isinstance(answer, ExpressionError):
            raise answer
        return answer

    def _running(self) -> subprocess.Popen[bytes]:
        if not self._child:
            command, pipe = [sys.executable, "-P", "-m", "gpuherd.support.cel_child"], subprocess.PIPE
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        return self._child

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            with suppress(BrokenPipeError), child:
                child.kill()
