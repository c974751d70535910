"""`gpuherd why`."""

import gc
import re
from itertools import groupby
from typing import Any

import click

from gpuherd.admin.question import Question, answer
from gpuherd.cli import options
from gpuherd.cli.output import print_data, print_table, print_wrapped
from gpuherd.explanation.answer import Answer, Funnel, Row
from gpuherd.explanation.subjects import Target
from gpuherd.model.codec import to_plain
from gpuherd.model.versions import KubeVersion

_LOSSES_SHOWN = 5  # in a row, in a funnel
_NODE_REASONS_SHOWN = 3


def _version(_: click.Context, __: click.Parameter, value: str | None) -> KubeVersion | None:
    try:
        return None if value is None else KubeVersion.parse(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _gates(_: click.Context, __: click.Parameter, value: str) -> dict[str, bool]:
    gates = {}
    for entry in filter(None, value.split(",")):
        if not (found := re.fullmatch(r"\s*(\w+)=(true|false)\s*", entry)):
            raise click.BadParameter(f"{entry!r} is not NAME=true or NAME=false")
        gates[found[1]] = found[2] == "true"
    return gates


@click.command()
@click.argument("target", nargs=-1, metavar="[KIND/NAME]")
@click.option(
    "-f",
    "--filename",
    "files",
    multiple=True,
    metavar="FILE",
    help="Saved objects or manifests: a file, a folder, or - for standard input. Repeatable.",
)
@click.option("-n", "--namespace", callback=options.namespace_name, help="The subject's namespace.")
@click.option("--devices", "every_device", is_flag=True, help="List every device, and what becomes of it.")
@click.option(
    "--live/--offline",
    default=None,
    help="Whether to read the cluster.  [default: unless the files have Nodes or ResourceSlices]",
)
@click.option(
    "--kubernetes-version",
    "version",
    metavar="VERSION",
    callback=_version,
    help="Follow this version's scheduler.  [default: the cluster's, or its newest kubelet's]",
)
@click.option(
    "--feature-gates",
    "gates",
    metavar="NAME=BOOL,…",
    default="",
    callback=_gates,
    help="The scheduler's DRA gates, where they cannot be told from the objects.",
)
@options.output
@options.cluster
def why(target: tuple[str, ...], output: str | None, **given: Any) -> None:
    """Say why a pod gets no GPU, and what would fix it.

    It takes a pod, a claim or a workload, and works with any DRA driver or device plugin. It only reads.
    The exit code is 0 whenever there is an answer.

    \b
    Examples:
      gpuherd why pod/trainer -n ml
      gpuherd why -f new-job.yaml
      gpuherd why pod/trainer -f saved-cluster.json
    """
    if given["live"] is False and not given["files"]:
        raise click.UsageError("--offline needs -f")
    gc.disable()  # a million objects are made, with no cycles, and then the process ends
    given["every_device"] |= output == "wide"
    found = answer(Question(Target.parse(target) if target else None, **given))
    if output in ("json", "yaml"):
        print_data(to_plain(found), output)
    else:
        print_answer(found, whole=given["every_device"])


def print_answer(found: Answer, *, whole: bool = False) -> None:
    print_wrapped(found.verdict.rstrip(".") + ".")
    for funnel in found.funnels:
        _print_funnel(funnel, whole)
    others = [one.message for one in found.reasons if not one.request and one.message not in found.verdict]
    _print_section("Also:", _shortened(list(dict.fromkeys(others)), None if whole else _NODE_REASONS_SHOWN))
    if miss := found.nearest_miss:
        _print_section(f"The nearest miss is node {miss.node}:", list(miss.obstacles))
    _print_section("With any one of these it fits:", [fix.message for fix in found.fixes])
    if found.notes:
        click.echo()
    for note in found.notes:
        print_wrapped(note)
    if found.devices:
        click.echo()
        rows = ((one.request, one.device, one.code, one.message) for one in found.devices)
        print_table([("REQUEST", "DEVICE", "CODE", "MESSAGE"), *rows])


def _print_funnel(funnel: Funnel, whole: bool) -> None:
    click.echo()
    print_wrapped(f"Request {funnel.request} asks for {funnel.asks}:")
    width = len(str(funnel.rows[0].count)) + 3
    for lost, run in groupby(funnel.rows, lambda row: bool(row.code)):
        rows = list(run)
        if len(rows) > _LOSSES_SHOWN and not whole:
            rest = sum(row.count for row in rows[_LOSSES_SHOWN - 1 :])
            rows[_LOSSES_SHOWN - 1 :] = [Row(rest, "for other reasons, which --devices lists")]
        for row in rows:
            print_wrapped(row.message, first=f"{-row.count if lost else row.count:>{width}}  ")


def _print_section(heading: str, entries: list[str]) -> None:
    if entries:
        click.echo()
        print_wrapped(heading)
    for entry in entries:
        print_wrapped(entry, first="  - ")


def _shortened(entries: list[str], most: int | None) -> list[str]:
    more = len(entries) - len(entries[:most])
    return entries[:most] + [f"and {more} more, which --devices lists"] * bool(more)
