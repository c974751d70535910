"""Pods that wait only because of a mode."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterator

from gpuherd.apis.k8s.core_full import Pod
from gpuherd.diagnostics.doctor.findings import Finding
from gpuherd.diagnostics.install_state import InstallState
from gpuherd.explain.explain import summary
from gpuherd.modes.obstacles import ModeObstacle, ModeObstacles, Remedy
from gpuherd.scheduler_sim.equivalence import equivalence_key
from gpuherd.scheduler_sim.reasons import ReasonCode
from gpuherd.scheduler_sim.simulator import Simulator
from gpuherd.util.text import some_of
from gpuherd.vendors.resources import waits_for_gpus

_MAX_SIMULATIONS = 50  # of distinct pods, each of which takes a simulation of the whole cluster


def find_mode_waits(simulator: Simulator) -> dict[str, ModeObstacle]:
    """Returns, by pod key, the obstacle of each waiting pod for which `why` names the mode as the cause."""
    obstacles = ModeObstacles(simulator)

    def obstacle_of(pod: Pod) -> ModeObstacle | None:
        if ReasonCode.WRONG_MODE not in summary("", pod, simulator, obstacles).cause:
            return None
        return obstacles.of(pod) or obstacles.of(pod, once_idle=True)

    by_equivalence: dict[Hashable, ModeObstacle | None] = {}
    waits = {}
    for pod in simulator.cluster.pods.values():
        if not (waits_for_gpus(pod) and pod.unschedulable):
            continue
        key = equivalence_key(pod, simulator)
        if key not in by_equivalence and len(by_equivalence) < _MAX_SIMULATIONS:
            by_equivalence[key] = obstacle_of(pod)
        if obstacle := by_equivalence.get(key):
            waits[pod.key] = obstacle
    return waits


def pods_waiting_for_a_mode(install_state: InstallState) -> Iterator[Finding]:
    pods: dict[ModeObstacle, list[str]] = defaultdict(list)
    for key, obstacle in sorted(install_state.mode_waits().items()):
        pods[obstacle].append(key)
    for obstacle, keys in pods.items():
        fix = obstacle.fix
        if obstacle.pool_mode:
            patch = json.dumps({"spec": {"mode": obstacle.pool_mode}}, separators=(",", ":"))
            fix = f"kubectl patch gpupool {obstacle.pool} --type=merge -p '{patch}'"
        passes = obstacle.remedy in (Remedy.CHANGES_BY_ITSELF, Remedy.CHANGES_ONCE_IDLE)
        message = f"{some_of('pod', keys)} cannot be placed: {obstacle.cause}"
        yield Finding(
            ReasonCode.WRONG_MODE.value, message, fix, obstacle.nodes, "note" if passes else "error"
        )
