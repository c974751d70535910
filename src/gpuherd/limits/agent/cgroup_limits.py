"""Sets the memory limits that the hook asks for, on the cgroups of a container and of its pod."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpuherd.apis.gpuherd.gpu import Gpu
from gpuherd.host import cgroups
from gpuherd.host.processes import pod_cgroup, pod_in
from gpuherd.limits.agent.requests import LimitedContainer, RequestDirectory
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

    def answer(self, name: str, request: LimitRequest, gpus: Mapping[str, Gpu], pods: PodHoldings) -> None:
        """Sets the limits if the hook still waits. A container that has started is only checked."""
        pipe = self._directory.open_answer(name)
        try:
            others = [record for other, record in self.records.items() if other != name]
            failures = {}
            for gpu_name in request.limits:
                try:
                    self._limit(request, gpu_name, gpus, pods, others, is_waiting=pipe is not None)
                except (HerdError, OSError) as error:
                    failures[gpu_name] = " ".join(str(error).split())
                    log.warning("cannot limit %s on %s: %s", request.cgroup, gpu_name, error)
            is_refused = failures and request.enforcement == "Required"
            if request.cgroup and request.enforcement != "Off" and not is_refused:
                self._save(name, LimitedContainer(request, failures))
            if pipe is not None:
                with suppress(BrokenPipeError):
                    os.write(pipe, f"{next(iter(failures.values()), DONE)}\n".encode())
        finally:
            if pipe is not None:
                os.close(pipe)
        self._directory.finish(name)

    def restore(self, gpus: Mapping[str, Gpu], pods: PodHoldings) -> None:
        """Sets each recorded limit again if it is gone.

        NVIDIA's driver drops a GPU's limits when no process has the GPU open, as while an agent restarts.
        """
        self.forget_ended()
        for name, record in self.records.items():
            others = [other for other_name, other in self.records.items() if other_name != name]
            for gpu_name in (record.request.limits.keys() & gpus.keys()) - record.failures.keys():
                try:
                    if not self._has_limit(record.request.cgroup, gpus[gpu_name]):
                        self._limit(record.request, gpu_name, gpus, pods, others, is_waiting=True)
                except (HerdError, OSError) as error:
                    log.warning("cannot check the limit of %s: %s", record.request.cgroup, error)

    def forget_ended(self) -> None:
        for name, record in self.records.items():
            if not self._local(record.request.cgroup).exists():
                self._directory.forget(name)
                self.records = {other: kept for other, kept in self.records.items() if other != name}

    def _save(self, name: str, record: LimitedContainer) -> None:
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
        others: Sequence[LimitedContainer],
        *,
        is_waiting: bool,
    ) -> None:
        """Limits one container on one GPU. Raises HerdError or OSError if it is left without its limit."""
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
        elif not is_waiting:
            if not self._has_limit(request.cgroup, gpu):
                raise HerdError(f"the agent did not answer within {WAIT_SECONDS} s of the container's start")
        else:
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

    def _has_limit(self, cgroup: str, gpu: Gpu) -> bool:
        """Returns whether a container or its pod has a limit."""
        limiter = self._drivers[gpu.vendor].limiter
        paths = filter(None, (cgroup, pod_cgroup(cgroup)))
        return any(limiter and limiter.read(self._local(path), gpu) for path in paths)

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
