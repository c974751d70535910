"""Finds the claims that still hold GPUs for a pod that has gone.

kube-controller-manager frees a claim when it sees the pod end. It misses a pod that comes and goes while its
watch of pods is down, as after an outage of the API server. It then does not look at the claim again until
the claim changes, or until its informers resync, which by default takes 12 to 24 hours.
"""

from collections.abc import Iterator

from gpuherd.apis.k8s.resource import DRIVER, ResourceClaim
from gpuherd.explain.protocol import LeakedClaim
from gpuherd.scheduler_sim.cluster import Cluster


class LeakedClaims:
    """Compares one snapshot with the next, since every claim outlasts its pod by a moment."""

    def __init__(self) -> None:
        self._suspected: set[LeakedClaim] = set()
        self._reported: set[LeakedClaim] = set()

    def new_in(self, cluster: Cluster) -> set[LeakedClaim]:
        """Returns the leaks that the last snapshot had too. Each is returned once."""
        found = set(_leaks(cluster))
        lasting = found & self._suspected
        new = lasting - self._reported
        self._suspected, self._reported = found, lasting
        return new


def _leaks(cluster: Cluster) -> Iterator[LeakedClaim]:
    for (driver, node), claims in cluster.claims_by_pool.summaries.items():
        pods = cluster.pods_by_node.summaries.get(node)
        # The summaries rule out nearly every node, so few of the compressed objects are read.
        if driver != DRIVER or (pods and all(uid in pods.uids for uid in claims.user_uids.split())):
            continue
        for claim in cluster.gpu_claims(node):
            if pod_uid := _missing_pod(claim, cluster):
                yield LeakedClaim(claim.metadata.namespace, claim.name, pod_uid)


def _missing_pod(claim: ResourceClaim, cluster: Cluster) -> str | None:
    """Returns the UID of a pod for which the claim is reserved, and which the cluster does not have."""
    for consumer in claim.pods:
        pod = cluster.pods.get(f"{claim.metadata.namespace}/{consumer.name}")
        if not pod or pod.metadata.uid != consumer.uid:
            return consumer.uid
    return None
