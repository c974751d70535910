"""Stand-ins for the stack that gpuherd replaces, and a watch on what happens to the Nodes."""

import asyncio
import json
import shutil
import signal
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path

from gpuherd.apis.external.nfd import NFD_CONFIG_DIR, NODE_LABEL, PREFIX, WORKER_ANNOTATION
from gpuherd.apis.k8s.core import Node
from gpuherd.kube.client import Client, ListOptions
from gpuherd.kube.errors import KubeError
from gpuherd.lab import chart
from gpuherd.lab.image import IMAGE
from gpuherd.lab.lab import Lab, LabSpec
from gpuherd.lab.process import wait_until
from tests.cluster.conftest import need_root
from tests.support.builders.migration import workload
from tests.support.cluster.queries import credentials, patch
from tests.support.cluster.tenant import WAIT
from tests.support.helpers import run

FEATURE_FILES = f"{NFD_CONFIG_DIR}/features.d"
TRACKED = "nfd.node.kubernetes.io/feature-labels"
TRACKED_AMOUNTS = "nfd.node.kubernetes.io/extended-resources"
INTEL_AMOUNTS = [f"gpu.intel.com/{name}" for name in ("memory.max", "millicores", "tiles")]
NOWHERE = {"nodeSelector": {"runs": "nowhere"}}  # for the programs whose work a thread of the test does


@contextmanager
def observed_lab(folder, nodes, **plan):
    """A cluster in which gpuherd only observes."""
    need_root()
    with Lab.temporary(folder, LabSpec({}, install=False, dra_gates=False, scan_interval=1.0, **plan)) as lab:
        chart.install_without_pods(lab, {"observeOnly": True})
        lab.start_controller("controller", "--observe-only")
        for name, cards in nodes.items():
            lab.node(name).create()
            lab.node(name).machine.plug(*cards)
            lab.node(name).machine.fs.write(FEATURE_FILES)
            lab.node(name).boot("--observe-only")
        wait_until("the nodes", lambda: all(chart.holds(one, "Ready") for one in lab.get("nodes")["items"]))
        yield lab


def upgrade(lab, values, *flags):
    """What `helm upgrade` with these values does to programs that run as processes."""
    chart.install_without_pods(lab, values | {"labels": values.get("labels", {}) | {"installCRDs": True}})
    settings = values.get("labels", {})
    lab.process("controller").stop(signal.SIGTERM)
    before = _generations(lab)
    lab.start_controller("controller", f"--master-settings={json.dumps(settings.get('master', {}))}", *flags)
    for name in (path.name for path in lab.dir.glob("nodes/*")):
        lab.node(name).agent.stop(signal.SIGTERM)
        lab.node(name).start_agent(f"--worker-settings={json.dumps(settings.get('worker', {}))}")
    # Until then, the reports from before the upgrade would pass for current ones.
    wait_until(
        "the new controller to write each HerdNode",
        lambda: all(generation > before[name] for name, generation in _generations(lab).items()),
    )


def _generations(lab):
    return {one["metadata"]["name"]: one["metadata"]["generation"] for one in lab.get("herdnodes")["items"]}


def migrate(lab, *arguments, code=0):
    """Runs the command, and again if it refuses because an agent's report is behind its HerdNode's spec."""

    def attempt():
        done = run("migrate", *arguments, "--kubeconfig", lab.kubeconfig)
        return "blocker: NoReport" not in done.stderr and done

    done = wait_until("the agents' reports", attempt)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def planned(lab, *arguments):
    """The plan, once the agents have reported."""

    def plan():
        found = json.loads(migrate(lab, "plan", "-o", "json", *arguments))
        return not any(one.startswith("NoReport") for one in found["blockers"]) and found

    return wait_until("the agents' reports", plan)


def paste(lab, commands, *words):
    """Run the printed commands that have all these words, as a user would."""
    chosen = [one for one in commands if all(word in one for word in words)]
    assert chosen, commands
    for command in chosen:
        lab.run(["env", f"KUBECONFIG={lab.kubeconfig}", "sh", "-ec", command])


def commands_of(plan):
    return [command for step in plan["steps"] for command in step["commands"]]


def plugin_set(lab, name, namespace, settings, *, args=(), env=(), **spec):
    """A DaemonSet that runs `old_plugin.py`, with `settings` for each node."""
    script, path = shutil.copy(Path(__file__).with_name("old_plugin.py"), lab.dir), lab.dir / f"{name}.json"
    path.write_text(json.dumps(settings))
    container = {
        "name": name,
        "image": IMAGE,
        "command": ["chroot", "/host", sys.executable, str(script), str(path)],
        "args": list(args),
        "env": [{"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}, *env],
        "volumeMounts": [{"name": "root", "mountPath": "/host"}],
    }
    spec["volumes"] = [{"name": "root", "hostPath": {"path": "/"}}, *spec.get("volumes", ())]
    return workload("DaemonSet", name, namespace, container, hostNetwork=True, **spec)


def idle(name, **more):
    return {"name": name, "image": IMAGE, "command": ["sh", "-c", WAIT], **more}


def pods_of(lab, namespace, name):
    """By node, the UID of that workload's pod."""
    pods = lab.get("pods", f"--namespace={namespace}", f"--selector=app={name}")["items"]
    return {pod["spec"].get("nodeName"): pod["metadata"]["uid"] for pod in pods}


@contextmanager
def in_thread(lab, work):
    async def connected():
        async with Client(credentials(lab), "test") as client:
            await work(client)

    def serve():
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
        loop.run_until_complete(loop.shutdown_asyncgens())

    loop = asyncio.new_event_loop()
    task, thread = loop.create_task(connected()), threading.Thread(target=serve)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()


class Nfd:
    """Its worker reports a node's labels and feature files. Its master removes what it tracks and misses."""

    def __init__(self, lab, namespace, labels):
        self.refusals = set()  # the nodes that the master was not let write
        self._lab, self._namespace, self._labels = lab, namespace, labels
        self._published = {}

    async def run(self, client):
        while True:
            for node in await client.list(ListOptions(Node)):
                labels = self._work(node.name)
                try:
                    await self._label(client, node, labels)
                except KubeError as error:
                    if "gpuherd has taken over" in str(error):
                        self.refusals.add(node.name)
            await asyncio.sleep(0.5)

    def _work(self, name):
        local = {}
        for path in self._lab.node(name).root.glob(f"{FEATURE_FILES[1:]}/*"):
            with suppress(FileNotFoundError):
                local |= dict(line.split("=") for line in path.read_text().split())
        labels = {PREFIX + key: value for key, value in self._labels.get(name, {}).items()} | local
        if labels != self._published.get(name):
            metadata = {"name": name, "namespace": self._namespace, "labels": {NODE_LABEL: name}}
            self._lab.kubectl(
                "apply",
                "--filename=-",
                stdin=json.dumps(
                    {
                        "apiVersion": "nfd.k8s-sigs.io/v1alpha1",
                        "kind": "NodeFeature",
                        "metadata": metadata | {"annotations": {WORKER_ANNOTATION: "v0.19.0"}},
                        "spec": {
                            "labels": labels,
                            "features": {"attributes": {"local.label": {"elements": local}}},
                        },
                    }
                ),
            )
            self._published[name] = labels
        return labels

    async def _label(self, client, node, labels):
        notes = node.metadata.annotations
        amounts = {key: labels[key] for key in INTEL_AMOUNTS if key in labels}

        def changes(present, wanted, record):
            tracked = (key if "/" in key else PREFIX + key for key in notes.get(record, "").split(","))
            new = dict.fromkeys(tracked) | wanted
            return {key: value for key, value in new.items() if present.get(key) != value}

        records = {
            TRACKED: ",".join(sorted(key.removeprefix(PREFIX) for key in labels)) or None,
            TRACKED_AMOUNTS: ",".join(amounts) or None,
        }
        present = {key: str(int(amount)) for key, amount in node.status.capacity.items()}
        if capacity := changes(present, amounts, TRACKED_AMOUNTS):
            status = {"capacity": capacity, "allocatable": capacity}
            await client.merge_patch_status(node, {"status": status})
        metadata = {
            "labels": changes(node.metadata.labels, labels, TRACKED),
            "annotations": {key: value for key, value in records.items() if notes.get(key) != value},
        }
        if any(metadata.values()):
            await client.merge_patch(node, {"metadata": metadata})


class NodeWatch:
    """Every value that each label and extended resource has had, straight from the API server's events."""

    def __init__(self):
        self._states = defaultdict(list)

    async def run(self, client):
        async for event in client.watch(ListOptions(Node), {}):
            node = json.loads(bytes(event.object))
            if event.type != "BOOKMARK":
                state = dict(node["metadata"]["labels"])
                for part in ("capacity", "allocatable"):
                    state |= {f"{part} {key}": n for key, n in node["status"][part].items() if "/" in key}
                self._states[node["metadata"]["name"]].append(state)
        raise AssertionError("the watch has ended")

    def changes(self, node):
        """Of what the node had at first, the values in turn. Of the rest, only what came twice."""
        states = self._states[node]
        keys = {key for state in states for key in state}
        courses = {key: [value for value, _ in groupby(state.get(key) for state in states)] for key in keys}
        return {
            key: values
            for key, values in courses.items()
            if key != "gpuherd.io/migration"
            and len(list(filter(None, values))) + (key in states[0] and None in values) > 1
        }


@contextmanager
def frozen(process):
    process.pause()
    try:
        yield
    finally:
        process.resume()


def wait_kubelet_report(lab, node):
    """Returns once the kubelet has written its Node's status anew."""
    patch(lab, f"node/{node}", "--subresource=status", status={"capacity": {"pods": "1"}})
    wait_until("the kubelet", lambda: lab.get(f"node/{node}")["status"]["capacity"]["pods"] != "1")
