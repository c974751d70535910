"""The agent's view of who has which slots, as the kubelet's checkpoint tells it."""

import time
from collections.abc import Callable, Collection
from pathlib import Path

from gpuherd.kubelet.device_checkpoint import FILE_NAME, Entry, read_checkpoint
from gpuherd.kubelet.pod_resources import slot_holders
from gpuherd.model.errors import HerdError

_LAG = 2.0  # the kubelet records an allocation just after it is answered
_REWRITE_ANYWAY = 60.0  # the pod-resources socket does not show a pod whose init containers alone have slots


class SlotHolders:
    """A checkpoint that cannot be read leaves the last entries standing."""

    def __init__(self, folder: Path, kubelet_dir: Path, list_again: Callable[[], None]) -> None:
        self.entries: list[Entry] = []
        self.registered: Collection[str] = ()
        self.error = ""
        self.pods_dir = kubelet_dir / "pods"
        self._folder = folder
        self._kubelet_dir = kubelet_dir
        self._list_again = list_again
        self._allocated_at = self._rewritten_at = float("-inf")
        self._last_answer: object = None

    @property
    def unsure(self) -> bool:
        return bool(self.error) or time.monotonic() - self._allocated_at < _LAG

    def note_allocation(self) -> None:
        self._allocated_at = time.monotonic()

    def has_folder(self, uid: str) -> bool:
        return (self.pods_dir / uid).exists()

    def read(self, known_pods: Collection[str]) -> None:
        try:
            checkpoint = read_checkpoint(self._folder)
        except HerdError as error:
            self.error = str(error)
            return
        if checkpoint:
            self.entries, self.registered, self.error = checkpoint.entries, checkpoint.registered, ""
        elif any(map(self.has_folder, (*known_pods, *(entry.pod_uid for entry in self.entries)))):
            self.error = f"{self._folder / FILE_NAME} is missing"
        else:
            self.entries, self.error = [], ""

    def matching(self, resource: str, ids: Collection[str]) -> list[Entry]:
        """Several containers of one pod match, if an init container's slots were used again."""
        return [
            entry for entry in self.entries if (entry.resource, entry.ids) == (resource, tuple(sorted(ids)))
        ]

    async def refresh(self, *, surely: bool = False) -> None:
        """Have the kubelet rewrite it, or a pod that has ended stays in it until the next one comes."""
        answer = await slot_holders(self._kubelet_dir)
        if surely or answer != self._last_answer or time.monotonic() - self._rewritten_at > _REWRITE_ANYWAY:
            self._last_answer, self._rewritten_at = answer, time.monotonic()
            self._list_again()
