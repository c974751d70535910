"""The state machine, on a clock of our own."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuherd.apis.external.gpu_operator import pause_label
from gpuherd.apis.gpuherd.faults import CardRecord, CardRecords, ErrorCount, HealthReading, Sensor
from gpuherd.apis.gpuherd.gpu import Inventory
from gpuherd.apis.gpuherd.gpu_pool import PoolSettings
from gpuherd.apis.k8s.meta import Instant
from gpuherd.health.driver_binding import DriverBindingTracker
from gpuherd.health.registry import CardRegistry
from gpuherd.health.state_machine import CardHealth
from gpuherd.util.codec import decode, encode
from tests.support.helpers import gpu

START = datetime(2026, 1, 1, tzinfo=UTC)
WELL, UNREAD = HealthReading(complete=True), HealthReading()
HOT = HealthReading(sensors=(Sensor("its core", 101),), complete=True)
LOST = HealthReading(states={"lost": "gone"})


def event(signal):
    return HealthReading(events={signal: "it happened"})


def counted(signal, value):
    return HealthReading(counts={signal: ErrorCount(value, "errors")}, complete=True)


class Bench:
    def __init__(self, record=None, **settings):
        self.card, self.settings, self.seconds = (
            CardHealth(record or CardRecord()),
            PoolSettings(**settings),
            0.0,
        )

    @property
    def now(self):
        return Instant(START + timedelta(seconds=self.seconds), self.seconds)

    @property
    def fault(self):
        return self.card.record.fault

    def show(self, reading, seconds=1, source="sysfs", sources=("sysfs",)):
        for _ in range(seconds):
            self.seconds += 1
            self.card.observe(source, reading, self.settings, self.now)
            self.card.recover(sources, self.settings, self.now)
        return self.fault

    def seconds_to_recover(self, limit=1000):
        return next((second for second in range(limit) if not self.show(WELL)), None)

    def restart(self):
        self.card = CardHealth(decode(encode(self.card.record), CardRecord))


@pytest.mark.parametrize("xid", [13, 31, 43, 45, 68, 70, 109, 63, 94])
def test_what_an_application_can_cause_is_never_a_fault(xid):
    assert Bench().show(event(f"xid-{xid}"), 1000) is None


def test_a_fatal_event_acts_at_once_and_stays_until_it_is_cleared():
    bench = Bench()
    assert (bench.show(event("xid-79")).kind, bench.fault.latched) == ("xid-79", True)
    assert bench.seconds_to_recover() is None
    bench.card.clear(bench.settings, bench.now)
    assert bench.fault is None


def test_a_fatal_event_ends_once_the_driver_has_asked_for_a_reset_and_no_longer_does():
    bench = Bench()
    since = bench.show(event("xid-119")).since
    fault = bench.show(HealthReading(states={"recovery-action": "a reset"}, complete=True), 500)
    assert (fault.kind, fault.since, fault.latched) == ("xid-119", since, False)
    assert bench.show(UNREAD, 500) == fault  # a failed query keeps the taint
    assert bench.seconds_to_recover() == 60


@pytest.mark.parametrize("state", ["lost", "driver-lost"])
def test_unbinding_or_rescanning_a_card_does_not_unlatch_its_fault(state):
    bench = Bench()
    bench.show(event("xid-48"))
    assert bench.show(HealthReading(states={state: "for a moment"})).latched


def test_an_applications_xids_do_not_hold_up_a_recovery():
    bench = Bench()
    bench.show(HOT, 5)
    for _ in range(3):
        bench.show(WELL, 30)
        bench.show(event("xid-13"), source="events")
    assert bench.fault is None


def test_a_source_that_is_no_longer_read_does_not_bring_a_cleared_fault_back():
    bench = Bench()
    bench.show(HealthReading(states={"remap-pending": "it needs a reset"}), source="nvml")
    bench.card.ignore("nvml")
    bench.card.clear(bench.settings, bench.now)
    assert bench.fault is None


def test_a_transient_signal_needs_several_samples_within_minutes():
    bench = Bench()
    assert bench.show(HOT, 4) is None
    bench.show(WELL, 300)
    assert bench.show(HOT, 4) is None
    assert bench.show(HOT).kind == "temperature"


def test_a_burst_of_events_is_one_sample():
    bench = Bench()
    for _ in range(100):
        bench.card.observe("nvml", event("xid-61"), bench.settings, bench.now)
    assert bench.fault is None
    assert bench.show(event("xid-61"), 4).kind == "xid-61"


def test_the_quiet_time_doubles_with_each_relapse_and_then_it_latches_across_restarts():
    bench, times = Bench(), []
    for _ in range(4):
        bench.show(HOT, 5)
        bench.restart()
        times.append(bench.seconds_to_recover())
        bench.restart()
    assert (times, bench.fault.latched) == ([60, 120, 240, None], True)


def test_a_mended_card_says_when_it_will_be_back_and_keeps_to_that_time():
    bench = Bench(fault_quiet_seconds=60)
    bench.show(LOST)
    assert bench.card.recovers_at is None
    bench.show(WELL)
    announced = bench.card.recovers_at
    bench.show(WELL, 30)
    assert bench.card.recovers_at == announced  # each change would be a write
    bench.seconds_to_recover()
    assert (bench.now.wall, bench.card.recovers_at) == (announced, None)


def test_a_card_that_relapses_is_no_longer_recovering():
    bench = Bench()
    for reading in (LOST, WELL, LOST):
        bench.show(reading)
    assert bench.card.recovers_at is None


def test_relapses_are_forgotten_after_a_day():
    bench = Bench()
    for _ in range(5):
        bench.show(HOT, 5)
        assert bench.seconds_to_recover() == 60
        bench.seconds += 24 * 3600


@given(st.lists(st.tuples(st.integers(5, 30), st.integers(1, 59)), min_size=20, max_size=20))
def test_twenty_flaps_are_one_fault(flaps):
    bench = Bench()
    faults = {
        bench.show(reading, seconds)
        for flap in flaps
        for reading, seconds in zip((HOT, WELL), flap, strict=True)
    }
    assert len(faults) == 1


def test_a_fatal_signal_takes_over_a_transient_fault_and_keeps_its_time():
    bench = Bench()
    since = bench.show(HOT, 5).since
    fault = bench.show(event("xid-48"))
    assert (fault.kind, fault.since, fault.latched) == ("xid-48", since, True)


def test_time_without_readings_is_not_quiet_and_every_source_must_agree():
    bench = Bench()
    bench.show(LOST)
    bench.show(WELL, 50)
    bench.seconds += 3600
    assert bench.show(WELL, 50)
    assert bench.show(WELL, 500, sources=("sysfs", "nvml"))


def test_a_count_is_acted_on_once_even_across_a_restart():
    bench = Bench()
    assert bench.show(counted("ecc-uncorrected", 2))  # from before start-up
    bench.card.clear(bench.settings, bench.now)
    bench.restart()
    assert bench.show(counted("ecc-uncorrected", 2), 10) is None
    assert bench.show(counted("ecc-uncorrected", 1))  # it was reset, and has counted again


def test_a_noisy_count_changes_nothing_that_is_stored():
    bench = Bench()
    for value in range(100):
        bench.show(counted("pcie-correctable", value))
    assert bench.card.record == CardRecord()


def test_clearing_what_the_hardware_still_shows_leaves_no_gap():
    bench = Bench()
    first = bench.show(LOST)
    bench.card.clear(bench.settings, bench.now)
    assert (bench.fault.kind, bench.fault.since > first.since) == ("lost", True)


def test_users_can_sort_signals_otherwise():
    table = {"xid-13": "Fatal", "xid-79": "Ignore", "xid": "Fatal", "temperature": "Ignore"}
    outcomes = [
        bool(Bench(fault_signals=table).show(one, 9))
        for one in (*map(event, ("xid-13", "xid-79", "xid-61", "xid-31")), HOT)
    ]
    assert outcomes == [True, False, True, False, False]


@pytest.mark.parametrize(
    ("celsius", "own", "pools", "faulty"),
    [
        (90, 89, None, True),
        (89, 89, None, False),
        (99, 0, None, False),
        (101, 2**32 - 2, None, True),
        (81, 89, 80, True),
    ],
)
def test_temperature_limits(celsius, own, pools, faulty):
    reading = HealthReading(sensors=(Sensor("its core", celsius, own),))
    assert bool(Bench(max_temperature=pools).show(reading, 5)) == faulty


def known(cards, *gpus):
    """Which of the GPUs' buses have a fault."""
    cards.identify(Inventory(gpus, on_bus=frozenset(one.pci_address for one in gpus)))
    return sorted(int(address[5:7]) for address, card in cards.by_address.items() if card.record.fault)


def one_faulty(*gpus):
    cards, bench = CardRegistry(CardRecords(adopted=True)), Bench()
    known(cards, *gpus)
    bench.card = cards.by_address[gpus[0].card]
    bench.show(event("wedged"))
    return CardRegistry(decode(encode(cards.records), CardRecords))


def test_a_fault_follows_its_serial_and_a_new_card_starts_clean():
    cards = one_faulty(gpu(3, serial="a"), gpu(4, serial="b"))
    assert known(cards, gpu(3, serial="b"), gpu(4, serial="a")) == [4]
    assert known(cards, gpu(3, serial="b"), gpu(4, serial="c")) == []
    assert known(cards, gpu(3, serial="b"), gpu(5, serial="a")) == [5]
    assert known(cards, gpu(3, serial="b"), gpu(6, serial="a")) == [6]
    assert len(cards.by_address) == 4  # the slots that it has left can be found empty


def test_without_a_serial_of_its_own_a_card_is_known_by_its_slot_and_model():
    assert known(one_faulty(gpu(3)), gpu(3)) == [3]
    assert known(one_faulty(gpu(3)), gpu(3, pci_id="8086:0bda")) == []
    assert known(one_faulty(gpu(3, serial="a")), gpu(3)) == [3]  # it could not be read this time
    twins = gpu(3, serial="0"), gpu(4, serial="0")
    assert known(one_faulty(*twins), *twins) == [3]
    cards = one_faulty(twins[0])  # it was bound before its twin, and then drops out
    assert known(cards, *twins) == known(cards, twins[1]) == [3]


def test_a_fault_stays_with_a_card_that_is_divided_or_unseen():
    assert known(one_faulty(gpu(3, serial="a"))) == [3]
    function = gpu(7, physical_function="0000:03:00.0", pci_id="8086:ffff")
    assert known(one_faulty(gpu(3, serial="a")), function) == [3]


def driver_lost_after(steps, loaded=("xe",), planned=False):
    """`steps` has, for so many seconds, the drivers of two cards. When is the first one's lost?"""
    bindings, now = DriverBindingTracker(), 0
    for seconds, *drivers in steps:
        for _ in range(seconds):
            now += 1
            first, _ = (
                bindings.lost(card, driver, loaded, planned, now)
                for card, driver in zip("ab", drivers, strict=True)
            )
            if first:
                return now
    return None


def test_which_missing_drivers_are_faults():
    up, one_off = (10, "xe", "xe"), (1000, None, "xe")
    assert driver_lost_after([up, one_off]) == 26
    assert driver_lost_after([one_off]) is None  # the wait at boot
    assert driver_lost_after([up, one_off], planned=True) is None
    assert driver_lost_after([up, (1000, "vfio-pci", "xe")]) is None
    reload = [up, (10, None, "xe"), (300, None, None), (10, None, "xe"), up]
    assert driver_lost_after(reload, loaded=()) is None
    assert driver_lost_after([up, (1000, None, None)], loaded=()) == 611


def test_a_module_that_has_just_been_loaded_gets_time_to_bind():
    bindings = DriverBindingTracker()
    looks = [
        (0, "xe", ()),
        (1, None, ()),
        (100, None, ()),
        (101, None, ("xe",)),
        (115, None, ("xe",)),
        (116, None, ("xe",)),
    ]
    assert [now for now, bound, loaded in looks if bindings.lost("a", bound, loaded, False, now)] == [116]


def test_nvidias_pause_labels():
    prefix = "nvidia.com/gpu.deploy."
    assert not pause_label({f"{prefix}client": "true", f"{prefix}dcgm": "false", "other": "paused-for-lunch"})
    assert (
        pause_label({f"{prefix}client": "paused-for-mig-change"}) == f"{prefix}client=paused-for-mig-change"
    )
    assert not pause_label({f"{prefix}device-plugin": "true", f"{prefix}nvsm": "paused-for-mig-change"})
    assert pause_label({f"{prefix}device-plugin": "false", f"{prefix}dcgm": "paused-for-mig-change"})
    assert pause_label({f"{prefix}device-plugin": "mine_paused-for-driver-upgrade"})
