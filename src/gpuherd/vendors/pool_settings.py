"""Applies a pool's settings to the GPUs that discovery has found."""

from gpuherd.apis.gpuherd.gpu import Inventory
from gpuherd.apis.gpuherd.herd_node import HerdNodeSpec
from gpuherd.vendors.registry import VENDORS


def apply_pool_settings(inventory: Inventory, spec: HerdNodeSpec, *, runtime_has_cdi: bool) -> Inventory:
    """Returns the inventory with the pool's settings for memory, and with each vendor's own settings."""
    inventory = inventory.with_memory(spec.memory_overrides, spec.memory_reserved)
    for vendor in VENDORS.values():
        inventory = vendor.apply_pool_settings(inventory, spec, runtime_has_cdi=runtime_has_cdi)
    return inventory
