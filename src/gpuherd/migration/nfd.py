"""Converts NFD's settings into the form that gpuherd's chart takes."""

from typing import Any

from gpuherd.apis.external.nfd import NFD_CONFIG_DIR
from gpuherd.apis.gpuherd.label_settings import MasterSettings, WorkerSettings
from gpuherd.migration.components import ComponentKind, StackComponent, is_true
from gpuherd.util.codec import from_builtins, place_and_cause
from gpuherd.util.documents import normalize, parse_documents
from gpuherd.util.errors import InputError

_LISTS = ("extra-label-ns", "deny-label-ns", "feature-sources", "label-sources", "no-publish-features")
_SWITCHES = ("enable-taints", "no-publish")
_FLAGS = (*_LISTS, *_SWITCHES, "label-whitelist")
# These settings concern only NFD's own workings, or belong to versions long gone.
_UNUSED = (
    "klog",
    "resyncPeriod",
    "leaderElection",
    "nfdApiParallelism",
    "informerPageSize",
    "resourceLabels",
)


def nfd_settings(component: StackComponent) -> dict[str, Any]:
    """Returns the settings of NFD's worker or master. Raises InputError.

    `-options` overrides the configuration file, and the other flags override both.
    """
    worker, flags = component.kind == ComponentKind.NFD_WORKER, component.flags
    path = flags.get("config", f"{NFD_CONFIG_DIR}/nfd-{'worker' if worker else 'master'}.conf")
    given = {_key(name): _value(name, flags[name]) for name in _FLAGS if name in flags}
    gates = " ".join((*component.container.command, *component.container.args))
    if not worker and "DisableAutoPrefix=true" in gates:
        given["autoDefaultNs"] = False
    if not worker and "NodeFeatureGroupAPI=true" in gates:
        given["groupNamespaces"] = [component.workload.metadata.namespace]
    try:
        layers = [_mapping(component.files.get(path, "")), _mapping(flags.get("options", ""))]
        settings = _overlaid([*layers, {"core": given} if worker and given else given])
        settings = {key: value for key, value in settings.items() if key not in _UNUSED}
        from_builtins(settings, WorkerSettings if worker else MasterSettings)
    except ValueError as error:
        raise InputError(f"{component}: {path}: {place_and_cause(error)}") from None
    return settings


def _key(flag: str) -> str:
    first, *rest = flag.replace("whitelist", "white-list").split("-")
    return first + "".join(map(str.capitalize, rest))


def _value(flag: str, text: str) -> object:
    return (
        list(filter(None, text.split(",")))
        if flag in _LISTS
        else is_true(text)
        if flag in _SWITCHES
        else text
    )


def _mapping(text: str) -> dict[str, Any]:
    first = normalize(next(iter(parse_documents(text.encode())), None) or {}, keep="custom")
    if not isinstance(first, dict):
        raise ValueError("it is not a mapping")
    return first


def _overlaid(layers: list[dict[str, Any]]) -> dict[str, Any]:
    whole: dict[str, Any] = {}
    for key, value in (entry for layer in layers for entry in layer.items()):
        nested = isinstance(value, dict) and isinstance(whole.get(key), dict)
        whole[key] = _overlaid([whole[key], value]) if nested else value
    return whole
