"""A prepared claim's files: its CDI spec, and the directories that become /dev/dri/by-path."""

import re
from collections.abc import Collection, Iterable, Mapping

from gpuherd.apis.cdi import ContainerEdits
from gpuherd.apis.checkpoint import PreparedClaim
from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.apis.gpuherd.limits import GpuLimits
from gpuherd.apis.k8s.resource import DRIVER
from gpuherd.dra.by_path import links_by_request, requests_beside
from gpuherd.kubelet.cdi import CdiFiles
from gpuherd.limits.edits import edits_for_shares
from gpuherd.limits.shares import share_of_grants
from gpuherd.vendors.spec import AssignedGpu

KIND = f"{DRIVER}/claim"


def cdi_ids(claim: PreparedClaim) -> list[list[str]]:
    """Returns, for each grant, the CDI IDs to give the kubelet in this answer.

    Each list starts with a tag, an ID that adds nothing new to the container. A request's first grant also
    has the ID that carries the request's edits.

    A kubelet that prepares a claim again, as after a reboot, adds the answer to the earlier ones
    (kubernetes/kubernetes#140471). The kubelet puts each device's first ID into the pod's status, and two
    equal IDs get that status refused permanently. So each answer starts with new tags.
    """
    edits = {request: [claim.request_key(request)] for request in claim.requests}
    return [
        [f"{KIND}={name}" for name in (_tag(claim, claim.answers, index), *edits.pop(grant.request, ()))]
        for index, grant in enumerate(claim.grants)
    ]


def last_answer(ids: Iterable[str]) -> int:
    """Returns the number of the latest prepare answer that these CDI IDs came from, or 0 if none is a tag."""
    return max((int(tag[1]) for cdi_id in ids if (tag := re.search(r"\.(\d{1,9})\.\d+$", cdi_id))), default=0)


def _tag(claim: PreparedClaim, answer: int, index: int) -> str:
    """Returns a CDI device name that is unique to one grant in one prepare answer."""
    return f"{claim.request_key(claim.grants[index].request)}.{answer}.{index}"


def _assigned(claim: PreparedClaim, request: str, gpus: Mapping[str, Gpu]) -> list[AssignedGpu]:
    """Returns one request's share of each of its GPUs that is in `gpus`."""
    grants = [grant for grant in claim.grants if grant.request == request and grant.gpu in gpus]
    return [
        AssignedGpu(
            gpus[name], share=share_of_grants(grants, gpus[name]), limits=claim.limits.get(name, GpuLimits())
        )
        for name in dict.fromkeys(grant.gpu for grant in grants)
    ]


class ClaimFiles(CdiFiles):
    """Writes the CDI specs and by-path directories of prepared claims."""

    def write(
        self,
        claim: PreparedClaim,
        prepared: Collection[PreparedClaim],
        gpus: Mapping[str, Gpu],
        hook_dir: str,
    ) -> bool:
        """Makes the claim's files match the hardware, and returns whether the CDI spec had to change.

        `prepared` has the node's other claims. A request whose GPU is gone is left out, because its old
        device nodes may by now be another GPU's.
        """
        links = links_by_request(claim, prepared, gpus)
        devices = {}
        for request in claim.requests:
            names = [grant.gpu for grant in claim.grants if grant.request == request]
            if all(name in gpus for name in names):
                by_path = self.make_link_dir(claim.id.uid, request, links[request])
                others = requests_beside(claim, request, prepared)
                beside = [entry for other in others for entry in _assigned(*other, gpus)]
                assigned = _assigned(claim, request, gpus)
                devices[claim.request_key(request)] = edits_for_shares(
                    assigned, by_path, hook_dir, beside=beside
                )
        for index, grant in enumerate(claim.grants):
            if edits := devices.get(claim.request_key(grant.request)):
                # CDI requires every device to have at least one edit.
                harmless = ContainerEdits(device_nodes=edits.device_nodes[:1])
                devices |= {_tag(claim, answer + 1, index): harmless for answer in range(claim.answers)}
        return self.write_spec(claim.id.uid, KIND, devices)
