"""The features `pci.*`, `usb.*`, `network.*` and `storage.*`."""

import re
from collections.abc import Iterator

from gpuherd.apis.gpuherd.features import Element, Features
from gpuherd.labels.worker.features.reader import FeatureReader

_PCI_IDS = ("class", "vendor", "device", "subsystem_vendor", "subsystem_device")
_PCI_MORE = ("sriov_totalvfs", "iommu_group/type", "iommu/intel-iommu/version")
_USB = {"bDeviceClass": "class", "idVendor": "vendor", "idProduct": "device", "serial": "serial"}
# The node's ends of pods' links, as network plugins name them. They come and go with the pods.
_OF_PODS = re.compile(
    r"(veth|cali|lxc|azv|eni|gke|nic|tap)[0-9a-f]{6,}|[0-9a-f]{15}|.+-[0-9a-f]{6}|[0-9a-f]+_h"
)


def pci(files: FeatureReader) -> Features:
    bus, devices = "/sys/bus/pci/devices", []
    for address in files.essential_directory(bus):
        directory = files.resolve(f"{bus}/{address}")
        if len(ids := files.values(directory, _PCI_IDS)) == len(_PCI_IDS):
            ids = {name: value.removeprefix("0x")[:4] for name, value in ids.items()}
            devices.append(ids | files.values(directory, _PCI_MORE))
    return Features(instances={"pci.device": tuple(devices)})


def usb(files: FeatureReader) -> Features:
    def instances(directory: str) -> Iterator[Element]:
        device = {_USB[name]: value for name, value in files.values(directory, _USB).items()}
        if device.get("class") == "00":  # each interface has its own class
            classes = (
                files.text(f"{directory}/{name}/bInterfaceClass") for name in files.names(directory, ".+:.+")
            )
            yield from (device | {"class": device_class} for device_class in classes if device_class)
        elif "device" in device:
            yield device

    bus = "/sys/bus/usb/devices"
    return Features(
        instances={
            "usb.device": tuple(
                instance for name in files.names(bus) for instance in instances(f"{bus}/{name}")
            )
        }
    )


def network(files: FeatureReader) -> Features:
    """Reads the node's interfaces, without virtual functions and pods' links, which come and go with pods."""
    real, virtual = [], []
    for name in files.essential_directory("/sys/class/net"):
        directory = files.resolve(f"/sys/class/net/{name}")
        is_real = files.exists(f"{directory}/device")
        has_kind = "DEVTYPE" in files.table(f"{directory}/uevent", "=")  # as a bridge, a bond or a VLAN has
        of_pods = (
            files.exists(f"{directory}/device/physfn")
            if is_real
            else _OF_PODS.fullmatch(name) and not has_kind
        )
        if name == "bonding_masters" or of_pods:
            continue
        interface = {"name": name} | files.values(directory, ("operstate", "speed", "mtu"))
        if is_real:
            real.append(interface | files.values(f"{directory}/device", ("sriov_numvfs", "sriov_totalvfs")))
        else:
            virtual.append(interface)
    return Features(instances={"network.device": tuple(real), "network.virtual": tuple(virtual)})


def storage(files: FeatureReader) -> Features:
    names = ("dax", "rotational", "nr_zones", "zoned")
    disks = (
        {"name": disk} | files.values(f"/sys/block/{disk}/queue", names)
        for disk in files.essential_directory("/sys/block")
        if not disk.startswith("rbd")  # a pod's volume
    )
    return Features(instances={"storage.block": tuple(disks)})
