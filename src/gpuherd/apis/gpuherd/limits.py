"""The limits that hold a pod to its share of a GPU."""

from typing import Annotated, Literal

from msgspec import Meta

from gpuherd.util.codec import Record

Enforcement = Literal["Auto", "Required", "Off"]
MemoryLimit = Literal["kernel", "none"]
LimitProblemReason = Literal[
    "CgroupsV1",
    "NoController",
    "NotDelegated",
    "NoShell",
    "UnsupportedDriver",
    "UnsupportedGpu",
    "NotTried",
    "TrialFailed",
    "UnlimitedNeighbour",
    "Mps",
]


class LimitProblem(Record, frozen=True):
    """Why the shares of some GPUs cannot be limited."""

    reason: Annotated[LimitProblemReason, Meta(description="The kind of problem, for programs to act on.")]
    cause: Annotated[str, Meta(description="What is wrong.")]
    fix: Annotated[str, Meta(description="What to do about it, if anything can be done.")] = ""
    gpus: Annotated[tuple[str, ...], Meta(description="The names of the GPUs that it concerns.")] = ()


class UnlimitedPod(Record, frozen=True):
    """A pod whose share has no memory limit, although new shares of its GPU get one."""

    pod: Annotated[str, Meta(description="The pod's namespace and name, or else its UID.")]
    uid: Annotated[str, Meta(description="The pod's UID.")]
    gpu: Annotated[str, Meta(description="The name of the GPU on which the pod has no limit.")]
    cause: Annotated[str, Meta(description="Why the pod has no limit.")]
    failed: Annotated[bool, Meta(description="Whether the pod should have had a limit.")] = False


class GpuLimits(Record, frozen=True):
    """The limits that one claim or one pod has on one GPU. This struct is part of the agent's state file.

    The agent chooses them before the first container starts, and never changes them. So neither an upgrade
    nor an edit of the pool limits a running pod.
    """

    enforcement: Enforcement = "Off"  # of the kernel's memory limit
    mps_dir: str = ""  # the directory of the GPU's MPS daemon, if the share uses that
    compute_units: str = ""  # a list such as 0-75


class GpuShare(Record, frozen=True):
    """How much a container has of one GPU. 0 means that the amount is unknown, or that none was asked for."""

    memory: int = 0
    millicores: int = 0
