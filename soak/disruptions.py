"""The faults that hit programs, network links, disks and pools."""

import asyncio
import errno
import json
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpuherd.lab.control_plane import wait_for_api_server
from gpuherd.lab.process import Process
from soak import api
from soak.api import Api, Object
from soak.cluster import POOL, STATE_DISK_BYTES, Cluster
from soak.convergence import expect
from soak.record import InjectedFault, Violation, ViolationError
from soak.recorder import Recorder
from soak.schedule import CONTROLLERS, EDITS, Fault, RepairPlan
from soak.tenant import Tenant

_EFFECT_TIMEOUT = 20.0  # a fault lasts at most this much longer, if it has yet to hit anything
_RECOVERY_TIMEOUT = 180.0
_WATCHDOG_TIMEOUT = 15.0  # 10 s, and some for a process to die on a busy machine


class Disruptions:
    """Injects every kind of fault but those of GPUs."""

    def __init__(self, cluster: Cluster, recorder: Recorder, client: Api, tenant: Tenant) -> None:
        self.killed: set[str] = set()  # the processes that may be down just now
        self._cluster = cluster
        self._recorder = recorder
        self._client = client
        self._tenant = tenant
        self._killing_the_leader = asyncio.Lock()

    async def inject(self, fault: Fault) -> bool:
        """Injects the fault, waits for the recovery, and returns whether the fault took effect."""
        return await {
            "kill-agent": self._kill_agent,
            "freeze-agent": self._freeze_agent,
            "upgrade-agent": self._upgrade_agent,
            "edit-pool": self._edit_pool,
            "change-mode": self._change_mode,
            "kill-kubelet": self._kill_kubelet,
            "kill-containerd": self._kill_containerd,
            "kill-leader": self._kill_leader,
            "kill-api-server": self._kill_api_server,
            "pause-leader": self._pause_leader,
            "cut-off": self._cut_off,
            "expire-watches": self._expire_watches,
            "answer-429": self._answer_429,
            "fill-disk": self._fill_disk,
        }[fault.kind](fault)

    async def _kill_agent(self, fault: Fault) -> bool:
        agent = self._cluster.nodes[fault.target].agent
        return await self._kill(agent, fault, partial(self.registers, fault.target))

    async def kill_in_repair(self, fault: Fault, plan: RepairPlan, repair: Callable[[], Object]) -> None:
        """Kills a program when the repair comes to the plan's step or stage, unless the repair ends first.

        A step may last only milliseconds, so the record has the one that the program was in when it died.
        """
        if plan.kill == "agent":
            await self._kill_agent_at(plan.kill_at, fault, repair)
        else:
            await self._kill_leader_at(plan.kill_at, fault, repair)

    async def _kill_agent_at(self, wanted: str, fault: Fault, repair: Callable[[], Object]) -> None:
        record, agent = self._recorder.record, self._cluster.nodes[fault.target].agent
        state, pid = record.machines[fault.target].state / "state.json", agent.pid
        if not pid:
            return

        def step() -> str:
            return next(
                (one["step"] for one in json.loads(state.read_bytes()).get("repairs", {}).values()), ""
            )

        def strike() -> bool:
            """Runs on a thread, since the event loop would be too late."""
            deadline = time.monotonic() + _RECOVERY_TIMEOUT
            while (now := step()) != wanted:
                has_outcome = "outcome" in repair().get("status", {})
                if (has_outcome and now in ("", "Held")) or time.monotonic() > deadline:
                    return False
                time.sleep(0.002)
            self.killed.add(agent.name)
            os.kill(pid, signal.SIGKILL)
            return True

        if await asyncio.to_thread(strike):
            kill = Fault("kill-agent", fault.target, hold=fault.hold)
            record.injected_faults.append(injected := InjectedFault(kill, time.time(), took_effect=True))
            await asyncio.to_thread(agent.stop)
            record.kills.append(("agent", step()))
            await self._kill_agent(kill)
            injected.ended = time.time()

    async def _kill_leader_at(self, wanted: str, fault: Fault, repair: Callable[[], Object]) -> None:
        record = self._recorder.record

        def stage() -> str:
            return str(repair().get("status", {}).get("stage", "Pending")) if repair() else ""

        await _within(_RECOVERY_TIMEOUT, lambda: stage() in (wanted, "Escalated", "Done"), pause=0.005)
        async with self._killing_the_leader:
            leader, has_new_leader = await self._leader()
            if stage() != wanted:
                return
            kill = Fault("kill-leader", "", hold=fault.hold)
            record.injected_faults.append(injected := InjectedFault(kill, time.time(), took_effect=True))
            self.killed.add(leader.name)
            await asyncio.to_thread(leader.stop)
            await asyncio.sleep(kill.hold)
            record.kills.append(("controller", stage()))
            # Every repair would otherwise stand still for 15 s. `kill-leader` covers that wait.
            for name in list(self._recorder.leases):
                await self._client.send("PATCH", f"{api.LEASES}/{name}", {"spec": {"holderIdentity": ""}})
            leader.start_again()
            self.killed.remove(leader.name)
            await require("a replica takes the Lease", has_new_leader)
            injected.ended = time.time()

    def registers(self, node: str) -> Callable[[], bool]:
        """Returns a check of whether the node's agent has registered with its kubelet since this call."""
        agent = self._cluster.nodes[node].agent
        as_driver = _logs(agent, "registered with the kubelet")
        as_plugin = _logs(agent, f"registered {self._cluster.resources[node]}")

        def check() -> bool:
            state = json.loads((self._recorder.record.machines[node].state / "state.json").read_bytes())
            return as_plugin() or (as_driver() and "serving" not in state)

        return check

    async def _freeze_agent(self, fault: Fault) -> bool:
        """Stops the agent until it ends by itself, and then starts it again as its kubelet would."""
        agent = self._cluster.nodes[fault.target].agent
        stat = Path(f"/proc/{agent.pid}/stat")
        self.killed.add(agent.name)
        agent.pause()
        try:
            ended = await _within(
                _WATCHDOG_TIMEOUT, lambda: stat.read_text().rpartition(")")[2].split()[0] == "Z"
            )
        finally:
            agent.resume()  # or its wrapper
        if not ended:
            message = f"{agent.name} was frozen for {_WATCHDOG_TIMEOUT:g} s, and did not end"
            raise ViolationError(Violation("settles", message))
        await self._kill_agent(fault)
        return True

    async def _upgrade_agent(self, fault: Fault) -> bool:
        node = self._cluster.nodes[fault.target]
        took_over = _logs(node.agent, "took the node over")
        old = node.start_second_agent()
        await require(f"a new agent takes {node.name} over", took_over)
        await asyncio.sleep(fault.hold)
        self.killed.add(old.name)
        await asyncio.to_thread(old.stop, signal.SIGTERM)
        old.forget()
        self.killed.remove(old.name)
        return True

    async def _edit_pool(self, fault: Fault) -> bool:
        path, edit = f"{api.POOLS}/{fault.target}", EDITS[fault.edit]

        def applied() -> bool:
            spec = self._recorder.herd_nodes[fault.target]["spec"]
            # A default is not written out.
            arrived = all(
                spec.get(key, value if key in POOL else None) == value for key, value in edit.items()
            )
            return arrived and bool(self._recorder.mode(fault.target))

        def undone() -> bool:
            spec = self._recorder.herd_nodes[fault.target]["spec"]
            return all(spec.get(key) == POOL.get(key) for key in edit) and bool(
                self._recorder.mode(fault.target)
            )

        await self._client.send("PATCH", path, {"spec": edit})
        took_effect = await _hold(fault, applied)
        await self._client.send("PATCH", path, {"spec": {key: POOL.get(key) for key in edit}})
        await require(f"the edit of pool {fault.target} is undone", undone)
        return took_effect

    async def _change_mode(self, fault: Fault) -> bool:
        """Makes an Auto node change its mode, by switching its pods between claims and slots."""
        before = self._recorder.mode(fault.target)
        wanted = "DRA" if self._tenant.switch_request_kind(fault.target) == "claim" else "DevicePlugin"

        def unchanged() -> list[str]:
            is_done = self._recorder.mode(fault.target) == wanted
            return [] if is_done else [f"{fault.target} has not changed to {wanted}"]

        # The scheduler sees no new pod for a minute or more after each kill of the API server, so a change
        # can fail again and again amid the faults. The planner then pauses for up to five minutes.
        await expect("settles", unchanged, self._recorder.record, 360, own_kind=fault.kind)
        return before != wanted

    async def _kill_kubelet(self, fault: Fault) -> bool:
        kubelet = self._cluster.nodes[fault.target].kubelet
        return await self._kill(kubelet, fault, lambda: _logs(kubelet, "Starting kubelet main sync loop"))

    async def _kill_containerd(self, fault: Fault) -> bool:
        containerd = self._cluster.nodes[fault.target].containerd
        return await self._kill(containerd, fault, lambda: _logs(containerd, "successfully booted"))

    async def _kill_api_server(self, fault: Fault) -> bool:
        lab = self._cluster.lab
        killed = await self._kill(lab.process("kube-apiserver"), fault, lambda: lambda: True)
        await asyncio.to_thread(wait_for_api_server, lab)
        return killed

    async def _kill_leader(self, fault: Fault) -> bool:
        leader, has_new_leader = await self._leader()
        return await self._kill(leader, fault, lambda: has_new_leader)

    async def _pause_leader(self, fault: Fault) -> bool:
        leader, has_new_leader = await self._leader()
        leader.pause()
        try:
            await require("another replica takes the Lease", has_new_leader)
            await asyncio.sleep(fault.hold)
        finally:
            leader.resume()
        return True

    async def _cut_off(self, fault: Fault) -> bool:
        tcp_proxies = self._cluster.tcp_proxies[fault.target]
        for proxy in tcp_proxies:
            proxy.cut()
        try:
            return await _hold(fault, _rises(lambda: sum(proxy.held_up for proxy in tcp_proxies)))
        finally:
            for proxy in tcp_proxies:
                proxy.restore(reset=fault.thorough)

    async def _expire_watches(self, fault: Fault) -> bool:
        proxy = self._cluster.http_proxies[fault.target]
        expired = _rises(lambda: proxy.expired)

        def expire() -> bool:
            if not expired():
                proxy.expire_watches()  # again and again, since none may be open just now
            return expired()

        return await _within(2 * _EFFECT_TIMEOUT, expire, pause=1.0)

    async def _answer_429(self, fault: Fault) -> bool:
        proxy = self._cluster.http_proxies[fault.target]
        proxy.throttling = True
        try:
            return await _hold(fault, _rises(lambda: proxy.throttled))
        finally:
            proxy.throttling = False

    async def _fill_disk(self, fault: Fault) -> bool:
        filler = self._recorder.record.machines[fault.target].state / "filler"
        disk = os.statvfs(filler.parent)
        if disk.f_blocks * disk.f_frsize != STATE_DISK_BYTES:
            raise RuntimeError(f"{filler.parent} is not the small disk that was made to be filled")
        took_effect = _logs(self._cluster.nodes[fault.target].agent, os.strerror(errno.ENOSPC))

        def fill() -> bool:
            with filler.open("ab", buffering=0) as file, suppress(OSError):
                file.write(bytes(STATE_DISK_BYTES))
            return took_effect()

        try:
            fill()
            return await _hold(fault, fill)
        finally:
            filler.unlink()

    async def _kill(self, process: Process, fault: Fault, back: Callable[[], Callable[[], bool]]) -> bool:
        """Kills and restarts a process, and returns whether that replaced a running one.

        `back` is called while the process is down, and returns a check of whether it is at work again.
        """
        before = process.pid
        self.killed.add(process.name)
        await asyncio.to_thread(process.stop)
        await asyncio.sleep(fault.hold)
        is_back = back()
        process.start_again()
        self.killed.remove(process.name)
        await require(f"{process.name} comes back", is_back)
        return before not in (None, process.pid)

    async def _leader(self) -> tuple[Process, Callable[[], bool]]:
        """Returns the Lease's holder, and a check of whether another replica has taken the Lease."""

        def holders() -> list[Process]:
            words = f"leading as {self._recorder.leader}\n"
            return [
                process
                for process in map(self._cluster.lab.process, CONTROLLERS)
                if words in process.log.read_text()
            ]

        await require("a replica leads", lambda: bool(holders()))
        identity = self._recorder.leader
        return holders()[0], lambda: self._recorder.leader not in ("", identity)


def _logs(process: Process, words: str) -> Callable[[], bool]:
    """Returns a check of whether the process has logged `words` since this call."""
    since = process.log.stat().st_size

    def check() -> bool:
        with process.log.open("rb") as log:
            log.seek(since)
            return words.encode() in log.read()

    return check


def _rises(count: Callable[[], int]) -> Callable[[], bool]:
    """Returns a check of whether `count` has risen since this call."""
    before = count()
    return lambda: count() > before


async def _within(seconds: float, check: Callable[[], bool], pause: float = 0.1) -> bool:
    deadline = time.monotonic() + seconds
    while not check():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(pause)
    return True


async def _hold(fault: Fault, took_effect: Callable[[], bool]) -> bool:
    """Keeps a fault up for its duration, and then until it takes effect. Returns whether it did."""
    await asyncio.sleep(fault.hold)
    return await _within(_EFFECT_TIMEOUT, took_effect)


async def require(what: str, check: Callable[[], bool], seconds: float = _RECOVERY_TIMEOUT) -> None:
    if not await _within(seconds, check):
        raise ViolationError(Violation("settles", f"not within {seconds:g} s: {what}"))
