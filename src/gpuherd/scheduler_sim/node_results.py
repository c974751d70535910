"""The possible outcomes of allocating a pod's claims on one node, over all orders of the node's slices."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, islice, permutations, product
from typing import NamedTuple, TypeVar

from gpuherd.apis.k8s.resource import MAX_RESULTS
from gpuherd.apis.k8s.versions import SchedulerBug
from gpuherd.scheduler_sim.allocation_state import ChosenDevice, SchedulerAbortError, SearchContext
from gpuherd.scheduler_sim.cluster import Scheduler
from gpuherd.scheduler_sim.device_index import DevicePool
from gpuherd.scheduler_sim.requests import Alternatives, ResolvedRequest
from gpuherd.scheduler_sim.search import DeviceSearch, StepLimit, StepLimitError

T = TypeVar("T")

_MAX_ORDERS = 48
# The scheduler gives up on a node after 10 s, which it may need to visit this many search positions.
_SCHEDULER_TIMEOUT_STEPS = 2_000_000


class NodeResult(NamedTuple):
    """The outcomes of the search on one node. Several can hold at once, if the order of the slices
    decides.
    """

    chosen: list[ChosenDevice] | None = None  # the devices found on the first equivalent node
    refused: bool = False
    abort: SchedulerAbortError | None = None
    unknown: str = ""  # why the outcome cannot be determined

    @property
    def fits(self) -> bool:
        """Returns whether the claims fit in every order that was tried."""
        return self.chosen is not None and not (self.refused or self.abort or self.unknown)

    @property
    def may_fit(self) -> bool:
        """Returns whether the claims fit in some order, or the outcome is unknown."""
        return self.chosen is not None or bool(self.unknown)

    @property
    def always_aborts(self) -> bool:
        """Returns whether the scheduler abandons the pod's attempt in every order that was tried."""
        return bool(self.abort) and not (self.may_fit or self.refused)


_REFUSED = NodeResult(refused=True)


class NodeResults:
    """Searches nodes for a pod's devices. Nodes that are alike in all that the pod looks at are searched
    once.
    """

    def __init__(self, context: SearchContext, scheduler: Scheduler, step_limit: StepLimit) -> None:
        self._context = context
        self._version = scheduler.version
        self._in_order = scheduler.searches_in_order
        self._step_limit = step_limit
        self._known: dict[Hashable, NodeResult] = {}
        self._numbers: dict[Hashable, int] = {}
        self._equivalence_keys: dict[tuple[int, ...], int] = {}  # by a pool's slices
        self._has_counters = any(state.counters for state in context.states.states)
        matches = context.table.matches
        self._open = {
            request: {class_id for class_id, match in by_class.items() if match.open}
            for request, by_class in matches.items()
        }
        self._failing = {
            request: {class_id for class_id, match in by_class.items() if match.fails}
            for request, by_class in matches.items()
        }

    def on(self, node: str, requests: tuple[Alternatives, ...]) -> NodeResult:
        """Returns the outcome of allocating the requests on the node."""
        device_index, class_id_of = self._context.device_index, self._context.table.equivalence_class_of
        pools = device_index.pools.get(node, []) if requests else []
        out_of_reach = device_index.out_of_reach(node) if requests else []
        cache_key = requests, tuple(map(self._equivalence_key, pools)), tuple(out_of_reach)
        if (known := self._known.get(cache_key)) is None:
            spans = (device_index.spans[index] for pool in pools for index in pool.slices)
            class_ids = [class_id_of[device] for span in spans for device in span]
            known = self._known[cache_key] = self._compute(requests, pools, class_ids, set(out_of_reach))
        return known

    def _equivalence_key(self, pool: DevicePool) -> int:
        """Returns a number that is equal for ResourceSlice pools that the search cannot tell apart."""
        if pool.slices not in self._equivalence_keys:
            device_index, states, table, *_ = self._context
            facts: list[Hashable] = [pool.flaw and pool.flaw.code]
            for index in pool.slices:
                span = device_index.spans[index]
                left = tuple(states.counters(index)[1].items()) if self._has_counters else ()
                grouped = self._has_counters and device_index.has_compatibility_groups(index)
                facts.append((tuple(table.equivalence_class_of[span.start : span.stop]), left, grouped))
            self._equivalence_keys[pool.slices] = self._numbers.setdefault(tuple(facts), len(self._numbers))
        return self._equivalence_keys[pool.slices]

    def _compute(
        self,
        requests: Sequence[Alternatives],
        pools: list[DevicePool],
        class_ids: list[int],
        out_of_reach: set[int],
    ) -> NodeResult:
        alternatives = [request for choices in requests for request in choices]
        may_abort = self._may_abort(alternatives, pools, class_ids)
        if not may_abort and not all(
            any(self._has_enough(request, class_ids) for request in choices) for choices in requests
        ):
            return _REFUSED
        orders = (
            self._orders(alternatives, pools)
            if may_abort or self._may_leak(alternatives, class_ids)
            else iter([pools])
        )
        outcome = NodeResult()
        for order in islice(orders, _MAX_ORDERS):
            outcome = self._with_order(outcome, self._context, requests, order, out_of_reach)
        if not outcome.may_fit and next(orders, None):
            # A leak only removes options, so claims that do not fit without leaks fit in no order.
            other_bugs = self._context.defects - {SchedulerBug.LEAKS_COUNTERS, SchedulerBug.CAPACITY_BY_SLOT}
            context = self._context._replace(defects=other_bugs)
            if not self._with_order(NodeResult(), context, requests, pools, out_of_reach).refused:
                return outcome._replace(
                    unknown=f"its slices have more than {_MAX_ORDERS} orders, and the order matters"
                )
        return outcome

    def _with_order(
        self,
        so_far: NodeResult,
        context: SearchContext,
        requests: Sequence[Alternatives],
        pools: list[DevicePool],
        out_of_reach: set[int],
    ) -> NodeResult:
        """Searches the slices in one order, and merges the outcome into `so_far`."""
        search = DeviceSearch(context, self._version, requests, pools, out_of_reach, self._step_limit)
        try:
            chosen_devices = search.run()
        except SchedulerAbortError as abort:
            return so_far._replace(abort=so_far.abort or abort)
        except StepLimitError:
            return so_far._replace(unknown="there are too many ways to combine its devices")
        if chosen_devices is None:
            return so_far._replace(refused=True)
        device_index = context.device_index
        counted = (chosen.device for chosen in chosen_devices if context.states.state(chosen.device).counters)
        if any(device_index.has_compatibility_groups(device_index.slice_of[device]) for device in counted):
            return so_far._replace(unknown="the devices fit, unless their compatibilityGroups forbid it")
        if search.effort > _SCHEDULER_TIMEOUT_STEPS:
            return so_far._replace(
                unknown="the devices fit, but the scheduler may run out of time to find them"
            )
        return so_far._replace(chosen=so_far.chosen or chosen_devices)

    def _has_enough(self, request: ResolvedRequest, class_ids: list[int]) -> bool:
        usable = list(filter(self._open[request].__contains__, class_ids))
        if len(usable) >= request.count:
            return True
        repeats = SchedulerBug.REPEATS_SHARED_DEVICE in self._context.defects
        return repeats and any(self._context.states.state(class_id).shareable for class_id in usable)

    def _may_abort(
        self, requests: list[ResolvedRequest], pools: list[DevicePool], class_ids: list[int]
    ) -> bool:
        """Returns whether some order of the slices might make the scheduler abandon the pod's attempt."""
        most = max((request.count for request in requests), default=0)
        spans = self._context.device_index.spans
        return (
            any(request.all or not self._failing[request].isdisjoint(class_ids) for request in requests)
            or sum(request.count for request in requests) > MAX_RESULTS
            or not (self._version.validates_whole_pools or all(pool.usable for pool in pools))
            or (
                SchedulerBug.CAPACITY_BY_SLOT in self._context.defects
                and any(0 < len(spans[index]) < most for pool in pools for index in pool.slices)
            )
        )

    def _may_leak(self, requests: list[ResolvedRequest], class_ids: list[int]) -> bool:
        """Returns whether a scheduler bug might make the outcome depend on the order of the slices."""
        bugs = self._context.defects
        return (
            SchedulerBug.CAPACITY_BY_SLOT in bugs
            or (
                SchedulerBug.DISTINCT_FORGETS in bugs
                and any(constraint.distinct for request in requests for constraint in request.constraints)
            )
            or (
                SchedulerBug.LEAKS_COUNTERS in bugs
                and any(self._context.states.state(class_id).counters for class_id in class_ids)
            )
        )

    def _orders(self, requests: list[ResolvedRequest], pools: list[DevicePool]) -> Iterator[list[DevicePool]]:
        """Yields the orders of the slices that differ for some request.

        Rotations come before other permutations, so that each slice is first in one of the earliest orders.
        """
        device_index, _, table, *_ = self._context

        def seen_by(request: ResolvedRequest, pool: DevicePool, index: int) -> bool:
            matches = (table.match(request, device) for device in device_index.spans[index])
            return not pool.usable or any(match.fails or not match.mismatch for match in matches)

        views = [
            {index for pool in pools for index in pool.slices if seen_by(request, pool, index)}
            for request in requests
        ]
        contested = set[int]().union(*(view for view in views if len(view) > 1))
        if self._in_order or not contested:
            yield pools
            return
        moving = [pool for pool in pools if contested.intersection(pool.slices)]
        still = [pool for pool in pools if pool not in moving]
        inner = [list(islice(_arrangements(pool.slices), _MAX_ORDERS + 1)) for pool in moving]
        for slices in product(*inner):
            arranged = [pool._replace(slices=order) for pool, order in zip(moving, slices, strict=True)]
            yield from ([*order, *still] for order in _arrangements(tuple(arranged)))


def _arrangements(items: tuple[T, ...]) -> Iterator[tuple[T, ...]]:
    rotations = [items[start:] + items[:start] for start in range(len(items))]
    return chain(rotations, (order for order in permutations(items) if order not in rotations))
