"""Putting an answer together."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from gpuherd.allocation.cluster import ANY_NODE
from gpuherd.allocation.codes import Code
from gpuherd.allocation.nodes import NOT_CHECKED
from gpuherd.allocation.selectors import RefusedError, UnknownTypeError
from gpuherd.allocation.solver import Solution, Solver
from gpuherd.explanation import placed
from gpuherd.explanation.answer import Answer, Reason
from gpuherd.explanation.causes import cause_of
from gpuherd.explanation.fixes.search import fixes_for
from gpuherd.explanation.funnel import Sifting, nearest_miss, node_reasons
from gpuherd.explanation.sieve import Sieve
from gpuherd.explanation.study import Study
from gpuherd.explanation.subjects import Subject, asks_for_devices, pods_of
from gpuherd.model.api import HerdNode
from gpuherd.model.dra import ResourceClaim
from gpuherd.model.errors import InputError
from gpuherd.model.install import SCHEDULER_NAME
from gpuherd.model.scheduling import Node, Pod
from gpuherd.model.taints import DeviceTaintRule
from gpuherd.model.versions import NEWEST, Defect
from gpuherd.model.words import some_of

# What goes unseen if a kind could not be read.
_BLIND_SPOTS = {
    Node.kind: "node selectors, node taints, CPU and memory are not checked",
    Pod.kind: "what other pods take of CPU, memory and device plugins is not counted",
    DeviceTaintRule.kind: "their taints are not seen",
    HerdNode.kind: "fractional pools are judged by their totals alone",
    "Event": "evictions and failures to start may be missed",
}


def explain(subject: Subject, solver: Solver, *, every_device: bool = False) -> Answer:
    cluster, found, title = solver.cluster, subject.found, str(subject)
    if found is None:
        if answer := placed.eviction(title, placed.events_of(cluster, subject.key)):
            return answer
        raise InputError(f"pod {subject.key} no longer exists, and no Event says that it was evicted")
    if isinstance(found, ResourceClaim) and found.status.allocation:
        return placed.allocated(title, found, cluster)
    answers = []
    for pod in pods_of(found, cluster):
        whose = title
        if pod.name and pod is not found:
            whose = f"Pod {pod.key}" if pod.created else f"A pod of {title}"
        answers.append(replace(_of_pod(whose, pod, solver, every_device), subject=title))
    answer = min(answers, key=lambda one: (False, None, True).index(one.schedulable))
    unread = [
        f"{kind}s could not be read ({why}), so {_BLIND_SPOTS[kind]}."
        for kind, why in cluster.unread.items()
        if kind in _BLIND_SPOTS
    ]
    return replace(answer, notes=(*answer.notes, *unread))


def summary(title: str, pod: Pod, solver: Solver) -> Answer:
    """The verdict and its cause, for the pod's owner: it names no other pod, and no fix is looked for."""
    try:
        study = Study(solver.solve(pod))
        for sieve in study.sieves:
            sieve.discreet = True
        return _judged(title, study, {sieve: Sifting(study, sieve) for sieve in study.sieves})
    except (RefusedError, UnknownTypeError) as error:
        return _undecided(title, str(error))


def _of_pod(title: str, pod: Pod, solver: Solver, every_device: bool) -> Answer:
    cluster = solver.cluster
    waits = not pod.ending and any(not claim.status.allocation for claim in placed.claims_of(pod, cluster))
    if pod.spec.node_name and pod.created and not (waits and pod.status.phase != "Running"):
        return placed.after_placing(title, pod, cluster)
    try:
        study = Study(solution := solver.solve(pod))
        siftings = {sieve: Sifting(study, sieve) for sieve in study.sieves}
        answer = _judged(title, study, siftings)
    except (RefusedError, UnknownTypeError) as error:
        file = isinstance(error, RefusedError) and cluster.files.get((error.source.kind, error.source.key))
        if file:
            raise InputError(f"{file}: {error}") from None
        return _undecided(title, str(error))
    answer = replace(
        answer,
        funnels=tuple(sifting.funnel() for sifting in siftings.values()),
        devices=tuple(row for one in siftings.values() if every_device for row in one.listing()),
        notes=tuple(_notes(solution)),
    )
    if solution.verdict:
        return answer
    reasons = [reason for sifting in siftings.values() for reason in sifting.reasons()] + node_reasons(study)
    known = {reason.code for reason in reasons if reason.code == Code.SELECTOR_ERROR}
    return replace(
        answer,
        reasons=(*(one for one in answer.reasons if one.code not in known), *reasons),
        nearest_miss=nearest_miss(study),
        fixes=tuple(fixes_for(study)),
    )


def _judged(title: str, study: Study, siftings: dict[Sieve, Sifting]) -> Answer:
    solution = study.solution
    done = "placed" if solution.pod.name else "allocated"
    if solution.verdict:
        if solution.asks.wants and (why := solution.solver.cluster.unread.get(DeviceTaintRule.kind)):
            return _undecided(title, f"the devices fit, unless a DeviceTaintRule taints them: {why}")
        nodes = [node for node in solution.nodes if node != ANY_NODE]
        verdict = f"{title} can be {done} on {some_of('node', nodes) if nodes else 'any node'}"
        return Answer(subject=title, schedulable=True, verdict=verdict, nodes=tuple(nodes))
    cause = cause_of(study, siftings)
    reasons = [Reason(problem.code, 1, problem.message) for problem in solution.asks.problems]
    reasons += [Reason(code, cause.nodes, cause.message) for code in cause.codes if cause.nodes]
    verdict = (
        f"{title} {'may or may not' if solution.verdict is None else 'cannot'} be {done}: {cause.message}"
    )
    return Answer(
        subject=title,
        schedulable=solution.verdict,
        verdict=verdict,
        cause=cause.codes,
        reasons=tuple(reasons),
    )


def _undecided(title: str, why: str) -> Answer:
    return Answer(
        subject=title,
        schedulable=None,
        verdict=f"{title} may or may not be placed: {why}",
        cause=(Code.UNDECIDED,),
        reasons=(Reason(Code.UNDECIDED, 1, why),),
    )


def _notes(solution: Solution) -> Iterator[str]:
    pod, scheduler = solution.pod, solution.solver.scheduler
    name, condition = pod.spec.scheduler_name, pod.condition("PodScheduled")
    if not asks_for_devices(pod):
        yield "It asks for no device: it has no resourceClaims and no extended resource."
    if name not in scheduler.names and not pod.created:
        yield f"No pod shows that a scheduler named {name} is running."
    if solution.demand.needs_placing and SCHEDULER_NAME in scheduler.names and name != SCHEDULER_NAME:
        yield f"It goes to {name}, not {SCHEDULER_NAME}. Without the extender, that sees only nodes' totals."
    if solution.verdict:
        picks = solution.outcomes[solution.nodes[0]].picks or []
        if max(Counter((pick.want, pick.device) for pick in picks).values(), default=0) > 1:
            defect = Defect.REPEATS_SHARED_DEVICE.value
            yield f"It may get one device twice: kube-scheduler {scheduler.version} {defect}."
        if condition and condition.status == "False":
            yield f"The scheduler last said: {condition.message}"
    if solution.outcomes and pod.name:
        yield f"Not checked: {NOT_CHECKED}."
    if solution.asks.wants and scheduler.version is NEWEST:
        yield "Without Nodes or --kubernetes-version, the scheduler is taken to have no defects."
