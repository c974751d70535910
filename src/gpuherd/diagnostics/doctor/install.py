"""What can be wrong with the install itself: its CRDs, roles, policy and pods."""

import json
import shlex
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from gpuherd.apis.gpuherd.crds import crds
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.names import AGENT_ACCOUNT, LEASE_NAME, PROGRAMS
from gpuherd.apis.gpuherd.rbac import describe_missing
from gpuherd.apis.k8s.core import Event, Lease, Pod
from gpuherd.apis.k8s.manifests import (
    AdmissionPolicy,
    ClusterRoleBinding,
    Crd,
    PolicyBinding,
    RoleBinding,
)
from gpuherd.apis.k8s.workloads import Deployment, Workload
from gpuherd.diagnostics.doctor.findings import Finding
from gpuherd.diagnostics.install_state import InstallState
from gpuherd.util.text import some_of

APPLY_AGAIN = "run `helm upgrade` or `kubectl apply -k` again, with --force-conflicts if it reports any"
APPLY_CRDS = "kubectl apply --server-side --force-conflicts -f deploy/chart/crds"
_LEASE_SILENCE = timedelta(minutes=2)  # far more than a Lease lasts, since this compares two machines' clocks
_POD_FIXES = {  # by words in an Event
    "violates podsecurity": (
        "kubectl label --overwrite namespace {namespace} pod-security.kubernetes.io/enforce=privileged"
    ),
    "security context constraint": "set the chart's openshift to true",
    "insufficient quota": "set the chart's criticalPodQuota to true",
    "hostpath type check failed": "set the chart's kubeletDir to the kubelet's --root-dir",
    "pull": "set the chart's image and imagePullSecrets to what the nodes can pull",
}


def stale_crds(install_state: InstallState) -> Iterator[Finding]:
    """Reports CRDs that are missing or lack fields. A CRD with extra fields is merely newer than this
    command.
    """
    installed = {crd.name: crd.spec for crd in install_state.of(Crd)}
    for wanted in crds():
        name = wanted["metadata"]["name"]
        if name not in installed:
            yield Finding("StaleCRD", f"CRD {name} is missing", APPLY_CRDS)
        elif lacking := sorted(_schema_paths(wanted["spec"]) - _schema_paths(installed[name])):
            outermost = [path for path in lacking if not path.startswith(tuple(f"{x}." for x in lacking))]
            yield Finding(
                "StaleCRD",
                f"CRD {name} is older than gpuherd: it lacks {some_of('field', outermost)}",
                APPLY_CRDS,
            )


def _schema_paths(crd: dict[str, Any]) -> set[str]:
    """Returns the path of every field and enum value in the CRD's served versions."""

    def walk(schema: dict[str, Any], path: str) -> Iterator[str]:
        yield path
        yield from (f"{path}={value}" for value in schema.get("enum", ()))
        for name, inner in schema.get("properties", {}).items():
            yield from walk(inner, f"{path}.{name}")
        for key in ("items", "additionalProperties"):
            if isinstance(schema.get(key), dict):
                yield from walk(schema[key], path)

    served = (version for version in crd["versions"] if version["served"])
    return {
        path for version in served for path in walk(version["schema"]["openAPIV3Schema"], version["name"])
    }


def wrong_bindings(install: InstallState) -> Iterator[Finding]:
    """Reports role bindings that are in the wrong namespace, or do not name their program's service
    account.
    """
    for program in PROGRAMS:
        accounts = [
            (component.namespace, component.account)
            for component in install.components
            if component.program == program
        ]
        bindings = [*install.part(program, ClusterRoleBinding), *install.part(program, RoleBinding)]
        if not accounts:
            continue
        for binding in bindings:
            binding_namespace = binding.metadata.namespace
            named = [
                (subject.namespace or binding_namespace, subject.name)
                for subject in binding.subjects
                if subject.kind == "ServiceAccount"
            ]
            namespace, account = accounts[0]
            runs_as = f"the {program} runs as {namespace}/{account}"
            if binding_namespace and binding_namespace not in dict(accounts):
                message = f"RoleBinding {binding.name} is in namespace {binding_namespace}, but {runs_as}"
                yield Finding("WrongBinding", message, f"delete it, and {APPLY_AGAIN}")
            elif set(named).isdisjoint(accounts):
                whom = " and ".join(map("/".join, named)) or "no service account"
                patch = json.dumps(
                    {"subjects": [{"kind": "ServiceAccount", "name": account, "namespace": namespace}]}
                )
                command = ["kubectl", "patch", binding.kind.lower(), binding.name]
                if binding_namespace:
                    command += ["-n", binding_namespace]
                command += ["-p", patch]
                yield Finding(
                    "WrongBinding",
                    f"{binding.kind} {binding.name} names {whom}, but {runs_as}",
                    shlex.join(command),
                )


def missing_permissions(install: InstallState) -> Iterator[Finding]:
    for component in install.components:
        if missing := install.missing_for(component):
            user = f"system:serviceaccount:{component.namespace}:{component.account}"
            fix = f"fix its binding, if one is named above; otherwise {APPLY_AGAIN}"
            yield Finding("MissingPermission", describe_missing(user, missing, component.namespace), fix)


def is_enforced(install: InstallState, part: str) -> bool:
    """Returns whether the part's admission policy exists, and is bound with the action Deny."""
    policies = {policy.name for policy in install.part(part, AdmissionPolicy)}
    bound = (binding.spec for binding in install.part(part, PolicyBinding))
    return any(spec.policy_name in policies and "Deny" in spec.validation_actions for spec in bound)


def unprotected_placements(install: InstallState) -> Iterator[Finding]:
    """Reports a fractional pool whose placement annotations no admission policy protects."""
    if any(node.spec.fractional for node in install.of(HerdNode)) and not is_enforced(install, "placement"):
        message = "tenants can write placement annotations: their admission policy is missing or not enforced"
        yield Finding("PlacementsUnprotected", message, APPLY_AGAIN)


def unguarded_claims(install: InstallState) -> Iterator[Finding]:
    """Reports that nodes may serve claims while the admission policy for claims is not enforced."""
    serves_claims = any(node.spec.mode == "DRA" or node.spec.automatic for node in install.of(HerdNode))
    if serves_claims and not is_enforced(install, "claims"):
        message = "a shared claim could stay on a faulty GPU: its admission policy is missing or not enforced"
        yield Finding("ClaimsUnguarded", message, APPLY_AGAIN)


def unconfined_agents(install: InstallState) -> Iterator[Finding]:
    """Reports agents that no admission policy keeps from writing other nodes' objects."""
    enforced = is_enforced(install, "agent")
    risk = "an agent could write other nodes' objects"
    for agent in (component for component in install.components if component.program == "agent"):
        if not enforced:
            yield Finding(
                "AgentUnconfined", f"{risk}: its admission policy is missing or not enforced", APPLY_AGAIN
            )
        elif AGENT_ACCOUNT not in agent.account:
            message = f"{risk}: its admission policy does not match service account {agent.account}"
            yield Finding("AgentUnconfined", message, f"give the account a name with {AGENT_ACCOUNT} in it")


def unready_components(install: InstallState) -> Iterator[Finding]:
    """Reports programs that are not installed, are installed twice, or have unready pods."""
    for program in PROGRAMS:
        components = [component for component in install.components if component.program == program]
        if not components:
            yield Finding("NotInstalled", f"the {program} is not installed", APPLY_AGAIN)
        elif len(components) > 1:
            where = some_of("namespace", [component.namespace for component in components])
            yield Finding("InstalledTwice", f"the {program} is installed in {where}", "remove all but one")
        for component in components:
            if component.workload:
                yield from _unready(install, program, component.workload)
    for scheduler in install.part("scheduler", Deployment):
        yield from _unready(install, "scheduler", scheduler)


def _unready(install: InstallState, part: str, workload: Workload) -> Iterator[Finding]:
    namespace = workload.metadata.namespace
    pods = [pod for pod in install.part(part, Pod) if pod.metadata.namespace == namespace]
    unready = {pod.metadata.uid: pod.name for pod in pods if not (pod.ready or pod.ending)}
    if workload.ready >= workload.desired and not unready:  # old pods can make up the count in an upgrade
        return

    def explains_failure(event: Event) -> bool:
        if event.reason == "FailedCreate":  # on the DaemonSet, or on the Deployment's ReplicaSet
            return len(pods) < workload.desired and event.involved_object.name.startswith(workload.name)
        return event.involved_object.uid in unready

    events = sorted(
        filter(explains_failure, install.of(Event)), key=lambda event: int(event.metadata.resource_version)
    )
    cause = events[-1].message if events else ""
    pod = unready.get(events[-1].involved_object.uid if events else "") or next(iter(unready.values()), None)
    command = f"describe pod {pod}" if pod else f"describe {workload.kind.lower()} {workload.name}"
    if "probe failed" in cause or "restarting failed container" in cause:
        command = f"logs {pod}"
    known = (fix for sign, fix in _POD_FIXES.items() if sign in cause.lower())
    fix = next(known, "kubectl -n {namespace} " + command).format(namespace=namespace)
    total = max(workload.desired, workload.ready + len(unready))
    message = f"{workload.kind} {workload.key} has {workload.ready} of {total} pods ready"
    yield Finding("PodsUnready", f"{message}: {cause}" if cause else message, fix)


def leader(install_state: InstallState, now: datetime) -> str | None:
    """Returns the pod or machine name of the controller that holds the Lease, or None if there is
    no leader.
    """
    for lease in (lease for lease in install_state.of(Lease) if lease.name == LEASE_NAME):
        renewed = lease.spec.renew_time
        if lease.spec.holder_identity and renewed and now - datetime.fromisoformat(renewed) < _LEASE_SILENCE:
            return lease.spec.holder_identity.partition("_")[0]
    return None


def no_leader(install_state: InstallState, now: datetime) -> Iterator[Finding]:
    if not leader(install_state, now):
        message = "no controller holds the Lease, so pools do not reach their nodes"
        yield Finding("NoLeader", message, "start a controller, or fix the error in its log")
