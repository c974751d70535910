"""Conversion of manifests from older API versions to the current shape. Manifests are changed in place."""

from collections.abc import Iterator
from typing import Any

DRA_GROUP = "resource.k8s.io"
DRA_VERSIONS = ("v1", "v1beta2", "v1beta1", "v1alpha3")  # the newest first

_EVENTS = "events.k8s.io/"
_FLAT = (f"{DRA_GROUP}/v1beta1", f"{DRA_GROUP}/v1alpha3")
_CLASSIC = f"{DRA_GROUP}/v1alpha2"
_CLAIM_SPECS = {"ResourceClaim": ("spec",), "ResourceClaimTemplate": ("spec", "spec")}


def is_older(api_version: str) -> bool:
    """Returns whether objects of this API version need `upgrade` before they can be decoded."""
    return api_version in (*_FLAT, _CLASSIC) or api_version.startswith(_EVENTS)


def upgrade(api_version: str, kind: str, manifest: dict[str, Any]) -> None:
    """Rewrites the manifest in the current shape. Malformed parts are left for the decoder to report.

    Raises ValueError if the current API has no equivalent of the object.
    """
    if api_version.startswith(_EVENTS):
        manifest |= {"involvedObject": manifest.get("regarding", {}), "message": manifest.get("note", "")}
    elif api_version == _CLASSIC:
        raise ValueError(
            f"it is written for {_CLASSIC}, which Kubernetes has not served since 1.31; "
            f"rewrite it for {DRA_GROUP}/v1, with a claim's parameters as requests with selectors"
        )
    elif api_version in _FLAT and kind == "ResourceSlice":
        for device in _at(manifest, "spec", "devices"):
            device |= next(_at(device, "basic"), {})
            for capacity in _at(device, "capacity"):
                capacity |= {
                    name: {"value": amount} for name, amount in capacity.items() if type(amount) is not dict
                }
    elif api_version in _FLAT and kind in _CLAIM_SPECS:
        for request in _at(manifest, *_CLAIM_SPECS[kind], "devices", "requests"):
            if "firstAvailable" not in request:
                moved = {key: request.pop(key) for key in list(request) if key not in ("name", "exactly")}
                request.setdefault("exactly", moved)


def _at(value: Any, *path: str) -> Iterator[dict[str, Any]]:
    """Yields the maps at the end of the path. A list on the way stands for each of its entries."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            yield from _at(item.get(path[0]), *path[1:]) if path else [item]
