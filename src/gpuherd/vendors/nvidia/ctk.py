"""Runs the node's nvidia-ctk, and rewrites the paths in its CDI specs so that they are valid on the node.

The program runs in the agent's container and sees the node through a mount. So the paths that it prints begin
with that mount's, and it cannot follow the node's absolute links.
"""

import re
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from gpuherd.apis.cdi import CdiSpec, ContainerEdits, Hook, Mount
from gpuherd.apis.external.gpu_operator import GKE_ROOT
from gpuherd.host.files import HostFiles
from gpuherd.util.documents import parse_documents
from gpuherd.util.subprocess import ChildError, run_child
from gpuherd.vendors.nvidia.driver_root import USUAL_LIBRARY_FOLDERS, NvidiaDriverRoot

_FOLDERS = ("/usr/local/nvidia/toolkit", f"{GKE_ROOT}/toolkit", "/usr/bin", "/usr/local/bin")
# Under gpu-operator and on Talos the plain names are wrappers, which work only at the node's own root.
_NAMES = ("nvidia-ctk.real", "nvidia-ctk")
_HOOK_NAMES = ("nvidia-cdi-hook.real", "nvidia-cdi-hook", "nvidia-ctk")
_DRIVER_PROGRAMS = (
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
)
_MOUNT_OPTIONS = ("ro", "nosuid", "nodev", "bind")
_LONGEST_COMPLAINT = 180  # so that the fix still fits into a status message


@dataclass(frozen=True)
class NvidiaCtk:
    """An installation of nvidia-ctk. Both paths are as the node sees them."""

    program: str
    hook: str  # the program that the container runtime runs for each container

    @classmethod
    def find(cls, files: HostFiles, toolkit_dir: str | None) -> "NvidiaCtk | None":
        """Looks for nvidia-ctk and its hook in `toolkit_dir` if that is set, or else in the usual folders."""
        folders: tuple[str, ...] = _FOLDERS
        if toolkit_dir:  # gpu-operator puts the programs into the folder `toolkit` of its toolkit.installDir
            folders = toolkit_dir.rstrip("/"), f"{toolkit_dir.rstrip('/')}/toolkit"
        for folder in folders:
            programs = [path for name in _NAMES if files.exists(path := f"{folder}/{name}")]
            hooks = [path for name in _HOOK_NAMES if files.exists(path := f"{folder}/{name}")]
            if programs and hooks:
                return cls(programs[0], hooks[0])
        return None

    def generate(self, files: HostFiles, driver: NvidiaDriverRoot, *flags: str) -> list[CdiSpec]:
        """Runs `nvidia-ctk cdi generate`, and returns its specs with the node's paths. Raises ChildError."""
        command = [
            str(files.local(self.program)),
            "cdi",
            "generate",
            "--format=json",
            "--device-name-strategy=uuid",
            f"--driver-root={files.local(driver.root)}",
            f"--nvidia-ctk-path={self.hook}",
            *flags,
        ]
        if driver.dev_root != driver.root:  # only then, because versions before 1.15 refuse the flag
            command.append(f"--dev-root={files.local(driver.dev_root)}")
        if driver.library_folder not in ("", *USUAL_LIBRARY_FOLDERS):
            # With this flag nvidia-ctk searches nowhere else, yet Debian's graphics libraries are not beside
            # NVML.
            for folder in (driver.library_folder, *USUAL_LIBRARY_FOLDERS):
                command.append(f"--library-search-path={files.local(driver.root + folder)}")
        try:
            output = run_child("nvidia-ctk", command, driver.timeout, {"LD_PRELOAD": driver.library})
        except ChildError as error:
            raise ChildError(_without_noise(str(error))) from error
        try:
            specs = parse_specs(output)
        except ValueError as error:
            raise ChildError(f"nvidia-ctk printed no usable one: {error}") from error
        return [_for_node(files, driver, spec) for spec in specs]


def parse_specs(content: bytes) -> list[CdiSpec]:
    return msgspec.convert(parse_documents(content), list[CdiSpec])


def _without_noise(error: str) -> str:
    """Shortens an error of nvidia-ctk, and removes the time and the name of the temporary file.

    Those two would make the same failure look new at each try.
    """
    error = re.sub(r'time=".*? msg="(.*?)"?$', r"\1", error)
    error = re.sub(r"nvcdi-\d+", "nvcdi-*", error)
    if len(error) <= _LONGEST_COMPLAINT:
        return error
    # Go wraps an error at each level, so the cause is at the end.
    return f"nvidia-ctk failed: ...{error[-_LONGEST_COMPLAINT + 22 :]}"


def _for_node(files: HostFiles, driver: NvidiaDriverRoot, spec: CdiSpec) -> CdiSpec:
    common = _with_node_paths(files, driver, spec.container_edits)
    devices = tuple(
        replace(device, container_edits=_with_node_paths(files, driver, device.container_edits))
        for device in spec.devices
    )
    return replace(spec, container_edits=_with_driver_programs(files, driver, common), devices=devices)


def _with_node_paths(files: HostFiles, driver: NvidiaDriverRoot, edits: ContainerEdits) -> ContainerEdits:
    return replace(
        edits,
        mounts=tuple(replace(mount, host_path=files.on_node(mount.host_path)) for mount in edits.mounts),
        device_nodes=tuple(
            replace(node, host_path=node.host_path and files.on_node(node.host_path))
            for node in edits.device_nodes
        ),
        hooks=tuple(_with_container_paths(files, driver, hook) for hook in edits.hooks),
    )


def _with_container_paths(files: HostFiles, driver: NvidiaDriverRoot, hook: Hook) -> Hook:
    """Removes the driver's root from the paths in a hook's arguments.

    A hook works inside the container, yet nvidia-ctk begins some of its paths with the root that it was
    given. The paths are plain arguments, or either half of a `TARGET::LINK`.
    """
    roots = [str(files.local(root)).rstrip("/") for root in (driver.root, driver.dev_root)]

    def in_container(path: str) -> str:
        for root in roots:
            if root and path.startswith(f"{root}/"):
                return path.removeprefix(root)
        return path

    arguments = ("::".join(map(in_container, argument.split("::"))) for argument in hook.args)
    return replace(hook, args=tuple(arguments))


def _with_driver_programs(
    files: HostFiles, driver: NvidiaDriverRoot, edits: ContainerEdits
) -> ContainerEdits:
    """Adds mounts that put the driver's programs where a container's PATH finds them.

    nvidia-ctk misses programs behind Debian's absolute links, and may take one from the agent's image
    instead.
    """
    located = {name: path for name in _DRIVER_PROGRAMS if (path := driver.program(files, name))}
    others = [mount for mount in edits.mounts if mount.container_path.rpartition("/")[2] not in located]
    programs = [
        Mount(host_path=path, container_path=f"/usr/bin/{name}", options=_MOUNT_OPTIONS)
        for name, path in located.items()
    ]
    return replace(edits, mounts=(*others, *programs))
