"""Unpacks the distribution's packages into a directory of the lab's. Nothing is installed on the machine."""

import platform
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuherd.util.errors import HerdError
from gpuherd.util.subprocess import ChildError, run_child

_TIMEOUT = 1800.0


def distribution() -> tuple[str, str]:
    """Returns the distribution's ID and code name, such as `debian` and `bookworm`.

    Both are empty where there is no apt.
    """
    if shutil.which("apt-get"):
        with suppress(OSError):
            release = platform.freedesktop_os_release()
            return release["ID"], release.get("UBUNTU_CODENAME") or release.get("VERSION_CODENAME", "")
    return "", ""


def unpack(
    packages: Sequence[str], target: Path, suite: str | None = None, *, dependencies: bool = False
) -> None:
    """Downloads packages from the machine's own mirror, and extracts them into `target`.

    They come from the machine's release, or from `suite`. apt checks the signatures. With `dependencies`, the
    dependencies that the machine has not installed are included.
    """
    download = ["install", "--download-only", "--reinstall", "--no-install-recommends", "--yes"]
    if not dependencies:
        download = ["download"]
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        work = Path(scratch)
        for directory in ("lists/partial", "cache/archives/partial"):
            (work / directory).mkdir(parents=True)
        (work / "sources.list").write_text("".join(_sources(suite)))
        settings = {
            "Dir::Etc::SourceList": work / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": work / "lists",
            "Dir::Cache": work / "cache",
            "APT::Sandbox::User": "root",
            "APT::Update::Error-Mode": "any",
            "Debug::NoLocking": 1,  # nothing is installed, so another apt may run meanwhile
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
        }
        # The machine's own hooks would clean or index its real directories.
        (work / "apt.conf").write_text(
            "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"
        )
        apt = ["env", f"--chdir={work}", "apt-get", "-qq", f"-c={work / 'apt.conf'}"]
        apt += [f"-o{name}={value}" for name, value in settings.items()]
        try:
            run_child("apt-get update", [*apt, "update"], _TIMEOUT)
            run_child("apt-get download", [*apt, *download, *packages], _TIMEOUT)
        except ChildError as error:
            raise HerdError(f"cannot fetch {', '.join(packages)}: {error}") from error
        for archive in work.rglob("*.deb"):
            run_child("dpkg-deb", ["dpkg-deb", "--extract", str(archive), str(target)], _TIMEOUT)


def mirrors(release: str) -> list[tuple[str, str]]:
    """Returns the address and component of each of apt's sources for `release`."""
    query = ["apt-get", "indextargets", "--no-release-info", "--format=$(REPO_URI) $(RELEASE) $(COMPONENT)"]
    listed = run_child("apt-get", [*query, "Identifier: Packages"], 60).decode().splitlines()
    entries = (entry for entry in map(str.split, listed) if len(entry) == 3 and entry[1] == release)
    return sorted(
        {(mirror, component) for mirror, _, component in entries if component in ("main", "universe")}
    )


def _sources(suite: str | None) -> list[str]:
    _, own = distribution()
    lines = [
        f"deb {mirror} {suite or release} {component}\n"
        for release in ((own,) if suite else (own, f"{own}-updates"))
        for mirror, component in mirrors(release)
    ]
    if not lines:
        raise HerdError(f"apt's sources name no mirror for {own or 'this distribution'}")
    return lines
