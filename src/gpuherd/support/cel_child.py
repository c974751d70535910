"""The process that runs users' CEL. It ends itself when an expression takes too long or too much."""

import pickle
import resource
import signal
import sys
import time
from contextlib import suppress

from gpuherd.allocation.cel.evaluator import Evaluator
from gpuherd.allocation.expressions import ExpressionError
from gpuherd.support.cel import MAX_BYTES, SECONDS_FOR_ALL, SECONDS_FOR_ONE


def serve() -> None:
    """Times are those of the processor, so that a busy machine refuses nothing more."""
    deadline = 0.0

    def start_clock() -> None:
        if time.process_time() > deadline:
            raise ExpressionError(f"it takes more than {SECONDS_FOR_ALL} s for all the devices")
        signal.setitimer(signal.ITIMER_PROF, SECONDS_FOR_ONE)  # unhandled, so it ends native code too

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    evaluator = Evaluator(start_clock)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS has no such limit, or a lower one is in force
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    with suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            deadline = time.process_time() + SECONDS_FOR_ALL
            try:
                start_clock()
                answer = getattr(evaluator, method)(*arguments)
            except ExpressionError as error:
                answer = error
            signal.setitimer(signal.ITIMER_PROF, 0)
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
