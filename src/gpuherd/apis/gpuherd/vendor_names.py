# Generated from src/gpuherd/vendors/registry.py by `make generate`.
"""The vendors' names, for the packages that may not import the registry."""

from typing import Literal

VendorName = Literal["intel", "nvidia", "amd"]
VENDOR_NAMES = (
    "intel",
    "nvidia",
    "amd",
)
VENDOR_SIGNALS = (
    "survivability",
    "recovery-action",
    "ecc-uncorrected",
    "remap-failed",
    "remap-pending",
    "xid",
    "xid-[1-9][0-9]{0,3}",
    "ras-uncorrected",
    "ras-deferred",
    "ras-corrected",
    "bad-page-failed",
    "bad-page-pending",
)
WHOLE_GPU_RESOURCES = (
    "gpu.intel.com/i915",
    "gpu.intel.com/xe",
    "nvidia.com/gpu",
    "amd.com/gpu",
)
