"""The file reader that all feature sources use."""

import errno
import gzip
import zlib
from collections.abc import Iterable
from pathlib import Path

from gpuherd.apis.gpuherd.features import Element
from gpuherd.host.files import HostFiles
from gpuherd.util.documents import MAX_BYTES

_LONGEST_VALUE = 256


def flag(value: object) -> str:
    return "true" if value else "false"


class FeatureReader(HostFiles):
    """Reads the files of one source. `missing` names a path that every Linux has, but this node lacks."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.missing = ""

    def essential(self, path: str) -> str:
        """Returns the text of a file that every Linux has. Sets `missing` if it is absent or empty."""
        if (text := self.text(path)) is None:
            self.missing = f"{path} is missing or empty"
        return text or ""

    def essential_directory(self, path: str) -> list[str]:
        """Lists a directory that every Linux has. Sets `missing` if it is absent."""
        if not self.exists(path):
            self.missing = f"{path} is missing"
        return self.names(path)

    def values(self, directory: str, names: Iterable[str]) -> Element:
        """Returns the text of each named file in `directory` that has any, cut to a maximum length."""
        texts = ((name, self.text(f"{directory}/{name}")) for name in names)
        return {name: text[:_LONGEST_VALUE] for name, text in texts if text is not None}

    def whole(self, path: str, *, packed: bool = False) -> bytes | None:
        """Returns a regular file's content, or None. `packed` means that the file is compressed with gzip.

        The read ends one byte past MAX_BYTES, so that the caller can detect and refuse a larger file.
        """
        try:
            if not self.local(path).is_file():
                return None
            with (gzip.open if packed else open)(self.local(path), "rb") as file:
                content: bytes = file.read(MAX_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            self.report(path, f"cannot be read: {getattr(error, 'strerror', None) or error}")
            return None
        return content

    def _note(self, path: str, error: OSError) -> None:
        # An interface that is down has no speed, and a device can go while it is read.
        if error.errno not in (errno.EINVAL, errno.ENODEV, errno.ENXIO, errno.EOPNOTSUPP):
            super()._note(path, error)
