"""AMD's labels on cards, partitions, virtual functions and APUs. The expected ones are from AMD's source."""

import ctypes
import fcntl
import struct
from dataclasses import replace

import pytest

from gpuherd.apis.gpuherd.gpu_pool import PoolSettings
from gpuherd.lab.gpu_models import GIB, FakeGpu, mi210
from gpuherd.lab.sysfs import sysfs_folder
from gpuherd.labels.source_reports import gpu_sources
from gpuherd.node_state.discovery import Discovery

MI300X = FakeGpu("0000:05:00.0", "1002:74a1", "amdgpu", 192 * GIB, "AMD Instinct MI300X OAM")
UNNAMED = FakeGpu("0000:05:00.0", "1002:7480", "amdgpu", 8 * GIB)


def labels(machine, source="amd", prefix="amd.com/gpu.", discovery=None):
    found = gpu_sources((discovery or Discovery(machine.fs.root)).scan(), PoolSettings(), "", {})[
        source
    ].labels
    return {key.removeprefix(prefix): value for key, value in found.items() if key.startswith(prefix)}


def set_in_kfd(machine, **facts):
    for path in machine.fs.root.glob("sys/class/kfd/kfd/topology/nodes/[1-9]/properties"):
        path.write_text(path.read_text() + "".join(f"{key} {value}\n" for key, value in facts.items()))


def test_cards_of_one_model(machine):
    machine.plug(mi210("0000:63:00.0"), mi210("0000:83:00.0"))
    set_in_kfd(machine, gfx_target_version=90010, simd_per_cu=4)
    shared = {"device-id": "740f", "product-name": "AMD_Instinct_MI210", "family": "AI"}
    shared |= {"vram": "64G", "simd-count": "416", "cu-count": "104"}
    assert labels(machine) == shared | {
        "driver-version": "6.10.5.31400000",
        "driver-src-version": "",
        "compute-memory-partition": "spx_nps1",
        "compute-partitioning-supported": "false",
        "memory-partitioning-supported": "false",
    }
    counts = {f"{name}.{value}": "2" for name, value in shared.items()}
    assert labels(machine, prefix="beta.amd.com/gpu.") == shared | counts


def test_cards_of_several_models_are_counted(machine):
    machine.plug(
        mi210("0000:63:00.0"), mi210("0000:83:00.0"), replace(MI300X, product="Instinct (TM) MI300X")
    )
    found = labels(machine)
    assert (
        found.items() >= {"vram.64G": "2", "vram.192G": "1", "product-name.Instinct_TM_MI300X": "1"}.items()
    )
    assert "vram" not in found


def test_partitions_count_for_memory_and_compute_units_and_cards_for_the_rest(machine):
    machine.plug(replace(MI300X, partitions=8))
    set_in_kfd(machine, gfx_target_version=90402, simd_per_cu=4)
    counts = {
        "vram.24G": "8",
        "simd-count.52": "8",
        "cu-count.13": "8",
        "device-id.74a1": "1",
        "family.AI": "1",
    }
    assert labels(machine, prefix="beta.amd.com/gpu.").items() >= counts.items()
    assert labels(machine)["compute-memory-partition"] == "cpx_nps1"

    machine.plug(replace(MI300X, address="0000:25:00.0"))
    assert "compute-memory-partition" not in labels(machine)


def test_each_virtual_function_of_a_card_counts(machine):
    function = FakeGpu("", "1002:74b5", "amdgpu", 24 * GIB, physical_function="0000:05:00.0")
    machine.plug(*(replace(function, address=f"0000:05:0{slot}.0") for slot in (2, 3)))
    assert labels(machine, prefix="beta.amd.com/gpu.")["product-name.AMD_Instinct_MI300X_VF"] == "2"


def test_half_a_gibibyte_is_rounded_up_and_the_kernels_own_driver_has_no_version(machine):
    machine.plug(FakeGpu("0000:05:00.0", "1002:1638", "amdgpu", GIB // 2))
    machine.fs.remove("sys/module/amdgpu/version")
    assert labels(machine).items() >= {"vram": "1G", "driver-version": ""}.items()


def test_a_name_comes_from_libdrms_list_by_the_cards_revision(machine):
    machine.plug(UNNAMED)
    machine.fs.write(sysfs_folder(UNNAMED), revision="0xcf")
    assert "product-name" not in labels(machine)
    listed = "# List of AMDGPU IDs\n1.0.0\n7480,\tC0,\tAMD Radeon RX 7600 XT"
    machine.fs.write("usr/share/libdrm", **{"amdgpu.ids": listed})
    assert labels(machine)["product-name"] == "AMD_Radeon_Graphics"
    machine.fs.write("usr/share/libdrm", **{"amdgpu.ids": f"{listed}\n7480,\tCF,\tAMD Radeon RX 7600"})
    assert labels(machine)["product-name"] == "AMD_Radeon_RX_7600"


@pytest.mark.parametrize(
    ("target", "family"),
    [
        (80003, "VI"),
        (90012, "RV"),
        (100300, "NV"),
        (100305, "YC"),
        (110003, "GC_11_0_1"),
        (110501, "GC_11_5_0"),
    ],
)
def test_without_access_to_the_gpu_family_and_firmware_come_from_sysfs(machine, target, family):
    machine.plug(UNNAMED)
    set_in_kfd(machine, gfx_target_version=target)
    machine.fs.write(f"{sysfs_folder(UNNAMED)}/fw_version", me_fw_version="0xa3", sdma_fw_version="0x08")
    assert labels(machine)["family"] == family
    firmware = labels(machine, prefix="beta.amd.com/gpu.firmware.")
    assert firmware.keys() >= {"ME.fw.163", "SDMA0.fw.8", "VCE.fw.0"}


def test_the_driver_is_asked_once_for_family_and_firmware(machine, monkeypatch):
    calls = []

    def amdgpu(_descriptor, request, argument):
        calls.append(request)
        pointer, size, query, firmware = struct.unpack("<QIII12x", argument)
        answer = {
            0x16: struct.pack("<5I", 1, 2, 3, 4, 151),
            0x0E: struct.pack("<II", 100 + firmware, firmware),
        }
        ctypes.memmove(pointer, answer[query], min(size, len(answer[query])))

    monkeypatch.setattr(fcntl, "ioctl", amdgpu)
    machine.plug(UNNAMED)
    machine.fs.remove("dev/dri/renderD128")
    machine.fs.write("dev/dri", renderD128="")
    discovery = Discovery(machine.fs.root)
    assert labels(machine, discovery=discovery)["family"] == "GC_10_3_7"
    firmware = labels(machine, prefix="beta.amd.com/gpu.firmware.", discovery=discovery)
    assert len(firmware) == 20
    assert firmware.items() >= {"ME.fw.104": "1", "ME.feat.4": "1", "SDMA0.fw.111": "1"}.items()
    assert calls == [0x40206445] * 11  # DRM_IOCTL_AMDGPU_INFO


@pytest.mark.parametrize("driver", [None, "amdgpu"])
@pytest.mark.parametrize(
    ("device", "pci_class", "expected"),
    [
        ("740f", "0x038000", {"amd-gpu", "amd-gpu-mi210"}),
        ("74a1", "0x120000", {"amd-gpu", "amd-gpu-mi300x"}),
        ("7448", "0x030000", {"amd-gpu"}),
        ("74b5", "0x120000", {"amd-vgpu"}),
        ("1586", "0x038000", set()),
    ],
)
def test_the_operators_labels_need_no_driver(machine, driver, device, pci_class, expected):
    machine.plug(card := replace(UNNAMED, pci_id=f"1002:{device}", driver=driver))
    machine.fs.write(sysfs_folder(card), **{"class": pci_class})
    found = labels(machine, "gpu", "") | labels(machine, "amd", "")
    assert {key for key in found if key.startswith("amd-")} == expected
