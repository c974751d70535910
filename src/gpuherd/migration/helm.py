"""What Helm has on record of a release."""

import base64
import zlib

from gpuherd.model.codec import Record, decode
from gpuherd.model.core import Secret
from gpuherd.model.errors import HerdError

MAX_BYTES = 64 * 2**20  # unpacked


class _Hook(Record, frozen=True):
    manifest: str = ""
    events: tuple[str, ...] | None = None


class _About(Record, frozen=True):
    name: str = ""
    version: str = ""


class _Chart(Record, frozen=True):
    metadata: _About = _About()


class Release(Record, frozen=True):
    name: str
    namespace: str = ""
    chart: _Chart = _Chart()
    hooks: tuple[_Hook, ...] | None = None

    @property
    def prunes(self) -> bool:
        """Whether uninstalling it runs `nfd-master -prune`."""
        return any(
            "nfd-master" in hook.manifest and "-prune" in hook.manifest
            for hook in self.hooks or ()
            if any(event.endswith("-delete") for event in hook.events or ())
        )

    def upgrade(self, *values: str) -> list[str]:
        """The command. Helm does not record where a chart came from."""
        chart = self.chart.metadata
        where = [f"REPOSITORY/{chart.name}", f"--version={chart.version}", f"--namespace={self.namespace}"]
        return ["helm", "upgrade", self.name, *where, "--reuse-values", f"--set={','.join(values)}"]


def read_release(secret: Secret) -> Release:
    try:
        packed = base64.b64decode(secret.data.get("release", b""))
        content = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16).decompress(packed, MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_BYTES // 2**20} MiB")
        return decode(content, Release)
    except (ValueError, zlib.error) as error:
        raise HerdError(f"Secret {secret.key} holds no release that can be read: {error}") from None
