"""Candidate fixes as JSON patches and deletions, and their effect on the simulated cluster."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jsonpatch
from msgspec.structs import replace

from gpuherd.apis.k8s.core_full import Pod
from gpuherd.apis.k8s.meta import ApiObject
from gpuherd.apis.k8s.resource import ClaimStatus, ResourceClaim, ResourceClaimTemplate
from gpuherd.explain.answer import FixChange
from gpuherd.scheduler_sim.simulator import Simulator
from gpuherd.util.codec import from_builtins, to_builtins


class CandidateFix(NamedTuple):
    """A change that may help, and has yet to be simulated. A fix combines one or more of these steps."""

    message: str  # empty for deletions, which are put into words once the needless ones are dropped
    changes: tuple[FixChange, ...]
    node: str = ""  # the node on which the change is meant to help


def patched(source: ApiObject, message: str, node: str, *operations: dict[str, Any]) -> CandidateFix:
    """Returns a candidate that applies the JSON patch operations to `source`."""
    return CandidateFix(
        message, (FixChange(source.kind, source.name, source.metadata.namespace, operations),), node
    )


def put(pointer: str, value: object) -> dict[str, Any]:
    return {"op": "add", "path": pointer, "value": to_builtins(value)}


def drop(pointer: str) -> dict[str, Any]:
    return {"op": "remove", "path": pointer}


def append(pointer: str, present: Sequence[object], values: Sequence[object]) -> list[dict[str, Any]]:
    """Returns operations that append the values to a list, or create the list if `present` is empty."""
    return [put(f"{pointer}/-", value) for value in values] if present else [put(pointer, values)]


def escaped(key: str) -> str:
    """Escapes a key for use in a JSON pointer."""
    return key.replace("~", "~0").replace("/", "~1")


def deletion(kind: str, key: str) -> FixChange:
    namespace, _, name = key.rpartition("/")
    return FixChange(kind, name, namespace, delete=True)


def key_of(change: FixChange) -> str:
    return f"{change.namespace}/{change.name}".removeprefix("/")


def applied(simulator: Simulator, pod: Pod, changes: Sequence[FixChange]) -> tuple[Simulator, Pod]:
    """Returns the simulator and the pod after the changes. A claim loses its devices with its last pod."""
    cluster = simulator.cluster
    changed: dict[tuple[str, str], ApiObject] = {}
    gone: list[ApiObject] = []
    for change in changes:
        kind_and_key = change.kind, key_of(change)
        old = changed.get(kind_and_key) or cluster.get(*kind_and_key)
        if change.delete:
            gone += [old] if old else []
        elif kind_and_key == (Pod.kind, pod.key):
            pod = from_builtins(jsonpatch.apply_patch(to_builtins(pod), list(change.patch)), Pod)
        elif old:
            changed[kind_and_key] = from_builtins(
                jsonpatch.apply_patch(to_builtins(old), list(change.patch)), type(old)
            )
    for _, key in (key for key in changed if key[0] == ResourceClaimTemplate.kind):
        pod = _recreated(pod, key.partition("/")[2])
    if ended := {
        (fix_change.namespace, fix_change.name)
        for fix_change in changes
        if fix_change.delete and fix_change.kind == Pod.kind
    }:
        for claim in cluster.claims.values():
            users = claim.status.reserved_for
            if users and all((claim.metadata.namespace, user.name) in ended for user in users):
                changed[ResourceClaim.kind, claim.key] = replace(claim, status=ClaimStatus())
    return simulator.having(list(changed.values()), gone), pod


def _recreated(pod: Pod, template: str) -> Pod:
    """Returns the pod without the claims that were made from the template before it changed."""
    stale = {
        pod_claim.name
        for pod_claim in pod.spec.resource_claims
        if pod_claim.resource_claim_template_name == template
    }
    kept = tuple(pod_claim for pod_claim in pod.status.resource_claim_statuses if pod_claim.name not in stale)
    return replace(pod, status=replace(pod.status, resource_claim_statuses=kept))
