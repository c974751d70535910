"""Finds the devices that NVIDIA's plugin can add to GPUs: GPUDirect Storage, MOFED, GDRCopy and IMEX."""

from gpuherd.apis.cdi import ContainerEdits, DeviceNode, Mount
from gpuherd.host.files import HostFiles
from gpuherd.vendors.nvidia.driver_root import NvidiaDriverRoot

_IMEX = "/dev/nvidia-caps-imex-channels"
_GDS_FILES = ("/run/udev", "/etc/cufile.json")
_READ_ONLY = ("ro", "nosuid", "nodev", "bind")


def find_extras(files: HostFiles, driver: NvidiaDriverRoot) -> dict[str, dict[str, ContainerEdits]]:
    """Returns the edits of the node's extra devices, by their CDI class and name in NVIDIA's plugin."""

    def nodes(folder: str, pattern: str) -> tuple[DeviceNode, ...]:
        """Returns the matching device nodes of both the node and the driver container.

        A driver container has a /dev of its own, which may lack what the node's has.
        """
        present = {
            f"{folder}/{name}": root
            for root in dict.fromkeys(("", driver.dev_root))
            for name in files.names(root + folder, pattern)
        }
        return tuple(
            DeviceNode(path=path, host_path=root + path if root else None, permissions="rw")
            for path, root in sorted(present.items())
        )

    gds = nodes("/dev", r"nvidia-fs\d*")
    return {
        "gds": {"all": ContainerEdits(device_nodes=gds, mounts=_gds_mounts(files, driver) if gds else ())},
        "mofed": {"all": ContainerEdits(device_nodes=nodes("/dev/infiniband", r"uverbs\d+|rdma_cm"))},
        "gdrcopy": {"all": ContainerEdits(device_nodes=nodes("/dev", "gdrdrv"))},
        "imex-channel": {
            node.path.removeprefix(f"{_IMEX}/channel"): ContainerEdits(device_nodes=(node,))
            for node in nodes(_IMEX, r"channel\d+")
        },
    }


def _gds_mounts(files: HostFiles, driver: NvidiaDriverRoot) -> tuple[Mount, ...]:
    mounts = []
    for path in _GDS_FILES:
        if source := next(filter(files.exists, (driver.root + path, path)), None):
            mounts.append(Mount(host_path=source, container_path=path, options=_READ_ONLY))
    return tuple(mounts)
