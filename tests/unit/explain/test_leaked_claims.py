"""Which claims the explainer reports as leaked."""

from unittest.mock import Mock

import pytest

from gpuherd.apis.k8s.core_full import Pod
from gpuherd.apis.k8s.resource import DRIVER, ResourceClaim
from gpuherd.explain.protocol import ExplainerOptions, LeakedClaim
from gpuherd.explain.worker import loop
from gpuherd.explain.worker.leaked_claims import LeakedClaims
from gpuherd.preemption.settings import Settings
from gpuherd.scheduler_sim.cluster import Cluster
from gpuherd.util.codec import from_builtins

LEAK = LeakedClaim("team", "claim", "uid-1")


def claim(driver=DRIVER, resource="pods"):
    result = {"request": "gpu", "driver": driver, "pool": "a", "device": "gpu0"}
    status = {
        "allocation": {"devices": {"results": [result]}},
        "reservedFor": [{"resource": resource, "name": "user", "uid": "uid-1"}],
    }
    return from_builtins(
        {"metadata": {"name": "claim", "namespace": "team"}, "status": status}, ResourceClaim
    )


def user(uid="uid-1", node="a"):
    metadata = {"name": "user", "namespace": "team", "uid": uid}
    return from_builtins({"metadata": metadata, "spec": {"nodeName": node}}, Pod)


def reported(*snapshots):
    leaks = LeakedClaims()
    return [leaks.new_in(Cluster().having(objects)) for objects in snapshots]


@pytest.mark.parametrize("pods", [[], [user(uid="uid-2")]])
def test_a_claim_is_reported_once_when_two_snapshots_lack_its_pod(pods):
    assert reported([claim(), user()], *[[claim(), *pods]] * 3) == [set(), set(), {LEAK}, set()]


@pytest.mark.parametrize(
    "objects",
    [
        [claim(), user()],
        [claim(), user(node="")],  # the scheduler has yet to bind it
        [claim(resource="podgroups")],
        [claim(driver="nic.example.com")],
    ],
)
def test_other_claims_are_left_alone(objects):
    assert reported(objects, objects) == [set(), set()]


def test_no_claim_is_reported_while_a_watch_is_down(monkeypatch):
    """The cache of pods would lack a pod that has been made since."""
    sent, pods, cluster = [], Mock(watching=False), Cluster().having([claim()])
    monkeypatch.setattr(loop, "_send", sent.append)
    explainer = loop.Explainer(Mock(), Mock(), ExplainerOptions(explain=True, preemption=Settings()))
    explainer._informers = [pods, Mock(watching=True)]
    for watching in (False, False, True):
        pods.watching = watching
        explainer._report_leaks(cluster)
    assert sent == []
    explainer._report_leaks(cluster)
    assert sent == [LEAK]
