"""What `uninstall` takes away, and what it leaves."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuherd.diagnosis.survey import Survey
from gpuherd.model.api import READY, UNINSTALLING, GpuPool, HerdNode
from gpuherd.model.core import Lease
from gpuherd.model.dra import DeviceClass, ResourceClaim, ResourceSlice
from gpuherd.model.install import MADE_BY_CONTROLLER
from gpuherd.model.manifests import SUPPORTING_KINDS, Crd, DaemonSet, Deployment
from gpuherd.model.meta import ApiObject, find_condition

REMOVED_KINDS = (Deployment, DaemonSet, *SUPPORTING_KINDS, Crd, GpuPool, Lease, ResourceSlice, DeviceClass)

# With the label, these tell the chart's objects from a user's own that merely have to do with gpuherd.
_CHART_NAMES = ("gpuherd-agent", "gpuherd-controller", "gpuherd-critical-pods")


class Removal(NamedTuple):
    workloads: list[ApiObject]
    supporting: list[ApiObject]
    definitions: list[ApiObject]
    made_at_run_time: list[ApiObject]
    pools: list[ApiObject]  # they go with their CRD
    adopted: list[ApiObject]  # they stay
    has_agents: bool

    @property
    def removed(self) -> list[ApiObject]:
        return [*self.workloads, *self.supporting, *self.pools, *self.definitions, *self.made_at_run_time]

    @property
    def namespaces(self) -> list[str]:
        return sorted({found.metadata.namespace for found in self.supporting} - {""})

    @property
    def helm_releases(self) -> list[tuple[str, str]]:
        """By namespace and name."""
        notes = (found.metadata.annotations for found in self.supporting)
        keys = ("meta.helm.sh/release-namespace", "meta.helm.sh/release-name")
        return sorted({(note[keys[0]], note[keys[1]]) for note in notes if note.keys() >= set(keys)})


def plan_removal(survey: Survey) -> Removal:
    """Raises UnreadError if any kind could not be read."""

    def of_chart(*kinds: type[ApiObject]) -> list[ApiObject]:
        labelled = (found for kind in kinds for found in survey.of(kind))
        return [found for found in labelled if any(name in found.name for name in _CHART_NAMES)]

    classes = survey.of(DeviceClass)
    own = [found for found in classes if MADE_BY_CONTROLLER.items() <= found.metadata.labels.items()]
    return Removal(
        workloads=of_chart(Deployment, DaemonSet),
        supporting=of_chart(*SUPPORTING_KINDS),
        definitions=list(survey.of(Crd)),
        made_at_run_time=[*survey.of(Lease), *own, *survey.of(ResourceSlice)],
        pools=list(survey.of(GpuPool)),
        adopted=[found for found in classes if found not in own],
        has_agents=any(component.program == "agent" for component in survey.components),
    )


def allocations(claims: Iterable[ResourceClaim]) -> list[str]:
    return sorted(
        claim.key + (f" (pod {claim.pods[0].name})" if claim.pods else "") for claim in claims if claim.gpus
    )


def yet_to_withdraw(nodes: Iterable[HerdNode]) -> list[str]:
    """A node that no agent has ever reported on has nothing to withdraw."""
    reports = {node.name: find_condition(node.status.conditions, READY) for node in nodes}
    return sorted(name for name, ready in reports.items() if ready and ready.reason != UNINSTALLING)
