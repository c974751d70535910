"""Takes from NVIDIA's container toolkit the CDI edits, such as libraries and hooks, that a GPU needs.

gpuherd copies a GPU's entry into each claim's own CDI file. It never writes under the toolkit's kind, where a
second definition of a name would make the runtime refuse both.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from gpuherd.apis.cdi import CdiSpec, ContainerEdits, merge_edits
from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.apis.gpuherd.problems import Problem
from gpuherd.host.drm import drm_nodes
from gpuherd.host.files import HostFiles
from gpuherd.util.documents import MAX_BYTES
from gpuherd.util.subprocess import ChildError
from gpuherd.vendors.nvidia.ctk import NvidiaCtk, parse_specs
from gpuherd.vendors.nvidia.driver_root import NvidiaDriverRoot
from gpuherd.vendors.nvidia.fixes import fixes_for

_KIND = "nvidia.com/gpu"
_VERSIONED_LIBRARY = re.compile(r"/lib(?:cuda|nvidia-ml)\.so\.(\d+\.[\d.]+)$")
_VITAL_NODE = re.compile(r"/dev/nvidia(\d+|ctl|-uvm|-caps/nvidia-cap\d+)")


def spec_files(files: HostFiles, cdi_dir: Path | None) -> list[Path]:
    """Returns the files that may hold the toolkit's specs, in the runtime's order of precedence."""
    folders = (cdi_dir or files.local("/var/run/cdi"), files.local("/etc/cdi"))
    paths = (path for folder in folders for path in sorted(folder.glob("*nvidia*")))
    return [path for path in paths if path.suffix in (".json", ".yaml")]


class Toolkit:
    """Supplies GPUs' container edits from the toolkit's saved specs, or else by running nvidia-ctk."""

    def __init__(self, toolkit_dir: str | None) -> None:
        self._toolkit_dir = toolkit_dir
        # Generated edits, by UUID. They are used for as long as they are current, so that a later failure of
        # nvidia-ctk takes no GPU away.
        self._generated: dict[str | None, ContainerEdits] = {}
        self._driver_only: ContainerEdits | None = None  # the last resort of `_generate_for_readable`

    def find_ctk(self, files: HostFiles) -> NvidiaCtk | None:
        return NvidiaCtk.find(files, self._toolkit_dir)

    def with_edits(
        self,
        files: HostFiles,
        driver: NvidiaDriverRoot,
        paths: list[Path],
        gpus: list[Gpu],
        *,
        some_unreadable: bool,
    ) -> Iterator[tuple[Gpu, Problem | None]]:
        """Yields each GPU with `toolkit_edits` from a current spec, or else with why it has none.

        `some_unreadable` says that NVML could not read some other GPU of the node.
        """
        saved = list(_read_specs(files, paths))

        def from_spec(gpu: Gpu) -> ContainerEdits | None:
            return _first_current(files, gpu, *_entries(saved, gpu), self._generated.get(gpu.uuid))

        lacking = [gpu for gpu in gpus if not from_spec(gpu)]
        cause, fix = self._generate(files, driver, lacking, some_unreadable) if lacking else ("", "")
        for gpu in gpus:
            last_resort = self._driver_only and merge_edits(
                [self._driver_only, ContainerEdits(device_nodes=gpu.nodes)]
            )
            if edits := from_spec(gpu) or _first_current(files, gpu, last_resort):
                yield replace(gpu, toolkit_edits=edits), None
            else:
                yield gpu, Problem(gpu.name, f"it has no current CDI spec, and {cause}", fix, "NotOffered")

    def _generate(
        self, files: HostFiles, driver: NvidiaDriverRoot, gpus: list[Gpu], some_unreadable: bool
    ) -> tuple[str, str]:
        """Runs nvidia-ctk. Returns the cause and the fix to report for any GPU that still has no spec."""
        fixes = fixes_for(files, driver)
        if not (ctk := self.find_ctk(files)):
            where = f"in {self._toolkit_dir}" if self._toolkit_dir else "on the node"
            return f"nvidia-ctk is not installed {where}", fixes.no_toolkit
        try:
            self._keep(ctk.generate(files, driver), gpus)
        except ChildError as error:
            with suppress(ChildError):
                if readable := gpus if some_unreadable else _survivors_of_a_new_failure(driver, gpus):
                    self._generate_for_readable(files, driver, ctk, readable)
            return str(error), fixes.toolkit_fails
        return "nvidia-ctk made none that matches it", fixes.toolkit_fails

    def _generate_for_readable(
        self, files: HostFiles, driver: NvidiaDriverRoot, ctk: NvidiaCtk, readable: list[Gpu]
    ) -> None:
        """Generates specs for only the readable GPUs, since nvidia-ctk stops at the first unreadable GPU.

        From 1.19, nvidia-ctk accepts a list of GPUs. In earlier versions, only its mode for management
        containers asks NVML for no GPU. That mode gives the driver's libraries, and gpuherd adds the device
        nodes itself. Raises ChildError if both ways fail.
        """
        try:
            self._keep(
                ctk.generate(files, driver, *(f"--device-id={gpu.uuid}" for gpu in readable)), readable
            )
        except ChildError:
            for spec in ctk.generate(files, driver, "--mode=management"):
                self._driver_only = spec.container_edits

    def _keep(self, specs: list[CdiSpec], gpus: list[Gpu]) -> None:
        self._generated |= {gpu.uuid: edits for gpu in gpus for edits in _entries(specs, gpu)}


def _survivors_of_a_new_failure(driver: NvidiaDriverRoot, gpus: list[Gpu]) -> list[Gpu]:
    """Asks NVML again. If a card has failed since discovery read it, returns those of `gpus` that have not.

    Otherwise returns none, since nvidia-ctk has then failed for another reason. Raises ChildError.
    """
    report = driver.read_nvml()
    readable = {gpu.address for gpu in report.gpus}
    return [gpu for gpu in gpus if gpu.pci_address in readable] if report.problems else []


def _read_specs(files: HostFiles, paths: list[Path]) -> Iterator[CdiSpec]:
    for path in paths:
        try:
            with path.open("rb") as file:
                yield from parse_specs(file.read(MAX_BYTES + 1))
        except (OSError, ValueError) as error:
            files.report(files.on_node(str(path)), f"not a usable CDI spec: {error}")


def _entries(specs: list[CdiSpec], gpu: Gpu) -> list[ContainerEdits]:
    return [
        merge_edits([spec.container_edits, device.container_edits])
        for spec in specs
        for device in spec.devices
        if spec.kind == _KIND and device.name == gpu.uuid
    ]


def _first_current(files: HostFiles, gpu: Gpu, *candidates: ContainerEdits | None) -> ContainerEdits | None:
    # nvidia-ctk leaves out a MIG capability whose node is missing. The runtime makes it from its numbers.
    to_be_made = ContainerEdits(device_nodes=tuple(node for node in gpu.nodes if node.major))
    for candidate in filter(None, candidates):
        if _is_current(files, edits := merge_edits([_without_numbers(candidate), to_be_made]), gpu):
            return edits
    return None


def _without_numbers(edits: ContainerEdits) -> ContainerEdits:
    """Removes the device nodes' types and numbers, so that the runtime looks each node up.

    The major number of nvidia-uvm can change at a boot.
    """
    nodes = tuple(replace(node, type=None, major=None, minor=None) for node in edits.device_nodes)
    return replace(edits, device_nodes=nodes)


def _is_current(files: HostFiles, edits: ContainerEdits, gpu: Gpu) -> bool:
    """Returns whether the edits still match the GPU and the node's files.

    A spec goes stale with a driver upgrade, a MIG change, or a boot that renumbers the GPUs.
    """
    versions = {match[1] for mount in edits.mounts if (match := _VERSIONED_LIBRARY.search(mount.host_path))}
    named = {node.path for node in edits.device_nodes}
    own_dri = drm_nodes(files, f"/sys/bus/pci/devices/{gpu.pci_address}")
    needed = [mount.host_path for mount in edits.mounts]
    needed += [node.host_path or node.path for node in edits.device_nodes if not node.major]
    return (
        versions <= {gpu.driver_version}
        and set(filter(_VITAL_NODE.fullmatch, named)) == set(filter(_VITAL_NODE.fullmatch, gpu.device_nodes))
        and all(path in own_dri for path in named if path.startswith("/dev/dri/"))
        and all(files.exists(path) for path in needed)
    )
