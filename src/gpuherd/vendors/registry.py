"""The vendors that gpuherd serves. After a change here, or in a `VendorSpec`, run `make generate`."""

from collections.abc import Mapping

from gpuherd.vendors.amd.spec import Amd
from gpuherd.vendors.intel.spec import Intel
from gpuherd.vendors.nvidia.spec import Nvidia
from gpuherd.vendors.spec import VendorSpec

VENDORS: Mapping[str, VendorSpec] = {vendor.name: vendor for vendor in (Intel(), Nvidia(), Amd())}
