"""Checks that the agent can write the checkpoint and the files that a new pod needs."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from gpuherd.node_state.checkpoint import CheckpointStore

log = logging.getLogger(__name__)


class DiskCheck:
    """Holds in `problem` why the agent cannot write its files, or "" if it can."""

    def __init__(
        self, checkpoint: CheckpointStore, directories: Sequence[Path], on_change: Callable[[], None]
    ) -> None:
        self.problem = ""
        self._checkpoint = checkpoint
        self._directories = directories
        self._on_change = on_change

    def refresh(self) -> None:
        full = (
            f"the file system of {directory} is full"
            for directory in self._directories
            if _is_full(directory)
        )
        problem = next(full, "") or self._checkpoint.why_unwritable()
        if problem != self.problem:
            if problem:
                log.warning("%s", problem)
            self.problem = problem
            self._on_change()


def _is_full(directory: Path) -> bool:
    """Returns whether the directory's file system has run out of blocks or inodes.

    A file system that has no limit on blocks or on inodes reports a total of 0.
    """
    try:
        usage = os.statvfs(directory)
    except OSError:  # the directory is created with its first file
        return False
    return (usage.f_blocks > 0 and usage.f_bfree == 0) or (usage.f_files > 0 and usage.f_ffree == 0)
