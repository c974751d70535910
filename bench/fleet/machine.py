"""The one simulated machine that every node of a fleet is a copy of."""

import uuid
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from gpuherd.apis.gpuherd.features import FeatureReport, FeatureRequests, Features, SourceReport
from gpuherd.apis.gpuherd.gpu import Inventory
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.lab.gpu_models import FakeGpu
from gpuherd.lab.hardware import FakeMachine
from gpuherd.labels.agent.features import FeatureReporter
from gpuherd.labels.feature_scan import FeatureScan
from gpuherd.labels.worker.features.scan import scan_features
from gpuherd.node_state.discovery import Discovery
from gpuherd.util.digest import digest


@cache
def uid(*names: object) -> str:
    """Returns a UID that depends only on `names`, so that objects can refer to each other in advance."""
    return str(uuid.uuid5(uuid.NAMESPACE_OID, repr(names)))


class TemplateMachine:
    """A machine with simulated GPUs and this machine's other features, each read only once."""

    def __init__(self, root: Path, cards: Sequence[FakeGpu] = ()) -> None:
        if cards:
            FakeMachine(root).plug(*cards)
        self._inventory = Discovery(root).scan()
        self.gpu_counts: dict[str, int] = {}  # for the nodes that have only the first few GPUs
        self._scans: dict[str, FeatureScan] = {}

    def inventory(self, node: str) -> Inventory:
        own = self._inventory.gpus[: self.gpu_counts.get(node)]
        gpus = (replace(gpu, uuid=gpu.uuid and f"GPU-{uid(node, gpu.name)}") for gpu in own)
        return replace(self._inventory, gpus=tuple(gpus))

    def feature_scan(self, node: str, request: FeatureRequests) -> FeatureScan:
        """Returns the node's features. They include its name, so that no two nodes' are equal."""
        if (asked := digest(request)) not in self._scans:
            self._scans[asked] = scan_features(Path("/"), "", "", request)
        scan = self._scans[asked]
        ids = (gpu.pci_id.split(":") for gpu in self._inventory.gpus)
        pci = tuple({"class": "0302", "vendor": vendor, "device": device} for vendor, device in ids)
        named = Features(attributes={"system.name": {"nodename": node}})
        own = {
            "pci": SourceReport(features=Features(instances={"pci.device": pci})),
            "system": replace(scan.sources["system"], features=named),
        }
        return replace(scan, sources=scan.sources | own)


class CopiedFeatures(FeatureReporter):
    """Reports features as the agent does, but from the template machine."""

    def __init__(self, machine: TemplateMachine, node: str) -> None:
        super().__init__(Path(), node, "", 0.0, lambda: None)
        self._machine = machine

    def report(self, node: HerdNode, inventory: Inventory) -> FeatureReport | None:
        self._scan = node.spec.features, self._machine.feature_scan(node.name, node.spec.features)
        return super().report(node, inventory)
