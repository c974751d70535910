"""`gpuherd why -f`, with no cluster."""

import json
import os

import jsonpatch
import pytest
import yaml

from gpuherd.explain.client.why import WhyOptions, answer
from gpuherd.snapshot.files import read_files
from gpuherd.snapshot.targets import Target
from gpuherd.util.errors import InputError
from tests.support.builders import dra
from tests.support.helpers import run

SLICE = dra.resource_slice("a", dra.device("d0"), dra.device("d1"))
CLAIM = dra.resource_claim("gpu", dra.request(count=3))
OBJECTS = [dra.device_class(), SLICE, CLAIM, dra.user("it", "gpu")]
LIST = {"apiVersion": "v1", "kind": "List", "items": OBJECTS}
NO_CLUSTER = os.environ | {"KUBECONFIG": "/no/such/file"}


def why(tmp_path, content, target=None, **more):
    (path := tmp_path / "saved").write_bytes(content if isinstance(content, bytes) else content.encode())
    return answer(WhyOptions(target and Target.parse([target]), (str(path),), live=False, **more))


def flat(one, version):
    """As v1beta1 and v1alpha3 have it."""
    one = json.loads(json.dumps(one)) | {"apiVersion": f"resource.k8s.io/{version}"}
    if one["kind"] == "ResourceSlice":
        for device in one["spec"]["devices"]:
            sizes = device.pop("capacity")
            sizes = sizes if version == "v1beta1" else {name: size["value"] for name, size in sizes.items()}
            device["basic"] = {"attributes": device.pop("attributes"), "capacity": sizes}
    elif one["kind"] == "ResourceClaim":
        for request in one["spec"]["devices"]["requests"]:
            request |= request.pop("exactly")
    return one


def typed_list(one):
    item = {key: value for key, value in one.items() if key not in ("apiVersion", "kind")}
    return json.dumps({"kind": one["kind"] + "List", "apiVersion": one["apiVersion"], "items": [item]})


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(LIST, indent=4),
        "\ufeff" + json.dumps(LIST),
        json.dumps(LIST).encode("utf-16"),
        json.dumps(OBJECTS),
        "\n".join(map(typed_list, OBJECTS)),
        yaml.safe_dump(LIST),
        "\ufeff---\r\n# nothing\r\n---\r\n" + yaml.safe_dump_all(OBJECTS).replace("\n", "\r\n"),
        yaml.safe_dump_all([*OBJECTS, dra.thing("Node", "n", "other.io/v1", spec=3)]).replace(
            "metadata:", "status: null\nmetadata:\n  creationTimestamp: 2026-01-01T00:00:00Z\n  labels:"
        ),
        *(
            json.dumps([*(flat(one, version) for one in OBJECTS[:3]), OBJECTS[3]])
            for version in ("v1beta1", "v1alpha3")
        ),
        json.dumps(LIST).replace(dra.V1, "resource.k8s.io/v1beta2"),
    ],
    ids=range(11),
)
def test_a_file_reads_alike_however_it_was_saved(tmp_path, content):
    assert why(tmp_path, content) == why(tmp_path, json.dumps(LIST), "pod/it")


@pytest.mark.parametrize("kind", ["Deployment", "CronJob", "PyTorchJob"])
def test_a_workload_stands_for_its_pods(tmp_path, kind):
    template = {"template": {"metadata": {"creationTimestamp": None}, "spec": OBJECTS[3]["spec"]}}
    spec = {
        "Deployment": template,
        "CronJob": {"jobTemplate": {"spec": template}},
        "PyTorchJob": {
            "replicas": {"Master": {"template": {"spec": {"containers": []}}}, "Worker": template}
        },
    }[kind]
    content = json.dumps([*OBJECTS[:3], dra.thing(kind, "train", "example.com/v1", spec=spec)])
    for target in (None, f"{kind.lower()}s/train"):
        assert why(tmp_path, content, target).verdict.startswith(f"A pod of {kind} default/train cannot be")

    workload = dra.thing(kind, "train", "example.com/v1", spec=spec)
    misnamed = json.dumps([*OBJECTS[:2], dra.resource_claim("gpus"), workload])
    ((change,),) = (fix.changes for fix in why(tmp_path, misnamed).fixes)
    assert (change.kind, change.name) == (kind, "train")
    assert '"resourceClaimName": "gpus"' in json.dumps(jsonpatch.apply_patch(workload, list(change.patch)))


def claim_with(**exactly):
    return json.dumps([*OBJECTS[:2], dra.resource_claim("gpu", dra.request(**exactly)), OBJECTS[3]])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "saved: there is no object in it"),
        ("a: [", "saved: line 2"),
        ("just words", "not a Kubernetes object"),
        (b"\xff\x00\xfe\x01\x02", "saved: "),
        ("[" * 100_000, "nest"),
        ('{"kind": "List", "items": ' + "[" * 100_000, "nest"),
        (
            claim_with(count="two"),
            "ResourceClaim gpu: spec.devices.requests[0].exactly.count: Expected `int`",
        ),
        (claim_with(count=-1), "exactly.count: it must be positive"),
        (claim_with(memory="8GB"), "'8GB' is not a quantity"),
        (json.dumps(flat(CLAIM, "v1")), "requests[0].deviceClassName: it does not belong here"),
        (claim_with(selector=[]), "exactly.selector: there is no such field, but there is selectors"),
        (json.dumps(CLAIM | {"kind": "ResourceClaimTemplate"}), "spec.devices: it does not belong here"),
        (json.dumps(dra.resource_claim("gpu", {"name": "a"})), "it needs either exactly or firstAvailable"),
        (json.dumps(SLICE | {"kind": "Resourceslice"}), "there is ResourceSlice"),
        (json.dumps(dra.user("it", resources={"limits": {"a.io/gpu": 0.5}})), "a.io/gpu of container main"),
        (yaml.safe_dump_all([SLICE, {"a": 1}]), "saved: document 2: "),
        (
            claim_with(selectors=dra.cel("device.driver = 1")),
            "saved: ResourceClaim default/gpu: spec.devices.requests[0].exactly.selectors[0].cel.expression",
        ),
        (json.dumps([*OBJECTS, dra.user("other", "gpu")]), "name one of pod/it, pod/other"),
    ],
    ids=range(18),
)
def test_bad_input_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(InputError) as refusal:
        why(tmp_path, content)
    assert cause in str(refusal.value)


def test_a_pod_is_found_in_its_files_namespace_unless_another_is_named(tmp_path):
    content = json.dumps(LIST).replace('"metadata": {', '"metadata": {"namespace": "ml", ')
    assert why(tmp_path, content, "it").subject == "Pod ml/it"
    with pytest.raises(InputError, match="not in namespace web, but in ml"):
        why(tmp_path, content, "it", namespace="web")


def test_the_command_exits_0_with_an_answer_and_keeps_its_promised_keys(tmp_path):
    (tmp_path / "cluster.json").write_text(json.dumps(OBJECTS[:2]))
    manifests = yaml.safe_dump_all(OBJECTS[2:])
    done = run("why", "pod", "it", "-f", tmp_path, "-f", "-", "-ojson", input=manifests, env=NO_CLUSTER)
    printed = json.loads(done.stdout)
    assert (done.returncode, printed["schedulable"], printed["nodes"]) == (0, False, [])
    assert printed["reasons"][0].items() >= {"code": "TooFewDevices", "count": 1}.items()
    assert printed["fixes"][0]["message"].startswith("Ask for 2 devices")


def test_the_text_fits_one_screen_and_keeps_control_characters_out():
    taints = [[{"key": f"example.com/t{n}\x1b[2J", "effect": "NoSchedule"}] for n in range(40)]
    many = dra.resource_slice("a", *(dra.device(f"d{n}", taints=one) for n, one in enumerate(taints)))
    content = json.dumps([OBJECTS[0], many, *OBJECTS[2:]])
    short, whole = (run("why", "-f-", *more, input=content).stdout for more in ([], ["--devices"]))
    assert len(short.splitlines()) <= 24
    assert "-36  for other reasons" in short
    assert "\x1b" not in short + whole
    assert sum(line.split()[:3:2] == ["gpu", "Tainted"] for line in whole.splitlines()) == 40


def test_a_claim_of_v1alpha2_is_refused_with_its_name(tmp_path):
    old = dra.thing("ResourceClaim", "old", "resource.k8s.io/v1alpha2", spec={"resourceClassName": "gpu"})
    with pytest.raises(InputError, match=r"ResourceClaim old: it is written for resource\.k8s\.io/v1alpha2"):
        why(tmp_path, json.dumps(old))


def test_every_published_object_is_understood(samples):
    """Each claim gets a verdict against a cluster that has every class."""
    seen = 0
    for path in sorted(samples.glob("dra/*/*.yaml")):
        documents = [one for one in yaml.safe_load_all(path.read_text()) if one]
        documents = [item for one in documents for item in one.get("items", [one])]
        if any(one["apiVersion"].endswith("v1alpha2") for one in documents):
            with pytest.raises(InputError, match="v1alpha2, which Kubernetes has not served"):
                read_files([str(path)])
            seen += len(documents)
            continue
        _, filed = read_files([str(path)])
        assert [(one.kind, one.found.name) for one in filed] == [
            (one["kind"], one["metadata"]["name"]) for one in documents
        ]
        for document, (_, kind, found) in zip(documents, filed, strict=True):
            seen += 1
            if kind.startswith("ResourceClaim"):
                requests = (found.spec if kind == "ResourceClaim" else found.spec.spec).devices.requests
                names = {one.device_class_name for request in requests for one in request.alternatives}
                document["metadata"].pop("namespace", None)
                objects = [SLICE, *(dra.device_class(name, "true") for name in names), document]
                said = dra.ask(objects, f"{kind}/{found.name}")
                assert said.schedulable is not None
                assert said.cause != ("InvalidRequest",)
                assert said.funnels or not requests
    assert seen > 70
