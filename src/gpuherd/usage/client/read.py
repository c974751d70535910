"""Reads the fleet's usage from its agents, through the API server's proxy to pods."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from gpuherd.accounting import allocations
from gpuherd.accounting.client.read import read_holders
from gpuherd.apis.gpuherd.names import AGENT_ACCOUNT, CHART_OBJECTS, COMPONENT_LABEL
from gpuherd.apis.gpuherd.usage import ROUTE, UsageReport
from gpuherd.apis.k8s.manifests import ClusterRoleBinding
from gpuherd.apis.k8s.workloads import ProgramPod
from gpuherd.kube.batch import for_each
from gpuherd.kube.client import Client, ListOptions
from gpuherd.kube.errors import ApiError, KubeError
from gpuherd.usage.top import TopReport, build_top_report

READER_ROLE = "gpuherd-usage-reader"
_USUAL_NAMESPACE = "gpuherd"
_TIMEOUT = 5.0
# Failures with no success among them. Without a limit, a firewall would cost minutes of timeouts.
_GIVE_UP_AFTER = 32


class UsageSnapshot(NamedTuple):
    report: TopReport
    notice: str  # why usage is missing, if any is


async def install_namespace(client: Client) -> str:
    """Returns the namespace that gpuherd is installed in, from the agent's ClusterRoleBinding.

    Any tenant can label a pod as an agent, but no tenant can change this binding.
    """
    with suppress(ApiError):
        for subject in (await client.get(ClusterRoleBinding, AGENT_ACCOUNT)).subjects:
            return subject.namespace
    return _USUAL_NAMESPACE


async def read_usage(client: Client, own_namespace: str, selector: str, namespace: str) -> UsageSnapshot:
    """Returns the report for `gpuherd top`. A node whose agent cannot be read shows only reservations."""
    nodes, claims, pods = await read_holders(client, selector, namespace)
    held = list(allocations.of_cluster(nodes, claims, pods))
    nodes = [node for node in nodes if node.status.gpus]
    if namespace:
        used = {allocation.node for allocation in held}
        nodes = [node for node in nodes if node.name in used]
    reports, notice = await _ask_agents(client, own_namespace, {node.name for node in nodes})
    return UsageSnapshot(build_top_report(nodes, held, reports, namespace), notice)


async def _ask_agents(
    client: Client, namespace: str, nodes: Collection[str]
) -> tuple[dict[str, UsageReport], str]:
    reports: dict[str, UsageReport] = {}
    failures: dict[str, KubeError] = {}

    async def ask(agent: ProgramPod) -> None:
        if reports or len(failures) < _GIVE_UP_AFTER:
            try:
                report = await client.proxied(agent, agent.health_port, ROUTE, UsageReport, _TIMEOUT)
                # During an upgrade a node has two agents, and one of them reports no GPUs.
                if report.gpus or agent.spec.node_name not in reports:
                    reports[agent.spec.node_name] = report
            except KubeError as error:
                if isinstance(error, ApiError) and error.forbidden:
                    raise
                failures[agent.spec.node_name] = error

    try:
        labels = f"{CHART_OBJECTS},{COMPONENT_LABEL}=agent"
        agents = (
            await client.list(ListOptions(ProgramPod, namespace, "status.phase=Running", labels))
            if nodes
            else []
        )
        await for_each((agent for agent in agents if agent.spec.node_name in nodes), ask)
    except ApiError as error:
        if not error.forbidden:
            raise
        cause = f"to read usage, you need the Role {READER_ROLE} in namespace {namespace}"
        return {}, f"Showing only reservations: {cause}."
    if not (silent := sorted(set(nodes) - reports.keys())):
        return reports, ""
    first = min(failures, default=silent[0])
    cause = _cause(first, failures.get(first), namespace)
    if reports:
        return reports, f"Showing only reservations for {len(silent)} of {len(nodes)} nodes: {cause}."
    return reports, f"Showing only reservations: {cause}."


def _cause(node: str, error: KubeError | None, namespace: str) -> str:
    if error is None:
        return f"node {node} has no running agent pod in namespace {namespace}"
    if isinstance(error, ApiError) and error.not_found:
        return f"the agent of node {node} takes no samples; see the chart's usage.enabled"
    return f"the API server gets no answer from the agent of node {node}: {error}"
