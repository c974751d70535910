"""The calm phase, which checks that no pod waits beside a free GPU and that every answer is true.

Amid the other faults some part is always down, which would excuse any wait.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from functools import partial

from soak import api, convergence
from soak.api import Api
from soak.cluster import POOL, Cluster
from soak.commands import Commands
from soak.disruptions import Disruptions
from soak.record import CAPACITY, InjectedFault, Violation, ViolationError
from soak.recorder import Recorder
from soak.schedule import CARDS, SIGNALS, Fault, Schedule
from soak.tenant import Tenant

log = logging.getLogger(__name__)

Inject = Callable[[Fault, Callable[[], Awaitable[object]]], Coroutine[None, None, None]]

_UNKNOWN_WITHIN = 60.0


class Calm:
    """Runs the checks that need a cluster in which no program is down."""

    def __init__(
        self,
        cluster: Cluster,
        recorder: Recorder,
        client: Api,
        tenant: Tenant,
        disruptions: Disruptions,
        commands: Commands,
        timeout: float,
    ) -> None:
        self._cluster = cluster
        self._recorder = recorder
        self._record = recorder.record
        self._client = client
        self._tenant = tenant
        self._disruptions = disruptions
        self._commands = commands
        self._expect = partial(convergence.expect, record=recorder.record, seconds=timeout)

    async def run(self, schedule: Schedule, inject: Inject) -> None:
        """Fails a full GPU on each node, which keeps its pods. Empties its neighbour, which must refill."""
        recorder, nodes, over = self._recorder, list(self._record.machines), asyncio.Event()
        await self._tenant.remove_all()
        await self._expect("settles", partial(convergence.gone, recorder, list(recorder.pods)))
        await self._set_pools("Taint")
        await self._fill()
        async with asyncio.TaskGroup() as tasks:
            for node in nodes:
                signal = SIGNALS[schedule.vendors[node]][1]
                fault = Fault("fail-gpu", node, card=CARDS - 1, signal=signal, thorough=False)
                tasks.create_task(inject(fault, over.wait))
            failing = [machine.gpus[CARDS - 1] for machine in self._record.machines.values()]
            await self._expect(
                "remembered",
                lambda: (problem for gpu in failing for problem in convergence.out_of_service(recorder, gpu)),
            )
            await self._restart_kubelets(inject)
            neighbours = [machine.gpus[CARDS - 2] for machine in self._record.machines.values()]
            leaving = [pod for gpu in neighbours for pod in recorder.pods_on(gpu)]
            await self._tenant.remove(leaving)
            await self._expect("settles", partial(convergence.gone, recorder, leaving))
            await self._fill()
            await self._check_answers()
            await self._silence_agents()
            await self._set_pools(str(POOL["onFault"]))
            over.set()

    async def _set_pools(self, on_fault: str) -> None:
        def problems() -> Iterator[str]:
            for node, herd_node in self._recorder.herd_nodes.items():
                if herd_node["spec"].get("onFault", "Taint") != on_fault:
                    yield f"HerdNode {node} does not have onFault {on_fault}"

        for node in self._record.machines:
            await self._client.send("PATCH", f"{api.POOLS}/{node}", {"spec": {"onFault": on_fault}})
        await self._expect("settles", problems)

    async def _fill(self) -> None:
        await asyncio.gather(*map(self._fill_node, self._record.machines))
        log.info("every healthy GPU is full")

    async def _fill_node(self, node: str) -> None:
        """Fills the node one pod at a time, since the scheduler of 1.34 can refuse a share in a burst."""
        recorder, number = self._recorder, 0
        while room := convergence.with_room(recorder, node):
            if (number := number + 1) > 2 * CARDS * CAPACITY["shares"]:
                raise ViolationError(Violation("placed", f"no pod stays on {room[0]}, which has room"))
            name = await self._tenant.add_smallest(node, number)

            def waiting(name: str = name, room: str = str(room[0])) -> Iterator[str]:
                if self._record.pods[name].rejected == math.inf:  # another rule judges that
                    yield from (
                        f"{room} has room, and {problem}" for problem in convergence.running(recorder, [name])
                    )

            await self._expect("placed", waiting)

    async def _restart_kubelets(self, inject: Inject) -> None:
        """Restarts one kubelet at a time: one that is short of CPU may leave no plugin time to register."""
        for node in self._record.machines:
            await inject(Fault("kill-kubelet", node), partial(asyncio.sleep, 0))

    async def _check_answers(self) -> None:
        """Requires true answers. A status may lag, so a wrong answer counts only the third time."""
        wrong = await self._commands.wrong_answers()
        for _ in range(2):
            if wrong:
                await asyncio.sleep(5.0)
                wrong = [problem for problem in await self._commands.wrong_answers() if problem in wrong]
        if wrong:
            raise ViolationError(*(Violation("truthful", problem) for problem in wrong))
        log.info("the commands tell the truth")

    async def _silence_agents(self) -> None:
        """Kills all agents, requires every GPU to become Unknown, and starts the agents again."""
        agents = {name: node.agent for name, node in self._cluster.nodes.items()}
        injected_faults = [
            InjectedFault(Fault("kill-agent", name), time.time(), took_effect=True) for name in agents
        ]
        self._record.injected_faults += injected_faults
        for agent in agents.values():
            self._disruptions.killed.add(agent.name)
            await asyncio.to_thread(agent.stop)
        deadline, known = time.time() + _UNKNOWN_WITHIN, self._record.gpus
        while known:
            asked_at, gpus = time.time(), await self._commands.get_gpus()
            known = [gpu for gpu in known if gpus.get(gpu, {}).get("health") != "Unknown"]
            if known and asked_at > deadline:
                message = f"after {_UNKNOWN_WITHIN:g} s without its agent, {known[0]} is not Unknown"
                raise ViolationError(Violation("truthful", message))
            await asyncio.sleep(3.0 if known else 0.0)
        back = {name: self._disruptions.registers(name) for name in agents}
        for agent in agents.values():
            agent.start_again()
            self._disruptions.killed.remove(agent.name)
        for injected in injected_faults:
            injected.ended = time.time() + 30.0  # so that the wait below has an end
        await self._expect("settles", lambda: (f"{name} has no agent" for name in back if not back[name]()))
        for injected in injected_faults:
            injected.ended = time.time()
