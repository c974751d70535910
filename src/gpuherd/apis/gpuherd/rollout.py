"""The records through which the controller and an agent apply a PerformanceProfile to a node."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from gpuherd.util.codec import Record
from gpuherd.util.digest import digest

NODE_UPDATE_ANNOTATION = "gpuherd.io/profile-turn"
RETRY_ANNOTATION = "gpuherd.io/retry"

ProfileState = Literal["Current", "Pending", "Releasing", "Ready", "Applying", "Failed", "Refused", "Unknown"]


class DesiredProfile(Record, frozen=True):
    """The profile that the controller asks an agent to apply, in the HerdNode's `spec.profile`."""

    name: Annotated[
        str,
        Meta(
            description="The PerformanceProfile's name. Empty asks the agent to restore the kubelet's own "
            "settings."
        ),
    ] = ""
    spec: Annotated[str, Meta(description="The profile's spec, as JSON.")] = ""
    snippet: Annotated[
        str,
        Meta(
            description="The profile's annotation kubeletconfig.experimental, which has further kubelet "
            "settings."
        ),
    ] = ""
    dra: Annotated[
        str,
        Meta(
            description="The profile's annotation performance.openshift.io/dra-resource-management, which "
            "hands the CPUs over to DRA if it is true."
        ),
    ] = "false"
    foreign: Annotated[
        bool,
        Meta(
            description="Whether OpenShift's operator applies the profile, so that the agent only runs the "
            "CPU driver."
        ),
    ] = False
    retry: Annotated[
        str,
        Meta(
            description="The annotations gpuherd.io/retry of the profile and the Node. A new value makes "
            "the agent try a failed change again."
        ),
    ] = ""
    turn: Annotated[
        str,
        Meta(
            description="The value of status.profile.change for which the controller has begun to update "
            "this node. It is empty at other times."
        ),
    ] = ""
    drained: Annotated[
        bool,
        Meta(
            description="Whether the node has been drained, so that the agent may make the change and "
            "restart the kubelet."
        ),
    ] = False


class NodeProfileStatus(Record, frozen=True):
    """An agent's progress with its `DesiredProfile`, in the HerdNode's `status.profile`."""

    order: Annotated[
        str, Meta(description="A digest of the spec.profile for which the agent wrote this status.")
    ]
    about: Annotated[
        str,
        Meta(
            description="A digest of spec.profile without turn and drained, which therefore stays the same "
            "while the node is updated."
        ),
    ]
    state: Annotated[
        ProfileState,
        Meta(
            description="The node's progress with the profile. Current means that the kubelet has the "
            "settings, Pending that the node waits for the controller to begin its update, and Ready that "
            "it waits to be drained."
        ),
    ]
    message: Annotated[str, Meta(description="Why the node is in this state.")] = ""
    change: Annotated[
        str, Meta(description="A digest of the change that the kubelet's settings need, if they need one.")
    ] = ""
    altered: Annotated[bool, Meta(description="Whether the kubelet has settings from gpuherd.")] = False
    cpus: Annotated[str, Meta(description="The CPUs that the node offers through DRA, as in 2-7.")] = ""
    claims: Annotated[int, Meta(description="The number of claims that hold CPUs of the node.")] = 0
    lacks: Annotated[
        tuple[str, ...],
        Meta(
            description="What the profile asks for that gpuherd does not apply and the node is not seen to "
            "have, such as kernel arguments or huge pages."
        ),
    ] = ()


class NodeUpdate(Record, frozen=True):
    """The progress of a node's update, kept in an annotation on the Node while the update lasts.

    It is written together with the Node's cordon.
    """

    version: int
    change: str
    profile: str
    stage: Literal["Release", "Drain", "Apply"]
    cordoned: bool = False  # gpuherd has cordoned the Node
    since: str = ""  # later pods are not drained


def profile_digest(desired: DesiredProfile | None) -> str:
    """Returns a digest of `desired` without `turn` and `drained`, so that it is stable during an update."""
    return digest(desired and msgspec.structs.replace(desired, turn="", drained=False))
