"""A stand-in for HAMi 2.10's device plugin, which gives a container the GPUs in its pod's annotation.

It runs in a pod, as `hami_plugin.py SETTINGS`, with the node's root as its own. It registers its GPUs on the
Node only when it starts, and fails `Allocate` for a pod that HAMi's scheduler has not bound.
"""

import asyncio
import json
import os
import signal
import ssl
import urllib.request
from pathlib import Path

import old_plugin
from grpclib import GRPCError, Status
from old_plugin import SETTINGS

from gpuherd.kubelet.proto import device_plugin_pb2 as wire

NODE = f"nodes/{os.environ['NODE_NAME']}"
LOCK, TO_ALLOCATE = "hami.io/mutex.lock", "hami.io/vgpu-devices-to-allocate"
LIBRARY = Path(SETTINGS["library"])


def call(path, annotations=None):
    tls = ssl.create_default_context(cafile=SETTINGS["ca"])
    tls.load_cert_chain(SETTINGS["identity"])
    request = urllib.request.Request(f"{SETTINGS['server']}/api/v1/{path}")
    if annotations:
        request.method, request.data = (
            "PATCH",
            json.dumps({"metadata": {"annotations": annotations}}).encode(),
        )
        request.add_header("Content-Type", "application/merge-patch+json")
    with urllib.request.urlopen(request, context=tls) as answer:
        return json.load(answer)


def locking_pod():
    """Its path, and the segments of its annotation that have yet to be allocated."""
    _, *holder = call(NODE)["metadata"]["annotations"].get(LOCK, "").split(",")
    if not holder:
        raise GRPCError(Status.UNKNOWN, "no pod is being bound to this node")
    path = "namespaces/{}/pods/{}".format(*holder)
    return path, call(path)["metadata"]["annotations"][TO_ALLOCATE].split(";")


class Plugin(old_plugin.Plugin):
    async def GetPreferredAllocation(self, stream):
        """The worst case: other GPUs' slots, which HAMi gets if the kubelet reuses an init container's."""
        (offer,) = (await stream.recv_message()).container_requests
        segment = next(filter(None, locking_pod()[1]))
        ranked = sorted(offer.available_deviceIDs, key=lambda slot: slot.rpartition("-")[0] in segment)
        chosen = {"deviceIDs": ranked[: offer.allocation_size]}
        await stream.send_message(wire.PreferredAllocationResponse(container_responses=[chosen]))

    async def Allocate(self, stream):
        await stream.recv_message()
        path, segments = locking_pod()
        index = next(index for index, segment in enumerate(segments) if segment)
        gpus, segments[index] = [entry.split(",") for entry in segments[index].split(":") if entry], ""
        envs = {f"CUDA_DEVICE_MEMORY_LIMIT_{number}": f"{gpu[2]}m" for number, gpu in enumerate(gpus)}
        envs |= {
            "NVIDIA_VISIBLE_DEVICES": ",".join(gpu[0] for gpu in gpus),
            "CUDA_DEVICE_SM_LIMIT": gpus[0][3],
        }
        mount = {"container_path": "/usr/local/vgpu/libvgpu.so", "host_path": str(LIBRARY), "read_only": True}
        call(path, {TO_ALLOCATE: ";".join(segments)})
        if not any(segments):
            call(path, {"hami.io/bind-phase": "success"})
            call(NODE, {LOCK: None})
        await stream.send_message(
            wire.AllocateResponse(container_responses=[{"envs": envs, "mounts": [mount]}])
        )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, old_plugin.end)
    LIBRARY.touch()
    call(NODE, {"hami.io/node-nvidia-register": json.dumps(SETTINGS["gpus"])})
    slots = [f"{gpu['id']}-{number}" for gpu in SETTINGS["gpus"] for number in range(gpu["count"])]
    asyncio.run(old_plugin.serve("nvidia.com/gpu", "nvidia-gpu.sock", slots, Plugin))
