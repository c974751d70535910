"""The same checks for each vendor in the registry, and for the example of docs/vendors.md."""

import re
import sys
from types import ModuleType

import pytest

from gpuherd.health.signals import DEFAULT_SEVERITIES
from gpuherd.host.files import HostFiles
from gpuherd.host.processes import descriptors
from gpuherd.lab import gpu_processes
from gpuherd.lab.gpu_models import FakeGpu
from gpuherd.node_state import discovery
from gpuherd.vendors.registry import VENDORS
from tests.support.helpers import GIB, ROOT

ADDRESS = "0000:03:00.0"


@pytest.fixture(params=[*VENDORS, "acme"])
def vendor(request, machine, monkeypatch):
    if request.param in VENDORS:
        return VENDORS[request.param]
    page = ModuleType("gpuherd.vendors.acme.driver")
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/vendors.md").read_text(), re.S):
        exec(code, vars(page))
    monkeypatch.setitem(sys.modules, page.__name__, page)
    monkeypatch.setattr(discovery, "VENDORS", {**VENDORS, "acme": page.Acme()})
    machine.add_driver(page.FakeAcmeDriver)
    return discovery.VENDORS["acme"]


@pytest.fixture
def scanner(vendor, machine):
    return discovery.Discovery(machine.fs.root)


@pytest.fixture
def driver(vendor, scanner):
    return scanner.drivers[vendor.name]


@pytest.fixture
def card(vendor, driver, machine):
    card = FakeGpu(
        ADDRESS, f"{vendor.pci_vendor_id}:0001", driver.kernel_drivers[0], 16 * GIB, product="A GPU"
    )
    machine.plug(card)
    return card


def test_a_card_is_found_under_one_of_the_vendors_resources(vendor, scanner, card):
    inventory = scanner.scan()
    (gpu,) = inventory.gpus
    assert (gpu.vendor, gpu.memory_bytes, gpu.problem) == (vendor.name, 16 * GIB, None)
    assert (inventory.vendors, inventory.problems, inventory.unserved) == ((vendor.name,), (), ())
    assert gpu.edits.device_nodes
    assert gpu.plugin.resource in vendor.resources
    assert re.fullmatch(vendor.resource_pattern, gpu.plugin.resource)


def test_a_card_without_a_driver_is_a_problem_and_hides_no_other(scanner, machine, card):
    machine.plug(FakeGpu("0000:04:00.0", card.pci_id, None))
    inventory = scanner.scan()
    (problem,) = inventory.problems
    assert (problem.code, problem.subject, problem.pci_id) == ("NoDriver", "0000:04:00.0", card.pci_id)
    assert [gpu.card for gpu in inventory.gpus] == [ADDRESS]


def test_a_vendor_has_a_monitor_exactly_if_it_names_a_library(vendor, driver):
    assert bool(driver.monitor) == bool(vendor.library)


def test_every_signal_that_the_lab_simulates_has_a_severity(vendor, machine, card):
    simulated = machine.driver_of(card).changes.keys()
    assert simulated <= {*DEFAULT_SEVERITIES, *vendor.signal_severities}
    assert {signal for signal in vendor.signal_severities if not signal.startswith("xid")} <= simulated


def test_a_pods_memory_is_measured_unless_a_library_reports_it(scanner, driver, machine, card):
    (gpu,) = scanner.scan().gpus
    if driver.monitor:
        assert driver.monitor.session
        return
    process = gpu_processes.FakeGpuProcess("uid", card, 2 * GIB, 0.5)
    gpu_processes.show(machine, process, 0.0, 0.0)
    opened = {"uid": list(descriptors(machine.fs.root / "proc", [process.pid]))}
    assert driver.read_usage(HostFiles(machine.fs.root), gpu, opened, 0.0).pods["uid"].memory_bytes == 2 * GIB
