"""Changing a kubelet's settings: the checks before, the helper on the host, and the check after."""

import shlex
import subprocess

import pytest

from gpuherd.host.cpus import read_host_info
from gpuherd.host.files import HostFiles
from gpuherd.lab import cpus
from gpuherd.lab.process import wait_until
from gpuherd.profiles.agent.kubelet_process import KubeletProcess
from gpuherd.profiles.agent.kubelet_restart import KubeletConfigChange, KubeletRestarter, RestartOptions
from gpuherd.profiles.kernel import kernel_args, unmet_requirements
from gpuherd.profiles.kubelet_checks import (
    differences,
    merge_configs,
    outdated_checkpoints,
    overrides,
    validate_kubelet_config,
)
from gpuherd.profiles.kubelet_config import MANAGERS_OFF, drop_in
from tests.support.builders.profiles import SINGLE, profile, read
from tests.support.machines import two_sockets

CPU, MEMORY = "cpu_manager_state", "memory_manager_state"


def file(**written):
    return drop_in(read(profile(**written)))


@pytest.fixture
def host(machine):
    cpus.lay_out(machine.fs, two_sockets(2))
    machine.fs.write("proc", meminfo="MemTotal: 8388608 kB")
    return lambda: read_host_info(HostFiles(machine.fs.root))


@pytest.mark.parametrize(
    ("old", "new", "removed"),
    [
        ({}, file(), [CPU]),
        ({}, file(**SINGLE), [CPU, MEMORY]),
        ({}, file(dra="1"), []),
        (file(**SINGLE), file(**SINGLE, snippet={"maxPods": 9}), []),
        (file(**SINGLE), file(**SINGLE, reserved="2"), [CPU]),
        (file(**SINGLE), file(**SINGLE, snippet={"kubeReserved": {"memory": "1Gi"}}), [MEMORY]),
        (file(**SINGLE), file(**SINGLE, dra="1"), [CPU, MEMORY]),
        (file(snippet={"cpuManagerPolicyOptions": {"strict-cpu-reservation": "true"}}), file(), [CPU]),
        (file(dra="1"), file(dra="1", reserved="2"), []),
        (file(), {}, [CPU]),
    ],
)
def test_only_checkpoints_that_the_change_outdates_are_removed(old, new, removed):
    assert outdated_checkpoints(merge_configs(MANAGERS_OFF, {}, old), old, new) == removed


@pytest.mark.parametrize(
    ("own", "written", "words"),
    [
        ({}, {"isolated": "1-9"}, "its CPUs are 0-7, without the isolated 8-9"),
        ({}, {"snippet": {"kubeReserved": {"memory": "8Gi"}}}, "leaves pods less than 1Gi"),
        ({}, {"snippet": {"maxPods": 1}}, "room for only 1 pod"),
        ({}, {"snippet": {"podsPerCore": 1}}, "room for only 8 pods"),
        ({}, {"snippet": {"memoryManagerPolicy": "Static"}}, "reservedMemory has 0 of memory"),
        (
            {},
            SINGLE | {"snippet": {"reservedMemory": [{"numaNode": 2, "limits": {"memory": "1100Mi"}}]}},
            "node 2",
        ),
        ({"kubeReserved": {"hugepages-2Mi": "10Mi"}}, SINGLE, "0 of hugepages-2Mi"),
        ({"enforceNodeAllocatable": ["pods", "kube-reserved"]}, {}, "enforceNodeAllocatable"),
    ],
)
def test_settings_that_would_stop_the_kubelet(host, own, written, words):
    found = read(profile(**written))
    (mistake,) = validate_kubelet_config(merge_configs(own, {}, drop_in(found)), found.isolated, host())
    assert words in mistake


def test_a_distributions_reserved_cgroups_are_cleared(host):
    settings = merge_configs(
        {"kubeReservedCgroup": "/runtime", "systemReservedCgroup": "/system"}, {}, file(**SINGLE)
    )
    assert settings["kubeReservedCgroup"] is settings["systemReservedCgroup"] is None
    assert not list(validate_kubelet_config(settings, frozenset({1}), host()))


def test_flags():
    flags = ("--config-dir", "/etc/k", "--max-pods=9", "--cpu_manager_policy=none")
    assert KubeletProcess("", flags).config_dir == "/etc/k"
    (found,) = overrides(file(), flags, {})
    assert found.startswith("the kubelet's flag --cpu-manager-policy overrides cpuManagerPolicy; move it")


def test_the_kubelets_own_spelling_is_no_difference():
    wanted = {"a": "1m", "b": [{"numaNode": 0, "limits": {"memory": "1024Mi"}}], "c": None, "d": {"x": "1"}}
    shown = {"a": "1m0s", "b": [{"numaNode": 0, "limits": {"memory": "1Gi"}}], "d": {"x": "1", "own": "2"}}
    assert not differences(wanted, shown)
    assert differences(wanted, shown | {"a": "61s", "c": {"option": "true"}, "d": {}}) == ["a", "c", "d"]


def test_what_a_node_lacks(machine, host):
    pages = {"defaultHugepagesSize": "1G", "pages": [{"size": "1G", "count": 2, "node": 1}]}
    found = read(
        profile(isolated="1-3", cpu={"offlined": "7"}, hugepages=pages, realTimeKernel={"enabled": True})
    )
    args, *rest = unmet_requirements(found, host())
    assert "nohz_full=1-3" in args
    assert rest == [
        "huge pages: 2 of 1G on NUMA node 1, where it has 0",
        "the real-time kernel",
        "CPUs taken offline: 7",
    ]

    machine.fs.write("sys/devices/system/cpu", online="0-6")
    machine.fs.write("sys/kernel", realtime=1)
    machine.fs.write("sys/devices/system/node/node1/hugepages/hugepages-1048576kB", nr_hugepages=2)
    machine.fs.write(
        "proc", cmdline=" ".join(kernel_args(found, "intel", host().cpus)).replace("1-3", "1,2,3")
    )
    assert not list(unmet_requirements(found, host()))


class Helper:
    """change.sh, with a restart command that notes what a kubelet would find."""

    def __init__(self, folder, old="old", command="true", seconds=1):
        self.drop_in, self.starts = folder / "conf.d/99.conf", folder / "starts"
        self.checkpoints = [folder / CPU, folder / MEMORY]
        self.drop_in.parent.mkdir()
        for path in (*self.checkpoints, *[self.drop_in] * bool(old)):
            path.write_text(old)
        found, starts = shlex.quote(str(self.drop_in)), shlex.quote(str(self.starts))
        noting = f"echo $(cat {found} 2>/dev/null || echo none) >>{starts}; {command}"
        self.script = folder / "it's here/change.sh"
        self.files = KubeletRestarter(self.script.parent, folder, RestartOptions("kubelet", noting, seconds))
        self.files.begin(KubeletConfigChange(1, "id", str(self.drop_in), "new", ""), old, [CPU])

    def start(self, step="run"):
        return subprocess.Popen(["sh", self.script, step])

    @property
    def left(self):
        return {path.name: path.read_text() for path in self.drop_in.parent.iterdir()}


def test_a_confirmed_change_stays(tmp_path):
    helper = Helper(tmp_path, seconds=100)
    with helper.start():
        wait_until("the restart", lambda: helper.files.awaits_verdict)
        helper.files.decide("keep")
    assert (helper.files.outcome, helper.left, helper.starts.read_text()) == (
        "kept",
        {"99.conf": "new"},
        "new\n",
    )
    assert [path.exists() for path in helper.checkpoints] == [False, True]


@pytest.mark.parametrize("old", ["old", ""])
@pytest.mark.parametrize(("command", "words"), [("true", "within 1 s"), ("echo no; false", "restarted: no")])
def test_an_unconfirmed_change_is_undone(tmp_path, old, command, words):
    helper = Helper(tmp_path, old, command)
    helper.start().wait()
    helper.files.decide("keep")  # too late
    assert (helper.files.outcome, helper.left) == ("undone", {"99.conf": old} if old else {})
    assert helper.starts.read_text().split()[-1] == (old or "none")
    assert words in helper.files.reason
    assert not any(path.exists() for path in helper.checkpoints)  # either may be why the kubelet failed


@pytest.mark.parametrize("step", ["run", "boot"])
def test_a_helper_that_was_killed_is_finished_by_the_next(tmp_path, step):
    helper = Helper(tmp_path, seconds=3)
    with helper.start() as first:
        wait_until("the restart", lambda: helper.files.awaits_verdict, pause=0.02)
        first.kill()
    helper.checkpoints[0].write_text("of the new policy")
    helper.start(step).wait()
    assert (helper.files.outcome, helper.left) == ("undone", {"99.conf": "old"})
    assert not helper.checkpoints[0].exists()


@pytest.mark.parametrize("old", ["old", ""])
def test_checkpoints_go_at_boot_while_the_node_has_the_file(tmp_path, old):
    helper = Helper(tmp_path, old)
    helper.files.clear()
    helper.start("boot").wait()
    assert [path.exists() for path in helper.checkpoints] == [not old] * 2
