"""Finding whether a pod waits only because of a node's mode, for `why`, `doctor` and the Events."""

from dataclasses import dataclass
from enum import Enum, auto

from gpuherd.apis.gpuherd.herd_node import HerdNode, ServingMode
from gpuherd.apis.k8s.core_full import Pod
from gpuherd.modes.extended_resources import backed_resources, resources_of, taken_by_others, why_not_dra
from gpuherd.modes.projection import Projection, modes_for
from gpuherd.modes.rules import may_change
from gpuherd.scheduler_sim.simulator import Simulator
from gpuherd.util.text import some_of


class Remedy(Enum):
    """What it takes for a node to change its mode, ordered from the least to the most work for a person."""

    CHANGES_BY_ITSELF = auto()
    CHANGES_ONCE_IDLE = auto()
    DELETE_CLAIMS = auto()
    EDIT_POOL = auto()
    FIX_NODE = auto()


@dataclass(frozen=True)
class ModeObstacle:
    """The nodes on which a pod would fit in another mode, with the cause and the fix in words."""

    nodes: tuple[str, ...]  # on which the pod would fit, and which have this one remedy
    needed: ServingMode
    remedy: Remedy
    pool: str
    pool_mode: str | None  # the mode to give the pool, if that is the fix
    cause: str  # goes into the pod's Event, so it names no other tenant's object
    fix: str
    claims_to_delete: tuple[str, ...] = ()  # by key, if that is part of the fix


class ModeObstacles:
    """Finds pods' mode obstacles in one cluster. The projected clusters are cached between pods."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._cluster = simulator.cluster
        self._projection = Projection(simulator)
        self._backed = backed_resources(simulator.cluster.classes.values())
        self._projected: dict[tuple[ServingMode, bool], Simulator] = {}

    def of(self, pod: Pod, *, once_idle: bool = False) -> ModeObstacle | None:
        """Returns the obstacle with the easiest remedy, or None. The pod must fit nowhere as things are.

        With `once_idle`, the GPUs that are in use in the other mode count too.
        """
        for mode in modes_for(pod):
            if not (others := self.in_another_mode(mode)):
                continue
            if (key := (mode, once_idle)) not in self._projected:
                modes = dict.fromkeys(others, mode)
                self._projected[key] = self._projection.with_modes(modes, once_idle=once_idle)
            fitting = [others[node] for node in self._projected[key].simulate(pod).nodes if node in others]
            if fitting:
                remedies = {herd_node.name: self._remedy(herd_node, mode) for herd_node in fitting}
                first = min(fitting, key=lambda herd_node: remedies[herd_node.name].value)
                remedy = remedies[first.name]
                alike = (
                    herd_node
                    for herd_node in fitting
                    if (remedies[herd_node.name], herd_node.spec.pool) == (remedy, first.spec.pool)
                )
                return self._obstacle(first, tuple(herd_node.name for herd_node in alike), mode, remedy)
        return None

    def in_another_mode(self, mode: ServingMode) -> dict[str, HerdNode]:
        """Returns the nodes whose GPUs gpuherd could offer, and which are not in this mode."""
        return {
            name: herd_node
            for name, herd_node in self._cluster.herd_nodes.items()
            if name in self._cluster.nodes
            and herd_node.spec.pool
            and herd_node.spec.mode != mode
            and not herd_node.spec.served_by
            and resources_of(herd_node)
        }

    def _remedy(self, herd_node: HerdNode, mode: ServingMode) -> Remedy:
        node = self._cluster.nodes[herd_node.name]
        if mode == "DRA" and why_not_dra(node, herd_node):
            return Remedy.FIX_NODE
        if may_change(node, herd_node, self._backed, self._simulator.scheduler.version):
            if self._projection.is_idle(node.name):
                return Remedy.CHANGES_BY_ITSELF
            return (
                Remedy.DELETE_CLAIMS
                if self._projection.unreserved_claims(node.name)
                else Remedy.CHANGES_ONCE_IDLE
            )
        stays_in_dra = herd_node.spec.mode == "DRA" and self._is_backed(herd_node)
        return Remedy.FIX_NODE if herd_node.spec.automatic and not stays_in_dra else Remedy.EDIT_POOL

    def _obstacle(
        self, herd_node: HerdNode, nodes: tuple[str, ...], mode: ServingMode, remedy: Remedy
    ) -> ModeObstacle:
        spec, pool_mode = herd_node.spec, None
        claims: tuple[str, ...] = ()
        cause = f"it would fit on {some_of('node', nodes)} in mode {mode}, but the mode there is {spec.mode}"
        if spec.mode == "DRA":
            cause += self._why_dra_does_not_serve(herd_node)
        match remedy:
            case Remedy.CHANGES_BY_ITSELF:
                fix = f"wait: pool {spec.pool} has the mode Auto, so an idle node changes within 30 s"
            case Remedy.CHANGES_ONCE_IDLE | Remedy.DELETE_CLAIMS:
                claims = self._projection.unreserved_claims(herd_node.name)
                fix = f"{self._how_to_empty(herd_node.name, claims)}: only an idle node changes its mode"
            case Remedy.FIX_NODE:
                problem = (
                    why_not_dra(self._cluster.nodes[herd_node.name], herd_node) if mode == "DRA" else None
                )
                fix = (
                    f"fix node {herd_node.name}, which cannot change its mode: "
                    f"{problem or 'see `gpuherd doctor`'}"
                )
            case Remedy.EDIT_POOL if spec.fractional:
                fix = (
                    f"move node {herd_node.name} from the fractional pool {spec.pool} to a pool of mode Auto"
                )
            case Remedy.EDIT_POOL:
                stays_in_dra = mode == "DevicePlugin" and self._is_backed(herd_node)
                pool_mode = "DevicePlugin" if stays_in_dra else "Auto"
                fix = f"set the mode of pool {spec.pool} to {pool_mode}"
                if not self._projection.is_idle(herd_node.name):
                    claims = self._projection.unreserved_claims(herd_node.name)
                    fix += f", and {self._how_to_empty(herd_node.name, claims)}"
        return ModeObstacle(nodes, mode, remedy, spec.pool, pool_mode, cause, fix, claims)

    def _how_to_empty(self, node: str, unreserved_claims: tuple[str, ...]) -> str:
        """Returns, in words, what it takes for a busy node to become idle."""
        steps = []
        if unreserved_claims:
            claims = some_of("claim", unreserved_claims)
            steps.append(f"delete {claims}, allocated on node {node} but reserved for no pod")
        if self._projection.has_gpu_pods(node):
            steps.append(f"wait for the GPU pods on node {node} to end")
        return ", and ".join(steps)

    def _is_backed(self, herd_node: HerdNode) -> bool:
        return resources_of(herd_node) <= self._backed and not herd_node.spec.claims_only

    def _why_dra_does_not_serve(self, herd_node: HerdNode) -> str:
        if herd_node.spec.claims_only:
            return ", and its kubelet is too old to serve extended resources through DRA"
        taken = taken_by_others(self._cluster.classes.values())
        for resource in sorted(resources_of(herd_node) - self._backed):
            if resource in taken:
                return f", and {resource} belongs to the DeviceClass {taken[resource]}"
            return f", and this cluster does not back {resource} by DRA"
        return ""
