"""The devices that a pod has picked so far on one node, and what they have used up."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from gpuherd.apis.k8s.versions import SchedulerBug
from gpuherd.scheduler_sim.device_index import DeviceIndex
from gpuherd.scheduler_sim.device_state import CounterName, DeviceStates
from gpuherd.scheduler_sim.match_table import MatchTable, Values
from gpuherd.scheduler_sim.reasons import FailureReason, ReasonCode
from gpuherd.scheduler_sim.requests import ClaimConstraint, ResolvedRequest


class SearchContext(NamedTuple):
    """The inputs that stay the same throughout the search for one pod's devices."""

    device_index: DeviceIndex
    states: DeviceStates
    table: MatchTable
    defects: frozenset[SchedulerBug]
    # Constraints, or all counters, that the search leaves out in order to find what blocks the pod.
    ignored: frozenset[ClaimConstraint | ReasonCode] = frozenset()


class ChosenDevice(NamedTuple):
    """A device that the search has picked for a request."""

    request: ResolvedRequest
    device: int
    slot: int  # the device's position among the request's devices
    consumed_counters: bool  # whether picking the device consumed shared counters


class SchedulerAbortError(Exception):
    """Raised where the scheduler would abandon the pod's whole attempt, or crash."""

    def __init__(
        self, code: ReasonCode, message: str, request: ResolvedRequest, device: int | None = None
    ) -> None:
        self.problem, self.request, self.device = FailureReason(code, message), request, device


class AllocationState:
    """Holds the devices picked so far on one node, and the counters and constraint values that they use.

    Unless a scheduler bug is modelled, `rollback` undoes `allocate` exactly, and a refusal changes nothing.
    """

    def __init__(self, context: SearchContext) -> None:
        self.chosen: list[ChosenDevice] = []
        self.sizes = Counter[str]()  # by claim
        self.leaks = 0  # how often a scheduler bug has left state that should have been undone
        self._device_index, self._states, self._table, self._defects, self._ignored = context
        self._users: dict[int, list[ResolvedRequest]] = defaultdict(list)
        self._counters: dict[int, dict[CounterName, int]] = {}
        self._values: dict[ClaimConstraint, dict[Hashable, Values]] = defaultdict(dict)
        # By constraint, the values shared by every device accepted since the constraint's first device.
        self._narrowed: dict[ClaimConstraint, Values] = {}

    def is_taken(self, request: ResolvedRequest, device: int) -> bool:
        """Returns whether another claim or an earlier pick keeps the request from the device.

        A request with admin access is blocked only by a pick of its own claim.
        """
        if self._table.match(request, device).held:
            return True
        if not (users := self._users[device]) or self._states.state(device).shareable:
            return False
        return not request.spec.admin_access or any(user.claim == request.claim for user in users)

    def has_room(self, request: ResolvedRequest, device: int) -> bool:
        """Returns whether the device has the capacity for the request, on top of the pod's earlier picks."""
        match = self._table.match(request, device)
        if not (match.has_capacity and self._users[device] and self._states.state(device).shareable):
            return match.has_capacity
        charges = [self._table.match(user, device).charge for user in (request, *self._users[device])]
        return all(sum(charge[name] for charge in charges) <= free for name, free in match.free.items())

    def allocate(self, request: ResolvedRequest, device: int, slot: int) -> bool:
        """Picks the device for the request. Returns False if a counter, taint, constraint or capacity forbids
        that.
        """
        chosen = ChosenDevice(request, device, slot, self._consumes_counters(request, device))
        if chosen.consumed_counters and min(self._consume_counters(device, 1).values(), default=0) < 0:
            self._consume_counters(device, -1)
            return False
        if self._table.match(request, device).taints or not self._satisfies_constraints(chosen):
            self._release_counters(chosen, leaking=True)
            return False
        by_slot = SchedulerBug.CAPACITY_BY_SLOT in self._defects
        if not self.has_room(request, self._wrongly_checked_device(chosen) if by_slot else device):
            self._release_counters(chosen, leaking=True)
            if by_slot:  # the scheduler has marked the device as taken by now, and leaves it so
                self._note_values(chosen, ("left behind", self.leaks))
                users = self._users[device]
                if not self._states.state(device).shareable:
                    users.append(request)
                self.leaks += bool(request.constraints or not self._states.state(device).shareable)
            return False
        self._note_values(chosen, (request, slot))
        self._users[device].append(request)
        self.sizes[request.claim] += 1
        self.chosen.append(chosen)
        return True

    def rollback(self) -> None:
        """Undoes the latest successful `allocate`."""
        request, device, slot, _ = chosen = self.chosen.pop()
        self.sizes[request.claim] -= 1
        self._users[device].remove(request)
        for constraint in request.constraints:
            self._values[constraint].pop(self._key(constraint, request, (request, slot)), None)
        self._release_counters(chosen, leaking=self._states.state(device).shareable)

    def _wrongly_checked_device(self, chosen: ChosenDevice) -> int:
        """Returns the device whose capacity a scheduler with CAPACITY_BY_SLOT checks in place of the chosen
        device's.
        """
        span = self._device_index.spans[self._device_index.slice_of[chosen.device]]
        if chosen.slot >= len(span):
            raise SchedulerAbortError(
                ReasonCode.SCHEDULER_DEFECT,
                SchedulerBug.CAPACITY_BY_SLOT.value,
                chosen.request,
                chosen.device,
            )
        return span[chosen.slot]

    def _consumes_counters(self, request: ResolvedRequest, device: int) -> bool:
        state = self._states.state(device)
        if not state.counters or ReasonCode.INSUFFICIENT_COUNTERS in self._ignored:
            return False
        if state.shareable and (state.used or self._users[device]):
            return SchedulerBug.COUNTERS_PER_SHARE in self._defects
        if request.all and SchedulerBug.ALL_WITH_COUNTERS in self._defects:
            raise SchedulerAbortError(
                ReasonCode.SCHEDULER_DEFECT, SchedulerBug.ALL_WITH_COUNTERS.value, request, device
            )
        return True

    def _consume_counters(self, device: int, times: int) -> dict[CounterName, int]:
        scope, at_first = self._states.counters(self._device_index.slice_of[device])
        left = self._counters.get(scope) or self._counters.setdefault(scope, at_first.copy())
        for name, amount in self._states.state(device).counters:
            left[name] = left.get(name, 0) - amount * times
        return left

    def _release_counters(self, chosen: ChosenDevice, leaking: bool) -> None:
        if chosen.consumed_counters and leaking and SchedulerBug.LEAKS_COUNTERS in self._defects:
            self.leaks += 1
        elif chosen.consumed_counters:
            self._consume_counters(chosen.device, -1)

    def _satisfies_constraints(self, chosen: ChosenDevice) -> bool:
        for constraint in chosen.request.constraints:
            if constraint not in self._ignored and not self._satisfies(constraint, chosen.device):
                if chosen.request.all:
                    message = f"it asks for all devices, and they do not satisfy {constraint}"
                    raise SchedulerAbortError(
                        ReasonCode.CONSTRAINT_UNSATISFIED, message, chosen.request, chosen.device
                    )
                return False
        return True

    def _satisfies(self, constraint: ClaimConstraint, device: int) -> bool:
        """Returns whether the device satisfies the constraint, given the earlier picks.

        List attributes match if they all share a value, and are distinct if no two share a value.
        """
        values, others = self._value(constraint, device), self._values[constraint].values()
        if constraint.distinct:
            return bool(values) and all(map(values.isdisjoint, others))
        common = values.intersection(*others)
        if SchedulerBug.MATCH_STAYS_NARROW in self._defects:
            if others:
                common &= self._narrowed[constraint]
            if common:
                self._narrowed[constraint] = common
        return bool(common)

    def _note_values(self, chosen: ChosenDevice, key: Hashable) -> None:
        for constraint in chosen.request.constraints:
            self._values[constraint][self._key(constraint, chosen.request, key)] = self._value(
                constraint, chosen.device
            )

    def _key(self, constraint: ClaimConstraint, request: ResolvedRequest, key: Hashable) -> Hashable:
        return (
            request.request if constraint.distinct and SchedulerBug.DISTINCT_FORGETS in self._defects else key
        )

    def _value(self, constraint: ClaimConstraint, device: int) -> Values:
        values = self._table.values(constraint, device)
        if values and constraint.distinct and SchedulerBug.DISTINCT_BY_DEVICE in self._defects:
            return frozenset({("device", device)})
        return values
