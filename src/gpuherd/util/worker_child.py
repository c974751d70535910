"""The child's side of `worker.py`. It is apart so that a child need not load what only the parent uses."""

import pickle
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from gpuherd.util.errors import HerdError


def start_clock(seconds: float) -> None:
    """Ends this process after `seconds` of CPU time, even in native code. 0 cancels the limit.

    CPU time is used so that a busy machine refuses no more calls than an idle one.
    """
    signal.setitimer(signal.ITIMER_PROF, seconds)


def serve(handle: Callable[..., object], max_bytes: int) -> None:
    """Runs in the child: answers the parent's calls with `handle`, within `max_bytes` of memory."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS has no such limit, or a lower one is in force
        resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    with suppress(EOFError, BrokenPipeError):
        while True:
            arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = handle(*arguments)
            except HerdError as error:
                answer = error
            start_clock(0)
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
