"""Registers the device plugins with the agent's manager."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpuherd.device_plugin.agent.handler import DevicePluginHandler
from gpuherd.device_plugin.agent.manager import DevicePluginManager
from gpuherd.device_plugin.agent.pod_lookup import PodLookup
from gpuherd.health.agent.store import HealthStore
from gpuherd.kubelet.cdi import CdiFiles
from gpuherd.limits.agent.enforcer import LimitEnforcer
from gpuherd.node_state.manager import AgentManager


class DevicePlugins(NamedTuple):
    """The parts of mode DevicePlugin."""

    manager: DevicePluginManager
    handler: DevicePluginHandler
    pods: PodLookup


def setup(
    agent: AgentManager,
    health: HealthStore,
    limits: LimitEnforcer,
    files: CdiFiles,
    claims_held: Callable[[], bool],
) -> DevicePlugins:
    """Returns the device plugins, which begin to serve only while `claims_held` returns false."""
    options = agent.options
    pods = PodLookup(agent.kubelet, agent.client, options.root, options.kubelet_dir, agent.wake)
    plugins = DevicePluginManager(
        agent.checkpoint,
        agent.inventory,
        health,
        agent.runtime,
        agent.disk,
        limits,
        files,
        pods,
        claims_held,
        options.device_plugin_dir,
        options.kubelet_dir,
        agent.gate,
        agent.wake,
    )
    handler = DevicePluginHandler(plugins, agent.inventory, agent.runtime, limits, agent.wake)
    limits.gpus_with_slots = plugins.gpus_with_plain_slots
    # A change of health goes to the kubelet at once, without waiting for the API server.
    health.add_handler(plugins.try_update)
    agent.after_scan(plugins.after_scan)
    agent.add_task("the device plugins", partial(plugins.servers.run, handler))
    agent.add_task("awaiting the first scan", plugins.withdraw_if_first_scan_is_late)
    agent.add_task("cleaning up after pods", plugins.clean_up)
    agent.add_task("passing resources to or from other plugins", plugins.takeover.run)
    return DevicePlugins(plugins, handler, pods)
