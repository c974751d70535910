"""Detection of requests for several shares that the scheduler has filled from one GPU."""

from collections.abc import Iterator

from gpuherd.apis.checkpoint import DeviceGrant, repeated_requests
from gpuherd.apis.k8s.core_full import Pod
from gpuherd.apis.k8s.resource import DeviceConstraint, ResourceClaim
from gpuherd.explain.answer import Fix
from gpuherd.explain.fixes.patches import append, patched
from gpuherd.explain.text import named
from gpuherd.scheduler_sim.cluster import Cluster

_PCI_BUS_ID = "resource.kubernetes.io/pciBusID"


def fewer_gpus(pod: Pod, cluster: Cluster) -> Iterator[tuple[str, Fix]]:
    """Yields a description and a fix for each of the pod's requests that got several shares of one GPU."""
    for claim in cluster.claims_of(pod):
        for request, gpu in repeated_requests(map(DeviceGrant.of, claim.gpus)).items():
            words = f"request {request} of claim {claim.name} has got several shares of one GPU, {gpu}"
            yield words, _keep_apart(pod, claim, request, cluster)


def _keep_apart(pod: Pod, claim: ResourceClaim, request: str, cluster: Cluster) -> Fix:
    entry = next((name for name, made in pod.claim_names.items() if made == claim.name), "")
    names = (
        pod_claim.resource_claim_template_name
        for pod_claim in pod.spec.resource_claims
        if pod_claim.name == entry
    )
    template = cluster.templates.get(f"{pod.metadata.namespace}/{next(names, '')}")
    pointer = "/spec/spec/devices/constraints" if template else "/spec/devices/constraints"
    constraint = DeviceConstraint(requests=(request,), distinct_attribute=_PCI_BUS_ID)
    message = (
        f"add the constraint {{requests: [{request}], distinctAttribute: {_PCI_BUS_ID}}} "
        f"to {named(template or claim)}, and create the pod again"
    )
    candidate = patched(
        template or claim, message, "", *append(pointer, claim.spec.devices.constraints, [constraint])
    )
    return Fix(candidate.message, candidate.changes)
