"""The labels of AMD's labeller, with all its switches on, and those of its operator's NodeFeatureRule."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.apis.k8s.label_values import as_value
from gpuherd.vendors.spec import Labels

_PREFIX = "amd.com/gpu."
# The operator's rule lists device IDs, since a Radeon has the class of any display adapter.
_OPERATOR_GPUS = (
    "738c 738e 7408 740c 740f 74a0 74a1 74a2 74a5 74a8 74a9 75a0 75a3 75a8 "
    "73a1 73a2 73a3 73ab 7448 7449 744a 744b 745e 7460 7551 73af 73bf 744c 7550 7590"
)
_OPERATOR_VIRTUAL_FUNCTIONS = "7410 74b5 74b6 74b9 74bc 74bd 75b0 75b3 75b8 73ae 7461"
_OPERATOR_MODELS = {"740f": "amd-gpu-mi210", "74a1": "amd-gpu-mi300x"}
_ACCELERATOR_CLASS = "1200"  # an Instinct that is newer than those lists


def operator_labels(pci_class: str, device_id: str) -> Labels:
    """Returns the labels that AMD's operator gives for one AMD PCI device, with or without a driver."""
    if device_id in _OPERATOR_VIRTUAL_FUNCTIONS.split():
        return {"amd-vgpu": "true"}
    if device_id in _OPERATOR_MODELS:
        return {"amd-gpu": "true", _OPERATOR_MODELS[device_id]: "true"}
    if device_id in _OPERATOR_GPUS.split() or pci_class == _ACCELERATOR_CLASS:
        return {"amd-gpu": "true"}
    return {}


def amd_labels(gpus: Sequence[Gpu]) -> Labels:
    """Returns the labels that AMD's labeller gives for these GPUs.

    The labeller counts kfd's figures once for each partition, and everything else once for each PCI device.
    """
    if not gpus:
        return {}
    devices = list({gpu.pci_address: gpu for gpu in gpus}.values())
    names = (re.sub("[()]", "", name).replace(" ", "_") for name in _traits(devices, "product-name"))
    labels = {
        **_counted("device-id", (gpu.pci_id.partition(":")[2] for gpu in devices)),
        **_counted("product-name", names),
        **_counted("family", _traits(devices, "family")),
        **_counted("vram", _traits(gpus, "vram")),
        **_counted("simd-count", _traits(gpus, "simd-count")),
        **_counted("cu-count", _traits(gpus, "cu-count")),
    }
    firmware = Counter(entry for listed in _traits(devices, "firmware") for entry in listed.split())
    labels |= {f"beta.{_PREFIX}firmware.{entry}": str(count) for entry, count in firmware.items()}
    for name in (
        "driver-version",
        "driver-src-version",
        "compute-partitioning-supported",
        "memory-partitioning-supported",
    ):
        labels[_PREFIX + name] = as_value(devices[0].traits.get(name, ""))
    if len(modes := set(_traits(devices, "compute-memory-partition"))) == 1:
        labels[f"{_PREFIX}compute-memory-partition"] = as_value(modes.pop())
    return labels


def _traits(gpus: Iterable[Gpu], name: str) -> list[str]:
    return [gpu.traits[name] for gpu in gpus if gpu.traits.get(name)]


def _counted(name: str, values: Iterable[str]) -> Labels:
    """Returns the labels for one property of the GPUs.

    A value that all GPUs share is the label's value. Several values each get a label with their count.
    """
    counts = Counter(value for value in values if as_value(value))
    longest = 63 - len(f"gpu.{name}.")
    by_value = {f"{_PREFIX}{name}.{as_value(value, longest)}": str(count) for value, count in counts.items()}
    shared = {_PREFIX + name: as_value(next(iter(counts)))} if len(counts) == 1 else {}
    return (shared or by_value) | {f"beta.{key}": value for key, value in (shared | by_value).items()}
