"""Evicting a pod through the Eviction API, which respects disruption budgets."""

from enum import Enum, auto
from typing import NamedTuple

from gpuherd.apis.k8s.core import Pod
from gpuherd.kube.client import Client
from gpuherd.kube.errors import ApiError


class EvictionOutcome(Enum):
    EVICTED = auto()  # or the pod was already gone; in a dry run, the pod would be evicted
    BLOCKED_BY_BUDGET = auto()
    CONFLICT = auto()  # as when another pod has taken the name
    FORBIDDEN = auto()  # by RBAC or by admission
    FAILED = auto()  # any other error status


class EvictionResult(NamedTuple):
    outcome: EvictionOutcome
    error: ApiError | None = None  # set unless the pod was evicted

    @property
    def evicted(self) -> bool:
        return self.outcome is EvictionOutcome.EVICTED

    @property
    def message(self) -> str:
        """The API server's reason for refusing the eviction."""
        return (self.error.budget or str(self.error)) if self.error else ""

    def raise_if_refused(self) -> None:
        if self.error:
            raise self.error


async def evict_pod(client: Client, pod: Pod, *, dry_run: bool = False) -> EvictionResult:
    """Evicts the pod, and never a later one of the same name. Raises KubeError only if no answer comes."""
    try:
        await client.evict(pod, dry_run=dry_run)
    except ApiError as error:
        if not error.not_found:
            return EvictionResult(_outcome_of(error), error)
    return EvictionResult(EvictionOutcome.EVICTED)


def _outcome_of(error: ApiError) -> EvictionOutcome:
    if error.is_conflict_or_gone:
        return EvictionOutcome.CONFLICT
    if error.budget:
        return EvictionOutcome.BLOCKED_BY_BUDGET
    return EvictionOutcome.FORBIDDEN if error.forbidden else EvictionOutcome.FAILED
