"""The search for fixes, which simulates candidates singly and then in combination until the pod fits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from gpuherd.apis.k8s.core_full import Pod
from gpuherd.apis.k8s.resource import ResourceClaim
from gpuherd.explain.analysis import Analysis
from gpuherd.explain.answer import Fix, FixChange
from gpuherd.explain.fixes import claims, pods, quotas, selectors
from gpuherd.explain.fixes.patches import CandidateFix, applied, key_of
from gpuherd.explain.text import holders
from gpuherd.scheduler_sim.selectors import InvalidSelectorError, UnknownTypeError
from gpuherd.scheduler_sim.simulator import SimulationResult, Simulator

# Each proposer yields its likeliest candidate first. The proposers that cost the user least come first.
_PROPOSERS: tuple[Callable[[Analysis], Iterator[CandidateFix]], ...] = (
    pods.fix_prefilter,
    claims.correct_names,
    pods.correct_names,
    selectors.correct_keys,
    selectors.correct_types,
    selectors.add_has_check,
    pods.wait,
    claims.tolerate,
    claims.ask_for_less,
    claims.ask_for_fewer,
    pods.ask_for_less,
    pods.add_memory_request,
    quotas.raise_quota,
    pods.fix_node_filter,
    claims.drop_constraint,
    selectors.change_value,
    selectors.drop_clause,
    pods.drop_constraint_annotation,
)
_MOST_FIXES = 4
_MOST_STEPS = 3  # in one fix
_TRIES = 3  # of each proposer
_NODE_BUDGET = 250  # the most simulations of a single node, in all
_CLUSTER_BUDGET = 240_000  # the budget for simulations of the whole cluster, counted in devices
_SEARCH_STEPS = 20_000


class _BudgetExhaustedError(Exception):
    """Raised when the budget of simulations is used up."""


class _Attempt(NamedTuple):
    steps: tuple[CandidateFix, ...]
    analysis: Analysis  # of the simulation with the steps applied


def fixes_for(analysis: Analysis) -> list[Fix]:
    """Returns fixes with which the pod fits in simulation. Steps are combined only where fewer will
    not do.
    """
    trials, fixes, attempts = _Trials(analysis.simulation), dict[str, Fix](), [_Attempt((), analysis)]
    with suppress(_BudgetExhaustedError):
        for _ in range(_MOST_STEPS):
            attempts, earlier = [], attempts
            for attempt, propose in ((attempt, propose) for attempt in earlier for propose in _PROPOSERS):
                if len(fixes) == _MOST_FIXES or (fixes and attempt.steps):
                    break
                for candidate in islice(propose(attempt.analysis), _TRIES):
                    if any(_overrides(candidate, other) for other in attempt.steps):
                        continue
                    candidates, simulation = trials.run((*attempt.steps, candidate))
                    if simulation and simulation.verdict:
                        fix = _to_fix(candidates)
                        fixes[fix.message] = fix
                        break
                    attempts += [_Attempt(candidates, Analysis(simulation))] if simulation else []
    return list(fixes.values())


class _Trials:
    """Simulates candidates within a budget.

    A candidate is tried first on its own node, which is quick, so that the whole cluster only has to confirm
    it.
    """

    def __init__(self, simulation: SimulationResult) -> None:
        self._cluster_simulator, self._pod = simulation.simulator, simulation.pod
        self._node_simulators: dict[str, Simulator] = {}
        self._node_budget = _NODE_BUDGET
        self._cluster_budget = min(
            max(_CLUSTER_BUDGET // (len(self._cluster_simulator.device_index.devices) + 1), _MOST_FIXES), 100
        )

    def run(
        self, candidates: tuple[CandidateFix, ...]
    ) -> tuple[tuple[CandidateFix, ...], SimulationResult | None]:
        """Returns the candidates without their needless deletions, and the simulation with them applied."""
        if node := candidates[-1].node:
            if not ((simulation := self._simulate_on(node, _changes(candidates))) and simulation.verdict):
                return candidates, simulation
            candidates = self._pruned(candidates, node)
        if (left := self._cluster_budget - 1) < 0:
            raise _BudgetExhaustedError
        self._cluster_budget = left
        return candidates, _simulated(self._cluster_simulator, self._pod, _changes(candidates))

    def _simulate_on(self, node: str, changes: Sequence[FixChange]) -> SimulationResult | None:
        if (left := self._node_budget - 1) < 0:
            raise _BudgetExhaustedError
        self._node_budget = left
        if node not in self._node_simulators:
            self._node_simulators[node] = self._cluster_simulator.only(node, self._pod)
        return _simulated(self._node_simulators[node], self._pod, changes)

    def _pruned(self, candidates: tuple[CandidateFix, ...], node: str) -> tuple[CandidateFix, ...]:
        """Drops the deletions that the pod does not need, from the last backwards and as many at once as
        possible.
        """
        patches = [change for change in _changes(candidates) if not change.delete]
        needed = list(dict.fromkeys(change for change in _changes(candidates) if change.delete))
        end, size = len(needed), len(needed)
        while end:
            size = min(size, end)
            fewer = needed[: end - size] + needed[end:]
            if (simulation := self._simulate_on(node, patches + fewer)) and simulation.verdict:
                needed, end = fewer, end - size
            elif size > 1:
                size //= 2
            else:
                end -= 1
        fixes = [candidate for candidate in candidates if candidate.message]
        if needed:
            fixes.append(CandidateFix("", tuple(needed), node))
        return tuple(fixes)


def _overrides(step: CandidateFix, earlier: CandidateFix) -> bool:
    """Returns whether the step repeats an earlier step or sets the same field.

    A CEL expression is exempt, because it may need several edits.
    """

    def fields(candidate: CandidateFix) -> set[tuple[str, str]]:
        paths = (
            (change.name, operation["path"]) for change in candidate.changes for operation in change.patch
        )
        return {path for path in paths if not path[1].endswith("/expression")}

    return step.changes == earlier.changes or not fields(step).isdisjoint(fields(earlier))


def _changes(candidates: Sequence[CandidateFix]) -> list[FixChange]:
    return [change for candidate in candidates for change in candidate.changes]


def _simulated(simulator: Simulator, pod: Pod, changes: Sequence[FixChange]) -> SimulationResult | None:
    try:
        simulator, pod = applied(simulator, pod, changes)
        return simulator.simulate(pod, _SEARCH_STEPS)
    except (InvalidSelectorError, UnknownTypeError):  # an edit has broken an expression
        return None


def _to_fix(candidates: Sequence[CandidateFix]) -> Fix:
    parts = [candidate.message for candidate in candidates if candidate.message]
    for kind, words in (
        (Pod.kind, "wait for {} to end"),
        (ResourceClaim.kind, "delete {}, which no pod uses"),
    ):
        if names := holders(
            (kind, key_of(fix_change))
            for fix_change in _changes(candidates)
            if fix_change.delete and fix_change.kind == kind
        ):
            parts.append(words.format(names))
    message = "; and ".join(parts)
    return Fix(message[0].upper() + message[1:], tuple(_changes(candidates)))
