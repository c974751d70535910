"""A prepared claim's files: its CDI spec, and the folders that become /dev/dri/by-path."""

import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from gpuherd.model.cdi import Edits, Mount, merged, spec_of
from gpuherd.model.claims import PreparedClaim
from gpuherd.model.codec import encode
from gpuherd.model.dra import DRIVER
from gpuherd.model.errors import HerdError
from gpuherd.model.gpu import Gpu
from gpuherd.support.files import write_atomically

KIND = f"{DRIVER}/claim"


def cdi_ids(claim: PreparedClaim) -> list[list[str]]:
    """For each grant, the IDs to give the kubelet now: a tag, and with a request's first grant, its edits.

    A kubelet that prepares a claim again, as after a reboot, adds the answer to the earlier ones
    (kubernetes/kubernetes#140471). It puts each device's first ID into the pod's status, and two
    equal IDs get that status refused for good. So each answer leads with tags that are new.
    """
    edits = {request: [claim.request_key(request)] for request in claim.requests}
    return [
        [f"{KIND}={name}" for name in (_tag(claim, claim.answers, index), *edits.pop(grant.request, ()))]
        for index, grant in enumerate(claim.grants)
    ]


def last_answer(ids: Iterable[str]) -> int:
    """Which answer the newest of these IDs came with."""
    return max((int(tag[1]) for one in ids if (tag := re.search(r"\.(\d{1,9})\.\d+$", one))), default=0)


def _tag(claim: PreparedClaim, answer: int, index: int) -> str:
    return f"{claim.request_key(claim.grants[index].request)}.{answer}.{index}"


class ClaimFiles:
    """Both folders must have the same path for the agent as for the container runtime.

    The link folders are kept out of the CDI folder: running containers have them mounted, and
    would lose their links if that folder were emptied.
    """

    def __init__(self, cdi_dir: Path, links_dir: Path) -> None:
        self._cdi_dir = cdi_dir
        self._links_dir = links_dir.absolute()

    def write(
        self, claim: PreparedClaim, gpus: Mapping[str, Gpu], links: Mapping[str, dict[str, str]]
    ) -> bool:
        """Make the files match the hardware, and say whether the spec had to change.

        `links` holds each request's by-path links. A request whose GPU is gone is left out, because
        its old device nodes may by now be another GPU's.
        """
        devices = {}
        for request in claim.requests:
            names = [grant.gpu for grant in claim.grants if grant.request == request]
            if all(name in gpus for name in names):
                by_path = self._link_folder(claim.id.uid, request, links[request])
                devices[claim.request_key(request)] = merged([*(gpus[name].edits for name in names), by_path])
        for index, grant in enumerate(claim.grants):
            if edits := devices.get(claim.request_key(grant.request)):
                harmless = Edits(device_nodes=edits.device_nodes[:1])  # CDI wants every name to do something
                devices |= {_tag(claim, answer + 1, index): harmless for answer in range(claim.answers)}
        path = self._spec_path(claim.id.uid)
        content = encode(spec_of(KIND, devices)) if devices else None
        if content == (path.read_bytes() if path.exists() else None):
            return False
        if content:
            self._cdi_dir.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
        else:
            path.unlink()
        return True

    def remove(self, uid: str) -> None:
        self._spec_path(uid).unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            shutil.rmtree(self._links_dir / _file_name(uid))

    def _spec_path(self, uid: str) -> Path:
        return self._cdi_dir / f"{DRIVER}-{_file_name(uid)}.json"

    def _link_folder(self, uid: str, request: str, links: dict[str, str]) -> Edits:
        """Real links, since Intel's runtime needs them, and a link mounted by itself arrives as a device."""
        if not links:
            return Edits()
        folder = self._links_dir / _file_name(uid) / _file_name(request)
        if not folder.is_dir():
            folder.mkdir(parents=True)
            folder.chmod(0o755)  # whatever the umask; containers need not run as root
        wanted = {folder / name: Path("..", node) for name, node in links.items()}
        for link in folder.iterdir():
            if wanted.get(link) != link.readlink():
                link.unlink()
        for link, target in wanted.items():
            if not link.is_symlink():
                link.symlink_to(target)
        options = ("bind", "ro", "nosuid", "nodev", "noexec")
        return Edits(
            mounts=(Mount(host_path=str(folder), container_path="/dev/dri/by-path", options=options),)
        )


def _file_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9-]{0,99}", text):
        raise HerdError(f"{text[:100]!r} is not a valid claim UID or request name")
    return text
