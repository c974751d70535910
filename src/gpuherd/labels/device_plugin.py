"""What a node in mode DevicePlugin carries: the amounts of a fractional pool, and Intel's labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from gpuherd.labels.marks import Marks
from gpuherd.model import resources
from gpuherd.model.api import GpuStatus, HerdNode
from gpuherd.model.long_labels import split_label

_INTEL = "gpu.intel.com/"
_PRODUCTS = {"56c1": "Flex_140", "56c0": "Flex_170", "0bda": "Max_1100", "0bd5": "Max_1550"}
_FAMILIES = {
    "Flex_Series": "56c[01]",
    "Max_Series": "0bd[05679ab]",
    "A_Series": "569[0-7]|56a[0-6]|56b[0-3a-d]",
}


def plugin_marks(node: HerdNode) -> Marks | None:
    """None until the agent has reported on the present settings.

    A GPU counts whatever its health. A smaller total would make a restarting kubelet reject running pods.
    """
    status, plugin = node.status, node.status.device_plugin
    if not status.conditions or status.observed_generation != node.metadata.generation:
        return None
    if not plugin.slots:
        return Marks()
    gpus = [gpu for gpu in status.gpus if gpu.resource]
    cards = [gpu for gpu in gpus if gpu.vendor == "intel" and re.fullmatch("card[0-9]{1,6}", gpu.device_id)]
    labels, amounts = _hardware_labels(cards), {}
    if plugin.slots == "Fractional":
        if gpus:
            amounts = {resources.MEMORY: _memory(gpus), resources.MILLICORES: _millicores(gpus)}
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
    return Marks(labels, amounts, complete=not (status.problems and (unseen or not status.gpus)))


def _memory(gpus: Iterable[GpuStatus]) -> int:
    return sum(gpu.memory_bytes or 0 for gpu in gpus)


def _millicores(gpus: list[GpuStatus]) -> int:
    return resources.MILLICORES_PER_GPU * len(gpus)


def _hardware_labels(cards: list[GpuStatus]) -> dict[str, str]:
    labels = {"intel.feature.node.kubernetes.io/gpu": "true"} if cards else {}
    kinds = Counter(f"{gpu.pci_class}-{(gpu.pci_id or '')[5:]}" for gpu in cards)
    for kind, number in sorted(kinds.items(), key=lambda entry: (entry[1], entry[0])):  # the most common wins
        if not re.fullmatch("03[08]0-[0-9a-f]{4}", kind):
            continue
        labels |= {
            f"{_INTEL}device-id.{kind}.present": "true",
            f"{_INTEL}device-id.{kind}.count": str(number),
        }
        if product := _PRODUCTS.get(kind[5:]):
            labels |= {f"{_INTEL}product": product, f"{_INTEL}device.count": str(number)}
        labels |= {f"{_INTEL}family": name for name, ids in _FAMILIES.items() if re.fullmatch(ids, kind[5:])}
    return labels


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
        labels |= split_label(_INTEL + name, value) if value else {}
    return labels
