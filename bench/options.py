"""The command-line options that each part of the benchmarks receives."""

from typing import NamedTuple


class Options(NamedTuple):
    nodes: int  # for a part that runs at several sizes
    rounds: int
    rest: float
