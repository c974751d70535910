"""The explainer's options, and the messages that it sends to the controller, each as one line of JSON."""

from gpuherd.apis.gpuherd.gpu_preemption import GpuPreemptionSpec
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.autoscaling.scale_up_pod import NodeRequest
from gpuherd.modes.rules import PlannedChange
from gpuherd.preemption.settings import Settings
from gpuherd.scheduler_sim.reasons import ReasonCode
from gpuherd.util.codec import Record

HEARTBEAT_SECONDS = 10.0  # the explainer prints an empty line this often, unless it is simulating

Cause = tuple[ReasonCode, ...]


class ExplainerOptions(Record, frozen=True):
    """What the explainer does besides planning mode Auto, and which optional kinds it may read."""

    explain: bool  # send each waiting pod's reason
    preemption: Settings
    scale_up: bool = False
    resource_quotas: bool = False  # only a controller that serves the extender may read them
    gpu_quotas: bool = False


class PendingPodReason(Record, frozen=True, tag=True):
    """Why one pod waits. `cause` has the sorted reason codes, of which a pod that fits has none."""

    pod: ObjectMeta
    claims: tuple[ObjectMeta, ...]  # the pod's claims that have no devices yet
    cause: Cause
    message: str


class ModePlan(Record, frozen=True, tag=True):
    """The mode changes that the explainer plans for the nodes of pools in mode Auto."""

    changes: tuple[PlannedChange, ...] = ()


class ScaleUpPlan(Record, frozen=True, tag=True):
    """The nodes to ask the autoscaler for. It is sent only when it changes, since it can be large."""

    requests: tuple[NodeRequest, ...] = ()


class PreemptionPlan(Record, frozen=True, tag=True):
    """The pods that should be evicted for one waiting pod."""

    spec: GpuPreemptionSpec


class PreemptionCheck(Record, frozen=True, tag=True):
    """Whether a GpuPreemption's victims may be evicted now. They may if there is no `objection`."""

    preemption: ObjectMeta  # with the resource version that was checked
    objection: str


class LeakedClaim(Record, frozen=True, tag=True):
    """A claim that holds GPUs, and is still reserved for a pod that has gone."""

    namespace: str
    name: str
    pod_uid: str


Message = PendingPodReason | ModePlan | PreemptionPlan | PreemptionCheck | ScaleUpPlan | LeakedClaim
