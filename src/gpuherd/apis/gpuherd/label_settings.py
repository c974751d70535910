"""The settings of labelling. They have the form of NFD's, so that its files can be used as they are."""

from typing import Annotated, Any

from msgspec import Meta

from gpuherd.apis.gpuherd.vendor_names import VENDOR_NAMES
from gpuherd.apis.k8s.core import LabelSelector
from gpuherd.util.codec import Record
from gpuherd.util.durations import seconds_in

BUILT_IN_SOURCES = ("cpu", "kernel", "memory", "network", "pci", "storage", "system", "usb")
GPU_SOURCES = tuple(sorted(("gpu", *VENDOR_NAMES)))
SOURCES = (*BUILT_IN_SOURCES, *GPU_SOURCES, "fake", "custom", "local")  # a later source's label wins

_COMMON_FLAGS = (
    "AVX10 BMI1 BMI2 CLMUL CMOV CX16 ERMS F16C HTT LZCNT MMX MMXEXT NX POPCNT RDRAND RDSEED RDTSCP "
    "SGX SGXLC SSE SSE2 SSE3 SSE4 SSE42 SSSE3 TDX_GUEST"
)


class _Strict(Record, frozen=True, forbid_unknown_fields=True):
    pass


class CoreSettings(_Strict, frozen=True):
    """The `core` section of nfd-worker.conf."""

    sleep_interval: str | Annotated[int, Meta(le=2**63 - 1)] = "60s"  # or nanoseconds
    feature_sources: tuple[str, ...] = ("all",)
    label_sources: tuple[str, ...] = ("all",)
    sources: tuple[str, ...] | None = None  # the old name of label_sources
    label_white_list: str = ""
    no_publish: bool = False
    no_publish_features: tuple[str, ...] = ()
    # These concern only NFD's own workings.
    klog: Any = None
    owner_refs: Any = None
    no_owner_refs: Any = None

    def __post_init__(self) -> None:
        for name in (*self.feature_sources, *self.label_sources, *(self.sources or ())):
            if not name.startswith("-") and name not in ("all", "iommu", *SOURCES):  # iommu is retired
                raise ValueError(f"{name[:64]!r} is none of the sources {', '.join(SOURCES)}")
        _ = self.seconds

    @property
    def seconds(self) -> float | None:
        """The time between two readings of the features, or None if they are read only once."""
        if isinstance(self.sleep_interval, int):
            return max(self.sleep_interval / 1e9, 1.0) if self.sleep_interval > 0 else None
        text = self.sleep_interval
        if (total := seconds_in(text.removeprefix("-"))) is None:
            raise ValueError(f"sleepInterval {text[:64]!r} is not a time such as 60s")
        return max(total, 1.0) if total and not text.startswith("-") else None

    def reads(self, source: str) -> bool:
        """Returns whether the features of `source` are read."""
        return _chosen(source, self.feature_sources)

    def labels(self, source: str) -> bool:
        """Returns whether `source` produces labels."""
        return _chosen(source, self.label_sources if self.sources is None else self.sources)

    def publishes(self, feature: str) -> bool:
        """Returns whether `feature` is published: no pattern of `no_publish_features` matches it."""
        hidden = self.no_publish_features
        return not any(
            feature == pattern or (pattern.endswith("*") and feature.startswith(pattern[:-1]))
            for pattern in hidden
        )


def _chosen(source: str, names: tuple[str, ...]) -> bool:
    chosen = source in GPU_SOURCES  # on by default, since NFD's settings do not govern the vendors' labellers
    for name in names:
        if name.removeprefix("-") == source or (name == "all" and source != "fake"):
            chosen = not name.startswith("-")
    return chosen


class CpuidSettings(_Strict, frozen=True):
    attribute_blacklist: tuple[str, ...] = tuple(_COMMON_FLAGS.split())
    attribute_whitelist: tuple[str, ...] = ()


class CpuSettings(_Strict, frozen=True):
    cpuid: CpuidSettings = CpuidSettings()


class KernelSettings(_Strict, frozen=True):
    kconfig_file: str = ""
    config_opts: tuple[str, ...] = ("NO_HZ", "NO_HZ_IDLE", "NO_HZ_FULL", "PREEMPT")


class PciSettings(_Strict, frozen=True):
    device_class_whitelist: tuple[str, ...] = ("03", "0b40", "12")
    device_label_fields: tuple[str, ...] = ("class", "vendor")


class UsbSettings(_Strict, frozen=True):
    device_class_whitelist: tuple[str, ...] = ("0e", "ef", "fe", "ff")
    device_label_fields: tuple[str, ...] = ("class", "vendor", "device")


class SourceSettings(_Strict, frozen=True):
    cpu: CpuSettings = CpuSettings()
    kernel: KernelSettings = KernelSettings()
    pci: PciSettings = PciSettings()
    usb: UsbSettings = UsbSettings()
    custom: tuple[Any, ...] = ()  # rules, in the worker's shorthand
    local: Any = None
    fake: Any = None


class WorkerSettings(_Strict, frozen=True):
    """The agent's labelling settings, in the format of nfd-worker.conf."""

    core: CoreSettings = CoreSettings()
    sources: SourceSettings = SourceSettings()


class Restrictions(_Strict, frozen=True):
    node_feature_namespace_selector: LabelSelector | None = None
    disable_labels: bool = False
    disable_annotations: bool = False
    disable_extended_resources: bool = False
    disable_taints: bool = False
    deny_node_feature_labels: bool = False
    allow_overwrite: Any = None  # gpuherd never overwrites what someone else has set


class MasterSettings(_Strict, frozen=True):
    """The controller's labelling settings, in the format of nfd-master.conf, plus `groupNamespaces`."""

    no_publish: bool = False
    extra_label_ns: tuple[str, ...] = ()
    deny_label_ns: tuple[str, ...] = ()
    label_white_list: str = ""
    enable_taints: bool = False
    auto_default_ns: bool = True
    restrictions: Restrictions = Restrictions()
    group_namespaces: tuple[str, ...] = ()  # in addition to the controller's own
    # These concern only NFD's own workings.
    klog: Any = None
    resync_period: Any = None
    leader_election: Any = None
    nfd_api_parallelism: Any = None
    informer_page_size: Any = None
