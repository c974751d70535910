"""Builds the sources of a node's report, so that a source that fails removes no label."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from gpuherd.apis.gpuherd.features import Element, Features, SourceReport
from gpuherd.apis.gpuherd.gpu import Inventory
from gpuherd.apis.gpuherd.gpu_pool import PoolSettings
from gpuherd.apis.gpuherd.label_settings import GPU_SOURCES, CoreSettings
from gpuherd.labels import gpus
from gpuherd.labels.matching import regexp
from gpuherd.vendors.registry import VENDORS


def keep_last_known(source: str, new: SourceReport, old: SourceReport | None) -> SourceReport:
    """Returns a source's new report, completed from the old report if the source has failed.

    Old values are kept except where a new value could be read. A source whose files are simply absent counts
    as failed only if it once reported something.
    """
    if not new.error:
        return new
    if not (old and (old.labels or old.features != Features())):
        return new if new.partial else replace(new, error="", missing=new.error)
    if source in GPU_SOURCES:  # these labels count cards, so the new values would be wrong
        return replace(old, labels=new.labels | old.labels, error=new.error)
    new_features, old_features = new.features, old.features
    features = Features.merged([old_features, replace(new_features, attributes={}, instances={})])
    for name, attributes in new_features.attributes.items():
        features.attributes[name] = _updated(old_features.attributes.get(name, {}), attributes)
    for name, instances in new_features.instances.items():
        features.instances[name] = _merged_instances(old_features.instances.get(name, ()), instances)
    return SourceReport(_updated(old.labels, new.labels), features, new.error, old.partial)


def _updated(old: Element, new: Element) -> Element:
    """Merges new values into old. A new "false" replaces nothing, since an unreadable switch seems off."""
    return new | old | {key: value for key, value in new.items() if value != "false"}


def _merged_instances(old: tuple[Element, ...], new: tuple[Element, ...]) -> tuple[Element, ...]:
    """Returns the old instances and the new ones. A device that was read only in part is not added twice."""
    unseen = list(old)
    added = []
    for instance in new:
        if (same := next((known for known in unseen if instance.items() <= known.items()), None)) is not None:
            unseen.remove(same)
        elif not any(known.get("name", object()) == instance.get("name") for known in old):
            added.append(instance)
    return (*old, *added)


def gpu_sources(
    inventory: Inventory, pool: PoolSettings, machine: str, known_cards: Mapping[str, str]
) -> dict[str, SourceReport]:
    """Returns the report of each vendor's source, and of the source `gpu`.

    `known_cards` has the vendor of each card that was found before. Such a card's driver may be missing now,
    which makes the source partial.
    """
    labels = {"gpu": gpus.neutral_labels(inventory.gpus) | gpus.presence_labels(inventory.kinds)}
    for name, vendor in VENDORS.items():
        labels[name] = vendor.node_labels(inventory.of_vendor(name), pool, machine)
    errors = {vendor: _missed(vendor, inventory, known_cards.items()) for vendor in VENDORS}
    # A card that has never had a driver, such as an unused integrated one, leaves the others' counts true.
    missed = (errors[vendor] for vendor in VENDORS if vendor in known_cards.values() or not inventory.gpus)
    errors["gpu"] = next(filter(None, missed), "")
    return {
        name: SourceReport(labels[name], error=errors[name], partial=bool(errors[name]))
        for name in GPU_SOURCES
    }


def filtered(source: str, report: SourceReport, core: CoreSettings) -> SourceReport:
    """Returns the report with only the labels that the settings allow."""
    labels = report.labels if core.labels(source) else {}
    if core.label_white_list and source not in GPU_SOURCES:
        listed = regexp(core.label_white_list)
        labels = {key: value for key, value in labels.items() if listed(key.rpartition("/")[2])}
    return replace(report, labels=labels)


def _missed(vendor: str, inventory: Inventory, known: Collection[tuple[str, str]]) -> str:
    """Returns why the inventory may lack some of the vendor's GPUs, or ""."""
    present = {gpu.card for gpu in inventory.gpus if gpu.vendor == vendor}
    unlisted = sorted(
        card for card, card_vendor in known if card_vendor == vendor and card in inventory.on_bus - present
    )
    if unlisted:
        return f"{unlisted[0]} is on the PCI bus, but its driver does not list it"
    if not present and inventory.problems and (vendor in inventory.vendors or not inventory.on_bus):
        return inventory.problems[0].message
    return ""
