"""The CDI specs of the vendors' own plugins, which adopted containers still refer to."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from gpuherd.model.cdi import CdiSpec, spec_of
from gpuherd.model.gpu import Gpu

_NVIDIA_KIND = "k8s.device-plugin.nvidia.com/gpu"
_INTEL_KIND = "intel.cdi.k8s.io/gpu"


class VendorSpec(NamedTuple):
    file: str
    needed: list[str]  # the names in it that containers refer to
    spec: CdiSpec


def vendor_specs(cdi_ids: Collection[str], gpus: Mapping[str, Gpu]) -> list[VendorSpec]:
    """The CDI specs that adopted containers need after a reboot.

    Each has the name of the vendor's own file, so that its plugin replaces it if it comes back.
    A runtime refuses a name that two files define.
    """
    edits = {gpu.plugin.device_id: gpu for gpu in gpus.values()}
    specs = [
        VendorSpec(f"intel.cdi.k8s.io-gpu-{card}.yaml", [card], spec_of(_INTEL_KIND, {card: gpu.edits}))
        for card, gpu in edits.items()
        if f"{_INTEL_KIND}={card}" in cdi_ids
    ]
    of_nvidia = {uuid: gpu.toolkit_edits for uuid, gpu in edits.items() if gpu.toolkit_edits}
    if needed := [uuid for uuid in of_nvidia if f"{_NVIDIA_KIND}={uuid}" in cdi_ids]:
        file = f"{_NVIDIA_KIND.replace('/', '-')}.json"
        specs.append(VendorSpec(file, needed, spec_of(_NVIDIA_KIND, of_nvidia)))
    return specs


def lost_kinds(cdi_ids: Collection[str], gpus: Mapping[str, Gpu]) -> tuple[str, ...]:
    """Of NVIDIA's plugin's own devices, such as those for GPUDirect Storage, which `vendor_specs` lacks."""
    restored = {f"{one.spec.kind}={name}" for one in vendor_specs(cdi_ids, gpus) for name in one.needed}
    theirs = (one for one in set(cdi_ids) - restored if one.startswith(_NVIDIA_KIND.partition("/")[0]))
    return tuple(sorted({one.partition("=")[0] for one in theirs}))
