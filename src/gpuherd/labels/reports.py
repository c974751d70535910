"""Putting a node's report together, so that a source that fails takes nothing away."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from gpuherd.labels import gpus
from gpuherd.labels.matching import regexp
from gpuherd.model.api import Settings
from gpuherd.model.features import Features, SourceReport
from gpuherd.model.gpu import Inventory
from gpuherd.model.label_settings import GPU_SOURCES, Core

_VENDORS = ("intel", "nvidia", "amd")


def carried_over(new: SourceReport, old: SourceReport | None) -> SourceReport:
    """After a failure the old values stand, and new ones only fill gaps.

    A source whose files are simply not there has failed only if it once had something.
    """
    if not new.error:
        return new
    if not (old and (old.labels or old.features != Features())):
        return new if new.partial else replace(new, error="")
    ours, theirs = new.features, old.features
    features = Features.merged([replace(ours, instances={}), replace(theirs, instances={})])
    features = replace(features, instances=ours.instances | theirs.instances)
    return SourceReport(new.labels | old.labels, features, new.error, old.partial)


def gpu_sources(
    inventory: Inventory, pool: Settings, machine: str, known_cards: Mapping[str, str]
) -> dict[str, SourceReport]:
    """`known_cards` has the vendor of each card that was found before. Its driver may be away."""
    of = {vendor: [gpu for gpu in inventory.gpus if gpu.vendor == vendor] for vendor in _VENDORS}
    intel = [(gpu.pci_class, gpu.pci_id) for gpu in of["intel"]]
    labels = {
        "intel": gpus.intel_labels(intel),
        "nvidia": gpus.nvidia_labels(of["nvidia"], pool, machine),
        "amd": gpus.amd_labels(of["amd"]),
        "gpu": gpus.neutral_labels(inventory.gpus) | gpus.presence_labels(inventory.kinds),
    }
    errors = {vendor: _missed(vendor, inventory, known_cards.items()) for vendor in _VENDORS}
    errors["gpu"] = next(filter(None, errors.values()), "")
    return {
        name: SourceReport(labels[name], error=errors[name], partial=bool(errors[name]))
        for name in GPU_SOURCES
    }


def filtered(source: str, report: SourceReport, core: Core) -> SourceReport:
    """With the labels that the settings let out."""
    labels = report.labels if core.labels(source) else {}
    if core.label_white_list:
        listed = regexp(core.label_white_list)
        labels = {key: value for key, value in labels.items() if listed(key.rpartition("/")[2])}
    return replace(report, labels=labels)


def _missed(vendor: str, inventory: Inventory, known: Collection[tuple[str, str]]) -> str:
    found = {gpu.card for gpu in inventory.gpus if gpu.vendor == vendor}
    away = sorted(card for card, its in known if its == vendor and card in inventory.on_bus - found)
    if away:
        return f"{away[0]} is on the bus, and its driver does not offer it"
    if not found and inventory.problems and (vendor in inventory.vendors or not inventory.on_bus):
        return inventory.problems[0]
    return ""
