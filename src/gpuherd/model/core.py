"""The parts of Kubernetes' own kinds that gpuherd reads, DRA aside."""

from msgspec import field

from gpuherd.model.codec import Record
from gpuherd.model.meta import ApiObject
from gpuherd.model.quantity import Quantity


class NodeInfo(Record, frozen=True):
    container_runtime_version: str = ""  # containerd://1.7.24


class NodeStatus(Record, frozen=True):
    allocatable: dict[str, Quantity] = field(default_factory=dict)
    node_info: NodeInfo = NodeInfo()


class Node(ApiObject, frozen=True):
    api_version = "v1"
    kind = "Node"
    plural = "nodes"

    status: NodeStatus = NodeStatus()


class ContainerClaim(Record, frozen=True):
    name: str
    request: str = ""  # empty: all of the claim's requests


class ContainerResources(Record, frozen=True):
    claims: tuple[ContainerClaim, ...] = ()


class Container(Record, frozen=True):
    resources: ContainerResources = ContainerResources()


class PodClaim(Record, frozen=True):
    name: str
    resource_claim_name: str = ""


class PodSpec(Record, frozen=True):
    init_containers: tuple[Container, ...] = ()
    containers: tuple[Container, ...] = ()
    resource_claims: tuple[PodClaim, ...] = ()


class PodCondition(Record, frozen=True):
    type: str
    status: str


class PodStatus(Record, frozen=True):
    phase: str = ""
    conditions: tuple[PodCondition, ...] = ()
    resource_claim_statuses: tuple[PodClaim, ...] = ()


class Pod(ApiObject, frozen=True):
    api_version = "v1"
    kind = "Pod"
    plural = "pods"

    spec: PodSpec
    status: PodStatus = PodStatus()

    @property
    def ready(self) -> bool:
        return PodCondition("Ready", "True") in self.status.conditions

    @property
    def ending(self) -> bool:
        return bool(self.metadata.deletion_timestamp) or self.status.phase in ("Succeeded", "Failed")


class EventSubject(Record, frozen=True):
    name: str = ""
    uid: str = ""


class Event(ApiObject, frozen=True):
    api_version = "v1"
    kind = "Event"
    plural = "events"

    involved_object: EventSubject
    reason: str = ""
    message: str = ""


class LeaseSpec(Record, frozen=True):
    holder_identity: str = ""
    lease_duration_seconds: int = 0
    # Text, because the server insists on exactly six decimals and no candidate compares clocks.
    acquire_time: str | None = None
    renew_time: str | None = None
    lease_transitions: int = 0


class Lease(ApiObject, frozen=True):
    api_version = "coordination.k8s.io/v1"
    kind = "Lease"
    plural = "leases"

    spec: LeaseSpec = LeaseSpec()
