"""The verdict for a pod that waits because a node that has GPUs for it is not ready."""

from msgspec.structs import replace

from gpuherd.accounting.availability import node_obstacle
from gpuherd.apis.gpuherd.herd_node import ServingMode
from gpuherd.apis.k8s.core_full import Pod
from gpuherd.apis.k8s.meta import Condition
from gpuherd.explain.answer import Answer, Fix, Reason
from gpuherd.modes.projection import Projection, modes_for
from gpuherd.scheduler_sim.reasons import ReasonCode
from gpuherd.scheduler_sim.simulator import Simulator
from gpuherd.util.text import some_of


class UnreadyNodes:
    """The nodes whose GPUs are not ready. The scheduler does not see those GPUs, so no other cause covers
    them.
    """

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._obstacles: dict[str, Condition] = {}
        self._modes: dict[str, ServingMode] = {}
        self._as_if_ready: Simulator | None = None
        for name, herd_node in simulator.cluster.herd_nodes.items():
            if (
                herd_node.spec.mode == "Observe"
                or not herd_node.status.gpus
                or name not in simulator.cluster.nodes
            ):
                continue
            if obstacle := node_obstacle(herd_node):
                self._obstacles[name], self._modes[name] = obstacle, herd_node.spec.mode

    def explain(self, answer: Answer, pod: Pod) -> Answer:
        """Makes the unready nodes the cause if the pod would fit on one of them, and otherwise adds
        a note.
        """
        if answer.schedulable is not False or not (self._obstacles and modes_for(pod)):
            return answer
        if not self._as_if_ready:
            self._as_if_ready = Projection(self._simulator).with_modes(self._modes)
        fitting = [node for node in self._as_if_ready.simulate(pod).nodes if node in self._obstacles]
        if not fitting:
            nodes, why = self._first_cause(sorted(self._obstacles))
            note = f"The GPUs of {some_of('node', nodes)} take no pod just now ({why})."
            return replace(answer, notes=(note, *answer.notes))
        nodes, why = self._first_cause(fitting)
        cause = f"it would fit on {some_of('node', nodes)}, whose GPUs take no pod just now ({why})"
        others = (reason for reason in answer.reasons if reason.code != ReasonCode.NO_DEVICES)
        return replace(
            answer,
            verdict=f"{answer.subject} cannot be {'placed' if pod.name else 'allocated'}: {cause}",
            cause=(ReasonCode.GPUS_NOT_READY,),
            reasons=(Reason(ReasonCode.GPUS_NOT_READY, len(nodes), cause), *others),
            fixes=(Fix(f"Fix node {nodes[0]}; `gpuherd doctor` says how", ()), *answer.fixes),
        )

    def _first_cause(self, nodes: list[str]) -> tuple[list[str], str]:
        first = self._obstacles[nodes[0]]
        alike = [node for node in nodes if self._obstacles[node].reason == first.reason]
        return alike, f"{first.reason}: {first.message}"
