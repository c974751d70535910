"""The explainer's loop, which simulates each waiting pod whenever the cluster has changed."""

import asyncio
import gc
import logging
import time
from collections.abc import Callable, Hashable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from gpuherd.apis.gpuherd.gpu_pool import GpuPool
from gpuherd.apis.gpuherd.gpu_preemption import GpuPreemption
from gpuherd.apis.gpuherd.gpu_quota import GpuQuota
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.core import UNENDED_PODS, DisruptionBudget, Node
from gpuherd.apis.k8s.core_full import Pod
from gpuherd.apis.k8s.manifests import ResourceQuota
from gpuherd.apis.k8s.meta import ApiObject, ObjectMeta
from gpuherd.apis.k8s.resource import DeviceClass, ResourceClaim, ResourceClaimTemplate, ResourceSlice
from gpuherd.apis.k8s.taints import RULE_VERSIONS
from gpuherd.apis.k8s.versions import KubeVersion
from gpuherd.autoscaling.planner import ScaleUpPlanner
from gpuherd.defrag.worker.moved_pods import read_moved_pods
from gpuherd.explain.answer import Answer
from gpuherd.explain.explain import summary
from gpuherd.explain.protocol import (
    HEARTBEAT_SECONDS,
    ExplainerOptions,
    Message,
    ModePlan,
    PendingPodReason,
    ScaleUpPlan,
)
from gpuherd.explain.readiness import UnreadyNodes
from gpuherd.explain.text import one_line
from gpuherd.explain.worker.leaked_claims import LeakedClaims
from gpuherd.explain.worker.preemptions import Preemptions, awaits_check
from gpuherd.explain.worker.trimming import strip_claim, strip_herd_node, strip_pod, without_owners
from gpuherd.explain.worker.waiting_pods import WaitingPods
from gpuherd.kube.client import Client, ListOptions
from gpuherd.kube.informer import RECHECK_ABSENT, Informer
from gpuherd.modes.obstacles import ModeObstacles
from gpuherd.modes.planner import ModePlanner
from gpuherd.placement.hami_quotas import strip_quota
from gpuherd.scheduler_sim.cluster import Cluster
from gpuherd.scheduler_sim.equivalence import equivalence_key
from gpuherd.scheduler_sim.expressions import Evaluator
from gpuherd.scheduler_sim.selectors import CelCache
from gpuherd.scheduler_sim.simulator import Simulator
from gpuherd.snapshot.volume_waits import VolumeWaits
from gpuherd.util.codec import encode
from gpuherd.util.compression import Compressor
from gpuherd.util.tasks import wait_for_event

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 3600.0
_IDLE_PAUSE_SECONDS = 0.25  # after a pass with nothing to do
_MIN_PAUSE_SECONDS = 2.0
_MAX_PAUSE_SECONDS = 60.0  # the controller drops the reason of a pod that is not in its cache yet
_PAUSE_FACTOR = 4  # so that the loop takes a fifth of a core at most, or half while it has plans under way
_PASSES_PER_CEL_CACHE = 100  # how many passes share one cache of CEL results
_SNAPSHOT_SECONDS = 30.0
_LONGEST_VERDICT = 800
_MOST_CLAIMS = 4  # how many of a pod's claims get its Event
_OTHER_DRA = (ResourceClaimTemplate, DeviceClass, *RULE_VERSIONS)


class Explainer:
    """Watches the cluster, and prints a mode plan and each waiting pod's reason for the controller
    to read.
    """

    def __init__(self, client: Client, evaluator: Evaluator, options: ExplainerOptions) -> None:
        self._explain = options.explain
        self._planner = ModePlanner()
        self._leaks = LeakedClaims()
        self._client = client
        self._evaluator = evaluator
        self._changed = asyncio.Event()
        watch: Callable[..., Informer[Any]] = partial(Informer, client, handler=self._on_change, compact=True)
        dra = partial(watch, recheck_absent=_RECHECK_SECONDS)
        pods: Informer[Pod] = watch(
            ListOptions(Pod, fields=UNENDED_PODS), transform=strip_pod, compressor=Compressor(Pod)
        )
        self._waiting = WaitingPods(pods, self._changed.set)
        self._informers: list[Informer[Any]] = [
            pods,
            watch(ListOptions(Node)),
            watch(ListOptions(HerdNode), transform=strip_herd_node),
            dra(ListOptions(ResourceClaim), transform=strip_claim, compressor=Compressor(ResourceClaim)),
            dra(ListOptions(ResourceSlice), transform=without_owners),
            *(dra(ListOptions(kind)) for kind in _OTHER_DRA),
        ]
        if options.resource_quotas:
            self._informers.append(watch(ListOptions(ResourceQuota), transform=strip_quota))
        self._pools: Informer[GpuPool] | None = watch(ListOptions(GpuPool)) if options.scale_up else None
        self._last_snapshot = Cluster()
        self._scale_up_plan: ScaleUpPlan | None = None
        self._volume_waits = VolumeWaits(client, self._on_change)
        self._preemptions = Preemptions(options.preemption)
        self._records: Informer[GpuPreemption] = watch(
            ListOptions(GpuPreemption), recheck_absent=RECHECK_ABSENT
        )
        self._records.add_handler(self._preemptions.note_refusals)
        if any(options.preemption):
            self._informers += [self._records, watch(ListOptions(DisruptionBudget))]
        if options.gpu_quotas and (options.scale_up or any(options.preemption)):
            self._informers.append(watch(ListOptions(GpuQuota), recheck_absent=RECHECK_ABSENT))

    async def run(self) -> None:
        version = await self._client.version()
        async with asyncio.TaskGroup() as tasks:
            for informer in self._informers:
                tasks.create_task(informer.run())
            if self._pools:
                tasks.create_task(self._pools.run())
            tasks.create_task(self._volume_waits.run())
            tasks.create_task(_send_heartbeats())
            tasks.create_task(self._keep_summaries(version))
            while True:
                cel_cache = CelCache(self._evaluator)
                for _ in range(_PASSES_PER_CEL_CACHE):
                    pause = _MIN_PAUSE_SECONDS if self._is_urgent else _MAX_PAUSE_SECONDS
                    await wait_for_event(self._changed, pause)
                    while not all(informer.watching for informer in self._informers):  # noqa: ASYNC110
                        await asyncio.sleep(0.2)
                    began = time.monotonic()
                    if not (await self._run_pass(version, cel_cache) or self._is_urgent):
                        await asyncio.sleep(_IDLE_PAUSE_SECONDS)
                        continue
                    gc.collect()  # the simulator has cycles, and the next pass would add its own memory to it
                    factor = 1 if self._is_urgent or self._preemptions.has_planned else _PAUSE_FACTOR
                    await asyncio.sleep(max(_MIN_PAUSE_SECONDS, factor * (time.monotonic() - began)))

    async def _keep_summaries(self, version: KubeVersion) -> None:
        """Takes a snapshot now and then, so that the next pass has few changes to catch up with.

        These snapshots are also searched for leaked claims.
        """
        for informer in self._informers:
            await informer.synced.wait()
        while True:
            self._report_leaks(self._snapshot(version))
            await asyncio.sleep(_SNAPSHOT_SECONDS)

    def _report_leaks(self, cluster: Cluster) -> None:
        if all(informer.watching for informer in self._informers):  # or new pods would seem to be missing
            for leak in self._leaks.new_in(cluster):
                _send(leak)

    @property
    def _is_urgent(self) -> bool:
        awaited = any(map(awaits_check, self._records.items.values()))
        return self._planner.is_waiting or awaited or self._preemptions.ran_out_of_time

    def _on_change(self, _: ApiObject) -> None:
        self._changed.set()

    def _snapshot(self, version: KubeVersion) -> Cluster:
        """Returns the cached objects. Only the pods and claims near those that have changed are read."""
        cluster = Cluster(version)
        for informer in self._informers:
            cluster = cluster.with_all(informer.list_options.kind, informer.items)
        cluster.summarize(self._last_snapshot)
        self._last_snapshot = cluster
        return cluster

    async def _run_pass(self, version: KubeVersion, cel_cache: CelCache) -> bool:
        """Sends the plans and the reasons, and returns whether any pod waits."""
        # This comes first, since the caches change while it waits for the API server.
        moved = await read_moved_pods(self._client, filter(awaits_check, self._records.items.values()))
        waiting = self._waiting.due()
        cluster = self._snapshot(version) if waiting else Cluster(version)
        simulator = Simulator.of(moved.added_to(cluster), cel_cache)
        chosen_nodes = self._volume_waits.chosen_nodes()
        # A node that is being emptied for a pod must keep its mode.
        kept = {each.spec.pod.key: each.spec.node for each in self._records.items.values() if each.keeps_room}
        _send(ModePlan(tuple(self._planner.plan(simulator, waiting, kept | chosen_nodes, time.monotonic()))))
        if any(self._preemptions.settings):
            fleet, served = self._preemptions.fleet(simulator), {*self._planner.placed, *chosen_nodes}
            async for message in self._preemptions.messages(fleet, waiting, served, moved):
                _send(message)
        provided_for = {*kept, *self._preemptions.newly_planned}
        self._plan_scale_up([pod for pod in waiting if pod.key not in provided_for], simulator)
        if self._explain:
            await self._explain_all(waiting, simulator)
        return bool(waiting)

    def _plan_scale_up(self, waiting: list[Pod], simulator: Simulator) -> None:
        if not (self._pools and self._pools.synced.is_set()):
            return
        try:
            requests = ScaleUpPlanner(simulator, self._pools.items, datetime.now(UTC)).plan(waiting)
        except MemoryError:
            raise
        except Exception:  # the Events and the changes of mode must go on
            log.exception("cannot plan which nodes to ask for")
            requests = []
        if (plan := ScaleUpPlan(tuple(requests))) != self._scale_up_plan:
            self._scale_up_plan = plan
            _send(plan)

    async def _explain_all(self, waiting: list[Pod], simulator: Simulator) -> None:
        cluster, obstacles, unready = simulator.cluster, ModeObstacles(simulator), UnreadyNodes(simulator)
        answers: dict[Hashable, Answer] = {}
        for pod in waiting:
            try:
                if (key := equivalence_key(pod, simulator)) not in answers:
                    # With no title, equivalent pods can share the answer. Each pod's name is added below.
                    answers[key] = summary("", pod, simulator, obstacles, unready)
                    gc.collect()  # the simulation has cycles, and the next would add its own memory to it
            except MemoryError:
                raise
            except Exception:  # one strange pod must not silence the others
                log.exception("cannot explain why pod %s waits", pod.key)
                continue
            cause = tuple(sorted(answers[key].cause))
            claims = tuple(_named(claim) for claim in cluster.claims_of(pod) if not claim.status.allocation)
            verdict = one_line(f"Pod {pod.key}{answers[key].verdict}", _LONGEST_VERDICT)
            message = f"{verdict} ({','.join(cause)}; see `gpuherd why`)"
            _send(PendingPodReason(_named(pod), claims[:_MOST_CLAIMS], cause, message))
            await asyncio.sleep(0)


def _send(line: Message) -> None:
    print(encode(line).decode(), flush=True)


async def _send_heartbeats() -> None:
    while True:
        print(flush=True)
        await asyncio.sleep(HEARTBEAT_SECONDS)


def _named(obj: ApiObject) -> ObjectMeta:
    return ObjectMeta(obj.name, obj.metadata.namespace, obj.metadata.uid)
