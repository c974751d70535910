"""NVIDIA's container toolkit, whose CDI specs know which libraries and hooks a container needs.

gpuherd copies a GPU's entry into each claim's own CDI file. It never writes under the toolkit's
kind, where a second definition of a name would make the runtime refuse both.
"""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuherd.host.drm import drm_nodes
from gpuherd.host.files import HostFiles
from gpuherd.host.nvidia_driver import Driver
from gpuherd.model.cdi import CdiSpec, Edits, merged
from gpuherd.model.gpu import NO_CDI_SPEC, Gpu
from gpuherd.support.child import ChildError, output_of
from gpuherd.support.documents import MAX_BYTES, parse_documents

_KIND = "nvidia.com/gpu"
_TIMEOUT = 20.0
# In gpu-operator's folder, the plain name may be a wrapper that works only at the node's own root.
_PROGRAMS = (
    "/usr/local/nvidia/toolkit/nvidia-ctk.real",
    "/usr/local/nvidia/toolkit/nvidia-ctk",
    "/usr/bin/nvidia-ctk",
    "/usr/local/bin/nvidia-ctk",
)
_VERSIONED_LIBRARY = re.compile(r"/lib(?:cuda|nvidia-ml)\.so\.(\d+\.[\d.]+)$")
_VITAL_NODE = re.compile(r"/dev/nvidia(\d+|ctl|-uvm|-caps/nvidia-cap\d+)")


def spec_files(files: HostFiles, cdi_dir: Path | None) -> list[Path]:
    """The files that may hold the toolkit's specs, in the runtime's order of precedence."""
    folders = (cdi_dir or files.local("/var/run/cdi"), files.local("/etc/cdi"))
    found = (path for folder in folders for path in sorted(folder.glob("*nvidia*")))
    return [path for path in found if path.suffix in (".json", ".yaml")]


class Toolkit:
    def __init__(self) -> None:
        # By UUID. Kept while it is current, so that a later failure of nvidia-ctk takes no GPU away.
        self._generated: dict[str | None, Edits] = {}

    def with_edits(self, files: HostFiles, driver: Driver, paths: list[Path], gpus: list[Gpu]) -> list[Gpu]:
        """Give each GPU its edits from a current spec, or else the reason why there is none."""
        saved = list(_read_specs(files, paths))

        def edits_for(gpu: Gpu) -> Edits | None:
            candidates = (*_entries(saved, gpu), self._generated.get(gpu.uuid))
            return next((edits for edits in candidates if edits and _is_current(files, edits, gpu)), None)

        lacking = [gpu for gpu in gpus if not edits_for(gpu)]
        failure = lacking and self._generate(files, driver, lacking)
        return [
            replace(gpu, toolkit_edits=edits)
            if (edits := edits_for(gpu))
            else replace(gpu, problem=f"{NO_CDI_SPEC}, and {failure}")
            for gpu in gpus
        ]

    def _generate(self, files: HostFiles, driver: Driver, gpus: list[Gpu]) -> str:
        """Run nvidia-ctk, and say why a GPU may still be without a spec afterwards."""
        failure = "nvidia-ctk made none that matches it"
        deadline = time.monotonic() + _TIMEOUT
        specs: list[CdiSpec] = []
        try:
            specs = _run_ctk(files, driver)
        except ChildError as error:
            # Its log lines carry the time, which would make the same failure look new at each try.
            failure = re.sub(r'time=".*? msg="(.*?)"?$', r"\1", str(error))
            # It stops at the first GPU that it cannot read. Newer versions can be given just one.
            for gpu in gpus:
                with suppress(ChildError):
                    if time.monotonic() < deadline:
                        specs += _run_ctk(files, driver, f"--device-id={gpu.uuid}")
        self._generated |= {gpu.uuid: edits for gpu in gpus for edits in _entries(specs, gpu)}
        return failure


def _read_specs(files: HostFiles, paths: list[Path]) -> Iterator[CdiSpec]:
    for path in paths:
        try:
            with path.open("rb") as file:
                yield from _parse(file.read(MAX_BYTES + 1))
        except (OSError, ValueError) as error:
            files.problems.append(f"{files.on_node(str(path))}: not a usable CDI spec: {error}")


def _parse(content: bytes) -> list[CdiSpec]:
    specs = msgspec.convert(parse_documents(content), list[CdiSpec])
    return [spec for spec in specs if spec.kind == _KIND]


def _entries(specs: list[CdiSpec], gpu: Gpu) -> list[Edits]:
    return [
        merged([spec.container_edits, device.container_edits])
        for spec in specs
        for device in spec.devices
        if device.name == gpu.uuid
    ]


def _is_current(files: HostFiles, edits: Edits, gpu: Gpu) -> bool:
    """A spec goes stale with a driver upgrade, a MIG change, or a boot that renumbers the GPUs."""
    versions = {found[1] for mount in edits.mounts if (found := _VERSIONED_LIBRARY.search(mount.host_path))}
    named = {node.path for node in edits.device_nodes}
    own_dri = drm_nodes(files, f"/sys/bus/pci/devices/{gpu.pci_address}")
    needed = [mount.host_path for mount in edits.mounts]
    needed += [node.host_path or node.path for node in edits.device_nodes]
    return (
        versions <= {gpu.driver_version}
        and set(filter(_VITAL_NODE.fullmatch, named)) == set(filter(_VITAL_NODE.fullmatch, gpu.device_nodes))
        and all(path in own_dri for path in named if path.startswith("/dev/dri/"))
        and all(files.exists(path) for path in needed)
    )


def _run_ctk(files: HostFiles, driver: Driver, *flags: str) -> list[CdiSpec]:
    program = next((path for path in _PROGRAMS if files.exists(path)), None)
    if not program:
        raise ChildError("nvidia-ctk is not installed on the node")
    hook = f"{program.rpartition('/')[0]}/nvidia-cdi-hook"
    dev_root = driver.root if files.exists(f"{driver.root}/dev/nvidiactl") else "/"
    command = [
        str(files.local(program)),
        "cdi",
        "generate",
        "--format=json",
        "--device-name-strategy=uuid",
        f"--driver-root={files.local(driver.root)}",
        f"--dev-root={files.local(dev_root)}",
        f"--nvidia-ctk-path={hook if files.exists(hook) else program.removesuffix('.real')}",
        *flags,
    ]
    output = output_of("nvidia-ctk", command, _TIMEOUT, {"LD_PRELOAD": driver.library})
    try:
        specs = _parse(output)
    except ValueError as error:
        raise ChildError(f"nvidia-ctk printed no usable one: {error}") from error
    return [
        replace(
            spec,
            container_edits=_on_node(files, spec.container_edits),
            devices=tuple(
                replace(device, container_edits=_on_node(files, device.container_edits))
                for device in spec.devices
            ),
        )
        for spec in specs
    ]


def _on_node(files: HostFiles, edits: Edits) -> Edits:
    """nvidia-ctk saw the node through our root; the runtime needs the node's own paths."""
    return replace(
        edits,
        mounts=tuple(replace(mount, host_path=files.on_node(mount.host_path)) for mount in edits.mounts),
        device_nodes=tuple(
            replace(node, host_path=node.host_path and files.on_node(node.host_path))
            for node in edits.device_nodes
        ),
    )
