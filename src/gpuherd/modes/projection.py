"""The cluster as the scheduler would see it with some nodes in another mode."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property

from msgspec.structs import replace

from gpuherd.accounting.partitions import listed_name
from gpuherd.apis.gpuherd.gpu import DevicePluginIdentity, Gpu
from gpuherd.apis.gpuherd.herd_node import GpuStatus, HerdNode, PluginStatus, ServingMode
from gpuherd.apis.k8s.core_full import Pod, PodSpec
from gpuherd.apis.k8s.meta import ApiObject, ObjectMeta
from gpuherd.apis.k8s.resource import DRIVER, ResourceSlice, SlicePool, SliceSpec
from gpuherd.dra.slices import build_slices, shares_to_offer
from gpuherd.health.taints import unreported_rules
from gpuherd.scheduler_sim.simulator import Simulator
from gpuherd.util.quantity import Quantity
from gpuherd.vendors.resources import GPU_RESOURCE, asks_for_slots, unshared

_NO_SPEC = PodSpec()


def modes_for(pod: Pod) -> list[ServingMode]:
    """Returns the modes that could help a pod. A pod with a NIC's claim may still need a GPU slot."""
    modes: list[ServingMode] = []
    if pod.spec.resource_claims:
        modes.append("DRA")
    if asks_for_slots(pod):
        modes.append("DevicePlugin")
    return modes


class Projection:
    """Builds simulators of the cluster with some nodes in another mode.

    It works from the agents' reports, which say enough about each GPU to describe it in either mode.
    """

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._cluster = simulator.cluster

    def is_idle(self, node: str) -> bool:
        """Returns whether no pod or claim holds any of the node's GPUs."""
        return (DRIVER, node) not in self._cluster.claims_by_pool.keys and not self.device_plugin_pods(node)

    def has_gpu_pods(self, node: str) -> bool:
        """Returns whether a pod holds any of the node's GPUs, through a device plugin or a claim."""
        claims = self._cluster.gpu_claims(node)
        return any(claim.status.reserved_for for claim in claims) or bool(self.device_plugin_pods(node))

    def unreserved_claims(self, node: str) -> tuple[str, ...]:
        """Returns the keys of the claims that have GPUs of the node and are reserved for no pod.

        Kubernetes leaves a claim so after a failed binding. The node is not idle until the claim is deleted.
        """
        claims = self._cluster.gpu_claims(node)
        return tuple(sorted(claim.key for claim in claims if not claim.status.reserved_for))

    def device_plugin_pods(self, node: str) -> list[Pod]:
        return [pod for pod in self._simulator.node_requests.pods_on(node) if asks_for_slots(pod)]

    def is_offering(self, herd_node: HerdNode) -> bool:
        """Returns whether the scheduler already sees the node's GPUs in the mode that its spec names."""
        if herd_node.spec.mode == "DRA":
            return herd_node.name in self._slices
        allocatable = self._cluster.nodes[herd_node.name].status.allocatable
        return any(allocatable.get(gpu.resource, Quantity(0)) > Quantity(0) for gpu in herd_node.status.gpus)

    def has_yet_to_offer(self, herd_node: HerdNode) -> bool:
        """Returns whether the node should and can offer its GPUs, but the scheduler sees none yet."""
        cannot_offer = herd_node.spec.mode == "DRA" and herd_node.status.dra_problem
        return herd_node.spec.serves and not cannot_offer and not self.is_offering(herd_node)

    def free_gpus(self, herd_node: HerdNode) -> list[GpuStatus]:
        """Returns the untainted GPUs that the node would offer in either mode, and that nobody holds."""
        listed = {gpu.name for gpu in herd_node.status.gpus}
        results = (each for claim in self._cluster.gpu_claims(herd_node.name) for each in claim.gpus)
        held = {listed_name(result.device, listed) for result in results if result.pool == herd_node.name}
        running = {pod.metadata.uid for pod in self.device_plugin_pods(herd_node.name)}
        for placement in herd_node.status.device_plugin.placements:
            if placement.uid in running:
                held.update(
                    assignment.gpu
                    for assignments in placement.containers.values()
                    for assignment in assignments
                )
        return [gpu for gpu in self._usable_gpus(herd_node) if gpu.name not in held]

    def _usable_gpus(self, herd_node: HerdNode) -> list[GpuStatus]:
        return [
            gpu
            for gpu in herd_node.status.gpus
            if (gpu.resource or gpu.plugin_resource)
            and gpu.present
            and not (gpu.taints or unreported_rules(gpu, herd_node, self._cluster.rules.values()))
        ]

    def with_modes(self, modes: Mapping[str, ServingMode], *, once_idle: bool = False) -> Simulator:
        """Returns a simulator of the cluster in which these nodes offer their free GPUs in these modes.

        With `once_idle`, their GPU pods have ended, so that they offer all their usable GPUs.
        """
        if not modes:
            return self._simulator
        added: list[ApiObject] = []
        removed: list[ApiObject] = []
        for name, mode in modes.items():
            removed += self._slices.get(name, ())
            removed += self.device_plugin_pods(name)  # their GPUs are left out, so they must not count again
            if once_idle:
                removed += self._claim_pods(name)
            herd_node = self._cluster.herd_nodes[name]
            gpus = self._usable_gpus(herd_node) if once_idle else self.free_gpus(herd_node)
            added += self._objects(herd_node, mode, gpus)
        cluster = self._cluster.having([], removed).having(added)
        return Simulator(cluster, self._simulator.scheduler, self._simulator.cel_cache)

    def _claim_pods(self, node: str) -> Iterator[Pod]:
        """Yields the pods that hold the node's GPUs by claims, with only their names to save memory."""
        for claim in self._cluster.gpu_claims(node):
            for user in claim.pods:
                yield Pod(metadata=ObjectMeta(user.name, claim.metadata.namespace), spec=_NO_SPEC)

    def _objects(self, herd_node: HerdNode, mode: ServingMode, gpus: list[GpuStatus]) -> Iterator[ApiObject]:
        node = self._cluster.nodes[herd_node.name]
        spec = replace(herd_node.spec, mode=mode, fractional=False)
        allocatable = {
            name: amount
            for name, amount in node.status.allocatable.items()
            if not GPU_RESOURCE.fullmatch(name)
        }
        if mode == "DevicePlugin":
            slots, shares = Counter[str](), spec.max_shares_with("none")
            for gpu in gpus:
                slots[gpu.resource or gpu.plugin_resource] += 1 if gpu.on_demand else shares
            allocatable |= {name: Quantity(count) for name, count in slots.items()}
        yield replace(node, status=replace(node.status, allocatable=allocatable))
        yield replace(
            herd_node,
            spec=spec,
            status=replace(herd_node.status, device_plugin=PluginStatus()),
        )
        if mode == "DRA":
            scheduler = self._simulator.scheduler
            described = [_as_discovered(gpu, herd_node) for gpu in gpus if gpu.kernel_driver]
            max_shares = shares_to_offer(spec, described) if scheduler.shares else {}
            slices = build_slices(described, max_shares, scheduler.version)
            pool = SlicePool(herd_node.name, 1, len(slices))
            for index, (devices, counters) in enumerate(slices):
                metadata = ObjectMeta(f"{herd_node.name}-{DRIVER}-{index}")
                content = SliceSpec(DRIVER, pool, herd_node.name, devices, shared_counters=counters)
                yield ResourceSlice(metadata=metadata, spec=content)

    @cached_property
    def _slices(self) -> dict[str, list[ResourceSlice]]:
        by_node = defaultdict(list)
        for resource_slice in self._cluster.slices.values():
            if resource_slice.spec.driver == DRIVER:
                by_node[resource_slice.spec.node_name].append(resource_slice)
        return dict(by_node)


def _as_discovered(gpu: GpuStatus, herd_node: HerdNode) -> Gpu:
    """Rebuilds a `Gpu` from its status, with all the fields that its device in a ResourceSlice needs."""
    return Gpu(
        name=gpu.name,
        vendor=gpu.vendor,
        type=gpu.type,
        product=gpu.product,
        pci_address=gpu.pci_address,
        pci_id=gpu.pci_id or "",
        pcie_root=gpu.pcie_root,
        pcie_switch=gpu.pcie_switch,
        numa_node=gpu.numa_node,
        kernel_driver=gpu.kernel_driver,
        driver_version=gpu.driver_version,
        uuid=gpu.uuid,
        memory_bytes=gpu.memory_bytes,
        memory_limit=gpu.memory_limit,
        integrated=gpu.integrated,
        tiles=gpu.tiles,
        profile=gpu.profile,
        on_demand=gpu.on_demand,
        mig_profiles=herd_node.status.profiles_of(gpu),
        link_group=gpu.link_group,
        plugin=DevicePluginIdentity(
            resource="" if herd_node.spec.claims_only else unshared(gpu.resource or gpu.plugin_resource)
        ),
    )
