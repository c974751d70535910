"""Writing files atomically, so that neither a reader nor a crash can see a partial file."""

import os
from pathlib import Path


def write_atomically(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Replaces the file by renaming a temporary one, and syncs both the file and its directory to disk."""
    # The file is made in the same directory, since containerd misses a file that is moved in from another.
    temporary = path.with_name(f".{path.name}.draft")
    try:
        with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
