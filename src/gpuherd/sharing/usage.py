"""Who holds each GPU of the cluster."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import field

from gpuherd.model.api import Health, HerdNode
from gpuherd.model.claims import Grant
from gpuherd.model.codec import Record
from gpuherd.model.dra import MEMORY, SHARES, ResourceClaim
from gpuherd.sharing.capacity import capacity, taken


class GpuUsage(Record, frozen=True):
    """An item of `gpuherd get gpus -o json`. No field has a default, so that none is ever left out."""

    node: str
    name: str
    health: Health
    message: str
    vendor: str
    product: str | None
    pci_id: str | None = field(name="pciID")
    pool: str | None
    memory_bytes: int | None
    allocated_memory_bytes: int | None
    max_shares: int
    allocated_shares: int
    pods: list[str]


def usage(nodes: Iterable[HerdNode], claims: Iterable[ResourceClaim]) -> list[GpuUsage]:
    grants: dict[tuple[str, str], list[Grant]] = defaultdict(list)
    pods: dict[tuple[str, str], set[str]] = defaultdict(set)
    for claim in claims:
        for result in claim.gpus:
            grants[result.pool, result.device].append(Grant.of(result))
            pods[result.pool, result.device].update(
                f"{claim.metadata.namespace}/{pod.name}" for pod in claim.pods
            )
    return [
        GpuUsage(
            node=node.name,
            name=gpu.name,
            health=gpu.health,
            message=gpu.message,
            vendor=gpu.vendor,
            product=gpu.product,
            pci_id=gpu.pci_id,
            pool=node.spec.pool or None,
            memory_bytes=gpu.memory_bytes,
            allocated_memory_bytes=used[MEMORY] if gpu.memory_bytes else None,
            max_shares=gpu.max_shares,
            allocated_shares=used[SHARES],
            pods=sorted(pods[node.name, gpu.name]),
        )
        for node in sorted(nodes, key=lambda node: node.name)
        for gpu in node.status.gpus
        for used in [taken(grants[node.name, gpu.name], capacity(gpu.memory_bytes, gpu.max_shares or 1))]
    ]
