"""Takes a lab down, even if the command that made it was killed."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gpuherd.lab import cgroups
from gpuherd.lab.process import Process
from gpuherd.util.subprocess import python_command

MARKER = "gpuherd-lab.json"  # only a directory that has it is ever deleted


def take_down(directory: Path) -> bool:
    """Stops the lab in `directory` and deletes the directory. Returns whether there was a lab.

    Namespaces and mounts go with the processes that hold them.
    """
    if not (directory / MARKER).exists():
        return False
    # A node's process 1 goes first, and takes the others with it.
    for process in sorted(Process.all(directory), key=lambda process: not process.name.endswith(".init")):
        process.stop()
    for record in directory.glob("nodes/*/cgroups"):
        for line in record.read_text().splitlines():
            cgroups.remove(Path(line))
    # The marker goes last, so that an interrupted removal can be taken up again.
    for entry in sorted(directory.iterdir(), key=lambda entry: entry.name == MARKER):
        shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
    directory.rmdir()
    return True


@contextmanager
def taken_down_on_exit(directory: Path) -> Iterator[Callable[[], None]]:
    """Takes the lab down when the block ends, unless the yielded function has been called.

    A janitor process does the same when its pipe closes, which covers SIGKILL and a second Ctrl-C.
    """
    command = python_command(__name__, str(directory))
    kept = False

    def keep() -> None:
        nonlocal kept
        kept = True

    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    ) as janitor:
        try:
            yield keep
        finally:
            if not kept:
                take_down(directory)
            janitor.kill()


if __name__ == "__main__":
    os.read(0, 1)
    take_down(Path(sys.argv[1]))
