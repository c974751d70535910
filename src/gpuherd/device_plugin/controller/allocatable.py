"""Lowers a Node's allocatable slots as soon as the agent of a plain pool reports that it has lost some."""

from gpuherd.apis.gpuherd.herd_node import HerdNode, PluginStatus
from gpuherd.apis.k8s.core import Node
from gpuherd.kube.manager import Manager
from gpuherd.util.quantity import Quantity
from gpuherd.vendors.resources import GPU_RESOURCE

_WORKERS = 8


class AllocatableReconciler:
    """Patches a Node's `status.allocatable` down to the number of healthy slots that its agent reports.

    The number is only lowered, and only once for each report, so the kubelet's own value prevails. The
    kubelet takes up to ten seconds to update the Node, and meanwhile would reject an evicted pod's
    replacements one by one.
    """

    def __init__(self, manager: Manager) -> None:
        self._queue = manager.add_reconciler(
            "the slots of node", self._reconcile, workers=_WORKERS, depth_metric="allocatable"
        )
        self._nodes = manager.informer(Node)
        self._herd_nodes = manager.informer(HerdNode)
        self._leader_client = manager.leader_client
        self._done: dict[str, PluginStatus] = {}
        self._herd_nodes.add_handler(self._herd_node_changed)

    def _herd_node_changed(self, herd_node: HerdNode) -> None:
        if herd_node.status.device_plugin.healthy_slots:
            self._queue.add(herd_node.name)

    async def _reconcile(self, name: str) -> None:
        node, herd_node = self._nodes.items.get(name), self._herd_nodes.items.get(name)
        done = self._done.pop(name, None)
        if not (node and herd_node and (plugin := herd_node.status.device_plugin).healthy_slots):
            return
        lower = {
            resource: str(left)
            for resource, left in plugin.healthy_slots.items()
            if resource in plugin.resources
            and GPU_RESOURCE.fullmatch(resource)
            and Quantity(0) <= Quantity(left) < node.status.allocatable.get(resource, Quantity(0))
        }
        if lower and plugin != done:
            self._nodes.store_write(
                await self._leader_client().merge_patch_status(node, {"status": {"allocatable": lower}})
            )
        self._done[name] = plugin
