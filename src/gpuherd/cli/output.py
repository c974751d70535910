"""Printing results and complaints. Text from a machine or a cluster never reaches the terminal raw."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

import click
import yaml


def plain(text: object) -> str:
    """One line, with control characters spelt out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def complain(message: str) -> None:
    click.echo(plain(message), err=True)


def print_data(data: object, form: str) -> None:
    click.echo(
        json.dumps(data, indent=2) if form == "json" else yaml.safe_dump(data, sort_keys=False).rstrip()
    )


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Columns as kubectl prints them, with `-` for what is empty or unknown."""
    cells = [["-" if cell in (None, "") else plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_wrapped(text: str, indent: str = "", *, first: str = "") -> None:
    """Wrapped in a terminal. In a pipe it stays one line, for grep. Later lines hang under the `first`."""
    indent = indent or " " * len(first)
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    lines = textwrap.wrap(
        plain(text), max(width - len(indent), 20), break_long_words=False, break_on_hyphens=False
    )
    for number, line in enumerate(lines):
        click.echo((indent if number else first or indent) + line)


def size(amount: int | None) -> str | None:
    """Bytes for a person: 16Gi, 79.6Gi, 512Mi."""
    if amount is None:
        return None
    for suffix, unit in (("Gi", 2**30), ("Mi", 2**20), ("Ki", 2**10)):
        if amount >= unit:
            return f"{amount / unit:.1f}".removesuffix(".0") + suffix
    return str(amount)
