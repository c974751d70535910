"""What an answer says about a pod that was written for HAMi: the pool and the scheduler that it needs."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpuherd.apis.external import hami
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.manifests import ResourceQuota
from gpuherd.explain.answer import Answer, Fix, Reason
from gpuherd.scheduler_sim.node_filters import filter_node
from gpuherd.scheduler_sim.reasons import ReasonCode
from gpuherd.scheduler_sim.simulator import SimulationResult
from gpuherd.util.text import some_of

# A new pool would not help a pod that is held up for one of these.
_COME_FIRST = frozenset({ReasonCode.INVALID_REQUEST, ReasonCode.SCHEDULING_GATED})


def with_pool_needed(answer: Answer, simulation: SimulationResult) -> Answer:
    """Makes the lack of a fractional pool the cause, if the pod may use no fractional node with its GPUs.

    If the pod may use such a node but does not fit there, the other nodes are only noted.
    """
    if answer.schedulable is not False or not _COME_FIRST.isdisjoint(answer.cause):
        return answer
    for name in _names_used(simulation):
        nodes = _nodes_for(name, simulation)
        if not (others := [node for node in nodes if not node.spec.fractional]):
            continue
        where = some_of("node", [node.name for node in others])
        if len(others) < len(nodes):
            note = f"The GPUs of {where} are in no fractional pool, which HAMi's {name} needs."
            return replace(answer, notes=(note, *answer.notes))
        cause = f"it has HAMi's {name}, which needs a fractional pool, and there is none on {where}"
        return replace(
            answer,
            verdict=f"{answer.subject} cannot be placed: {cause}",
            cause=(ReasonCode.NO_FRACTIONAL_POOL,),
            reasons=(Reason(ReasonCode.NO_FRACTIONAL_POOL, len(others), cause), *answer.reasons),
            fixes=(Fix(_how_to_make_a_pool(others[0], simulation), ()), *answer.fixes),
        )
    return answer


def hami_notes(simulation: SimulationResult) -> Iterator[str]:
    """Yields what may keep a pod that seems to fit from getting what it would get under HAMi."""
    pod, cluster = simulation.pod, simulation.simulator.cluster
    if not simulation.simulator.scheduler.extender:
        if cluster.herd_nodes and (names := _annotations_used(simulation)):
            yield f"gpuherd follows HAMi's {names[0]} only in a fractional pool; see docs/hami.md."
        return
    if pod.spec.scheduler_name == hami.SCHEDULER_NAME and not pod.condition("PodScheduled"):
        yield f"gpuherd's scheduler answers to {hami.SCHEDULER_NAME} only if the chart has scheduler.hami."
    if (why := cluster.list_errors.get(ResourceQuota.kind)) and any(
        hami.vendor_of(request.resource) for request in simulation.gpu_request.containers
    ):
        yield f"No {ResourceQuota.kind} was read ({why}), so HAMi's quotas are not checked."


def _names_used(simulation: SimulationResult) -> list[str]:
    """Returns the pod's resources and annotations of HAMi's that keep it out of other pools."""
    asked = {name for container in simulation.pod.spec.all_containers for name in container.resources.limits}
    if not simulation.simulator.scheduler.extender:  # then nothing reads annotations, or ignores a resource
        return [name for name in hami.IGNORED_RESOURCES if name in asked]
    return [*(name for name in hami.AMOUNTS if name in asked), *_annotations_used(simulation)]


def _annotations_used(simulation: SimulationResult) -> list[str]:
    gpu_filter = simulation.gpu_request.gpu_filter
    return [rule.annotation for rule in gpu_filter.hami_rules] if gpu_filter else []


def _nodes_for(name: str, simulation: SimulationResult) -> list[HerdNode]:
    """Returns the nodes that the pod may use, and on which gpuherd serves GPUs that this name is for."""
    cluster, vendor = simulation.simulator.cluster, hami.vendor_of(name)
    return [
        node
        for _, node in sorted(cluster.herd_nodes.items())
        if node.name in cluster.nodes
        and not node.spec.served_by
        and any(vendor and gpu.vendor == vendor.name for gpu in node.status.gpus)
        and not filter_node(simulation.pod, cluster.nodes[node.name])
    ]


def _how_to_make_a_pool(node: HerdNode, simulation: SimulationResult) -> str:
    fix = (
        "Create a GpuPool with `mode: DevicePlugin`, `fractional: true` and `maxShares: 10`, whose "
        f"nodeSelector takes node {node.name}"
    )
    if not simulation.simulator.scheduler.extender:
        fix += "; and set the chart's scheduler.enabled, scheduler.image and scheduler.hami"
    return f"{fix}; see docs/hami.md"
