"""AMD's names and labels."""

from types import MappingProxyType

from gpuherd.apis.external.nfd import PREFIX
from gpuherd.apis.gpuherd.gpu import Inventory
from gpuherd.apis.gpuherd.gpu_pool import PoolSettings
from gpuherd.vendors.amd.labels import amd_labels, operator_labels
from gpuherd.vendors.spec import Labels, VendorSpec


class Amd(VendorSpec):
    name = "amd"
    title = "AMD"
    pci_vendor_id = "1002"
    resources = ("amd.com/gpu",)
    driver = "gpuherd.vendors.amd.driver:AmdDriver"

    resource_pattern = r"amd\.com/(gpu|[a-z]px_nps\d)"
    signal_severities = MappingProxyType(
        {
            "ras-uncorrected": "Fatal",
            "ras-deferred": "Transient",
            "ras-corrected": "Ignore",
            "bad-page-failed": "Fatal",
            "bad-page-pending": "Transient",
        }
    )

    dra_driver = "gpu.amd.com"
    plugin_socket = r"amd\.com_(.+)"
    label_prefixes = ("amd.com/", "beta.amd.com/", f"{PREFIX}amd-")

    def node_labels(self, inventory: Inventory, pool: PoolSettings, machine: str) -> Labels:
        return amd_labels(inventory.gpus)

    def presence_labels(self, pci_class: str, device_id: str) -> Labels:
        return operator_labels(pci_class, device_id)
