"""Has kube-controller-manager look again at the claims that the explainer has found leaked."""

import logging

from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.apis.k8s.resource import ClaimSpec, ResourceClaim
from gpuherd.explain.protocol import LeakedClaim
from gpuherd.kube.errors import ApiError
from gpuherd.kube.manager import Manager

log = logging.getLogger(__name__)

MISSING_POD_ANNOTATION = "gpuherd.io/missing-pod"


class LeakedClaimReconciler:
    """Annotates each leaked claim, since any change makes the controller manager check the claim's pods.

    That program alone decides whether the claim is freed, so a mistaken report does no harm.
    """

    def __init__(self, manager: Manager) -> None:
        self._leader_client = manager.leader_client
        self._leaks: dict[str, LeakedClaim] = {}
        self._queue = manager.add_reconciler("the leaked claim", self._reconcile)

    def add(self, leak: LeakedClaim) -> None:
        key = f"{leak.namespace}/{leak.name}"
        self._leaks[key] = leak
        self._queue.add(key)

    async def _reconcile(self, key: str) -> None:
        if not (leak := self._leaks.get(key)):
            return
        claim = ResourceClaim(metadata=ObjectMeta(leak.name, leak.namespace), spec=ClaimSpec())
        patch = {"metadata": {"annotations": {MISSING_POD_ANNOTATION: leak.pod_uid}}}
        try:
            await self._leader_client().merge_patch(claim, patch)
        except ApiError as error:
            if not error.not_found:
                raise
        else:
            log.info("claim %s: annotated for Kubernetes to free it, since its pod has gone", key)
        if self._leaks[key] == leak:
            del self._leaks[key]
