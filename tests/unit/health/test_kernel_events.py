"""The kernel's log and the drivers' lines in it. The wordings are those of the drivers' sources."""

import os
from contextlib import closing

import pytest

from gpuherd.host.kernel_log import KernelLog
from gpuherd.node_state.discovery import Discovery

CARD = "0000:09:00.0"
XID_79 = "NVRM: Xid (PCI:0000:09:00): 79, GPU has fallen off the bus."


@pytest.mark.parametrize(
    ("line", "signal"),
    [
        (XID_79, "xid-79"),
        ("NVRM: Xid (PCI:0000:09:00 GPU-I:05 GPU-CI:00): 94, pid=7194, name=python, Contained", "xid-94"),
        (f"NVRM: GPU {CARD}: GPU has fallen off the bus.", "xid-79"),
        (f"xe {CARD}: [drm] device wedged, needs recovery", "wedged"),
        (f"amdgpu {CARD}: [drm] device wedged with method 0x2, needs recovery", "wedged"),
        (f"amdgpu {CARD}: [drm] device wedged, but recovered through reset", "reset"),
        (f"amdgpu {CARD}: [drm] device wedged, but no recovery needed", "reset"),
        (f"amdgpu {CARD}: amdgpu: GPU Recovery Failed: -110", "wedged"),
        (f"xe {CARD}: [drm] *ERROR* CRITICAL: Xe has declared device {CARD} as wedged.\\x0aIOCTLs", "wedged"),
        (f"i915 {CARD}: [drm] *ERROR* GT0: Failed to reset chip", "wedged"),
        (f"i915 {CARD}: [drm] GT0: Resetting chip for stopped heartbeat on rcs0", "reset"),
        (f"NVRM: Xid (PCI:0000:09:00): 13, pid=1, name={XID_79}", "xid-13"),
        (f"{XID_79[:15]}[4242]: segfault at 0", None),
        (f"i915 {CARD}: [drm] Failed to reset chip[4242] context reset due to GPU hang", None),
        (f"i915 {CARD}: [drm] device wedged, [4242] context reset due to GPU hang", None),
        (f"bme680 {CARD}: Failed to reset chip", None),
    ],
)
def test_lines(line, signal, tmp_path):
    events = (driver.parse_log_line(line) for driver in Discovery(tmp_path).drivers.values())
    assert [event[:2] for event in events if event] == ([(CARD, signal)] if signal else [])


def test_only_the_kernels_own_records_have_a_text(machine):
    machine.kernel_log.boot()
    machine.kernel_log.write(XID_79, facility=1)
    machine.kernel_log.write(f"{XID_79}\n SUBSYSTEM=pci\n 4,9,9,-;a detail")
    with closing(KernelLog(machine.fs.root)) as log:
        assert log.read(10)[1:] == [(1, ""), (2, XID_79)]
        assert log.read(10) == []


def test_records_that_were_overwritten_are_read_past(machine, monkeypatch):
    machine.kernel_log.boot()
    answers = [b"4,7,1,-;first\n", BrokenPipeError(), b"4,90,2,-;later\n", BlockingIOError()]

    def read(*_):
        if isinstance(answer := answers.pop(0), OSError):
            raise answer
        return answer

    with closing(KernelLog(machine.fs.root)) as log, monkeypatch.context() as patch:
        patch.setattr(os, "read", read)
        assert log.read(10) == [(7, "first"), (90, "later")]
