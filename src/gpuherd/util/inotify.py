"""Noticing that a directory's entries have changed."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

log = logging.getLogger(__name__)


async def watch_directories(directories: Iterable[Path], on_change: Callable[[], None]) -> None:
    """Calls `on_change` when an entry is deleted or replaced. Returns if inotify cannot be used."""
    from asyncinotify import Inotify, Mask  # Linux only, and the command line also runs elsewhere

    try:
        with Inotify() as inotify:
            for directory in directories:
                inotify.add_watch(directory, Mask.DELETE | Mask.MOVED_TO)
            async for _ in inotify:
                on_change()
    except OSError as error:
        log.warning("cannot watch the kubelet's directories, so changes in them are noticed late: %s", error)
