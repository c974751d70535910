"""A short soak, and the proof that each of its rules can fail."""

import sys
from pathlib import Path

import pytest

from soak.run import Options, soak
from soak.schedule import KINDS, NODES, SIGNALS, Fault, Schedule, vendors_for
from tests.cluster.conftest import need_root

VENDORS = vendors_for(0)
# Events, which only the agent's memory keeps from being forgotten.
LASTING = [Fault("fail-gpu", node, signal=SIGNALS[VENDORS[node]][0]) for node in NODES]


@pytest.fixture(autouse=True)
def kubelets():
    need_root()


@pytest.mark.timeout(600)
def test_every_rule_holds_through_a_short_storm(tmp_path):
    lanes = [
        [Fault("pause-leader", "", rest=2)],
        [Fault("fill-disk", "dra"), Fault("kill-kubelet", "dra", rest=3)],
        [Fault("answer-429", "fractional"), Fault("kill-agent", "fractional", rest=3)],
        [Fault("expire-watches", "plain"), Fault("cut-off", "plain", hold=2)],
        [Fault("kill-containerd", "plain", rest=3)],
    ]
    outcome = soak(Schedule(0, VENDORS, lanes, LASTING), tmp_path, Options(quiet=4))
    assert outcome.violations == []
    assert outcome.effects.keys() == set(KINDS) - {"kill-leader", "kill-api-server"}  # 15 s more each
    assert outcome.evicted.keys() == set(NODES)


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("bug", "rule", "words"),
    [
        ("oversell", "capacity", "given out to"),
        ("show_all_gpus", "devices", "and saw"),
        ("evict_the_neighbours", "healthy", "was evicted"),
        ("forget_on_restart", "remembered", "no longer showed"),
        ("label_the_process", "labels", "gpu.product of dra"),
        ("leak_claims", "settles", "dra still"),
        ("keep_writing", "quiet", "herdnodes"),
    ],
)
def test_a_planted_bug_breaks_its_rule_and_no_other(tmp_path, bug, rule, words):
    rest = 200 if rule in ("capacity", "devices", "healthy") else 6  # pods come until one meets the bug
    schedule = Schedule(0, VENDORS, [[Fault("kill-agent", "dra", rest)]], LASTING)
    program = [sys.executable, "-P", str(Path(__file__).with_name("planted.py")), bug]
    outcome = soak(schedule, tmp_path, Options(quiet=10, patience=30, program=program))
    print(*outcome.violations, sep="\n")
    assert {one.rule for one in outcome.violations} == {rule}
    assert any(words in one.message for one in outcome.violations)
