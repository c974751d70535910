#!/usr/bin/env python3
"""A simulated nvidia-ctk and nvidia-cdi-hook, with the real programs' quirks that can break a caller.

The lab copies this file to its nodes, where it runs in the agent's container too. So it imports only the
standard library. A file `simulated-version` beside it makes it behave as an older version, such as 1.17.
"""

import argparse
import ctypes
import json
import os
import platform
import shutil
import stat
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

Edits = dict[str, list[Any]]

_NEWEST = "1.20"
_FLAGS_SINCE = {"--dev-root": (1, 15), "--device-id": (1, 19)}
_MULTIARCH = f"{platform.machine()}-linux-gnu"
_LIBRARY_FOLDERS = (
    *("usr/lib64", f"usr/lib/{_MULTIARCH}", f"usr/lib/{_MULTIARCH}/nvidia/current"),
    *("lib64", f"lib/{_MULTIARCH}"),
)
_PROGRAM_FOLDERS = ("usr/local/sbin", "usr/local/bin", "usr/sbin", "usr/bin", "sbin", "bin")
_CONTROL_NODES = ("nvidia-modeset", "nvidia-uvm-tools", "nvidia-uvm", "nvidiactl")
_MIG_DEVICES = 7


def _log(level: str, message: str) -> None:
    print(f'time="{time.strftime("%FT%TZ")}" level={level} msg="{message}"', file=sys.stderr)


def _fail(message: str) -> NoReturn:
    _log("error", message)
    sys.exit(1)


class _Nvml:
    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))
        self.call("nvmlInitWithFlags", 0)

    def call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            _fail(f"failed to generate CDI spec: failed to create device CDI specs: {function}: error {code}")

    def number(self, function: str, *arguments: object) -> int:
        self.call(function, *arguments, ctypes.byref(value := ctypes.c_uint()))
        return value.value

    def handle(self, function: str, *arguments: object) -> ctypes.c_void_p:
        self.call(function, *arguments, ctypes.byref(value := ctypes.c_void_p()))
        return value

    def uuid(self, device: ctypes.c_void_p) -> str:
        self.call("nvmlDeviceGetUUID", device, value := ctypes.create_string_buffer(96), len(value))
        return value.value.decode()

    def address(self, gpu: ctypes.c_void_p) -> str:
        self.call("nvmlDeviceGetPciInfo_v3", gpu, info := ctypes.create_string_buffer(68))
        return info.raw[36:].rstrip(b"\0").decode()[4:].lower()

    def mig_devices(self, gpu: ctypes.c_void_p) -> list[ctypes.c_void_p]:
        handles = [ctypes.c_void_p() for _ in range(_MIG_DEVICES)]
        ask = self._library.nvmlDeviceGetMigDeviceHandleByIndex
        return [device for index, device in enumerate(handles) if ask(gpu, index, ctypes.byref(device)) == 0]

    def readable_gpus(self) -> list[ctypes.c_void_p]:
        count, name = self.number("nvmlDeviceGetCount_v2"), ctypes.create_string_buffer(96)
        gpus = [self.handle("nvmlDeviceGetHandleByIndex_v2", index) for index in range(count)]
        return [gpu for gpu in gpus if self._library.nvmlDeviceGetUUID(gpu, name, len(name)) == 0]


class _Generator:
    """Simulates `nvidia-ctk cdi generate`.

    Links are resolved against the process's own root, so an absolute link of the node leads nowhere.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._root = Path(options.driver_root)
        self._dev = Path(options.dev_root or options.driver_root) / "dev"
        folders = [
            *map(Path, options.library_search_path),
            *(self._root / library_folder for library_folder in _LIBRARY_FOLDERS),
        ]
        libraries = (path for folder in folders for path in sorted(folder.glob("libnvidia-ml.so.*.*")))
        if not (library := next(libraries, None)):
            _fail("failed to generate CDI spec: failed to locate libcuda.so: not found")
        self._library = library

    def spec(self) -> dict[str, Any]:
        if self._options.mode == "management":  # it asks NVML for no GPU
            nodes = self._nodes(*(path.name for path in self._dev.glob("nvidia*") if not path.is_dir()))
            kind, devices, common = "management.nvidia.com/gpu", {"all": nodes}, self._driver()
        else:
            kind, devices, common = "nvidia.com/gpu", self._devices(), self._driver()
            common |= self._nodes(*_CONTROL_NODES)
        if not all(edits["deviceNodes"] for edits in devices.values()):
            _fail("failed to write spec to STDOUT: invalid device, empty device edits")
        listed = [{"name": name, "containerEdits": edits} for name, edits in devices.items()]
        return {"cdiVersion": "0.5.0", "kind": kind, "devices": listed, "containerEdits": common}

    def _devices(self) -> dict[str, Edits]:
        """Returns each GPU's edits by UUID. Without `--device-id`, one unreadable GPU fails the run."""
        nvml, wanted = _Nvml(self._library), self._options.device_id
        count = nvml.number("nvmlDeviceGetCount_v2")
        every_gpu = [nvml.handle("nvmlDeviceGetHandleByIndex_v2", index) for index in range(count)]
        devices = {}
        for gpu in nvml.readable_gpus() if wanted else every_gpu:
            minor = nvml.number("nvmlDeviceGetMinorNumber", gpu)
            for mig in (migs := nvml.mig_devices(gpu)):
                first = 3 + 135 * minor + 9 * nvml.number("nvmlDeviceGetGpuInstanceId", mig)
                minors = (first, first + 1 + nvml.number("nvmlDeviceGetComputeInstanceId", mig))
                capabilities = (f"nvidia-caps/nvidia-cap{number}" for number in minors)
                devices[nvml.uuid(mig)] = self._nodes(f"nvidia{minor}", *capabilities)
            if not migs:
                devices[nvml.uuid(gpu)] = self._whole_gpu(minor, nvml.address(gpu))
        return {name: edits for name, edits in devices.items() if name in wanted or not wanted}

    def _whole_gpu(self, minor: int, address: str) -> Edits:
        links = sorted(self._dev.glob(f"dri/by-path/pci-{address}-*"))
        edits = self._nodes(f"nvidia{minor}", *(f"dri/{link.readlink().name}" for link in links))
        if links:  # with the device root still at the start of each
            edits["hooks"] = [self._links_hook({str(link): str(link.readlink()) for link in links})]
        return edits

    def _nodes(self, *names: str) -> Edits:
        nodes = []
        for name in names:
            if not (path := self._dev / name).exists():
                _log("warning", f"Could not locate /dev/{name}: pattern /dev/{name} not found")
                continue
            file_status = path.stat()
            node: dict[str, Any] = {"path": f"/dev/{name}", "hostPath": str(path), "permissions": "rwm"}
            if stat.S_ISCHR(file_status.st_mode):  # without root, the lab's are plain files
                node |= {"major": os.major(file_status.st_rdev), "minor": os.minor(file_status.st_rdev)}
            nodes.append(node)
        return {"deviceNodes": nodes}

    def _driver(self) -> Edits:
        version = self._library.name.removeprefix("libnvidia-ml.so.")
        libraries = sorted(self._library.parent.glob(f"lib*.so.{version}"))
        programs = [
            path
            for program_folder in _PROGRAM_FOLDERS
            if (path := self._root / program_folder / "nvidia-smi").exists()
        ]
        inside = {path: f"/{path.relative_to(self._root)}" for path in (*libraries, *programs[:1])}
        links = {inside[path].removesuffix(version) + "1": path.name for path in libraries}
        folder = inside[self._library].rpartition("/")[0]
        return {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "mounts": [
                {"hostPath": str(path), "containerPath": place, "options": ["ro", "nosuid", "nodev", "rbind"]}
                for path, place in inside.items()
            ],
            "hooks": [self._links_hook(links), self._hook("update-ldcache", "--folder", folder)],
        }

    def _links_hook(self, links: dict[str, str]) -> dict[str, Any]:
        pairs = (("--link", f"{target}::{link}") for link, target in links.items())
        return self._hook("create-symlinks", *(word for pair in pairs for word in pair))

    def _hook(self, *arguments: str) -> dict[str, Any]:
        path = self._options.nvidia_ctk_path
        name = path.rpartition("/")[2]
        command = [name, "hook"] if name == "nvidia-ctk" else [name]
        return {"hookName": "createContainer", "path": path, "args": [*command, *arguments]}


def _generate(arguments: list[str]) -> None:
    stated = Path(__file__).with_name("simulated-version")
    version = tuple(map(int, (stated.read_text() if stated.exists() else _NEWEST).split(".")))
    for flag in (argument.partition("=")[0] for argument in arguments):
        if version < _FLAGS_SINCE.get(flag, version):
            _fail(f"flag provided but not defined: {flag[1:]}")
    parser = argparse.ArgumentParser()
    parser.add_argument("--driver-root", default="/")
    parser.add_argument("--nvidia-ctk-path", default="/usr/bin/nvidia-cdi-hook")
    for flag in ("--dev-root", "--format", "--device-name-strategy", "--mode"):
        parser.add_argument(flag)
    for flag in ("--library-search-path", "--device-id"):
        parser.add_argument(flag, action="append", default=[])
    spec = _Generator(parser.parse_args(arguments)).spec()
    # The real one, too, can print a spec only by way of a file.
    draft = Path(os.environ.get("TMPDIR") or "/tmp", f"nvcdi-{int.from_bytes(os.urandom(4))}.json")
    try:
        draft.write_text(json.dumps(spec, indent=1))
    except OSError as error:
        _fail(f"failed to write spec to STDOUT: open {draft}: {str(error.strerror).lower()}")
    with draft.open() as file:
        shutil.copyfileobj(file, sys.stdout)
    draft.unlink()


def _run_hook(name: str, arguments: list[str]) -> None:
    """Runs a CDI hook on the container that the runtime names on standard input."""
    bundle = Path(json.load(sys.stdin)["bundle"])
    root = bundle / json.loads((bundle / "config.json").read_text())["root"]["path"]
    values = arguments[1::2]
    if name == "create-symlinks":
        for target, _, link in (value.partition("::") for value in values):
            path = root / link.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.symlink_to(target)
    else:  # the real update-ldcache then runs ldconfig; the lab's image has no loader that would read a cache
        (root / "etc/ld.so.conf.d").mkdir(parents=True, exist_ok=True)
        (root / "etc/ld.so.conf.d/00-nvcr.conf").write_text("".join(f"{value}\n" for value in values))


def main(arguments: list[str]) -> None:
    match arguments:
        case ["cdi", "generate", *flags]:
            _generate(flags)
        case ["hook", name, *flags] | [("create-symlinks" | "update-ldcache") as name, *flags]:
            _run_hook(name, flags)
        case _:
            _fail(f"the lab does not simulate {' '.join(arguments)}")


if __name__ == "__main__":
    main(sys.argv[1:])
