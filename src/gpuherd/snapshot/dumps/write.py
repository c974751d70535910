"""Writing a dump's archive, whole or not at all."""

import os
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile, mkstemp
from typing import IO, Self

import msgspec

from gpuherd.snapshot.dumps.format import (
    MANIFEST,
    MAX_BYTES,
    MAX_FILES,
    MAX_LINE_BYTES,
    MAX_OBJECTS,
    Manifest,
)
from gpuherd.util.codec import encode
from gpuherd.util.errors import HerdError, InputError

_ROOM = MAX_BYTES - MAX_LINE_BYTES - MAX_FILES * 4096  # what the manifest and tar's headers leave


class DumpWriter:
    """Writes a dump's files, and packs them into the archive in `finish`.

    The manifest comes first in the archive but is known last, so the files wait in an unnamed temporary file.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._sizes: dict[str, int] = {}
        self._lines = 0  # one for each object. Log lines count too, which errs on the safe side

    def __enter__(self) -> Self:
        if self._path.exists() and not self._path.is_file():
            raise InputError(f"{self._path}: it is not a regular file")
        try:
            self._spool = TemporaryFile(dir=self._path.parent)
        except OSError as error:
            raise InputError(f"{self._path}: {error.strerror}") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._spool.close()

    @contextmanager
    def file(self, name: str) -> Iterator[Callable[[bytes], None]]:
        """Yields a function that appends to the named file. Only one file may be open at a time.

        If the block raises, the file is left out of the dump.
        """
        start, lines = self._spool.tell(), self._lines
        try:
            yield self._write
        except BaseException:
            self._spool.truncate(self._spool.seek(start))
            self._lines = lines
            raise
        self._sizes[name] = self._spool.tell() - start

    def finish(self, manifest: Manifest) -> None:
        """Packs the manifest and the files, and atomically puts the archive at the dump's path."""
        descriptor, temporary = mkstemp(prefix=".gpuherd-dump-", dir=self._path.parent)  # its mode is 0600
        try:
            with os.fdopen(descriptor, "wb") as opened:
                self._pack(manifest, opened)
                opened.flush()
                os.fsync(descriptor)
            Path(temporary).replace(self._path)
        finally:
            Path(temporary).unlink(missing_ok=True)

    def _write(self, content: bytes) -> None:
        if self._spool.tell() + len(content) > _ROOM:
            raise HerdError(f"the dump would be larger than {MAX_BYTES // 2**30} GiB, too large to be read")
        self._lines += content.count(b"\n")
        if self._lines > MAX_OBJECTS:
            raise HerdError(f"the dump would have more than {MAX_OBJECTS} lines, too many to be read")
        self._spool.write(content)

    def _pack(self, manifest: Manifest, target: IO[bytes]) -> None:
        def header(name: str, size: int) -> tarfile.TarInfo:
            made = tarfile.TarInfo(name)
            made.size, made.mode, made.mtime = size, 0o600, int(manifest.time.timestamp())
            return made

        first = msgspec.json.format(encode(manifest)) + b"\n"
        self._spool.seek(0)
        with tarfile.open(fileobj=target, mode="w:gz", compresslevel=6) as archive:
            archive.addfile(header(MANIFEST, len(first)), BytesIO(first))
            for name, size in self._sizes.items():
                archive.addfile(header(name, size), self._spool)
