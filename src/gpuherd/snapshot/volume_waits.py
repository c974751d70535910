"""GPU pods for which the scheduler has chosen a node, and which it binds once their volumes are provisioned.

Provisioning can take minutes. Before Kubernetes 1.35, nothing on the pod itself shows the choice meanwhile.
"""

import asyncio
from collections.abc import Callable

from gpuherd.apis.k8s.meta import ApiObject, ObjectMeta
from gpuherd.apis.k8s.volumes import SELECTED_NODE, PodWithVolumes, SpecWithVolumes, VolumeClaim
from gpuherd.kube.client import Client, ListOptions
from gpuherd.kube.informer import Informer
from gpuherd.vendors.resources import waits_for_gpus


class VolumeWaits:
    """Watches unplaced GPU pods and their pending PersistentVolumeClaims, which name the chosen node."""

    def __init__(self, client: Client, on_change: Callable[[ApiObject], None] = lambda _: None) -> None:
        unplaced = ListOptions(PodWithVolumes, fields="spec.nodeName=,status.phase=Pending")
        self._pods = Informer(client, unplaced, on_change, transform=_with_volume_claims)
        self._claims = Informer(client, ListOptions(VolumeClaim), on_change, transform=_if_provisioning)

    @property
    def watching(self) -> bool:
        return self._pods.watching and self._claims.watching

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._pods.run())
            tasks.create_task(self._claims.run())

    def chosen_nodes(self) -> dict[str, str]:
        """Returns, by pod key, the node that the scheduler has chosen for the pod."""
        return {
            pod.key: self._claims.items[key].metadata.annotations[SELECTED_NODE]
            for pod in self._pods.items.values()
            for key in pod.volume_claims
            if key in self._claims.items
        }


def _with_volume_claims(pod: PodWithVolumes) -> PodWithVolumes | None:
    if not (waits_for_gpus(pod) and pod.volume_claims):
        return None
    return PodWithVolumes(metadata=_identity(pod), spec=SpecWithVolumes(volumes=pod.spec.volumes))


def _if_provisioning(claim: VolumeClaim) -> VolumeClaim | None:
    if SELECTED_NODE not in claim.metadata.annotations or claim.status.phase != "Pending":
        return None
    return claim


def _identity(pod: PodWithVolumes) -> ObjectMeta:
    metadata = pod.metadata
    return ObjectMeta(pod.name, metadata.namespace, metadata.uid, resource_version=metadata.resource_version)
