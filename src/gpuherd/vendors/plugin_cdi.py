"""The CDI specs of the vendors' own device plugins, which adopted containers still refer to."""

from collections.abc import Collection

from gpuherd.apis.gpuherd.gpu import Inventory
from gpuherd.vendors.registry import VENDORS
from gpuherd.vendors.spec import PluginCdiSpec


def plugin_cdi_specs(cdi_ids: Collection[str], inventory: Inventory) -> list[PluginCdiSpec]:
    """Returns the CDI specs that adopted containers need after a reboot.

    Each spec has the name of the vendor's own file, so that the vendor's plugin replaces it if that plugin
    comes back. A runtime refuses a device name that two files define.
    """
    return [spec for vendor in VENDORS.values() for spec in vendor.plugin_cdi_specs(cdi_ids, inventory)]


def unrecoverable_cdi_kinds(cdi_ids: Collection[str], inventory: Inventory) -> tuple[str, ...]:
    """Returns the kinds of the CDI devices that a reboot removes, and `plugin_cdi_specs` cannot restore.

    GPUs that NVIDIA's plugin has named by index are an example.
    """
    restored = {
        f"{plugin_spec.spec.kind}={name}"
        for plugin_spec in plugin_cdi_specs(cdi_ids, inventory)
        for name in plugin_spec.needed
    }
    lost = (
        cdi_id
        for cdi_id in set(cdi_ids) - restored
        if any(vendor.needs_plugin_cdi_spec(cdi_id) for vendor in VENDORS.values())
    )
    return tuple(sorted({cdi_id.partition("=")[0] for cdi_id in lost}))
