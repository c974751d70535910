"""The annotations through which HAMi 2.10's scheduler and its plugin for NVIDIA's GPUs work together."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gpuherd.util.codec import Record, decode, encode

# On a Node.
REGISTER = "hami.io/node-nvidia-register"  # the plugin writes it when it starts, and when a GPU changes
AMD_REGISTER = "hami.io/node-amd-register"
OTHER_REGISTER = re.compile(r"hami\.io/node-(?!nvidia-).*register.*")  # that of any other kind of device
LOCK = "hami.io/mutex.lock"  # the scheduler takes it to bind a pod, and the plugin releases it in `Allocate`
CORDONED = "hami.io/device-cordon"

# On a pod. The scheduler counts only a pod that has both.
ASSIGNED_NODE = "hami.io/vgpu-node"
ALLOCATED = "hami.io/vgpu-devices-allocated"

WEBHOOK = "vgpu.hami.io"

GPU_UUID = re.compile("GPU(?:-[0-9a-f]+){5}")
SLOT_ID = re.compile(f"{GPU_UUID.pattern}-[0-9]+")  # the UUID says nothing about the GPU of the slot's holder

# The scheduler breaks a lock that is five minutes old, or whose pod is gone. This one is never either.
_LASTING_LOCK = "9999-01-01T00:00:00Z"
_GRANT = re.compile(r"([^,:;]+),[^,:;]*,([0-9]{1,10}),([0-9]{1,10})")


class RegisteredGpu(Record, frozen=True):
    """One GPU in the annotation REGISTER."""

    id: str
    devmem: int = 0  # in MiB, after scaling


class Grant(NamedTuple):
    """What HAMi has given to one container on one GPU."""

    uuid: str
    mebibytes: int = 0
    cores: int = 0  # in percent


def registered_gpus(register: str) -> list[RegisteredGpu]:
    """Returns the GPUs in the value of REGISTER. Raises ValueError."""
    return decode(register, list[RegisteredGpu])


def lock_holder(annotations: Mapping[str, str]) -> tuple[str, str] | None:
    """Returns the namespace and name of the pod for which the scheduler has locked a Node, if any."""
    parts = annotations.get(LOCK, "").split(",")
    return (parts[1], parts[2]) if len(parts) == 3 else None


def fence(register: str) -> dict[str, str]:
    """Returns the annotations that keep HAMi's scheduler off a Node that has this REGISTER.

    The lock stops binds at once. The GPUs are marked unhealthy too, or the scheduler would go on choosing the
    node. Removing them would not do: it keeps the last GPUs that it has read. Raises ValueError.
    """
    gpus = [gpu | {"health": False} for gpu in decode(register, list[dict[str, Any]])]
    return {REGISTER: encode(gpus).decode(), LOCK: _LASTING_LOCK}


def own_register(annotations: Mapping[str, str], saved: str) -> str:
    """Returns the plugin's latest REGISTER, given the value that was `saved` when the Node was fenced."""
    present = annotations.get(REGISTER, saved)
    return saved if saved and present == fence(saved)[REGISTER] else present


def without_fence(annotations: Mapping[str, str], saved: str) -> dict[str, str | None]:
    """Returns the changes to a Node's annotations that undo `fence`."""
    changes: dict[str, str | None] = {}
    if saved and REGISTER in annotations:
        changes[REGISTER] = own_register(annotations, saved)
    if annotations.get(LOCK) == _LASTING_LOCK:
        changes[LOCK] = None
    return changes


def parse_allocated(text: str) -> list[list[Grant]]:
    """Returns the grants in ALLOCATED, for each container that has any, init containers first.

    The scheduler does not reliably leave an empty segment for a container with no GPU.
    """
    segments = (_GRANT.findall(segment) for segment in text.split(";"))
    return [
        [Grant(uuid, int(mebibytes), int(cores)) for uuid, mebibytes, cores in segment]
        for segment in segments
        if segment
    ]


def format_allocated(containers: Iterable[Iterable[Grant]]) -> str:
    """Returns the value of ALLOCATED for the grants of each container, init containers first."""
    return "".join(
        "".join(f"{grant.uuid},NVIDIA,{grant.mebibytes},{grant.cores}:" for grant in grants) + ";"
        for grants in containers
    )
