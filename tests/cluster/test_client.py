"""Credentials and retries, against a real API server."""

import asyncio
import json
import sys
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from gpuherd.kube.client import Client, Selection
from gpuherd.kube.credentials import Credentials
from gpuherd.kube.errors import ApiError, UnreachableError
from gpuherd.model.core import Lease, LeaseSpec, Node
from gpuherd.model.meta import ObjectMeta
from tests.cluster.relay import eventually
from tests.cluster.views import Audit


def client_with(lab, folder, user):
    config = yaml.safe_load(lab.kubeconfig.read_text())
    config["users"][0]["user"] = user
    (folder / "kubeconfig").write_text(yaml.safe_dump(config))
    return Client(Credentials.find(str(folder / "kubeconfig")), "test")


def plugin(folder):
    """An exec plugin that prints the file `answer`, and counts its runs in `runs`."""
    script = f"print(open({str(folder / 'answer')!r}).read()); open({str(folder / 'runs')!r}, 'a').write('x')"
    return {
        "exec": {
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": sys.executable,
            "args": ["-c", script],
        }
    }


def answer(folder, **status):
    credential = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}
    (folder / "answer").write_text(json.dumps(credential))


async def test_a_rotated_token_is_used_at_once(control_plane, tmp_path):
    token = tmp_path / "token"
    token.write_text(control_plane.token("gpuherd-agent"))
    async with client_with(control_plane, tmp_path, {"tokenFile": "token"}) as client:
        with pytest.raises(ApiError, match='gpuherd-agent" cannot list resource "nodes"'):
            await client.list(Selection(Node))
        token.write_text(control_plane.token("gpuherd-controller") + "\n")
        assert isinstance(await client.list(Selection(Node)), list)


async def test_an_exec_plugin_is_run_again_when_its_token_is_rejected(control_plane, tmp_path):
    answer(tmp_path, token="revoked")
    async with client_with(control_plane, tmp_path, plugin(tmp_path)) as client:
        with pytest.raises(ApiError, match="Unauthorized"):
            await client.version()
        answer(tmp_path, token=control_plane.token("gpuherd-controller"))
        await asyncio.gather(*(client.list(Selection(Node)) for _ in range(5)))
    assert (tmp_path / "runs").read_text() == "xxx"


async def test_an_exec_plugin_is_run_again_when_its_token_expires(control_plane, tmp_path):
    def expiring(account, seconds):
        moment = (datetime.now(UTC) + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")
        answer(tmp_path, token=control_plane.token(account), expirationTimestamp=moment)

    expiring("gpuherd-agent", 1)  # it could not list nodes, and its refusal would be no 401
    async with client_with(control_plane, tmp_path, plugin(tmp_path)) as client:
        expiring("gpuherd-controller", 3600)
        for _ in range(3):
            await client.list(Selection(Node))
    assert (tmp_path / "runs").read_text() == "xx"


async def test_an_exec_plugin_can_give_a_certificate(control_plane, tmp_path):
    pem = control_plane.authority.issue("someone").read_text()
    key, marker, rest = pem.partition("-----BEGIN CERTIFICATE-----")
    answer(tmp_path, clientCertificateData=marker + rest, clientKeyData=key)
    async with client_with(control_plane, tmp_path, plugin(tmp_path)) as client:
        with pytest.raises(ApiError, match='User "someone" cannot list'):
            await client.list(Selection(Node))


async def test_a_server_that_another_authority_signed_is_not_trusted(control_plane, tmp_path):
    stranger = type(control_plane.authority)(tmp_path / "pki")
    path = stranger.write_kubeconfig(tmp_path / "kubeconfig", control_plane.server, "secret")
    async with Client(Credentials.find(str(path)), "test") as client:
        with pytest.raises(UnreachableError, match="CERTIFICATE_VERIFY_FAILED"):
            await client.version()


async def test_a_throttled_request_waits_as_told_and_then_succeeds(control_plane, tmp_path):
    lab, api = control_plane, "flowcontrol.apiserver.k8s.io/v1"
    limited = {"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}}
    rule = {
        "subjects": [
            {"kind": "ServiceAccount", "serviceAccount": {"namespace": "gpuherd", "name": "gpuherd-agent"}}
        ],
        "nonResourceRules": [{"verbs": ["*"], "nonResourceURLs": ["/version"]}],
    }
    schema = {"matchingPrecedence": 2, "priorityLevelConfiguration": {"name": "none"}, "rules": [rule]}
    objects = {"PriorityLevelConfiguration": {"type": "Limited", "limited": limited}, "FlowSchema": schema}
    lab.apply(
        *(
            {"apiVersion": api, "kind": kind, "metadata": {"name": "none"}, "spec": spec}
            for kind, spec in objects.items()
        )
    )
    token = lab.token("gpuherd-agent")
    probe = lab.authority.write_kubeconfig(tmp_path / "probe", lab.server, token)
    await eventually(
        lambda: (
            not lab.succeeds(
                ["kubectl", f"--kubeconfig={probe}", "get", "--raw=/version", "--request-timeout=1s"]
            )
        )
    )

    async with client_with(lab, tmp_path, {"token": token}) as client:
        audit, began = Audit(lab, "gpuherd-agent", "test"), asyncio.get_running_loop().time()
        version = asyncio.create_task(client.version())
        await eventually(lambda: len(audit.requests()) >= 2)
        assert (
            asyncio.get_running_loop().time() - began >= 1
        )  # the least Retry-After; our own back-off is shorter
        lab.kubectl("delete", "flowschema", "none")
        assert await version == (1, 34)


async def test_a_write_to_an_outdated_object_is_refused_and_a_partial_one_loses_nothing(
    control_plane, client, namespace
):
    first = await client.create(Lease(metadata=ObjectMeta("lease", namespace)))
    control_plane.kubectl("label", "-n", namespace, "lease/lease", "someone=else")
    for write in (client.update(first, {"/spec": LeaseSpec("late")}), client.delete(first)):
        with pytest.raises(ApiError) as refusal:
            await write
        assert refusal.value.code == 409
    await client.update(await client.get(Lease, "lease", namespace), {"/spec": LeaseSpec("us")})
    assert control_plane.get("-n", namespace, "lease/lease")["metadata"]["labels"] == {"someone": "else"}
