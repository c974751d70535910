"""Builds what a container gets with its GPUs, in every mode."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec.structs import replace

from gpuherd.apis.cdi import ContainerEdits, DeviceNode, merge_edits
from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.vendors.registry import VENDORS
from gpuherd.vendors.spec import AssignedGpu

# How the edits reach the runtime: in a CDI spec, or in a device plugin's answer to `Allocate`. That answer
# can name device nodes by their links in /dev/dri/by-path.
Delivery = Literal["cdi", "allocate", "allocate-by-links"]


def container_edits(
    assigned: Sequence[AssignedGpu], own: ContainerEdits, delivery: Delivery = "cdi"
) -> ContainerEdits:
    """Returns all the edits of one container. `own` has the agent's: by-path links, and limits."""
    gpus = [entry.gpu for entry in assigned]
    if delivery == "cdi":
        parts = [gpu.edits for gpu in gpus]
    else:
        parts = [_edits_without_cdi(gpus, through_links=delivery == "allocate-by-links")]
    parts.append(own)
    for name, vendor in VENDORS.items():
        if its_gpus := [entry for entry in assigned if entry.gpu.vendor == name]:
            parts.append(vendor.container_edits(its_gpus))
    return merge_edits(parts)


def _edits_without_cdi(gpus: Sequence[Gpu], *, through_links: bool) -> ContainerEdits:
    """Returns the GPUs' device nodes, and the variable from which a vendor's runtime sets up its libraries.

    The kubelet reuses this response at each restart of the container. With `through_links`, device nodes are
    named by their links in /dev/dri/by-path, and so stay the same card's even if the cards have been
    renumbered without the agent noticing.
    """
    variables = {gpu.plugin.variable for gpu in gpus} - {""}
    nodes = _with_host_file(merge_edits(gpu.own_edits for gpu in gpus).device_nodes)
    links = _links_by_node(gpus) if through_links else {}
    visible = (f"{name}={','.join(gpu.plugin.device_id for gpu in gpus)}" for name in variables)
    return ContainerEdits(
        env=(*visible, *merge_edits(gpu.extra_edits for gpu in gpus if gpu.extra_edits).env),
        device_nodes=tuple(replace(node, host_path=links.get(node.path, node.host_path)) for node in nodes),
    )


def _links_by_node(gpus: Iterable[Gpu]) -> dict[str, str]:
    return {
        f"/dev/dri/{node}": f"/dev/dri/by-path/{link}"
        for gpu in gpus
        for link, node in gpu.by_path.items()
        if link in (f"pci-{gpu.pci_address}-card", f"pci-{gpu.pci_address}-render")
    }


def monitoring_edits(gpus: Iterable[Gpu]) -> ContainerEdits:
    """Returns the device nodes that a container gets with a monitoring resource."""
    nodes: list[DeviceNode] = []
    for gpu in gpus:
        nodes += gpu.nodes
        nodes += [DeviceNode(path=path, permissions="rw") for path in gpu.monitoring_nodes]
    return ContainerEdits(device_nodes=_with_host_file(nodes))


def _with_host_file(nodes: Iterable[DeviceNode]) -> tuple[DeviceNode, ...]:
    """Returns the device nodes that are named by a file on the host, which is all a device plugin can pass.

    A device node that is known by its major and minor numbers comes through CDI.
    """
    return tuple(node for node in nodes if not node.major)
