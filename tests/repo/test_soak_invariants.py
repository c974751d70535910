"""Where each of the soak's rules draws its line, and that a seed fixes the schedule."""

from itertools import pairwise
from pathlib import Path

import pytest

from soak.invariants import violations
from soak.record import (
    CAPACITY,
    Answer,
    CardTest,
    Container,
    Gpu,
    InjectedFault,
    LabelChange,
    Machine,
    Offer,
    Pod,
    Record,
    RepairSeen,
    Reset,
    TaintChange,
)
from soak.recorder import Recorder
from soak.repair_schedule import BEHAVIOURS, KILLS, repair_storm
from soak.schedule import KINDS, LOST, Fault, RepairPlan, storm

SICK, WELL = Gpu("plain", "sick"), Gpu("plain", "well")
DEVICES = {SICK: frozenset(["/dev/nvidia0 79:0"]), WELL: frozenset(["/dev/nvidia1 79:1"])}


@pytest.fixture
def record():
    """One GPU is lost at 100, is healed at 150 and is shown so at 160. Its agent is down from 200 to 210."""
    return Record(
        {"plain": Machine(Path(), Path(), Path(), (SICK, WELL), DEVICES, {})},
        injected_faults=[
            InjectedFault(Fault("fail-gpu", "plain", signal=LOST), 100, 160, gpu=SICK, shown=102, healed=150),
            InjectedFault(Fault("kill-agent", "plain"), 200, 210),
        ],
    )


def run(record, gpu, began=0, last_seen=1, sees=None, **fate):
    name = f"pod-{len(record.pods)}"
    record.pods[name] = Pod("plain", 1, CAPACITY, given={frozenset([gpu])}, **fate)
    record.containers[name] = Container(name, DEVICES[gpu] if sees is None else sees, began, last_seen)


def broken(record):
    return [one.rule for one in violations(record)]


@pytest.mark.parametrize(("began", "rules"), [(9, ["capacity"]), (11, [])])
def test_only_pods_that_run_at_once_add_up(record, began, rules):
    run(record, WELL, 0, 10)
    run(record, WELL, began, 20)
    assert broken(record) == rules


@pytest.mark.parametrize("sees", [frozenset(), DEVICES[SICK], DEVICES[SICK] | DEVICES[WELL]])
def test_too_few_devices_are_as_wrong_as_too_many(record, sees):
    run(record, WELL, sees=sees)
    assert broken(record) == ["devices"]


@pytest.mark.parametrize(
    ("gpu", "fate", "fair"),
    [
        (SICK, {"evicted": 120}, True),
        (SICK, {"evicted": 99}, False),
        (SICK, {"evicted": 170}, False),
        (WELL, {"evicted": 120}, False),
        (WELL, {"left": 120}, False),
        (WELL, {"deleted": 119, "left": 120}, True),
    ],
)
def test_why_a_pod_may_go(record, gpu, fate, fair):
    run(record, gpu, **fate)
    assert broken(record) == ([] if fair else ["healthy"])


@pytest.mark.parametrize(
    ("edit", "created", "has_run", "fair"),
    [
        ("deny", 299, False, True),
        ("shares", 299, False, True),
        ("deny", 299, True, False),
        ("deny", 311, False, False),
        ("taint", 299, False, False),
    ],
)
def test_an_edit_that_withdraws_room_may_evict_only_a_pod_that_has_yet_to_start(
    record, edit, created, has_run, fair
):
    record.injected_faults.append(InjectedFault(Fault("edit-pool", "plain", edit=edit), 300, 310))
    run(record, WELL, kind="fraction", created=created, evicted=created + 5)
    if not has_run:
        record.containers.clear()
    assert broken(record) == ([] if fair else ["healthy"])


@pytest.mark.parametrize(("gpu", "at", "fair"), [(WELL, 205, True), (WELL, 220, False), (SICK, 120, False)])
def test_a_kubelet_may_end_a_pod_that_has_run_only_while_the_agent_is_down(record, gpu, at, fair):
    run(record, gpu, rejected=at)
    assert broken(record) == ([] if fair else ["admitted"])


@pytest.mark.parametrize(
    ("listening", "rejected", "fair"),
    [
        ("10:00:00.950000", "10:00:00.969000", True),
        ("23:59:59.990000", "00:00:00.009000", True),
        ("10:00:00.950000", "10:00:01.100000", False),
        ("23:59:59.990000", "00:00:01.000000", False),
    ],
)
def test_or_if_it_has_left_no_plugin_time_to_register(record, tmp_path, listening, rejected, fair):
    (audit_log := tmp_path / "audit.log").touch()
    (kubelet_log := tmp_path / "kubelet.log").write_text(
        f'I1231 {listening}      18 plugin_manager.go:118] "Starting Kubelet Plugin Manager"\n'
        f'I1231 {rejected}      18 kubelet.go:2420] "Pod admission denied" podUID="u" pod="default/pod-0"\n'
    )
    record.machines["plain"] = Machine(tmp_path, tmp_path, kubelet_log, (SICK, WELL), DEVICES, {})
    run(record, WELL)
    Recorder(record, audit_log).read_files()
    assert broken(record) == ([] if fair else ["admitted"])


@pytest.mark.parametrize(
    ("created", "fair"), [(110, True), (140, False), (215, True), (300, False), (395, True)]
)
def test_a_new_pod_may_be_rejected_only_just_after_slots_were_withdrawn(record, created, fair):
    record.injected_faults += [
        InjectedFault(Fault("upgrade-agent", "plain"), 298, 305),
        InjectedFault(Fault("fill-disk", "plain"), 340, 345),
        InjectedFault(Fault("cut-off", "plain"), 350, 390),
    ]
    run(record, WELL, created=created, rejected=created + 1)
    record.containers.clear()
    assert broken(record) == ([] if fair else ["admitted"])


@pytest.mark.parametrize(
    ("at", "gpu", "health", "available", "true"),
    [
        (120, SICK, "Lost", False, True),
        (120, SICK, "Unknown", False, True),
        (120, SICK, "Healthy", False, False),
        (120, SICK, "Lost", True, False),
        (101, SICK, "Healthy", True, True),
        (170, SICK, "Lost", False, False),
        (120, WELL, "Faulty", False, False),
    ],
)
def test_what_get_gpus_may_say(record, at, gpu, health, available, true):
    record.answers.append(Answer(at, at + 1, gpu, health, available))
    assert broken(record) == ([] if true else ["truthful"])


@pytest.mark.parametrize(
    ("gpu", "created", "fair"), [(SICK, 120, True), (SICK, 170, False), (WELL, 120, False)]
)
def test_a_pod_that_a_fault_kept_from_starting_may_go_later(record, gpu, created, fair):
    run(record, gpu, created=created, evicted=180)
    record.containers.clear()
    assert broken(record) == ([] if fair else ["healthy"])


@pytest.mark.parametrize(
    ("at", "faulty", "rules"),
    [(101, True, []), (149, False, ["remembered"]), (151, False, []), (161, True, ["healthy"])],
)
def test_a_fault_shows_for_as_long_as_it_lasts(record, at, faulty, rules):
    record.taint_changes.append(TaintChange(100.5, SICK, "its HerdNode", True))
    record.taint_changes.append(TaintChange(at, SICK, "its slice", faulty))
    assert broken(record) == rules


def test_a_fault_that_nothing_has_shown_yet_cannot_be_forgotten(record):
    record.taint_changes.append(TaintChange(101, SICK, "its slice", False))
    record.taint_changes.append(TaintChange(102, SICK, "its HerdNode", True))
    assert broken(record) == []


@pytest.mark.parametrize(
    ("runs_once", "last_seen", "rules"),
    [(True, 290, []), (True, 299, ["admitted"]), (False, 290, ["admitted"])],
)
def test_a_kubelet_may_reject_a_job_that_has_already_ended(record, runs_once, last_seen, rules):
    run(record, WELL, last_seen=last_seen, rejected=300, runs_once=runs_once)
    assert broken(record) == rules


@pytest.mark.parametrize(("values", "rules"), [("434", []), ("4343", ["labels"]), ("42", ["labels"])])
def test_a_lost_card_changes_a_count_once_each_way(record, values, rules):
    record.label_changes += [LabelChange(120, "plain", "count", *pair) for pair in pairwise(values)]
    assert broken(record) == rules


def repair(record, behaviour="succeed", test="", open_in=(), **facts):
    """The other GPU's fault is shown at 402, and it is reset at 410. The soak takes it over at 450."""
    fault = Fault("repair-on-fault", "plain", signal="wedged", repair=RepairPlan(behaviour, test))
    times = {"shown": 402, "healed": 410, "mended": 450}
    record.injected_faults.append(InjectedFault(fault, 400, 460, gpu=WELL, **times | facts))
    record.repairs["uid"] = RepairSeen(402, "repair", WELL)
    record.resets.append(Reset(410, (WELL, SICK), frozenset(open_in)))


@pytest.mark.parametrize(
    ("behaviour", "key", "at", "rules"),
    [
        ("renumber", "gpu.intel.com/cards", 420, []),
        ("renumber", "gpu.intel.com/cards", 600, ["labels"]),
        ("renumber", "gpu.intel.com/tiles", 420, ["labels"]),
        ("succeed", "gpu.intel.com/cards", 420, ["labels"]),
    ],
)
def test_only_a_reset_that_renumbers_a_card_changes_the_list_of_cards(record, behaviour, key, at, rules):
    repair(record, behaviour)
    record.label_changes.append(LabelChange(at, "plain", key, "card0.card1", "card0.card40"))
    assert broken(record) == rules


def add_test(record, began, gpu=WELL, **facts):
    record.tests[f"run-{began}"] = CardTest("test-pod", frozenset([gpu]), began, began + 2, **facts)


@pytest.mark.parametrize(("process", "rules"), [("gpu-monitor", ["unheld"]), ("nv-fabricmanage", [])])
def test_no_process_may_have_a_card_open_at_its_reset(record, process, rules):
    repair(record, open_in=[process])
    assert broken(record) == rules


@pytest.mark.parametrize("gpu", [WELL, SICK])
@pytest.mark.parametrize(
    ("last_seen", "fate", "rules"),
    [
        (411, {"deleted": 405}, ["unheld"]),
        (409, {"deleted": 405}, []),
        (405, {}, ["unheld"]),  # its container will start again
        (405, {"runs_once": True}, []),
    ],
)
def test_no_pod_may_hold_any_card_that_a_reset_hits(record, gpu, last_seen, fate, rules):
    repair(record)
    run(record, gpu, 390, last_seen, **fate)
    assert broken(record) == rules


def test_a_test_pod_holds_its_card_too(record):
    repair(record)
    add_test(record, 409)
    assert broken(record) == ["unheld"]


@pytest.mark.parametrize(("second_repair", "rules"), [(415, []), (421, ["once"])])
def test_a_second_reset_needs_a_second_repair(record, second_repair, rules):
    repair(record)
    record.repairs["other"] = RepairSeen(second_repair, "other", WELL)
    record.resets.append(Reset(420, (WELL,), frozenset()))
    assert broken(record) == rules


def test_a_reset_needs_a_repair(record):
    record.resets.append(Reset(420, (WELL,), frozenset()))
    assert broken(record) == ["once"]


@pytest.mark.parametrize(("runs", "rules"), [([415], []), ([415, 420], ["once"])])
def test_a_test_pod_runs_once(record, runs, rules):
    repair(record)
    for began in runs:
        add_test(record, began)
    assert broken(record) == rules


@pytest.mark.parametrize(
    ("behaviour", "at", "fair"),
    [
        ("succeed", 405, False),
        ("succeed", 415, True),
        ("hang", 415, False),
        ("hang", 425, True),
        ("lose", 415, False),
        ("narrow", 415, False),
        ("relapse", 415, False),
        ("relapse", 455, True),
    ],
)
def test_a_card_is_offered_only_after_a_reset_that_left_it_well(record, behaviour, at, fair):
    repair(record, behaviour, released=420)
    record.offers.append(Offer(at, WELL, "its slice"))
    assert broken(record) == ([] if fair else ["checked"])


@pytest.mark.parametrize(("test", "fair"), [({"passed": 418}, True), ({"passed": 422}, False), ({}, False)])
def test_a_pod_gets_a_card_only_after_its_test_has_passed(record, test, fair):
    repair(record, test="passes")
    add_test(record, 415, **test)
    run(record, WELL, 420, 430)
    assert broken(record) == ([] if fair else ["checked"])


@pytest.mark.parametrize(("behaviour", "rules"), [("hang", ["checked"]), ("narrow", [])])
def test_a_linked_card_waits_only_for_the_reset_to_end(record, behaviour, rules):
    repair(record, behaviour, linked=(SICK,))
    record.offers.append(Offer(415, SICK, "its slice"))
    assert broken(record) == rules


def test_a_test_on_another_card_is_no_pass(record):
    repair(record, test="passes")
    add_test(record, 415, SICK, passed=418)
    record.offers.append(Offer(420, WELL, "its slice"))
    assert "checked" in broken(record)


def test_24_repairs_have_every_behaviour_and_every_kill():
    plans = [fault.repair for lane in repair_storm(1, 24).lanes for fault in lane if fault.repair]
    assert {plan.behaviour for plan in plans if not plan.kill} == set(BEHAVIOURS)
    assert {(plan.kill, plan.kill_at) for plan in plans if plan.kill} == set(KILLS)
    assert repair_storm(1, 24) == repair_storm(1, 24)


def test_a_seed_fixes_the_schedule():
    faults = [fault for lane in (*storm(1, 250).lanes, storm(1, 250).lasting) for fault in lane]
    assert (len(faults), {fault.kind for fault in faults}) == (250, set(KINDS))
    assert storm(1, 100) == storm(1, 100) != storm(4, 100)._replace(seed=1)
