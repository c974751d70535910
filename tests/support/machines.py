"""What only tests do with the lab's simulated machines."""

import shutil

from gpuherd.lab.node import LabNode
from gpuherd.util.cpuset import Cpu


def two_sockets(cores: int) -> list[Cpu]:
    """Returns the CPUs of two sockets, each with `cores` cores of two threads, numbered as Linux does."""
    return [
        Cpu(thread * 2 * cores + core, core, core // cores * cores, core // cores, core // cores, 2)
        for thread in range(2)
        for core in range(2 * cores)
    ]


def power_off(node: LabNode) -> None:
    """Kills all the node's processes and empties /run, as a loss of power does."""
    for process in (node.init, node.containerd, node.kubelet, node.agent):
        process.stop()
    for entry in (node.root / "run").glob("*"):
        if entry.name != "nvidia":  # part of the simulated hardware
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
