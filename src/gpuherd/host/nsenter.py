"""Running a shell script on the node itself, from an agent that has the node's PID namespace."""

from pathlib import Path

_NAMESPACES = ("--mount", "--pid", "--uts", "--ipc", "--net", "--cgroup")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def script_on_the_node(script: Path, *arguments: str) -> list[str]:
    """Returns the command that runs the script, which must have the same path on the node."""
    return ["nsenter", "--target=1", *_NAMESPACES, "/bin/sh", str(script), *arguments]
