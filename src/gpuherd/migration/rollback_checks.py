"""Finds the pods that a node's old plugin could not serve after a rollback."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.migration import AdoptedKeys
from gpuherd.apis.gpuherd.placement import PodPlacement
from gpuherd.apis.k8s.core import Pod
from gpuherd.apis.k8s.pod_groups import with_group_members
from gpuherd.apis.k8s.resource import ResourceClaim
from gpuherd.device_plugin.slots import HeldSlots, list_slots
from gpuherd.placement.annotations import GAS_CARDS, GAS_TILES, annotations_for
from gpuherd.placement.request_parsing import asks_for_gpus
from gpuherd.vendors import resources


class RollbackRisk(NamedTuple):
    """A pod that a rollback puts at risk, and why."""

    pod: Pod
    reason: str
    uncounted: bool  # the old stack would give its GPU to another pod as well


def find_rollback_risks(
    herd_node: HerdNode, before: AdoptedKeys, pods: Collection[Pod], claims: Iterable[ResourceClaim]
) -> Iterator[RollbackRisk]:
    """Yields the risks for `pods`, the node's pods. `before` records what the old stack had offered."""
    records = {record.uid: record for record in herd_node.status.device_plugin.placements}
    claim_pod_uids = {
        user.uid for claim in with_group_members(claims, pods) if claim.gpus for user in claim.pods
    }
    if not before.resources:
        return
    for pod in pods:
        record = records.get(pod.metadata.uid)
        if pod.metadata.uid in claim_pod_uids:
            yield RollbackRisk(pod, "it holds its GPU through a DRA claim", uncounted=True)
        elif _has_gpuherds_slots(pod, record, herd_node):
            if reason := _why_uncounted(pod, herd_node, before):
                yield RollbackRisk(pod, reason, uncounted=True)
            elif herd_node.status.device_plugin.slots == "Fractional":
                reason = "it runs on, but a restart of its kubelet or its node can end it"
                yield RollbackRisk(pod, reason, uncounted=False)


def has_other_layouts(herd_node: HerdNode | None, before: AdoptedKeys) -> bool:
    """Returns whether NVIDIA's mig-manager, once it is back, may find the cards divided in another way."""
    return bool(
        herd_node and before.mig_layouts and herd_node.spec.partitioning.layouts != before.mig_layouts
    )


def _has_gpuherds_slots(pod: Pod, record: PodPlacement | None, herd_node: HerdNode) -> bool:
    if record:
        return not (record.adopted or record.refusal)
    # In a fractional pool, a pod gets its record when a container with a GPU starts, or at the hand-back.
    serves = herd_node.status.device_plugin.slots == "Fractional" and herd_node.spec.migration != "GiveBack"
    return serves and pod.status.phase == "Pending" and any(map(asks_for_gpus, pod.spec.all_containers))


def _why_uncounted(pod: Pod, herd_node: HerdNode, before: AdoptedKeys) -> str | None:
    """Returns why the old stack would not count the pod's GPUs as held, or None if it would."""
    if before.mps:
        return "NVIDIA's MPS daemon needs the GPUs to itself"
    containers = pod.spec.all_containers
    asked = {
        name
        for container in containers
        for name in (*container.resources.limits, *container.resources.requests)
    }
    of_gpus = sorted(filter(resources.GPU_RESOURCE.fullmatch, asked))
    for name in of_gpus:
        if name not in before.resources:
            return f"the old plugin does not offer {name}"
    if before.hami_register and all(name.startswith("nvidia.com/") for name in of_gpus):
        is_plain = herd_node.status.device_plugin.slots == "Plain"
        return "HAMi cannot count a slot that has no size" if is_plain else None
    if herd_node.status.device_plugin.slots == "Plain":
        listed = list_slots(herd_node.spec, herd_node.status.gpus, HeldSlots())
        resized = [name for name in of_gpus if before.resources[name] not in (0, len(listed.get(name, ())))]
        return f"the old plugin divides {resized[0]} another way" if resized else None
    if resources.INTEL_MILLICORES not in ",".join(before.nfd.values()):
        return "the old stack has no fractions, and cannot tell which GPU it has"
    if unknown := sorted(asked & {resources.MEMORY, resources.MILLICORES}) or [
        name for name in of_gpus if not name.startswith("gpu.intel.com/")
    ]:
        return f"GAS does not count {unknown[0]}"
    if any(
        container.restart_policy == "Always" and asks_for_gpus(container)
        for container in pod.spec.init_containers
    ):
        return "GAS does not count a sidecar's GPU"
    return None


def gas_corrections(
    pod: Pod, record: PodPlacement, herd_node: HerdNode, nanoseconds: int
) -> Mapping[str, str | None]:
    """Returns the annotations to patch so that GAS counts the pod correctly, or none if it already would.

    A reboot may have renumbered the pod's cards.
    """
    annotations, present = (
        annotations_for(pod, record.containers, herd_node.status.gpus, nanoseconds),
        pod.metadata.annotations,
    )

    def per_container(text: str) -> list[set[str]]:
        return [set(segment.split(",")) for segment in text.split("|")] if text.strip("|") else []

    same = all(
        per_container(annotations.get(key, "")) == per_container(present.get(key, ""))
        for key in (GAS_CARDS, GAS_TILES)
    )
    return {} if same or GAS_CARDS not in annotations else {GAS_TILES: None} | annotations
