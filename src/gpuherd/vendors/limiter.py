"""The interfaces through which the agent limits a share of one vendor's GPU."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Protocol

from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.apis.gpuherd.limits import LimitProblem
from gpuherd.host.files import HostFiles
from gpuherd.util.errors import HerdError


class CannotLimitError(HerdError):
    """The driver cannot limit this GPU, and another attempt would not change that."""

    def __init__(self, problem: LimitProblem) -> None:
        super().__init__(problem.cause)
        self.problem = problem


class MemoryLimiter(ABC):
    """Limits how much of a GPU's memory the processes of a cgroup can allocate.

    A limit is in bytes for each of the GPU's tiles. The methods may block, and raise HerdError or OSError.
    """

    # The cgroup controllers that the driver can work with. It uses the first that the kernel has.
    controllers: tuple[str, ...] = ("dmem",)
    kernel_fix = ""  # what to do if the kernel has none of them

    def find_obstacle(self, files: HostFiles, gpu: Gpu) -> LimitProblem | None:
        """Returns why the GPU cannot be limited, as far as the node's files show that."""
        return None

    @abstractmethod
    def read(self, cgroup: Path, gpu: Gpu) -> int | None:
        """Returns the limit that the driver reports for the cgroup, or None if it has none."""

    @abstractmethod
    def write(self, cgroup: Path, gpu: Gpu, limit: int | None) -> None:
        """Sets the cgroup's limit, or lifts it if `limit` is None."""

    def stay_ready(self, ready: bool) -> None:  # noqa: B027 - most limiters hold nothing
        """Acquires whatever makes `read` and `write` quick, or releases it."""


class MpsDaemons(Protocol):
    """Runs one MPS control daemon for each GPU, on the node itself, so that it outlives the agent.

    Each daemon has a directory of its own. The methods block, and raise HerdError or OSError.
    """

    def supports(self, gpu: Gpu) -> bool: ...

    def ensure_running(self, files: HostFiles, gpu: Gpu, directory: Path) -> LimitProblem | None:
        """Starts the daemon unless it runs. Returns any restriction under which it serves."""

    def stop(self, directory: Path) -> None:
        """Stops the daemon and its server, and removes the directory."""
