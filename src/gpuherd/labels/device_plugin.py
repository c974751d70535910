"""The Node metadata of mode DevicePlugin: the amounts of a fractional pool, and Intel's labels."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from gpuherd.apis.external import hami
from gpuherd.apis.external.long_labels import split_label
from gpuherd.apis.gpuherd.herd_node import GpuStatus, HerdNode
from gpuherd.labels.node_patch import NodeMetadata
from gpuherd.util.quantity import Quantity
from gpuherd.vendors import resources
from gpuherd.vendors.intel.labels import intel_labels

_INTEL = "gpu.intel.com/"
_KEYS = (_INTEL, "intel.", *resources.AMOUNTS, *hami.IGNORED_RESOURCES)
# With the gate DRAExtendedResource, the scheduler refuses a Node that lacks one of a GPU pod's resources,
# even if it is told to ignore that resource. So the Node has more of HAMi's than any pods could ask for.
_PLENTY = 10**12


def device_plugin_metadata(node: HerdNode) -> NodeMetadata | None:
    """Returns the Node's amounts and labels, or None until the agent has reported on the present settings.

    A GPU counts whatever its health. A smaller total would make a restarting kubelet reject running pods.
    """
    status = node.status
    plugin = node.status.device_plugin
    if not status.conditions or not node.current:
        return None
    if not plugin.slots:
        return NodeMetadata()
    if node.spec.served_by or node.spec.migration == "GiveBack":  # its last pods may still need the amounts
        return NodeMetadata(kept=_KEYS)
    gpus = [gpu for gpu in status.gpus if gpu.resource]
    cards = [gpu for gpu in gpus if gpu.vendor == "intel" and re.fullmatch("card[0-9]{1,6}", gpu.device_id)]
    labels = intel_labels((gpu.pci_class, gpu.pci_id or "") for gpu in cards)
    amounts = {}
    if plugin.slots == "Fractional":
        if gpus:
            amounts = {resources.MEMORY: _memory(gpus), resources.MILLICORES: _millicores(gpus)}
        vendors = {gpu.vendor for gpu in gpus}
        for name in hami.IGNORED_RESOURCES:
            if (vendor := hami.vendor_of(name)) and vendor.name in vendors:
                amounts[name] = _PLENTY
        if cards:
            totals = {
                resources.INTEL_MEMORY: _memory(cards),
                resources.INTEL_MILLICORES: _millicores(cards),
                resources.INTEL_TILES: sum(gpu.tiles for gpu in cards),
            }
            amounts |= totals
            labels |= {key: str(total) for key, total in totals.items()} | _card_labels(cards)
        elif "intel" in plugin.vendors:
            labels[resources.INTEL_TILES] = "0"
    if not all(0 <= amount < 2**63 for amount in amounts.values()):
        return None  # no honest agent reports that
    unseen = set(plugin.vendors) - {gpu.vendor for gpu in status.gpus}
    partial = status.problems and (unseen or not status.gpus)
    quantities = {name: Quantity(amount) for name, amount in amounts.items()}
    return NodeMetadata(labels, quantities, kept=_KEYS if partial else ())


def _memory(gpus: Iterable[GpuStatus]) -> int:
    return sum(gpu.memory_bytes or 0 for gpu in gpus)


def _millicores(gpus: list[GpuStatus]) -> int:
    return resources.MILLICORES_PER_GPU * len(gpus)


def _card_labels(cards: list[GpuStatus]) -> dict[str, str]:
    by_number = {
        gpu.device_id.removeprefix("card"): gpu for gpu in sorted(cards, key=lambda gpu: gpu.device_id)
    }

    def grouped(key: Callable[[GpuStatus], str]) -> dict[str, str]:
        groups = defaultdict(list)
        for number, gpu in by_number.items():
            groups[key(gpu)].append(number)
        return {name: ".".join(numbers) for name, numbers in sorted(groups.items()) if name}

    numa = grouped(lambda gpu: "" if gpu.numa_node is None or gpu.numa_node < 0 else str(gpu.numa_node))
    long_values = {
        "gpu-numbers": ".".join(by_number),
        "numa-gpu-map": "_".join(f"{node}-{numbers}" for node, numbers in numa.items()),
        "pci-groups": "_".join(grouped(lambda gpu: gpu.pci_group).values()),
    }
    labels = {f"{_INTEL}cards": ".".join(f"card{number}" for number in by_number)[:63].rstrip(".")}
    for name, value in long_values.items():
        if value:
            labels |= split_label(_INTEL + name, value)
    return labels
