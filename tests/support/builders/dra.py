"""Manifests of DRA objects, and `why`'s answer about them without a process of its own."""

import json
from dataclasses import replace

from gpuherd.apis.k8s.versions import KubeVersion
from gpuherd.explain.explain import explain
from gpuherd.explain.targets import find
from gpuherd.scheduler_sim.cluster import Cluster, Scheduler
from gpuherd.scheduler_sim.selectors import CelCache
from gpuherd.scheduler_sim.simulator import Simulator
from gpuherd.scheduler_sim.worker.cel.evaluator import CelEvaluator
from gpuherd.snapshot.files import TYPES, FileObject
from gpuherd.snapshot.manifests import read_objects
from gpuherd.snapshot.targets import Target

V1 = "resource.k8s.io/v1"
DRIVER = "gpu.example.com"
MEMORY = CelCache(CelEvaluator())


def thing(kind, name, api_version=V1, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


def cel(*expressions):
    return [{"cel": {"expression": one}} for one in expressions]


def typed(value):
    return (
        value if isinstance(value, dict) else {{str: "string", int: "int", bool: "bool"}[type(value)]: value}
    )


def device(name, memory="16Gi", attributes=None, **more):
    capacity = memory if isinstance(memory, dict) else {"value": memory}
    facts = {
        key: typed(value) for key, value in ({"model": "a100"} if attributes is None else attributes).items()
    }
    return {"name": name, "attributes": facts, "capacity": {"memory": capacity}, **more}


def resource_slice(pool, *devices, name=None, driver=DRIVER, generation=1, slices=1, **reach):
    counters = {"sharedCounters": reach.pop("sharedCounters")} if "sharedCounters" in reach else {}
    spec = {
        "driver": driver,
        "pool": {"name": pool, "generation": generation, "resourceSliceCount": slices},
        "devices": list(devices),
    }
    return thing("ResourceSlice", name or pool, spec=spec | counters | (reach or {"nodeName": pool}))


def device_class(name=DRIVER, *expressions, **more):
    selectors = cel(*expressions or [f'device.driver == "{name}"'])
    return thing("DeviceClass", name, spec={"selectors": selectors, **more})


def request(*expressions, name="gpu", memory=None, **more):
    exactly = {"deviceClassName": DRIVER, "selectors": cel(*expressions), **more}
    return {
        "name": name,
        "exactly": exactly | ({"capacity": {"requests": {"memory": memory}}} if memory else {}),
    }


def resource_claim(name, *requests, constraints=()):
    devices = {"requests": list(requests or [request()]), "constraints": list(constraints)}
    return thing("ResourceClaim", name, spec={"devices": devices})


def user(name, *claims, resources=None, **spec):
    """A pod."""
    entries = [one if isinstance(one, dict) else {"name": one, "resourceClaimName": one} for one in claims]
    container = {"name": "main", "image": "none", "resources": resources or {}}
    return thing("Pod", name, "v1", spec={"containers": [container], "resourceClaims": entries, **spec})


def held(name, pool, *devices, memory=None):
    """A running pod and its claim."""
    share = {"shareID": name, "consumedCapacity": {"memory": memory}} if memory else {}
    results = [{"request": "gpu", "driver": DRIVER, "pool": pool, "device": one, **share} for one in devices]
    status = {
        "allocation": {"devices": {"results": results}, "nodeSelector": on_node(pool)},
        "reservedFor": [{"resource": "pods", "name": name, "uid": name}],
    }
    return [
        resource_claim(name) | {"status": status},
        user(name, name, nodeName=pool) | {"status": {"phase": "Running"}},
    ]


def on_node(name):
    return {
        "nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}]
    }


def node(name, labels=None, allocatable=None, **spec):
    amounts = {"cpu": "4", "memory": "8Gi", "pods": "110"} | (allocatable or {})
    made = thing("Node", name, "v1", spec=spec, status={"capacity": {**amounts}, "allocatable": amounts})
    made["metadata"]["labels"] = {"kubernetes.io/hostname": name} | (labels or {})
    return made


def taint_rule(name, taint, **selector):
    spec = {"taint": taint, "deviceSelector": selector}
    return thing("DeviceTaintRule", name, "resource.k8s.io/v1alpha3", spec=spec)


def solver_of(objects, version="1.34.3", **gates):
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}).encode()
    found = (FileObject("", *one).within("default").found for one in read_objects(listed, TYPES))
    cluster = replace(Cluster().having(found), version=version and KubeVersion.parse(version), gates=gates)
    return Simulator(cluster.with_assumed_nodes(), Scheduler.of(cluster), MEMORY)


def ask(objects, target="pod/it", every_device=False, **settings):
    solver = solver_of(objects, **settings)
    subject = find(Target.parse([target]), "default", True, solver.cluster, [])
    return explain(subject, solver, every_device=every_device)
