"""When the controller runs the explainer ahead of any pod, and what the explainer keeps of a HerdNode."""

import asyncio
from itertools import count
from unittest.mock import Mock

import pytest

from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.explain.controller import events
from gpuherd.explain.protocol import ExplainerOptions
from gpuherd.explain.worker.trimming import strip_herd_node
from gpuherd.preemption.settings import Settings
from gpuherd.util.codec import from_builtins
from gpuherd.util.subprocess import ChildError
from tests.support.builders import fleets


def supervisor(*, explain=True):
    options = ExplainerOptions(explain=explain, preemption=Settings())
    others = {"preemptions": None, "scale_up": None, "leaked_claims": Mock()}
    return events.PendingPodEvents(Mock(), Mock(), ("", ""), Mock(), options, **others)


async def needed_after_each(reporter, monkeypatch, *looks):
    """Lets the reporter look at a cluster, which is large or not and has a backlog, once for each pair."""
    monkeypatch.setattr(events, "_QUIET_SECONDS", 0)
    needed, now = [], {}
    task = asyncio.create_task(reporter.run_ahead(lambda: now["large"], lambda: now["backlog"]))
    await asyncio.sleep(0)
    for now["large"], now["backlog"] in looks:
        await asyncio.sleep(0)
        needed.append(reporter._is_needed())
    task.cancel()
    return needed


async def test_it_starts_in_a_large_cluster_once_the_leader_is_quiet_and_then_stays(monkeypatch):
    looks = [(False, 0), (False, 0), (True, 0), (True, 900), (True, 0), (True, 0), (True, 900)]
    assert await needed_after_each(supervisor(), monkeypatch, *looks) == [False] * 5 + [True] * 2


async def test_it_does_not_start_while_the_leader_computes(monkeypatch):
    monkeypatch.setattr(events, "time", Mock(monotonic=lambda: 1, process_time=count(step=2).__next__))
    assert not any(await needed_after_each(supervisor(), monkeypatch, *[(True, 0)] * 3))


async def test_it_does_not_run_ahead_if_explanations_are_off(monkeypatch):
    assert not any(await needed_after_each(supervisor(explain=False), monkeypatch, *[(True, 0)] * 3))


async def test_one_that_has_failed_is_not_started_again_for_no_pod(monkeypatch):
    reporter, failed = supervisor(), asyncio.Event()
    reporter._listen = Mock(side_effect=ChildError("it needs more memory"))
    reporter._on_plan = lambda _: failed.set()
    assert (await needed_after_each(reporter, monkeypatch, *[(True, 0)] * 2))[-1]
    supervising = asyncio.create_task(reporter._supervise())
    await failed.wait()
    supervising.cancel()
    assert not any(await needed_after_each(reporter, monkeypatch, *[(True, 0)] * 3))


@pytest.mark.parametrize(
    ("spec", "ready", "is_kept"),
    [
        ({}, "True", False),
        ({}, "False", True),
        ({"automatic": True}, "True", True),
        ({"mode": "DevicePlugin"}, "True", True),
    ],
)
def test_uuids_are_kept_wherever_a_nodes_own_devices_may_be_built_from_its_report(spec, ready, is_kept):
    report = fleets.report("a", fleets.gpu(0, uuid="GPU-a"), fleets.gpu(1, uuid="GPU-b"), **spec)
    report["status"]["conditions"] = [{"type": "Ready", "status": ready}]
    uuids = {gpu.uuid for gpu in strip_herd_node(from_builtins(report, HerdNode)).status.gpus}
    assert (len(uuids), uuids == {"GPU-a", "GPU-b"}) == (2, is_kept)
