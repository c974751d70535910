"""Builds the instructions for the steps of a migration that are left, in a safe order."""

import json
import shlex
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from gpuherd.apis.external.gpu_operator import MPS_CAPABLE
from gpuherd.apis.external.hami_protocol import LOCK, REGISTER
from gpuherd.apis.external.intel import GpuDevicePlugin
from gpuherd.apis.gpuherd.migration import DONE, KEPT_OFF, MIGRATION, POOL_LABEL
from gpuherd.apis.gpuherd.names import CONTROLLER_SERVICE, release_of
from gpuherd.apis.k8s.meta import ApiObject
from gpuherd.apis.k8s.selectors import NodeSelectorTerm, Requirement
from gpuherd.migration.chart_values import has_settings, services_of, tls_secret
from gpuherd.migration.cluster_state import ClusterState
from gpuherd.migration.commands import Instruction, kubectl, patch, upgrade_gpuherd
from gpuherd.migration.components import PER_NODE, ComponentKind, StackComponent
from gpuherd.migration.hami_steps import steps_to_gpuherd
from gpuherd.migration.helm import Release, labelled_release
from gpuherd.migration.plan import MigrationChange, MigrationPlan
from gpuherd.pools.intel_plugin import source_of
from gpuherd.util.codec import to_builtins
from gpuherd.util.text import some_of

POOLS_FILE, VALUES_FILE = "pools.yaml", "values.yaml"
_NOT_MOVED = Requirement(MIGRATION, "NotIn", (DONE,))
_NVIDIA_CHARTS = ("nvidia-device-plugin", "gpu-feature-discovery")


def build_instructions(
    plan: MigrationPlan, nodes: Sequence[str], changes: Sequence[MigrationChange], directory: str
) -> list[Instruction]:
    """Returns the steps that are left for `nodes`. `directory` holds the files of pools and chart values."""
    cluster = plan.cluster
    return [
        *_preparation_steps(plan, nodes, directory),
        *_scheduler_steps(cluster),
        *_migration_steps(plan, nodes, changes),
        *steps_to_gpuherd(cluster),
        *_removal_steps(cluster),
    ]


def _preparation_steps(plan: MigrationPlan, nodes: Sequence[str], directory: str) -> Iterator[Instruction]:
    cluster, controller = plan.cluster, plan.cluster.component("controller")
    if any(
        migration.pool and not migration.pool_exists for migration in map(plan.migrations.__getitem__, nodes)
    ):
        yield Instruction(
            "Make the pools. They offer nothing on a node that another plugin serves.",
            [
                shlex.join(
                    [
                        "kubectl",
                        "apply",
                        "--server-side",
                        "--force-conflicts",
                        "-f",
                        f"{directory}/{POOLS_FILE}",
                    ]
                )
            ],
        )
    if labelled := sorted({plan.migrations[name].pool_label for name in nodes} - {""}):
        yield Instruction(
            f"No existing label distinguishes the nodes of {some_of('pool', labelled)} from the rest, so "
            f"`migrate apply` sets {POOL_LABEL} on them. Give new nodes that label too."
        )
    no_extender = "extender" in plan.values and not (controller and controller.has_flag("--extender-address"))
    if no_extender:
        yield _certificate_step(cluster, cluster.of_kind(ComponentKind.GAS)[0])
    no_scheduler = "scheduler" in plan.values and not (
        controller and controller.has_flag("--scheduler-address")
    )
    is_behind = cluster.observe_only or no_extender or no_scheduler
    if is_behind or not controller or not has_settings(cluster, plan.values):
        text = "Give gpuherd the old stack's settings, and plan again. No node is migrated yet."
        yield upgrade_gpuherd(cluster, text, "-f", f"{directory}/{VALUES_FILE}")


def _certificate_step(cluster: ClusterState, gas: StackComponent) -> Instruction:
    text = (
        "Give gpuherd a certificate for the name of GAS's Service, in the Secret that the values name. "
        "A copy of GAS's will do, but if it was made by GAS's README, it holds the key of the cluster's CA."
    )
    name, gas_namespace = tls_secret(gas), gas.workload.metadata.namespace
    bare = json.dumps([{"op": "replace", "path": "/metadata", "value": {"name": name}}])
    read = [
        "kubectl",
        "patch",
        "secret",
        name,
        "-n",
        gas_namespace,
        "--dry-run=client",
        "-o",
        "yaml",
        "--type=json",
    ]
    write = ["kubectl", "apply", "-n", cluster.namespace, "-f", "-"]
    copy = f"{shlex.join([*read, '-p', bare])} | {shlex.join(write)}"
    return Instruction(text, [copy] if name and gas_namespace != cluster.namespace else [])


def _scheduler_steps(cluster: ClusterState) -> Iterator[Instruction]:
    target = {"type": "ExternalName", "externalName": _extender(cluster)}
    for gas in (component for component in cluster.of_kind(ComponentKind.GAS) if component.runs):
        services = services_of(cluster, gas)
        text = "Have the scheduler ask gpuherd in place of GAS. It places pods on the nodes of both stacks."
        if not services:
            text += " Change the extender's urlPrefix in the scheduler's configuration."
        yield Instruction(text, [patch(service, target) for service in services])
        yield Instruction(
            "Stop GAS, start a GPU pod, and see that it gets the annotation gas-ts: a scheduler skips an "
            "`ignorable` extender in silence. If it does not, the controller's log has the name to add to "
            "extender.clientNames.",
            [kubectl("scale", gas.workload, "--replicas=0")],
        )


def rollback_instructions(cluster: ClusterState) -> Iterator[Instruction]:
    """Yields the steps that finish a rollback, once gpuherd serves no node."""
    for gas in cluster.of_kind(ComponentKind.GAS):
        services = (
            service
            for service in services_of(cluster, gas)
            if service.spec.external_name == _extender(cluster)
        )
        commands = [] if gas.runs else [kubectl("scale", gas.workload, "--replicas=1")]
        if commands := commands + [
            patch(service, {"type": "ClusterIP", "externalName": None}) for service in services
        ]:
            yield Instruction("Before you remove gpuherd, have the scheduler ask GAS again.", commands)
    if kept := [
        component
        for component in cluster.of_kind(*PER_NODE)
        if not component.switches and _leaves_moved_nodes(component)
    ]:
        yield Instruction(
            "Turn the old DaemonSets' rolling updates back on, when a restart of their pods does no harm.",
            [
                patch(component.workload, {"updateStrategy": {"type": "RollingUpdate"}}, {KEPT_OFF: None})
                for component in kept
            ],
        )


def _migration_steps(
    plan: MigrationPlan, nodes: Sequence[str], changes: Sequence[MigrationChange]
) -> Iterator[Instruction]:
    cluster = plan.cluster
    components = [component for component in cluster.of_kind(*PER_NODE) if not component.switches]
    if patches := list(dict.fromkeys(filter(None, map(keep_off, components)))):
        yield Instruction(
            "Keep the old DaemonSets off each node that has moved. This restarts none of their pods.",
            [*patches, *dict.fromkeys(filter(None, map(_keep_off_in_values, components)))],
        )
    if not nodes:
        return
    accept = [
        f"--accept={key}" for key in dict.fromkeys(change.key for change in changes if change.needs_consent)
    ]
    stop = switch_off(cluster.of_kind(*PER_NODE))
    canary = max(nodes, key=lambda name: bool(plan.migrations[name].resources))
    agreed = " Each --accept agrees to one of the changes above." if accept else ""
    then = " Then stop the operator's plugin and labeller there; its drivers stay." if stop else ""
    if any(plan.migrations[name].from_hami for name in nodes):
        then += " The pods that run there keep HAMi's library, and with it their memory limit."
    yield Instruction(
        f"Move one node, and try it.{agreed}{then}",
        [shlex.join(["gpuherd", "migrate", "apply", canary, *accept]), *stop],
    )
    if len(nodes) > 1:
        yield Instruction(
            "Move the others.", [shlex.join(["gpuherd", "migrate", "apply", "--all", *accept]), *stop]
        )
    if with_mps := [name for name in nodes if cluster.nodes[name].metadata.labels.get(MPS_CAPABLE) == "true"]:
        yield Instruction(
            f"Uncordon {some_of('node', with_mps)}, each once it has moved and NVIDIA's MPS daemon "
            "has left it. That daemon puts the GPUs back into the default compute mode as it stops."
        )


def _removal_steps(cluster: ClusterState) -> Iterator[Instruction]:
    """Yields the step that removes the old stack.

    NFD's master goes first, since it would take the loss of a worker for the loss of that node's features.
    """
    nfd = cluster.of_kind(ComponentKind.NFD_MASTER) + cluster.of_kind(
        ComponentKind.NFD_GC, ComponentKind.NFD_WORKER
    )
    commands, by_operator = [], [component for component in cluster.components if component.switches]
    for release in (candidate for candidate in cluster.releases if isinstance(candidate, Release)):
        if release.chart.metadata.name == "gpu-operator":
            values = ["nfd.enabled=false"]
            if by_operator:
                values += ["devicePlugin.enabled=false", "gfd.enabled=false"]
            commands.append(shlex.join(release.upgrade(*values)))
            nfd, by_operator = [component for component in nfd if not _is_of(component, release)], []
        elif release.chart.metadata.name in ("node-feature-discovery", *_NVIDIA_CHARTS):
            commands.append(_uninstall(release))
            nfd = [component for component in nfd if not _is_of(component, release)]
    commands += (kubectl("delete", component.workload) for component in nfd)
    if by_operator:
        off = {"spec": {"devicePlugin": {"enabled": False}, "gfd": {"enabled": False}}}
        owners = (
            owner.name for component in by_operator for owner in component.workload.metadata.owner_references
        )
        policy = next(owners, "cluster-policy")
        commands.append(
            shlex.join(["kubectl", "patch", "clusterpolicy", policy, "--type=merge", "-p", json.dumps(off)])
        )
    followed = {owner.uid for pool in cluster.pools if (owner := source_of(pool))}  # their pools would go too
    commands += (
        kubectl("delete", plugin) for plugin in cluster.intel_objects if plugin.metadata.uid not in followed
    )
    for component in cluster.of_kind(*PER_NODE, ComponentKind.GAS, ComponentKind.HAMI_SCHEDULER):
        sources = (
            owner_reference
            for owner_reference in component.workload.metadata.owner_references
            if owner_reference.kind == GpuDevicePlugin.kind
        )
        if not component.switches and all(owner.uid in followed for owner in sources):
            own = labelled_release(component.workload)
            if own and own.chart.metadata.name in (*_NVIDIA_CHARTS, "hami"):
                commands.append(_uninstall(own))  # or the release's next upgrade would make it anew
            else:
                commands.append(kubectl("delete", component.workload))
    commands += (kubectl("delete", webhook, "--ignore-not-found") for webhook in cluster.hami_webhooks)
    if cluster.of_kind(ComponentKind.HAMI_PLUGIN):  # or a later install of HAMi would find them locked
        commands.append(
            shlex.join(["kubectl", "annotate", "nodes", "-l", MIGRATION, f"{LOCK}-", f"{REGISTER}-"])
        )
    if commands:
        text = "Once every node has moved, and you will not go back, remove the old stack."
        if cluster.of_kind(ComponentKind.NFD_MASTER):
            text += " Keep NFD's CRDs: your rules and their labels would go with them."
        if cluster.of_kind(ComponentKind.HAMI_PLUGIN):
            text += " Keep HAMi's files and NVIDIA's runtime on each node until HAMi's pods there have ended."
        if followed:
            text += " Stop Intel's operator first, and keep its objects and their CRD: the pools follow them."
        yield Instruction(text, list(dict.fromkeys(commands)))


def keep_off(component: StackComponent) -> str | None:
    """Returns the command that keeps a component's DaemonSet off moved nodes, or None if that is done."""
    if _leaves_moved_nodes(component) and KEPT_OFF in component.workload.metadata.labels:
        return None
    spec = {
        "updateStrategy": {"type": "OnDelete", "rollingUpdate": None},  # a restart takes its resources away
        "template": {"spec": {"affinity": _affinity_for_unmoved_nodes(component)}},
    }
    return patch(component.workload, spec, {KEPT_OFF: "true"})


def _keep_off_in_values(component: StackComponent) -> str | None:
    """Returns the Helm command that repeats `keep_off` in the values of an NVIDIA chart, or None.

    NVIDIA's charts set the affinity themselves, so an upgrade would try to undo the patch.
    """
    release = labelled_release(component.workload)
    if not (release and release.chart.metadata.name in _NVIDIA_CHARTS and keep_off(component)):
        return None
    affinity = json.dumps(_affinity_for_unmoved_nodes(component), separators=(",", ":"))
    values = f"affinity={affinity}", 'updateStrategy={"type":"OnDelete"}'
    return shlex.join(release.upgrade(*values, flag="--set-json"))


def _leaves_moved_nodes(component: StackComponent) -> bool:
    terms = component.workload.spec.template.spec.terms
    return bool(terms) and all(_NOT_MOVED in term.match_expressions for term in terms)


def _affinity_for_unmoved_nodes(component: StackComponent) -> dict[str, object]:
    narrowed = [
        replace(term, match_expressions=tuple(dict.fromkeys((*term.match_expressions, _NOT_MOVED))))
        for term in component.workload.spec.template.spec.terms or [NodeSelectorTerm()]
    ]
    required = {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": to_builtins(narrowed)}
    }
    return {"nodeAffinity": required}


def switch_off(components: Iterable[StackComponent]) -> list[str]:
    """Returns the command, if one is needed, that turns off the operator's components on moved nodes."""
    keys = sorted({key for component in components for key in component.switches})
    chosen = ",".join((f"{MIGRATION}={DONE}", *keys[:1]))
    label = ["kubectl", "label", "nodes", "-l", chosen, "--overwrite"]
    return [shlex.join([*label, *(f"{key}=false" for key in keys)])] if keys else []


def switch_on(components: Iterable[StackComponent], nodes: Iterable[ApiObject]) -> tuple[list[str], str]:
    """Returns the nodes on which the operator's components are off, and the command that turns them on."""
    switches = sorted({key for component in components for key in component.switches})
    off = {
        node.name: keys
        for node in nodes
        if (keys := [key for key in switches if node.metadata.labels.get(key) == "false"])
    }
    labels = [f"{key}=true" for key in switches if any(key in keys for keys in off.values())]
    return list(off), shlex.join(["kubectl", "label", "nodes", *off, "--overwrite", *labels])


def _uninstall(release: Release) -> str:
    return shlex.join(["helm", "uninstall", release.name, "-n", release.namespace, "--no-hooks"])


def _is_of(component: StackComponent, release: Release) -> bool:
    return release_of(component.workload) == (release.namespace, release.name)


def _extender(cluster: ClusterState) -> str:
    return f"{CONTROLLER_SERVICE}.{cluster.namespace}.svc.cluster.local"
