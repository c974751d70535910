"""The page of commands, from their own help."""

import inspect
import re
from collections.abc import Iterator

import click
from markdown import table

from gpuherd.cli.main import gpuherd

_INTRODUCTION = """\
# Command reference

`gpuherd` is also installed as `kubectl-gpuherd`. [Scripting](scripting.md) has the exit codes, the JSON forms
and where credentials come from.
"""
_EXAMPLES = re.compile(r"Examples?:(.*?)(?:\n\s*\n|\Z)", re.DOTALL)


def page() -> str:
    top = click.Context(gpuherd, info_name="gpuherd", **gpuherd.context_settings)
    commands = list(_leaves(top))
    summaries = (
        (f"[`{_name(one)}`](#{one.command_path.replace(' ', '-')})", one.command.get_short_help_str(100))
        for one in commands
    )
    return "\n".join([_INTRODUCTION, table(("Command", "Does"), summaries), *map(_section, commands)])


def _leaves(context: click.Context) -> Iterator[click.Context]:
    if not isinstance(group := context.command, click.Group):
        yield context
        return
    for name in group.list_commands(context):
        if command := group.get_command(context, name):
            yield from _leaves(click.Context(command, context, name))


def _name(context: click.Context) -> str:
    return context.command_path.removeprefix("gpuherd ")


def _section(context: click.Context) -> str:
    command = context.command
    text = "\n\n".join(inspect.cleandoc(part) for part in (command.help, command.epilog) if part)
    examples = [line.strip() for found in _EXAMPLES.findall(text) for line in found.strip().splitlines()]
    prose = _EXAMPLES.sub("\n\n", text.replace("\b\n", ""))
    flags = [row for one in command.params if isinstance(one, click.Option) and (row := _flag(one, context))]
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    return "\n".join(
        [
            f"## {context.command_path}\n",
            *(f"{one.strip()}\n" for one in prose.split("\n\n") if one.strip()),
            "\n".join(["```sh", f"# {usage}", *examples, "```\n"]),
            *([table(("Flag", "Default", "Meaning"), flags)] if flags else []),
        ]
    )


def _flag(option: click.Option, context: click.Context) -> tuple[str, str, str] | None:
    if not (record := option.get_help_record(context)):
        return None
    extra = option.get_help_extra(context)
    # A default that is only words stands at the end of the help.
    meaning, _, worded = (option.help or "").removesuffix("]").partition("  [default: ")
    value = extra.get("default", "").strip('"()')
    if value and option.secondary_opts:
        value = f"--{value}"
    meaning += "".join(f" Or set `{name}`." for name in extra.get("envvars", ()))
    meaning += f" Range: `{extra['range']}`." if "range" in extra else ""
    return f"`{record[0]}`", extra.get("required") or worded or (value and f"`{value}`"), meaning
