"""The ways in which NVIDIA's driver and container toolkit are installed on real nodes."""

import platform
from dataclasses import dataclass

_MULTIARCH = f"usr/lib/{platform.machine()}-linux-gnu"


@dataclass(frozen=True)
class NvidiaLayout:
    """The folders of one kind of install. Paths are relative to the machine's root."""

    libraries: str
    programs: str  # the driver's, such as nvidia-smi
    toolkit: str
    dev: str = "dev"
    wrappers: bool = False  # the toolkit's programs end in .real, and scripts have their plain names
    alternatives: bool = False  # the usual paths are absolute links, by way of /etc/alternatives
    os_id: str = "ubuntu"


LAYOUTS = {
    "operator": NvidiaLayout(
        libraries="run/nvidia/driver/usr/lib64",
        programs="run/nvidia/driver/usr/bin",
        toolkit="usr/local/nvidia/toolkit",
        dev="run/nvidia/driver/dev",
        wrappers=True,
    ),
    "host": NvidiaLayout(libraries=_MULTIARCH, programs="usr/bin", toolkit="usr/bin"),
    "debian": NvidiaLayout(
        libraries=f"{_MULTIARCH}/nvidia/current",
        programs="usr/lib/nvidia/current",
        toolkit="usr/bin",
        alternatives=True,
        os_id="debian",
    ),
    "gke": NvidiaLayout(
        libraries="home/kubernetes/bin/nvidia/lib64",
        programs="home/kubernetes/bin/nvidia/bin",
        toolkit="home/kubernetes/bin/nvidia/toolkit",
        wrappers=True,
        os_id="cos",
    ),
    "talos": NvidiaLayout(
        libraries="usr/local/glibc/usr/lib",
        programs="usr/local/bin",
        toolkit="usr/local/bin",
        wrappers=True,
        os_id="talos",
    ),
}
DEFAULT_LAYOUT = "operator"
ALTERNATIVES = {"libnvidia-ml.so.1": _MULTIARCH, "nvidia-smi": "usr/bin"}  # each link, and its folder
