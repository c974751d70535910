"""Who holds what on each node. All of it follows from API objects, but for the binds that are under way."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

from gpuherd.kube.client import Client, Selection
from gpuherd.kube.informer import Informer
from gpuherd.model.api import HerdNode
from gpuherd.model.core import UNENDED_PODS, Node, Pod
from gpuherd.sharing.books import Holder, Ledger, closed_to, ledger_of, trimmed
from gpuherd.sharing.demand import Demand
from gpuherd.sharing.fit import rate
from gpuherd.sharing.room import Room
from gpuherd.sharing.steering import read_steering

Verdict = int | str  # a score, or why the pod does not fit

_DEMANDS_KEPT = 32
_LONGEST_CALL = 1.0  # nothing else runs meanwhile, not even the Lease's renewal
_OUT_OF_TIME = "the search for this pod's GPUs ran out of time before this node"
_UNKNOWN = "gpuherd has not heard of the node yet"


class Promises:
    """Room that is kept for pods which the API does not show on their node."""

    def __init__(self, on_change: Callable[[str], None]) -> None:
        self.by_node: dict[str, dict[str, Holder]] = {}
        self._timers: dict[str, dict[str, asyncio.TimerHandle]] = {}  # by UID and node
        self._on_change = on_change

    def on(self, node: str) -> dict[str, Holder]:
        return self.by_node.get(node, {})

    def make(self, node: str, holder: Holder, seconds: float) -> None:
        uid = holder.pod.metadata.uid
        self.drop(uid, node)
        self.by_node.setdefault(node, {})[uid] = holder
        timer = asyncio.get_running_loop().call_later(seconds, self.drop, uid, node)
        self._timers.setdefault(uid, {})[node] = timer
        self._on_change(node)

    def drop(self, uid: str, only: str | None = None) -> None:
        timers = self._timers.get(uid, {})
        for node in [node for node in timers if only in (None, node)]:
            timers.pop(node).cancel()
            del self.by_node[node][uid]
            if not self.by_node[node]:
                del self.by_node[node]
            self._on_change(node)
        if not timers:
            self._timers.pop(uid, None)


class Books:
    """A pod counts until it has ended or is gone, not merely until it is told to end."""

    def __init__(self, client: Client, nodes: Informer[Node], herd_nodes: Informer[HerdNode]) -> None:
        self.pods = Informer(client, Selection(Pod, fields=UNENDED_PODS), self._pod_changed, trim=trimmed)
        self.binding = Promises(self.node_changed)
        self.nominated = Promises(self.node_changed)  # these yield to a pod of higher priority
        self.listeners: list[Callable[[str], None]] = []  # told of each node whose books have changed
        self._nodes = nodes
        self._herd_nodes = herd_nodes
        self._bound: dict[str, dict[str, Pod]] = defaultdict(dict)  # by node and UID
        self._priorities: Counter[int] = Counter()  # of those
        self._rooms: dict[str, Room] = {}
        self._verdicts: dict[Demand, dict[str, Verdict]] = {}  # the most recently asked for comes last

    def pods_on(self, node: str) -> Collection[Pod]:
        return self._bound.get(node, {}).values()

    @property
    def node_names(self) -> list[str]:
        return list(self._herd_nodes.items)

    def holds_any_below(self, priority: int) -> bool:
        return any(number and other < priority for other, number in self._priorities.items())

    def current(self, pod: Pod) -> Pod | None:
        found = self.pods.items.get(pod.key)
        return found if found and found.metadata.uid == pod.metadata.uid else None

    def node_changed(self, node: str) -> None:
        self._rooms.pop(node, None)
        for verdicts in self._verdicts.values():
            verdicts.pop(node, None)
        for listener in self.listeners:
            listener(node)

    def refusal(self, node: str, demand: Demand) -> str | None:
        """None if the node's GPUs are ours to give out. Else why the pod cannot go there, if it cannot."""
        report = self._herd_nodes.items.get(node)
        return closed_to(demand, report) if report else _UNKNOWN * bool(demand.parts)

    def ledger(self, node: str, asking: Pod | None = None) -> Ledger:
        """As the `asking` pod has to see it. With none, nominations do not count."""
        report, found = self._herd_nodes.items[node], self._nodes.items.get(node)
        expected = dict(self.binding.on(node))
        if asking:
            nominees = self.nominated.on(node).items()
            expected |= {uid: one for uid, one in nominees if one.pod.spec.priority >= asking.spec.priority}
            expected.pop(asking.metadata.uid, None)
        steering = read_steering(found.metadata.labels if found else {}, report.status.gpus)
        return ledger_of(report, steering, self.pods_on(node), expected.values())

    def verdicts(self, pod: Pod, demand: Demand, nodes: Sequence[str]) -> list[Verdict]:
        """Each node's, in order. They are kept until the node changes, since pods come in runs of equals."""
        self._verdicts[demand] = known = self._verdicts.pop(demand, {})
        if len(self._verdicts) > _DEMANDS_KEPT:
            del self._verdicts[next(iter(self._verdicts))]
        rooms, deadline = self._rooms, time.monotonic() + _LONGEST_CALL
        passing: dict[str, Verdict] = {}  # not to be kept
        for number, node in enumerate(node for node in nodes if node not in known):
            if (len(demand.parts) > 1 or demand.xe_link or not number % 256) and time.monotonic() > deadline:
                break
            if node not in rooms or not demand.parts:
                if (refusal := self.refusal(node, demand)) is not None:
                    (known if node in self._herd_nodes.items else passing)[node] = refusal or 0
                    continue
                rooms[node] = self.ledger(node).room()
            known[node] = rate(demand, rooms[node])
        uid = pod.metadata.uid
        for node in (
            *self.nominated.by_node,
            *(node for node, held in self.binding.by_node.items() if uid in held),
        ):
            if node in known and self.refusal(node, demand) is None:
                passing[node] = rate(demand, self.ledger(node, pod).room())
        answers = known | passing if passing else known
        return [answers.get(node, _OUT_OF_TIME) for node in nodes]

    def _pod_changed(self, changed: Pod) -> None:
        uid, node, pod = changed.metadata.uid, changed.spec.node_name, self.current(changed)
        if pod is not None and pod is not changed:
            return  # its earlier form; the new one follows
        if node or not pod:
            self.binding.drop(uid)
            self.nominated.drop(uid)
        if node:
            there = self._bound[node]
            self._priorities[changed.spec.priority] += bool(pod) - bool(there.pop(uid, None))
            if pod:
                there[uid] = pod
            elif not there:
                del self._bound[node]
            self.node_changed(node)
