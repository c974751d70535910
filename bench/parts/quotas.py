"""How long a quota delays a pod that fits, at its worst: all the fleet's pods are in that namespace."""

import asyncio
import time

from bench.audit import Audit
from bench.figures import Figure, longest
from bench.fleet import phases
from bench.fleet.api import PODS, Json, until
from bench.fleet.cluster import FIRST_LABEL, Fleet, fleet_lab
from bench.fleet.objects import CONTAINER, claim, pod_and_claim
from bench.options import Options
from gpuherd.apis.gpuherd.gpu_quota import QUOTA_GATE, GpuQuota, has_quota_gate
from gpuherd.apis.k8s.core import Pod
from gpuherd.apis.k8s.resource import API_VERSION, DRIVER
from gpuherd.kube.client import ListOptions
from gpuherd.kube.informer import Informer

_PODS_EACH_ROUND = 10
_CLAIMS = f"/apis/{API_VERSION}/namespaces/default/resourceclaims"


def measure(options: Options) -> list[Figure]:
    return asyncio.run(_measure(options))


async def _measure(options: Options) -> list[Figure]:
    async with fleet_lab(options.nodes, {}) as fleet:
        await phases.populate(fleet, pod_and_claim)
        await fleet.start_controller()
        await fleet.labelled(FIRST_LABEL)
        await fleet.idle()
        await fleet.explainer_ready()
        without_quota, began = fleet.controller_peak, time.monotonic()
        metadata, spec = {"name": "gpus", "namespace": "default"}, {"gpus": 10**6, "memory": "100Pi"}
        fleet.lab.apply(
            {"apiVersion": GpuQuota.api_version, "kind": "GpuQuota", "metadata": metadata, "spec": spec}
        )
        await until("the quota", lambda: "status" in fleet.lab.get("gpuquota/gpus"))
        counted = time.monotonic() - began
        await fleet.idle()
        with_selector, *delays = await _delays(fleet, options.rounds * _PODS_EACH_ROUND)
        await fleet.idle()
        audit = Audit(fleet.lab)
        await asyncio.sleep(options.rest)
        at_rest = sum(request.resource != "leases" for request in audit.of("controller"))
        return [
            longest("A quota's delay of a pod", delays, "s", at_most=1),
            Figure(
                "The same for the first claim with a selector", with_selector, "s", note="CEL has to start"
            ),
            Figure("From a new quota to its status", counted, "s"),
            Figure("Controller memory that the quota adds", fleet.controller_peak - without_quota, "MB"),
            phases.memory_together(fleet),
            Figure("At rest with a quota: the controller's requests, its Lease aside", at_rest, at_most=0),
        ]


async def _delays(fleet: Fleet, count: int) -> list[float]:
    """Returns, for each pod, the time from sending it until a watch shows it with no gate."""
    lifted: dict[str, float] = {}

    def changed(pod: Pod) -> None:
        if not has_quota_gate(pod.spec):
            lifted.setdefault(pod.name, time.monotonic())

    pods = Informer(fleet.client, ListOptions(Pod, "default", "spec.nodeName="), changed)
    watching = asyncio.create_task(pods.run())
    await pods.synced.wait()
    delays = []
    for number in range(count + 1):
        name = f"under-quota-{number}"
        await fleet.api.send("POST", _CLAIMS, _claim(name, with_selector=number == 0))
        began = time.monotonic()
        created = await fleet.api.send("POST", PODS, _pod(name))
        if created["spec"].get("schedulingGates") != [{"name": QUOTA_GATE}]:
            raise SystemExit("A pod was not gated.")
        await until("the gate to be lifted", lambda: name in lifted, pause=0.01)  # noqa: B023
        delays.append(lifted[name] - began)
    watching.cancel()
    for number in range(count + 1):  # with no scheduler they would wait, and get Events
        await fleet.api.send("DELETE", f"{PODS}/under-quota-{number}")
    return delays


def _claim(name: str, *, with_selector: bool) -> Json:
    made = claim(name, {"memory": "4Gi"})
    if with_selector:
        selector = {"cel": {"expression": f'device.attributes["{DRIVER}"].vendor == "nvidia"'}}
        made["spec"]["devices"]["requests"][0]["exactly"]["selectors"] = [selector]
    return made


def _pod(name: str) -> Json:
    container = {"name": CONTAINER, "image": "none", "resources": {"claims": [{"name": "gpu"}]}}
    spec = {"containers": [container], "resourceClaims": [{"name": "gpu", "resourceClaimName": name}]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
