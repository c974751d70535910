"""What can be asked of a part."""

from typing import NamedTuple


class Options(NamedTuple):
    nodes: int  # for a part that runs at several sizes
    rounds: int
    rest: float
