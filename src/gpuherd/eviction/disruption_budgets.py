"""Whether disruption budgets let several pods go at once. The Eviction API answers for one pod only."""

from collections.abc import Collection, Iterable

from gpuherd.apis.k8s.core import DisruptionBudget, Pod


def check_disruption_budgets(pods: Collection[Pod], budgets: Iterable[DisruptionBudget]) -> str | None:
    """Returns why a budget forbids evicting all the pods together, or None if none does."""
    for budget in budgets:
        selector, allowed = budget.spec.selector, budget.status.disruptions_allowed
        # A pod that is not ready takes nothing from a budget.
        needed = sum(pod.ready and selector.matches(pod.metadata.labels) for pod in pods) if selector else 0
        if needed > allowed:
            together = f"{needed} pods share a claim and must be evicted together"
            return f"{together}, but the disruption budget {budget.name} allows {allowed}"
    return None
