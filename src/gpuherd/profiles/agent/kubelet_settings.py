"""Reads the settings that the node's kubelet runs with, and its drop-in files."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpuherd.host.files import HostFiles
from gpuherd.kubelet.api import KubeletApi
from gpuherd.profiles.agent.kubelet_process import KubeletProcess, find_kubelet
from gpuherd.profiles.kubelet_overrides import Settings
from gpuherd.util.backoff import Backoff
from gpuherd.util.codec import decode
from gpuherd.util.documents import parse_documents
from gpuherd.util.errors import HerdError

DROP_IN = "99-gpuherd.conf"


class DropIn(NamedTuple):
    """gpuherd's drop-in file for the kubelet's configuration."""

    path: str  # empty, if the kubelet has no directory for it
    text: str  # empty, if there is no such file

    @property
    def settings(self) -> Settings:
        with suppress(ValueError):  # someone has edited it, and it will be replaced
            return decode(self.text, dict[str, Any])
        return {}


def as_text(settings: Settings) -> str:
    """Returns the text of a drop-in file with these settings. "" stands for no file."""
    return json.dumps(settings, indent=2, sort_keys=True) + "\n" if settings else ""


class KubeletSettings:
    """Reads the kubelet's settings and drop-in files, and caches the settings for each kubelet process.

    A kubelet's settings change only when it starts, and each query costs the API server two reviews.
    """

    def __init__(self, api: KubeletApi, root: Path, device_plugin_dir: Path, config_dir: str | None) -> None:
        self._api = api
        self._root = root
        self._device_plugin_dir = device_plugin_dir
        self._config_dir = config_dir
        self._start = ""
        self._answer: Settings | HerdError = {}
        self._backoff = Backoff()
        self._ask_at = 0.0

    def process(self) -> KubeletProcess | None:
        return find_kubelet(self._device_plugin_dir)

    async def running(self, kubelet: KubeletProcess, address: str) -> Settings:
        """Returns the settings in the kubelet's /configz.

        Raises HerdError; a failed read is retried later.
        """
        if kubelet.start != self._start:
            self._backoff = Backoff(first=1.0, limit=600.0)
        if kubelet.start != self._start or (
            isinstance(self._answer, HerdError) and time.monotonic() > self._ask_at
        ):
            if not address:
                raise HerdError("the Node has no address for its kubelet")
            try:
                self._answer = await self._api.settings(address)
            except HerdError as error:
                self._answer = HerdError(f"the kubelet's /configz cannot be read: {error}")
            self._start, self._ask_at = kubelet.start, time.monotonic() + self._backoff.next()
        if isinstance(self._answer, HerdError):
            raise self._answer.with_traceback(None)
        return self._answer

    def drop_in(self, kubelet: KubeletProcess) -> DropIn:
        """Returns gpuherd's drop-in, from the kubelet's `--config-dir` or else the configured directory."""
        directory, files = (kubelet.config_dir or self._config_dir or "").rstrip("/"), HostFiles(self._root)
        if not (directory.startswith("/") and files.local(directory).is_dir()):
            return DropIn("", "")
        try:
            return DropIn(
                f"{directory}/{DROP_IN}", files.local(f"{directory}/{DROP_IN}").read_text(errors="replace")
            )
        except FileNotFoundError:
            return DropIn(f"{directory}/{DROP_IN}", "")

    def later_files(self, drop_in: DropIn) -> dict[str, Settings]:
        """Returns, by path, the settings of the files that sort after `drop_in` and so override it."""
        directory, files = drop_in.path.rpartition("/")[0], HostFiles(self._root)
        by_file: dict[str, Settings] = {}
        for path in (f"{directory}/{name}" for name in files.names(directory, r".*\.conf") if name > DROP_IN):
            with suppress(ValueError):
                first, *_ = parse_documents((files.text(path) or "").encode())
                by_file[path] = first if isinstance(first, dict) else {}
        return by_file
