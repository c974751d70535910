"""Reads the node's features once, and prints them.

Run it as `python -m gpuherd.labels.worker.features.child ROOT NODE SETTINGS`, with the request on standard
input. It is a separate process because a read from sysfs can hang, and because the memory needed to read
every feature would otherwise stay with the agent.
"""

import sys
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from gpuherd.apis.gpuherd.features import FeatureRequests
from gpuherd.labels.feature_requests import selected
from gpuherd.labels.feature_scan import FeatureScan
from gpuherd.labels.worker.features.collect import collect, worker_settings
from gpuherd.labels.worker.features.reader import FeatureReader
from gpuherd.labels.worker.features.system import DMI_DIRECTORY
from gpuherd.labels.worker.templates import Templates
from gpuherd.util.codec import decode, encode
from gpuherd.util.errors import HerdError


def main(root: str, node_name: str, given: str, request_text: bytes) -> FeatureScan:
    """Returns every source's labels, and the features that are both requested and published."""
    settings = worker_settings(Path(root), given)
    with Templates() as templates:
        collected = collect(Path(root), node_name, settings, datetime.now(UTC), templates.expand)
    wanted: FeatureRequests = decode(request_text, FeatureRequests)
    request = {
        feature: feature_request
        for feature, feature_request in wanted.items()
        if settings.core.publishes(feature)
    }
    return FeatureScan(
        {
            source: replace(report, features=selected(report.features, request))
            for source, report in collected.sources.items()
        },
        tuple(collected.problems),
        settings.core,
        FeatureReader(Path(root)).text(f"{DMI_DIRECTORY}/product_name") or "",
        collected.expiry,
    )


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(encode(main(sys.argv[1], sys.argv[2], sys.argv[3], sys.stdin.buffer.read())))
    except HerdError as error:
        sys.exit(str(error))
