"""Reading a node's features, on simulated trees and on this machine."""

import gzip
import json
import os
import platform
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

import pytest

from gpuherd.apis.external.nfd import PREFIX
from gpuherd.apis.gpuherd.features import Features
from gpuherd.apis.gpuherd.label_settings import MasterSettings, WorkerSettings
from gpuherd.lab.gpu_models import FakeGpu
from gpuherd.labels.evaluation import evaluate
from gpuherd.labels.source_reports import keep_last_known
from gpuherd.labels.worker.features import cpu, cpuid
from gpuherd.labels.worker.features.collect import CUSTOM_RULES, FEATURE_FILES, collect
from gpuherd.labels.worker.features.reader import FeatureReader
from gpuherd.labels.worker.settings import read_settings
from gpuherd.util.errors import InputError
from tests.support.helpers import scan

NOW = datetime(2030, 1, 1, tzinfo=UTC)
XEON = """vendor_id\t: GenuineIntel
cpu family\t: 6
model\t\t: 143
model name\t: a simulated Xeon
flags\t\t: fpu cx8 cmov mmx fxsr sse sse2 pni ssse3 cx16 sse4_1 sse4_2 popcnt lahf_lm aes fma amx_bf16 cat_l3
"""
GRACE = """Features\t: fp asimd aes sve2 i8mm
CPU implementer\t: 0x41
CPU variant\t: 0x0
CPU part\t: 0xd4f
CPU revision\t: 0
"""


@pytest.fixture
def tree(machine):
    return machine.fs


def read(tree, now=NOW, **settings):
    return collect(tree.root, "n", read_settings(json.dumps(settings), WorkerSettings), now, expand=None)


def labels(tree, source, **settings):
    return read(tree, **settings).sources[source].labels


def pci(tree, address, code, vendor, **more):
    ids = {"class": code, "vendor": vendor, "device": "0x0001"}
    tree.write(
        f"sys/bus/pci/devices/{address}", **ids, subsystem_vendor="0x1", subsystem_device="0x2", **more
    )


def test_an_x86_processor(tree):
    tree.write("proc", cpuinfo=XEON)
    cpus = "sys/devices/system/cpu"
    tree.write(f"{cpus}/cpu0/topology", thread_siblings_list="0,1", physical_package_id=0)
    tree.write(f"{cpus}/cpuidle", current_driver="intel_idle")
    tree.write("sys/module/intel_idle/parameters", max_cstate=0)
    tree.write(f"{cpus}/intel_pstate", status="active", no_turbo=0)
    tree.write(f"{cpus}/cpufreq/policy0", scaling_governor="performance", affected_cpus=0)
    tree.write("sys/module/kvm_intel/parameters", tdx="Y")
    tree.write("sys/fs/cgroup", **{"misc.capacity": "tdx 31"})
    found = read(tree).sources["cpu"]
    flags = "AESNI AMXBF16 CMPXCHG8 FMA3 FXSR FXSROPT LAHF X86_64_V1 X86_64_V2 X87"
    assert found.labels == {f"cpu-cpuid.{flag}": "true" for flag in flags.split()} | {
        "cpu-model.vendor_id": "Intel",
        "cpu-model.family": "6",
        "cpu-model.id": "143",
        "cpu-model.hypervisor": "none",
        "cpu-hardware_multithreading": "true",
        "cpu-cstate.enabled": "false",
        "cpu-pstate.status": "active",
        "cpu-pstate.turbo": "true",
        "cpu-pstate.scaling_governor": "performance",
        "cpu-security.tdx.enabled": "true",
    }
    assert found.features.attributes["cpu.security"]["tdx.total_keys"] == "31"
    assert found.features.attributes["cpu.rdt"] == {"RDTL3CA": "true"}
    only = labels(tree, "cpu", sources={"cpu": {"cpuid": {"attributeWhitelist": ["SSE42"]}}})
    assert [key for key in only if "cpuid" in key] == ["cpu-cpuid.SSE42"]


def test_an_arm_processor(tree):
    tree.write("proc", cpuinfo=GRACE)
    found = labels(tree, "cpu")
    assert {key for key in found if "cpuid" in key} == {
        f"cpu-cpuid.{flag}" for flag in ("FP", "ASIMD", "AES", "SVE2", "I8MM")
    }
    assert found["cpu-model.vendor_id"] == "ARM"


def test_this_processor_has_what_the_kernel_says(tree):
    """The instruction CPUID against /proc/cpuinfo, which is read by other code."""
    tree.write("proc", cpuinfo=Path("/proc/cpuinfo").read_text().replace("model name", "other name"))
    asked, told = (set(cpu.read(FeatureReader(root)).flags["cpu.cpuid"]) for root in (Path("/"), tree.root))
    assert ("SSE2" if platform.machine() == "x86_64" else "ASIMD") in told
    by_the_kernel = {"IBPB", "STIBP", "SPEC_CTRL_SSBD", "HTT"}  # it derives these from other bits
    assert told - by_the_kernel <= asked


def test_the_kernels_flags_serve_where_cpuid_may_not_be_run(tree):
    """SELinux, for example, can forbid the executable memory that running the instruction needs."""
    tree.write("proc", cpuinfo=XEON)
    expected = read(tree).sources["cpu"]
    with (
        patch.object(cpu, "_is_this_processor", return_value=True),
        patch.object(cpuid, "native", side_effect=PermissionError(13, "Permission denied")),
    ):
        assert read(tree).sources["cpu"] == expected
    assert (expected.error, expected.labels["cpu-cpuid.AESNI"]) == ("", "true")


@pytest.mark.parametrize("release", ["7.2.12+deb14-amd64", "7.2.12+", "7.2.12~rc1", "7.2.12.el10.x86_64"])
def test_a_kernels_numbers_are_read_whatever_follows_them(tree, release):
    tree.write("proc/sys/kernel", osrelease=release)
    labels = read(tree).sources["kernel"].labels
    assert [labels[f"kernel-version.{part}"] for part in ("major", "minor", "revision")] == ["7", "2", "12"]


def test_the_kernel_and_the_system(tree):
    tree.write("proc/sys/kernel", osrelease="6.8.0-45+rt~1+")
    (tree.root / "proc/config.gz").write_bytes(
        gzip.compress(b'CONFIG_NO_HZ=y\nCONFIG_LSM="a,b"\n# CONFIG_X=y\n')
    )
    tree.write("proc", modules="ib_uverbs 1 0\nrdma_ucm 1 0", swaps="Filename\n/swap")
    tree.write("lib/modules/6.8.0-45+rt~1+", **{"modules.builtin": "kernel/drivers/vfio-pci.ko"})
    tree.write("sys/fs/selinux", enforce=1)
    tree.write("etc", **{"os-release": 'ID=ubuntu\nVERSION_ID="22.04"\nNAME="Ubuntu Linux"'})
    found = read(tree).sources
    assert found["kernel"].labels == {
        "kernel-version.full": "6.8.0-45_rt_1",
        "kernel-version.major": "6",
        "kernel-version.minor": "8",
        "kernel-version.revision": "0",
        "kernel-config.NO_HZ": "true",
        "kernel-selinux.enabled": "true",
    }
    assert found["kernel"].features.attributes["kernel.config"] == {"NO_HZ": "y", "LSM": "a,b"}
    assert found["kernel"].features.flags["kernel.enabledmodule"] == ("ib_uverbs", "rdma_ucm", "vfio-pci")
    release = {"ID": "ubuntu", "VERSION_ID": "22.04", "VERSION_ID.major": "22", "VERSION_ID.minor": "04"}
    assert found["system"].labels == {f"system-os_release.{key}": value for key, value in release.items()}
    assert found["memory"].labels == {"memory-swap": "true"}
    assert found["custom"].labels == {"rdma.available": "true"}


def test_devices(tree):
    pci(tree, "0000:01:00.0", "0x030200", "0x10de", sriov_totalvfs=0)
    pci(tree, "0000:02:00.0", "0x020700", "0x15b3")
    tree.write("sys/bus/usb/devices/1-1", bDeviceClass="00", idVendor="1a6e", idProduct="089a", serial="a b")
    tree.write("sys/bus/usb/devices/1-1/1-1:1.0", bInterfaceClass="fe")
    tree.write("sys/class/net/eth0/device", sriov_totalvfs=8, sriov_numvfs=0)
    tree.write("sys/block/nvme0n1/queue", rotational=0)
    tree.write("sys/bus/nd/devices/dax0.0", devtype="nd_dax")
    for node in ("node0", "node1"):
        tree.write(f"sys/devices/system/node/{node}", cpulist=0)
    assert {key for source in read(tree).sources.values() for key in source.labels} == {
        "pci-0302_10de.present",
        "pci-0302_10de.sriov.capable",
        "usb-fe_1a6e_089a.present",
        "network-sriov.capable",
        "storage-nonrotationaldisk",
        "memory-numa",
        "memory-nv.present",
        "memory-nv.dax",
        "rdma.capable",
        "pci-15b3.present",
    }
    chosen = {
        "pci": {"deviceClassWhitelist": ["02"], "deviceLabelFields": ["device", "vendor"]},
        "usb": {"deviceLabelFields": ["serial"]},
    }
    assert labels(tree, "pci", sources=chosen) == {"pci-15b3_0001.present": "true"}
    assert labels(tree, "usb", sources=chosen) == {"usb-a_b.present": "true"}


def test_pods_links_are_no_features(tree):
    tree.write("sys/class/net/bond0", mtu=9000)
    before = read(tree).sources["network"]
    for name in ("veth1a2b3c4d", "cali0123456789a", "lxc0123456789ab", "0123456789abcde"):
        tree.write(f"sys/class/net/{name}", mtu=1500)
    assert read(tree).sources["network"] == before
    assert before.features.instances["network.virtual"] == ({"name": "bond0", "mtu": "9000"},)


def test_choosing_sources_and_labels(tree):
    tree.write("proc", cpuinfo=GRACE)
    assert "cpu" not in read(tree, core={"featureSources": ["all", "-cpu"]}).sources
    unlabelled = read(tree, core={"labelSources": ["kernel"]}).sources["cpu"]
    assert (unlabelled.labels, "cpu.cpuid" in unlabelled.features) == ({}, True)
    assert labels(tree, "cpu", core={"labelWhiteList": "SVE"}) == {"cpu-cpuid.SVE2": "true"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"core": {"sleepInterval": "soon"}}, "sleepInterval 'soon'"),
        ({"core": {"featureSources": ["gpus"]}}, "'gpus' is none of the sources"),
        ({"core": {"labelWhiteList": "("}}, "labelWhiteList"),
        ({"sources": {"pci": {"deviceClasses": []}}}, "deviceClasses"),
    ],
)
def test_bad_settings(tree, settings, words):
    with pytest.raises(InputError, match=words):
        read(tree, **settings)


def test_custom_rules_in_their_short_forms(tree):
    pci(tree, "0000:01:00.0", "0x030200", "0x10de")
    tree.write("proc", modules="nvidia 1 0")
    tree.write(
        f"{CUSTOM_RULES}/team",
        rules="- name: a\n  labels: {a: x}\n"
        "  matchFeatures: [{feature: pci.device, matchExpressions: [vendor=10de]}]",
    )
    written = {"b": {"vendor": ["10de", "1002"], "class": None}, "c": {"vendor": 8086}}
    custom = [
        {
            "name": name,
            "labels": {name: "x"},
            "matchFeatures": [{"feature": "pci.device", "matchExpressions": one}],
        }
        for name, one in written.items()
    ]
    assert labels(tree, "custom", sources={"custom": custom}) == {"a": "x", "b": "x"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_feature_files(tree, encoding, line_end):
    lines = [
        "plain",
        " x.io/a=b=c ",
        "# +no-label",
        "hidden=1",
        "# +expiry-time=2030-01-01T01:00:00Z",
        "brief",
    ]
    tree.write(FEATURE_FILES, b="plain=later", **{".editor": "swap"})
    tree.local(f"{FEATURE_FILES}/a").write_bytes(line_end.join(lines).encode(encoding))
    found = read(tree)
    assert found.sources["local"].labels == {"plain": "later", "x.io/a": "b=c", "brief": "true"}
    assert found.sources["local"].features.attributes["local.feature"]["hidden"] == "1"
    assert found.expiry == NOW + timedelta(hours=1)
    assert "brief" not in labels(tree, "local", now=found.expiry)


def test_a_pipe_among_the_feature_files_is_not_read(tree):
    tree.write(FEATURE_FILES, a="one")
    os.mkfifo(tree.local(f"{FEATURE_FILES}/pipe"))
    assert labels(tree, "local") == {"one": "true"}


def test_a_source_that_fails_keeps_its_values_and_says_so(tree):
    pci(tree, "0000:01:00.0", "0x030200", "0x10de")
    before = read(tree).sources["pci"]
    tree.remove("sys/bus/pci/devices/0000:01:00.0/vendor")
    (tree.root / "sys/bus/pci/devices/0000:01:00.0/vendor").mkdir()  # so that reading it fails, for root too
    failed = read(tree).sources["pci"]
    after = keep_last_known("pci", failed, before)
    assert (after.labels, after.features) == (before.labels, before.features)
    assert "vendor" in after.error

    # With nothing known from before, the controller removes none of that source's labels.
    sources = {"pci": keep_last_known("pci", failed, None)}
    assert evaluate(sources, [], [], MasterSettings(), None).metadata.kept_labels == (f"{PREFIX}pci-",)

    tree.remove("sys/bus/pci")
    assert keep_last_known("pci", read(tree).sources["pci"], before).labels == before.labels
    assert not keep_last_known("pci", read(tree).sources["pci"], None).error  # some machines have no such bus


def test_a_card_that_is_taken_out_is_no_failure(tree):
    pci(tree, "0000:01:00.0", "0x030200", "0x10de")
    before = read(tree).sources["pci"]
    tree.remove("sys/bus/pci/devices/0000:01:00.0")
    after = keep_last_known("pci", read(tree).sources["pci"], before)
    assert (after.labels, after.features, after.error) == ({}, Features(instances={"pci.device": ()}), "")


def test_one_unreadable_device_does_not_freeze_its_source(tree):
    pci(tree, "0000:01:00.0", "0x030200", "0x10de")
    before = read(tree).sources["pci"]
    tree.local("sys/bus/pci/devices/0000:ff:00.0/vendor").mkdir(parents=True)
    pci(tree, "0000:02:00.0", "0x030000", "0x1002")
    after = keep_last_known("pci", read(tree).sources["pci"], before)
    assert after.error
    assert set(after.labels) == {"pci-0302_10de.present", "pci-0300_1002.present"}
    assert [one["vendor"] for one in after.features.instances["pci.device"]] == ["10de", "1002"]


def test_pods_functions_and_volumes_are_no_features(tree):
    tree.write("sys/class/net/eth0/device", sriov_totalvfs=8)
    tree.write("sys/block/sda/queue", rotational=1)
    before = read(tree).sources
    tree.write("sys/class/net/eth0v1/device/physfn", sriov_totalvfs=8)
    tree.write("sys/block/rbd0/queue", rotational=0)
    assert read(tree).sources == before


def test_a_custom_rule_needs_no_name_and_no_quotes(tree):
    tree.write(CUSTOM_RULES, rules="- labels: {fast: true, rack: 7}")
    assert labels(tree, "custom") == {"fast": "true", "rack": "7"}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_feature_file_may_have_any_systems_line_ends(tree, end):
    tree.write(FEATURE_FILES.lstrip("/"), mine=end.join(["# mine", "rack=4", "fast"]))
    assert labels(tree, "local") == {"rack": "4", "fast": "true"}


def test_a_custom_label_with_no_value_is_empty_and_not_lost(tree):
    tree.write(CUSTOM_RULES.lstrip("/"), mine="- labels:\n    flag:\n")
    assert labels(tree, "custom") == {"flag": ""}


def test_a_node_that_an_update_has_left_without_its_driver_and_folders(machine):
    """https://github.com/intel/intel-device-plugins-for-kubernetes/issues/1710"""
    machine.plug(FakeGpu("0000:00:02.0", "8086:9a49", None))
    machine.fs.write("sys/class/drm", version="drm 1.1.0 20060810")
    root = machine.fs.root
    assert not any((root / path).exists() for path in (FEATURE_FILES.lstrip("/"), "dev/dri/by-path"))
    _, (problem,) = scan(machine)
    assert "0000:00:02.0" in problem
    assert "has no driver bound" in problem
    found = collect(root, "n", WorkerSettings(), datetime.now(UTC), expand=None)
    assert (found.problems, found.sources["local"].error) == ([], "")
