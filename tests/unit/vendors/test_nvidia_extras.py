"""GPUDirect Storage, MOFED, GDRCopy and IMEX channels."""

import pytest

from gpuherd.apis.cdi import ContainerEdits
from gpuherd.apis.gpuherd.herd_node import HerdNodeSpec
from gpuherd.lab.gpu_models import a100, mi210
from gpuherd.node_state.discovery import Discovery
from gpuherd.vendors.container_edits import container_edits
from gpuherd.vendors.plugin_cdi import plugin_cdi_specs, unrecoverable_cdi_kinds
from gpuherd.vendors.pool_settings import apply_pool_settings
from gpuherd.vendors.spec import AssignedGpu

GDS = ["/dev/nvidia-fs0", "/dev/nvidia-fs1"]
MOFED = ["/dev/infiniband/rdma_cm", "/dev/infiniband/uverbs0"]
GDRCOPY = ["/dev/gdrdrv"]
IMEX = [f"/dev/nvidia-caps-imex-channels/channel{number}" for number in (0, 1)]
ALL = GDS + MOFED + GDRCOPY + IMEX


def inventory_with(machine, paths, **settings):
    machine.plug(a100("0000:07:00.0"), mi210("0000:63:00.0"))
    for minor, path in enumerate([*paths, "/dev/infiniband/umad0"]):
        machine.fs.device(path, 123, minor)
    found = Discovery(machine.fs.root).scan()
    return apply_pool_settings(found, HerdNodeSpec(**settings), runtime_has_cdi=True)


def extras_of(gpu):
    return sorted(
        {node.path for node in gpu.edits.device_nodes} - {n.path for n in gpu.own_edits.device_nodes}
    )


@pytest.mark.parametrize(
    ("present", "settings", "given"),
    [
        (ALL, {}, GDS + MOFED + GDRCOPY),
        (MOFED, {}, []),  # an InfiniBand card alone is no reason to hand it to every pod
        (MOFED, {"nvidia_mofed": "Always"}, MOFED),
        (ALL, {"nvidia_gds": "Never", "nvidia_mofed": "Never"}, GDRCOPY),
        (IMEX, {"nvidia_imex_channels": (0, 7)}, IMEX[:1]),
        ([], {"nvidia_gds": "Always"}, []),
    ],
)
def test_nvidias_gpus_come_with_the_devices_that_the_pool_chooses(machine, present, settings, given):
    nvidia, amd = inventory_with(machine, present, **settings).gpus
    assert (extras_of(nvidia), extras_of(amd)) == (sorted(given), [])
    assert nvidia.problem is None


def test_gpudirect_storage_comes_with_its_files(machine):
    machine.fs.write("run/udev")
    machine.fs.write("run/nvidia/driver/etc", **{"cufile.json": "{}"})
    nvidia, _ = inventory_with(machine, GDS).gpus
    assert {mount.container_path: mount.host_path for mount in nvidia.extra_edits.mounts} == {
        "/run/udev": "/run/udev",
        "/etc/cufile.json": "/run/nvidia/driver/etc/cufile.json",
    }


def test_nvidias_runtime_is_told_by_variables(machine):
    settings = {"mode": "DevicePlugin", "nvidia_runtime": True, "nvidia_imex_channels": (0,)}
    nvidia, _ = inventory_with(machine, ALL, **settings).gpus
    assert set(container_edits([AssignedGpu(nvidia)], ContainerEdits(), "allocate").env) >= {
        "NVIDIA_GDS=enabled",
        "NVIDIA_MOFED=enabled",
        "NVIDIA_GDRCOPY=enabled",
        "NVIDIA_IMEX_CHANNELS=0",
    }


def test_an_adopted_container_finds_the_old_plugins_cdi_names_after_a_reboot(machine):
    inventory = inventory_with(machine, ALL)
    used = [f"k8s.device-plugin.nvidia.com/{name}" for name in ("gds=all", "mofed=all", "imex-channel=1")]
    assert [(one.file, one.needed) for one in plugin_cdi_specs(used, inventory)] == [
        ("k8s.device-plugin.nvidia.com-gds.json", ["all"]),
        ("k8s.device-plugin.nvidia.com-mofed.json", ["all"]),
        ("k8s.device-plugin.nvidia.com-imex-channel.json", ["1"]),
    ]
    assert unrecoverable_cdi_kinds(used, inventory) == ()
