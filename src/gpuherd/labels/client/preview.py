"""Works out, with no cluster, the labels that a node would get."""

import socket
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, TypeVar

from gpuherd.apis.external.nfd import NODE_LABEL, NodeFeature, NodeFeatureGroup, NodeFeatureRule
from gpuherd.apis.gpuherd.features import SourceReport
from gpuherd.apis.gpuherd.gpu_pool import PoolSettings
from gpuherd.apis.gpuherd.label_settings import MasterSettings
from gpuherd.apis.k8s.meta import ApiObject
from gpuherd.labels.evaluation import Evaluation, evaluate
from gpuherd.labels.feature_requests import RuleLimits
from gpuherd.labels.rules import Expand, ParsedRule, parse_rules
from gpuherd.labels.source_reports import filtered, gpu_sources, keep_last_known
from gpuherd.labels.worker.features.collect import collect, worker_settings
from gpuherd.labels.worker.features.reader import FeatureReader
from gpuherd.labels.worker.features.system import DMI_DIRECTORY
from gpuherd.labels.worker.templates import Templates
from gpuherd.node_state.discovery import Discovery
from gpuherd.snapshot.files import file_contents
from gpuherd.snapshot.manifests import read_objects
from gpuherd.util.errors import InputError
from gpuherd.util.text import some_of

K = TypeVar("K", bound=ApiObject)

_KINDS = {kind.kind: kind for kind in (NodeFeature, NodeFeatureRule, NodeFeatureGroup)}


class LabelPreview(NamedTuple):
    evaluation: Evaluation
    problems: list[str]


def preview_labels(
    root: Path, features: Sequence[str], rules: Sequence[str], worker: str | None, master: MasterSettings
) -> LabelPreview:
    """Evaluates the rules in the files `rules` for the machine under `root`. Raises InputError.

    If `features` names files of saved NodeFeatures, those are used in place of the machine.
    """
    others = [node_feature for _, node_feature in _objects(features, NodeFeature)]
    if len(nodes := sorted({other.metadata.labels.get(NODE_LABEL, "") for other in others} - {""})) > 1:
        raise InputError(
            f"{', '.join(features)}: these are the features of {some_of('node', nodes)}; give only one node's"
        )
    listed, problems = _rules(rules), list[str]()
    with Templates() as templates:
        sources = {} if features else _machine(root, worker, templates.expand, problems)
        evaluation = evaluate(
            sources,
            sorted(others, key=lambda node_feature: node_feature.name),
            listed,
            master,
            templates.expand,
        )
    problems += (f"source {name}: {source.error}" for name, source in sources.items() if source.error)
    problems += (f"{result.entry}: {result.error}" for result in evaluation.results if result.error)
    return LabelPreview(
        evaluation, problems + [f"{origin}: {message}" for origin, message in evaluation.rejected_keys]
    )


def _machine(root: Path, worker: str | None, expand: Expand, problems: list[str]) -> dict[str, SourceReport]:
    """Reads all of the machine's sources, and appends to `problems`."""
    settings, files = worker_settings(root, worker), FeatureReader(root)
    name = files.text("/proc/sys/kernel/hostname") or files.text("/etc/hostname") or socket.gethostname()
    collected = collect(root, name, settings, datetime.now(UTC), expand)
    problems += collected.problems
    of_gpus = gpu_sources(
        Discovery(root).scan(), PoolSettings(), files.text(f"{DMI_DIRECTORY}/product_name") or "", {}
    )
    sources = collected.sources | {
        name: filtered(name, source, settings.core) for name, source in of_gpus.items()
    }
    return {name: keep_last_known(name, source, None) for name, source in sources.items()}


def _rules(paths: Sequence[str]) -> list[ParsedRule]:
    """Returns the files' rules, in the order of their objects' names.

    A later object replaces an earlier one of the same name, as in a cluster.
    """
    objects = {
        node_feature_rule.name: (file, node_feature_rule)
        for file, node_feature_rule in _objects(paths, NodeFeatureRule)
    }
    listed = []
    for name, (file, obj) in sorted(objects.items()):
        for index, entry in enumerate(parse_rules(name, obj.spec.rules)):
            if entry.malformed:
                raise InputError(f"{file}: {obj.kind} {name}: spec.rules[{index}]: {entry.error}")
            listed.append(entry)
    return list(map(RuleLimits().admit, listed))


def _objects(paths: Sequence[str], kind: type[K]) -> list[tuple[str, K]]:
    objects: list[tuple[str, K]] = []
    for path in paths:
        before = len(objects)
        for file, content in file_contents(path):
            try:
                objects += [(file, obj) for _, obj in read_objects(content, _KINDS) if isinstance(obj, kind)]
            except ValueError as error:
                raise InputError(f"{file}: {error}") from None
        if len(objects) == before:
            raise InputError(f"{path}: there is no {kind.kind} in it")
    return objects
