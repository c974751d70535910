"""Showing that a long command is getting on."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text


@contextmanager
def steps() -> Iterator[Callable[[str], None]]:
    """A line on standard error for each step, and in a terminal a spinner under it."""
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    started = time.monotonic()

    def begin(step: str) -> None:
        console.print(Text.assemble((f"[{time.monotonic() - started:3.0f}s] ", "dim"), step))

    with console.status(""):
        yield begin
