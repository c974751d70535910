"""What an administrator can see of the lab."""

import asyncio
import base64
import json
import ssl
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from gpuherd.accounting.client.read import read_gpus
from gpuherd.kube.credentials import Credentials, RestConfig
from gpuherd.lab.control_plane import wait_for_api_server
from gpuherd.lab.process import wait_until
from gpuherd.util.codec import to_builtins
from gpuherd.util.errors import HerdError
from tests.support.helpers import ROOT, run, run_json


def credentials(lab):
    ca, identity = (
        (lab.dir / "pki" / name).read_text() for name in (lab.authority.certificate.name, "admin.pem")
    )
    return Credentials(lambda: RestConfig(lab.server, ca=ca, certificate_and_key=identity))


def published(lab, node):
    slices = lab.get("resourceslices", f"--field-selector=spec.nodeName={node}")["items"]
    return {device["name"]: device for found in slices for device in found["spec"]["devices"]}


def offered(lab, node):
    return sorted(name for name in published(lab, node) if name.startswith("gpu-"))


def listed_gpus(lab, *flags):
    """Without flags, the command's work is done in this process, since waits poll it."""
    if flags:
        items = run_json("get", "gpus", "--kubeconfig", lab.kubeconfig, *flags)["items"]
    else:
        with ThreadPoolExecutor() as thread:  # the test may have an event loop running
            items = to_builtins(thread.submit(asyncio.run, read_gpus(credentials(lab))).result())
    return {(item["node"], item["name"]): item for item in items}


def findings(lab, *flags):
    """What `doctor` names, by code. Its exit code must agree.

    The note that the lab's usual nodes cannot limit memory is left out.
    """
    done = run("doctor", "--kubeconfig", lab.kubeconfig, "-o", "json", *flags)
    assert done.stdout, done.stderr
    listed = json.loads(done.stdout)["findings"]
    found = {
        one["code"]: one for one in listed if (one["code"], one["severity"]) != ("NoMemoryLimit", "note")
    }
    assert done.returncode == any(finding["severity"] == "error" for finding in found.values())
    return found


def wait_finding(lab, code, words=""):
    def check():
        found = findings(lab).get(code)
        return found and words in found["message"] and found

    return wait_until(f"doctor to name {code} with {words!r}", check)


def wait_healthy(lab):
    try:
        wait_until("doctor to find nothing", lambda: not findings(lab))
    except HerdError as error:
        raise AssertionError(findings(lab)) from error


def run_fix(lab, finding):
    """Do what `doctor` says, as a user would paste it."""
    lab.run(["env", f"--chdir={ROOT}", f"KUBECONFIG={lab.kubeconfig}", "sh", "-c", finding["fix"]])


def wait_condition(lab, target, type_, status, reason=None):
    def check():
        found = lab.get(target)
        current = found.get("status", {}).get("observedGeneration") == found["metadata"]["generation"]
        for entry in found["status"]["conditions"] if current else ():
            if (entry["type"], entry["status"], entry["reason"]) == (
                type_,
                status,
                reason or entry["reason"],
            ):
                return entry
        return None

    return wait_until(f"{target} to have {type_}={status}", check)


def patch(lab, target, *flags, **fields):
    lab.kubectl("patch", target, "--type=merge", f"--patch={json.dumps(fields)}", *flags)


def add_pool(lab, name, **spec):
    lab.apply(
        {"apiVersion": "gpuherd.io/v1alpha1", "kind": "GpuPool", "metadata": {"name": name}, "spec": spec}
    )


def set_pool(lab, **spec):
    patch(lab, "gpupool/default", spec=spec)
    wait_condition(lab, "gpupool/default", "Ready", "True")


class Audit:
    """The requests of one service account from now on, or from line `since`, as the API server logs them."""

    def __init__(self, lab, account, node="", since=None, namespace="gpuherd"):
        self._log = lab.audit_log
        self._start = len(self._lines()) if since is None else since
        self._user = f"system:serviceaccount:{namespace}:{account}"
        self._node = node

    def _lines(self):
        return self._log.read_text().split("\n")[:-1]  # the last one may be half written

    def requests(self, *, dry_runs=True):
        entries = (json.loads(line) for line in self._lines()[self._start :])
        return [
            (entry["verb"], entry.get("objectRef", {}).get("resource", entry["requestURI"]))
            for entry in entries
            if entry["user"]["username"] == self._user
            and entry["userAgent"].endswith(f"{self._node})")
            and (dry_runs or "dryRun=" not in entry["requestURI"])
            and entry["stage"] == ("ResponseStarted" if entry["verb"] == "watch" else "ResponseComplete")
        ]

    def writes(self):
        sent = (entry for entry in self.requests(dry_runs=False) if entry[0] not in ("get", "list", "watch"))
        return [entry for entry in sent if not entry[1].endswith("reviews")]


def wait_logged(process, words, since=0):
    wait_until(f"{process.name} to log {words!r}", lambda: words in process.log.read_text()[since:])


def expire_history(lab):
    """Compact etcd and restart the API server, so that no earlier resource version can be served."""
    command = json.loads((lab.dir / "processes/etcd.json").read_text())["command"]
    address = next(flag for flag in command if flag.startswith("--listen-client-urls")).partition("=")[2]
    tls = ssl.create_default_context(cafile=lab.authority.certificate)
    tls.load_cert_chain(lab.authority.issue("etcd-client"))

    def call(method, **body):
        with urllib.request.urlopen(
            f"{address}/v3/kv/{method}", json.dumps(body).encode(), context=tls
        ) as reply:
            return json.load(reply)

    api = lab.process("kube-apiserver")
    api.stop()
    call("compaction", revision=call("put", key=base64.b64encode(b"/tick").decode())["header"]["revision"])
    api.start_again()
    wait_for_api_server(lab)
