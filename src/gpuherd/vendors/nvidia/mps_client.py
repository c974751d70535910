"""What a container needs to run as a client of its GPU's MPS server."""

from collections.abc import Sequence

from gpuherd.apis.cdi import ContainerEdits, Mount
from gpuherd.vendors.spec import AssignedGpu

_PIPES = "/tmp/nvidia-mps"  # as in mps.sh
_MOUNT_OPTIONS = ("bind", "rw", "nosuid", "nodev", "noexec")


def mps_edits(assigned: Sequence[AssignedGpu]) -> ContainerEdits:
    """Returns the mounts and variables that connect a container to MPS, if its share uses that."""
    entry = assigned[0]
    if not (directory := entry.limits.mps_dir):
        return ContainerEdits()
    env = [f"CUDA_MPS_PIPE_DIRECTORY={_PIPES}"]
    if entry.share.memory:
        # The server has one GPU. An entry for a GPU that the client cannot see would void the limit.
        env.append(f"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0={max(1, entry.share.memory // 2**20)}M")
    if entry.share.millicores:
        env.append(f"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={max(1, entry.share.millicores // 10)}")
    mounts = (
        Mount(f"{directory}/pipe", _PIPES, options=_MOUNT_OPTIONS),
        Mount(f"{directory}/shm", "/dev/shm", options=_MOUNT_OPTIONS),
    )
    return ContainerEdits(env=tuple(env), mounts=mounts)
