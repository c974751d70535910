"""Reading what `describe` needs of one node, live or from files."""

from gpuherd.apis.gpuherd.gpu_cordon import GpuCordon
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.core import Node, Pod
from gpuherd.apis.k8s.pod_groups import with_group_members
from gpuherd.apis.k8s.resource import ResourceClaim
from gpuherd.apis.k8s.taints import DeviceTaintRule
from gpuherd.diagnostics.describe import NodeObjects
from gpuherd.placement.node_allocations import strip_pod
from gpuherd.snapshot.source import ListErrors, ObjectSource, Query, events_about, unended_pods


async def read_node_objects(source: ObjectSource, node: str) -> NodeObjects | None:
    """Reads one node's objects. Returns None if the node has no HerdNode."""
    if not (herd_node := await source.find(HerdNode, node)):
        await source.require_installed()
        return None
    errors: ListErrors = {}
    on_node = Query(ResourceClaim, matches=lambda claim: any(gpu.pool == node for gpu in claim.gpus))
    claims = await source.list(on_node, errors)
    needs_pods = herd_node.status.device_plugin.slots or any(claim.pod_groups for claim in claims)
    pods = await source.list(unended_pods(Pod, node), errors) if needs_pods else []
    return NodeObjects(
        herd_node,
        with_group_members(claims, pods),
        [pod for whole in pods if (pod := strip_pod(whole))],
        await source.list(Query(GpuCordon), errors),
        await source.list(Query(DeviceTaintRule), errors),
        await source.list(events_about(Node.kind, node), errors),
        errors,
    )
