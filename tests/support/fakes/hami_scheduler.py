"""A stand-in for HAMi 2.10's scheduler, for pods with one GPU in each container.

Like the real one, it keeps a node's last GPUs if their annotation goes, reads a pod's GPUs only once, and
does not begin to count a pod that is terminating.
"""

import asyncio
import json
from collections import Counter
from datetime import UTC, datetime, timedelta

from gpuherd.apis.k8s.core import UNENDED_PODS, Node, Pod
from gpuherd.apis.k8s.workloads import Deployment
from gpuherd.kube.client import ListOptions

REGISTER, LOCK = "hami.io/node-nvidia-register", "hami.io/mutex.lock"
ASSIGNED, ALLOCATED = "hami.io/vgpu-node", "hami.io/vgpu-devices-allocated"
WANTED_NODE = "example.com/node"  # a pod's annotation, in place of a node selector


class HamiScheduler:
    def __init__(self, namespace):
        self.refusals = {}  # by pod, why it was last not bound
        self.reads_nodes = True  # the real one does so only every 15 seconds
        self._namespace = namespace
        self._gpus = {}  # by node
        self._pods = {}  # by UID, the node and the annotation

    async def run(self, client):
        while True:
            await asyncio.sleep(0.3)
            if (await client.get(Deployment, "hami-scheduler", self._namespace)).spec.replicas == 0:
                self._gpus, self._pods = {}, {}
                continue
            for node in await client.list(ListOptions(Node)):
                if self.reads_nodes and (gpus := json.loads(node.metadata.annotations.get(REGISTER, "[]"))):
                    self._gpus[node.name] = gpus
            pods = await client.list(ListOptions(Pod, fields=UNENDED_PODS))
            self._count(pods)
            for pod in pods:
                if pod.spec.scheduler_name == "hami-scheduler" and not pod.spec.node_name:
                    self.refusals[pod.name] = await self._schedule(client, pod)
                    break

    def _count(self, pods):
        known, self._pods = self._pods, {}
        for pod in pods:
            uid, notes = pod.metadata.uid, pod.metadata.annotations
            if uid in known:
                self._pods[uid] = known[uid]
            elif ASSIGNED in notes and not pod.ending:
                self._pods[uid] = notes[ASSIGNED], notes.get(ALLOCATED, "")

    def _used(self, node):
        used = Counter()
        for allocated in (allocated for assigned, allocated in self._pods.values() if assigned == node):
            for entry in filter(None, allocated.replace(";", "").split(":")):
                uuid, _, memory, _ = entry.split(",")
                used[uuid] += int(memory)
        return used

    async def _schedule(self, client, pod):
        name, allocated = pod.metadata.annotations[WANTED_NODE], ""
        self._pods.pop(pod.metadata.uid, None)
        used, healthy = self._used(name), [gpu for gpu in self._gpus.get(name, ()) if gpu.get("health")]
        if not healthy:
            return "CardNotHealth"
        for container in pod.spec.containers:
            memory = int(container.resources.limits["nvidia.com/gpumem"])
            gpu = min(healthy, key=lambda gpu: used[gpu["id"]])
            if used[gpu["id"]] + memory > gpu["devmem"]:
                return "CardInsufficientMemory"
            used[gpu["id"]] += memory
            allocated += f"{gpu['id']},NVIDIA,{memory},0:;"
        node, now = await client.get(Node, name), datetime.now(UTC)
        lock = node.metadata.annotations.get(LOCK)
        if lock and now - datetime.fromisoformat(lock.split(",")[0]) < timedelta(minutes=5):
            return "node lock contention"
        lock = f"{now:%Y-%m-%dT%H:%M:%SZ},{pod.metadata.namespace},{pod.name}"
        await client.annotate(node, LOCK, lock)
        notes = {ASSIGNED: name, ALLOCATED: allocated, "hami.io/vgpu-devices-to-allocate": allocated}
        await client.bind(pod, name, notes | {"hami.io/bind-phase": "allocating"})
        return ""
