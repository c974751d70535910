"""Grouping of the waiting pods for which the simulation gives the same result."""

from collections.abc import Hashable

from gpuherd.apis.k8s.core_full import Pod
from gpuherd.placement.requests import CONSTRAINT_ANNOTATIONS
from gpuherd.scheduler_sim.requests import resolve_requests
from gpuherd.scheduler_sim.simulator import Simulator
from gpuherd.util.codec import encode


def equivalence_key(pod: Pod, simulator: Simulator) -> Hashable:
    """Returns a key that is equal for pods that schedule alike, so that a Job's pods are simulated once."""
    device_requests = resolve_requests(pod, simulator.cluster, simulator.scheduler)
    sources = tuple(
        (request.source.kind, request.source.key)
        for request in device_requests.all_alternatives
        if not request.resource
    )
    constraint_annotations = tuple(map(pod.metadata.annotations.get, CONSTRAINT_ANNOTATIONS))
    own = pod.key if device_requests.allocated else ""
    namespace = pod.metadata.namespace
    return (
        encode(pod.spec.without_variables()),
        sources,
        constraint_annotations,
        tuple(device_requests.problems),
        own,
        namespace if namespace in simulator.cluster.quota_limits else "",
    )
