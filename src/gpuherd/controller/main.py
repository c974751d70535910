"""The controller's wiring. It makes a HerdNode for each Node, pools' statuses, and the DeviceClass."""

import asyncio
import logging
import secrets
import socket
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, get_args

from msgspec.structs import replace

from gpuherd.controller.classes import RECHECK_DRA, KeptClass
from gpuherd.controller.explanations import Explanations
from gpuherd.controller.extender.server import Ports
from gpuherd.controller.faults.main import Faults
from gpuherd.controller.intel_plugins import IntelPlugins
from gpuherd.controller.interning import Sharing, shared_labels
from gpuherd.controller.labels.main import Labels
from gpuherd.controller.node_writer import PATCHES_PER_SECOND, NodeWriter
from gpuherd.controller.pods import GpuPods
from gpuherd.controller.profiles.main import Profiles
from gpuherd.controller.queue import WorkQueue
from gpuherd.controller.slot_pools import SlotPools
from gpuherd.health.drivers import nvidia_pause
from gpuherd.kube.access import PermissionCheck
from gpuherd.kube.client import Client, Selection
from gpuherd.kube.credentials import Credentials
from gpuherd.kube.election import Election
from gpuherd.kube.errors import KubeError
from gpuherd.kube.informer import Informer
from gpuherd.model import permissions
from gpuherd.model.api import MISSING_PERMISSION, READY, GpuPool, GpuPoolSpec, Health, HerdNode, Mode
from gpuherd.model.core import Node
from gpuherd.model.dra import DRIVER, SliceSummary
from gpuherd.model.install import LEASE_NAME
from gpuherd.model.label_settings import MasterSettings
from gpuherd.model.meta import Condition, ObjectMeta, condition
from gpuherd.pools.membership import claimants, node_spec, observing, rivals
from gpuherd.pools.pool_status import Member, pool_status, with_condition, without_agent
from gpuherd.profiles.devices import CPU_CLASS
from gpuherd.sharing.devices import DEVICE_CLASS
from gpuherd.sharing.steering import steering_labels
from gpuherd.support.metrics import Family
from gpuherd.support.pacing import Pace
from gpuherd.support.probes import Address, serve_probes

log = logging.getLogger(__name__)

_NODE_WORKERS = 8
_STATUS_PAUSE = 1.0  # gathers a burst of node reports into one write


@dataclass(frozen=True)
class Options:
    namespace: str
    observe_only: bool
    gpu_device_plugins: Mode | None
    health_address: Address | None
    ports: Ports
    explain: bool
    labels: MasterSettings | None
    login: tuple[str, str]  # the kubeconfig and the context, if they were given
    performance_profiles: bool = False
    max_unavailable: int = 1


async def run_controller(options: Options, credentials: Credentials) -> None:
    async with Client(credentials, "controller") as client:
        controller = Controller(client, options, credentials.access.server)
        async with serve_probes(options.health_address, controller.why_unready, controller.metrics):
            await controller.run()


class Controller:
    """A standby keeps its caches and queues too, so that taking over costs the API server no list."""

    def __init__(self, client: Client, options: Options, api_server: str) -> None:
        self._client = client
        self._observe_only = options.observe_only
        self._node_queue = WorkQueue("node", self._reconcile_node)
        self._status_queue = WorkQueue("pool", self._report_pools)
        self._refusal_queue = WorkQueue("pool", self._report_refusal)
        self._pool_specs: dict[str, GpuPoolSpec] = {}
        self._slice_drivers: dict[str, dict[str, str]] = {}  # node -> slice -> another project's driver

        self._nodes = Informer(client, Selection(Node), self._node_changed, trim=shared_labels)
        self._herd_nodes = Informer(client, Selection(HerdNode), self._node_changed, trim=Sharing().report)
        self._pools = Informer(client, Selection(GpuPool), self._pool_changed)
        others = Selection(SliceSummary, fields=f"spec.driver!={DRIVER}")
        self._slices = Informer(client, others, self._slice_changed, recheck_absent=RECHECK_DRA)

        self._informers: list[Informer[Any]] = [self._nodes, self._herd_nodes, self._pools, self._slices]
        self._queues = [self._status_queue, *[self._node_queue] * _NODE_WORKERS]
        self._classes = [] if options.observe_only else [KeptClass(client, self._writer, DEVICE_CLASS)]
        self._profiles: Profiles | None = None
        if options.performance_profiles and not options.observe_only:
            self._profiles = Profiles(
                client,
                self._nodes,
                self._herd_nodes,
                self._writer,
                options.namespace,
                options.max_unavailable,
                self._node_queue.add,
            )
            self._classes.append(KeptClass(client, self._writer, CPU_CLASS))
        for part in filter(None, (*self._classes, self._profiles)):
            self._informers.append(part.informer)
            self._queues.append(part.queue)
        self._plugins: IntelPlugins | None = None
        if mode := options.gpu_device_plugins:
            self._plugins = IntelPlugins(client, self._writer, self._pools, mode, self._report_soon)
            self._informers.append(self._plugins.informer)
            self._queues.append(self._plugins.queue)
        self._slots: SlotPools | None = None
        self._faults: Faults | None = None
        self._pods = GpuPods(client)
        identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        if not options.observe_only:
            self._slots = SlotPools(
                client,
                self._nodes,
                self._herd_nodes,
                self._pods,
                self._writer,
                options.ports,
                options.namespace,
                api_server,
            )
            self._faults = Faults(
                client,
                self._nodes,
                self._herd_nodes,
                self._pods,
                self._writer,
                self._node_queue.add,
                self._report_soon,
            )
            self._informers += self._slots.informers + self._faults.informers
            identity += self._slots.peer_address and f"@{self._slots.peer_address}"  # where standbys find it
        self._labels: Labels | None = None
        if options.labels and not options.observe_only:
            self._labels = Labels(
                client,
                options.labels,
                options.namespace,
                self._writer,
                self._nodes,
                self._label_soon,
                self._rules_changed,
            )
            self._informers += self._labels.informers
        self._node_writer = NodeWriter(self._nodes, self._herd_nodes, self._labels, self._writer)
        self._queues += [self._node_writer.queue] * _NODE_WORKERS * (not options.observe_only)
        self._request_pace = Pace(PATCHES_PER_SECOND)
        self._explanations: Explanations | None = None
        if options.explain and not options.observe_only:
            self._explanations = Explanations(client, self._writer, options.login)
        self._election = Election(client, ObjectMeta(name=LEASE_NAME, namespace=options.namespace), identity)
        enabled = permissions.features(
            observe_only=options.observe_only,
            explain=options.explain,
            labels=options.labels,
            profiles=options.performance_profiles,
            gpu_device_plugins=bool(mode),
            scheduler=bool(options.ports.scheduler_address),
            webhook=bool(options.ports.webhook_address),
        )
        wanted = permissions.needed("controller", enabled)
        self._permissions = PermissionCheck(client, wanted, options.namespace, self._permissions_checked)

    def why_unready(self) -> str:
        reading = not all(informer.synced.is_set() for informer in self._informers)
        cause = (
            "it is still reading the cluster" if reading else self._slots.why_unready if self._slots else ""
        )
        return self._permissions.why_unready or cause

    def metrics(self) -> Iterator[Family]:
        gpus = Counter(gpu.health for node in self._herd_nodes.items.values() for gpu in node.status.gpus)
        samples: dict[tuple[str, ...], float] = {(health,): gpus[health] for health in get_args(Health)}
        yield Family("gpuherd_gpus", "The cluster's GPUs.", ("health",), samples)
        yield from self._faults.metrics() if self._faults else ()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._permissions.run())
            tasks.create_task(self._refusal_queue.work())
            for informer in self._informers:
                tasks.create_task(informer.run())
            if self._slots and self._faults:
                tasks.create_task(self._pods.run())
                tasks.create_task(self._slots.run(self._election))
                tasks.create_task(self._faults.view.run())
            # Half a picture would look like nodes without a pool, and withdraw their GPUs.
            for informer in self._informers:
                await informer.synced.wait()
            log.info("read %d nodes and %d pools", len(self._nodes.items), len(self._pools.items))
            if self._plugins and not self._plugins.informer.served:
                log.warning("the cluster has no GpuDevicePlugin CRD; see gpuDevicePlugins.installCRD")
            await self._election.run(self._lead)

    async def _lead(self) -> None:
        if self._labels:
            await self._labels.catch_up()
        if self._profiles:
            await self._profiles.informer.recheck_now()
        async with asyncio.TaskGroup() as tasks:
            for queue in self._queues:
                tasks.create_task(queue.work())
            if self._slots and self._faults:
                tasks.create_task(self._slots.lead())
                tasks.create_task(self._faults.lead())
            if self._labels:
                tasks.create_task(self._labels.lead())
            if self._explanations:
                tasks.create_task(self._explanations.lead())
            while True:
                for kept in self._classes:
                    kept.look_soon()  # an upgrade can bring the API, and no event tells of that
                await asyncio.sleep(RECHECK_DRA)

    def _writer(self) -> Client:
        if not self._election.leading:
            raise KubeError("the Lease is no longer ours")
        return self._client

    def _report_soon(self) -> None:
        self._status_queue.add("statuses")

    def _permissions_checked(self) -> None:
        self._report_soon()
        self._refusal_queue.add("statuses")

    def _node_changed(self, node: Node | HerdNode) -> None:
        self._node_queue.add(node.name)
        self._label_soon(node.name)
        if isinstance(node, Node) and not self._is_present(node):
            self._node_writer.forget(node)
        if self._slots:
            self._slots.node_changed(node)
        if self._profiles:
            self._profiles.node_changed(node.name)
        if self._faults and isinstance(node, HerdNode):
            self._faults.report_changed(node)
        self._report_soon()

    def _is_present(self, node: Node) -> bool:
        present = self._nodes.items.get(node.name)
        return bool(present and present.metadata.uid == node.metadata.uid)

    def _label_soon(self, node: str) -> None:
        self._node_writer.queue.add(node)

    def _rules_changed(self) -> None:
        for name in self._nodes.items:
            self._node_queue.add(name)
            self._label_soon(name)

    def _pool_changed(self, pool: GpuPool) -> None:
        self._report_soon()
        if self._plugins:
            self._plugins.pool_changed(pool)
        specs = {name: pool.spec for name, pool in self._pools.items.items()}
        if specs != self._pool_specs:
            self._pool_specs = specs
            for name in self._nodes.items:
                self._node_queue.add(name)

    def _slice_changed(self, changed: SliceSummary) -> None:
        node = changed.spec.node_name
        drivers = self._slice_drivers.pop(node, {})
        drivers.pop(changed.name, None)
        if self._slices.items.get(changed.key) is changed:
            drivers[changed.name] = changed.spec.driver
        if drivers:
            self._slice_drivers[node] = drivers
        self._node_queue.add(node)

    async def _reconcile_node(self, name: str) -> None:
        request = await self._labels.request() if self._labels else {}
        order = await self._profiles.order_for(name) if self._profiles else None
        node, present = self._nodes.items.get(name), self._herd_nodes.items.get(name)
        if node is None:
            return  # the garbage collector removes its HerdNode
        pools = claimants(node, self._pools.items.values(), present)
        served_by = rivals(node, self._slice_drivers.get(name, {}).values(), present)
        spec = replace(node_spec(pools, served_by, present), nvidia_pause=nvidia_pause(node.metadata.labels))
        if self._faults:
            spec = self._faults.with_orders(name, spec)
        spec = replace(spec, features=request, profile=order, kubelet=node.kubelet_address if order else "")
        if self._observe_only:
            spec = observing(spec)
        elif spec.fractional:
            spec = replace(spec, kubelet=node.kubelet_address, steering=steering_labels(node.metadata.labels))
        if present and spec != present.spec == replace(spec, features=present.spec.features):
            await self._request_pace.wait()  # a new rule concerns the whole fleet, and is not urgent
        owners = (node.as_owner(),)
        if present is None:
            written = await self._writer().create(
                HerdNode(metadata=ObjectMeta(name, owner_references=owners), spec=spec)
            )
        elif (present.spec, present.metadata.owner_references) != (spec, owners):
            written = await self._writer().update(
                present, {"/spec": spec, "/metadata/ownerReferences": owners}
            )
        else:
            return
        self._herd_nodes.remember(written)
        log.info("node %s: pool %s, mode %s", name, spec.pool or "(none)", spec.mode)

    async def _report_pools(self, _: str) -> None:
        pools = list(self._pools.items.values())
        if self._observe_only:
            pools = [replace(pool, spec=observing(pool.spec)) for pool in pools]
        members: dict[str, list[Member]] = defaultdict(list)
        for name, node in self._nodes.items.items():
            report = self._herd_nodes.items.get(name)
            wanting = tuple(sorted(pool.name for pool in claimants(node, pools, report)))
            for pool_name in wanting:
                members[pool_name].append(Member(name, report, wanting))
        agentless = without_agent({name: self._herd_nodes.items.get(name) for name in self._nodes.items})
        for pool in pools:
            findings = self._plugins.conditions(pool, members[pool.name]) if self._plugins else []
            findings += self._faults.conditions(pool) if self._faults else ()
            status = pool_status(
                pool, members[pool.name], datetime.now(UTC), findings + self._refusals, agentless
            )
            if status != pool.status:
                self._pools.remember(await self._writer().update(pool, {"/status": status}))
            if self._plugins and not self._observe_only:
                await self._plugins.report(pool, status, members[pool.name])
        await asyncio.sleep(_STATUS_PAUSE)

    @property
    def _refusals(self) -> list[Condition]:
        text = self._permissions.refusal
        return [condition(READY, False, MISSING_PERMISSION, f"the controller's {text}")] if text else []

    async def _report_refusal(self, _: str) -> None:
        """The one write that needs no Lease, since what is missing may be the right to take it."""
        for refusal in self._refusals:
            for pool in list(self._pools.items.values()):
                if (status := with_condition(pool, refusal, datetime.now(UTC))) != pool.status:
                    self._pools.remember(await self._client.update(pool, {"/status": status}))
