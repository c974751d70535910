"""Finds the limits that the old stack puts on a share of a GPU, and that gpuherd would not."""

from collections.abc import Collection, Iterator

from gpuherd.apis.gpuherd.gpu_pool import GpuPool
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.limits import LimitProblem, MemoryLimit
from gpuherd.migration.diff import Difference
from gpuherd.migration.plugin_config import Limit
from gpuherd.pools.membership import settings_of


def lost_limits(before: Collection[Limit], herd_node: HerdNode, pool: GpuPool) -> Iterator[Difference]:
    """Yields a difference for each cause by which new shares in `pool` would lack a limit in `before`.

    A GPU that is offered only whole needs no limit.
    """
    spec = settings_of(pool)
    shared = [(kind, problem) for kind, problem in _probed(herd_node) if spec.max_shares_with(kind) > 1]
    if spec.cooperative_limits or not shared:
        return
    if "memory" in before:
        if spec.has_plain_slots:
            causes = {f"pool {pool.name} is plain, and has no cooperativeLimits"}
        elif spec.enforcement == "Off":
            causes = {f"pool {pool.name} has enforcement Off"}
        else:
            causes = {_cause(problem) for kind, problem in shared if kind == "none"}
        yield from (Difference("limit", "memory-limit", "", cause) for cause in sorted(causes))
    if "compute" in before:
        cause = "only MPS limits compute, and the pool does not turn it on with cooperativeLimits"
        yield Difference("limit", "compute-limit", "", cause)


def _probed(herd_node: HerdNode) -> list[tuple[MemoryLimit, LimitProblem | None]]:
    """Returns, for each of NVIDIA's GPUs, the memory limit that works there, and why none does."""
    status = herd_node.status
    if status.discovered:
        gpus = status.discovered.inventory.of_vendor("nvidia").gpus
        return [(gpu.memory_limit, gpu.limit_problem) for gpu in gpus]
    # The agent serves already, as when an interrupted move is finished.
    problems = {name: problem for problem in status.limit_problems for name in problem.gpus}
    return [(gpu.memory_limit, problems.get(gpu.name)) for gpu in status.gpus if gpu.vendor == "nvidia"]


def _cause(problem: LimitProblem | None) -> str:
    if not problem:
        return "the agent has not found that the GPU's driver can set one"
    return f"{problem.cause}; {problem.fix}" if problem.fix else problem.cause
