"""Finds out which of the node's GPUs can have a memory limit."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpuherd.apis.gpuherd.gpu import Gpu, Inventory
from gpuherd.apis.gpuherd.limits import LimitProblem
from gpuherd.host import cgroups
from gpuherd.host.files import HostFiles
from gpuherd.limits import hook
from gpuherd.util.errors import HerdError
from gpuherd.vendors.driver import GpuDriver
from gpuherd.vendors.limiter import CannotLimitError, MemoryLimiter

_CGROUP = "gpuherd-probe"
_LIMIT = 2**28
_RETRY_SECONDS = 60.0


class _Trial(NamedTuple):
    problem: LimitProblem | None
    keeps_old_limits: bool = False
    expiry: float = math.inf


class LimitProbe:
    """Checks the node's files at each scan, and tries each GPU's limit once, on an empty cgroup."""

    def __init__(self, root: Path, drivers: Mapping[str, GpuDriver], *, observe_only: bool = False) -> None:
        self._root = root
        self._observe_only = observe_only
        self._drivers = drivers
        self._trials: dict[object, _Trial] = {}

    def apply(self, inventory: Inventory) -> Inventory:
        """Returns the inventory with each GPU's result. This blocks."""
        files = HostFiles(self._root)
        controllers = cgroups.controllers(files) if inventory.gpus else None
        of_node: dict[MemoryLimiter, LimitProblem | None] = {}
        gpus = []
        for gpu in inventory.gpus:
            limiter = self._drivers[gpu.vendor].limiter
            if not limiter or gpu.integrated or gpu.type == "partition":
                trial = _Trial(LimitProblem("UnsupportedGpu", _why_unsuitable(gpu)))
            else:
                if limiter not in of_node:
                    of_node[limiter] = _node_obstacle(files, controllers, limiter)
                obstacle = of_node[limiter] or limiter.find_obstacle(files, gpu)
                trial = _Trial(obstacle) if obstacle else self._cached_trial(files, gpu, limiter)
            if trial.problem:
                gpus.append(replace(gpu, limit_problem=trial.problem))
            else:
                gpus.append(replace(gpu, memory_limit="kernel", keeps_old_limits=trial.keeps_old_limits))
        return replace(inventory, gpus=tuple(gpus))

    def _cached_trial(self, files: HostFiles, gpu: Gpu, limiter: MemoryLimiter) -> _Trial:
        if self._observe_only:
            cause = "gpuherd only observes, and so has tried no limit"
            return _Trial(LimitProblem("NotTried", cause, "turn the chart's observeOnly off"))
        key = gpu.name, gpu.uuid, gpu.driver_version
        if key not in self._trials or time.monotonic() > self._trials[key].expiry:
            self._trials[key] = _try_a_limit(
                files.local(cgroups.ROOT) / f"{_CGROUP}-{gpu.name}", gpu, limiter
            )
        return self._trials[key]


def _why_unsuitable(gpu: Gpu) -> str:
    if gpu.type == "partition":
        return "no driver limits the shares of a partition"
    if gpu.integrated:
        return "an integrated GPU has no memory of its own"
    return "the GPU's driver has no memory limit"


def _node_obstacle(
    files: HostFiles, controllers: list[str] | None, limiter: MemoryLimiter
) -> LimitProblem | None:
    if controllers is None:
        fix = "boot it with systemd.unified_cgroup_hierarchy=1"
        return LimitProblem("CgroupsV1", "the node does not use cgroups v2", fix)
    if not (controller := next((name for name in limiter.controllers if name in controllers), None)):
        cause = f"the kernel has no cgroup controller {' or '.join(limiter.controllers)}"
        return LimitProblem("NoController", cause, limiter.kernel_fix)
    if cgroup := cgroups.undelegated(files, controller):
        cause = f"the cgroup controller {controller} is not delegated to the pods"
        return LimitProblem("NotDelegated", cause, f"write +{controller} to {cgroup}/cgroup.subtree_control")
    # Bottlerocket's /bin/sh is brush, which runs no scripts.
    if not files.exists(hook.SHELL) or files.resolve(hook.SHELL).endswith("/brush"):
        return LimitProblem("NoShell", f"the node has no {hook.SHELL} in which the runtime's hook can run")
    for program in hook.PROGRAMS:
        if not any(files.exists(f"{folder}/{program}") for folder in hook.FOLDERS):
            cause = f"the node has no program {program}, which the runtime's hook calls"
            return LimitProblem("NoShell", cause, "install coreutils on it")
    return None


def _try_a_limit(cgroup: Path, gpu: Gpu, limiter: MemoryLimiter) -> _Trial:
    """Sets a limit, reads it back and lifts it. Until one is set, a driver may deny having limits at all."""
    try:
        cgroup.mkdir(exist_ok=True)
        limiter.write(cgroup, gpu, _LIMIT)
        is_set = limiter.read(cgroup, gpu) == _LIMIT
        # A limit that is not in the kernel's own file is not removed with the cgroup either.
        keeps_old_limits = True
        with suppress(FileNotFoundError):
            keeps_old_limits = _LIMIT not in cgroups.read_dmem_limits(cgroup).values()
        limiter.write(cgroup, gpu, None)
        if not is_set:
            raise HerdError("the limit does not read back")
    except CannotLimitError as error:
        _remove(cgroup)
        return _Trial(error.problem)
    except (HerdError, OSError) as error:
        # The cgroup stays for the next trial. If it were removed with its limit, a pod could inherit that.
        problem = LimitProblem(
            "TrialFailed", f"a trial limit has failed: {error}", "the agent tries again each minute"
        )
        return _Trial(problem, expiry=time.monotonic() + _RETRY_SECONDS)
    _remove(cgroup)
    return _Trial(None, keeps_old_limits)


def _remove(cgroup: Path) -> None:
    with suppress(OSError):
        cgroup.rmdir()
