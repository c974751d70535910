"""The process that runs users' CEL."""

import time

from gpuherd.scheduler_sim.expressions import ExpressionError
from gpuherd.scheduler_sim.worker.cel.evaluator import CelEvaluator
from gpuherd.scheduler_sim.worker.cel_process import MAX_BYTES, SECONDS_FOR_ALL, SECONDS_FOR_ONE
from gpuherd.util.worker_child import serve, start_clock


def main() -> None:
    """Serves the parent's calls to a `CelEvaluator`, within limits on processor time and memory."""
    deadline = 0.0

    def on_device() -> None:
        if time.process_time() > deadline:
            raise ExpressionError(f"it takes more than {SECONDS_FOR_ALL} s for all the devices")
        start_clock(SECONDS_FOR_ONE)

    def handle(method: str, *arguments: object) -> object:
        nonlocal deadline
        deadline = time.process_time() + SECONDS_FOR_ALL
        on_device()
        return getattr(evaluator, method)(*arguments)

    evaluator = CelEvaluator(on_device)
    serve(handle, MAX_BYTES)


if __name__ == "__main__":
    main()
