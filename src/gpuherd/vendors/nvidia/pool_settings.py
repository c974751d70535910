"""Applies a pool's settings for NVIDIA's extra devices and container runtime."""

from collections.abc import Mapping

from msgspec.structs import replace

from gpuherd.apis.cdi import ContainerEdits, merge_edits
from gpuherd.apis.gpuherd.gpu import Inventory
from gpuherd.apis.gpuherd.gpu_pool import PoolSettings


def with_extra_devices(inventory: Inventory, settings: PoolSettings) -> Inventory:
    """Adds to each NVIDIA GPU the extra devices that the pool turns on, such as GPUDirect Storage."""
    extras = _chosen(inventory.extra_devices.get("nvidia", {}), settings)
    if extras == ContainerEdits():
        return inventory
    gpus = (replace(gpu, extra_edits=extras) if gpu.vendor == "nvidia" else gpu for gpu in inventory.gpus)
    return replace(inventory, gpus=tuple(gpus))


def served_without_cdi(inventory: Inventory) -> Inventory:
    """Returns the inventory with each GPU made usable that lacks only a CDI spec.

    The missing spec is still reported as a problem.
    """
    usable = {gpu.name for gpu in inventory.gpus if gpu.spec_error and gpu.problem == gpu.spec_error}
    gpus = (replace(gpu, problem=None) if gpu.name in usable else gpu for gpu in inventory.gpus)
    problems = (
        replace(problem, code="ServedWithoutCdi")
        if problem.code == "NotOffered" and problem.subject in usable
        else problem
        for problem in inventory.problems
    )
    return replace(inventory, gpus=tuple(gpus), problems=tuple(problems))


def _chosen(present: Mapping[str, Mapping[str, ContainerEdits]], settings: PoolSettings) -> ContainerEdits:
    """Returns the merged edits of the extra devices that the settings turn on.

    `Auto` follows gpu-operator's rule, which turns on MOFED only for the sake of GPUDirect Storage.
    """
    gds, mofed, gdrcopy = (
        present.get(kind, {}).get("all", ContainerEdits()) for kind in ("gds", "mofed", "gdrcopy")
    )
    chosen = []
    for setting, on_by_default, variable, edits in (
        (settings.nvidia_gds, gds.device_nodes, "NVIDIA_GDS", gds),
        (settings.nvidia_mofed, gds.device_nodes, "NVIDIA_MOFED", mofed),
        (settings.nvidia_gdrcopy, gdrcopy.device_nodes, "NVIDIA_GDRCOPY", gdrcopy),
    ):
        if setting == "Always" or (setting == "Auto" and on_by_default):
            chosen.append(replace(edits, env=(f"{variable}=enabled",)))
    imex_channels = present.get("imex-channel", {})
    if channels := [name for name in map(str, settings.nvidia_imex_channels) if name in imex_channels]:
        chosen += [imex_channels[channel] for channel in channels]
        chosen.append(ContainerEdits(env=(f"NVIDIA_IMEX_CHANNELS={','.join(channels)}",)))
    return merge_edits(chosen)
