"""What can be wrong with labelling."""

from collections.abc import Iterator
from contextlib import suppress

from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.label_settings import GPU_SOURCES
from gpuherd.apis.k8s.core import Node
from gpuherd.diagnostics.doctor.findings import Finding
from gpuherd.diagnostics.install_state import InstallState
from gpuherd.labels.node_patch import NewerFormatError, is_tracked_by_nfd, owned_keys

_AMD_KEYS = {"amd.com/gpu.device-id", "beta.amd.com/gpu.device-id"}


def other_labellers(install: InstallState) -> Iterator[Finding]:
    """Reports other programs that label nodes. On a node that gpuherd only observes, that is just a note."""
    served = {node.name for node in install.of(HerdNode) if node.spec.mode != "Observe"}
    fix = "take its labels over with `gpuherd migrate`; to keep it, pass --ignore RivalLabeller"
    for node in install.of(Node):
        for labeller in _labellers(node):
            finding = Finding("RivalLabeller", f"{labeller} writes labels there", fix, (node.name,))
            yield finding if node.name in served else finding._replace(severity="note")


def _labellers(node: Node) -> Iterator[str]:
    if is_tracked_by_nfd(node):
        yield "node-feature-discovery"
    if "nvidia.com/gfd.timestamp" in node.metadata.labels:
        yield "NVIDIA's gpu-feature-discovery"
    with suppress(NewerFormatError):
        if _AMD_KEYS.intersection(node.metadata.labels).difference(owned_keys(node).labels):
            yield "AMD's node labeller"


def feature_problems(install_state: InstallState) -> Iterator[Finding]:
    """Reports failed feature sources and feature problems. A GPU source's failure is among the GPU
    problems.
    """
    for node in install_state.of(HerdNode):
        if not (report := node.status.features):
            continue
        for name, source in report.sources.items():
            if source.error and name not in GPU_SOURCES:
                message = f"the source {name} keeps its last labels: {source.error}"
                yield Finding(
                    "SourceFailed", message, "make the source readable for the agent again", (node.name,)
                )
        for problem in report.problems:
            fix = "fix the cause; `gpuherd labels` on the node shows the result"
            yield Finding("FeatureProblem", problem, fix, (node.name,), "note" if report.request else "error")
