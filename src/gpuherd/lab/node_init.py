"""Process 1 of a node: `python -m gpuherd.lab.node_init NAME ROOT [PATH_TO_KEEP]...`.

It runs in new mount, PID, UTS and IPC namespaces, and gives the node its own /dev, /run and /var.
The simulated machine's files under /usr and /home show there too, since the runtime mounts NVIDIA's.
When it ends, so does every process and mount of the node.
"""

import os
import signal
import socket
import sys
import uuid
from pathlib import Path

from gpuherd.lab import cgroups
from gpuherd.lab.linux import CLONE_NEWCGROUP, MS_BIND, MS_REC, MS_REMOUNT, MS_SHARED, detach, mount, unshare

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")  # kmsg is the simulated machine's own
# In /proc/mounts, but not for the cgroup file system to parse.
_MOUNT_FLAGS = {"ro", "rw", "nosuid", "nodev", "noexec", "relatime", "seclabel", "release_agent"}
# A kubelet sets these for the whole machine, unless it finds them as it wants them.
_SYSCTLS = {
    "vm/overcommit_memory": "1",
    "vm/panic_on_oom": "0",
    "kernel/panic": "10",
    "kernel/panic_on_oops": "1",
    "kernel/keys/root_maxkeys": "1000000",
    "kernel/keys/root_maxbytes": "25000000",
}


def _mount_dev(dev: Path) -> None:
    mount(dev, dev, flags=MS_BIND)
    mount("", dev, flags=MS_BIND | MS_REMOUNT)  # drops nodev, which home directories often have
    for name in _DEVICES:
        (dev / name).touch()
        mount(f"/dev/{name}", dev / name, flags=MS_BIND)
    for name, kind, options in (("pts", "devpts", "newinstance,ptmxmode=0666"), ("shm", "tmpfs", "")):
        (dev / name).mkdir(exist_ok=True)
        mount(kind, dev / name, kind, options=options)
    for name, target in (("ptmx", "pts/ptmx"), ("fd", "/proc/self/fd")):
        (dev / name).unlink(missing_ok=True)
        (dev / name).symlink_to(target)
    mount(dev, "/dev", flags=MS_BIND | MS_REC)


def _overlay_usr(root: Path) -> None:
    """Overlays the simulated /usr on the real one.

    With no upper layer the overlay is read-only, so nothing can write to the machine's own /usr.
    """
    if (root / "usr").exists():
        layer = os.open(root / "usr", os.O_PATH)  # its path may have a comma or a colon
        mount("overlay", "/usr", "overlay", options=f"lowerdir=/proc/self/fd/{layer}:/usr")


def _mount_own_directories(root: Path, keep: list[Path]) -> None:
    """Mounts the node's own /run, /var and /home.

    The lab, Python or the cached programs may lie under one of those, so the paths in `keep` are mounted back
    in.
    """
    own = [name for name in ("run", "var", "home") if (root / name).exists()]
    hidden = [path for path in keep if any(path.is_relative_to(f"/{name}") for name in own)]
    sources = {Path("/", name): root / name for name in own} | {path: path for path in sorted(hidden)}
    opened = {target: os.open(source, os.O_PATH) for target, source in sources.items()}
    for target, descriptor in opened.items():
        target.mkdir(parents=True, exist_ok=True)
        mount(f"/proc/self/fd/{descriptor}", target, flags=MS_BIND)


def _cover_sysctls() -> None:
    for name, value in (_SYSCTLS | {"kernel/random/boot_id": str(uuid.uuid4())}).items():
        if (real := Path("/proc/sys", name)).exists():
            stand_in = Path("/run", f"sysctl-{real.name}")
            stand_in.write_text(f"{value}\n")
            mount(stand_in, real, flags=MS_BIND)


def _reroot_cgroups() -> None:
    """Remounts each hierarchy in a new cgroup namespace, so that its root is this process's cgroup."""
    unshare(CLONE_NEWCGROUP)
    for hierarchy in cgroups.hierarchies():
        options = [
            option for option in hierarchy.options.split(",") if option.partition("=")[0] not in _MOUNT_FLAGS
        ]
        detach(hierarchy.mount_point)
        mount("cgroup", hierarchy.mount_point, hierarchy.kind, options=",".join(options))


def main(name: str, root: str, *keep: str) -> None:
    socket.sethostname(name)
    _mount_dev(Path(root, "dev"))
    _overlay_usr(Path(root))
    _mount_own_directories(Path(root), [Path(path).resolve() for path in keep])
    _cover_sysctls()
    if not cgroups.unified():
        _reroot_cgroups()
    if real := cgroups.version_2():
        for simulated in Path(root, "sys/fs/cgroup").glob(f"gpuherd-*-{name}"):
            mount(real / simulated.name, simulated, flags=MS_BIND)
    mount("", "/", flags=MS_SHARED | MS_REC)  # the kubelet insists; the machine's own mounts are no peers
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the orphans that come to us
    Path("/run/booted").touch()
    while True:
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
