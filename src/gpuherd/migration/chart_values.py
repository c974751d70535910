"""The chart's values that are equivalent to the old stack's settings."""

import posixpath
from contextlib import suppress
from typing import Any

import msgspec

from gpuherd.apis.gpuherd.label_settings import MasterSettings
from gpuherd.apis.k8s.manifests import Service
from gpuherd.diagnostics.doctor.findings import Finding
from gpuherd.migration.cluster_state import ClusterState
from gpuherd.migration.components import ANY_PLUGIN, PLUGINS, ComponentKind, StackComponent
from gpuherd.migration.hami import kube_scheduler_image
from gpuherd.migration.nfd import nfd_settings
from gpuherd.migration.nvidia import driver_root
from gpuherd.util.codec import from_builtins
from gpuherd.util.errors import InputError

# The name in a scheduler's own certificate, and that of kubeadm's CA, whose certificate GAS's scripts give
# the scheduler.
_CLIENT_NAMES = ("system:kube-scheduler", "kubernetes")
_PLUGIN_DIR = "/var/lib/kubelet/device-plugins"
_GAS_PORT = 9001


def chart_values(cluster: ClusterState) -> tuple[dict[str, Any], list[Finding]]:
    """Returns the values, and a blocker for each of NFD's configurations that cannot be read."""
    values: dict[str, Any] = {"observeOnly": False}
    findings = []
    for side, kind in (("worker", ComponentKind.NFD_WORKER), ("master", ComponentKind.NFD_MASTER)):
        for component in [candidate for candidate in cluster.of_kind(kind) if "prune" not in candidate.flags][
            :1
        ]:
            try:
                if settings := nfd_settings(component):
                    values.setdefault("labels", {})[side] = settings
            except InputError as error:
                fix = f"fix it, or set the chart's labels.{side} by hand and pass --ignore SettingsUnread"
                findings.append(Finding("SettingsUnread", str(error), fix))
    for component in cluster.of_kind(*ANY_PLUGIN):
        volume = component.volume_at(_PLUGIN_DIR)
        if volume and posixpath.normpath(volume.host_path.path or _PLUGIN_DIR) != _PLUGIN_DIR:
            values["devicePluginDir"] = volume.host_path.path
    for root in filter(None, map(driver_root, cluster.of_kind(*PLUGINS["nvidia"]))):
        values["nvidiaDriverRoot"] = root
    for hami in cluster.of_kind(ComponentKind.HAMI_SCHEDULER)[:1]:
        values["scheduler"] = {"enabled": True}
        if image := kube_scheduler_image(hami):
            values["scheduler"]["image"] = image
        if not hami.runs:  # or two schedulers would answer to its name
            values["scheduler"]["hami"] = True
    for gas in cluster.of_kind(ComponentKind.GAS)[:1]:
        ports = [port.port for service in services_of(cluster, gas) for port in service.spec.ports]
        values["extender"] = {
            "enabled": True,
            "port": next(iter(ports), _GAS_PORT),
            "tlsSecret": tls_secret(gas) or "extender-secret",
            "clientNames": list(_CLIENT_NAMES),
        }
    return values, findings


def tls_secret(gas: StackComponent) -> str:
    """Returns the name of the Secret that holds GAS's certificate, or ""."""
    volume = gas.volume_at(posixpath.dirname(gas.flags.get("cert", "/")))
    return volume.secret.secret_name if volume else ""


def services_of(cluster: ClusterState, gas: StackComponent) -> list[Service]:
    """Returns the Services that select GAS's pods."""
    labels = gas.workload.spec.template.metadata.labels.items()
    return [
        service
        for service in cluster.services
        if service.metadata.namespace == gas.workload.metadata.namespace
        and service.spec.selector
        and service.spec.selector.items() <= labels
    ]


def master_settings(cluster: ClusterState, values: dict[str, Any]) -> MasterSettings:
    """Returns the label settings that the controller will use.

    They are the controller's own once it does more than observe, and those in `values` until then.
    """
    controller = cluster.component("controller")
    if controller and controller.workload and not cluster.observe_only and controller.label_settings:
        return controller.label_settings
    return from_builtins(values.get("labels", {}).get("master", {}), MasterSettings)


def has_settings(cluster: ClusterState, values: dict[str, Any]) -> bool:
    """Returns whether gpuherd has the NFD settings and driver root of `values`, as far as its flags show."""
    agent, root = cluster.component("agent"), values.get("nvidiaDriverRoot")
    if root and agent and agent.workload and agent.flag("--nvidia-driver-root") != root:
        return False
    for side, component in (
        ("worker", cluster.component("agent")),
        ("master", cluster.component("controller")),
    ):
        if component and component.workload:
            with suppress(msgspec.DecodeError):  # the flag names a file
                given = msgspec.json.decode(component.flag(f"--{side}-settings") or "{}")
                if given != values.get("labels", {}).get(side, {}):
                    return False
    return True
