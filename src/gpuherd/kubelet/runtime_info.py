"""Whether a container runtime will honour gpuherd's CDI specs."""

import re

from gpuherd.util.codec import Record


class RuntimeInfo(Record, frozen=True):
    """What a container runtime reports about itself. A field is None if the runtime did not report it."""

    name: str
    version: str
    cdi_enabled: bool | None = None
    cdi_dirs: tuple[str, ...] | None = None
    default_binary: str = ""  # the OCI runtime of pods that name no runtime class

    def cdi_problem(self, cdi_dir: str = "") -> str:
        """Returns why the runtime will not use the CDI specs in `cdi_dir`, with the fix, or "".

        A setting that the runtime has not reported is assumed to be right.
        """
        title = f"{self.name} {self.version}"
        numbers = tuple(map(int, re.findall("[0-9]{1,9}", self.version)[:2]))
        if self.name == "containerd" and (1, 0) <= numbers < (1, 7):
            return f"{title} has no CDI; upgrade it to 1.7 or later"
        if self.cdi_enabled is False:
            return f"{title} has CDI turned off; set enable_cdi = true in its CRI settings, and restart it"
        if self.cdi_dirs and _plain(cdi_dir) not in map(_plain, self.cdi_dirs):
            directories = " and ".join(self.cdi_dirs)
            return f"{title} reads CDI specs from {directories}, not {cdi_dir}; set cdiDir in the chart"
        return ""


def _plain(directory: str) -> str:
    return re.sub("^/var/run/", "/run/", directory.rstrip("/") + "/")
