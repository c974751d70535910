"""Compiling selectors and running them on devices."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from cel_expr_python import cel
from google.protobuf import any_pb2
from google.protobuf.message import DecodeError

from gpuherd.scheduler_sim.expressions import (
    ATTRIBUTES,
    CAPACITY,
    AttributeRef,
    Clause,
    DeviceError,
    ExpressionError,
    Result,
    Row,
)
from gpuherd.scheduler_sim.worker.cel import values
from gpuherd.scheduler_sim.worker.cel.environment import environment
from gpuherd.scheduler_sim.worker.cel.syntax_pb2 import Parsed, Tagged
from gpuherd.scheduler_sim.worker.cel.tree import AstRewriter

MAX_LENGTH = 10 * 1024  # Kubernetes' own limit, in bytes

_COMPILE_ERROR = re.compile(r"ERROR: <input>:(\d+):(\d+): (.*)")
_MISSING_KEY = re.compile(r'Key not found in map : "(.*)"')
# Kubernetes and this CEL runtime can compare numbers of different types, but the type checker objects.
_MIXED_NUMBERS = re.compile(r"'_[<>]=?_' applied to '\((u?int|double), (u?int|double)\)'")
_CONSTRUCTORS: dict[str, Callable[[Any], Any]] = {
    "version": values.semver,
    "quantity": values.quantity,
    "versions": lambda texts: [values.semver(text) for text in texts],
    **dict.fromkeys(("strings", "ints", "bools"), list),
}


class CelEvaluator:
    """Evaluates CEL in this process. `on_device` is called before each evaluation, so the caller
    can time it.
    """

    def __init__(self, on_device: Callable[[], None] = lambda: None) -> None:
        self._env = environment()
        self._on_device = on_device

    def clauses(self, expression: str) -> list[Clause]:
        self._check(expression)
        return [Clause(text, self._compile(text)[1]) for text in self._split(expression)]

    def evaluate(self, clause: str, rows: Sequence[Row]) -> list[Result]:
        program, reads = self._compile(clause)
        return [self._run(program, reads, row) for row in rows]

    def _check(self, expression: str) -> None:
        if len(expression.encode(errors="replace")) > MAX_LENGTH:
            raise ExpressionError(f"it is longer than {MAX_LENGTH} bytes")
        try:
            result = self._env.compile(expression).return_type()
        except (RuntimeError, TypeError) as error:
            errors = _COMPILE_ERROR.findall(str(error))
            for line, column, text in (entry for entry in errors if not _MIXED_NUMBERS.search(entry[2])):
                raise ExpressionError(f"line {line}, column {column}: {_readable(text)}") from None
            if not errors:
                raise ExpressionError(_readable(str(error))) from None
        else:
            if result not in (cel.Type.BOOL, cel.Type.DYN):
                raise ExpressionError(
                    f"it must be true or false, and gives {_readable(result.name()).lower()}"
                )

    def _split(self, text: str) -> list[str]:
        """Splits an expression at its outermost `&&`s, but not inside parentheses, where the halves do not
        parse.
        """
        _, parsed = self._parse(text)
        if parsed.root.call.function == "_&&_":
            at = parsed.source.offsets[parsed.root.id]
            with suppress(ExpressionError):
                return self._split(text[:at]) + self._split(text[at + len("&&") :])
        return [text.strip()]

    def _parse(self, text: str) -> tuple[str, Parsed]:
        try:
            packed = any_pb2.Any.FromString(self._env.compile(text, disable_check=True).serialize())
            return packed.type_url, Parsed.FromString(packed.value)
        except RuntimeError as error:
            raise ExpressionError(_readable(str(error))) from None
        except DecodeError:
            raise ExpressionError("it is nested too deeply") from None

    def _compile(self, text: str) -> tuple[cel.Expression, tuple[AttributeRef, ...]]:
        type_url, parsed = self._parse(text)
        try:
            reads = tuple(AstRewriter(parsed.root).reads)
            packed = any_pb2.Any(type_url=type_url, value=parsed.SerializeToString())
            return self._env.deserialize(packed.SerializeToString()), reads
        except (RuntimeError, DecodeError):
            raise ExpressionError("it is nested too deeply") from None

    def _run(self, program: cel.Expression, reads: tuple[AttributeRef, ...], row: Row) -> Result:
        self._on_device()
        try:
            result = program.eval(data={"device": _device(reads, row)})
        except ValueError as error:
            return DeviceError(str(error))
        except RuntimeError as error:
            looping = "Iteration budget" in str(error)
            raise ExpressionError(
                "it loops more than 10000 times" if looping else _readable(str(error))
            ) from None
        if (kind := result.type()) == cel.Type.BOOL:
            return bool(result.value())
        if kind == cel.Type.ERROR:
            return DeviceError(
                _readable(result.value()), missing_key=bool(_MISSING_KEY.search(result.value()))
            )
        return DeviceError(f"it must be true or false, and gives {_readable(kind.name()).lower()}")


def _device(reads: tuple[AttributeRef, ...], row: Row) -> dict[str, Any]:
    """Builds the value of `device`, with only the parts that the clause reads."""
    device: dict[str, Any] = {ATTRIBUTES: {}, CAPACITY: {}}
    for (field, *_), facts in zip(reads, row, strict=True):
        for domain, name, kind, value in facts:
            if field not in (ATTRIBUTES, CAPACITY):
                device[field] = value
                continue
            names = device[field].setdefault(domain, {})
            if name:
                names[name] = _CONSTRUCTORS[kind](value) if kind in _CONSTRUCTORS else value
    return device


def _readable(message: str) -> str:
    """Rewords an error of the CEL runtime for users."""
    text = re.sub(r"^[A-Z_]+: | \[[A-Z_]+\]$| \(in container ''\)", "", message.partition("\n")[0])
    text = _MISSING_KEY.sub(r"no such key: \1", text)
    text = text.replace("No matching overloads found : ", "no such overload: ")
    if Tagged.DESCRIPTOR.full_name in text and re.search("_[<>]=?_", text):
        text += "; quantities and versions are compared with compareTo, isGreaterThan or isLessThan"
    return text.replace(Tagged.DESCRIPTOR.full_name, "quantity or version")[:300]
