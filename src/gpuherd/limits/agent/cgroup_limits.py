"""Sets the memory limits that the hook asks for, on the cgroups of a container and of its pod."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.host import cgroups
from gpuherd.host.processes import pod_cgroup, pod_in
from gpuherd.limits.agent.requests import ContainerRecord, RequestDirectory
from gpuherd.limits.hook import DONE, WAIT_SECONDS, LimitRequest
from gpuherd.limits.shares import Holding, pod_limit
from gpuherd.util.errors import HerdError
from gpuherd.vendors.driver import GpuDriver
from gpuherd.vendors.limiter import MemoryLimiter

log = logging.getLogger(__name__)

PodHoldings = Mapping[str, Sequence[Holding]]  # by pod UID


class CgroupLimits:
    """Answers the hook's requests. The methods block, and only one may run at a time.

    The pod's cgroup gets the sum of the pod's shares. That limit outlasts its containers, and so holds one
    that restarts while the agent is away. A container's cgroup gets the container's own share.
    """

    def __init__(self, root: Path, drivers: Mapping[str, GpuDriver], directory: RequestDirectory) -> None:
        self.records = directory.records()
        self._cgroups = root / cgroups.ROOT.lstrip("/")
        self._drivers = drivers
        self._directory = directory
        self._not_restored: dict[tuple[str, str], str] = {}  # the cause, by cgroup and GPU

    def answer(self, name: str, request: LimitRequest, gpus: Mapping[str, Gpu], pods: PodHoldings) -> None:
        """Sets the limits if the hook still waits. A container that has started is only checked."""
        with self._directory.open_answer(name) as hook:
            others = [record for other, record in self.records.items() if other != name]
            limits, failures = dict(request.limits), {}
            for gpu_name in request.limits:
                try:
                    if not self._limit(request, gpu_name, gpus, pods, others, hook.is_waiting):
                        limits[gpu_name] = 0  # so that `restore` gives it no lower limit than its pod's
                except (HerdError, OSError) as error:
                    failures[gpu_name] = " ".join(str(error).split())
                    log.warning("cannot limit %s on %s: %s", request.cgroup, gpu_name, error)
            is_refused = failures and request.enforcement == "Required"
            if request.cgroup and request.enforcement != "Off" and not is_refused:
                self._save(name, ContainerRecord(replace(request, limits=limits), failures))
            hook.send(next(iter(failures.values()), DONE))
        self._directory.finish(name)

    def restore(self, gpus: Mapping[str, Gpu], pods: PodHoldings) -> None:
        """Sets each recorded limit again if it is gone.

        NVIDIA's driver drops a GPU's limits when no process has the GPU open, as while an agent restarts.
        """
        self.forget_ended(keep_failures=False)
        not_restored = {}
        for name, record in self.records.items():
            others = [other for other_name, other in self.records.items() if other_name != name]
            cgroup = record.request.cgroup
            for gpu_name in (record.request.limits.keys() & gpus.keys()) - record.failures.keys():
                try:
                    self._limit(record.request, gpu_name, gpus, pods, others, may_write=lambda: True)
                except (HerdError, OSError) as error:
                    if self._local(cgroup).exists():
                        not_restored[cgroup, gpu_name] = f"its limit cannot be set again: {error}"
        self._not_restored = not_restored

    @property
    def has_failures(self) -> bool:
        return bool(self._not_restored) or any(record.failures for record in self.records.values())

    def failures(self, pods: PodHoldings) -> dict[tuple[str, str], str]:
        """Returns why pods have run without their limits, by pod UID and GPU. Ended pods are left out."""
        causes = dict(self._not_restored)
        for record in self.records.values():
            causes |= {(record.request.cgroup, gpu): cause for gpu, cause in record.failures.items()}
        return {
            (uid, gpu): cause
            for (cgroup, gpu), cause in causes.items()
            if (uid := pod_in(f"{cgroup}/")) and (uid in pods or self._local(cgroup).exists())
        }

    def forget_ended(self, *, keep_failures: bool) -> None:
        """Forgets the containers that have ended. A short one's failure may still have to be reported."""
        for name, record in self.records.items():
            if not (keep_failures and record.failures) and not self._local(record.request.cgroup).exists():
                self._directory.forget(name)
                self.records = {other: kept for other, kept in self.records.items() if other != name}

    def _save(self, name: str, record: ContainerRecord) -> None:
        self.records = {**self.records, name: record}  # a new dict, since the event loop reads the old one
        try:
            self._directory.save(name, record)
        except OSError as error:  # the container must still get its answer
            log.warning("cannot record the limit of %s: %s", record.request.cgroup, error)

    def _limit(
        self,
        request: LimitRequest,
        name: str,
        gpus: Mapping[str, Gpu],
        pods: PodHoldings,
        others: Sequence[ContainerRecord],
        may_write: Callable[[], bool],
    ) -> bool:
        """Limits one container on one GPU, and returns False if only its pod's limit holds it.

        Raises HerdError or OSError if it is left without a limit.
        """
        if not request.cgroup:
            raise HerdError("the container is in no cgroup of version 2")
        if not (name in gpus and (limiter := self._drivers[gpus[name].vendor].limiter)):
            raise HerdError(f"the node has no GPU {name}")
        gpu, container, pod = gpus[name], self._local(request.cgroup), pod_cgroup(request.cgroup)
        holdings = [held for held in pods.get(pod_in(f"{request.cgroup}/"), ()) if held.gpu.name == name]
        own = request.limits[name] + sum(
            other.request.limits.get(name, 0) for other in others if other.request.cgroup == request.cgroup
        )
        total = pod_limit(holdings) if holdings else own or None
        if total is None:
            _ensure(limiter, container, gpu, None)  # its cgroup may have inherited a limit
            if own:
                raise HerdError("the pod also has a part of this GPU that has no limit")
            return True
        # A driver's first call can outlast the hook's patience, so it comes before the check that it waits.
        of_container = limiter.read(container, gpu) if container.exists() else None
        if not may_write():
            if of_container == (own or total):
                return True
            if pod and self._local(pod).exists() and limiter.read(self._local(pod), gpu) == total:
                return False
            raise HerdError(f"the agent did not answer within {WAIT_SECONDS} s of the container's start")
        # A limit on the pod would also hit a container that is running without one.
        runs_unlimited = any(
            name in other.failures
            and pod_cgroup(other.request.cgroup) == pod
            and self._local(other.request.cgroup).exists()
            for other in others
        )
        if pod and holdings and not runs_unlimited:
            _ensure(limiter, self._local(pod), gpu, total)
        if request.cgroup != pod:  # a sandboxed runtime has no cgroup for each container
            _ensure(limiter, container, gpu, own or total)
        return True

    def _local(self, cgroup: str) -> Path:
        return self._cgroups / cgroup.lstrip("/")


def _ensure(limiter: MemoryLimiter, cgroup: Path, gpu: Gpu, limit: int | None) -> None:
    """Sets a limit unless the driver already reports it, and reads it back.

    Without `dmem`, NVIDIA's driver applies only the nearest limit. It then reports the pod's limit for a
    container that has none, so the containers that use one claim stay under one limit together.
    """
    if limiter.read(cgroup, gpu) != limit:
        limiter.write(cgroup, gpu, limit)
        if (found := limiter.read(cgroup, gpu)) != limit:
            raise HerdError(f"a limit of {limit or 'max'} bytes reads back as {found or 'max'}")
