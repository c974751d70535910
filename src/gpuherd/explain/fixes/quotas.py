"""Candidate fixes for a pod that one of HAMi's quotas holds back."""

from collections.abc import Iterator

from gpuherd.explain.analysis import Analysis
from gpuherd.explain.answer import FixChange
from gpuherd.explain.fixes.patches import CandidateFix, escaped, put
from gpuherd.placement.hami_quotas import usage_of
from gpuherd.util.text import joined


def raise_quota(analysis: Analysis) -> Iterator[CandidateFix]:
    """Proposes, node by node, the limits under which the pod could have that node's largest GPUs."""
    simulation = analysis.simulation
    pod, simulator = simulation.pod, simulation.simulator
    if not simulation.gpu_request.quota_caps:
        return
    limits, used = simulator.quota_of(pod.metadata.namespace)
    for node_analysis in analysis.nodes:
        herd_node = simulator.cluster.herd_nodes.get(node_analysis.node)
        if not herd_node or node_analysis.node_filter_failure:
            continue
        needed = usage_of(pod, herd_node, {})
        changes, steps = [], []
        for quota, key, _, resource, hard in limits:
            if needed[resource] and (total := used[resource] + needed[resource]) > hard:
                operation = put(f"/spec/hard/{escaped(key)}", str(total))
                changes.append(FixChange(quota.kind, quota.name, quota.metadata.namespace, (operation,)))
                steps.append(f"{key} of {quota.kind} {quota.name} to {total}")
        if changes:
            yield CandidateFix(f"raise {joined(steps)}", tuple(changes), node_analysis.node)
