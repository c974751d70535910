"""Adds up what one namespace uses, and decides which of its gated pods may go to the scheduler."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gpuherd.apis.gpuherd.gpu_quota import GpuQuota, has_quota_gate
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.core_full import Pod
from gpuherd.apis.k8s.resource import EXTENDED_CLAIM, ClaimSpec, DeviceClass, ResourceClaim
from gpuherd.placement.request_parsing import container_requests
from gpuherd.quotas.admitted import ByQuota, annotation_for, charged_for, larger_of
from gpuherd.quotas.charges import Amounts, Charge, cost, shortfall
from gpuherd.quotas.claims import allocated_charge, unallocated_charge
from gpuherd.quotas.fleet import Fleet, NodeFilter
from gpuherd.quotas.selectors import Matcher
from gpuherd.quotas.slots import slots_charge
from gpuherd.util.codec import encode


class Admitted(NamedTuple):
    """A pod whose gate is to be lifted, with the value of its annotation `ADMITTED_CLAIMS`, if any."""

    pod: Pod
    annotation: str | None


class Waiting(NamedTuple):
    """A pod that keeps its gate, with the quotas that lack room. There are none if it waits for a claim."""

    pod: Pod
    quotas: tuple[str, ...]
    message: str


class Decision(NamedTuple):
    admitted: list[Admitted]
    waiting: list[Waiting]
    used: dict[str, Amounts]  # by quota, with the admitted pods


class Pricing:
    """Works out charges from one state of the cluster. Pods that ask for the same are priced once."""

    def __init__(self, fleet: Fleet, classes: Mapping[str, DeviceClass], matcher: Matcher) -> None:
        self.fleet = fleet
        self._classes = classes
        self._matcher = matcher
        self.backed = {device_class.spec.extended_resource_name for device_class in classes.values()}
        self._known: dict[Hashable, Charge] = {}

    def of_slots(self, pod: Pod) -> Charge:
        if pod.spec.node_name:
            return slots_charge(pod, self.fleet, self.backed)
        if (key := (container_requests(pod), NodeFilter.of(pod))) not in self._known:
            self._known[key] = slots_charge(pod, self.fleet, self.backed)
        return self._known[key]

    def of_unallocated(self, spec: ClaimSpec, node_filter: NodeFilter) -> Charge:
        if (key := (encode(spec), node_filter)) not in self._known:
            shapes = self.fleet.shapes(node_filter)
            self._known[key] = unallocated_charge(spec, shapes, self._classes, self._matcher)
        return self._known[key]


class _Placed(NamedTuple):
    """What an allocated claim or a placed pod costs under each quota, and what that was worked out from."""

    subject: Pod | ResourceClaim
    node: HerdNode | None
    costs: tuple[Amounts, ...]


class Ledger:
    """Decides for one namespace. It remembers the costs of what is placed, so that a pass is cheap."""

    def __init__(self) -> None:
        self._placed: dict[str, _Placed] = {}  # by UID
        self._basis: object = None  # all else that those costs depend on

    def decide(
        self,
        quotas: Sequence[GpuQuota],
        pods: Collection[Pod],
        claims: Mapping[str, ResourceClaim],
        pricing: Pricing,
        reserved: Mapping[str, Amounts],
        first: Collection[str] = (),
    ) -> Decision:
        """Admits each gated pod that fits, by priority and then by age. A pod may pass one that does not fit.

        `claims` is keyed by namespace/name, and `reserved` by quota. The pods whose UIDs are in `first` come
        before all others.
        """
        allocated = [claim for claim in claims.values() if claim.status.allocation]
        passed = [pod for pod in pods if not has_quota_gate(pod.spec)]
        with_slots = _with_own_slots(passed, allocated)
        self._update_placed([*allocated, *(pod for pod in with_slots if pod.spec.node_name)], quotas, pricing)
        # A placed pod counts here too, since the watch of claims may lag behind that of pods.
        pending = _charged_claims(passed, claims)
        # A tenant can change a placed pod's annotation, so that must not pay for another pod.
        counted = _charged_claims((pod for pod in passed if not pod.spec.node_name), claims)
        unplaced = Counter(pricing.of_slots(pod) for pod in with_slots if not pod.spec.node_name)
        decision = Decision([], [], {})
        for index, quota in enumerate(quotas):
            costs = [entry.costs[index] for entry in self._placed.values()]
            costs += (amounts.get(quota.name, Amounts()) for amounts in pending.values())
            costs += _total(unplaced, quota), reserved.get(quota.name, Amounts())
            decision.used[quota.name] = Amounts(*map(sum, zip(*costs, strict=True)))
        # A pod that another gate holds, such as Kueue's, must not keep room from the others meanwhile.
        gated = (pod for pod in pods if len(pod.spec.scheduling_gates) == 1 and has_quota_gate(pod.spec))
        for pod in sorted(gated, key=lambda pod: (pod.metadata.uid not in first, *_seniority(pod))):
            if not pod.ending:
                _decide_on(pod, quotas, claims, pricing, counted, decision)
        return decision

    def _update_placed(
        self, subjects: Iterable[Pod | ResourceClaim], quotas: Sequence[GpuQuota], pricing: Pricing
    ) -> None:
        fleet = pricing.fleet
        basis = [quota.spec for quota in quotas], fleet.largest_memory(), pricing.backed
        known = self._placed if basis == self._basis else {}
        placed = {}
        for subject in subjects:
            entry = known.get(subject.metadata.uid)
            if isinstance(subject, Pod):
                node = fleet.herd_nodes.get(subject.spec.node_name)
            else:  # a claim's GPUs are all on one node
                node = fleet.herd_nodes.get(subject.results[0].pool) if subject.results else None
            if not (entry and entry.subject is subject and entry.node is node):
                charge = (
                    pricing.of_slots(subject)
                    if isinstance(subject, Pod)
                    else allocated_charge(subject, fleet)
                )
                entry = _Placed(subject, node, tuple(cost(charge, quota.spec) for quota in quotas))
            placed[subject.metadata.uid] = entry
        self._placed, self._basis = placed, basis


def serves_resources(claim: ResourceClaim, pod: Pod) -> bool:
    """Returns whether the scheduler made the claim for the GPUs that the pod asks for as extended resources.

    A tenant can annotate a claim in the same way, but can have it allocated only by naming it in a pod.
    """
    return (
        EXTENDED_CLAIM in claim.metadata.annotations
        and claim.name not in pod.claim_names.values()
        and 0 < len(claim.gpus) <= sum(request.gpus for request in container_requests(pod))
    )


def _decide_on(
    pod: Pod,
    quotas: Sequence[GpuQuota],
    claims: Mapping[str, ResourceClaim],
    pricing: Pricing,
    counted: dict[str, ByQuota],
    decision: Decision,
) -> None:
    """Adds the pod to `decision`. If it is admitted, its claims are added to `counted`."""
    names = pod.claim_names
    # The status names no claim for an entry that needs none. Otherwise the claim is about to be created.
    settled = {*names, *(entry.name for entry in pod.status.resource_claim_statuses)}
    if any(entry.name not in settled for entry in pod.spec.resource_claims):
        return
    namespace, node_filter = pod.metadata.namespace, NodeFilter.of(pod)
    needed = {quota.name: cost(pricing.of_slots(pod), quota.spec) for quota in quotas}
    charged: dict[str, ByQuota] = {}
    for name in dict.fromkeys(names.values()):
        if not (claim := claims.get(f"{namespace}/{name}")):
            if any(entry.resource_claim_name == name for entry in pod.spec.resource_claims):
                decision.waiting.append(Waiting(pod, (), f"its claim {name} does not exist"))
            return
        if not claim.status.allocation and (charge := pricing.of_unallocated(claim.spec, node_filter)):
            charged[claim.metadata.uid] = {quota.name: cost(charge, quota.spec) for quota in quotas}
    for uid, by_quota in charged.items():
        for name, amounts in by_quota.items():
            needed[name] = needed[name].plus(amounts.beyond(counted.get(uid, {}).get(name, Amounts())))
    lacking = {
        quota.name: why
        for quota in quotas
        if (why := shortfall(quota, decision.used[quota.name], needed[quota.name]))
    }
    if lacking:
        decision.waiting.append(Waiting(pod, tuple(lacking), "; ".join(lacking.values())))
        return
    for name, amounts in needed.items():
        decision.used[name] = decision.used[name].plus(amounts)
    for uid, by_quota in charged.items():
        counted[uid] = larger_of(counted.get(uid, {}), by_quota)
    decision.admitted.append(Admitted(pod, annotation_for(pod, charged)))


def _with_own_slots(pods: Iterable[Pod], allocated: Iterable[ResourceClaim]) -> list[Pod]:
    """Returns the pods that ask for extended resources, unless a claim that is counted serves those."""
    made_for = {
        consumer.uid: claim
        for claim in allocated
        if EXTENDED_CLAIM in claim.metadata.annotations
        for consumer in claim.pods
    }
    return [
        pod
        for pod in pods
        if pod.spec.containers
        and not (pod.metadata.uid in made_for and serves_resources(made_for[pod.metadata.uid], pod))
    ]


def _charged_claims(pods: Iterable[Pod], claims: Mapping[str, ResourceClaim]) -> dict[str, ByQuota]:
    """Returns, by UID, what the pods' unallocated claims were charged at the gate."""
    charged: dict[str, ByQuota] = {}
    for pod in pods:
        for name in pod.claim_names.values():
            claim = claims.get(f"{pod.metadata.namespace}/{name}")
            if claim and not claim.status.allocation:
                uid = claim.metadata.uid
                charged[uid] = larger_of(charged.get(uid, {}), charged_for(claim, [pod]))
    return charged


def _total(charges: Mapping[Charge, int], quota: GpuQuota) -> Amounts:
    total = Amounts()
    for charge, times in charges.items():
        total = total.plus(cost(charge, quota.spec), times)
    return total


def _seniority(pod: Pod) -> tuple[int, str, str]:
    return -pod.spec.priority, pod.metadata.creation_timestamp, pod.name
