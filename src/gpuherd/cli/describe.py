"""`gpuherd describe`."""

from collections.abc import Iterable, Iterator
from datetime import datetime

import click

from gpuherd.apis.k8s.meta import Condition
from gpuherd.cli import options
from gpuherd.cli.get import health_of
from gpuherd.cli.output import print_data, print_wrapped, size
from gpuherd.diagnostics.client.describe import read_node_objects
from gpuherd.diagnostics.describe import (
    CordonRow,
    Description,
    GpuDescription,
    Reservation,
    build_description,
    name_of,
)
from gpuherd.health.gpu_selector import GpuSelector, match_gpus
from gpuherd.health.taints import without_cordon_state
from gpuherd.kube.credentials import Credentials
from gpuherd.snapshot.read import read_from
from gpuherd.snapshot.saved import FileSource
from gpuherd.util.codec import to_builtins
from gpuherd.util.errors import InputError
from gpuherd.util.text import pluralize

_LABEL_WIDTH = 14


@click.command()
@click.argument("words", nargs=-1, required=True, metavar="NODE[/GPU]")
@options.saved
@click.option("-o", "--output", type=click.Choice(["json", "yaml"]), help="Output format.")
@options.cluster
def describe(
    words: tuple[str, ...],
    files: tuple[str, ...],
    output: str | None,
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """Show a GPU's or a node's details, pods, taints and faults.

    You can also name a GPU by its PCI address or its UUID. A card's name includes its partitions.

    \b
    Examples:
      gpuherd describe node gpu-17
      gpuherd describe gpu-17/gpu-0000-03-00-0
      gpuherd describe gpu-17/0000:03:00.0 -f cluster.tar.gz
    """
    name = name_of(words)
    node = name.partition("/")[0]
    origin = FileSource.with_herd_nodes(files) if files else Credentials.find(kubeconfig, context)
    objects = read_from(origin, lambda source: read_node_objects(source, node))
    if not objects:
        raise InputError(f"there is no node {node!r}; `gpuherd get gpus` lists them")
    [target] = match_gpus(GpuSelector((name,)), {node: objects.herd_node}, ())
    description = build_description(target, objects)
    if output:
        print_data(to_builtins(description), output)
    else:
        print_description(description)


def print_description(description: Description) -> None:
    _print_field("Node", [description.node])
    mode = f"Auto, now {description.mode}" if description.automatic else str(description.mode)
    if description.changing_to:
        mode += f" and changing to {description.changing_to}"
    _print_field("Pool", [f"{description.pool or 'none'}, mode {mode}"])
    _print_field("Served by", description.served_by)
    _print_field("Conditions", map(_condition, description.conditions), "none: its agent has not reported")
    _print_field("Problems", description.problems)
    _print_field("Cordons", (line for cordon in description.cordons for line in _cordon(cordon)), "none")
    _print_field("Not read", description.unread.values())
    for gpu in description.gpus:
        click.echo()
        _print_gpu(gpu, pods_known=not description.unread.keys() & {"ResourceClaim", "Pod"})
    click.echo()
    if not description.gpus:
        _print_field("GPUs", ["none"])
    events = (f"{event.time} {event.reason}: {event.message}" for event in description.events)
    _print_field("Events", events, "unknown" if "Event" in description.unread else "none")


def _print_gpu(gpu: GpuDescription, *, pods_known: bool) -> None:
    _print_field("GPU", [f"{gpu.name} (a partition)" if gpu.type == "partition" else gpu.name])
    _print_field(
        "  Product", [f"{gpu.product or 'unknown'} ({', '.join(filter(None, (gpu.vendor, gpu.pci_id)))})"]
    )
    _print_field("  PCI", [gpu.pci_address])
    _print_field("  UUID", [gpu.uuid])
    _print_field("  Resource", [gpu.resource])
    _print_field("  Memory", [size(gpu.memory_bytes)], "unknown")
    unlimited = (f"pod {pod} has none, since {cause}" for pod, cause in gpu.unlimited_pods.items())
    _print_field("  Limit", [gpu.memory_limit, *gpu.limit_problems, *unlimited])
    message = "" if gpu.fault and gpu.message == gpu.fault.message else gpu.message
    message = without_cordon_state(message)  # `health_of` already shows that state
    _print_field("  Health", [f"{health_of(gpu)}: {message}".removesuffix(": ")])
    if fault := gpu.fault:
        latched = "it is latched: only `gpuherd clear` ends it" if fault.latched else ""
        _print_field("  Fault", [f"{fault.kind} since {_time(fault.since)}: {fault.message}", latched])
    taints = [f"{taint}:{taint.effect}" for taint in gpu.taints]
    taints += [
        f"{rule_taint.taint}:{rule_taint.taint.effect}, by DeviceTaintRule {rule_taint.rule}"
        for rule_taint in gpu.rule_taints
    ]
    _print_field("  Taints", taints, "none")
    _print_field("  Offered", [pluralize(gpu.max_shares, "share") if gpu.available else "no"])
    if pods_known and gpu.reservations:
        total = _amounts(gpu.allocated_shares or 0, gpu.allocated_memory_bytes, gpu.allocated_millicores or 0)
        _print_field("  Reserved", [total])
    _print_field("  Pods", map(_reservation, gpu.reservations), "none" if pods_known else "unknown")


def _print_field(label: str, entries: Iterable[str | None], otherwise: str = "") -> None:
    """Prints a field with one entry per line, or else `otherwise`. With neither, it prints nothing."""
    for number, entry in enumerate(list(filter(None, entries)) or filter(None, [otherwise])):
        first = ("" if number else f"{label}:").ljust(_LABEL_WIDTH)
        print_wrapped(entry, " " * (_LABEL_WIDTH + 2), first=first)


def _condition(condition: Condition) -> str:
    text = f"{condition.type}={condition.status}"
    if condition.reason:
        text += f" ({condition.reason})"
    return f"{text}: {condition.message}".removesuffix(": ")


def _cordon(cordon_row: CordonRow) -> Iterator[str]:
    by = f" by {cordon_row.by}" if cordon_row.by else ""
    yield (
        f"{cordon_row.gpu or 'all GPUs'}: {cordon_row.state}, "
        f"asked{by} at {cordon_row.since}: {cordon_row.reason}"
    ).removesuffix(": ")
    for pod in cordon_row.remaining:
        yield f"pod {pod.pod} is {pod.stage}: {pod.message}".removesuffix(": ")


def _reservation(reservation: Reservation) -> str:
    who = ", ".join(reservation.pods) or "a claim with no pod"
    if reservation.admin_access or reservation.whole:
        return f"{who}: {'all of it' if reservation.whole else 'admin access, which reserves nothing'}"
    return f"{who}: {_amounts(reservation.shares, reservation.memory_bytes, reservation.millicores)}"


def _amounts(shares: int, memory: int | None, millicores: int) -> str:
    parts = (
        pluralize(shares, "share"),
        memory and size(memory),
        millicores and pluralize(millicores, "millicore"),
    )
    return ", ".join(part for part in parts if part)


def _time(moment: datetime) -> str:
    return moment.isoformat(timespec="seconds").replace("+00:00", "Z")
