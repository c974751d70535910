"""The API objects by which people take GPUs out of service, and bound what automation may do."""

from typing import Annotated, Literal

from msgspec import Meta

from gpuherd.model.api import API_VERSION
from gpuherd.model.codec import Record
from gpuherd.model.meta import ApiObject, Timestamp

BREAKER_NAME = "default"
MAX_REASON = 200

Stage = Literal["Due", "Terminating", "Tolerating", "Staying", "Blocked", "Held", "Waiting", "Reported"]


class PendingPod(Record, frozen=True):
    """A pod that has yet to leave a GPU."""

    pod: Annotated[str, Meta(description="Its namespace and name.")]
    gpu: Annotated[str, Meta(description="The GPU that it has to leave.")]
    stage: Annotated[Stage, Meta(description="How far its eviction is.")]
    message: Annotated[str, Meta(description="What it waits for.")] = ""


class GpuCordonSpec(Record, frozen=True):
    node: Annotated[str, Meta(min_length=1, max_length=253, description="The Node's name.")]
    gpu: Annotated[
        str, Meta(max_length=63, description="A GPU, with its partitions. Empty means all of the node's.")
    ] = ""
    drain: Annotated[bool, Meta(description="Evict its pods too.")] = False
    reason: Annotated[str, Meta(max_length=MAX_REASON, description="Why, for the record.")] = ""
    by: Annotated[str, Meta(description="Who asked for it, by their own account.")] = ""


class GpuCordonStatus(Record, frozen=True):
    state: Annotated[
        Literal["Pending", "Cordoned", "Draining", "Drained"],
        Meta(description="Pending until the node's agent has taken the GPUs out of service."),
    ]
    remaining: Annotated[int, Meta(description="Pods that have yet to leave.")] = 0
    pods: Annotated[tuple[PendingPod, ...], Meta(description="The first 50 of them.")] = ()


class GpuCordon(ApiObject, frozen=True):
    """Keeps new pods off a GPU, or off a node's GPUs, for as long as it exists."""

    api_version = API_VERSION
    kind = "GpuCordon"
    plural = "gpucordons"

    spec: GpuCordonSpec
    status: GpuCordonStatus | None = None


class GpuBreakerSpec(Record, frozen=True):
    max_percent: Annotated[
        int,
        Meta(ge=0, le=100, description="It opens if more of the GPUs are faulty. One always may be."),
    ] = 20
    gpus_per_minute: Annotated[
        int, Meta(ge=1, description="How many GPUs may begin to be emptied in a minute.")
    ] = 10
    resets: Annotated[int, Meta(ge=0, description="Any change of this number resets the breaker.")] = 0


class Circuit(Record, frozen=True):
    state: Annotated[
        Literal["Closed", "Open"], Meta(description="While it is open, no more GPUs are emptied.")
    ]
    since: Annotated[Timestamp | None, Meta(description="When it opened.")] = None
    message: Annotated[str, Meta(description="Why it is open.")] = ""
    gpus: Annotated[tuple[str, ...], Meta(description="The faulty ones whose pods may be evicted.")] = ()
    recent: Annotated[tuple[Timestamp, ...], Meta(description="When the last ones were let through.")] = ()
    overused: Annotated[
        tuple[str, ...], Meta(description="The pods that may be evicted for over-use, as NODE/UID.")
    ] = ()


class GpuBreakerStatus(Record, frozen=True):
    evict: Annotated[Circuit, Meta(description="For the pools with onFault or onOveruse Evict.")]
    report: Annotated[Circuit, Meta(description="For those with Report, as it would be with Evict.")]
    observed_resets: Annotated[int, Meta(description="The spec's resets, once acted on.")] = 0


class GpuBreaker(ApiObject, frozen=True):
    """The circuit breaker of automatic evictions. Only the one named default counts."""

    api_version = API_VERSION
    kind = "GpuBreaker"
    plural = "gpubreakers"

    spec: GpuBreakerSpec = GpuBreakerSpec()
    status: GpuBreakerStatus | None = None
