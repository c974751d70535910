"""A stand-in for the vendors' device plugins. Like them, it registers again only when its socket is deleted.

It runs in a pod, as `old_plugin.py SETTINGS`, with the node's root as its own.
"""

import asyncio
import json
import os
import signal
import ssl
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

from grpclib.client import Channel
from grpclib.server import Server

from gpuherd.kubelet.proto import device_plugin_pb2 as wire
from gpuherd.kubelet.proto.device_plugin_grpc import DevicePluginBase, RegistrationStub

FOLDER = Path("/var/lib/kubelet/device-plugins")
SETTINGS = json.loads(Path(sys.argv[1]).read_text())[os.environ["NODE_NAME"]]


def annotated_cards(served):
    """Those of the waiting pod that GAS has placed first."""
    tls = ssl.create_default_context(cafile=SETTINGS["ca"])
    tls.load_cert_chain(SETTINGS["identity"])
    query = f"fieldSelector=spec.nodeName={os.environ['NODE_NAME']},status.phase=Pending"
    with urllib.request.urlopen(f"{SETTINGS['server']}/api/v1/pods?{query}", context=tls) as answer:
        pods = [pod["metadata"] for pod in json.load(answer)["items"] if pod["metadata"]["uid"] not in served]
    placed = [pod for pod in pods if "gas-ts" in pod.get("annotations", {})]
    first = min(placed, key=lambda pod: pod["annotations"]["gas-ts"])
    served.add(first["uid"])
    return first["annotations"]["gas-container-cards"].split(",")


class Plugin(DevicePluginBase):
    def __init__(self, devices):
        self.devices = devices  # by slot, the fields of its answer
        self.served = set()

    async def GetDevicePluginOptions(self, stream):
        await stream.recv_message()
        await stream.send_message(
            wire.DevicePluginOptions(get_preferred_allocation_available="server" in SETTINGS)
        )

    async def ListAndWatch(self, stream):
        await stream.recv_message()
        await stream.send_message(
            wire.ListAndWatchResponse(devices=[wire.Device(ID=one, health="Healthy") for one in self.devices])
        )
        await asyncio.Event().wait()

    async def GetPreferredAllocation(self, stream):
        (offer,) = (await stream.recv_message()).container_requests
        ids = [
            min(one for one in offer.available_deviceIDs if one.startswith(card))
            for card in annotated_cards(self.served)
        ]
        await stream.send_message(wire.PreferredAllocationResponse(container_responses=[{"deviceIDs": ids}]))

    async def Allocate(self, stream):
        (asked,) = (await stream.recv_message()).container_requests
        answer = wire.ContainerAllocateResponse()
        for one in asked.devices_ids:
            answer.MergeFrom(wire.ContainerAllocateResponse(**self.devices[one]))
        await stream.send_message(wire.AllocateResponse(container_responses=[answer]))

    async def PreStartContainer(self, stream):
        raise AssertionError("it has not asked for this call")


async def serve(resource, socket, devices, kind=Plugin):
    while True:
        (FOLDER / socket).unlink(missing_ok=True)
        server = Server([kind(devices)])
        await server.start(path=str(FOLDER / socket))
        with suppress(OSError):
            async with Channel(path=str(FOLDER / "kubelet.sock")) as channel:
                request = wire.RegisterRequest(version="v1beta1", endpoint=socket, resource_name=resource)
                await RegistrationStub(channel).Register(request)
            while (FOLDER / socket).exists():  # noqa: ASYNC110
                await asyncio.sleep(0.5)
        server.close()
        await asyncio.sleep(0.1)


def end(*_):
    for path in SETTINGS.get("removes", ()):
        Path(path).unlink()
    os._exit(0)


async def serve_until_reconfigured(resource, socket, devices):
    """NVIDIA's plugin starts with no configuration, until its config-manager has chosen one."""
    task = asyncio.create_task(serve(resource, socket, devices))
    while not Path(SETTINGS["reconfigured"]).exists():  # noqa: ASYNC110, ASYNC240
        await asyncio.sleep(0.2)
    task.cancel()
    os.execv(sys.executable, [sys.executable, *sys.argv])


async def main():
    if "first" in SETTINGS and not Path(SETTINGS["reconfigured"]).exists():  # noqa: ASYNC240
        await serve_until_reconfigured(*SETTINGS["first"])
    await asyncio.gather(*(serve(resource, *rest) for resource, rest in SETTINGS["resources"].items()))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, end)
    for path, text in SETTINGS.get("writes", {}).items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
    asyncio.run(main())
