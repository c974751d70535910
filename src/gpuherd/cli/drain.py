"""`gpuherd drain`."""

import asyncio

import click

from gpuherd.cli.gpu_selection import on_chosen_gpus, print_done, served, timeout
from gpuherd.cli.output import print_error, print_table, printable
from gpuherd.cli.progress import steps
from gpuherd.eviction.client.cordons import create_cordons, describe_stage, wait_for_cordons
from gpuherd.eviction.client.drain_preview import preview_drain
from gpuherd.health.client.selection import select_gpus
from gpuherd.health.gpu_selector import GpuSelector
from gpuherd.kube.client import Client
from gpuherd.util.text import abbreviate


@click.command()
@on_chosen_gpus
@timeout(0, "How long to wait for the pods to leave. 0 means no limit.")
@click.option(
    "--wait/--no-wait",
    default=True,
    help="Whether to wait for the pods to leave. The controller continues the drain either way.",
)
async def drain(
    client: Client,
    choice: GpuSelector,
    reason: str,
    dry_run: bool,
    output: str | None,
    seconds: float,
    wait: bool,
) -> None:
    """Cordon GPUs and evict their pods, within disruption budgets.

    Example: gpuherd drain gpu-17/gpu-0000-07-00-0 --reason "RMA 4711" --dry-run
    """
    targets, herd_nodes = await select_gpus(client, choice)
    targets = served(targets, herd_nodes, choice)
    if dry_run:
        pods = await preview_drain(client, targets, herd_nodes)
        listed = [
            {"node": node, "gpu": pod.gpu, "pod": pod.pod, "stage": pod.stage, "message": pod.message}
            for node, pod in pods
        ]
        if output in ("json", "yaml"):
            print_done(targets, "drained", dry_run, output, pods=listed)
        elif pods:
            rows = ((node, pod.gpu, pod.pod, describe_stage(pod)) for node, pod in pods)
            print_table([("NODE", "GPU", "POD", "OUTCOME"), *rows])
        else:
            print_error("No pod would be evicted.")
        return
    names = await create_cordons(client, targets, herd_nodes, drain=True, reason=reason)
    if wait:
        with steps() as progress:
            progress(printable(f"Draining {abbreviate(list(map(str, targets)))}"))
            try:
                await wait_for_cordons(client, names, seconds, lambda text: progress(printable(text)))
            except asyncio.CancelledError:
                progress("The drain goes on without this command; `gpuherd uncordon` ends it")
                raise
    print_done(targets, "drained" if wait else "draining", dry_run, output)
