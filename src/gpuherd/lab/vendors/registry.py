"""The vendors that the lab simulates."""

from gpuherd.lab.vendors.amd import FakeAmdDriver
from gpuherd.lab.vendors.base import FakeDriver
from gpuherd.lab.vendors.intel import FakeIntelDriver
from gpuherd.lab.vendors.nvidia.driver import FakeNvidiaDriver

# The help of `gpuherd lab fault` lists the drivers' faults in this order.
DRIVERS: tuple[type[FakeDriver], ...] = (FakeIntelDriver, FakeAmdDriver, FakeNvidiaDriver)
