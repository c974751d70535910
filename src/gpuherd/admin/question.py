"""From what was given to `why` to its answer: files, the live cluster, or the one laid over the other."""

import asyncio
from dataclasses import dataclass, field, replace

from gpuherd.admin.files import Filed, read_files
from gpuherd.allocation.cluster import Cluster, Scheduler
from gpuherd.allocation.selectors import Memory
from gpuherd.allocation.solver import Solver
from gpuherd.explanation.answer import Answer
from gpuherd.explanation.explain import explain
from gpuherd.explanation.subjects import Subject, Target, choose, find
from gpuherd.kube.credentials import Credentials, NoClusterError
from gpuherd.model.api import HerdNode
from gpuherd.model.dra import ResourceClaim, ResourceSlice
from gpuherd.model.scheduling import Node, Pod, Workload
from gpuherd.model.versions import KubeVersion
from gpuherd.support.cel import Cel

_OF_A_CLUSTER = (ResourceSlice, Node, HerdNode)


@dataclass(frozen=True)
class Question:
    target: Target | None = None
    files: tuple[str, ...] = ()
    namespace: str | None = None
    live: bool | None = None  # None: unless the files describe a cluster
    version: KubeVersion | None = None
    gates: dict[str, bool] = field(default_factory=dict)
    every_device: bool = False
    kubeconfig: str | None = None
    context: str | None = None


def answer(question: Question) -> Answer:
    with Cel() as cel:
        filed = read_files(question.files)
        credentials = _credentials(question, filed)
        namespace = question.namespace or (credentials.access.namespace if credentials else "default")
        filed = [one.within(namespace) for one in filed]
        cluster, workloads = (
            _live(credentials, question.target, namespace, filed) if credentials else (Cluster(), [])
        )
        given = [
            Subject(one.kind, one.found.key, one.found) for one in filed if isinstance(one.found, Workload)
        ]
        workloads = list({one[:2]: one for one in (*workloads, *given)}.values())
        cluster = replace(
            _overlaid(cluster, filed),
            version=question.version or cluster.version,
            gates={**cluster.gates, **question.gates},
        )
        if question.target:
            subject = find(question.target, namespace, bool(question.namespace), cluster, workloads)
        else:
            subject = choose(namespace, cluster, workloads)
        solver = Solver(cluster.with_assumed_nodes(), Scheduler.of(cluster), Memory(cel))
        return explain(subject, solver, every_device=question.every_device)


def _credentials(question: Question, filed: list[Filed]) -> Credentials | None:
    asked_for = question.live or not question.files
    describe_one = any(isinstance(one.found, _OF_A_CLUSTER) for one in filed)
    if question.live is False or (describe_one and not asked_for):
        return None
    try:
        return Credentials.find(question.kubeconfig, question.context)
    except NoClusterError:
        if asked_for or question.context:
            raise
        return None


def _live(
    credentials: Credentials, target: Target | None, namespace: str, filed: list[Filed]
) -> tuple[Cluster, list[Subject]]:
    from gpuherd.admin.snapshot import read_cluster  # aiohttp is slow to load, and a file needs none

    pods = [one for one in filed if isinstance(one.found, Pod | Workload)]
    if target and any(
        (one.kind.lower(), one.found.name) == (target.kind.lower(), target.name) for one in pods
    ):
        target = None
    namespaces = {one.found.metadata.namespace for one in filed} - {""} | {namespace}
    return asyncio.run(read_cluster(credentials, target, namespaces))


def _overlaid(cluster: Cluster, filed: list[Filed]) -> Cluster:
    """Applying a claim's manifest again leaves it its devices."""

    def changes(one: Filed) -> bool:
        present = isinstance(one.found, ResourceClaim) and cluster.claims.get(one.found.key)
        return not (present and isinstance(one.found, ResourceClaim) and present.spec == one.found.spec)

    objects = (one.found for one in filed if not isinstance(one.found, Workload) and changes(one))
    return replace(cluster.having(objects), files={(one.kind, one.found.key): one.file for one in filed})
