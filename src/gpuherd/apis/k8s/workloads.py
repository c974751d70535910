"""Workloads: gpuherd's own, and those of the stack that `gpuherd migrate` replaces. No daemon reads them."""

from msgspec import field

from gpuherd.apis.gpuherd.names import HEALTH_PORT
from gpuherd.apis.k8s import core_full
from gpuherd.apis.k8s.core import EnvVar
from gpuherd.apis.k8s.meta import ApiObject
from gpuherd.apis.k8s.selectors import NodeSelectorTerm
from gpuherd.util.codec import Record


class VolumeMount(Record, frozen=True):
    name: str
    mount_path: str
    sub_path: str = ""


class ContainerPort(Record, frozen=True):
    container_port: int = 0
    name: str = ""


class Container(Record, frozen=True):
    name: str
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    ports: tuple[ContainerPort, ...] = ()
    env: tuple[EnvVar, ...] = ()
    volume_mounts: tuple[VolumeMount, ...] = ()


class KeyToPath(Record, frozen=True):
    key: str
    path: str


class VolumeSource(Record, frozen=True):
    """A ConfigMap, Secret or hostPath volume source. Each kind sets only some of the fields."""

    name: str = ""
    secret_name: str = ""
    path: str = ""
    items: tuple[KeyToPath, ...] = ()


class Volume(Record, frozen=True):
    name: str
    config_map: VolumeSource = VolumeSource()
    secret: VolumeSource = VolumeSource()
    host_path: VolumeSource = VolumeSource()


class PreferredSchedulingTerm(Record, frozen=True):
    preference: NodeSelectorTerm


class NodeAffinity(core_full.NodeAffinity, frozen=True):
    preferred: tuple[PreferredSchedulingTerm, ...] = field(
        default=(), name="preferredDuringSchedulingIgnoredDuringExecution"
    )


class Affinity(Record, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()


class NodeConstraints(Record, frozen=True):
    """The part of a pod's spec that chooses nodes."""

    node_selector: dict[str, str] = field(default_factory=dict)
    affinity: Affinity = Affinity()

    @property
    def terms(self) -> tuple[NodeSelectorTerm, ...]:
        """The terms of the required node affinity."""
        required = self.affinity.node_affinity.required
        return required.node_selector_terms if required else ()

    @property
    def keys(self) -> set[str]:
        """The label keys in the node selector, and in the required and preferred node affinity."""
        terms = (*self.terms, *(term.preference for term in self.affinity.node_affinity.preferred))
        return {
            *self.node_selector,
            *(requirement.key for term in terms for requirement in term.match_expressions),
        }

    def admits(self, node: str, labels: dict[str, str]) -> bool:
        """Returns whether the node matches both the node selector and the required node affinity."""
        required = self.affinity.node_affinity.required
        return self.node_selector.items() <= labels.items() and (
            not required or required.matches(node, labels)
        )


class ConstrainedPod(ApiObject, frozen=True):
    """A pod with only its node selector and node affinity."""

    api_version = "v1"
    kind = "Pod"
    plural = "pods"

    spec: NodeConstraints


class PodSpec(NodeConstraints, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    volumes: tuple[Volume, ...] = ()
    service_account_name: str = "default"


class TemplateMeta(Record, frozen=True):
    labels: dict[str, str] = field(default_factory=dict)


class PodTemplate(Record, frozen=True):
    spec: PodSpec
    metadata: TemplateMeta = TemplateMeta()


class WorkloadSpec(Record, frozen=True):
    template: PodTemplate
    replicas: int | None = None  # a Deployment's


class WorkloadStatus(Record, frozen=True):
    ready_replicas: int = 0
    updated_replicas: int = 0
    desired_number_scheduled: int = 0
    updated_number_scheduled: int = 0
    number_ready: int = 0


class Workload(ApiObject, frozen=True):
    """A kind with one pod template. The properties count the pods of a DaemonSet or a Deployment."""

    api_version = "apps/v1"

    spec: WorkloadSpec
    status: WorkloadStatus = WorkloadStatus()

    @property
    def desired(self) -> int:
        return self.spec.replicas or self.status.desired_number_scheduled

    @property
    def ready(self) -> int:
        return self.status.ready_replicas or self.status.number_ready

    @property
    def up_to_date(self) -> int:
        return self.status.updated_replicas or self.status.updated_number_scheduled


class DaemonSet(Workload, frozen=True):
    kind = "DaemonSet"
    plural = "daemonsets"


class Deployment(Workload, frozen=True):
    kind = "Deployment"
    plural = "deployments"


class Job(Workload, frozen=True):
    api_version = "batch/v1"
    kind = "Job"
    plural = "jobs"


class ProgramPodSpec(Record, frozen=True):
    containers: tuple[Container, ...]
    node_name: str = ""


class ProgramPod(ApiObject, frozen=True):
    """A pod of one of gpuherd's own programs."""

    api_version = "v1"
    kind = "Pod"
    plural = "pods"

    spec: ProgramPodSpec

    @property
    def health_port(self) -> int:
        ports = (port for container in self.spec.containers for port in container.ports)
        return next((port.container_port for port in ports if port.name == "health"), HEALTH_PORT)
