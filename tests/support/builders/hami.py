"""Containers that ask for GPUs as HAMi's users do, and GPUs for them."""

from tests.support.helpers import GIB, asking, card

MIB = 2**20
_NAMES = {"mem": "gpumem", "percent": "gpumem-percentage", "cores": "gpucores"}


def _container(domain, name, gpus, amounts):
    named = {f"{domain}/{_NAMES[key]}" if key in _NAMES else key: value for key, value in amounts.items()}
    return asking(name, gpus, f"{domain}/gpu", **named)


def nvidia(name="main", gpus=1, **amounts):
    """With `gpus=0` it names no count."""
    return _container("nvidia.com", name, gpus, amounts)


def amd(name="main", gpus=1, **amounts):
    return _container("amd.com", name, gpus, amounts)


def nvidia_card(number, gib=40, **facts):
    usual = {"vendor": "nvidia", "resource": "nvidia.com/gpu", "product": "NVIDIA A100-SXM4-40GB"}
    names = dict.fromkeys(("uuid", "device_id"), f"GPU-{number}")
    return card(number, **usual | names | {"memory_bytes": gib * GIB} | facts)


def amd_card(number, gib=64, **facts):
    usual = {"vendor": "amd", "resource": "amd.com/gpu", "product": "AMD Instinct MI210"}
    return nvidia_card(number, gib, **usual | facts)


def quota(name="gpus", namespace="team", **limits):
    """A ResourceQuota on NVIDIA's `gpumem` or `gpucores`."""
    hard = {f"limits.nvidia.com/{key}": str(amount) for key, amount in limits.items()}
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": hard}}
