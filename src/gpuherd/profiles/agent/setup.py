"""Registers PerformanceProfiles, and with them the DRA driver for CPUs, with the agent's manager."""

from gpuherd.node_state.manager import AgentManager
from gpuherd.profiles.agent.reconciler import ProfileReconciler


def setup(manager: AgentManager) -> ProfileReconciler:
    reconciler = ProfileReconciler(
        manager.options, manager.client, manager.kubelet, manager.checkpoint, manager.gate, manager.wake
    )
    manager.add_task("applying the profile", reconciler.run)
    return reconciler
