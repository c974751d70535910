"""Reading a cluster for `status`, `doctor` and `uninstall`."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from gpuherd.accounting.client.read import list_device_plugin_pods
from gpuherd.accounting.holders import strip_pod
from gpuherd.apis.external.intel import GpuDevicePlugin
from gpuherd.apis.gpuherd.crds import crds
from gpuherd.apis.gpuherd.gpu_cordon import GpuCordon
from gpuherd.apis.gpuherd.gpu_pool import GpuPool
from gpuherd.apis.gpuherd.gpu_preemption import GpuPreemption
from gpuherd.apis.gpuherd.gpu_quota import GpuQuota
from gpuherd.apis.gpuherd.gpu_repair import GpuRepair
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.names import CHART_OBJECTS, LEASE_NAME, NOT_INSTALLED, SCHEDULER_ACCOUNT
from gpuherd.apis.gpuherd.rbac import Permission
from gpuherd.apis.k8s.core import UNENDED_PODS, Event, Lease, Node, Pod, PodTemplate, TenantPod
from gpuherd.apis.k8s.manifests import (
    SUPPORTING_KINDS,
    AdmissionPolicy,
    ClusterRoleBinding,
    Crd,
    PolicyBinding,
    RoleBinding,
    ServiceAccount,
)
from gpuherd.apis.k8s.meta import ApiObject
from gpuherd.apis.k8s.resource import DRIVER, ResourceClaim, ResourceSlice, SliceSummary
from gpuherd.apis.k8s.workloads import DaemonSet, Deployment
from gpuherd.autoscaling.client.find import read_autoscaler
from gpuherd.autoscaling.scale_up_pod import SCALE_UP_PODS, ScaleUpPod
from gpuherd.diagnostics.doctor.modes import find_mode_waits
from gpuherd.diagnostics.install_state import Component, InstallState, NotListedError, Unread
from gpuherd.kube.access_review import is_allowed
from gpuherd.kube.client import Client, ListOptions
from gpuherd.kube.errors import ApiError, KubeError
from gpuherd.modes.obstacles import ModeObstacle
from gpuherd.scheduler_sim.selectors import CelCache
from gpuherd.scheduler_sim.simulator import Simulator
from gpuherd.scheduler_sim.worker.cel_process import CelProcess
from gpuherd.snapshot.live import LiveSource
from gpuherd.snapshot.read import read_whole_cluster
from gpuherd.util.cpuset import CPU_DRIVER
from gpuherd.util.errors import HerdError
from gpuherd.vendors.resources import waits_for_gpus

_FOR_ALL = (Crd, Deployment, DaemonSet, ServiceAccount, Lease, GpuPool, HerdNode)
_FIELDS: dict[type[ApiObject], list[str]] = {
    Crd: [f"metadata.name={crd['metadata']['name']}" for crd in crds()],
    Lease: [f"metadata.name={name}" for name in (LEASE_NAME, SCHEDULER_ACCOUNT)],
    ResourceSlice: [f"spec.driver={name}" for name in (DRIVER, CPU_DRIVER)],
    SliceSummary: [f"spec.driver!={DRIVER}"],
}


async def read_install(client: Client, kinds: Iterable[type[ApiObject]]) -> InstallState:
    """Reads, of each kind, the objects that concern gpuherd. A forbidden list is recorded and not raised."""
    install = InstallState()
    for kind in kinds:
        install.objects[kind] = await _list(client, own_list_options(kind))
    return install


def own_list_options(kind: type[ApiObject]) -> list[ListOptions[ApiObject]]:
    """Returns the list options that select the objects of this kind that concern gpuherd."""
    if kind is ScaleUpPod:
        return [ListOptions(kind, labels=SCALE_UP_PODS)]
    labels = CHART_OBJECTS if kind in (*SUPPORTING_KINDS, Deployment, DaemonSet, Pod) else ""
    return [ListOptions(kind, fields=fields, labels=labels) for fields in _FIELDS.get(kind, [""])]


async def read_for_status(client: Client) -> InstallState:
    install = _if_installed(await read_install(client, (*_FOR_ALL, ResourceClaim)))
    try:
        install.objects[TenantPod] = await list_device_plugin_pods(client, install.of(HerdNode))
    except ApiError as error:
        if not error.forbidden:
            raise
        install.objects[TenantPod] = Unread(str(error))
    return install


async def read_for_doctor(client: Client) -> InstallState:
    more = (
        ClusterRoleBinding,
        RoleBinding,
        AdmissionPolicy,
        PolicyBinding,
        Node,
        SliceSummary,
        GpuDevicePlugin,
        GpuCordon,
        GpuRepair,
        GpuPreemption,
        GpuQuota,
        Pod,
    )
    install = _if_installed(await read_install(client, (*_FOR_ALL, *more)))
    install.waits = await _mode_waits(client)
    install.autoscaler = await read_autoscaler(client)
    with suppress(NotListedError):  # the checks report what could not be listed
        install.objects[TenantPod] = await _pods_in_user_namespaces(client, install.of(HerdNode))
    with suppress(NotListedError):
        namespaces = {component.namespace for component in install.components}
        install.objects[Event] = await _list(
            client, [ListOptions(Event, name, "type=Warning") for name in namespaces]
        )
        for component in install.components:
            install.missing[component.namespace, component.account] = await _missing(client, component)
    with suppress(NotListedError):
        install.objects[PodTemplate] = await _test_pod_templates(client, install)
    return install


async def _test_pod_templates(client: Client, install: InstallState) -> Sequence[PodTemplate] | Unread:
    """Returns the PodTemplates that pools name. Without such a pool, this makes no request."""
    names = {pool.spec.repair_test_pod for pool in install.of(GpuPool)} - {""}
    namespaces = {
        component.namespace for component in install.components if component.program == "controller"
    }
    return await _list(
        client,
        [
            ListOptions(PodTemplate, namespace, f"metadata.name={name}")
            for namespace in namespaces
            for name in names
        ],
    )


async def _pods_in_user_namespaces(client: Client, nodes: Iterable[HerdNode]) -> list[Pod] | Unread:
    """Returns the pods in user namespaces that ask for devices, or why they could not be listed.

    No pod is listed unless some GPU is closed to such pods.
    """
    if not any(gpu.host_users_only for node in nodes for gpu in node.status.gpus):
        return []
    try:
        pods = client.each(ListOptions(Pod, fields=UNENDED_PODS))
        return [pod async for pod in pods if not pod.spec.host_users and strip_pod(pod)]
    except ApiError as error:
        if not error.forbidden:
            raise
        return Unread(str(error))


def _if_installed(install: InstallState) -> InstallState:
    if not any(install.objects[kind] for kind in _FOR_ALL if kind is not Lease):
        raise HerdError(NOT_INSTALLED)
    return install


async def _list(client: Client, selections: Iterable[ListOptions[Any]]) -> Sequence[Any] | Unread:
    try:
        return [obj for list_options in selections for obj in await client.list_if_served(list_options)]
    except ApiError as error:
        if not error.forbidden:
            raise
        return Unread(str(error))


async def _missing(client: Client, component: Component) -> list[Permission] | Unread:
    try:
        return [
            permission
            for permission in component.needs
            if not await is_allowed(client, permission, component.namespace, component.account)
        ]
    except ApiError as error:
        if not error.forbidden:
            raise
        return Unread(str(error))


async def _mode_waits(client: Client) -> dict[str, ModeObstacle] | Unread:
    """Returns, by pod key, the mode obstacle of each pod that has one, or why the cluster could not be read.

    If no pod is waiting, this costs one request.
    """
    try:
        unplaced = await client.list(ListOptions(Pod, fields="spec.nodeName=,status.phase=Pending"))
        if not any(waits_for_gpus(pod) and pod.unschedulable for pod in unplaced):
            return {}
        cluster = await read_whole_cluster(LiveSource(client))
    except (KubeError, HerdError) as error:
        return Unread(str(error))
    with CelProcess() as cel:
        return find_mode_waits(Simulator.of(cluster, CelCache(cel)))
