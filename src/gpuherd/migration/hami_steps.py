"""The steps that pass the name `hami-scheduler` between HAMi and gpuherd.

HAMi's scheduler has the name for as long as HAMi's plugin serves any node, since that plugin rejects the pods
of every other scheduler. It is fenced off the nodes that have moved.
"""

import json
from collections.abc import Iterator

from gpuherd.apis.external.hami import SCHEDULER_NAME
from gpuherd.apis.external.hami_protocol import OTHER_REGISTER, WEBHOOK
from gpuherd.migration.cluster_state import ClusterState
from gpuherd.migration.commands import Instruction, kubectl, upgrade_gpuherd
from gpuherd.migration.components import ComponentKind
from gpuherd.util.text import some_of


def steps_to_gpuherd(cluster: ClusterState) -> Iterator[Instruction]:
    """Yields the steps that follow the move of the last node, unless HAMi's scheduler has been stopped."""
    schedulers = [scheduler for scheduler in cluster.of_kind(ComponentKind.HAMI_SCHEDULER) if scheduler.runs]
    if not schedulers:
        return
    text = (
        f"As soon as all of HAMi's nodes have moved, have gpuherd answer to {SCHEDULER_NAME}. Until then, a "
        "node that has moved takes only new pods with `schedulerName: gpuherd`."
    )
    yield upgrade_gpuherd(cluster, text, "--set", "scheduler.hami=true", "--wait")
    text = "Turn HAMi's webhook off, and stop its scheduler."
    if others := sorted(
        name
        for name, node in cluster.nodes.items()
        if any(map(OTHER_REGISTER.fullmatch, node.metadata.annotations))
    ):
        text += (
            f" New pods for the other vendors' devices on {some_of('node', others)} then have no scheduler."
        )
    off = [{"name": "moved-to-gpuherd", "expression": "false"}]
    stops = (kubectl("scale", scheduler.workload, "--replicas=0") for scheduler in schedulers)
    yield Instruction(text, [*_webhook_patches(cluster, off), *stops])


def steps_to_hami(cluster: ClusterState) -> Iterator[Instruction]:
    """Yields the steps that must precede a rollback, if HAMi's scheduler has been stopped."""
    schedulers = cluster.of_kind(ComponentKind.HAMI_SCHEDULER)
    if not schedulers or any(scheduler.runs for scheduler in schedulers):
        return
    starts = (kubectl("scale", scheduler.workload, "--replicas=1") for scheduler in schedulers)
    yield Instruction("Start HAMi's scheduler and its webhook.", [*starts, *_webhook_patches(cluster, None)])
    text = (
        f"Have gpuherd no longer answer to {SCHEDULER_NAME}, or both schedulers bind the same pods. The "
        "nodes that stay with gpuherd then take only new pods with `schedulerName: gpuherd`."
    )
    yield upgrade_gpuherd(cluster, text, "--set", "scheduler.hami=false", "--wait")


def _webhook_patches(cluster: ClusterState, conditions: list[dict[str, str]] | None) -> Iterator[str]:
    """Yields the commands that set the conditions under which HAMi's webhook is called."""
    changes = {"webhooks": [{"name": WEBHOOK, "matchConditions": conditions}]}
    for configuration in cluster.hami_webhooks:
        yield kubectl("patch", configuration, "-p", json.dumps(changes, separators=(",", ":")))
