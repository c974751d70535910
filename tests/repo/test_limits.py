"""The limits in docs/scripting.md: input past one is refused cheaply, and input just under it is read."""

import base64
import gzip
import json
import os
import tarfile
from concurrent.futures.process import BrokenProcessPool
from datetime import UTC, datetime
from functools import cache
from io import BytesIO

import pytest
import yaml

from gpuherd.apis.gpuherd.label_settings import WorkerSettings
from gpuherd.apis.k8s.core import Secret
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.apis.k8s.taints import TOLERATIONS_ANNOTATION
from gpuherd.eviction.tolerations import tolerations_from_annotation
from gpuherd.host.files import HostFiles
from gpuherd.kube.kubeconfig import load
from gpuherd.kubelet.device_checkpoint import FILE_NAME, read_checkpoint
from gpuherd.kubelet.proto import nri_pb2 as wire
from gpuherd.labels.worker.features.collect import CUSTOM_RULES, FEATURE_FILES, collect
from gpuherd.labels.worker.settings import read_settings
from gpuherd.migration.helm import read_release
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.snapshot.dumps import format
from gpuherd.snapshot.dumps.dump import PLURALS
from gpuherd.snapshot.label_selectors import parse_selector
from gpuherd.util.cpuset import parse_cpus
from gpuherd.util.documents import parse_documents
from gpuherd.util.errors import HerdError, InputError
from gpuherd.util.quantity import Quantity
from gpuherd.vendors.resources import GPU_RESOURCE
from tests.support.builders import fleets, profiles
from tests.support.fakes.nri_runtime import farewell, framed
from tests.support.helpers import GIB, asking, manifest, pod, run
from tests.support.resource_limits import capped, objects_in, posted

MIB = 2**20
NOW = datetime(2030, 1, 1, tzinfo=UTC)


def test_the_caps_hold():
    with pytest.raises(MemoryError):
        capped(bytearray, 2 * GIB)
    with pytest.raises(BrokenProcessPool):
        capped(sum, range(10**15), seconds=1)


def doubling(first, form):
    return "\n".join([f"l0: &l0 {first}", *(f"l{n + 1}: &l{n + 1} {form.format(n)}" for n in range(60))])


BOMBS = {
    "aliases": (lambda: doubling("[x]", "[*l{0}, *l{0}]"), "more than 500000 values"),
    "merges": (lambda: doubling("{a: b}", "{{<<: [*l{0}, *l{0}]}}"), "more than 500000 values"),
    "aliased text": (lambda: f"a: &a {'é' * 10**6}\nb: [{'*a, ' * 10**5}]", "more than 16777216 characters"),
    "a cycle": (lambda: "a: &a [*a, *a]", r"alias \*a does not follow"),
    "depth by aliases": (lambda: doubling("x", "[[*l{0}]]"), "more than 64 levels"),
    "depth": (lambda: "a: " + "[" * MIB, "nest(ed|ing depth)"),  # a newer libyaml has a limit too
    "JSON's depth": (lambda: '{"a":' * 10**5 + "1" + "}" * 10**5, "more than 64 levels"),
}
READERS = {
    "manifest": lambda path: capped(objects_in, path),
    "kubeconfig": lambda path: capped(load, [str(path)], ""),
    "settings": lambda path: capped(read_settings, str(path), WorkerSettings),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("bomb", BOMBS)
def test_a_small_file_cannot_grow_large(tmp_path, bomb, reader):
    make, cause = BOMBS[bomb]
    (path := tmp_path / "given").write_text(make())
    with pytest.raises(InputError, match=f"^{path}: .*{cause}"):
        READERS[reader](path)


@pytest.mark.parametrize("number", ["1" + ":59" * MIB, "9" * 3 * MIB, "0x" + "f" * 3 * MIB], ids=range(3))
def test_a_long_number_is_not_computed(number):
    assert capped(parse_documents, f"a: {number}".encode()) == [{"a": number}]


@pytest.mark.parametrize(
    ("reader", "start", "size", "cause"),
    [
        ("kubeconfig", "", 8 * GIB, "larger than 4 MiB"),
        ("settings", "", 8 * GIB, "larger than 4 MiB"),
        ("manifest", "{", GIB + 1, "larger than 1 GiB"),
        ("manifest", "kind:", 64 * MIB + 1, "larger than 64 MiB; save it with -o json"),
        ("manifest", '{"kind": "List", "items": [', 64 * MIB + 1, "JSON is malformed.*byte 27"),
    ],
)
def test_a_large_file_is_refused(tmp_path, reader, start, size, cause):
    (path := tmp_path / "given").write_text(start)
    os.truncate(path, size)
    with pytest.raises(InputError, match=cause):
        READERS[reader](path)


def test_a_command_that_runs_out_of_memory_says_so():
    done = capped(run, "why", "-f", "/dev/zero")
    assert (done.returncode, done.stderr) == (1, "error: out of memory\n")


def test_a_stream_with_no_end_is_refused():
    with pytest.raises(InputError, match="larger than 1 GiB"):
        capped(objects_in, "/dev/zero", gib=2)


def test_lists_within_lists_are_not_read_once_for_each(tmp_path):
    content = '{"kind": "List", "items": [' * 200 + json.dumps(manifest("p")) + "]}" * 200
    (path := tmp_path / "given").write_text(content)
    with pytest.raises(InputError, match="more than 64 levels"):
        capped(objects_in, path)


def just_under(limit, make):
    """What `make` gives for the largest count that fits, and that count. Its size must grow evenly."""
    step = len(make(2)) - len(make(1))
    content = make(count := (limit - len(make(1))) // step + 1)
    assert 0.99 * limit < len(content) <= limit
    return content, count


def test_a_kubeconfig_with_hundreds_of_clusters_is_read(tmp_path):
    certificate = base64.b64encode(b"c" * 4000).decode()

    def kubeconfig(count):
        names = [f"k{number:04}" for number in range(count)]
        clusters = [
            {"server": f"https://{one}.invalid", "certificate-authority-data": certificate} for one in names
        ]
        contexts = [{"name": one, "context": {"cluster": one}} for one in names]
        named = [{"name": name, "cluster": one} for name, one in zip(names, clusters, strict=True)]
        return yaml.dump({"clusters": named, "contexts": contexts}, Dumper=yaml.CSafeDumper)

    (path := tmp_path / "given").write_text(just_under(4 * MIB, kubeconfig)[0])
    assert capped(load, [str(path)], "k0700").server == "https://k0700.invalid"


@cache
def stored():
    """The objects of a few busy nodes, as a cluster has them."""
    objects = json.loads(json.dumps(fleets.simulated(4)))
    return [one | {"metadata": {"uid": "u"} | one["metadata"]} for one in objects]


@pytest.mark.long
def test_64_mib_of_kubectls_yaml_are_read(tmp_path):
    items = yaml.safe_dump(json.loads(json.dumps(stored())))
    content, count = just_under(
        64 * MIB, lambda count: "apiVersion: v1\nkind: List\nitems:\n" + items * count
    )
    (path := tmp_path / "given").write_text(content)
    assert capped(objects_in, path, gib=6, seconds=280) == count * len(stored())


@pytest.mark.long
def test_1_gib_of_kubectls_json_is_read(tmp_path):
    items = json.dumps({"items": stored()}, indent=4).partition("[")[2].rpartition("]")[0]
    count = (GIB - 100) // (len(items) + 1)
    with (path := tmp_path / "given").open("w") as file:
        file.writelines(
            ['{"apiVersion": "v1", "kind": "List", "items": [', *[items, ","] * (count - 1), items, "]}"]
        )
    assert capped(objects_in, path, gib=4, seconds=280) == count * len(stored())
    path.unlink()


def member(name, piece=b"", times=1, kind=tarfile.REGTYPE):
    """A file in a tar.gz. Parts that were compressed apart can be joined, so a bomb costs little to make."""
    header = tarfile.TarInfo(name)
    header.size, header.type = len(piece) * times, kind
    parts = (header.tobuf(), piece, bytes(-header.size % 512))
    start, middle, end = map(gzip.compress, parts)
    return start + middle * times + end


def dump(*members):
    first = json.dumps(
        {"format": 1, "gpuherdVersion": "", "time": NOW.isoformat(), "serverVersion": "1.34", "namespace": ""}
    )
    empty = (member(format.objects_file(plural)) for plural in PLURALS.values())
    return b"".join((member(format.MANIFEST, first.encode()), *empty, *members))


PODS = format.objects_file("pods")
DUMP_BOMBS = {
    "unpacks to more than 1 GiB": lambda: member("log", bytes(MIB), 2048),
    "unpacks to more": lambda: gzip.compress(bytes(MIB)) * 2048,
    "longer than 16 MiB": lambda: member(PODS, b" " * MIB, 1000),
    "more than 1000000 objects": lambda: member(PODS, b'{"metadata":{"name":""},"spec":{}}\n' * 10**4, 3000),
    "line 1: JSON is nested too deep": lambda: member(PODS, b'{"a":' * MIB),
    "more than 1000 files": lambda: member("log") * 10**5,
    "a header of more than 64 KiB": lambda: member("name", b"x" * MIB, 1000, tarfile.GNUTYPE_LONGNAME),
    "a header of more": lambda: member("pax", b"1" * MIB, 1000, tarfile.XHDTYPE),
}


@pytest.mark.parametrize("cause", DUMP_BOMBS)
def test_a_small_dump_cannot_grow_large(tmp_path, cause):
    (path := tmp_path / "given").write_bytes(dump(DUMP_BOMBS[cause]()))
    with pytest.raises(InputError, match=cause):
        capped(objects_in, path)


@pytest.mark.long
def test_a_dump_of_1_gib_and_nearly_a_million_objects_is_read(tmp_path):
    one = manifest("p", asking(memory="1Gi"), *(asking(f"helper-{number}", 0, cpu=1) for number in range(15)))
    lines = (json.dumps(one) + "\n").encode() * 1000
    times = (GIB - MIB) // len(lines)
    (path := tmp_path / "given").write_bytes(dump(member(PODS, lines, times)))
    assert 800_000 < capped(objects_in, path, gib=8, seconds=280) == times * 1000


def release(packed):
    return Secret(ObjectMeta("release"), data={"release": base64.b64encode(packed)})


def test_helms_record_may_unpack_to_64_mib():
    def packed(mib):
        return gzip.compress(b'{"name": "nfd", "manifest": "%s"}' % (b"x" * mib * MIB), 1)

    assert capped(read_release, release(packed(63))).name == "nfd"
    with pytest.raises(HerdError, match="more than 64 MiB"):
        capped(read_release, release(packed(64)))


def features(machine):
    return capped(collect, machine.fs.root, "n", WorkerSettings(), NOW, None)


def test_a_feature_file_may_have_64_kib(machine):
    content, count = just_under(65_535, lambda count: "".join(f"label-{n:04}=true\n" for n in range(count)))
    machine.fs.write(FEATURE_FILES.lstrip("/"), full=content, huge="lost=true")
    os.truncate(machine.fs.root / FEATURE_FILES.lstrip("/") / "huge", 8 * GIB)
    found = features(machine)
    assert len(found.sources["local"].labels) == count
    assert found.problems == [f"{FEATURE_FILES}/huge: it is left out, since it has more than 65536 bytes"]


def test_a_large_file_of_rules_is_refused_and_not_cut_short(machine):
    machine.fs.write(CUSTOM_RULES.lstrip("/"), rules="- labels: {a: b}\n#" + "-" * 4 * MIB)
    found = features(machine).sources["custom"]
    assert (found.labels, found.error) == ({}, f"{CUSTOM_RULES}/rules: larger than 4 MiB")


def test_a_kernels_configuration_may_unpack_to_4_mib(machine):
    machine.fs.write("proc/sys/kernel", osrelease="6.1.0")
    path, packed = machine.fs.root / "proc/config.gz", gzip.compress(b"CONFIG_NO_HZ=y\n" * (MIB // 15))
    path.write_bytes(packed * 4)
    assert "kernel-config.NO_HZ" in features(machine).sources["kernel"].labels
    path.write_bytes(packed * 4096)
    assert features(machine).sources["kernel"].error == "/proc/config.gz: larger than 4 MiB"


def test_of_a_file_in_sysfs_only_the_start_is_read(machine):
    machine.fs.write("sys", value="x" * 2 * MIB)
    os.truncate(machine.fs.root / "sys/value", 8 * GIB)
    assert capped(HostFiles(machine.fs.root).text, "/sys/value") == "x" * MIB


def test_a_checkpoint_that_is_nested_deeply_is_refused(tmp_path):
    (tmp_path / FILE_NAME).write_text('{"a":' * MIB)
    with pytest.raises(HerdError, match="nested too deep"):
        capped(read_checkpoint, tmp_path, GPU_RESOURCE)


def review(size):
    big = manifest("p", notes={"note": "x" * size})
    return BytesIO(json.dumps({"request": {"uid": "u", "object": big}}).encode())


@pytest.mark.parametrize(
    ("make", "encoding", "status"),
    [
        (lambda: review(16 * MIB - 1000), "identity", 200),
        (lambda: review(16 * MIB), "identity", 413),
        (lambda: BytesIO(gzip.compress(b" " * MIB) * 2048), "gzip", 413),
        (lambda: BytesIO(b'{"a":' * MIB), "identity", 400),
    ],
    ids=["under", "over", "gzip", "deep"],
)
def test_a_request_may_have_16_mib(make, encoding, status):
    assert capped(posted, make(), encoding)[0] == status


def test_a_pod_may_have_64_containers_with_gpus():
    def crowded(pairs):
        kinds = (True, False)  # each sidecar runs beside every init container after it
        starters = [asking(f"{lasts}-{n}", sidecar=lasts) for lasts in kinds for n in range(pairs)]
        return pod(asking(gpus=0), init=starters)

    assert len(capped(parse_gpu_request, crowded(32)).containers) == 64
    with pytest.raises(HerdError, match="more than 64 containers"):
        capped(parse_gpu_request, crowded(15_000))


def listing(mib):
    """A part of a runtime's list of its containers, of just under that size."""
    one = wire.Container(id="c", env=["A=" + "x" * 1000] * 32)
    return framed(
        "Synchronize", wire.SynchronizeRequest(containers=[one] * 32 * mib, more=True).SerializeToString()
    )


@pytest.mark.parametrize(
    ("mib", "times", "cause"),
    [
        (4, 16, "it has hung up"),
        (5, 1, "a message of more than 4 MiB"),
        (4, 1000, "list of more than 64 MiB"),
    ],
)
def test_a_runtime_may_list_64_mib_of_containers_in_parts_of_4(tmp_path, mib, times, cause):
    assert cause in capped(farewell, tmp_path, listing(mib), times)


LONG_TEXTS = {
    "is not a quantity": (Quantity, "1e" + "9" * MIB),
    "no machine has a CPU 999999999": (parse_cpus, "0-8191," * 10**5 + "0-999999999"),
    "is not like a=b": (parse_selector, "a=" + " " * 2**17 + "?"),
    "is not like": (parse_selector, "a in (" + " , " * 2**15),
    "longer than 4096 characters": (parse_gpu_request, pod(notes={"gas-allow": "," * 2**18})),
    "more than 8192 characters": (
        tolerations_from_annotation,
        pod(notes={TOLERATIONS_ANNOTATION: "[" * 2**18}),
    ),
    "larger than 32 KiB": (profiles.read, profiles.profile(snippet=" " * 2**18)),
    "more than 100 objects and lists": (profiles.read, profiles.profile(snippet="[" * 2**14)),
}


@pytest.mark.parametrize("cause", LONG_TEXTS)
def test_a_long_text_is_refused_at_once(cause):
    with pytest.raises((ValueError, HerdError), match=cause):
        capped(*LONG_TEXTS[cause], seconds=10)


def test_thousands_of_cpus_can_be_listed_one_by_one():
    halves = (",".join(map(str, range(first, 6000, 2))) for first in (0, 1))
    found = capped(
        profiles.read, profiles.profile(**dict(zip(("reserved", "isolated"), halves, strict=True)))
    )
    assert len(found.reserved) == len(found.isolated) == 3000
    assert len(capped(parse_cpus, "0-8191")) == 8192
