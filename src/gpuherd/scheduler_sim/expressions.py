"""The allocator's interface to CEL. The evaluator itself runs in a process that can be killed."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from gpuherd.util.errors import HerdError

ATTRIBUTES = "attributes"
CAPACITY = "capacity"
DRIVER = "driver"
SHAREABLE = "allowMultipleAllocations"


class ExpressionError(HerdError):
    """Raised when an expression does not compile or exceeds a limit, whatever the device."""


class AttributeRef(NamedTuple):
    """A part of a device that an expression looks at. None stands for every domain, or every name."""

    field: str
    domain: str | None = None
    name: str | None = None  # empty if only the domain's presence is read


class Clause(NamedTuple):
    """One of the operands of an expression's outermost `&&`."""

    text: str
    reads: tuple[AttributeRef, ...]


class DeviceError(NamedTuple):
    """The error that a clause gives on one device."""

    message: str
    missing_key: bool = False  # whether the clause reads something that the device does not have


# An attribute's domain, name, type and value. A plain tuple, since there may be hundreds of thousands.
Fact = tuple[str, str, str, str | int | bool | tuple[str | int | bool, ...]]
Row = tuple[tuple[Fact, ...], ...]  # for each of a clause's reads, what a device has there
Result = bool | DeviceError


class Evaluator(Protocol):
    """Splits CEL expressions into clauses, and evaluates a clause once for each row of device facts."""

    def clauses(self, expression: str) -> list[Clause]: ...

    def evaluate(self, clause: str, rows: Sequence[Row]) -> list[Result]: ...
