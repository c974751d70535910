"""What a pod asks of a node's GPUs, and the annotations that it can ask with."""

import re
from functools import lru_cache
from typing import NamedTuple

from gpuherd.apis.external import hami
from gpuherd.apis.gpuherd.gpu_pool import Unsized
from gpuherd.apis.gpuherd.herd_node import GpuStatus
from gpuherd.placement import hami_amounts
from gpuherd.placement.hami_annotations import HamiRule, Preferences
from gpuherd.util.errors import HerdError
from gpuherd.vendors import resources

ALLOW = "gas-allow"
DENY = "gas-deny"
SAME_GPU = "gas-same-gpu"
XE_LINK = "gas-allocate-xelink"
SINGLE_NUMA = "gas-allocate-single-numa"
PRODUCT = "gpuherd.io/product"
PCI_ID = "gpuherd.io/pci-id"
CONSTRAINT_ANNOTATIONS = (ALLOW, DENY, SAME_GPU, XE_LINK, SINGLE_NUMA, PRODUCT, PCI_ID, *hami.ANNOTATIONS)


class InvalidGpuRequestError(HerdError):
    """The pod asks for something that no node can give."""


class MalformedPodError(InvalidGpuRequestError):
    """The pod is so malformed that no API server would have accepted it."""


class GpuResources(NamedTuple):
    """Amounts of one GPU's resources. Memory is in bytes."""

    shares: int
    memory: int
    millicores: int
    tiles: int

    def is_unsized_on(self, gpu: GpuStatus) -> bool:
        """Returns whether these amounts give no size for a share of this GPU.

        As with a claim, millicores stand in for the memory of a GPU whose memory is unknown.
        """
        return not (self.memory or (self.millicores and not gpu.memory_bytes))


class ContainerGpuRequest(NamedTuple):
    """One container's request for `gpus` different GPUs of one resource."""

    container: str
    resource: str
    gpus: int
    each: GpuResources  # without a percentage of memory; `on` has that too
    tiles: int  # as asked for, before rounding
    # The stages of the pod's life in which the container runs. Stage 0 is the last.
    # Each init container that is not a sidecar has a stage of its own.
    stages: tuple[int, ...]
    hami: bool = False  # the container names HAMi's amounts, so HAMi's rules apply to it
    memory_percent: int = 0  # of each GPU's own memory, in place of `each.memory`
    idle_only: bool = False  # the container starts only on idle GPUs, though other pods may join it later

    def on(self, gpu: GpuStatus) -> GpuResources:
        """Returns what the container takes of this GPU, with any percentage resolved to bytes."""
        if not self.memory_percent:
            return self.each
        shares, _, millicores, tiles = self.each
        memory = hami_amounts.percent_of(gpu.memory_bytes or 0, self.memory_percent)
        return GpuResources(shares, memory, millicores, tiles)

    def takes_whole(self, gpu: GpuStatus, unsized: Unsized) -> bool:
        """Returns whether the container must be alone on this GPU, in a pool with this `unsized` rule."""
        if self.hami:
            return self.each.millicores == resources.MILLICORES_PER_GPU or not self.on(gpu).memory
        return unsized == "WholeGpu" and self.each.is_unsized_on(gpu)


class GpuFilter(NamedTuple):
    """Which GPUs a pod accepts. An empty set is no restriction."""

    allowed: frozenset[str]
    denied: frozenset[str]
    products: frozenset[str]
    pci_ids: frozenset[str]
    hami_rules: tuple[HamiRule, ...]

    def accepts(self, gpu: GpuStatus) -> bool:
        names = (gpu.name, gpu.device_id)
        return (
            self.denied.isdisjoint(names)
            and not (self.allowed and self.allowed.isdisjoint(names))
            and not (self.pci_ids and gpu.pci_id not in self.pci_ids)
            and not (self.products and not _names_product(self.products, gpu.product or ""))
            and not (self.hami_rules and not all(rule.accepts(gpu) for rule in self.hami_rules))
        )

    @property
    def names(self) -> frozenset[str]:
        """Every word that may be one GPU's name, device ID or UUID. Other GPUs are judged by their model."""
        return self.allowed.union(self.denied, *(rule.uuids for rule in self.hami_rules))

    def __str__(self) -> str:
        own = zip((ALLOW, DENY, PRODUCT, PCI_ID), self[:-1], strict=True)
        given = [name for name, values in own if values]
        return " and ".join([*given, *(rule.annotation for rule in self.hami_rules)])


class QuotaCap(NamedTuple):
    """Keeps a pod off those of a vendor's GPUs on which it would exceed one of HAMi's quotas."""

    vendor: str
    largest_mib: int  # the largest GPU that the pod may have; -1 if it may have none
    reason: str


class PodGpuRequest(NamedTuple):
    """All of a pod's GPU requests, with the constraints from its annotations."""

    containers: tuple[ContainerGpuRequest, ...]  # in the order in which their containers start
    gpu_filter: GpuFilter | None = None
    same_gpu: frozenset[str] = frozenset()
    xe_link: bool = False
    single_numa: str = ""  # the annotation, if any, that keeps each container's GPUs on one NUMA node
    preferences: Preferences = Preferences()
    quota_caps: tuple[QuotaCap, ...] = ()  # they apply only where the extender chooses the GPUs

    def over_quota_on(self, gpu: GpuStatus) -> str:
        """Returns the reason why a quota keeps the pod off this GPU, or an empty string."""
        for cap in self.quota_caps:
            if cap.vendor == gpu.vendor and (gpu.memory_bytes or 0) // hami.MIB > cap.largest_mib:
                return cap.reason
        return ""

    @property
    def has_constraints(self) -> bool:
        """Whether an annotation restricts which GPUs may go together."""
        return bool(self.same_gpu or self.xe_link or self.single_numa)

    @property
    def needs_placing(self) -> bool:
        """Whether the pod asks for amounts or constraints, which a plain slot cannot promise."""
        return bool(self.gpu_filter or self.has_constraints) or any(
            any(request.each[1:]) or request.hami or request.idle_only for request in self.containers
        )


@lru_cache(maxsize=256)
def names_product(name: str, product: str) -> bool:
    """Returns whether a name as a person wrote it matches the product, by the rule of `PRODUCT`."""
    return _names_product(frozenset({product_words(name)}), product)


@lru_cache(maxsize=256)
def _names_product(wanted: frozenset[str], product: str) -> bool:
    """Returns whether a wanted name occurs in the product as whole words, so A10 does not match A100."""
    return any(words in product_words(product) for words in wanted)


def product_words(text: str) -> str:
    return f" {' '.join(re.findall('[a-z0-9]+', text.lower()))} "
