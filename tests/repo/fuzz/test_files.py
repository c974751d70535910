"""The files that people give to commands, from their bytes to the command's answer."""

import gzip
import io
import json
import tarfile

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from gpuherd.apis.gpuherd.label_settings import MasterSettings, WorkerSettings
from gpuherd.cli.profile import render
from gpuherd.diagnostics.map.nodes import mapped_nodes
from gpuherd.explain.explain import explain
from gpuherd.explain.targets import find
from gpuherd.kube.kubeconfig import load
from gpuherd.labels.client.preview import preview_labels
from gpuherd.labels.worker.settings import read_settings
from gpuherd.scheduler_sim.cluster import Scheduler
from gpuherd.scheduler_sim.simulator import Simulator
from gpuherd.snapshot.dumps.dump import PLURALS
from gpuherd.snapshot.dumps.format import MANIFEST, objects_file
from gpuherd.snapshot.files import read_files
from gpuherd.snapshot.read import whole_cluster
from gpuherd.snapshot.saved import FileSource
from gpuherd.snapshot.targets import Target
from gpuherd.util.codec import encode
from gpuherd.util.documents import normalize, parse_documents
from gpuherd.util.errors import HerdError, InputError
from tests.support.builders import dra, fleets
from tests.support.builders.labels import node_feature, rule, rules_object, term
from tests.support.builders.profiles import SINGLE, profile
from tests.support.fuzzing import bytes_near, json_near, on_files, outcome, spoiled_json, text_near

YAML = "a: &a {b: [1, 2.5, yes]}\nc:\n  <<: *a\n  d: 2026-01-01T00:00:00Z\n  e: |\n    text\n---\n- 0x1f\n"
YAML_WORDS = ("&a ", "*a", "? ", "<<: ", "- ", ": ", "---\n", "%YAML 1.1\n", "1:30", ".inf", "0b", "0o", "_")
YAML_WORDS += tuple(f"!!{tag} " for tag in ("int", "float", "bool", "timestamp", "binary", "set", "omap"))
FLEET = [
    fleets.device_class(),
    *fleets.served("a", fleets.gpu(0), fleets.gpu(1, **fleets.faulty("ECC"))),
    *fleets.holder("default/old", "a", "gpu-0", memory="12Gi"),
    *fleets.waiters("default/it", 1, memory="8Gi"),
]


@pytest.fixture
def save(tmp_path):
    def save(content, name="given"):
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return save


@given(text_near(YAML, words=YAML_WORDS).map(str.encode) | bytes_near(YAML.encode(), b'{"a": [1.5, "b"]}'))
@example(b"a: !!bool maybe")
@example(b"a: !!int ''")
@example(b"a: !!timestamp soon")
@example(b"a: !!set {b}")
@example(b"a: 0x" + b"f" * 5000)
@example(b'{"a": ' + b"9" * 5000 + b"}")
def test_a_document_holds_only_what_json_can(content):
    if (documents := outcome(ValueError, lambda: normalize(parse_documents(content)))) is not None:
        assert json.loads(json.dumps(documents)) == documents


def answers(file):
    """Those of `why`, `map` and `get gpus`, which all have to be printable."""
    cluster = whole_cluster([file], None, None)
    solver = Simulator(cluster.with_assumed_nodes(), Scheduler.of(cluster), dra.MEMORY)
    subject = find(Target.parse(["pod/it-0"]), "default", True, solver.cluster, [])
    answer = explain(subject, solver, every_device=True)
    encode(
        [
            answer,
            mapped_nodes(cluster, list(cluster.herd_nodes.values())),
            FileSource.with_herd_nodes([file]).gpus(),
        ]
    )
    return answer


@on_files
@given(spoiled_json(FLEET) | bytes_near(yaml.safe_dump_all(json.loads(json.dumps(FLEET))).encode()))
def test_saved_objects_get_an_answer_or_a_refusal(save, content):
    if answer := outcome(InputError, answers, save(content)):
        assert answer.verdict


def archive(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def dump_files(objects):
    manifest = {"format": 1, "gpuherdVersion": "0.1", "time": "2026-01-01T00:00:00Z"}
    return {MANIFEST: [manifest | {"serverVersion": "1.36.0", "namespace": "default"}]} | {
        objects_file(plural): [one for one in objects if one["kind"] == kind]
        for kind, plural in PLURALS.items()
    }


@st.composite
def dumps(draw):
    """With one line spoiled, since a change to the archive itself would only fail its checksum."""
    files = dump_files(FLEET)
    victim = draw(st.sampled_from([one for objects in files.values() for one in objects]))
    line = draw(spoiled_json(victim))
    return archive(
        {
            name: b"\n".join(line if one is victim else json.dumps(one).encode() for one in objects)
            for name, objects in files.items()
        }
    )


@on_files
@given(dumps())
def test_a_dump_gets_an_answer_or_a_refusal(save, content):
    if answer := outcome(HerdError, answers, save(gzip.compress(content, 1))):
        assert answer.verdict


@on_files
@given(st.sampled_from(b"0125LKSxg"), bytes_near(b"20 path=objects/a.b\n", b"22 GNU.sparse.map=0,9\n"))
@example(ord("x"), b"92233720368547758070 path=objects")
def test_no_kind_of_tar_header_gets_past_the_reader(save, kind, content):
    header = tarfile.TarInfo("odd")
    header.type, header.size = bytes([kind]), len(content)
    start = archive({MANIFEST: json.dumps(dump_files([])[MANIFEST][0]).encode()})[:1024]
    odd = header.tobuf() + content + bytes(-len(content) % 512)
    with pytest.raises(InputError, match=r"damaged|header"):
        read_files([save(start + odd + archive({objects_file("pods"): b""}))])


FEATURES = node_feature(
    "f",
    "a",
    labels={"own": "1"},
    features={
        "flags": {"cpu.cpuid": {"elements": {"AVX": {}}}},
        "attributes": {"kernel.version": {"elements": {"major": "6", "full": "6.1.0"}}},
        "instances": {"pci.device": {"elements": [{"attributes": {"vendor": "8086"}}]}},
    },
)
RULES = rules_object(
    "r",
    rule("new", term("kernel.version", major="GtLt 5 7"), term("cpu.cpuid", "InRegexp ^AV")),
    rule(
        "amounts",
        matchAny=[{"matchFeatures": [term("pci.device", vendor="In 8086")]}],
        extendedResources={"example.com/a": "@kernel.version.major", "example.com/b": "2Gi"},
        annotations={"note": "text"},
        taints=[{"key": "example.com/t", "value": "v", "effect": "NoSchedule"}],
    ),
)


@on_files
@given(json_near([FEATURES, RULES]))
def test_rules_give_only_labels_that_a_node_can_have(save, tmp_path, content):
    file, settings = save(content), MasterSettings(enable_taints=True)
    if found := outcome(InputError, preview_labels, tmp_path, [file], [file], None, settings):
        labels = found.evaluation.metadata.labels
        assert all(len(value) <= 63 and (key + value).isascii() for key, value in labels.items())
        assert encode([found.evaluation.metadata, found.problems])


PROFILE = profile(
    reserved="0-1",
    isolated="2-7",
    dra="false",
    hugepages={"defaultHugepagesSize": "1G", "pages": [{"size": "1G", "count": 4, "node": 0}]},
    additionalKernelArgs=["quiet"],
    workloadHints={"realTime": True},
    **SINGLE,
)
SNIPPET = {
    "systemReserved": {"memory": "1Gi"},
    "evictionHard": {"memory.available": "5%"},
    "reservedMemory": [{"numaNode": 0, "limits": {"memory": "1Gi"}}],
    "cpuManagerReconcilePeriod": "5s",
    "maxPods": 50,
}


@on_files
@given(
    json_near(PROFILE)
    | json_near(SNIPPET).map(lambda text: json.dumps(profile(snippet=text.decode(), **SINGLE)).encode())
)
def test_a_profile_is_rendered_or_refused(save, capsys, content):
    outcome(InputError, render.callback, save(content), None, False, None, "json")
    if printed := capsys.readouterr().out:
        assert json.loads(printed)["kubeletConfig"]["reservedSystemCPUs"]


WORKER = {
    "core": {"sleepInterval": "1m30s", "labelSources": ["all", "-usb"], "labelWhiteList": "^a"},
    "sources": {"pci": {"deviceLabelFields": ["vendor"]}, "custom": [rule("own", term("cpu.model"))]},
}


@on_files
@given(spoiled_json(WORKER))
@example(b'{"core": {"sleepInterval": 1' + b"0" * 400 + b"}}")
def test_settings_that_are_read_have_an_interval_that_can_be_slept(save, content):
    if found := outcome(InputError, read_settings, save(content), WorkerSettings):
        assert 1 <= (found.core.seconds or 1) < 2**63


KUBECONFIG = {
    "current-context": "c",
    "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u", "namespace": "team"}}],
    "clusters": [{"name": "k", "cluster": {"server": "https://k.invalid", "tls-server-name": "k"}}],
    "users": [{"name": "u", "user": {"token": "t"}}],
}


@on_files
@given(spoiled_json(KUBECONFIG))
def test_a_kubeconfig_gives_a_server_or_a_refusal(save, content):
    if access := outcome(InputError, load, [save(content)], ""):
        assert json.loads(encode(access))["server"].startswith("http")
