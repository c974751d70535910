"""Placements: the GPUs of a pod's containers in mode DevicePlugin.

These structs are stored, so fields may only be added.
"""

from typing import Annotated

from msgspec import Meta, field

from gpuherd.apis.gpuherd.limits import GpuLimits, GpuShare
from gpuherd.util.codec import Record


class GpuAssignment(Record, frozen=True):
    """One GPU that is assigned to one container, with the tiles that the container gets."""

    gpu: str
    tiles: tuple[int, ...] = ()
    whole: bool = False  # no other pod may be placed on this GPU


Placement = dict[str, tuple[GpuAssignment, ...]]  # by container


class PodPlacement(Record, frozen=True):
    """One pod's placement as the agent reports it, or the reason why the pod was refused."""

    uid: Annotated[str, Meta(description="The pod's UID.")]
    containers: Annotated[
        Placement, Meta(description="The GPUs and tiles of each container, by the container's name.")
    ] = field(default_factory=dict)
    refusal: Annotated[str, Meta(description="Why the pod fits on none of the node's GPUs.")] = ""
    adopted: Annotated[
        bool, Meta(description="Whether a vendor's device plugin, and not gpuherd, gave the pod these GPUs.")
    ] = False


class GpuReservation(Record, frozen=True):
    """The shares and amounts that one pod reserves on one GPU."""

    shares: int = 0
    memory: int = 0
    millicores: int = 0
    tiles: tuple[int, ...] = ()
    whole: bool = False


GpuReservations = dict[str, GpuReservation]  # by GPU


class AdmittedPod(Record, frozen=True):
    """The agent's record of a pod that it has admitted in a fractional pool."""

    namespace: str
    name: str
    placement: Placement
    holds: GpuReservations
    composite: tuple[str, ...] = ()  # the containers that see a GPU's tiles as its sub-devices
    cdi_names: dict[str, str] = field(default_factory=dict)  # name -> container
    adopted: bool = False
    # By container and GPU. A pod that an earlier version admitted has no entries.
    shares: dict[str, dict[str, GpuShare]] = field(default_factory=dict)
    limits: dict[str, GpuLimits] = field(default_factory=dict)  # by GPU, for those that have any
