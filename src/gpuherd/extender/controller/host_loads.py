"""The CPU and memory that all pods request of each node, with or without GPUs."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from gpuherd.apis.k8s.core import Pod
from gpuherd.kube.informer import Informer
from gpuherd.kube.summaries import Summaries
from gpuherd.packing.demand import HostAmounts
from gpuherd.placement.request_parsing import asks_for_gpus


class _Request(NamedTuple):
    node: str  # empty while the pod waits
    amounts: HostAmounts
    unscored: bool  # it has no GPU, and the extender has not been asked about it


class HostLoads:
    """Adds up the requests from the watch of an informer that keeps only the pods with GPUs."""

    def __init__(self, pods: Informer[Pod], on_change: Callable[[str], None]) -> None:
        self._on_change = on_change  # gets a node
        self._requested: dict[str, HostAmounts] = {}  # by node
        self._unscored: dict[str, HostAmounts] = {}  # the same
        self._requests = pods.summaries = Summaries(self._request_of, self._changed)

    def of_pod(self, key: str) -> HostAmounts:
        request = self._requests.items.get(key)
        return request.amounts if request else HostAmounts()

    def waits(self, key: str) -> bool:
        """Returns whether the pod exists, and does not count on a node yet."""
        request = self._requests.items.get(key)
        return request is not None and not request.node

    def is_bound(self, key: str) -> bool:
        return key in self._requests.items and not self.waits(key)

    def on_node(self, node: str) -> HostAmounts:
        return self._requested.get(node, HostAmounts())

    def unscored_on(self, node: str) -> HostAmounts:
        return self._unscored.get(node, HostAmounts())

    def note_scored(self, key: str) -> None:
        if self.waits(key):
            self._requests.items[key] = self._requests.items[key]._replace(unscored=False)

    def _request_of(self, pod: Pod) -> _Request:
        before, spec = self._requests.items.get(pod.key), pod.spec
        has_gpus = spec.resource_claims or any(map(asks_for_gpus, spec.all_containers))
        unscored = before.unscored if before else not has_gpus
        return _Request(sys.intern(spec.node_name), _shared(HostAmounts.requested_by(spec)), unscored)

    def _changed(self, old: _Request | None, new: _Request | None) -> None:
        for request, sign in ((old, 1), (new, -1)):
            if request and request.node:
                for totals in (self._requested, self._unscored) if request.unscored else (self._requested,):
                    if any(total := totals.pop(request.node, HostAmounts()).less(request.amounts, sign)):
                        totals[request.node] = total
                self._on_change(request.node)


@lru_cache(maxsize=1024)
def _shared(amounts: HostAmounts) -> HostAmounts:
    """Returns one object for equal amounts, since tens of thousands of pods repeat a few."""
    return amounts
