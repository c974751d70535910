"""Corrects an answer for causes that simulating one pod cannot show: a node's mode, and gangs."""

from msgspec.structs import replace

from gpuherd.apis.gpuherd.gpu_pool import GpuPool
from gpuherd.apis.k8s.core_full import Pod
from gpuherd.apis.k8s.resource import ResourceClaim
from gpuherd.explain.answer import Answer, Fix, FixChange, Reason
from gpuherd.explain.fixes.patches import deletion, put
from gpuherd.modes.obstacles import ModeObstacles
from gpuherd.modes.projection import modes_for
from gpuherd.modes.trial_placement import TrialPlacement
from gpuherd.scheduler_sim.equivalence import equivalence_key
from gpuherd.scheduler_sim.reasons import ReasonCode
from gpuherd.scheduler_sim.simulator import Simulator
from gpuherd.util.text import pluralize, some_of

_MOST_MEMBERS_TRIED = 1000
_TOO_FEW_SUITABLE_GPUS = frozenset(
    {ReasonCode.NO_DEVICES, ReasonCode.SELECTOR_MISMATCH, ReasonCode.TOO_FEW_DEVICES}
)


def with_mode_obstacle(answer: Answer, pod: Pod, obstacles: ModeObstacles) -> Answer:
    """Makes the mode the cause and the first fix, if a mode blocks the pod. Other obstacles stay as
    reasons.
    """
    if answer.schedulable is not False or {ReasonCode.SCHEDULER_DEFECT, ReasonCode.GPUS_NOT_READY} & set(
        answer.cause
    ):
        return answer
    obstacle = obstacles.of(pod)
    if not obstacle and _TOO_FEW_SUITABLE_GPUS.issuperset(answer.cause):
        # That verdict would be false if GPUs that suit the pod are in use in the other mode.
        obstacle = obstacles.of(pod, once_idle=True)
    if not obstacle:
        return _with_mode_note(answer, pod, obstacles) if ReasonCode.NO_DEVICES in answer.cause else answer
    changes: tuple[FixChange, ...] = ()
    if obstacle.pool_mode:
        changes = (FixChange(GpuPool.kind, obstacle.pool, patch=(put("/spec/mode", obstacle.pool_mode),)),)
    changes += tuple(deletion(ResourceClaim.kind, key) for key in obstacle.claims_to_delete)
    others = (reason for reason in answer.reasons if reason.code != ReasonCode.NO_DEVICES)
    return replace(
        answer,
        verdict=f"{answer.subject} cannot be {'placed' if pod.name else 'allocated'}: {obstacle.cause}",
        cause=(ReasonCode.WRONG_MODE,),
        reasons=(Reason(ReasonCode.WRONG_MODE, len(obstacle.nodes), obstacle.cause), *others),
        fixes=(Fix(obstacle.fix[0].upper() + obstacle.fix[1:], changes), *answer.fixes),
    )


def _with_mode_note(answer: Answer, pod: Pod, obstacles: ModeObstacles) -> Answer:
    """Notes the GPUs in another mode, lest "no node has any device" read as if the cluster had no GPU."""
    for mode in modes_for(pod):
        if nodes := sorted(obstacles.in_another_mode(mode)):
            note = (
                f"The GPUs of {some_of('node', nodes)} are not counted, since the mode there is not {mode}. "
                "The pod would not fit on them either."
            )
            return replace(answer, notes=(note, *answer.notes))
    return answer


def with_its_group(answer: Answer, title: str, pod: Pod, simulator: Simulator) -> Answer:
    """Makes a positive answer undecided unless all the waiting pods of the pod's group fit together.

    The scheduler places a gang's pods only together. The PodGroup itself is not read, so its minCount is
    unknown.
    """
    if not (answer.schedulable and pod.group):
        return answer
    others = [
        other
        for other in simulator.cluster.pods.values()
        if (other.metadata.namespace, other.group) == (pod.metadata.namespace, pod.group)
        and not (other.spec.node_name or other.ending or other.key == pod.key)
    ]
    members = [pod, *others][:_MOST_MEMBERS_TRIED]
    trial, nodes, fitting = TrialPlacement(), {}, 0
    for member in members:
        if (key := equivalence_key(member, simulator)) not in nodes:
            nodes[key] = simulator.simulate(member).nodes
        fitting += bool(trial.place(member, key, nodes[key], simulator))
    waiting = pluralize(len(members), "waiting pod")
    if fitting == len(members):
        note = f"There is room for the {waiting} of PodGroup {pod.group}. A gang also needs minCount pods."
        return replace(answer, notes=(note, *answer.notes))
    cause = (
        f"it fits by itself, but there is room for only {fitting} of the {waiting} of PodGroup {pod.group}, "
        "and a gang is placed only if its minCount fits"
    )
    return replace(
        answer,
        schedulable=None,
        verdict=f"{title} may or may not be placed: {cause}",
        cause=(ReasonCode.POD_GROUP_TOO_LARGE,),
        reasons=(Reason(ReasonCode.POD_GROUP_TOO_LARGE, len(answer.nodes), cause),),
    )
