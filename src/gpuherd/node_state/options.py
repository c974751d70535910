"""The agent's flags."""

from dataclasses import dataclass
from pathlib import Path

from gpuherd.util.probes import Address
from gpuherd.vendors.driver import DriverOptions


@dataclass(frozen=True)
class AgentOptions:
    node_name: str
    root: Path
    kubelet_dir: Path
    device_plugin_dir: Path
    kubelet_cert: str | None
    cdi_dir: Path
    runtime_socket: str | None
    nvidia_driver_root: str | None
    nvidia_toolkit_dir: str | None
    nvidia_timeout: float
    scan_interval: float
    usage_interval: float
    dcgm_names: bool
    labels: bool
    worker_settings: str | None
    performance_profiles: bool
    kubelet_config_dir: str | None
    kubelet_unit: str
    kubelet_restart_command: str | None
    kubelet_timeout: int
    nri_socket: str
    take_over: bool
    observe_only: bool
    health_address: Address | None

    @property
    def driver_options(self) -> dict[str, DriverOptions]:
        """The flags that are for one vendor's driver, by vendor."""
        return {
            "nvidia": DriverOptions(self.nvidia_driver_root, self.nvidia_toolkit_dir, self.nvidia_timeout)
        }
