"""The kubelet's own record of claims. Its format is internal, so only this module reads it."""

import logging
from pathlib import Path

import msgspec

from gpuherd.model.claims import ClaimId
from gpuherd.model.dra import DRIVER

log = logging.getLogger(__name__)


class _Device(msgspec.Struct):
    ids: list[str] | None = msgspec.field(name="CDIDeviceIDs")


class _DriverState(msgspec.Struct, rename="pascal"):
    devices: list[_Device] | None


class _Claim(msgspec.Struct, rename="pascal"):
    claim_name: str
    namespace: str
    driver_state: dict[str, _DriverState]
    uid: str = msgspec.field(name="ClaimUID")


class _Data(msgspec.Struct, rename="pascal"):
    claim_info_state_list: list[_Claim] | None
    api_version: str = msgspec.field(name="apiVersion")


class _Checkpoint(msgspec.Struct, rename="pascal"):
    data: str


def prepared_claims(kubelet_dir: Path, driver: str = DRIVER) -> dict[ClaimId, list[str]] | None:
    """A driver's CDI IDs that the kubelet holds, by claim, or None if that cannot be known."""
    path = kubelet_dir / "dra_manager_state"
    try:
        data = msgspec.json.decode(msgspec.json.decode(path.read_bytes(), type=_Checkpoint).data, type=_Data)
        if data.api_version != "checkpoint.dra.kubelet.k8s.io/v1":
            raise ValueError(f"unknown format {data.api_version}")
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        log.warning("%s cannot be read: %s", path, error)
        return None
    return {
        ClaimId(claim.uid, claim.namespace, claim.claim_name): [
            one for each in devices for one in each.ids or ()
        ]
        for claim in data.claim_info_state_list or ()
        if driver in claim.driver_state and (devices := claim.driver_state[driver].devices)
    }
