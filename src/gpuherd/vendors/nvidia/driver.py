"""Finds NVIDIA's GPUs, their MIG devices and their NVLink groups."""

import re
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from gpuherd.apis.cdi import DeviceNode
from gpuherd.apis.gpuherd.faults import HealthReading
from gpuherd.apis.gpuherd.gpu import (
    NO_NVIDIA_DRIVER,
    DevicePluginIdentity,
    Gpu,
    Inventory,
    NvidiaExtras,
    gpu_name,
    not_offered,
)
from gpuherd.host import drm
from gpuherd.host.files import HostFiles
from gpuherd.host.pci import DISPLAY_CLASS, PciDevice
from gpuherd.util.backoff import Backoff
from gpuherd.util.subprocess import ChildError
from gpuherd.util.tasks import in_background
from gpuherd.vendors.nvidia import toolkit
from gpuherd.vendors.nvidia.driver_root import LIBRARY, NvidiaDriverRoot, NvidiaOptions
from gpuherd.vendors.nvidia.extra_devices import find_extras
from gpuherd.vendors.nvidia.fixes import fixes_for
from gpuherd.vendors.nvidia.nvml_report import MigDevice, NvmlGpu, NvmlReport
from gpuherd.vendors.nvidia.vgpu import vgpu_traits

_DRIVER = "nvidia"
_CAPABILITIES = "/proc/driver/nvidia/capabilities"
_UVM = "/dev/nvidia-uvm"
_SHARED_NODES = ("/dev/nvidiactl", _UVM, "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")
_REFRESH_SECONDS = 300.0
_REFRESH_WAIT = 3.0  # a slower refresh goes on in the background, since a pod may be waiting for the scan


class Nvidia:
    """Finds NVIDIA's GPUs through NVML, and caches the result between scans."""

    name = "nvidia"
    pci_vendor = "10de"

    def __init__(self, options: NvidiaOptions, cdi_dir: Path | None) -> None:
        self.pause = ""  # why NVML must not be loaded; empty if it may be
        self.driver: NvidiaDriverRoot | None = None  # as the last scan found it
        self.extras = NvidiaExtras()
        self._options = options
        self._cdi_dir = cdi_dir
        self._toolkit = toolkit.Toolkit(options.toolkit_dir)
        # Asking NVML costs a process and wakes every GPU, so its answer is cached until this fingerprint,
        # which is cheap to compute, changes.
        self.fingerprint: object = None
        self._expiry = 0.0
        self._answer = Inventory()
        self._refresh: Future[Inventory] | None = None
        self._retry = Backoff(first=5.0, limit=60.0)

    def find(self, files: HostFiles, devices: list[PciDevice]) -> list[Gpu]:
        """Returns the undivided cards and the MIG devices. Adds problems to `files.problems`.

        NVML is asked only if the fingerprint has changed or the cached answer has expired, and never while
        `pause` is set.
        """
        cards = [device for device in devices if device.base_class == DISPLAY_CLASS]
        files.problems += [card.driver_problem(_DRIVER) for card in cards if card.driver != _DRIVER]
        cards = [card for card in cards if card.driver == _DRIVER]
        if not cards and not files.exists("/dev/nvidiactl"):  # some sandboxes have GPUs but show no PCI bus
            self.driver, self.fingerprint, self._answer, self._refresh = None, None, Inventory(), None
            return []
        installed = NvidiaDriverRoot.find(files, self._options)
        # With nothing under the roots, the loader may still know NVML: NixOS, LD_LIBRARY_PATH.
        driver = installed or NvidiaDriverRoot(LIBRARY, timeout=self._options.timeout)
        self.extras = find_extras(files, driver)
        specs = toolkit.spec_files(files, self._cdi_dir)
        fingerprint = (cards, driver, self._toolkit.find_ctk(files), _file_fingerprint(files, driver, specs))
        ask = partial(self._ask, HostFiles(files.root), cards, driver, specs)
        if self.pause:
            self._expiry, self._refresh = 0.0, None
            if fingerprint != self.fingerprint:
                self._answer = Inventory(problems=(_no_driver(cards, f"the Node has {self.pause}"),))
        elif fingerprint != self.fingerprint:
            self._refresh = None
            self._retry.reset()
            self._keep(ask(Inventory()))
            self.driver, self.fingerprint = driver, fingerprint
        elif time.monotonic() >= self._expiry:
            if not self._refresh:
                # With no other sign of a change, one failed read is no reason to take GPUs away.
                self._refresh = in_background(partial(ask, self._answer))
                wait([self._refresh], _REFRESH_WAIT)
            if self._refresh.done():
                finished, self._refresh = self._refresh, None
                self._keep(finished.result())
        files.problems += self._answer.problems
        return list(self._answer.gpus)

    @property
    def undivided(self) -> tuple[Gpu, ...]:
        """The cards that have MIG on but no MIG device, as of the last scan."""
        return self._answer.undivided

    def health(self, card: HostFiles) -> HealthReading:
        """Returns an empty reading, since NVIDIA's cards do not report their health in sysfs."""
        return HealthReading(complete=True)  # NVML supplies the readings

    def _keep(self, answer: Inventory) -> None:
        """Caches an answer. An answer with problems expires early, after a backoff."""
        if not answer.problems:
            self._retry.reset()
        self._answer = answer
        self._expiry = time.monotonic() + (self._retry.next() if answer.problems else _REFRESH_SECONDS)

    def _ask(
        self,
        files: HostFiles,
        cards: list[PciDevice],
        driver: NvidiaDriverRoot,
        specs: list[Path],
        fallback: Inventory,
    ) -> Inventory:
        """Queries NVML and the toolkit. If NVML fails, returns `fallback` with that problem."""
        try:
            report = driver.read_nvml()
        except ChildError as error:
            missing = f"no {LIBRARY} under {' or '.join(self._options.roots)}"
            cause = str(error) if driver.library_folder else missing
            return replace(fallback, problems=(_no_driver(cards, cause),))
        files.problems += report.problems
        known = {gpu.address for gpu in report.gpus}
        files.problems += [
            f"{card.address}: NVML does not list it" for card in cards if card.address not in known
        ]
        discovered = list(self._gpus(files, driver, {card.address: card for card in cards}, report))
        empty = {gpu.uuid for gpu in report.gpus if gpu.mig_devices is not None and not gpu.mig_devices}
        gpus = self._toolkit.with_edits(
            files, driver, specs, [gpu for gpu in discovered if gpu.uuid not in empty]
        )
        gpus = [replace(gpu, problem=gpu.problem or gpu.spec_error) for gpu in gpus]
        files.problems += [not_offered(gpu) for gpu in gpus if gpu.problem]
        undivided = tuple(gpu for gpu in discovered if gpu.uuid in empty)
        return Inventory(gpus=tuple(gpus), problems=tuple(files.problems), undivided=undivided)

    def _gpus(
        self, files: HostFiles, driver: NvidiaDriverRoot, cards: dict[str, PciDevice], report: NvmlReport
    ) -> Iterator[Gpu]:
        groups = _link_groups(report.gpus)
        links = drm.by_path_links(files)
        shared = tuple(node for node in _SHARED_NODES if files.exists(driver.dev_root + node))
        for nvml_gpu in sorted(report.gpus, key=lambda gpu: gpu.address):
            card = cards.get(nvml_gpu.address) or PciDevice(
                nvml_gpu.address, "", nvml_gpu.pci_id, "0302", _DRIVER, None, None
            )
            nodes = (f"/dev/nvidia{nvml_gpu.minor}", *shared)
            gpu = replace(
                card.as_gpu(self.name, _DRIVER),
                product=nvml_gpu.name,
                driver_version=report.driver_version,
                uuid=nvml_gpu.uuid,
                serial=nvml_gpu.uuid,
                memory_bytes=nvml_gpu.memory_bytes,
                integrated=nvml_gpu.memory_bytes is None,
                device_nodes=nodes,
                node_sources=tuple(_under(driver.dev_root, path) for path in nodes),
                plugin=_plugin_names(nvml_gpu.uuid),
                traits=nvml_gpu.traits
                | (vgpu_traits(files, card.path) if card.path else {})
                | {"card.product": nvml_gpu.name, "card.memory": str(nvml_gpu.memory_bytes or "")},
                problem=_why_cuda_would_fail(files, driver, nvml_gpu),
            )
            if nvml_gpu.mig_devices is None:
                dri = drm.drm_nodes(files, card.path) if card.path else ()
                yield replace(
                    gpu,
                    link_group=groups.get(nvml_gpu.address),
                    device_nodes=gpu.device_nodes + dri,
                    by_path=drm.links_to(dri, links),
                )
            elif nvml_gpu.mig_devices:
                yield from (
                    _mig_gpu(files, driver, gpu, nvml_gpu.minor, device) for device in nvml_gpu.mig_devices
                )
            else:
                files.problems.append(f"{nvml_gpu.address}: MIG is on, and no MIG device has been made")
                yield gpu


def _no_driver(cards: list[PciDevice], cause: str) -> str:
    return f"{', '.join(card.address for card in cards) or 'NVIDIA'}: {NO_NVIDIA_DRIVER}: {cause}"


def _why_cuda_would_fail(files: HostFiles, driver: NvidiaDriverRoot, gpu: NvmlGpu) -> str | None:
    """Returns why CUDA could not start on the GPU, with the fix, or None.

    NVML works in both of these cases, so nothing else would show them before a pod has started.
    """
    if not files.exists(uvm := driver.dev_root + _UVM):
        return f"{uvm} is missing, so CUDA would fail; {fixes_for(files, driver).no_uvm}"
    if gpu.fabric_problem:
        return f"{gpu.fabric_problem}, so CUDA would fail; {fixes_for(files, driver).fabric_not_ready}"
    return None


def _under(dev_root: str, path: str) -> DeviceNode:
    return DeviceNode(path=path, host_path=dev_root + path if dev_root else None, permissions="rw")


def _mig_gpu(files: HostFiles, driver: NvidiaDriverRoot, parent: Gpu, minor: int, device: MigDevice) -> Gpu:
    minors = files.table("/proc/driver/nvidia-caps/mig-minors")
    instance = f"gpu{minor}/gi{device.gpu_instance}"
    capabilities = (f"{instance}/access", f"{instance}/ci{device.compute_instance}/access")
    nodes = tuple(_capability_node(files, driver, minors[name]) for name in capabilities if name in minors)
    profile = device.name.partition(" MIG ")[2]
    return replace(
        parent,
        name=gpu_name(parent.pci_address, f"mig-{device.gpu_instance}-{device.compute_instance}"),
        type="partition",
        product=device.name,
        profile=profile or None,
        uuid=device.uuid,
        memory_bytes=device.memory_bytes,
        device_nodes=parent.device_nodes + tuple(node.path for node in nodes),
        node_sources=parent.node_sources + nodes,
        plugin=_plugin_names(device.uuid, profile),
        traits=parent.traits | device.traits,
    )


def _capability_node(files: HostFiles, driver: NvidiaDriverRoot, minor: str) -> DeviceNode:
    """Returns the device node of a MIG capability, with its numbers if the runtime has to create it.

    The driver makes such a node only in the /dev of the process that first uses it, so it may not exist.
    """
    path = f"/dev/nvidia-caps/nvidia-cap{minor}"
    if not files.exists(driver.dev_root + path) and minor.isdecimal():
        devices = files.text("/proc/devices") or ""
        if major := re.search(r"^ *([0-9]+) nvidia-caps$", devices, re.MULTILINE):
            return DeviceNode(path=path, permissions="rw", type="c", major=int(major[1]), minor=int(minor))
    return _under(driver.dev_root, path)


def _plugin_names(uuid: str, profile: str = "") -> DevicePluginIdentity:
    return DevicePluginIdentity(
        resource="nvidia.com/gpu",
        device_id=uuid,
        profile_resource=profile and f"nvidia.com/mig-{profile.replace('+', '.')}",
        shared_suffix=".shared",
        variable="NVIDIA_VISIBLE_DEVICES",
    )


def _link_groups(gpus: tuple[NvmlGpu, ...]) -> dict[str, str]:
    """Returns each linked GPU's NVLink group, by PCI address. A group is named after its lowest address."""
    islands: list[set[str]] = []
    for gpu in gpus:
        joined = {gpu.address, *gpu.peers}
        apart = [island for island in islands if not island & joined]
        islands = [*apart, joined.union(*(island for island in islands if island & joined))]
    groups = [island & {gpu.address for gpu in gpus} for island in islands]
    return {address: f"nvlink-{min(group)}" for group in groups if len(group) > 1 for address in group}


def _file_fingerprint(files: HostFiles, driver: NvidiaDriverRoot, specs: list[Path]) -> list[object]:
    """Returns values that change when the driver is reloaded, MIG is rearranged or a spec is rewritten."""
    fingerprint: list[object] = [
        files.text("/proc/driver/nvidia/version"),
        files.names(f"{driver.dev_root}/dev", "nvidia.*"),
    ]
    for gpu in files.names(_CAPABILITIES, r"gpu\d+"):
        folder = f"{_CAPABILITIES}/{gpu}/mig"
        fingerprint += [
            (gpu, name, files.names(f"{folder}/{name}")) for name in files.names(folder, r"gi\d+")
        ]
    for path in [*specs, Path(driver.library)]:
        try:
            fingerprint.append((path, path.stat().st_ctime_ns))
        except OSError:
            fingerprint.append((path, None))
    return fingerprint
