"""The search for all of a pod's devices on one node, with the node's slices in one order.

The search is depth first, like the scheduler's, since the order decides which errors and bugs are met. Unlike
the scheduler, the search skips a position that differs from a dead end only in which of several equal devices
were picked.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

from gpuherd.apis.k8s.resource import MAX_RESULTS
from gpuherd.apis.k8s.versions import KubeVersion, SchedulerBug
from gpuherd.scheduler_sim.allocation_state import (
    AllocationState,
    ChosenDevice,
    SchedulerAbortError,
    SearchContext,
)
from gpuherd.scheduler_sim.device_index import DevicePool
from gpuherd.scheduler_sim.reasons import FailureReason, ReasonCode
from gpuherd.scheduler_sim.requests import Alternatives, ResolvedRequest


class StepLimitError(Exception):
    """Raised when a search has used up its steps, or recurses too deeply."""


@dataclass
class StepLimit:
    """The number of search steps that are left. Spending more raises StepLimitError."""

    steps: int

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise StepLimitError


class DeviceSearch:
    """One backtracking search over one node's ResourceSlice pools, in the order given."""

    def __init__(
        self,
        context: SearchContext,
        version: KubeVersion,
        requests: Sequence[Alternatives],
        pools: Sequence[DevicePool],
        out_of_reach: Collection[int],
        step_limit: StepLimit,
    ) -> None:
        self.effort = 0  # how many positions the scheduler visits, including any skipped here
        self._context = context
        self._version = version
        self._requests = requests
        self._pools = pools
        self._out_of_reach = out_of_reach
        self._step_limit = step_limit
        self._state = AllocationState(context)
        self._candidate_lists: dict[ResolvedRequest, list[int | FailureReason]] = {}
        self._dead_ends: dict[Hashable, int] = {}  # by position, the effort that exploring it took
        alternatives = [request for choices in requests for request in choices]
        self._slots = max(
            (MAX_RESULTS if request.all else request.count for request in alternatives), default=0
        )
        # These scheduler bugs tell equal devices apart, or remember in which order they came.
        erratic = context.defects & {SchedulerBug.DISTINCT_BY_DEVICE, SchedulerBug.DISTINCT_FORGETS}
        constraints = [constraint for request in alternatives for constraint in request.constraints]
        narrows = SchedulerBug.MATCH_STAYS_NARROW in context.defects and any(
            map(context.table.has_lists, constraints)
        )
        self._may_skip_dead_ends = not (
            narrows or (erratic and any(constraint.distinct for constraint in constraints))
        )

    def run(self) -> list[ChosenDevice] | None:
        """Returns the devices that the scheduler would pick, or None if the requests do not fit.

        Raises SchedulerAbortError where the scheduler would abort, and StepLimitError when the steps run out.
        """
        least = Counter[str]()
        for index, choices in enumerate(self._requests):
            for request in choices:
                if request.all and not self._can_list_all(request):
                    return None
                self._candidate_lists[request] = list(
                    self._all_devices(request, choices) if request.all else self._candidates_for(request)
                )
            least[(claim := choices[0].claim)] += min(map(self._count, choices))
            complete = all(later[0].claim != claim for later in self._requests[index + 1 :])
            if complete and least[claim] > MAX_RESULTS:
                message = f"its claim would get {least[claim]} devices, and one can hold {MAX_RESULTS}"
                raise SchedulerAbortError(ReasonCode.INVALID_REQUEST, message, choices[0])
        try:
            return self._state.chosen if self._serve(0) else None
        except RecursionError:
            raise StepLimitError from None

    def _count(self, request: ResolvedRequest) -> int:
        return len(self._candidate_lists[request]) if request.all else request.count

    def _devices(self, pool: DevicePool) -> Iterator[int]:
        return (device for index in pool.slices for device in self._context.device_index.spans[index])

    def _candidates_for(self, request: ResolvedRequest) -> Iterator[int | FailureReason]:
        """Yields, in order, the candidate devices of a request with a count, and the flaws that abort the
        search.
        """
        for pool in self._pools:
            if pool.flaw and not pool.usable:
                if not self._version.validates_whole_pools:
                    yield pool.flaw
                continue
            for device in self._devices(pool):
                match = self._context.table.match(request, device)
                suits = not match.mismatch and match.has_capacity and device not in self._out_of_reach
                if not match.held and (suits or match.fails):
                    yield device

    def _can_list_all(self, request: ResolvedRequest) -> bool:
        """Returns False if a flawed ResourceSlice pool rules this node out for a request of mode All.

        With ALL_STOPS_AT_POOL the flaw aborts the pod's whole attempt instead, in `_all_devices`.
        """
        if SchedulerBug.ALL_STOPS_AT_POOL in self._context.defects:
            return True
        for pool in self._pools:
            if pool.flaw:
                return False
            for device in self._devices(pool):
                self._check(request, device)
        return True

    def _all_devices(self, request: ResolvedRequest, choices: Alternatives) -> Iterator[int]:
        """Yields the devices that a request of mode All needs, including held and tainted devices."""
        chooser = request
        if (
            SchedulerBug.ALL_IN_ALTERNATIVE in self._context.defects
            and choices[0].all
            and choices[1:2] == (request,)
        ):
            chooser = choices[0]  # the scheduler reuses what the first alternative's selectors said
        for pool in self._pools:
            if pool.flaw:
                raise SchedulerAbortError(
                    pool.flaw.code, f"it asks for all devices, and {pool.flaw.message}", request
                )
            for device in self._devices(pool):
                self._check(chooser, device)
                selected = not self._context.table.match(chooser, device).mismatch
                if selected and device not in self._out_of_reach and self._is_large_enough(request, device):
                    yield device

    def _is_large_enough(self, request: ResolvedRequest, device: int) -> bool:
        if SchedulerBug.ALL_SKIPS_FULL in self._context.defects:
            return self._state.has_room(request, device)
        return not self._context.table.match(request, device).lacks

    def _check(self, request: ResolvedRequest, device: int) -> None:
        if (mismatch := self._context.table.match(request, device).mismatch) and mismatch.error:
            raise SchedulerAbortError(ReasonCode.SELECTOR_ERROR, mismatch.error, request, device)

    def _serve(self, step: int) -> bool:
        """Allocates request number `step` and all later requests, trying each request's alternatives in
        order.
        """
        if step == len(self._requests):
            return True
        return any(self._fill(step, request, 0, 0) for request in self._requests[step])

    def _fill(self, step: int, request: ResolvedRequest, slot: int, start: int) -> bool:
        """Picks the request's devices from position `slot` onwards, and then serves the next request."""
        state, count = self._state, self._count(request)
        self.effort += 1
        if slot >= count:
            return bool(count) and self._serve(step + 1)
        if state.sizes[request.claim] + count - slot > MAX_RESULTS:
            return False
        self._step_limit.spend(1 + len(state.chosen) // 4)
        position, effort, leaks = (request, slot, start, self._picked()), self.effort, state.leaks
        if position in self._dead_ends:
            self.effort += self._dead_ends[position]
            return False
        bugs = self._context.defects
        then = self._requests[step][0] if request.all and SchedulerBug.ALL_IN_ALTERNATIVE in bugs else request
        onwards = not request.all and SchedulerBug.REPEATS_SHARED_DEVICE not in bugs
        for index, device in self._candidates(request, slot, start):
            if state.allocate(request, device, slot):
                if self._fill(step, then, slot + 1, index + 1 if onwards else 0):
                    return True
                state.rollback()
        if self._may_skip_dead_ends and state.leaks == leaks:
            self._dead_ends[position] = self.effort - effort
        return False

    def _candidates(self, request: ResolvedRequest, slot: int, start: int) -> Iterator[tuple[int, int]]:
        candidates = self._candidate_lists[request]
        self._step_limit.spend(len(candidates) // 8)
        for index in [slot] if request.all else range(start, len(candidates)):
            if isinstance(device := candidates[index], FailureReason):
                raise SchedulerAbortError(device.code, device.message, request)
            if self._state.is_taken(request, device):
                continue
            if not request.all:
                self._check(request, device)
            if request.all or self._state.has_room(request, device):
                yield index, device

    def _picked(self) -> Hashable:
        """Returns a key for the devices picked so far, in which equal devices are interchangeable."""
        device_index, states, table, bugs, _ = self._context
        users = defaultdict(list)
        for chosen in self._state.chosen:
            users[chosen.device].append(chosen.request)
        alike = Counter[Hashable]()
        for device, requests in users.items():
            index = device_index.slice_of[device]
            checked = (
                SchedulerBug.CAPACITY_BY_SLOT in bugs
                and device - device_index.spans[index].start < self._slots
            )
            # After a leak, a device may be marked as taken while an equal device is not.
            unique = self._state.leaks or (checked and states.state(device).shareable)
            alike[device if unique else table.equivalence_class_of[device], index, *requests] += 1
        return self._state.leaks, frozenset(alike.items())
