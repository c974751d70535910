"""Recognises the errors of NVIDIA's driver in the kernel's log."""

import re

from gpuherd.host.pci import ADDRESS_PATTERN
from gpuherd.vendors.driver import LoggedEvent

# The address lacks its function, and on a MIG device the instances follow it.
_XID = re.compile(r"NVRM: Xid \(PCI:([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})[^)]*\): ([1-9][0-9]{0,3}),")
_OFF_THE_BUS = re.compile(rf"NVRM: GPU ({ADDRESS_PATTERN}): GPU has fallen off the bus")


def event_in(line: str) -> LoggedEvent | None:
    """Returns the error that a line of the kernel's log reports, or None."""
    if match := _XID.match(line):
        return LoggedEvent(f"{match[1]}.0", f"xid-{match[2]}", f"its driver has reported XID {match[2]}")
    if match := _OFF_THE_BUS.match(line):  # not always with its XID
        return LoggedEvent(match[1], "xid-79", "its driver has reported that it has fallen off the bus")
    return None
