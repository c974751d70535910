"""Finds what has to be fixed before a node can move."""

import shlex
from collections.abc import Collection, Iterator

from gpuherd.apis.external.gpu_operator import MPS_CAPABLE
from gpuherd.apis.external.hami_protocol import AMD_REGISTER, REGISTER, registered_gpus
from gpuherd.apis.external.nfd import PREFIX
from gpuherd.apis.gpuherd.conditions import RUNTIME_WITHOUT_CDI
from gpuherd.apis.gpuherd.features import FeatureReport, SourceReport
from gpuherd.apis.gpuherd.gpu_pool import GpuPool
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.migration import DONE, MIGRATION
from gpuherd.apis.gpuherd.names import NOT_INSTALLED
from gpuherd.apis.gpuherd.problems import Problem, split_advice
from gpuherd.apis.k8s.core import Node
from gpuherd.diagnostics.doctor.findings import Finding
from gpuherd.diagnostics.doctor.install import APPLY_AGAIN, is_enforced
from gpuherd.diagnostics.install_state import Unread
from gpuherd.kubelet.runtime_info import RuntimeInfo
from gpuherd.migration.cluster_state import ClusterState
from gpuherd.migration.components import PLUGINS, ComponentKind, is_true
from gpuherd.pools.gpu_status import MAX_TEXT
from gpuherd.pools.membership import VENDOR_DRA_DRIVERS
from gpuherd.util.digest import digest

NO_REPORT = "NoReport"
_PRUNES = "removes NFD's labels from every node that has not moved, and so stops the pods that select on them"


def of_cluster(cluster: ClusterState) -> Iterator[Finding]:
    """Yields the blockers that concern the whole cluster: gpuherd's install, and NFD's pruning of labels."""
    if not (controller := cluster.component("controller")):
        fix = "install it with observeOnly=true, which changes nothing, and plan again"
        yield Finding("NotInstalled", NOT_INSTALLED, fix)
    elif any(component.has_flag("--no-labels") for component in cluster.install.components) or (
        controller.label_settings and controller.label_settings.no_publish
    ):
        yield Finding("LabelsOff", "gpuherd would not maintain the labels", "turn the chart's labels on")
    elif cluster.nfd_runs and not cluster.observe_only and not is_enforced(cluster.install, "migration"):
        message = (
            "NFD would take a node back: the admission policy gpuherd-migration is missing or not enforced"
        )
        yield Finding("NoPolicy", message, APPLY_AGAIN)
    for release in cluster.releases:
        if isinstance(release, Unread):
            fix = "make sure that the release's postDeleteCleanup is false, and pass --ignore PruneHook"
            yield Finding(
                "PruneHook", f"NFD's chart may have a hook that prunes labels: {release.reason}", fix
            )
        elif switch := release.prune_switch:
            fix = shlex.join(release.upgrade(f"{switch}=false"))
            message = (
                f"uninstalling Helm's release {release.namespace}/{release.name} runs a hook that {_PRUNES}"
            )
            older = "before NFD 0.18 it cannot be switched off: uninstall only with --no-hooks"
            yield Finding("PruneHook", f"{message} ({older}, and pass --ignore PruneHook)", fix)
    for component in cluster.of_kind(ComponentKind.NFD_MASTER):
        if "prune" in component.flags:
            where = [
                component.workload.kind.lower(),
                component.workload.name,
                f"--namespace={component.workload.metadata.namespace}",
            ]
            yield Finding(
                "PruneHook", f"{component} prunes: it {_PRUNES}", shlex.join(["kubectl", "delete", *where])
            )


def missing_report(herd_node: HerdNode | None) -> Finding | None:
    """Returns a blocker unless the node's agent has reported on the present settings and rules."""
    features = herd_node and herd_node.status.features
    if not (herd_node and herd_node.status.conditions):
        fix = "see that the agent's nodeSelector and tolerations let it run there; `gpuherd doctor` says more"
        return Finding(NO_REPORT, "no agent has reported", fix)
    if not (herd_node.current and features and features.request == digest(herd_node.spec.features)):
        fix = "plan again in a minute; if this persists, see `gpuherd doctor`"
        return Finding(NO_REPORT, "its agent has not reported on the present settings and rules", fix)
    return None


def idle_plugins(cluster: ClusterState, node: Node, offering: Collection[str]) -> Iterator[Finding]:
    """Yields a blocker for each plugin that should run on the node but offers no GPU, or is for WSL.

    The move would stop such a plugin, and no pool would take its place. `offering` names the vendors whose
    plugins do offer GPUs.
    """
    herd_node = cluster.herd_nodes.get(node.name)
    present = {gpu.vendor for gpu in herd_node.status.gpus} if herd_node else set()
    for vendor, kinds in PLUGINS.items():
        for component in (candidate for candidate in cluster.of_kind(*kinds) if candidate.selects(node)):
            if is_true(component.flags.get("wsl", "")):
                yield Finding(
                    "Wsl", "gpuherd does not serve WSL's dxg", "leave these nodes with Intel's plugin"
                )
            elif vendor not in offering and (vendor in present or component.switches):
                fix = "wait until it does; if it never should, pass --ignore PluginIdle"
                message = f"{component.kind} is meant to run there, and offers no GPU yet"
                yield Finding("PluginIdle", message, fix)


def of_mps(cluster: ClusterState, node: Node) -> Iterator[Finding]:
    """Yields a blocker if NVIDIA's MPS daemon has clients on the node, or could get some.

    Its clients end when it stops. While it runs, the GPUs are in exclusive-process mode, and so gpuherd's own
    MPS servers could not open them.
    """
    labels = node.metadata.labels
    if labels.get(MPS_CAPABLE) != "true" or labels.get(MIGRATION) == DONE:
        return
    if cluster.gpu_pods.get(node.name) or not node.spec.unschedulable:
        message = "NVIDIA's MPS daemon has to stop before gpuherd's can serve, and that ends its clients"
        fix = "cordon the Node, and end its GPU pods; uncordon it once the move has stopped NVIDIA's daemon"
        yield Finding("Mps", message, fix)


def of_hami(node: Node, pool: GpuPool | None, from_hami: bool) -> Iterator[Finding]:
    """Yields a blocker for each reason why the node's pool could not adopt HAMi's pods, or keep HAMi off."""
    annotations = node.metadata.annotations
    if AMD_REGISTER in annotations:
        fix = f"end those pods, stop that plugin, and remove the Node's annotation {AMD_REGISTER}"
        yield Finding("HamiAmd", "HAMi shares AMD's GPUs there, and gpuherd cannot adopt those pods", fix)
    if from_hami and pool and not pool.spec.fractional:
        message = f"pool {pool.name} is not fractional, and so cannot tell which GPUs HAMi's pods have"
        yield Finding("HamiPool", message, "set fractional: true in the pool")
    if from_hami:
        try:
            registered_gpus(annotations.get(REGISTER, ""))
        except ValueError:
            message = f"HAMi's scheduler cannot be kept off: {REGISTER} is missing, or not that of HAMi 2.10"
            yield Finding("HamiVersion", message, "upgrade HAMi, and see that its plugin runs there")


def of_node(node: Node, herd_node: HerdNode | None, needs_cdi: bool) -> Iterator[Finding]:
    """Yields the blockers that one node's labels and report show."""
    labels = node.metadata.labels
    discovered = herd_node and herd_node.status.discovered
    if needs_cdi:
        name, _, version = node.status.node_info.container_runtime_version.partition("://")
        if problem := (discovered and discovered.runtime_problem) or RuntimeInfo(name, version).cdi_problem():
            cause, fix = split_advice(problem)
            yield Finding(RUNTIME_WITHOUT_CDI, f"its pool needs CDI, and {cause}", fix)
    # If the runtime lacks CDI and the pool needs none, NVIDIA's runtime will go on serving.
    if herd_node and discovered and (needs_cdi or not discovered.runtime_problem):
        for error in sorted({gpu.spec_error for gpu in discovered.inventory.gpus if gpu.spec_error}):
            yield _no_cdi_spec(error, herd_node.status.problem_details)
    if discovered and discovered.checkpoint_problem:
        message = f"its running pods cannot be adopted: {discovered.checkpoint_problem}"
        yield Finding("CheckpointUnread", message, "check the chart's devicePluginDir")
    if herd_node and (drivers := VENDOR_DRA_DRIVERS.intersection(herd_node.spec.served_by)):
        fix = "remove it and its claims' pods, then `kubectl delete herdnode NODE`"
        yield Finding("DraDriver", f"the claims of the DRA driver {min(drivers)} cannot be adopted", fix)
    if herd_node and herd_node.status.features:
        yield from _failed_sources(herd_node.status.features, labels)


def _no_cdi_spec(spec_error: str, details: Collection[Problem]) -> Finding:
    """Returns the blocker for a GPU's `spec_error`, with the cause and the fix of the problem behind it.

    The report lacks that problem if its CRD is outdated, or if it lists other problems in its place.
    """
    plain = Problem(cause=spec_error, fix="fix the cause; `gpuherd doctor` says more")
    problem = next((problem for problem in details if problem.advice[:MAX_TEXT] == spec_error), plain)
    return Finding("NoCdiSpec", f"a GPU's containers would get no libraries: {problem.cause}", problem.fix)


def _failed_sources(report: FeatureReport, labels: Collection[str]) -> Iterator[Finding]:
    """Yields a blocker for each source of labels that the agent cannot read."""
    for name, source in report.sources.items():
        if source.partial:
            message = f"the agent cannot read the source {name}, so its labels would go stale: {source.error}"
            yield Finding("SourceFailed", message, "fix the cause; `gpuherd doctor` says more")
        elif source.missing and any(_would_be_lost(key, name, source) for key in labels):
            message = (
                f"the agent cannot read the source {name}, so its labels would be lost: {source.missing}"
            )
            yield Finding("SourceFailed", message, "see that the chart's hostRoot shows the node's own files")


def _would_be_lost(label: str, name: str, source: SourceReport) -> bool:
    return label.startswith(f"{PREFIX}{name}-") and label.removeprefix(PREFIX) not in source.labels
