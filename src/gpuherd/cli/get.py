"""`gpuherd get`."""

import asyncio

import click

from gpuherd.admin.fleet import labelled, list_own
from gpuherd.admin.survey import slot_pods
from gpuherd.cli import options
from gpuherd.cli.output import complain, print_data, print_table, size
from gpuherd.kube.client import Client, Selection
from gpuherd.kube.credentials import Credentials
from gpuherd.model.api import HerdNode
from gpuherd.model.codec import to_plain
from gpuherd.model.dra import ResourceClaim
from gpuherd.model.taints import CORDON, DRAIN, FAULT
from gpuherd.sharing.usage import GpuUsage, usage

_PODS_SHOWN = 2


@click.group()
def get() -> None:
    """List what the cluster has."""


@get.command()
@click.option(
    "-l", "--selector", default="", metavar="LABELS", help="Only the GPUs of nodes with these labels."
)
@click.option("-n", "--namespace", callback=options.namespace_name, help="Count only this namespace's pods.")
@click.option("-A", "--all-namespaces", is_flag=True, help="Count the pods of all namespaces, as by default.")
@click.option("--no-headers", is_flag=True, help="Leave out the first line.")
@options.output
@options.cluster
def gpus(
    selector: str,
    namespace: str | None,
    all_namespaces: bool,
    no_headers: bool,
    output: str | None,
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """List GPUs with their shares and pods.

    Example: gpuherd get gpus -l kubernetes.io/hostname=gpu-17 -o wide
    """
    credentials = Credentials.find(kubeconfig, context)
    found = asyncio.run(read_gpus(credentials, selector, "" if all_namespaces else namespace or ""))
    if output in ("json", "yaml"):
        print_data({"items": to_plain(found)}, output)
    elif found:
        print_gpus(found, wide=output == "wide", headers=not no_headers)
    else:
        complain("No GPUs found.")


async def read_gpus(credentials: Credentials, selector: str = "", namespace: str = "") -> list[GpuUsage]:
    async with Client(credentials, "cli") as client:
        nodes = list((await list_own(client, HerdNode)).values())
        if selector:
            chosen = await labelled(client, selector)
            nodes = [node for node in nodes if node.name in chosen]
        claims = await client.list_if_served(Selection(ResourceClaim, namespace))
        return usage(nodes, claims, await slot_pods(client, nodes, namespace))


def print_gpus(found: list[GpuUsage], *, wide: bool = False, headers: bool = True) -> None:
    header = (
        "NODE",
        "NAME",
        "HEALTH",
        "SHARES",
        "MEMORY",
        "PODS",
        "MILLICORES",
        "POOL",
        "PCI ID",
        "PRODUCT",
        "MESSAGE",
    )
    rows = [*([header] if headers else []), *(_row(gpu, wide) for gpu in found)]
    print_table(row if wide else row[:6] for row in rows)


def _health(gpu: GpuUsage) -> str:
    """As `kubectl get nodes` has it: Healthy,Cordoned."""
    words = {FAULT: "", CORDON: "Cordoned", DRAIN: "Drained" if not gpu.pods else "Draining"}
    return ",".join(
        filter(None, dict.fromkeys((gpu.health, *(words.get(one.key, "Tainted") for one in gpu.taints))))
    )


def _row(gpu: GpuUsage, wide: bool) -> tuple[object, ...]:
    shares = f"{gpu.allocated_shares}/{gpu.max_shares}"
    memory = gpu.memory_bytes and f"{size(gpu.allocated_memory_bytes)}/{size(gpu.memory_bytes)}"
    shown = gpu.pods if wide else gpu.pods[:_PODS_SHOWN]
    pods = ",".join(shown) + (f",+{len(gpu.pods) - len(shown)}" if shown != gpu.pods else "")
    return (
        gpu.node,
        gpu.name,
        _health(gpu),
        shares,
        memory,
        pods,
        gpu.allocated_millicores,
        gpu.pool,
        gpu.pci_id,
        gpu.product,
        gpu.message,
    )
