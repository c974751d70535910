"""What the planner remembers from one plan to the next. All times are in seconds."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from gpuherd.apis.gpuherd.herd_node import ServingMode
from gpuherd.modes.rules import CHANGE_SECONDS, PlannedChange

SCHEDULER_SECONDS = 15.0  # for the scheduler to place a pod; its longest back-off is ten
OPENING_SECONDS = 30.0  # for a node that has changed to offer its GPUs; a kubelet reports every ten
MOST_ATTEMPTS = 3  # failed attempts for one pod before a pause
PAUSE_SECONDS = 300.0
FIRST_RETRY_SECONDS = 10.0  # after a change has timed out. It doubles each time, up to PAUSE_SECONDS


class PodHistory:
    """The nodes on which a pod seemed to fit, and on which the scheduler did not place it."""

    def __init__(self) -> None:
        self.refused: set[str] = set()
        self._failures = 0
        self._fits_since: float | None = None
        self._pause = PAUSE_SECONDS
        self._forget_at: float | None = None

    @property
    def awaits_scheduler(self) -> bool:
        """Whether the pod seems to fit, and the scheduler is still being given time to place it."""
        return self._fits_since is not None

    @property
    def may_try_again(self) -> bool:
        return self._failures < MOST_ATTEMPTS

    def note_no_fit(self) -> None:
        self._fits_since = None

    def note_fit(self, nodes: Collection[str], now: float, *, any_idle: bool) -> None:
        """Records that the pod seems to fit on these nodes without a change of mode.

        After `SCHEDULER_SECONDS` the nodes count as refused. That is a failed attempt only if one of them is
        idle: otherwise their other GPU pods may be what keeps the pod off.
        """
        if self._fits_since is None:
            self._fits_since = now
        elif now - self._fits_since > SCHEDULER_SECONDS:
            self.refused.update(nodes)
            self._fits_since, self._forget_at = None, now + self._pause
            if any_idle:
                self._failures += 1

    def forget_if_due(self, now: float) -> None:
        """Forgets the refusals after a pause, since their cause may have been fixed. Each pause doubles."""
        if self._forget_at is not None and now >= self._forget_at:
            self.refused, self._failures, self._forget_at = set(), 0, None
            self._pause *= 2


class _Timeout(NamedTuple):
    """The last time that a change timed out, and how long the planner then leaves it alone."""

    at: float
    pause: float


class NodeHistory:
    """The changes that have been planned lately, and how long each has taken."""

    def __init__(self) -> None:
        self._planned_at: dict[tuple[str, ServingMode], float] = {}
        self._ended_at: dict[str, float] = {}
        self._timeouts: dict[tuple[str, ServingMode], _Timeout] = {}

    @property
    def any_change_is_recent(self) -> bool:
        return bool(self._planned_at or self._ended_at)

    def has_changed_lately(self, node: str) -> bool:
        """Returns whether a change of the node is planned, or has recently left the plan.

        Only such a node can be expected to offer its GPUs soon. Any other node that offers nothing may have a
        dead agent.
        """
        is_planned = (node, "DRA") in self._planned_at or (node, "DevicePlugin") in self._planned_at
        return is_planned or node in self._ended_at

    def has_timed_out(self, node: str, mode: ServingMode) -> bool:
        """Returns whether the node's change to this mode has timed out lately."""
        return (node, mode) in self._timeouts

    def is_paused(self, node: str, mode: ServingMode, now: float) -> bool:
        """Returns whether it is too soon to try a change again that has timed out.

        The first pause is short, since the cause may have been a restart of the API server or the agent. The
        pauses grow for a cause that lasts, such as a kubelet that keeps holding a GPU.
        """
        timeout = self._timeouts.get((node, mode))
        return timeout is not None and now - timeout.at <= timeout.pause

    def note_plan(self, changes: Iterable[PlannedChange], now: float) -> None:
        """Records a plan. A change that has been planned for over `CHANGE_SECONDS` has timed out."""
        planned = {
            (change.node, change.mode): self._planned_at.get((change.node, change.mode), now)
            for change in changes
        }
        for node, _ in self._planned_at.keys() - planned.keys():
            self._ended_at[node] = now
        for change, since in planned.items():
            if now - since > CHANGE_SECONDS:
                last = self._timeouts.get(change)
                pause = min(2 * last.pause, PAUSE_SECONDS) if last else FIRST_RETRY_SECONDS
                self._timeouts[change] = _Timeout(now, pause)
        self._planned_at = planned

    def forget_if_due(self, now: float) -> None:
        self._ended_at = {node: at for node, at in self._ended_at.items() if now - at < OPENING_SECONDS}
        self._timeouts = {
            change: timeout
            for change, timeout in self._timeouts.items()
            if now - timeout.at < timeout.pause + PAUSE_SECONDS
        }
