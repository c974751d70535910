"""What the agent remembers of a claim that it prepared. These structs are part of its state file."""

from collections import Counter
from collections.abc import Iterable

from msgspec import field

from gpuherd.apis.gpuherd.limits import GpuLimits
from gpuherd.apis.k8s.resource import AllocatedDevice
from gpuherd.util.codec import Record


class DeviceGrant(Record, frozen=True):
    """One GPU, or one share of it, given to a claim's request."""

    request: str
    gpu: str
    amounts: dict[str, int] = field(default_factory=dict)  # by capacity name; empty for a whole GPU
    admin: bool = False  # admin access reserves nothing on the GPU
    unsized: bool = False  # a share whose request named no size, so that it has the GPU to itself

    @classmethod
    def of(cls, result: AllocatedDevice, *, unsized: bool = False) -> "DeviceGrant":
        """Returns the grant for one result of a claim's allocation."""
        return cls(
            request=result.request.partition("/")[0],  # containers name a request, never its alternatives
            gpu=result.device,
            amounts={
                name: int(amount) for name, amount in result.consumed_capacity.items() if result.share_id
            },
            admin=result.admin_access,
            unsized=unsized,
        )


def repeated_requests(grants: Iterable[DeviceGrant]) -> dict[str, str]:
    """Maps each request that was allocated the same GPU more than once to that GPU.

    Schedulers before 1.36 allow such an allocation.
    """
    counts = Counter((grant.request, grant.gpu) for grant in grants)
    return dict(key for key, count in counts.items() if count > 1)


class ClaimId(Record, frozen=True):
    uid: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class PreparedClaim(Record, frozen=True):
    """A GPU claim that the agent has prepared for the kubelet."""

    id: ClaimId
    grants: tuple[DeviceGrant, ...]
    # Sets of requests, by `request_key`, that one container uses together. They can span claims.
    used_together: tuple[tuple[str, ...], ...] = ()
    answers: int = 1  # how many times the agent has answered the kubelet that the claim is prepared
    limits: dict[str, GpuLimits] = field(default_factory=dict)  # by GPU, for those that have any

    @property
    def requests(self) -> list[str]:
        return list(dict.fromkeys(grant.request for grant in self.grants))

    def request_key(self, request: str) -> str:
        """Returns a request's name on this node. It has the claim's UID, since runtimes cache CDI names."""
        return f"{self.id.uid}-{request}"


class CpuClaim(Record, frozen=True):
    """A claim for CPUs that the agent has prepared. `answers` is as in `PreparedClaim`."""

    id: ClaimId
    cpus: tuple[int, ...]
    answers: int = 1
