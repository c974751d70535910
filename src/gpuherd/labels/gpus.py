"""The GPU labels that are not one vendor's labeller's.

A GPU counts whatever its health. On a node with several models, a count includes all of them, and the other
labels describe the commonest.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.apis.k8s.label_values import as_value
from gpuherd.labels.key_validation import OWN_DOMAIN
from gpuherd.vendors.registry import VENDORS
from gpuherd.vendors.spec import Labels


def neutral_labels(gpus: Sequence[Gpu]) -> Labels:
    """Returns the labels `gpuherd.io/gpu.*`, which have the same form for every vendor."""
    if not gpus:
        return {}
    models = Counter(as_value((gpu.product or gpu.pci_id).replace(" ", "-"), 53) for gpu in gpus)
    labels = {
        "present": "true",
        "count": len(gpus),
        "product": min(models, key=lambda model: (-models[model], model)),
        "mixed": str(len(models) > 1).lower(),
    }
    labels |= {f"vendor.{vendor}": count for vendor, count in Counter(gpu.vendor for gpu in gpus).items()}
    labels |= {f"model.{model}": count for model, count in models.items() if model}
    if sizes := [gpu.memory_bytes for gpu in gpus if gpu.memory_bytes]:
        labels["memory"] = min(sizes) // 2**20
    return {f"{OWN_DOMAIN}/gpu.{key}": str(value) for key, value in labels.items()}


def presence_labels(cards: Iterable[tuple[str, str]]) -> Labels:
    """Returns the labels that vendors' operators select on, from the cards' PCI classes and IDs.

    Since operators depend on them, these labels need no driver and no PCI setting.
    """
    labels: Labels = {}
    for pci_class, pci_id in cards:
        vendor_id, _, device_id = pci_id.partition(":")
        for vendor in VENDORS.values():
            if vendor.pci_vendor_id == vendor_id:
                labels |= vendor.presence_labels(pci_class, device_id)
    return labels
