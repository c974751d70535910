"""Which CPUs each container of a node runs on."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpuherd.util.cpuset import CpuSet
from gpuherd.util.errors import HerdError

_STARTING_SECONDS = 30.0  # after this, a container that was never started no longer blocks others


@dataclass
class PinnedContainer:
    """A container, with the CPUs that it has claimed and the CPUs that it runs on."""

    id: str
    claimed: CpuSet  # empty: the container runs in the shared pool
    present: CpuSet | None = None  # the CPUs that it runs on; None: all
    created: float | None = None  # when it was created; None once it has started
    sure: bool = True  # false if the runtime may have lost the last change to `present`


class Pinning:
    """Tracks the node's containers, and works out which must move to other CPUs.

    The shared pool is the CPUs that no claim's container uses, or is about to use. A runtime applies changes
    safely only in the answer to its own call, and its last call about a pod comes before the pod's claim is
    unprepared. So CPUs return to the pool when their container stops.
    """

    def __init__(self) -> None:
        self.online: CpuSet = frozenset()
        self._containers: dict[str, PinnedContainer] = {}
        self._awaited: dict[str, CpuSet] = {}  # by claim: CPUs whose container has yet to be created

    @property
    def in_use(self) -> CpuSet:
        """The CPUs that are outside the shared pool."""
        return frozenset[int]().union(
            *(container.claimed for container in self._containers.values()), *self._awaited.values()
        )

    def expect(self, claim: str, cpus: CpuSet) -> None:
        """Reserves a prepared claim's CPUs, so that new containers stay off them from now on."""
        self._awaited[claim] = cpus
        self._arrived(self._containers.values())  # a restarted kubelet prepares running pods' claims again

    def release(self, claim: str, cpus: CpuSet) -> None:
        """Returns an unprepared claim's CPUs to the shared pool."""
        self._awaited.pop(claim, None)
        for container in self._containers.values():  # a pod may have used these CPUs without naming the claim
            container.claimed -= cpus

    def synchronize(self, containers: Iterable[PinnedContainer]) -> dict[str, CpuSet]:
        """Replaces all the containers, and returns the new CPUs of each container that must move."""
        self._containers = {container.id: container for container in containers}
        self._arrived(self._containers.values())
        return self._moves()

    def create(self, new: PinnedContainer, now: float) -> dict[str, CpuSet]:
        """Adds a container, and returns the new CPUs of each container that must move, including `new`.

        Raises HerdError if another container is just starting on the CPUs that `new` has claimed.
        """
        for other in self._containers.values():
            starting = other.created is not None and now - other.created < _STARTING_SECONDS
            if starting and not other.claimed and new.claimed & (other.present or self.online):
                # A runtime loses a change to a container that it is starting. The kubelet tries again.
                raise HerdError("another container is just starting on its CPUs")
        new.created = now
        new.present = None
        self._containers[new.id] = new
        self._arrived([new])
        return self._moves(new.id)

    def stop(self, container: str) -> dict[str, CpuSet]:
        """Removes a container, and returns the new CPUs of each container that must move."""
        self.forget(container)
        return self._moves()

    def started(self, container: str) -> None:
        if container in self._containers:
            self._containers[container].created = None

    def forget(self, container: str) -> None:
        self._containers.pop(container, None)

    def _arrived(self, containers: Iterable[PinnedContainer]) -> None:
        claimed = frozenset[int]().union(*(container.claimed for container in containers))
        self._awaited = {claim: cpus for claim, cpus in self._awaited.items() if not cpus & claimed}

    def _moves(self, new: str = "") -> dict[str, CpuSet]:
        pool = self.online - self.in_use
        moves = {}
        for container in self._containers.values():
            if (wanted := container.claimed or pool) and not (
                container.sure and wanted == (container.present or self.online)
            ):
                moves[container.id] = wanted
                # The runtime may lose the move of a container that is starting, so that move is sent again.
                container.sure = container.created is None or container.id == new
                container.present = wanted if container.sure else wanted | (container.present or self.online)
        return moves
