"""Clears faults, for `gpuherd clear`."""

from collections.abc import Mapping, Sequence

from gpuherd.apis.gpuherd.events import node_event_message
from gpuherd.apis.gpuherd.faults import Fault
from gpuherd.apis.gpuherd.gpu import gpu_name
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.taints import CLEAR_PREFIX
from gpuherd.health.gpu_selector import GpuRef
from gpuherd.kube.access_review import user_name
from gpuherd.kube.batch import for_each, poll
from gpuherd.kube.client import Client
from gpuherd.kube.events import emit_node_event
from gpuherd.util.errors import HerdError
from gpuherd.util.text import some_of


def faults_of(targets: Sequence[GpuRef], herd_nodes: Mapping[str, HerdNode]) -> dict[GpuRef, Fault]:
    """Returns the faults of the target GPUs, by card."""
    return {
        GpuRef(target.node, gpu_name(gpu.card)): gpu.fault
        for target in targets
        for gpu in target.gpus(herd_nodes)
        if gpu.fault
    }


async def clear_faults(
    client: Client,
    faults: Mapping[GpuRef, Fault],
    herd_nodes: Mapping[str, HerdNode],
    reason: str,
    seconds: float,
) -> dict[GpuRef, Fault]:
    """Asks the agents to clear these faults, and waits up to `seconds` for them to do so.

    Returns the faults that the hardware has raised again at once. A request names its fault by the start
    time, so a request that an agent reads late cannot clear a later fault.
    """
    user = await user_name(client)
    waiting = set(faults)
    raised_again = {}

    async def ask(card: GpuRef) -> None:
        await client.annotate(herd_nodes[card.node], CLEAR_PREFIX + card.gpu, faults[card].since.isoformat())
        summary = f"{user} has cleared the fault {faults[card].kind} of {card.gpu}"
        message = node_event_message(summary, reason)
        await emit_node_event(client, herd_nodes[card.node], "GpuCleared", message)

    async def check(card: GpuRef) -> None:
        herd_node = await client.get(HerdNode, card.node)
        fault = faults_of([card], {card.node: herd_node}).get(card)
        if not fault or fault.since != faults[card].since:
            await client.annotate(herd_node, CLEAR_PREFIX + card.gpu, None)
            waiting.discard(card)
            if fault:
                raised_again[card] = fault

    await for_each(faults, ask)
    async for _ in poll(seconds):
        await for_each(list(waiting), check)
        if not waiting:
            return raised_again
    nodes = some_of("node", sorted({card.node for card in waiting}))
    raise HerdError(
        f"after {seconds:g} s no agent has answered on {nodes}; it will clear the fault when it is back"
    )
