"""Applies a pool's settings to the GPUs that discovery has found."""

from msgspec.structs import replace

from gpuherd.apis.gpuherd.gpu import Gpu, Inventory
from gpuherd.apis.gpuherd.herd_node import HerdNodeSpec
from gpuherd.apis.gpuherd.limits import LimitProblem
from gpuherd.vendors.registry import VENDORS


def apply_pool_settings(inventory: Inventory, spec: HerdNodeSpec, *, runtime_has_cdi: bool) -> Inventory:
    """Returns the inventory with the pool's settings for memory, and with each vendor's own settings."""
    inventory = inventory.with_memory(spec.memory_overrides, spec.memory_reserved)
    inventory = replace(inventory, gpus=tuple(_with_enforcement(gpu, spec) for gpu in inventory.gpus))
    for vendor in VENDORS.values():
        inventory = vendor.apply_pool_settings(inventory, spec, runtime_has_cdi=runtime_has_cdi)
    return inventory


def _with_enforcement(gpu: Gpu, spec: HerdNodeSpec) -> Gpu:
    if spec.enforcement == "Off":
        return replace(gpu, memory_limit="none", limit_problem=None)
    if gpu.memory_limit == "kernel" and not gpu.memory_bytes:
        problem = LimitProblem("UnsupportedGpu", "the GPU's memory is unknown", "set it in memoryOverrides")
        return replace(gpu, memory_limit="none", limit_problem=problem)
    return gpu
