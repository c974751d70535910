"""Cordoning, draining and uncordoning GPUs."""

import hashlib
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from gpuherd.accounting.client.read import list_own
from gpuherd.apis.gpuherd.events import node_event_message
from gpuherd.apis.gpuherd.gpu_cordon import GpuCordon, GpuCordonSpec, PendingPod
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.apis.k8s.taints import ALL_GPUS
from gpuherd.health.gpu_selector import GpuRef
from gpuherd.kube.access_review import user_name
from gpuherd.kube.batch import for_each, poll
from gpuherd.kube.client import Client
from gpuherd.kube.events import emit_node_event
from gpuherd.util.errors import HerdError, InputError
from gpuherd.util.text import some_of

_USUAL_DELAY = 5.0


def target_of(cordon: GpuCordon) -> GpuRef:
    return GpuRef(cordon.spec.node, cordon.spec.gpu)


def cordon_for(target: GpuRef, *, drain: bool, reason: str = "", by: str = "") -> GpuCordon:
    """Builds the GpuCordon for a target.

    The name is readable, and ends in a digest to be unique: a node's name may contain dots, and may use up
    the length limit.
    """
    digest = hashlib.sha256(str(target).encode()).hexdigest()[:8]
    words = (target.node[:150].rstrip(".-"), target.gpu, "drain" if drain else "cordon", digest)
    metadata = ObjectMeta("-".join(filter(None, words)))
    return GpuCordon(metadata=metadata, spec=GpuCordonSpec(target.node, target.gpu, drain, reason, by))


async def create_cordons(
    client: Client, targets: Sequence[GpuRef], herd_nodes: Mapping[str, HerdNode], *, drain: bool, reason: str
) -> list[str]:
    """Creates a cordon for each target, and returns the cordons' names.

    An existing cordon keeps its creation time, and also its reason unless a new one is given.
    """
    present, by = await list_own(client, GpuCordon), await user_name(client)
    wanted = [cordon_for(target, drain=drain, reason=reason, by=by) for target in targets]

    async def write(cordon: GpuCordon) -> None:
        if not (earlier := present.get(cordon.name)):
            await client.create(cordon)
            verb, event_reason = ("drained", "GpuDrained") if drain else ("cordoned", "GpuCordoned")
            message = node_event_message(f"{by} has {verb} {cordon.spec.gpu or ALL_GPUS}", reason)
            await emit_node_event(client, herd_nodes[cordon.spec.node], event_reason, message)
        elif reason and reason != earlier.spec.reason:
            await client.merge_patch(earlier, {"spec": {"reason": reason, "by": by}})

    await for_each(wanted, write)
    return [cordon.name for cordon in wanted]


def cordons_to_delete(
    targets: Sequence[GpuRef], cordons: Collection[GpuCordon], herd_nodes: Mapping[str, HerdNode]
) -> list[GpuCordon]:
    """Returns the cordons that lie within the targets.

    Raises InputError for a cordon that also covers other GPUs, so that those are not uncordoned by accident.
    """
    whole_nodes = {target.node for target in targets if not target.gpu}
    chosen = {(target.node, gpu.name) for target in targets for gpu in target.gpus(herd_nodes)}
    to_delete = []
    for cordon in cordons:
        target = target_of(cordon)
        covered = {(target.node, gpu.name) for gpu in target.gpus(herd_nodes)}
        if target.node in whole_nodes or target in targets or (covered and covered <= chosen):
            to_delete.append(cordon)
        elif covered & chosen:
            raise InputError(
                f"all of {target} is cordoned; uncordon that, then cordon the GPUs that should stay cordoned"
            )
    return to_delete


async def delete_cordons(
    client: Client, cordons: Sequence[GpuCordon], herd_nodes: Mapping[str, HerdNode], reason: str
) -> None:
    """Deletes the cordons, and records who did so in an Event on each Node."""
    by = await user_name(client)
    await for_each(cordons, lambda cordon: client.delete(cordon, any_version=True))

    async def emit(target: GpuRef) -> None:
        message = node_event_message(f"{by} has uncordoned {target.gpu or ALL_GPUS}", reason)
        await emit_node_event(client, herd_nodes.get(target.node), "GpuUncordoned", message)

    await for_each(set(map(target_of, cordons)), emit)


async def wait_for_cordons(
    client: Client, names: Collection[str], seconds: float, progress: Callable[[str], None]
) -> None:
    """Waits until the cordons are in effect and the drains are done, reporting each pod's progress.

    Raises HerdError on a timeout, if a cordon is deleted, or if all remaining pods tolerate the drain.
    """
    shown: dict[str, PendingPod] = {}
    unfinished: list[GpuCordon] = []
    pending_nodes: list[str] = []
    report_at = time.monotonic() + _USUAL_DELAY
    async for _ in poll(seconds):
        cordons = await list_own(client, GpuCordon)
        if missing := sorted(set(names) - cordons.keys()):
            raise HerdError(f"someone has deleted {some_of('GpuCordon', missing)} meanwhile")
        statuses = {name: cordons[name].status for name in names}
        pods = {pod.pod: pod for status in statuses.values() if status for pod in status.pods}
        listed_in_full = all(status.remaining == len(status.pods) for status in statuses.values() if status)
        if listed_in_full:
            for name in sorted(shown.keys() - pods.keys()):
                progress(f"pod {name} has left {shown.pop(name).gpu}")
        for name, pod in pods.items():
            if pod != shown.get(name) and pod.stage != "Due":
                progress(f"pod {name} on {pod.gpu}: {describe_stage(pod)}")
            shown[name] = pod
        unfinished = [
            cordons[name]
            for name, status in statuses.items()
            if not status or status.state in ("Pending", "Draining")
        ]
        if not unfinished:
            return
        pending_nodes = sorted(
            {
                cordon.spec.node
                for cordon in unfinished
                if not cordon.status or cordon.status.state == "Pending"
            }
        )
        if pending_nodes and time.monotonic() > report_at:
            nodes = some_of("node", pending_nodes)
            progress(f"Waiting for the controller, or the agent of {nodes}; see `gpuherd doctor`")
            report_at = float("inf")
        all_draining = all(cordon.status and cordon.status.state == "Draining" for cordon in unfinished)
        if all_draining and all(pod.stage == "Staying" for pod in pods.values()):
            raise HerdError(f"the drain is tolerated indefinitely by {some_of('pod', sorted(pods))}")
    if pending_nodes:
        raise HerdError(
            f"the cordon is recorded, but after {seconds:g} s not in effect on "
            f"{some_of('node', pending_nodes)}; see `gpuherd doctor`"
        )
    raise HerdError(f"after {seconds:g} s the drain goes on, waiting for {some_of('pod', sorted(shown))}")


def describe_stage(pod: PendingPod) -> str:
    words = {"Due": "would be evicted", "Terminating": "is terminating", "Blocked": "is blocked"}
    return ": ".join(filter(None, (words.get(pod.stage, ""), pod.message)))
