"""Checks that compare nodes, to find for example a card that left the bus before the agent started."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.diagnostics.doctor.findings import Finding
from gpuherd.diagnostics.install_state import InstallState


def nodes_missing_gpus(install_state: InstallState) -> Iterator[Finding]:
    """Reports nodes that have fewer cards of a model than is usual in their pool.

    A node with half the usual number, or fewer, is taken for a smaller machine.
    """
    counts: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)  # by pool and PCI ID, then by node
    for node in install_state.of(HerdNode):
        cards = {gpu.card: gpu.pci_id for gpu in node.status.gpus}
        for pci_id, count in Counter(filter(None, cards.values())).items():
            counts[node.spec.pool, pci_id][node.name] = count
    for (_, pci_id), of_node in counts.items():
        nodes_with = Counter(of_node.values())
        for name, count in of_node.items():
            usual = max(range(count, 2 * count), key=nodes_with.__getitem__)
            if usual > count:
                message = f"it has {count} cards of the model {pci_id}, and more nodes have {usual}"
                fix = "if it should have as many, look for the missing one in its `lspci` and `dmesg`"
                yield Finding("ShortNode", message, fix, (name,), "note")
