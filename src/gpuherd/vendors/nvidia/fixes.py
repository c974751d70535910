"""Advice for when CUDA could not start on a GPU. The advice depends on how the driver was installed."""

from typing import NamedTuple

from gpuherd.apis.external.gpu_operator import GKE_ROOT
from gpuherd.host.files import HostFiles
from gpuherd.vendors.nvidia.driver_root import NvidiaDriverRoot


class DriverFixes(NamedTuple):
    """The advice for each cause, as text for the end of a problem's message."""

    no_uvm: str
    no_toolkit: str
    toolkit_fails: str
    fabric_not_ready: str


_ON_HOST = DriverFixes(
    no_uvm="run `nvidia-ctk system create-device-nodes --control-devices --load-kernel-modules` on the node, "
    "now and at each boot",
    no_toolkit="install the package nvidia-container-toolkit, or set the chart's nvidiaToolkitDir",
    toolkit_fails="see what `nvidia-ctk cdi generate` says on the node, and upgrade nvidia-container-toolkit",
    fabric_not_ready="install the fabric manager of the driver's version, "
    "and run `systemctl enable --now nvidia-fabricmanager`",
)
_UNDER_OPERATOR = DriverFixes(
    no_uvm="delete the node's nvidia-operator-validator pod, whose successor makes it",
    no_toolkit="set gpu-operator's toolkit.enabled, or give its toolkit.installDir as nvidiaToolkitDir",
    toolkit_fails="see the log of the node's nvidia-container-toolkit-daemonset pod, or upgrade the operator",
    fabric_not_ready="see the log of the node's nvidia-driver-daemonset pod, which runs the fabric manager",
)
_ON_GKE = DriverFixes(
    no_uvm="delete the node's driver installer pod in kube-system, whose successor makes it",
    no_toolkit=f"install gpu-operator's toolkit with toolkit.installDir={GKE_ROOT} and driver.enabled=false",
    toolkit_fails=_UNDER_OPERATOR.toolkit_fails,
    fabric_not_ready="wait a few minutes, and recreate the node if that does not help",
)
_ON_TALOS = DriverFixes(
    no_uvm="add nvidia_uvm to machine.kernel.modules in the node's machine configuration",
    no_toolkit="add the system extension nvidia-container-toolkit for the driver to the node's image",
    toolkit_fails="use the system extensions that were built for the node's version of Talos",
    fabric_not_ready="add the system extension nvidia-fabricmanager for the driver to the node's image",
)


def fixes_for(files: HostFiles, driver: NvidiaDriverRoot) -> DriverFixes:
    """Returns the advice that suits the driver's installation: gpu-operator, Talos, GKE or the host."""
    if driver.dev_root:
        return _UNDER_OPERATOR
    if files.table("/etc/os-release", "=").get("ID") == "talos":
        return _ON_TALOS
    fixes = _ON_GKE if driver.root == GKE_ROOT else _ON_HOST
    if modprobe := driver.program(files, "nvidia-modprobe"):
        return fixes._replace(no_uvm=f"run `{modprobe} -u -c=0` on the node, now and at each boot")
    return fixes
