import ctypes
import errno
import fcntl
import struct

import pytest

from gpuherd.lab.gpu_models import FakeGpu, flex_170, iris_xe
from gpuherd.node_state.discovery import Discovery
from gpuherd.util.quantity import Quantity
from tests.support.helpers import GIB, scan

SYSTEM, DEVICE = 0, 1


@pytest.fixture
def driver(monkeypatch):
    """Answers the memory query as i915 and xe do. Set `regions`, or `error`."""

    class Driver:
        regions = ((SYSTEM, 64 * GIB),)
        error = 0
        calls = 0

        def ioctl(self, _descriptor, request, argument):
            self.calls += 1
            body = b"".join(
                struct.pack("<HHIQ", kind, 0, 0, size).ljust(88, b"\xee") for kind, size in self.regions
            )
            count = struct.pack("<I", len(self.regions))
            if request == 0xC0106479:  # DRM_IOCTL_I915_QUERY
                item = struct.unpack("<IIQ", argument)[2]
                query, length, _, data = struct.unpack("<QiIQ", ctypes.string_at(item, 24))
                answer = count.ljust(16, b"\0") + body
                assert (query, length) in ((4, 0), (4, len(answer)))
                ctypes.memmove(item + 8, struct.pack("<i", -self.error or len(answer)), 4)
            else:
                assert request == 0xC0286440  # DRM_IOCTL_XE_DEVICE_QUERY
                _, query, length, data = struct.unpack_from("<QIIQ", argument)
                answer = count.ljust(8, b"\0") + body
                assert (query, length) in ((1, 0), (1, len(answer)))
                if self.error:
                    raise OSError(self.error, "refused")
                argument = argument[:12] + struct.pack("<I", len(answer)) + argument[16:]
            if length:
                ctypes.memmove(data, answer, length)
            return argument

    simulated = Driver()
    monkeypatch.setattr(fcntl, "ioctl", simulated.ioctl)
    return simulated


def plug_openable(machine, card):
    machine.plug(card)
    machine.fs.remove("dev/dri/renderD128")
    machine.fs.write("dev/dri", renderD128="")


@pytest.mark.parametrize("kernel_driver", ["i915", "xe"])
def test_the_driver_is_asked_for_the_memory_of_all_tiles(machine, driver, kernel_driver):
    plug_openable(machine, FakeGpu("0000:03:00.0", "8086:0bd5", kernel_driver, tiles=2))
    driver.regions = ((SYSTEM, 512 * GIB), (DEVICE, 64 * GIB), (DEVICE, 63 * GIB))
    gpus, problems = scan(machine)
    found = gpus["gpu-0000-03-00-0"]
    assert (found.memory_bytes, found.tiles, found.integrated) == (127 * GIB, 2, False)
    assert (found.kernel_driver, problems) == (kernel_driver, ())


def test_the_driver_is_not_woken_by_every_scan(machine, driver):
    plug_openable(machine, FakeGpu("0000:03:00.0", "8086:56a0", "i915"))
    discovery = Discovery(machine.fs.root)
    assert discovery.scan() == discovery.scan()
    assert driver.calls == 2  # the size, then the answer


@pytest.mark.parametrize(("regions", "integrated"), [(((SYSTEM, GIB),), True), (((DEVICE, GIB),), False)])
def test_the_driver_outranks_the_address_on_what_is_integrated(machine, driver, regions, integrated):
    plug_openable(machine, iris_xe())
    driver.regions = regions
    assert scan(machine)[0]["gpu-0000-00-02-0"].integrated is integrated


@pytest.mark.parametrize("kernel_driver", ["i915", "xe"])
def test_a_failed_query_leaves_the_memory_to_an_override(machine, driver, kernel_driver):
    plug_openable(machine, FakeGpu("0000:03:00.0", "8086:56a0", kernel_driver))
    machine.plug(flex_170("0000:04:00.0"))
    driver.error = errno.EINVAL
    inventory = Discovery(machine.fs.root).scan()
    assert [gpu.memory_bytes for gpu in inventory.gpus] == [None, 16 * GIB]
    assert "set a memory override for 8086:56a0" in inventory.with_memory({}).problems[0].message

    overridden = inventory.with_memory({"8086:56a0": Quantity("8Gi")})
    assert [gpu.memory_bytes for gpu in overridden.gpus] == [8 * GIB, 16 * GIB]
    assert overridden.problems == ()


def test_each_card_of_a_mixed_node_has_its_own_memory(machine):
    machine.plug(
        iris_xe(), flex_170("0000:03:00.0"), FakeGpu("0000:04:00.0", "8086:0bd5", "i915", 16000, tiles=2)
    )
    gpus, problems = scan(machine)
    assert [(gpu.integrated, gpu.memory_bytes, gpu.tiles) for gpu in gpus.values()] == [
        (True, None, 1),
        (False, 16 * GIB, 1),
        (False, 16000, 2),
    ]
    assert problems == ()


def test_virtual_functions_take_the_place_of_their_card(machine):
    functions = [
        FakeGpu(f"0000:03:00.{n}", "8086:56c0", "i915", 4 * GIB, physical_function="0000:03:00.0")
        for n in (1, 2)
    ]
    machine.plug(flex_170("0000:03:00.0"), *functions)
    gpus, problems = scan(machine)
    assert {name: gpu.memory_bytes for name, gpu in gpus.items()} == {
        "gpu-0000-03-00-1": 4 * GIB,
        "gpu-0000-03-00-2": 4 * GIB,
    }
    assert problems == ()


def test_only_the_cards_own_nodes_and_links_are_taken(machine):
    machine.plug(iris_xe(), flex_170("0000:03:00.0"))
    machine.fs.write("sys/class/drm/card0/device/drm/controlD64")
    machine.fs.write("dev/dri", controlD64="")
    machine.fs.link("dev/dri/by-path/pci-0000:00:02.0-platform-simple-framebuffer.0-card", "dev/dri/card9")
    found = scan(machine)[0]["gpu-0000-00-02-0"]
    assert found.device_nodes == ("/dev/dri/card0", "/dev/dri/renderD128")
    assert found.by_path == {"pci-0000:00:02.0-card": "card0", "pci-0000:00:02.0-render": "renderD128"}
