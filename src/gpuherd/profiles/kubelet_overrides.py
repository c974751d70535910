"""The kubelet settings that a profile may have. None of them names a path, a peer or a privilege."""

import re
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict

from msgspec import Meta

from gpuherd.apis.external.openshift import SNIPPET_ANNOTATION
from gpuherd.util import durations
from gpuherd.util.codec import decode, from_builtins, place_and_cause
from gpuherd.util.errors import InputError
from gpuherd.util.quantity import Quantity

Settings = dict[str, Any]  # as in a KubeletConfiguration

_MAX_BRACKETS = 100
_AMOUNTS = ("kubeReserved", "systemReserved", "evictionHard", "evictionSoft", "evictionMinimumReclaim")
_Texts = dict[str, str]
_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_Duration = Annotated[str, Meta(pattern=durations.PATTERN)]


class _Reservation(TypedDict):
    numaNode: NotRequired[_Count]
    limits: dict[str, Quantity]


class OverrideKey(NamedTuple):
    """A setting that a profile may have: the type of its value, and the kubelet's flag for it."""

    shape: Any
    flag: str = ""  # this flag would override the setting


ALLOWED = {
    "apiVersion": OverrideKey(str),
    "kind": OverrideKey(str),
    "cpuManagerPolicy": OverrideKey(str, "cpu-manager-policy"),
    "cpuManagerPolicyOptions": OverrideKey(_Texts, "cpu-manager-policy-options"),
    "cpuManagerReconcilePeriod": OverrideKey(_Duration, "cpu-manager-reconcile-period"),
    "reservedSystemCPUs": OverrideKey(str, "reserved-cpus"),
    "topologyManagerPolicy": OverrideKey(str, "topology-manager-policy"),
    "topologyManagerPolicyOptions": OverrideKey(_Texts, "topology-manager-policy-options"),
    "topologyManagerScope": OverrideKey(Literal["container", "pod"], "topology-manager-scope"),
    "memoryManagerPolicy": OverrideKey(Literal["None", "Static"], "memory-manager-policy"),
    "reservedMemory": OverrideKey(list[_Reservation], "reserved-memory"),
    "kubeReserved": OverrideKey(_Texts, "kube-reserved"),
    "systemReserved": OverrideKey(_Texts, "system-reserved"),
    "evictionHard": OverrideKey(_Texts, "eviction-hard"),
    "evictionSoft": OverrideKey(_Texts, "eviction-soft"),
    "evictionSoftGracePeriod": OverrideKey(dict[str, _Duration], "eviction-soft-grace-period"),
    "evictionMinimumReclaim": OverrideKey(_Texts, "eviction-minimum-reclaim"),
    "evictionMaxPodGracePeriod": OverrideKey(int, "eviction-max-pod-grace-period"),
    "evictionPressureTransitionPeriod": OverrideKey(_Duration, "eviction-pressure-transition-period"),
    "cpuCFSQuota": OverrideKey(bool, "cpu-cfs-quota"),
    "cpuCFSQuotaPeriod": OverrideKey(_Duration, "cpu-cfs-quota-period"),
    "maxPods": OverrideKey(_Count, "max-pods"),
    "podsPerCore": OverrideKey(_Count, "pods-per-core"),
    "imageGCHighThresholdPercent": OverrideKey(_Count, "image-gc-high-threshold"),
    "imageGCLowThresholdPercent": OverrideKey(_Count, "image-gc-low-threshold"),
    "serializeImagePulls": OverrideKey(bool, "serialize-image-pulls"),
    "maxParallelImagePulls": OverrideKey(_Count),
}


def read_snippet(text: str) -> Settings:
    """Parses and checks the kubelet settings in a profile's annotation. Raises InputError.

    Keys outside ALLOWED are not refused here, since OpenShift accepts them.
    """
    place = f"annotation {SNIPPET_ANNOTATION}"
    if text.count("{") + text.count("[") > _MAX_BRACKETS:
        raise InputError(f"{place}: it has more than {_MAX_BRACKETS} objects and lists")
    try:
        written = decode(text if text.strip() else "{}", dict[str, Any])
    except ValueError as error:
        raise InputError(f"{place}: it is no JSON object: {error}") from None
    snippet = {key: value for key, value in written.items() if value is not None}
    for key in (key for key in snippet if key in ALLOWED):
        try:
            from_builtins(snippet[key], ALLOWED[key].shape)
            if key in _AMOUNTS:
                for amount in snippet[key].values():
                    _check_amount(amount, may_be_share=key.startswith("eviction"))
        except ValueError as error:
            raise InputError(f"{place}: {key}: {place_and_cause(error)}") from None
    for signal in snippet.get("evictionSoft", {}).keys() - snippet.get("evictionSoftGracePeriod", {}).keys():
        raise InputError(f"{place}: evictionSoft: {signal[:64]} needs an evictionSoftGracePeriod")
    return snippet


def _check_amount(amount: str, *, may_be_share: bool) -> None:
    if may_be_share and amount.endswith("%"):
        if not (re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,9})?%", amount) and float(amount[:-1]) <= 100):
            raise ValueError(f"{amount[:64]!r} is no percentage from 0 to 100")
    elif Quantity(amount) < Quantity(0):
        raise ValueError(f"{amount} is below zero")


def forbidden_keys(snippet: Settings) -> list[str]:
    return sorted(key[:64] for key in snippet if key not in ALLOWED)
