"""Resolves the GPU names and filters that a person gives to a command."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from gpuherd.apis.gpuherd.gpu import gpu_name
from gpuherd.apis.gpuherd.herd_node import GpuStatus, HerdNode
from gpuherd.health.taints import covers
from gpuherd.util.errors import InputError


class GpuRef(NamedTuple):
    """Names a GPU, a card, or all the GPUs of a node."""

    node: str
    gpu: str = ""  # empty: all of the node's GPUs

    def __str__(self) -> str:
        return f"{self.node}/{self.gpu}".removesuffix("/")

    def gpus(self, herd_nodes: Mapping[str, HerdNode]) -> list[GpuStatus]:
        """Returns the reported GPUs that this name covers."""
        if not (herd_node := herd_nodes.get(self.node)):
            return []
        return [gpu for gpu in herd_node.status.gpus if covers(self.gpu, gpu)]


class GpuSelector(NamedTuple):
    """The arguments of a command that select GPUs."""

    names: tuple[str, ...] = ()  # each NODE or NODE/GPU
    selector: str = ""
    vendor: str = ""
    product: str = ""
    everything: bool = False

    def accepts(self, gpu: GpuStatus) -> bool:
        """Returns whether the GPU passes the vendor and product filters."""
        return self.vendor in ("", gpu.vendor) and self.product.lower() in (gpu.product or "").lower()


def match_gpus(
    selector: GpuSelector,
    herd_nodes: Mapping[str, HerdNode],
    labelled: Collection[str],
    also: Collection[GpuRef] = (),
) -> list[GpuRef]:
    """Returns the GPUs that the selector chooses.

    Raises InputError if the selection is invalid or empty. `labelled` has the nodes that the label selector
    matches. The GPUs in `also` can be named even though they no longer exist.
    """
    narrowed = selector.vendor or selector.product
    if selector.names:
        if selector.selector or selector.everything:
            raise InputError("give names, or -l or --all, but not both")
        targets = [_named(name, herd_nodes, also) for name in selector.names]
    elif selector.selector or narrowed or selector.everything:
        nodes = {name for name, herd_node in herd_nodes.items() if herd_node.status.gpus} | {
            gpu_ref.node for gpu_ref in also
        }
        targets = [GpuRef(name) for name in sorted(nodes) if not selector.selector or name in labelled]
    else:
        raise InputError("name a NODE or a NODE/GPU, or select with -l, --vendor, --product or --all")
    if narrowed:
        targets = [
            GpuRef(target.node, target.gpu or gpu_name(gpu.card))
            for target in targets
            for gpu in filter(selector.accepts, target.gpus(herd_nodes))
        ]
    if not targets:
        raise InputError("no GPU matches; `gpuherd get gpus -o wide` lists them")
    targets = list(dict.fromkeys(targets))
    total = sum(len(herd_node.status.gpus) for herd_node in herd_nodes.values())
    if (
        not (selector.names or selector.everything)
        and sum(len(target.gpus(herd_nodes)) for target in targets) == total
    ):
        raise InputError(f"that selects all {total} GPUs of the cluster; add --all if you mean it")
    return targets


def _named(name: str, herd_nodes: Mapping[str, HerdNode], also: Collection[GpuRef]) -> GpuRef:
    node, slash, wanted = name.partition("/")
    if not (slash and not wanted) and any(
        GpuRef(node, wanted) in (gpu_ref, GpuRef(gpu_ref.node)) for gpu_ref in also
    ):
        return GpuRef(node, wanted)
    if not (herd_node := herd_nodes.get(node)):
        raise InputError(f"there is no node {node!r}; name a NODE or a NODE/GPU, as `gpuherd get gpus` shows")
    if not slash:
        return GpuRef(node)
    for gpu in herd_node.status.gpus:
        if wanted in (gpu_name(gpu.card), gpu.card):
            return GpuRef(node, gpu_name(gpu.card))
        if wanted in (gpu.name, gpu.uuid):
            return GpuRef(node, gpu.name)
    names = ", ".join(gpu.name for gpu in herd_node.status.gpus[:16]) or "none"
    raise InputError(f"node {node} has no GPU {wanted!r}; it has {names}")
