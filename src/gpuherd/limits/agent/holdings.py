"""Reads who holds which share from the agent's and the kubelet's checkpoints."""

from collections import defaultdict
from pathlib import Path

from gpuherd.apis.gpuherd.gpu import Inventory
from gpuherd.kubelet.dra_checkpoint import claim_users
from gpuherd.limits.shares import Holding, holdings_of_claim, holdings_of_pod
from gpuherd.node_state.checkpoint import CheckpointStore
from gpuherd.node_state.inventory import InventoryCache


class NodeHoldings:
    """The holdings of the node's prepared claims and fractional pods."""

    def __init__(self, checkpoint: CheckpointStore, inventory: InventoryCache, kubelet_dir: Path) -> None:
        self._checkpoint = checkpoint
        self._inventory = inventory
        self._kubelet_dir = kubelet_dir

    def all(self, inventory: Inventory | None = None) -> list[Holding]:
        """Returns the holdings on the GPUs of this inventory, or else of the last scan's."""
        checkpoint = self._checkpoint.current
        gpus = {gpu.name: gpu for gpu in (inventory or self._inventory.current).gpus}
        holdings = [held for claim in checkpoint.claims.values() for held in holdings_of_claim(claim, gpus)]
        for uid, pod in checkpoint.pods.items():
            holdings += holdings_of_pod(uid, pod, gpus)
        return holdings

    def by_pod(self) -> dict[str, list[Holding]]:
        """Returns the holdings by pod UID. Each pod of a claim has all of that claim's."""
        users = claim_users(self._kubelet_dir) if self._checkpoint.current.claims else {}
        by_pod = defaultdict(list)
        for holding in self.all():
            is_pod = holding.owner in self._checkpoint.current.pods
            for pod in [holding.owner] if is_pod else users.get(holding.owner, ()):
                by_pod[pod].append(holding)
        return by_pod
