"""What can be wrong with a node's PerformanceProfile."""

from collections.abc import Iterator

from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.rollout import RETRY_ANNOTATION
from gpuherd.diagnostics.doctor.findings import Finding
from gpuherd.diagnostics.install_state import InstallState


def profile_problems(install_state: InstallState) -> Iterator[Finding]:
    for node in install_state.of(HerdNode):
        desired, report = node.spec.profile, node.status.profile
        if not (desired and report):
            continue
        what = f"profile {desired.name}" if desired.name else "going back to the node's own settings"
        if report.state == "Failed":
            where = "the profile" if desired.name else "the Node"
            fix = f"see the kubelet's log; to try again, give {where} a new {RETRY_ANNOTATION} annotation"
            yield Finding("ProfileFailed", f"{what}: {report.message}", fix, (node.name,))
        elif report.state == "Refused":
            fix = "fix the node or the profile; the roll-out then continues"
            yield Finding("ProfileRefused", f"{what}: {report.message}", fix, (node.name,))
