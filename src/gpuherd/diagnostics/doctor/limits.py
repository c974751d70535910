"""What keeps shares from being limited."""

from collections.abc import Iterator

from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.diagnostics.doctor.findings import Finding
from gpuherd.diagnostics.install_state import InstallState


def missing_limits(install: InstallState) -> Iterator[Finding]:
    """Reports what each node lacks for its pool's limits, and the pods whose limit could not be set."""
    for node in install.of(HerdNode):
        if node.spec.serves and not node.silent:
            yield from (finding._replace(nodes=(node.name,)) for finding in _on_node(node))


def _on_node(node: HerdNode) -> Iterator[Finding]:
    spec = node.spec
    has_sized_shares = not spec.has_plain_slots or spec.automatic
    for problem in node.status.limit_problems:
        if problem.reason == "Mps":
            yield Finding("MpsProblem", problem.cause, problem.fix)
        elif has_sized_shares and spec.enforcement == "Required":
            message = f"GPUs are offered only whole, since {problem.cause}"
            fix = problem.fix or "to share them without a limit, put them in a pool with enforcement Auto"
            is_expected = problem.reason in ("UnsupportedGpu", "UnlimitedNeighbour")
            yield Finding("NoMemoryLimit", message, fix, severity="note" if is_expected else "error")
        elif has_sized_shares:
            message = f"shares are measured but not limited, since {problem.cause}"
            fix = problem.fix or "to act on what is measured, set the pool's onOveruse"
            yield Finding("NoMemoryLimit", message, fix, severity="note")
    if not has_sized_shares and spec.enforcement == "Required" and spec.max_shares > 1:
        message = "GPUs are offered only whole, since a plain pool's slots have no size that could be limited"
        yield Finding(
            "NoMemoryLimit", message, "set the pool's fractional to true, or its enforcement to Auto"
        )
    for entry in node.status.unlimited_pods:
        if entry.failed:
            message = f"pod {entry.pod} runs without a memory limit on {entry.gpu}, since {entry.cause}"
            yield Finding("GpuLimitNotSet", message, "remove that cause, and create the pod again")
