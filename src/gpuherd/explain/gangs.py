"""Answers for a pod of a PodGroup. If the group is a gang, the scheduler places its pods only together."""

from msgspec.structs import replace

from gpuherd.apis.k8s.core_full import Pod
from gpuherd.explain.answer import Answer, Reason
from gpuherd.modes.trial_placement import TrialPlacement
from gpuherd.scheduler_sim.equivalence import equivalence_key
from gpuherd.scheduler_sim.reasons import ReasonCode
from gpuherd.scheduler_sim.simulator import Simulator
from gpuherd.util.text import pluralize

_MOST_MEMBERS_TRIED = 1000


def with_its_group(answer: Answer, title: str, pod: Pod, simulator: Simulator) -> Answer:
    """Makes a positive answer undecided unless all the waiting pods of the pod's group fit together.

    The PodGroup itself is not read, so its minCount is unknown.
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
