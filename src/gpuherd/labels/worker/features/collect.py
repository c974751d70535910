"""Reads every source except the GPUs, and derives its labels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpuherd.apis.external.nfd import NFD_CONFIG_DIR
from gpuherd.apis.gpuherd.features import Features, SourceReport
from gpuherd.apis.gpuherd.label_settings import WorkerSettings
from gpuherd.labels import feature_files
from gpuherd.labels.built_in import built_in_labels
from gpuherd.labels.custom import custom_rules
from gpuherd.labels.rules import Expand, run_rules
from gpuherd.labels.source_reports import filtered
from gpuherd.labels.worker.features import cpu, devices, system
from gpuherd.labels.worker.features.reader import FeatureReader
from gpuherd.labels.worker.settings import read_settings
from gpuherd.util.documents import ALL, normalize, parse_documents

FEATURE_FILES = f"{NFD_CONFIG_DIR}/features.d"
CUSTOM_RULES = f"{NFD_CONFIG_DIR}/custom.d"
SETTINGS = f"{NFD_CONFIG_DIR}/nfd-worker.conf"

# NFD's source for tests. It is off unless it is named.
_FAKE = Features(
    {"fake.flag": ("flag_1", "flag_2", "flag_3")},
    {"fake.attribute": {"attr_1": "true", "attr_2": "false", "attr_3": "10"}},
    {
        "fake.instance": (
            {"name": "instance_1", "attr_1": "true", "attr_2": "false", "attr_3": "10", "attr_4": "foobar"},
            {"name": "instance_2", "attr_1": "true", "attr_2": "true", "attr_3": "100"},
            {"name": "instance_3"},
        )
    },
)


@dataclass
class CollectedFeatures:
    sources: dict[str, SourceReport] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # of single entries, which fail nothing else
    expiry: datetime | None = None  # when an entry of a feature file ends


def worker_settings(root: Path, given: str | None) -> WorkerSettings:
    """Returns the `given` settings, or else those in the node's own file. Raises InputError."""
    files = FeatureReader(root)
    return read_settings(
        given or (str(files.local(SETTINGS)) if files.exists(SETTINGS) else ""), WorkerSettings
    )


def collect(
    root: Path, node_name: str, settings: WorkerSettings, now: datetime, expand: Expand
) -> CollectedFeatures:
    """Reads each source that the settings enable. A source that fails has the error in its report."""
    collected, core = CollectedFeatures(), settings.core
    readers: dict[str, Callable[[FeatureReader], Features]] = {
        "cpu": cpu.read,
        "kernel": lambda files: system.kernel(files, settings.sources.kernel.kconfig_file),
        "memory": system.memory,
        "network": devices.network,
        "pci": devices.pci,
        "storage": devices.storage,
        "system": lambda files: system.system(files, node_name),
        "usb": devices.usb,
        "fake": lambda _: _FAKE,
    }
    for source in filter(core.reads, readers):
        files, features = FeatureReader(root), Features()
        try:
            features = readers[source](files)
        except (OSError, ValueError) as error:
            files.report("", str(error))
        collected.sources[source] = _report(
            built_in_labels(source, features, settings.sources), features, files
        )
    if core.reads("local"):
        collected.sources["local"] = _local(FeatureReader(root), now, collected)
    if core.labels("custom"):
        collected.sources["custom"] = _custom(FeatureReader(root), settings, expand, collected)
    collected.sources = {
        source: filtered(source, report, core) for source, report in collected.sources.items()
    }
    return collected


def _report(labels: dict[str, str], features: Features, files: FeatureReader) -> SourceReport:
    failure = files.problems[0].message if files.problems else files.missing
    return SourceReport(labels, features, failure, bool(files.problems))


def _local(files: FeatureReader, now: datetime, collected: CollectedFeatures) -> SourceReport:
    labels, features = dict[str, str](), dict[str, str]()
    for name in files.names(FEATURE_FILES, r"[^.].*"):
        content = files.whole(path := f"{FEATURE_FILES}/{name}") or b""
        if len(content) > feature_files.MAX_BYTES:
            collected.problems.append(
                f"{path}: it is left out, since it has more than {feature_files.MAX_BYTES} bytes"
            )
            continue
        parsed = feature_files.parse(content.decode("utf-8-sig", errors="replace"), now)
        labels, features = labels | parsed.labels, features | parsed.features
        collected.problems += (f"{path}: {problem}" for problem in parsed.problems)
        collected.expiry = min(filter(None, (collected.expiry, parsed.expiry)), default=None)
    return _report(labels, Features(attributes={"local.label": labels, "local.feature": features}), files)


def _custom(
    files: FeatureReader, settings: WorkerSettings, expand: Expand, collected: CollectedFeatures
) -> SourceReport:
    rules = list(custom_rules([("the settings", settings.sources.custom), *_rule_files(files)]))
    results, _ = run_rules(
        rules, Features.merged(report.features for report in collected.sources.values()), expand
    )
    collected.problems += (f"{result.entry}: {result.error}" for result in results if result.error)
    labels = {
        key: value for result in results if result.output for key, value in result.output.labels.items()
    }
    report = _report(labels, Features(), files)
    read = {term.feature.lower().partition(".")[0] for rule in rules if rule.rule for term in rule.rule.terms}
    failed = [(name, source) for name, source in collected.sources.items() if name in read and source.error]
    if failed and not report.error:
        partial = any(source.partial for _, source in failed)
        return replace(
            report, error=f"its rules read the source {failed[0][0]}, which has failed", partial=partial
        )
    return report


def _rule_files(files: FeatureReader) -> Iterator[tuple[str, list[Any]]]:
    """Yields the path and the rules of each file in custom.d, or one level below it."""
    for name in files.names(CUSTOM_RULES, r"[^.].*"):
        below = files.names(f"{CUSTOM_RULES}/{name}", r"[^.].*")
        for path in [f"{CUSTOM_RULES}/{name}/{file_name}" for file_name in below] or [
            f"{CUSTOM_RULES}/{name}"
        ]:
            try:
                documents = normalize(parse_documents(files.whole(path) or b""), keep=ALL)
            except ValueError as error:
                files.report(path, str(error))
                continue
            yield (
                path,
                [
                    rule
                    for document in documents
                    for rule in (document if isinstance(document, list) else [document])
                ],
            )
