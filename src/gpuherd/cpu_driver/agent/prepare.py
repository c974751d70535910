"""Prepares and unprepares claims for CPUs."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence

from gpuherd.apis.cdi import ContainerEdits
from gpuherd.apis.checkpoint import ClaimId, CpuClaim
from gpuherd.apis.k8s.resource import ResourceClaim
from gpuherd.cpu_driver.pinning import Pinning
from gpuherd.cpu_driver.slices import device_name
from gpuherd.dra.agent.server import PreparedDevice, plugin_dir, prepare_each, unprepare_each
from gpuherd.kube.client import Client
from gpuherd.kubelet import dra_checkpoint
from gpuherd.kubelet.cdi import CdiFiles
from gpuherd.node_state.checkpoint import CheckpointStore
from gpuherd.node_state.options import AgentOptions
from gpuherd.util.cpuset import CPU_DRIVER, CpuSet, format_cpus
from gpuherd.util.errors import HerdError

log = logging.getLogger(__name__)

_KIND = f"{CPU_DRIVER}/claim"
_VARIABLE = re.compile(r"GPUHERD_CPU_([0-9]{1,4})=(.*)")
_CDI_ID = re.compile(r".*\.([0-9]{1,4})\.([0-9]{1,9})")


class CpuClaimPreparer:
    """Records CPU claims, and writes their CDI specs.

    CDI cannot pin a container. The spec only sets a variable for each CPU, by which the NRI plugin recognises
    the container.
    """

    def __init__(
        self,
        options: AgentOptions,
        client: Client,
        checkpoint: CheckpointStore,
        pinning: Pinning,
        offered: Callable[[], CpuSet],
        on_change: Callable[[], None],
    ) -> None:
        self._node = options.node_name
        self._client = client
        self._checkpoint = checkpoint
        self._pinning = pinning
        self._offered = offered
        self._kubelet_dir = options.kubelet_dir
        self._files = CdiFiles(
            options.cdi_dir, plugin_dir(options.kubelet_dir, CPU_DRIVER) / "links", CPU_DRIVER
        )
        self._on_change = on_change

    @property
    def prepared(self) -> dict[str, CpuClaim]:
        return self._checkpoint.current.cpu_claims

    def of_container(self, namespace: str, env: Iterable[str]) -> CpuSet:
        """Returns the claimed CPUs that a container's variables name.

        A pod can set such a variable itself, but can then share only a claim of its own namespace.
        """
        named = (
            (int(match[1]), self.prepared.get(match[2])) for match in map(_VARIABLE.fullmatch, env) if match
        )
        return frozenset(
            cpu for cpu, claim in named if claim and claim.id.namespace == namespace and cpu in claim.cpus
        )

    async def prepare(self, claims: Sequence[ClaimId]) -> dict[str, list[PreparedDevice] | HerdError]:
        return await prepare_each(claims, self._prepare)

    async def unprepare(self, claims: Sequence[ClaimId]) -> dict[str, HerdError | None]:
        return unprepare_each(claims, self._forget)

    def recover_from_kubelet(self) -> None:
        """Restores the claims that the kubelet's checkpoint lists and the agent's has lost."""
        for claim, ids in (dra_checkpoint.prepared_claims(self._kubelet_dir, CPU_DRIVER) or {}).items():
            if claim.uid not in self.prepared and (tags := list(filter(None, map(_CDI_ID.fullmatch, ids)))):
                cpus = tuple(sorted({int(tag[1]) for tag in tags}))
                answers = max(int(tag[2]) for tag in tags)
                self._checkpoint.update_best_effort(
                    cpu_claims={**self.prepared, claim.uid: CpuClaim(claim, cpus, answers)}
                )
                log.info("recovered %s from the kubelet's checkpoint", claim)

    def rewrite_cdi_specs(self) -> None:
        """Rewrites lost CDI specs, and forgets unused claims that the kubelet no longer lists.

        A kubelet that lost its checkpoint would never unprepare them.
        """
        held = dra_checkpoint.prepared_claims(self._kubelet_dir, CPU_DRIVER) if self.prepared else None
        for claim in list(self.prepared.values()):
            if held is None or claim.id in held or self._pinning.in_use.intersection(claim.cpus):
                self._write(claim)
            else:
                self._forget(claim.id)

    async def _prepare(self, claim_id: ClaimId) -> list[PreparedDevice]:
        """Prepares one claim. Nothing is awaited after the fetch, so no two claims can take the same CPU."""
        resource_claim = await self._client.get(ResourceClaim, claim_id.name, claim_id.namespace)
        results = [
            result
            for result in resource_claim.results
            if (result.driver, result.pool) == (CPU_DRIVER, self._node)
        ]
        if resource_claim.metadata.uid != claim_id.uid or not results:
            raise HerdError(f"claim {claim_id} is gone, or has no CPU allocated on node {self._node}")
        known = self.prepared.get(claim_id.uid)
        own_cpus = known.cpus if known else ()
        numbers = {device_name(cpu): cpu for cpu in (*self._offered(), *own_cpus)}
        held = {cpu: other.id for other in self.prepared.values() if other is not known for cpu in other.cpus}
        names = [result.device for result in results if not result.admin_access]
        for name in names:
            if name not in numbers:
                raise HerdError(f"node {self._node} does not offer {name} any more; delete the pod")
            if numbers[name] in held:
                raise HerdError(f"{name} is still held by claim {held[numbers[name]]}")
        claim = CpuClaim(
            claim_id, tuple(sorted(numbers[name] for name in names)), known.answers + 1 if known else 1
        )
        if claim.cpus:
            self._checkpoint.update(cpu_claims={**self.prepared, claim_id.uid: claim})
            self._pinning.expect(claim_id.uid, frozenset(claim.cpus))
            self._write(claim)
            self._on_change()
            log.info("prepared %s with CPUs %s", claim_id, format_cpus(claim.cpus))
        return [
            PreparedDevice(
                result.request.partition("/")[0],
                result.device,
                []
                if result.admin_access
                else [f"{_KIND}={_tag(claim, numbers[result.device], claim.answers)}"],
            )
            for result in results
        ]

    def _write(self, claim: CpuClaim) -> None:
        devices = {
            _tag(claim, cpu, answer + 1): ContainerEdits(env=(f"GPUHERD_CPU_{cpu}={claim.id.uid}",))
            for cpu in claim.cpus
            for answer in range(claim.answers)
        }
        try:
            self._files.write_spec(claim.id.uid, _KIND, devices)
        except OSError as error:
            raise HerdError(f"cannot write the CDI spec of claim {claim.id}: {error}") from error

    def _forget(self, claim: ClaimId) -> None:
        try:
            self._files.remove(claim.uid)
        except OSError as error:
            raise HerdError(f"cannot remove the CDI spec of claim {claim}: {error}") from error
        if claim.uid in self.prepared:
            self._pinning.release(claim.uid, frozenset(self.prepared[claim.uid].cpus))
            self._checkpoint.update(
                cpu_claims={uid: cpu_claim for uid, cpu_claim in self.prepared.items() if uid != claim.uid}
            )
            self._on_change()
            log.info("unprepared %s", claim)


def _tag(claim: CpuClaim, cpu: int, answer: int) -> str:
    """Returns a CDI device name that is unique to one prepare answer. `dra.agent.cdi.cdi_ids` says why."""
    return f"{claim.id.uid}.{cpu}.{answer}"
