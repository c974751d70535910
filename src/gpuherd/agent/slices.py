"""Keeping the node's ResourceSlices equal to its GPUs."""

import hashlib
import logging
from collections.abc import Callable

from gpuherd.kube.client import Client, Selection
from gpuherd.kube.informer import Informer
from gpuherd.model.dra import DRIVER, Device, ResourceSlice, SlicePool, SliceSpec
from gpuherd.model.gpu import Gpu
from gpuherd.model.meta import ObjectMeta, OwnerReference
from gpuherd.model.taints import CORDON, NO_SCHEDULE, Taint
from gpuherd.model.versions import KubeVersion
from gpuherd.sharing.devices import Layout, Taints, layout

log = logging.getLogger(__name__)

Devices = tuple[Device, ...]


class Slices:
    def __init__(self, node: str, client: Client, on_change: Callable[[], None]) -> None:
        self._node = node
        self._client = client
        selection = Selection(ResourceSlice, fields=f"spec.nodeName={node},spec.driver={DRIVER}")
        self.informer = Informer(client, selection, lambda _: on_change(), recheck_absent=1800)
        # By slice: what was last sent, and what the server made of it. Sending it again would not help.
        self._stored_as: dict[str, tuple[Devices, Devices]] = {}
        self._keeps_taints: bool | None = None

    def recheck(self) -> None:
        """The server may be back with other APIs or other gates."""
        self.informer.recheck()
        self._keeps_taints = None

    async def offer(
        self,
        gpus: list[Gpu],
        taints: Taints,
        max_shares: int | None,
        version: KubeVersion,
        owners: tuple[OwnerReference, ...],
        shares_dropped: bool,
    ) -> bool:
        """Publish the GPUs, whole with no `max_shares`, and say whether the cluster cannot share them.

        Where the cluster has no device taints, a GPU that should have one is withdrawn.
        """
        if any(taints.get(gpu.name) for gpu in gpus) and not await self._taints_are_kept():
            gpus = [gpu for gpu in gpus if not taints.get(gpu.name)]
        wants_shares = bool(gpus and max_shares)
        whole = layout(gpus, None, version, taints)
        if shares_dropped and max_shares and self._match(whole):
            return True
        if wants_shares:
            shared = layout(gpus, max_shares, version, taints)
            if not self._match(shared):
                await self._publish(shared, owners)
            if self._shareable:
                return False
        if not self._match(whole):
            await self._publish(whole, owners)
        return wants_shares or bool(shares_dropped and max_shares)

    async def _taints_are_kept(self) -> bool:
        """Ask by a dry run. A real write would put a sick GPU back on offer, if only for a moment."""
        if self._keeps_taints is None:
            devices = (Device("probe", taints=(Taint(CORDON, NO_SCHEDULE),)),)
            spec = SliceSpec(DRIVER, SlicePool(self._node, 1, 1), self._node, devices)
            probe = ResourceSlice(metadata=ObjectMeta(self._name("probe")), spec=spec)
            self._keeps_taints = bool((await self._client.create(probe, dry_run=True)).spec.devices[0].taints)
            if not self._keeps_taints:
                log.info(
                    "the DRADeviceTaints feature gate is off, so a GPU that is out of service is withdrawn"
                )
        return self._keeps_taints

    @property
    def _shareable(self) -> bool:
        """Whether the server has kept `allowMultipleAllocations`. A disabled gate drops it silently."""
        stored = self.informer.items.values()
        return any(device.allow_multiple_allocations for found in stored for device in found.spec.devices)

    def _match(self, layout: Layout) -> bool:
        stored, wanted = self.informer.items, self._named(layout)
        pools = {found.spec.pool for found in stored.values()}
        return (
            stored.keys() == wanted.keys()
            and len(pools) <= 1
            and all((pool.name, pool.resource_slice_count) == (self._node, len(layout)) for pool in pools)
            and all(
                stored[name].spec.devices == devices
                or self._stored_as.get(name) == (devices, stored[name].spec.devices)
                for name, devices in wanted.items()
            )
        )

    async def _publish(self, layout: Layout, owners: tuple[OwnerReference, ...]) -> None:
        """Write every slice under a new generation, so that the scheduler never mixes old and new."""
        stored, wanted = dict(self.informer.items), self._named(layout)
        generation = max((found.spec.pool.generation for found in stored.values()), default=0) + 1
        pool = SlicePool(name=self._node, generation=generation, resource_slice_count=len(layout))
        for name in stored.keys() - wanted.keys():
            await self._client.delete(stored[name])
            self.informer.forget(stored[name])
        for name, devices in wanted.items():
            spec = SliceSpec(driver=DRIVER, pool=pool, node_name=self._node, devices=devices)
            if name in stored:
                written = await self._client.update(
                    stored[name], {"/spec": spec, "/metadata/ownerReferences": owners}
                )
            else:
                metadata = ObjectMeta(name=name, owner_references=owners)
                written = await self._client.create(ResourceSlice(metadata=metadata, spec=spec))
            self._stored_as[name] = devices, self.informer.remember(written).spec.devices
            if any(
                sent.taints and not kept.taints
                for sent, kept in zip(devices, written.spec.devices, strict=False)
            ):
                self._keeps_taints = (
                    False  # the API servers differ; the write's own event brings the withdrawal
                )
        log.info("published %d ResourceSlice(s), generation %d", len(layout), generation)

    def _named(self, layout: Layout) -> dict[str, Devices]:
        return {self._name(str(index)): devices for index, devices in enumerate(layout)}

    def _name(self, suffix: str) -> str:
        """Fixed names, so that a create whose answer was lost cannot leave a duplicate."""
        stem = self._node
        if len(stem) > 200:
            stem = stem[:200].rstrip(".-") + "-" + hashlib.sha256(stem.encode()).hexdigest()[:16]
        return f"{stem}-{DRIVER}-{suffix}"
