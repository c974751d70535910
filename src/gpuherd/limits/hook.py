"""The OCI hook by which a container waits for its memory limits before its first instruction.

The runtime runs the hook on the node, once the container's cgroup exists. The hook leaves a request in a
directory that it shares with the agent, and reads the answer from a named pipe. So it needs no NRI, and the
agent learns later of any container that has started while it was away.
"""

from collections.abc import Iterable, Sequence
from typing import cast

from gpuherd.apis.cdi import CdiSpec, ContainerEdits, Hook
from gpuherd.apis.gpuherd.limits import Enforcement, GpuLimits
from gpuherd.limits.shares import per_tile
from gpuherd.util.codec import Record
from gpuherd.vendors.spec import AssignedGpu

SHELL = "/bin/sh"
WAIT_SECONDS = 10  # enough for an agent to be restarted
DONE = "done"  # the answer that lets a container start; any other is the cause of a failure
_NAME = "gpuherd-limits"
FOLDERS = ("/usr/bin", "/bin", "/usr/sbin", "/sbin", "/run/current-system/sw/bin")
_PATH = f"PATH={':'.join(FOLDERS)}"
PROGRAMS = ("cat", "head", "mkdir", "mkfifo", "mv", "rm", "timeout")  # those that the script calls

# It is part of each CDI spec, so no missing file can keep a container from starting. With `Off`, it only has
# an inherited limit lifted, and there can be none on a node where the directory has never been made.
_SCRIPT = f"""\
directory=$1 enforcement=$2
shift 2
[ "$enforcement" != Off ] || [ -d "$directory" ] || exit 0
state=$(cat)
pid=${{state#*\\"pid\\":}}
pid=${{pid# }}
pid=${{pid%%[!0-9]*}}
while read -r line; do
  case $line in 0::*) cgroup=${{line#0::}} ;; esac
done </proc/$pid/cgroup
file=$directory/$pid-$$
umask 077
[ -d "$directory" ] || mkdir -p "$directory"
if mkfifo "$file.answer" && command exec 3<>"$file.answer" &&
  printf '%s\\n' "$cgroup" "$enforcement" "$@" >"$file.draft" && mv "$file.draft" "$file.request"; then
  answer=$(timeout {WAIT_SECONDS} head -n 1 <&3)
else
  answer="cannot write to $directory"
fi
[ "$answer" != {DONE} ] && [ "$enforcement" = Required ] || exit 0
rm -f "$file.request" "$file.answer"
echo "gpuherd cannot limit the container's GPU memory: ${{answer:-its agent does not answer}}" >&2
exit 1
"""


class LimitRequest(Record, frozen=True):
    """What one run of the hook asks for. A container runs the hook once for each of its CDI devices."""

    cgroup: str
    enforcement: Enforcement
    limits: dict[str, int]  # by GPU, in bytes for each tile; 0 for no limit

    @classmethod
    def parse(cls, text: str) -> "LimitRequest":
        """Reads a request's file. Raises ValueError."""
        cgroup, enforcement, *entries = text.splitlines()
        return cls(cgroup, cast(Enforcement, enforcement), _parse_limits(entries))


def hook_edits(assigned: Sequence[AssignedGpu], directory: str) -> ContainerEdits:
    """Returns the hook of a container with these GPUs, or no edits if it needs none."""
    limits = {}
    for entry in assigned:
        if entry.limits.enforcement != "Off" and entry.share.memory:
            limits[entry.gpu.name] = per_tile(entry.share.memory, len(entry.tiles), entry.gpu)
        elif entry.limits.enforcement != "Off" or entry.gpu.keeps_old_limits:
            limits[entry.gpu.name] = 0
    if not limits:
        return ContainerEdits()
    asked = {entry.limits.enforcement for entry in assigned}
    enforcement = next(level for level in ("Required", "Auto", "Off") if level in asked)
    arguments = (_NAME, directory, enforcement, *(f"{gpu}={limit}" for gpu, limit in limits.items()))
    return ContainerEdits(hooks=(Hook("createRuntime", SHELL, ("sh", "-c", _SCRIPT, *arguments), (_PATH,)),))


def limits_in(spec: CdiSpec | None) -> dict[str, GpuLimits]:
    """Returns the memory limits that a CDI spec's hooks ask for, for an agent that has lost its state."""
    limits: dict[str, GpuLimits] = {}
    for device in spec.devices if spec else ():
        for hook in device.container_edits.hooks:
            if _NAME in hook.args:
                _, enforcement, *entries = hook.args[hook.args.index(_NAME) + 1 :]
                limited = (gpu for gpu, limit in _parse_limits(entries).items() if limit)
                limits |= dict.fromkeys(limited, GpuLimits(cast(Enforcement, enforcement)))
    return limits


def _parse_limits(entries: Iterable[str]) -> dict[str, int]:
    return {gpu: int(limit) for gpu, _, limit in (entry.partition("=") for entry in entries)}
