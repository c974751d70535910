"""The parts of the objects that the explainer caches."""

from msgspec.structs import replace

from gpuherd.accounting.availability import node_obstacle
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.core import MIRROR_ANNOTATION
from gpuherd.apis.k8s.core_full import Affinity, Pod, PodCondition, PodSpec, PodStatus
from gpuherd.apis.k8s.resource import ResourceClaim
from gpuherd.kube.client import K
from gpuherd.placement.request_parsing import asks_for_gpus

_READY = (PodCondition("Ready", "True"),)
_SOME_SHARE = "share"


def strip_pod(pod: Pod) -> Pod:
    """Of a placed pod, keeps only what it takes of its node, and what decides whether it may be evicted."""
    spec = pod.spec.without_variables()
    if not spec.node_name:
        return replace(pod, spec=spec)
    whole = pod.metadata.annotations
    annotations = dict(whole) if any(map(asks_for_gpus, spec.all_containers)) else {}
    if pod.static:
        annotations[MIRROR_ANNOTATION] = whole[MIRROR_ANNOTATION]
    else:  # `static` also depends on the claims, which are dropped
        annotations.pop(MIRROR_ANNOTATION, None)
    return Pod(
        metadata=replace(pod.metadata, annotations=annotations, generation=0, creation_timestamp=""),
        spec=replace(
            spec,
            tolerations=(),
            node_selector={},
            affinity=_anti_affinity(spec.affinity),
            resource_claims=(),
            volumes=(),
            topology_spread_constraints=(),
        ),
        status=PodStatus(phase=pod.status.phase, conditions=_READY if pod.ready else ()),
    )


def strip_claim(claim: ResourceClaim) -> ResourceClaim:
    """Replaces the IDs of a claim's shares, which are random and so do not compress."""
    if not (allocation := claim.status.allocation):
        return claim
    results = tuple(replace(each, share_id=each.share_id and _SOME_SHARE) for each in claim.results)
    allocation = replace(allocation, devices=replace(allocation.devices, results=results))
    return replace(claim, status=replace(claim.status, allocation=allocation))


def strip_herd_node(node: HerdNode) -> HerdNode:
    """Drops the features, whose labels are on the Node, and what tells equal machines' GPUs apart.

    Those machines then share one copy of their GPUs in the cache.
    """
    gpus = node.status.gpus
    # A selector reads such a node's UUIDs from its ResourceSlices. Its report serves only to describe a new
    # node like it, whose GPUs would have other UUIDs.
    if node.spec.mode == "DRA" and not (node.spec.automatic or node.spec.fractional or node_obstacle(node)):
        gpus = tuple(replace(gpu, uuid=gpu.uuid and gpu.name, serial=None) for gpu in gpus)
    return replace(
        without_owners(node), status=replace(node.status, gpus=gpus, features=None, discovered=None)
    )


def without_owners(obj: K) -> K:
    return replace(obj, metadata=replace(obj.metadata, owner_references=()))


def _anti_affinity(affinity: Affinity) -> Affinity:
    if not affinity.pod_anti_affinity.required:
        return PodSpec().affinity  # the default, which is not written out
    return Affinity(pod_anti_affinity=affinity.pod_anti_affinity)
