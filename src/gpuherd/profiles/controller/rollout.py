"""The roll-out's control loop. All its state is in the cluster, so that another leader can continue."""

import asyncio
from collections import defaultdict
from datetime import UTC, datetime

from msgspec.structs import replace

from gpuherd.apis.external.openshift import OPERATOR_GROUP, PerformanceProfile, ProfileStatus
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec
from gpuherd.apis.k8s.core import Node
from gpuherd.cpu_driver.slices import CPU_CLASS
from gpuherd.dra.controller.device_classes import DeviceClassReconciler
from gpuherd.kube.client import ListOptions
from gpuherd.kube.dropped_fields import DroppedFieldsGuard
from gpuherd.kube.errors import KubeError
from gpuherd.kube.informer import RECHECK_ABSENT, Informer
from gpuherd.kube.manager import Manager
from gpuherd.pools.controller.herd_node_reconciler import HerdNodeReconciler, SpecInput
from gpuherd.profiles.controller.node_update import NodeUpdater
from gpuherd.profiles.rollout import (
    NodeRollout,
    ParsedProfile,
    failed_profiles,
    is_over,
    next_updates,
    node_rollout,
    parse_profile,
)
from gpuherd.profiles.status import profile_status, rollout_failure

_PAUSE = 0.5  # gathers a burst of reports into one pass
_DRAIN_SECONDS = 3.0
_KEY = "roll-out"


class RolloutReconciler:
    """Decides which nodes may apply their profile now, and writes the profiles' statuses."""

    def __init__(self, manager: Manager, specs: HerdNodeReconciler, max_unavailable: int) -> None:
        self.informer = manager.add_informer(
            Informer(
                manager.client, ListOptions(PerformanceProfile), self._changed, recheck_absent=RECHECK_ABSENT
            )
        )
        self._queue = manager.add_reconciler("PerformanceProfile", self._reconcile)
        self._client = manager.client
        self._nodes = manager.informer(Node)
        self._herd_nodes = manager.informer(HerdNode)
        self._leader_client = manager.leader_client
        self._specs = specs
        self._max_unavailable = max_unavailable
        self._updater = NodeUpdater(self._nodes, manager.leader_client, manager.namespace)
        self._reading = asyncio.Lock()
        self._written: dict[str, object] = {}  # the profiles' specs and annotations, as last seen
        self._profiles: dict[str, ParsedProfile] | None = None
        self._rollouts: dict[str, NodeRollout] = {}
        self._due: set[str] = set()
        self._guard = DroppedFieldsGuard[ProfileStatus]()
        self._nodes.add_handler(lambda node: self._node_changed(node.name))
        self._herd_nodes.add_handler(lambda herd_node: self._node_changed(herd_node.name))

    async def add_profile(self, inputs: SpecInput, spec: HerdNodeSpec) -> HerdNodeSpec:
        """Returns the spec with the node's desired profile, and the kubelet's address if it has one."""
        profiles = await self._current()
        desired = node_rollout(inputs.node, inputs.present, profiles).desired
        return replace(spec, profile=desired, kubelet=inputs.node.kubelet_address if desired else "")

    def _node_changed(self, name: str) -> None:
        self._due.add(name)
        self._queue.add(_KEY)

    def _changed(self, _: PerformanceProfile) -> None:
        written: dict[str, object] = {
            name: (profile.spec, profile.metadata.annotations)
            for name, profile in self.informer.items.items()
        }
        if written != self._written:
            self._written, self._profiles = written, None
            self._due.update(self._nodes.items)
            self._specs.enqueue_all()
        self._queue.add(_KEY)

    async def _current(self) -> dict[str, ParsedProfile]:
        """Returns the parsed profiles by name, and parses them again if any has changed."""
        async with self._reading:
            if self._profiles is None:
                foreign = bool(self.informer.items) and await self._client.serves(OPERATOR_GROUP)
                self._profiles = {
                    name: parse_profile(profile, foreign)
                    for name, profile in sorted(self.informer.items.items())
                }
            return self._profiles

    async def _reconcile(self, _: str) -> None:
        parsed_profiles = await self._current()
        while self._due:
            name = self._due.pop()
            self._rollouts.pop(name, None)
            if node := self._nodes.items.get(name):
                rollout = node_rollout(node, self._herd_nodes.items.get(name), parsed_profiles)
                if rollout.desired or rollout.update or rollout.profiles:
                    self._rollouts[name] = rollout
        rollouts, profiles = list(self._rollouts.values()), dict(self.informer.items)
        of_profile = defaultdict[str, list[NodeRollout]](list)
        for rollout in rollouts:
            for name in rollout.profiles:
                of_profile[name].append(rollout)

        ours = {
            name: parsed_profile
            for name, parsed_profile in parsed_profiles.items()
            if not parsed_profile.desired.foreign
        }
        failed = {
            name
            for name, parsed_profile in ours.items()
            if rollout_failure(parsed_profile, of_profile[name], profiles[name].status)
        }
        unreported: KubeError | None = None
        for name, parsed_profile in ours.items():
            try:
                await self._report(profiles[name], parsed_profile, of_profile[name])
            except KubeError as error:  # raised later, so that no node stays cordoned for it
                unreported = error
        stopped = failed | failed_profiles(rollouts)
        for rollout in rollouts:
            if rollout.update and is_over(rollout, stopped):
                await self._updater.end(rollout.node, rollout.update)
            elif rollout.update and not rollout.foreign_update:
                await self._updater.advance(rollout, rollout.update)
                if rollout.update.stage == "Drain":
                    self._queue.add_after(_KEY, _DRAIN_SECONDS)
        for node, update in next_updates(rollouts, stopped, self._max_unavailable):
            await self._updater.begin(node, update)
        if unreported:
            raise unreported
        await asyncio.sleep(_PAUSE)

    async def _report(
        self, profile: PerformanceProfile, parsed_profile: ParsedProfile, rollouts: list[NodeRollout]
    ) -> None:
        """Writes a profile's status if it has changed.

        Under OpenShift's own CRD the server drops gpuherd's additional fields. That is no reason to write
        the same status again.
        """
        status = profile_status(
            parsed_profile, rollouts, self._updater.drains, profile.status, datetime.now(UTC)
        )
        if not self._guard.is_current(profile.name, wanted=status, stored=profile.status):
            stored = self.informer.store_write(
                await self._leader_client().json_patch(profile, {"/status": status})
            )
            self._guard.record(profile.name, sent=status, stored=stored.status)


def setup(manager: Manager, specs: HerdNodeReconciler, max_unavailable: int) -> None:
    """Starts the roll-out, and maintains the DeviceClass of the CPUs that profiles hand over to DRA."""
    rollout = RolloutReconciler(manager, specs, max_unavailable)
    specs.spec_builders.append(rollout.add_profile)
    manager.before_leading(rollout.informer.recheck_now)  # a standby may not have noticed a new CRD
    DeviceClassReconciler(manager, CPU_CLASS)
