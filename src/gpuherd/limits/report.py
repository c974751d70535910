"""What an agent reports about limits: why GPUs have none, and which pods run without one."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from gpuherd.apis.gpuherd.gpu import Inventory
from gpuherd.apis.gpuherd.herd_node import HerdNodeSpec
from gpuherd.apis.gpuherd.limits import LimitProblem, UnlimitedPod
from gpuherd.limits.shares import Holding
from gpuherd.pools.gpu_status import MAX_TEXT, eligible

_MAX_PODS = 50
_UNLIMITED_NEIGHBOUR = LimitProblem(
    "UnlimitedNeighbour",
    "a pod that has no limit is on the GPU",
    "the GPU is shared again when that pod has ended",
)


def without_sharing_beside_unlimited(inventory: Inventory, holdings: Iterable[Holding]) -> Inventory:
    """Marks each GPU that has a share without a limit, so that `Required` puts no other pod beside it."""
    names = {holding.gpu.name for holding in holdings if holding.lacks_a_limit}
    gpus = (
        replace(gpu, memory_limit="none", limit_problem=_UNLIMITED_NEIGHBOUR)
        if gpu.name in names and gpu.memory_limit == "kernel"
        else gpu
        for gpu in inventory.gpus
    )
    return replace(inventory, gpus=tuple(gpus))


def limit_problems(
    spec: HerdNodeSpec, inventory: Inventory, of_mps: Mapping[str, LimitProblem]
) -> tuple[LimitProblem, ...]:
    """Returns each problem once, with its GPUs. A pool that shares no GPU has none."""
    if spec.max_shares == 1:
        return ()
    names = defaultdict(list)
    for gpu in eligible(spec, inventory):
        for problem in filter(None, (gpu.limit_problem, of_mps.get(gpu.name))):
            names[replace(problem, cause=problem.cause[:MAX_TEXT])].append(gpu.name)
    return tuple(replace(problem, gpus=tuple(gpus)) for problem, gpus in names.items())


def unlimited_pods(
    pods: Mapping[str, Sequence[Holding]],
    failures: Mapping[tuple[str, str], str],
    names: Mapping[str, Collection[str]],
) -> tuple[UnlimitedPod, ...]:
    """Returns the pods without a limit, those that should have had one first.

    `failures` has the causes by pod UID and GPU. `names` has each pod's namespace and name, by UID.
    """
    causes = dict(sorted(failures.items()))
    for uid, holdings in sorted(pods.items()):
        for holding in holdings:
            if holding.is_reported_as_unlimited:
                cause = (
                    "its share is older than the limit" if holding.share.memory else "it asks for no memory"
                )
                causes.setdefault((uid, holding.gpu.name), cause)
    entries = (
        UnlimitedPod(
            "/".join(names.get(uid, [uid])), uid, gpu, cause[:MAX_TEXT], failed=(uid, gpu) in failures
        )
        for (uid, gpu), cause in causes.items()
    )
    return tuple(entries)[:_MAX_PODS]
