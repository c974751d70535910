"""The parts of `resource.k8s.io/v1` that gpuherd uses, and its own names there."""

from typing import Any

from msgspec import field

from gpuherd.model.codec import Record
from gpuherd.model.meta import ApiObject
from gpuherd.model.quantity import Quantity
from gpuherd.model.taints import Taint, Toleration

API_VERSION = "resource.k8s.io/v1"
DRIVER = "gpu.gpuherd.io"

EXTENDED_CLAIM = "resource.kubernetes.io/extended-resource-claim"  # the scheduler's, on a claim that it made

MEMORY = "memory"
MILLICORES = "millicores"
SHARES = "shares"


class ValidRange(Record, frozen=True):
    min: Quantity


class RequestPolicy(Record, frozen=True):
    default: Quantity
    valid_range: ValidRange | None = None
    valid_values: tuple[Quantity, ...] = ()


class Capacity(Record, frozen=True):
    value: Quantity
    request_policy: RequestPolicy | None = None


# One entry, keyed by its type: string, int, bool or version.
Attribute = dict[str, Any]


class Device(Record, frozen=True):
    name: str
    attributes: dict[str, Attribute] = field(default_factory=dict)
    capacity: dict[str, Capacity] = field(default_factory=dict)
    allow_multiple_allocations: bool = False
    taints: tuple[Taint, ...] = ()


class SlicePool(Record, frozen=True):
    name: str
    generation: int
    resource_slice_count: int


class SliceSpec(Record, frozen=True):
    driver: str
    pool: SlicePool
    node_name: str = ""
    devices: tuple[Device, ...] = ()


class ResourceSlice(ApiObject, frozen=True):
    api_version = API_VERSION
    kind = "ResourceSlice"
    plural = "resourceslices"

    spec: SliceSpec


class SliceOrigin(Record, frozen=True):
    driver: str
    node_name: str = ""


class SliceSummary(ApiObject, frozen=True):
    """A ResourceSlice without its devices."""

    api_version = API_VERSION
    kind = ResourceSlice.kind
    plural = ResourceSlice.plural

    spec: SliceOrigin


class TaintedDevice(Record, frozen=True):
    name: str
    taints: tuple[Taint, ...] = ()


class TaintedDevices(Record, frozen=True):
    node_name: str = ""
    devices: tuple[TaintedDevice, ...] = ()


class SliceTaints(ApiObject, frozen=True):
    """A ResourceSlice with nothing of its devices but their taints."""

    api_version = API_VERSION
    kind = ResourceSlice.kind
    plural = ResourceSlice.plural

    spec: TaintedDevices


class Alternative(Record, frozen=True):
    name: str = ""
    tolerations: tuple[Toleration, ...] = ()


class Request(Record, frozen=True):
    name: str
    exactly: Alternative | None = None
    first_available: tuple[Alternative, ...] = ()


class Requests(Record, frozen=True):
    requests: tuple[Request, ...] = ()


class ClaimSpec(Record, frozen=True):
    devices: Requests = Requests()


class AllocatedDevice(Record, frozen=True):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False
    share_id: str = field(default="", name="shareID")
    consumed_capacity: dict[str, Quantity] = field(default_factory=dict)


class AllocatedDevices(Record, frozen=True):
    results: tuple[AllocatedDevice, ...] = ()


class Allocation(Record, frozen=True):
    devices: AllocatedDevices = AllocatedDevices()


class Consumer(Record, frozen=True):
    resource: str
    name: str
    uid: str


class ClaimStatus(Record, frozen=True):
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()


class ResourceClaim(ApiObject, frozen=True):
    api_version = API_VERSION
    kind = "ResourceClaim"
    plural = "resourceclaims"

    spec: ClaimSpec = ClaimSpec()
    status: ClaimStatus = ClaimStatus()

    @property
    def gpus(self) -> list[AllocatedDevice]:
        """gpuherd's part of the allocation. A claim can mix drivers."""
        results = self.status.allocation.devices.results if self.status.allocation else ()
        return [result for result in results if result.driver == DRIVER]

    @property
    def pods(self) -> list[Consumer]:
        return [consumer for consumer in self.status.reserved_for if consumer.resource == "pods"]

    def tolerations(self, result: AllocatedDevice) -> tuple[Toleration, ...]:
        """From the spec, since Kubernetes 1.34 does not copy them into the result."""
        name, _, chosen = result.request.partition("/")
        for request in (request for request in self.spec.devices.requests if request.name == name):
            for one in (request.exactly, *request.first_available):
                if one and one.name == chosen:
                    return one.tolerations
        return ()


class CelSelector(Record, frozen=True):
    expression: str


class Selector(Record, frozen=True):
    cel: CelSelector


class DeviceClassSpec(Record, frozen=True):
    selectors: tuple[Selector, ...] = ()


class DeviceClass(ApiObject, frozen=True):
    api_version = API_VERSION
    kind = "DeviceClass"
    plural = "deviceclasses"

    spec: DeviceClassSpec
