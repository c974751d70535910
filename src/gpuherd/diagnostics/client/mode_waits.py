"""Finding, for `doctor`, the pods that wait only because of a mode."""

from collections.abc import Hashable
from contextlib import suppress

from gpuherd.apis.k8s.core import Pod
from gpuherd.kube.client import Client, ListOptions
from gpuherd.kube.errors import KubeError
from gpuherd.modes.obstacles import ModeObstacle, ModeObstacles
from gpuherd.scheduler_sim.equivalence import equivalence_key
from gpuherd.scheduler_sim.selectors import CelCache, InvalidSelectorError, UnknownTypeError
from gpuherd.scheduler_sim.simulator import Simulator
from gpuherd.scheduler_sim.worker.cel_process import CelProcess
from gpuherd.snapshot.live import LiveSource
from gpuherd.snapshot.read import read_whole_cluster
from gpuherd.util.errors import HerdError
from gpuherd.vendors.resources import waits_for_gpus

_MOST_SHAPES = 50  # of distinct pods, each of which takes a simulation of the whole cluster


async def read_mode_waits(client: Client) -> dict[str, ModeObstacle] | str:
    """Returns, by pod key, the mode obstacle of each pod that has one, or why the cluster could not be read.

    If no pod is waiting, this costs one request.
    """
    try:
        unplaced = await client.list(ListOptions(Pod, fields="spec.nodeName=,status.phase=Pending"))
        if not any(waits_for_gpus(pod) and pod.unschedulable for pod in unplaced):
            return {}
        cluster = await read_whole_cluster(LiveSource(client))
    except (KubeError, HerdError) as error:
        return str(error)
    by_shape: dict[Hashable, ModeObstacle | None] = {}
    waits = {}
    with CelProcess() as cel:
        simulator = Simulator.of(cluster, CelCache(cel))
        obstacles = ModeObstacles(simulator)
        for pod in (pod for pod in cluster.pods.values() if waits_for_gpus(pod) and pod.unschedulable):
            if (shape := equivalence_key(pod, simulator)) not in by_shape and len(by_shape) < _MOST_SHAPES:
                by_shape[shape] = None
                # `why` explains a selector that cannot work.
                with suppress(InvalidSelectorError, UnknownTypeError):
                    if simulator.simulate(pod).verdict is False:
                        by_shape[shape] = obstacles.of(pod)
            if obstacle := by_shape.get(shape):
                waits[pod.key] = obstacle
    return waits
