"""Nodes, reports and old programs from which to work out a migration's plan."""

from dataclasses import replace

from gpuherd.apis.gpuherd.features import FeatureReport
from gpuherd.apis.gpuherd.gpu import DevicePluginIdentity, Inventory
from gpuherd.apis.gpuherd.gpu_pool import GpuPool, GpuPoolSpec
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec, HerdNodeStatus, PluginStatus
from gpuherd.apis.gpuherd.migration import (
    DiscoveredHardware,
)
from gpuherd.apis.gpuherd.placement import GpuAssignment, PodPlacement
from gpuherd.apis.k8s import manifests
from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.meta import ObjectMeta, condition
from gpuherd.apis.k8s.workloads import DaemonSet, Deployment
from gpuherd.diagnostics.install_state import InstallState
from gpuherd.migration.cluster_state import ClusterState
from gpuherd.migration.components import find_components
from gpuherd.migration.plan import MigrationPlan
from gpuherd.pools.gpu_status import gpu_statuses
from gpuherd.util.codec import from_builtins
from gpuherd.util.digest import digest
from tests.support.builders.migration import mounting, variables, workload
from tests.support.helpers import I915, card, gpu

NVIDIA, SWITCH = "nvidia.com/gpu", "nvidia.com/gpu.deploy.device-plugin"
OPERATED = {SWITCH: "true", "nvidia.com/gpu.present": "true"}


def node(name="a", labels=OPERATED, notes=None, resources=None, **status):
    amounts = {NVIDIA: 1} if resources is None else resources
    metadata = {"name": name, "labels": labels, "annotations": notes or {}}
    return from_builtins(
        {"metadata": metadata, "status": {"capacity": amounts, "allocatable": amounts} | status}, Node
    )


def report(name, vendor="nvidia", problem=None, **found):
    names = (
        DevicePluginIdentity(NVIDIA, "GPU-1", shared_suffix=".shared")
        if vendor == "nvidia"
        else DevicePluginIdentity(I915, "card0")
    )
    inventory = Inventory(
        (gpu(vendor=vendor, plugin=names, problem=problem, spec_error=problem),), vendors=(vendor,)
    )
    status = HerdNodeStatus(
        gpus=gpu_statuses(HerdNodeSpec(), inventory, (), 0),
        features=FeatureReport(digest({})),
        discovered=DiscoveredHardware(inventory, **found),
        conditions=(condition("Ready", True, "Observing"),),
    )
    return HerdNode(metadata=ObjectMeta(name), status=status)


def part(container, files=None, kind=DaemonSet, sidecars=(), **spec):
    made = from_builtins(workload(kind.kind, container["name"], "old", container, *sidecars, **spec), kind)
    (found,) = find_components([made])
    return replace(found, config_maps={"config": files or {}})


def nvidia_plugin(configs=None, default="", **env):
    mounts, volumes = mounting("config", "/available-configs")
    settings = variables(CONFIG_FILE_SRCDIR="/available-configs", DEFAULT_CONFIG=default)
    manager = {"name": "config-manager", "image": "nvidia/k8s-device-plugin:v1", "env": settings, **mounts}
    container = {"name": "nvidia-device-plugin", "env": variables(**env)}
    return part(container, configs, sidecars=[manager], nodeSelector={SWITCH: "true"}, **volumes)


def intel_plugin(*args, **env):
    return part({"name": "intel-gpu-plugin", "args": args, "env": variables(**env)})


def plan_of(nodes, *parts, reports=None, **more):
    account = manifests.ServiceAccount(
        metadata=ObjectMeta("c", labels={"app.kubernetes.io/component": "controller"})
    )
    kinds = (Deployment, DaemonSet, manifests.AdmissionPolicy, manifests.PolicyBinding)
    install = InstallState({kind: [] for kind in kinds} | {manifests.ServiceAccount: [account]})
    reports = reports or [report(one.name) for one in nodes]
    fleet = ClusterState(
        install, *({one.name: one for one in same} for same in (nodes, reports)), components=parts, **more
    )
    return MigrationPlan(fleet, lambda *_: "")


def codes(plan):
    return [one.code for one in plan.blockers(plan.cluster.nodes)]


def pool(name, **spec):
    return GpuPool(metadata=ObjectMeta(name), spec=GpuPoolSpec(**spec))


def served(slots, was_adopted=False, **spec):
    record = PodPlacement("uid-pod", {"main": (GpuAssignment("gpu0"),)}, adopted=was_adopted)
    status = HerdNodeStatus(gpus=(card(0),), device_plugin=PluginStatus(slots=slots, placements=(record,)))
    return HerdNode(metadata=ObjectMeta("a"), spec=HerdNodeSpec(**spec), status=status)
