"""The steps that a migration prints for the user, and the commands of kubectl and Helm in them."""

import json
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from gpuherd.apis.gpuherd.names import release_of
from gpuherd.apis.k8s.meta import ApiObject
from gpuherd.migration.cluster_state import ClusterState


class Instruction(NamedTuple):
    """One step for the user: its description, and the shell commands that carry it out."""

    text: str
    commands: Sequence[str] = ()


def upgrade_gpuherd(cluster: ClusterState, text: str, flag: str, values: str, *more: str) -> Instruction:
    """Returns the step that gives gpuherd's chart further values, which Helm takes with `flag`."""
    controller = cluster.component("controller")
    workload = controller and controller.workload
    if workload and not release_of(workload):
        return Instruction(f"{text} Render its chart with {values} too, and apply that as you did before.")
    namespace, name = (workload and release_of(workload)) or (cluster.namespace, "gpuherd")
    upgrade = ["helm", "upgrade", name, "deploy/chart", "-n", namespace, "--reuse-values"]
    return Instruction(text, [shlex.join([*upgrade, flag, values, *more])])


def patch(target: ApiObject, spec: object, labels: dict[str, str | None] | None = None) -> str:
    changes = {"metadata": {"labels": labels}, "spec": spec} if labels else {"spec": spec}
    return kubectl("patch", target, "--type=merge", "-p", json.dumps(changes, separators=(",", ":")))


def kubectl(verb: str, target: ApiObject, *flags: str) -> str:
    namespace = ["-n", target.metadata.namespace] if target.metadata.namespace else []
    return shlex.join(["kubectl", verb, target.kind.lower(), target.name, *namespace, *flags])
