"""What an agent offers, and what it reports of its node."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from gpuherd.model.api import (
    DEGRADED,
    DRA_NOT_SERVED,
    MISSING_PERMISSION,
    NOT_REGISTERED,
    PUBLISH_FAILED,
    READY,
    RUNTIME_WITHOUT_CDI,
    SERVED_ELSEWHERE,
    SHARING,
    UNINSTALLING,
    GpuStatus,
    HerdNode,
    HerdNodeSpec,
    HerdNodeStatus,
)
from gpuherd.model.gpu import Gpu, Inventory, lacks_driver
from gpuherd.model.meta import Condition, condition, find_condition, stamped

_MAX_PROBLEMS = 20
_MAX_TEXT = 400


@dataclass(frozen=True)
class Findings:
    """What the agent knows beside its hardware and its settings."""

    dra_served: bool = True
    shares_dropped: bool = False
    publish_error: str = ""
    registration_error: str = ""
    missing_permissions: str = ""
    runtime_problem: str = ""
    runtime_doubt: str = ""
    uninstalling: bool = False
    prepared_claims: int = 0


def offered(spec: HerdNodeSpec, inventory: Inventory, findings: Findings) -> list[Gpu]:
    """The GPUs that go into ResourceSlices. A runtime without CDI would start their pods with none."""
    if spec.mode != "DRA" or spec.served_by or not findings.dra_served:
        return []
    if findings.runtime_problem or findings.uninstalling:
        return []
    return [gpu for gpu in inventory.gpus if not gpu.problem and not exclusion(spec, gpu.pci_id, gpu.vendor)]


def exclusion(spec: HerdNodeSpec, pci_id: str, vendor: str | None = None) -> str:
    """Why the pool leaves a GPU out, if it does."""
    if pci_id in spec.deny_ids:
        return f"{pci_id} is in the pool's denyIDs"
    if spec.allow_ids and pci_id not in spec.allow_ids:
        return f"{pci_id} is not in the pool's allowIDs"
    if spec.vendor and vendor and vendor != spec.vendor:
        return f"the pool's vendor is {spec.vendor}"
    return ""


def shares_were_dropped(node: HerdNode) -> bool:
    """Whether the last report, on these same settings, found that the cluster cannot share."""
    sharing = find_condition(node.status.conditions, SHARING)
    current = node.status.observed_generation == node.metadata.generation
    return current and sharing is not None and sharing.status == "False"


def node_status(node: HerdNode, inventory: Inventory, findings: Findings, now: datetime) -> HerdNodeStatus:
    on_offer = {gpu.name for gpu in offered(node.spec, inventory, findings)}
    shares = 1 if findings.shares_dropped else node.spec.max_shares
    gpus = [_present(gpu, node.spec, shares if gpu.name in on_offer else 0) for gpu in inventory.gpus]
    gpus += _missing(node.status.gpus, inventory)
    problems = [
        problem[:_MAX_TEXT]
        for problem in inventory.problems
        # A GPU that the pool leaves out needs no driver. It may be meant for a virtual machine.
        if not ((pci_id := lacks_driver(problem)) and exclusion(node.spec, pci_id))
    ][:_MAX_PROBLEMS]
    troubles = [f"{gpu.name}: {gpu.message}" for gpu in gpus if gpu.health == "Lost"] + problems
    conditions = [
        _ready(node.spec, inventory, len(on_offer), findings),
        condition(DEGRADED, True, "GpuProblems", troubles[0])
        if troubles
        else condition(DEGRADED, False, "NoProblems"),
    ]
    if on_offer and (node.spec.max_shares > 1 or findings.shares_dropped):
        conditions.append(_sharing(findings))
    return HerdNodeStatus(
        observed_generation=node.metadata.generation,
        gpus=tuple(sorted(gpus, key=lambda gpu: gpu.name)),
        problems=tuple(problems),
        conditions=stamped(conditions, node.status.conditions, now),
    )


def _present(gpu: Gpu, spec: HerdNodeSpec, max_shares: int) -> GpuStatus:
    return GpuStatus(
        name=gpu.name,
        vendor=gpu.vendor,
        type=gpu.type,
        product=(gpu.product or gpu.pci_id)[:_MAX_TEXT],
        pci_address=gpu.pci_address,
        pci_id=gpu.pci_id,
        physical_function=gpu.physical_function,
        uuid=gpu.uuid and gpu.uuid[:_MAX_TEXT],
        memory_bytes=gpu.memory_bytes,
        health="Unavailable" if gpu.problem else "Healthy",
        message=(gpu.problem or exclusion(spec, gpu.pci_id, gpu.vendor))[:_MAX_TEXT],
        max_shares=max_shares,
    )


def _missing(reported: tuple[GpuStatus, ...], inventory: Inventory) -> Iterator[GpuStatus]:
    """GPUs that were there and are not now, unless their card has merely been divided another way."""
    cards = {gpu.physical_function or gpu.pci_address for gpu in inventory.gpus}
    for gpu in reported:
        if (card := gpu.physical_function or gpu.pci_address) in cards:
            continue
        if card in inventory.on_bus:
            cause = next(
                (problem for problem in inventory.problems if card in problem), "its driver does not answer"
            )
            yield replace(gpu, health="Unavailable", message=cause[:_MAX_TEXT], max_shares=0)
        else:
            yield replace(gpu, health="Lost", message="it is no longer on the PCI bus", max_shares=0)


def _ready(spec: HerdNodeSpec, inventory: Inventory, on_offer: int, findings: Findings) -> Condition:
    if findings.uninstalling and findings.prepared_claims:
        return condition(
            READY, False, "ClaimsRemain", f"{findings.prepared_claims} claim(s) are still prepared"
        )
    if findings.uninstalling and not findings.publish_error:
        return condition(READY, False, UNINSTALLING, "`gpuherd uninstall` has withdrawn its GPUs")
    if findings.missing_permissions:
        return condition(READY, False, MISSING_PERMISSION, findings.missing_permissions)
    if findings.publish_error:
        return condition(READY, False, PUBLISH_FAILED, findings.publish_error[:_MAX_TEXT])
    if spec.mode == "Observe":
        return condition(READY, True, "Observing")
    if spec.served_by:
        message = (
            f"its GPUs are served as {', '.join(spec.served_by)}, so gpuherd offers none; "
            "once that stack and its pods are gone, delete the HerdNode to take over"
        )
        return condition(READY, False, SERVED_ELSEWHERE, message)
    if spec.mode != "DRA":
        return condition(READY, False, "ModeNotSupported", f"this version has no mode {spec.mode}; use DRA")
    if not findings.dra_served:
        message = "the cluster does not serve resource.k8s.io/v1; mode DRA needs Kubernetes 1.34 or later"
        return condition(READY, False, DRA_NOT_SERVED, message)
    if findings.runtime_problem and inventory.gpus:
        return condition(READY, False, RUNTIME_WITHOUT_CDI, findings.runtime_problem[:_MAX_TEXT])
    if findings.registration_error:
        return condition(READY, False, NOT_REGISTERED, findings.registration_error[:_MAX_TEXT])
    if on_offer:
        return condition(READY, True, "GpusOffered", findings.runtime_doubt[:_MAX_TEXT])
    return condition(READY, True, "NoGpus")


def _sharing(findings: Findings) -> Condition:
    if not findings.shares_dropped:
        return condition(SHARING, True, "SharesOffered")
    message = (
        "GPUs are offered whole, because the DRAConsumableCapacity feature gate is off; "
        "turn it on in kube-apiserver, kube-scheduler and the kubelets"
    )
    return condition(SHARING, False, "ConsumableCapacityDisabled", message)
