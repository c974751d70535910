"""Which links a container finds in /dev/dri/by-path.

Each request mounts a directory there, and in a container that uses several requests the last mount
hides the others. So each of those requests' directories must hold the links of them all.
"""

from collections.abc import Collection, Iterable, Mapping

from gpuherd.apis.checkpoint import PreparedClaim
from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.apis.k8s.core import Container, ExtendedResourceClaim, Pod, RequestMapping

RequestGroups = tuple[tuple[str, ...], ...]


def requests_per_container(pod: Pod | None, claims: Iterable[PreparedClaim]) -> RequestGroups:
    """Returns the groups of requests that a container of the pod uses together.

    With no pod to read, all the requests form one group.
    """
    keys = {
        (claim.id.name, request): claim.request_key(request) for claim in claims for request in claim.requests
    }
    if pod is None:
        return (tuple(keys.values()),)
    extended_claim = pod.status.extended_resource_claim_status or ExtendedResourceClaim()

    def uses(container: Container, claim: str, request: str) -> bool:
        if claim == extended_claim.resource_claim_name:
            return RequestMapping(container.name, request) in extended_claim.request_mappings
        return any(
            pod.claim_names.get(use.name) == claim and use.request.partition("/")[0] in ("", request)
            for use in container.resources.claims
        )

    groups = (
        tuple(key for (claim, request), key in keys.items() if uses(container, claim, request))
        for container in pod.spec.all_containers
    )
    return tuple(dict.fromkeys(group for group in groups if len(group) > 1))


def requests_beside(
    claim: PreparedClaim, request: str, prepared: Iterable[PreparedClaim]
) -> list[tuple[PreparedClaim, str]]:
    """Returns the other requests, with their claims, that a container uses together with this one."""
    own = claim.request_key(request)
    keys = {key for group in claim.used_together if own in group for key in group} - {own}
    holders = {holder.id.uid: holder for holder in (*prepared, claim)}.values() if keys else ()
    return [
        (holder, name) for holder in holders for name in holder.requests if holder.request_key(name) in keys
    ]


def links_by_request(
    claim: PreparedClaim, prepared: Collection[PreparedClaim], gpus: Mapping[str, Gpu]
) -> dict[str, dict[str, str]]:
    """Returns each request's by-path links, including those of requests in the same container."""
    links = {}
    for request in claim.requests:
        visible_gpus = [
            gpus[grant.gpu]
            for holder, name in [(claim, request), *requests_beside(claim, request, prepared)]
            for grant in holder.grants
            if grant.request == name and grant.gpu in gpus
        ]
        if all(gpu.toolkit_edits for gpu in visible_gpus):
            # NVIDIA's toolkit makes the links in a hook, which could not write to our read-only directory.
            visible_gpus = []
        links[request] = {link: node for gpu in visible_gpus for link, node in gpu.by_path.items()}
    return links
