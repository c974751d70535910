"""A dump of a live cluster: it gives the same answers, and has none of the tenants' secrets."""

import gzip
import json
import tarfile

from click.testing import CliRunner

from gpuherd.cli.main import gpuherd
from gpuherd.lab.image import IMAGE
from gpuherd.lab.process import wait_until
from gpuherd.snapshot.read import whole_cluster
from tests.cluster.conftest import only
from tests.support.cluster.tenant import WAIT, request
from tests.support.helpers import run

SECRET = "hunter2"
GPU = "intel/gpu-0000-03-00-0"


def ask(*arguments):
    """In this process, since starting Python would take most of the time."""
    done = CliRunner().invoke(gpuherd, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def pod_spec(claim, script=WAIT, **more):
    container = {
        "name": "main",
        "image": IMAGE,
        "command": ["sh", "-c", script, f"{SECRET}-argument"],
        "env": [{"name": "TOKEN", "value": f"{SECRET}-variable"}],
    }
    claims = [{"name": "gpu", "resourceClaimName": claim}] if claim else []
    return {"containers": [container], "resourceClaims": claims, **more}


def plant(lab, tenant):
    def create(api_version, kind, name, labels=None, **fields):
        notes = {"kubectl.kubernetes.io/last-applied-configuration": json.dumps({"was": f"{SECRET}-applied"})}
        metadata = {"name": name, "namespace": tenant.namespace, "annotations": notes, "labels": labels or {}}
        made = {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}
        lab.kubectl("create", "--filename=-", stdin=json.dumps(made))

    opaque = {"opaque": {"driver": "other.example.com", "parameters": {"key": f"{SECRET}-opaque"}}}
    tenant.claim("share", request(at="0000:03:00.0", memory="4Gi"))
    tenant.claim("huge", request(memory="900Gi"), config=[opaque])
    ours = {"gpuherd.io/chart": "true"}
    create("v1", "Secret", "token", ours, stringData={"token": SECRET})
    on_intel = {"kubernetes.io/hostname": "intel"}
    create("v1", "Pod", "runs", ours, spec=pod_spec("share", f"echo own log; {WAIT}", nodeSelector=on_intel))
    last_words = "echo $TOKEN | tee /dev/termination-log"
    create("v1", "Pod", "ended", spec=pod_spec(None, last_words, restartPolicy="Never"))
    create("v1", "Pod", "waits", spec=pod_spec("huge"))
    template = {
        "metadata": {"labels": {"app": "idle"}, "annotations": {"a": SECRET}},
        "spec": pod_spec("huge"),
    }
    selector = {"matchLabels": {"app": "idle"}}
    create("apps/v1", "Deployment", "idle", spec={"replicas": 0, "selector": selector, "template": template})
    tenant.wait_running("runs")
    wait_until("a pod to end", lambda: tenant.get("pod", "ended")["status"]["phase"] == "Succeeded")
    tenant.wait_event("waits", "FailedScheduling")


@only("gated")
def test_a_dump_answers_as_the_cluster_does_and_has_no_secret(lab, tenant, tmp_path):
    plant(lab, tenant)
    assert f"{SECRET}-variable" in json.dumps(tenant.get("pod", "ended")["status"])
    file, live, here = tmp_path / "dump.tar.gz", ("--kubeconfig", lab.kubeconfig), ("-n", tenant.namespace)
    done = run("dump", "--output-file", file, *live)
    tenant.kubectl("delete", "secret", "token")  # others in this lab would take it for the chart's
    assert (done.returncode, done.stderr) == (0, "")

    content = gzip.decompress(file.read_bytes())
    assert SECRET.encode() not in content
    with tarfile.open(file) as archive:
        assert not [name for name in archive.getnames() if "secret" in name]
        assert archive.extractfile(f"logs/{tenant.namespace}/runs/main.log").read() == b"own log\n"
        manifest = json.load(archive.extractfile("manifest.json"))
    assert manifest["featureGates"]["DRAConsumableCapacity"]

    questions = {
        ("why", "pod/waits", *here, "-o", "json"): "InsufficientCapacity",
        ("why", *here, "-o", "json"): "/waits",
        ("why", "pod/ended", *here, "-o", "json"): "has ended",
        ("why", "deployment/idle", *here, "-o", "json"): "InsufficientCapacity",
        ("get", "gpus", "-o", "json"): f"{tenant.namespace}/runs",
        ("get", "gpus", "-l", "kubernetes.io/hostname notin (amd),!none", *here): "/runs",
        ("describe", GPU): f"{tenant.namespace}/runs: 1 share, 4Gi",
        ("describe", "node", "intel", "-o", "json"): f"{tenant.namespace}/runs",
    }
    for question, expected in questions.items():
        offline = ask(*question, "-f", file)
        assert expected in offline
        assert offline == ask(*question, *live), question

    def outline(cluster):
        kinds = (cluster.nodes, cluster.herd_nodes, cluster.slices, cluster.claims, cluster.pods)
        specs = [one.spec for one in (*cluster.slices.values(), *cluster.claims.values())]
        return cluster.version, cluster.gates, cluster.list_errors, specs, [list(one) for one in kinds]

    dumped = whole_cluster([str(file)], None, None)
    assert outline(dumped) == outline(whole_cluster([], str(lab.kubeconfig), None))
