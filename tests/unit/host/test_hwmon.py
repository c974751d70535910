"""Reading a card's sensors without keeping it awake."""

from itertools import pairwise

import pytest

from gpuherd.host.files import HostFiles
from gpuherd.host.hwmon import TemperatureReader
from gpuherd.lab.gpu_models import GIB, FakeGpu
from gpuherd.lab.sysfs import sysfs_folder
from tests.support.helpers import driver_of, scan

B580 = FakeGpu("0000:03:00.0", "8086:e20b", "xe", 12 * GIB)
FOLDER = sysfs_folder(B580)


def celsius(machine):
    (gpu,) = scan(machine)[0].values()
    return driver_of("intel").read_usage(HostFiles(machine.fs.root), gpu, {}, 0).sample.celsius


def test_a_cards_temperature_is_its_packages_and_not_a_memory_channels(machine):
    machine.plug(B580)
    machine.fs.remove(f"{FOLDER}/hwmon")
    machine.fs.write(f"{FOLDER}/hwmon/hwmon4", temp2_input=70_000, temp3_input=52_000, temp10_input=48_000)
    assert celsius(machine) == 70


@pytest.mark.parametrize(("control", "expected"), [("on", 41), ("auto", None)])
def test_sampling_leaves_an_unused_card_alone_if_it_could_suspend(machine, control, expected):
    machine.plug(B580)
    machine.fs.write(f"{FOLDER}/power", control=control, autosuspend_delay_ms=1000, runtime_status="active")
    assert celsius(machine) == expected


@pytest.mark.parametrize(("control", "delay"), [("auto", 1), ("auto", 5), ("auto", 10), ("on", 1)])
def test_polling_leaves_a_card_time_to_suspend(machine, control, delay):
    machine.plug(B580)
    machine.fs.write(f"{FOLDER}/power", control=control, autosuspend_delay_ms=1000 * delay)
    card, shown = HostFiles(machine.fs.local(FOLDER)), []
    reader = TemperatureReader(lambda: len(shown))
    for second in range(40):  # a read shows by the new temperature that it gets
        machine.fs.write(f"{FOLDER}/hwmon/hwmon0", temp1_input=1000 * second)
        shown.append(reader.read(card).sensors[0].celsius)
    reads = sorted(set(shown))
    (gap,) = {later - earlier for earlier, later in pairwise(reads)}
    assert gap == 1 if control == "on" else delay + 1 < gap <= delay + 3


def test_a_suspended_card_is_not_read(machine):
    machine.plug(B580)
    card, reader = HostFiles(machine.fs.local(FOLDER)), TemperatureReader()
    assert reader.read(card).sensors
    machine.fs.write(f"{FOLDER}/power", runtime_status="suspended")
    assert reader.read(card).sensors == ()
