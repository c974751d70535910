"""The vendors' GPU labels and our own, from simulated cards."""

from dataclasses import replace

from gpuherd.apis.gpuherd.gpu_pool import PoolSettings
from gpuherd.apis.gpuherd.herd_node import HerdNodeSpec
from gpuherd.apis.gpuherd.label_settings import MasterSettings
from gpuherd.lab.gpu_models import GIB, FakeGpu, Mig, a100, flex_170, iris_xe, mi210
from gpuherd.lab.sysfs import sysfs_folder
from gpuherd.labels.client.preview import preview_labels
from gpuherd.labels.key_validation import is_value
from gpuherd.labels.source_reports import gpu_sources, keep_last_known
from gpuherd.node_state.discovery import Discovery
from tests.support.builders.labels import short

FIRST, SECOND = a100("0000:07:00.0"), a100("0000:0f:00.0")
H100 = FakeGpu("0000:17:00.0", "10de:2330", "nvidia", 80 * GIB, "NVIDIA H100 80GB HBM3")
SLICES = (Mig("3g.20gb", 20 * GIB, 1), Mig("3g.20gb", 20 * GIB, 2))


def sources(machine, known=None, **pool):
    return gpu_sources(Discovery(machine.fs.root).scan(), PoolSettings(**pool), "DGX A100 (640)", known or {})


def labels(machine, source, prefix, **pool):
    return {key.removeprefix(prefix): value for key, value in sources(machine, **pool)[source].labels.items()}


def nvidia(machine, **pool):
    return labels(machine, "nvidia", "nvidia.com/", **pool).items()


def test_nvidia(machine):
    machine.plug(FIRST, SECOND)
    assert (
        nvidia(machine)
        >= {
            "gpu.product": "NVIDIA-A100-SXM4-40GB",
            "gpu.machine": "DGX-A100-640",
            "gpu.count": "2",
            "gpu.memory": "40960",
            "gpu.replicas": "1",
            "gpu.family": "ampere",
            "gpu.compute.major": "8",
            "gpu.mode": "compute",
            "gpu.sharing-strategy": "none",
        }.items()
    )
    found = dict(nvidia(machine))
    parts = (found[f"cuda.driver-version.{part}"] for part in ("major", "minor", "revision"))
    assert ".".join(parts) == found["cuda.driver-version.full"]
    assert (
        nvidia(machine, mode="DevicePlugin", max_shares=4)
        >= {
            "gpu.product": "NVIDIA-A100-SXM4-40GB-SHARED",
            "gpu.replicas": "4",
            "gpu.sharing-strategy": "time-slicing",
        }.items()
    )


def test_nvidias_labels_under_mps(machine):
    def of_mps(**spec):
        usual = {"mode": "DevicePlugin", "max_shares": 4, "cooperative_limits": True}
        found = gpu_sources(Discovery(machine.fs.root).scan(), HerdNodeSpec(**usual | spec), "", {})["nvidia"]
        return found.labels["nvidia.com/gpu.sharing-strategy"], found.labels["nvidia.com/mps.capable"]

    machine.plug(FIRST)
    assert of_mps() == ("mps", "true")
    assert of_mps(max_shares=1) == ("none", "false")
    assert of_mps(fractional=True) == of_mps(cooperative_limits=False) == ("time-slicing", "false")
    # The label would start NVIDIA's own MPS daemon beside its plugin.
    assert of_mps(served_by=("nvidia.com/gpu",)) == ("mps", "false")
    machine.plug(replace(SECOND, mig=SLICES))
    assert of_mps()[1] == "false"


def test_mig(machine):
    machine.plug(replace(FIRST, mig=SLICES), replace(SECOND, mig=SLICES))
    single = {"gpu.product": "NVIDIA-A100-SXM4-40GB-MIG-3g.20gb", "gpu.count": "4", "gpu.memory": "20480"}
    assert nvidia(machine, partition_strategy="single") >= (single | {"gpu.slices.gi": "3"}).items()
    mixed = {"gpu.product": "NVIDIA-A100-SXM4-40GB", "gpu.count": "2", "gpu.memory": "40960"}
    mixed |= {"mig-3g.20gb.count": "4", "mig-3g.20gb.memory": "20480", "mig.capable": "true"}
    assert nvidia(machine, partition_strategy="mixed") >= mixed.items()


def test_nvidias_operator_finds_a_card_that_has_no_driver_yet(machine):
    machine.plug(replace(FIRST, driver=None))
    assert sources(machine)["gpu"].labels == {"pci-10de.present": "true", "pci-0302_10de.present": "true"}


def test_mixed_models_get_true_counts(machine):
    machine.plug(FIRST, SECOND, H100, flex_170("0000:03:00.0"), iris_xe())
    assert (
        labels(machine, "gpu", "gpuherd.io/gpu.").items()
        >= {
            "present": "true",
            "count": "5",
            "mixed": "true",
            "vendor.nvidia": "3",
            "vendor.intel": "2",
            "product": "NVIDIA-A100-SXM4-40GB",
            "model.NVIDIA-A100-SXM4-40GB": "2",
            "model.NVIDIA-H100-80GB-HBM3": "1",
        }.items()
    )
    assert nvidia(machine) >= {"gpu.count": "3", "gpu.product": "NVIDIA-A100-SXM4-40GB"}.items()


def test_any_product_name_gives_valid_labels(machine):
    name = "(Ünï™) $(x) / " + "very " * 14 + "long."
    machine.plug(replace(FIRST, product=name), replace(mi210("0000:63:00.0"), product=name))
    found = {key: value for source in sources(machine).values() for key, value in source.labels.items()}
    assert {"nvidia.com/gpu.product", "amd.com/gpu.product-name", "gpuherd.io/gpu.product"} <= set(found)
    assert all(is_value(key.rpartition("/")[2]) and is_value(value) for key, value in found.items())


def test_a_driver_that_is_away_takes_no_label(machine):
    machine.plug(FIRST, SECOND)
    before = sources(machine)
    machine.unbind(FIRST)
    machine.unbind(SECOND)
    for known in ({}, {FIRST.address: "nvidia", SECOND.address: "nvidia"}):  # after a restart, and without
        after = sources(machine, known)
        for name in ("nvidia", "gpu"):
            assert keep_last_known(name, after[name], before[name]).labels == before[name].labels


def test_a_card_with_mig_on_and_no_partition_keeps_its_labels(machine):
    """NVIDIA's MIG manager selects on them, and it is what makes the partitions."""
    machine.plug(replace(FIRST, mig=()))
    assert not Discovery(machine.fs.root).scan().gpus
    usual = {"mig.capable": "true", "gpu.product": "NVIDIA-A100-SXM4-40GB", "gpu.count": "1"}
    assert nvidia(machine, partition_strategy="mixed") >= usual.items()
    invalid = {"gpu.product": "NVIDIA-A100-SXM4-40GB-MIG-INVALID", "gpu.sharing-strategy": ""}
    invalid |= {"gpu.count": "0", "gpu.memory": "0", "gpu.replicas": "0"}
    assert nvidia(machine) >= (usual | invalid).items()


def test_a_driver_version_of_two_parts_has_an_empty_revision(machine):
    machine.plug(FIRST)
    machine.nvidia.install("550.78")
    expected = {"cuda.driver.minor": "78", "cuda.driver.rev": "", "cuda.driver-version.revision": ""}
    assert nvidia(machine) >= expected.items()


def test_a_vgpu_guest_tells_of_its_hosts_driver(machine):
    machine.plug(FIRST)
    config, path = bytearray(256), machine.fs.local(f"sys/bus/pci/devices/{FIRST.address}/config")
    config[0x06], config[0x34] = 0x10, 0x60
    config[0x60:0x62] = 0x01, 0xD0  # power management, and then the vendor's capability
    records = b"\x07\x03x" + b"\x00\x16" + b"535.161.05" + b"r538_27".ljust(10, b"\0")
    capability = bytes([0x09, 0x00, 5 + len(records)]) + b"VF" + records
    config[0xD0 : 0xD0 + len(capability)] = capability
    path.write_bytes(config)
    host = {"vgpu.host-driver-version": "535.161.05", "vgpu.host-driver-branch": "r538_27"}
    assert nvidia(machine) >= ({"vgpu.present": "true"} | host).items()
    config[0x61] = 0x60  # a list with no end
    path.write_bytes(config)
    assert nvidia(machine) >= {"vgpu.present": "false"}.items()


def test_the_label_that_nvidias_operator_selects_on_outlasts_other_label_fields(machine):
    """https://github.com/NVIDIA/gpu-operator/issues/1469"""
    machine.plug(card := a100("0000:07:00.0"))
    machine.fs.write(sysfs_folder(card), subsystem_vendor="0x10de", subsystem_device="0x134f")
    settings = '{"sources": {"pci": {"deviceLabelFields": ["vendor", "device"]}}}'
    found = preview_labels(machine.fs.root, (), (), settings, MasterSettings())
    assert short(found.evaluation.metadata.labels).keys() >= {"pci-10de_20b0.present", "pci-10de.present"}
