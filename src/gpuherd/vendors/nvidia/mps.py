"""Runs NVIDIA's MPS control daemons, one for each GPU. A daemon starts its own server when a client comes."""

import logging
import os
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.apis.gpuherd.limits import LimitProblem
from gpuherd.host import nsenter
from gpuherd.host.files import HostFiles
from gpuherd.kubelet.cdi import label_for_containers
from gpuherd.util.atomic_write import write_atomically
from gpuherd.util.errors import HerdError
from gpuherd.util.subprocess import run_child
from gpuherd.vendors.nvidia.driver_root import NvidiaDriverRoot

log = logging.getLogger(__name__)

_PROGRAM = "nvidia-cuda-mps-control"
_MULTI_USER = "-multiuser-server"  # a daemon that does not know this flag exits without a word
_MARKER = "GPUHERD_MPS_DIRECTORY"  # in the environment of a daemon, and so of its servers
_FIRST_WITH_LIMITS = 7  # Volta's compute capability
_TO_START = 3.0
_ONE_USER = LimitProblem(
    "Mps",
    "this driver's MPS serves one user ID at a time, so a pod of another user waits until the others end",
    f"give the pods one runAsUser, or use a driver whose MPS has {_MULTI_USER}",
)


class NvidiaMps:
    """`installation` returns the driver, and raises HerdError while it must not be used."""

    def __init__(self, installation: Callable[[], NvidiaDriverRoot]) -> None:
        self._installation = installation

    def supports(self, gpu: Gpu) -> bool:
        major = gpu.traits.get("compute", "0").partition(".")[0]
        return gpu.type == "gpu" and int(major) >= _FIRST_WITH_LIMITS

    def ensure_running(self, files: HostFiles, gpu: Gpu, directory: Path) -> LimitProblem | None:
        if not _serves(directory, gpu):
            if not (self._start(files, gpu, directory, _MULTI_USER) or self._start(files, gpu, directory)):
                said = (directory / "log").read_text(errors="replace").strip().rpartition("\n")[2]
                raise HerdError(f"{_PROGRAM} does not start: {said or 'it gives no reason'}")
            log.info("started the MPS control daemon of %s", gpu.name)
        return None if _MULTI_USER in _of_process(_pid(directory), "cmdline") else _ONE_USER

    def stop(self, directory: Path) -> None:
        _kill(directory)
        if (directory / "shm").is_mount():
            _run_script(directory, {}, "stop")
        shutil.rmtree(directory)

    def _start(self, files: HostFiles, gpu: Gpu, directory: Path, *flags: str) -> bool:
        """Starts a daemon, and returns whether it listens."""
        driver = self._installation()
        if not (program := driver.program(files, _PROGRAM)):
            raise HerdError(f"NVIDIA's driver is installed without {_PROGRAM}")
        for shared in (directory / "pipe", directory / "shm"):
            shared.mkdir(parents=True, exist_ok=True)
        (directory / "pipe").chmod(0o755)  # whatever the umask; containers need not run as root
        label_for_containers(directory / "pipe")
        (socket := directory / "pipe/control").unlink(missing_ok=True)
        # A driver container has a C library of its own, so its programs must run inside it.
        root = driver.dev_root
        env = {
            _MARKER: str(directory),
            "CUDA_VISIBLE_DEVICES": gpu.uuid or "",
            "LIBRARIES": (driver.root + driver.library_folder).removeprefix(root),
        }
        _kill(directory, only=_PROGRAM)  # an earlier daemon's server keeps serving its clients
        pid = _run_script(directory, env, "start", root, program.removeprefix(root), *flags)
        write_atomically(directory / "pid", pid)
        deadline = time.monotonic() + _TO_START
        while time.monotonic() < deadline and _is_alive(_pid(directory)):
            if socket.exists():
                return True
            time.sleep(0.02)
        return False


def _run_script(directory: Path, env: dict[str, str], *arguments: str) -> bytes:
    write_atomically(directory / "mps.sh", Path(__file__).with_suffix(".sh").read_bytes())
    # The daemon's environment must have none of the agent's, since a server may run as a tenant's user.
    variables = (f"{name}={value}" for name, value in {"PATH": nsenter.PATH, **env}.items())
    command = ["env", "-i", *variables, *nsenter.script_on_the_node(directory / "mps.sh", *arguments)]
    return run_child(f"mps.sh for {directory.name}", command, _TO_START)


def _pid(directory: Path) -> int:
    """Returns the ID of the last daemon, or 0. The daemon's own PID file can be written by any client."""
    with suppress(FileNotFoundError):
        return int((directory / "pid").read_text())
    return 0


def _serves(directory: Path, gpu: Gpu) -> bool:
    expected = {f"{_MARKER}={directory}", f"CUDA_VISIBLE_DEVICES={gpu.uuid}"}
    return expected <= _of_process(_pid(directory), "environ") and (directory / "pipe/control").exists()


def _is_alive(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def _of_process(pid: int | str, name: str) -> set[str]:
    """Returns the entries of a process's `environ` or `cmdline`, or none if the process has ended."""
    with suppress(OSError):
        return set(Path(f"/proc/{pid}/{name}").read_text(errors="replace").split("\0"))
    return set()


def _kill(directory: Path, only: str = "") -> None:
    """Kills the directory's daemons and their servers, or `only` those that run this program."""
    for process in Path("/proc").glob("[0-9]*"):
        if f"{_MARKER}={directory}" not in _of_process(process.name, "environ"):
            continue
        if any(word.endswith(only) for word in _of_process(process.name, "cmdline")):
            with suppress(ProcessLookupError):
                os.kill(int(process.name), signal.SIGKILL)
