"""NVIDIA GPUs, their MIG devices and their NVLink groups."""

import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from gpuherd.host import drm, nvidia_toolkit
from gpuherd.host.files import HostFiles
from gpuherd.host.nvidia_driver import DEFAULT_ROOTS, LIBRARY, Driver
from gpuherd.host.nvml_report import MigDevice, NvmlGpu, NvmlReport
from gpuherd.host.pci import DISPLAY_CLASS, PciDevice
from gpuherd.model.faults import Reading
from gpuherd.model.gpu import NO_NVIDIA_DRIVER, Gpu, Inventory, PluginNames, gpu_name
from gpuherd.support.backoff import Backoff
from gpuherd.support.child import ChildError

_DRIVER = "nvidia"
_CAPABILITIES = "/proc/driver/nvidia/capabilities"
_SHARED_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")
_REFRESH_SECONDS = 300.0
# With nothing under the roots, the loader may still know NVML: NixOS, LD_LIBRARY_PATH.
_ON_LOADER_PATH = Driver("", LIBRARY)


class Nvidia:
    name = "nvidia"
    pci_vendor = "10de"

    def __init__(self, driver_root: str | None, cdi_dir: Path | None) -> None:
        self.pause = ""  # why NVML must be left alone
        self.driver: Driver | None = None  # as the last scan found it
        self._roots = (driver_root,) if driver_root else DEFAULT_ROOTS
        self._cdi_dir = cdi_dir
        self._toolkit = nvidia_toolkit.Toolkit()
        # Asking NVML costs a process and wakes every GPU, so its answer stands until cheap signs change.
        self.signs: object = None
        self._expiry = 0.0
        self._answer = Inventory()
        self._retry = Backoff(first=5.0, limit=60.0)

    def find(self, files: HostFiles, devices: list[PciDevice]) -> list[Gpu]:
        cards = [device for device in devices if device.base_class == DISPLAY_CLASS]
        files.problems += [card.driver_problem(_DRIVER) for card in cards if card.driver != _DRIVER]
        cards = [card for card in cards if card.driver == _DRIVER]
        if not cards and not files.exists("/dev/nvidiactl"):  # some sandboxes have GPUs but show no PCI bus
            self.driver, self.signs, self._answer = None, None, Inventory()
            return []
        driver = Driver.find(files, self._roots)
        specs = nvidia_toolkit.spec_files(files, self._cdi_dir)
        signs = (cards, driver, _file_signs(files, driver, specs))
        which = ", ".join(card.address for card in cards) or "NVIDIA"
        if self.pause:
            self._expiry = 0.0
            if signs != self.signs:
                self._answer = Inventory(
                    problems=(f"{which}: {NO_NVIDIA_DRIVER}: the Node has {self.pause}",)
                )
        elif signs != self.signs or time.monotonic() >= self._expiry:
            try:
                self._answer = self._ask(HostFiles(files.root), cards, driver or _ON_LOADER_PATH, specs)
            except ChildError as error:
                cause = error if driver else f"no {LIBRARY} under {' or '.join(self._roots)}"
                # With no other sign of a change, one failed read is no reason to take GPUs away.
                kept = self._answer if signs == self.signs else Inventory()
                self._answer = replace(kept, problems=(f"{which}: {NO_NVIDIA_DRIVER}: {cause}",))
            if signs != self.signs or not self._answer.problems:
                self._retry.reset()
            self.driver, self.signs = driver or _ON_LOADER_PATH, signs
            self._expiry = time.monotonic() + (
                self._retry.next() if self._answer.problems else _REFRESH_SECONDS
            )
        files.problems += self._answer.problems
        return list(self._answer.gpus)

    @property
    def undivided(self) -> tuple[Gpu, ...]:
        return self._answer.undivided

    def health(self, card: HostFiles) -> Reading:
        return Reading(complete=True)  # all of it comes through NVML

    def _ask(self, files: HostFiles, cards: list[PciDevice], driver: Driver, specs: list[Path]) -> Inventory:
        report = driver.read_nvml()
        if report.gpus and not files.exists("/dev/nvidia-uvm"):
            files.problems.append(
                "/dev/nvidia-uvm is missing, so CUDA will fail; run `nvidia-modprobe -u -c=0`"
            )
        files.problems += report.problems
        known = {gpu.address for gpu in report.gpus}
        files.problems += [
            f"{card.address}: NVML does not list it" for card in cards if card.address not in known
        ]
        found = list(self._gpus(files, {card.address: card for card in cards}, report))
        empty = {gpu.uuid for gpu in report.gpus if gpu.mig_devices is not None and not gpu.mig_devices}
        undivided = tuple(gpu for gpu in found if gpu.uuid in empty)
        gpus = self._toolkit.with_edits(files, driver, specs, [gpu for gpu in found if gpu.uuid not in empty])
        files.problems += [f"{gpu.name}: not offered: {gpu.problem}" for gpu in gpus if gpu.problem]
        return Inventory(gpus=tuple(gpus), problems=tuple(files.problems), undivided=undivided)

    def _gpus(self, files: HostFiles, cards: dict[str, PciDevice], report: NvmlReport) -> Iterator[Gpu]:
        groups = _link_groups(report.gpus)
        links = drm.by_path_links(files)
        shared = tuple(node for node in _SHARED_NODES if files.exists(node))
        for found in sorted(report.gpus, key=lambda found: found.address):
            card = cards.get(found.address) or PciDevice(
                found.address, "", found.pci_id, "0302", _DRIVER, None, None
            )
            gpu = replace(
                card.as_gpu(self.name, _DRIVER),
                product=found.name,
                driver_version=report.driver_version,
                uuid=found.uuid,
                serial=found.uuid,
                memory_bytes=found.memory_bytes,
                integrated=found.memory_bytes is None,
                device_nodes=(f"/dev/nvidia{found.minor}", *shared),
                plugin=_plugin_names(found.uuid),
                traits=found.traits
                | {"card.product": found.name, "card.memory": str(found.memory_bytes or "")},
            )
            if found.mig_devices is None:
                dri = drm.drm_nodes(files, card.path) if card.path else ()
                yield replace(
                    gpu,
                    link_group=groups.get(found.address),
                    device_nodes=gpu.device_nodes + dri,
                    by_path=drm.links_to(dri, links),
                )
            elif found.mig_devices:
                yield from (_mig_gpu(files, gpu, found.minor, device) for device in found.mig_devices)
            else:
                files.problems.append(f"{found.address}: MIG is on, and no MIG device has been made")
                yield gpu


def _mig_gpu(files: HostFiles, parent: Gpu, minor: int, device: MigDevice) -> Gpu:
    minors = files.table("/proc/driver/nvidia-caps/mig-minors")
    instance = f"gpu{minor}/gi{device.gpu_instance}"
    capabilities = (f"{instance}/access", f"{instance}/ci{device.compute_instance}/access")
    nodes = tuple(f"/dev/nvidia-caps/nvidia-cap{minors[name]}" for name in capabilities if name in minors)
    profile = device.name.partition(" MIG ")[2]
    return replace(
        parent,
        name=gpu_name(parent.pci_address, f"mig-{device.gpu_instance}-{device.compute_instance}"),
        type="partition",
        product=device.name,
        profile=profile or None,
        uuid=device.uuid,
        memory_bytes=device.memory_bytes,
        device_nodes=parent.device_nodes + nodes,
        plugin=_plugin_names(device.uuid, profile),
        traits=parent.traits | device.traits,
    )


def _plugin_names(uuid: str, profile: str = "") -> PluginNames:
    return PluginNames(
        resource="nvidia.com/gpu",
        device_id=uuid,
        profile_resource=profile and f"nvidia.com/mig-{profile.replace('+', '.')}",
        shared_suffix=".shared",
        variable="NVIDIA_VISIBLE_DEVICES",
    )


def _link_groups(gpus: tuple[NvmlGpu, ...]) -> dict[str, str]:
    """Name each set of GPUs that reach one another over NVLink after its lowest address."""
    islands: list[set[str]] = []
    for gpu in gpus:
        joined = {gpu.address, *gpu.peers}
        apart = [island for island in islands if not island & joined]
        islands = [*apart, joined.union(*(island for island in islands if island & joined))]
    groups = [island & {gpu.address for gpu in gpus} for island in islands]
    return {address: f"nvlink-{min(group)}" for group in groups if len(group) > 1 for address in group}


def _file_signs(files: HostFiles, driver: Driver | None, specs: list[Path]) -> list[object]:
    """What changes when the driver is reloaded, MIG is rearranged or a spec is rewritten."""
    signs: list[object] = [files.text("/proc/driver/nvidia/version"), files.names("/dev", "nvidia.*")]
    for gpu in files.names(_CAPABILITIES, r"gpu\d+"):
        folder = f"{_CAPABILITIES}/{gpu}/mig"
        signs += [(gpu, name, files.names(f"{folder}/{name}")) for name in files.names(folder, r"gi\d+")]
    for path in [*specs, *([Path(driver.library)] if driver else [])]:
        try:
            signs.append((path, path.stat().st_ctime_ns))
        except OSError:
            signs.append((path, None))
    return signs
