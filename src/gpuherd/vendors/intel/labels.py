"""The labels of the NodeFeatureRules that come with Intel's device plugin."""

import re
from collections import Counter
from collections.abc import Iterable

from gpuherd.vendors.spec import Labels

_PREFIX = "gpu.intel.com/"
_PRODUCTS = {"56c1": "Flex_140", "56c0": "Flex_170", "0bda": "Max_1100", "0bd5": "Max_1550"}
_FAMILIES = {
    "Flex_Series": "56c[01]",
    "Max_Series": "0bd[05679ab]",
    "A_Series": "569[0-7]|56a[0-6]|56b[0-3a-d]",
}


def intel_labels(cards: Iterable[tuple[str, str]]) -> Labels:
    """Returns Intel's labels, from the PCI classes and IDs of the GPUs that have a driver."""
    kinds = Counter(f"{pci_class}-{pci_id[5:]}" for pci_class, pci_id in cards)
    labels = {"intel.feature.node.kubernetes.io/gpu": "true"} if kinds else {}
    for kind, number in sorted(kinds.items(), key=lambda entry: (entry[1], entry[0])):  # the commonest wins
        if not re.fullmatch("03[08]0-[0-9a-f]{4}", kind):
            continue
        labels |= {
            f"{_PREFIX}device-id.{kind}.present": "true",
            f"{_PREFIX}device-id.{kind}.count": str(number),
        }
        if product := _PRODUCTS.get(kind[5:]):
            labels |= {f"{_PREFIX}product": product, f"{_PREFIX}device.count": str(number)}
        for family, ids in _FAMILIES.items():
            if re.fullmatch(ids, kind[5:]):
                labels[f"{_PREFIX}family"] = family
    return labels
