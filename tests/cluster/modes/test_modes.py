"""Mode Auto and extended resources through DRA, with the chart's default pool."""

import json
import random
import secrets
import signal
import time
from contextlib import contextmanager

import pytest

from gpuherd.apis.k8s.volumes import SELECTED_NODE
from gpuherd.lab.gpu_models import DEFAULT_NODES, a100
from gpuherd.lab.image import IMAGE
from gpuherd.lab.lab import Lab, LabSpec
from gpuherd.lab.process import wait_until
from tests.cluster.conftest import need_root
from tests.support.cluster.queries import (
    findings,
    offered,
    patch,
    run_fix,
    set_pool,
    wait_condition,
    wait_finding,
)
from tests.support.cluster.slots import restart_kubelet, wait_allocatable
from tests.support.cluster.tenant import DRIVER, Tenant, nodes_of, request
from tests.support.helpers import run_json

NVIDIA = "nvidia.com/gpu"
CARDS = {"a": a100("0000:07:00.0"), "b": a100("0000:0f:00.0")}
OUR_CLASS = "deviceclass/gpu.nvidia.com.gpuherd.io"


@pytest.fixture(scope="class")
def lab(request, tmp_path_factory):
    need_root()
    with Lab.temporary(tmp_path_factory.mktemp("modes"), request.cls.plan) as lab:
        yield lab


@pytest.fixture
def tenant(lab):
    tenant = Tenant(lab, f"test-{secrets.token_hex(3)}")
    yield tenant
    failed = [pod["status"] for pod in tenant.get("pods")["items"] if pod["status"]["phase"] == "Failed"]
    tenant.leave()
    assert not failed


def modes(lab):
    return {one["metadata"]["name"]: one["spec"]["mode"] for one in lab.get("herdnodes")["items"]}


def changes(lab):
    return len(lab.get("events", "--field-selector=reason=ModeChanged")["items"])


def start_from(lab, mode):
    set_pool(lab, mode=mode)
    set_pool(lab, mode="Auto")
    for node in CARDS:
        wait_allocatable(lab, node, **{NVIDIA: int(mode == "DevicePlugin")})


@contextmanager
def scheduler_paused(lab):
    scheduler = lab.process("kube-scheduler")
    scheduler.stop(signal.SIGKILL)
    try:
        yield
    finally:
        scheduler.start_again()


@contextmanager
def controller_with(lab, *flags):
    lab.process("controller").stop(signal.SIGTERM)
    other = lab.start_controller("controller-with-flags", *flags)
    try:
        yield
    finally:
        other.stop(signal.SIGTERM)
        lab.process("controller").start_again()


def mark_unschedulable(tenant, pod):
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    patch(
        tenant.lab,
        f"pod/{pod}",
        "-n",
        tenant.namespace,
        "--subresource=status",
        status={"conditions": [condition]},
    )


class TestWithDefaultGates:
    plan = LabSpec({name: [card] for name, card in CARDS.items()}, dra_gates=False)

    def test_one_node_changes_for_a_claim_and_changes_back_for_an_ordinary_pod(self, lab, tenant):
        assert modes(lab) == dict.fromkeys(CARDS, "DevicePlugin")
        mine = {"selectors": [{"cel": {"expression": f'device.driver == "{DRIVER}"'}}]}
        lab.apply(
            {
                "apiVersion": "resource.k8s.io/v1",
                "kind": "DeviceClass",
                "metadata": {"name": "mine"},
                "spec": mine,
            }
        )
        tenant.claim("too-much", request(count=2))
        tenant.pod("too-much", None, ["too-much"])
        tenant.claim("claim", {"name": "gpu", "exactly": {"deviceClassName": "mine"}})
        tenant.pod("claim", None, ["claim"])
        tenant.wait_running("claim")
        assert modes(lab) == {"a": "DRA", "b": "DevicePlugin"}
        assert tenant.sees("claim") == nodes_of(lab.node("a"), CARDS["a"].address)

        for pod in ("first", "second"):
            tenant.ordinary(pod, NVIDIA)
            wait_until("the scheduler", lambda: tenant.get("pod", pod)["status"].get("conditions"))  # noqa: B023
        tenant.wait_running("first")
        tenant.kubectl("delete", "pod", "claim")
        tenant.wait_running("second")
        assert tenant.sees("second") == nodes_of(lab.node("a"), CARDS["a"].address)
        assert (modes(lab), changes(lab)) == (dict.fromkeys(CARDS, "DevicePlugin"), 2)
        described = run_json("describe", "node/a", "--kubeconfig", lab.kubeconfig)
        assert described["automatic"]
        assert f"since pod {tenant.namespace}/second waits" in described["events"][-1]["message"]

    def test_a_node_whose_last_pod_has_completed_changes_even_with_no_explanations(self, lab, tenant):
        start_from(lab, "DevicePlugin")
        with controller_with(lab, "--no-explain"):
            tenant.ordinary("job", NVIDIA, node="a", script="true")
            wait_until("the job", lambda: tenant.get("pod", "job")["status"]["phase"] == "Succeeded")
            tenant.run("claim", "a")
            assert not tenant.get("events", "--field-selector=reason=WaitingForGpu")["items"]

    def test_a_pod_that_is_bound_to_a_closed_node_runs_and_the_change_is_abandoned(self, lab, tenant):
        start_from(lab, "DevicePlugin")
        before = changes(lab)
        with scheduler_paused(lab):
            tenant.ordinary("on-its-way", NVIDIA)
            tenant.claim("claim", request())
            tenant.pod("claim", "a", ["claim"])
            mark_unschedulable(tenant, "claim")
            wait_condition(lab, "herdnode/a", "Ready", "True", "ChangingMode")
            wait_allocatable(lab, "a", **{NVIDIA: 0})
            binding = {
                "kind": "Binding",
                "apiVersion": "v1",
                "metadata": {"name": "on-its-way"},
                "target": {"name": "a"},
            }
            lab.kubectl("create", "-n", tenant.namespace, "-f-", stdin=json.dumps(binding))
            tenant.wait_running("on-its-way")
            wait_condition(lab, "herdnode/a", "Ready", "True", "GpusOffered")
        wait_allocatable(lab, "a", **{NVIDIA: 1})
        assert (modes(lab)["a"], changes(lab)) == ("DevicePlugin", before)

    def test_a_node_keeps_its_mode_for_a_pod_whose_volume_is_being_made(self, lab, tenant):
        start_from(lab, "DevicePlugin")
        slow = {"provisioner": "example.com/slow", "volumeBindingMode": "WaitForFirstConsumer"}
        lab.apply(
            {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "slow"}} | slow
        )
        common = {"storageClassName": "slow", "accessModes": ["ReadWriteOnce"]}
        tenant.create(
            "v1", "PersistentVolumeClaim", "data", common | {"resources": {"requests": {"storage": 1}}}
        )
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
        tenant.ordinary("with-volume", NVIDIA, volumes=volumes)
        chosen = wait_until(
            "the scheduler's choice",
            lambda: tenant.get("pvc", "data")["metadata"].get("annotations", {}).get(SELECTED_NODE),
        )
        for node in sorted(CARDS, key=lambda node: node != chosen):
            tenant.submit(f"claim-{node}", node)
        (other,) = CARDS.keys() - {chosen}
        tenant.wait_running(f"claim-{other}")
        assert modes(lab) == {chosen: "DevicePlugin", other: "DRA"}

        claim = {"namespace": tenant.namespace, "name": "data"}
        volume = common | {"capacity": {"storage": 1}, "hostPath": {"path": "/tmp"}, "claimRef": claim}
        lab.apply(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "made"}, "spec": volume}
        )
        tenant.wait_running("with-volume")

    def test_a_new_leader_opens_a_node_that_the_last_one_left_closed(self, lab):
        start_from(lab, "DRA")
        lab.process("controller").stop(signal.SIGTERM)
        patch(lab, "herdnode/a", spec={"changingTo": "DevicePlugin"})
        wait_until("the slices to go", lambda: not offered(lab, "a"))
        lab.process("controller").start_again()
        wait_until("the slices to come back", lambda: offered(lab, "a"))
        assert modes(lab)["a"] == "DRA"

    def test_a_fixed_mode_is_named_and_its_fix_leaves_claims_running(self, lab, tenant):
        set_pool(lab, mode="DRA")
        tenant.run("claim", "a")
        running = tenant.containers("claim")
        wait_allocatable(lab, "b", **{NVIDIA: 0})
        tenant.ordinary("ordinary", NVIDIA)
        assert "WrongMode" in tenant.wait_event("ordinary", "WaitingForGpu")
        answer = tenant.why("pod/ordinary")
        assert "would fit on node b in mode DevicePlugin" in answer["verdict"]
        assert answer["fixes"][0]["message"] == "Set the mode of pool default to Auto"
        run_fix(lab, wait_finding(lab, "WrongMode", f"pod {tenant.namespace}/ordinary"))
        tenant.wait_running("ordinary")
        assert modes(lab) == {"a": "DRA", "b": "DevicePlugin"}
        assert tenant.containers("claim") == running
        assert not findings(lab)


@pytest.mark.long
@pytest.mark.timeout(900)  # the stream alone lasts about six minutes
class TestUnderAStreamOfPods:
    plan = TestWithDefaultGates.plan

    def test_every_pod_of_either_kind_runs_on_one_gpu(self, lab, tenant):
        """Each pod comes at a random moment, so some meet a node at each step of a change."""
        for node in CARDS:  # Kubernetes' default; the lab's is shorter
            restart_kubelet(lab.node(node), nodeStatusUpdateFrequency=None)
        chance = random.Random(1)
        script = "test $(ls /dev/nvidia[0-9]* | wc -l) = 1"
        exactly = {"name": "gpu", "exactly": {"deviceClassName": DRIVER}}
        template = {"spec": {"devices": {"requests": [exactly]}}}
        tenant.create("resource.k8s.io/v1", "ResourceClaimTemplate", "gpu", template)
        kinds = [
            ({"limits": {NVIDIA: 1}}, []),
            ({"claims": [{"name": "gpu"}]}, [{"name": "gpu", "resourceClaimTemplateName": "gpu"}]),
        ]

        def phases():
            return {pod["status"]["phase"] for pod in tenant.get("pods")["items"]}

        def submit(name, resources, claims):
            container = {"name": "main", "image": IMAGE, "command": ["sh", "-c", script]}
            spec = {"restartPolicy": "Never", "containers": [container | {"resources": resources}]}
            tenant.create("v1", "Pod", name, spec | {"resourceClaims": claims})

        # Two nodes would settle with one in each mode, so only one takes pods.
        lab.kubectl("cordon", "b")
        for number in range(60):
            submit(f"pod-{number}", *chance.choice(kinds))
            time.sleep(chance.uniform(0, 12))  # this sets the stream's pace, and waits for nothing
        wait_until("all pods to end", lambda: phases() <= {"Succeeded", "Failed"}, 300)
        assert phases() == {"Succeeded"}
        assert changes(lab) >= 4


class TestWhereDraBacksExtendedResources:
    plan = LabSpec()

    def test_each_vendors_name_is_served_beside_claims_from_the_same_gpus(self, lab, tenant):
        assert modes(lab) == dict.fromkeys(DEFAULT_NODES, "DRA")
        tenant.run("claim", "nvidia", request(at=DEFAULT_NODES["nvidia"][0].address))
        for pod, resource, count in (
            ("nvidia", NVIDIA, 1),
            ("amd", "amd.com/gpu", 2),
            ("intel", "gpu.intel.com/i915", 3),
        ):
            tenant.ordinary(pod, resource, count)
            tenant.wait_running(pod)
            addresses = [card.address for card in DEFAULT_NODES[pod][-count:]]
            assert tenant.sees(pod) == nodes_of(lab.node(pod), *addresses)
        tenant.ordinary("one-too-many", NVIDIA)
        assert "(InUse;" in tenant.wait_event("one-too-many", "WaitingForGpu")
        assert (changes(lab), findings(lab)) == (0, {})

    def test_its_class_is_kept_up_to_date(self, lab):
        wanted = lab.get(OUR_CLASS)["spec"]
        patch(lab, OUR_CLASS, spec={"selectors": [], "extendedResourceName": None})
        wait_until("the class to be mended", lambda: lab.get(OUR_CLASS)["spec"] == wanted)

    def test_what_a_device_plugin_has_left_at_zero_is_removed(self, lab, tenant):
        zero = {"amd.com/gpu": "0"}
        patch(lab, "node/amd", "--subresource=status", status={"capacity": zero, "allocatable": zero})
        wait_until("its removal", lambda: "amd.com/gpu" not in lab.get("node/amd")["status"]["allocatable"])
        tenant.ordinary("amd", "amd.com/gpu")
        tenant.wait_running("amd")

    def test_anothers_class_keeps_its_resource_and_a_device_plugin_serves_meanwhile(self, lab, tenant):
        def has_ours():
            return lab.succeeds(lab.kubectl_command("get", OUR_CLASS))

        spec = {
            "extendedResourceName": NVIDIA,
            "selectors": [{"cel": {"expression": "device.driver == 'theirs.io'"}}],
        }
        lab.apply(
            {
                "apiVersion": "resource.k8s.io/v1",
                "kind": "DeviceClass",
                "metadata": {"name": "theirs"},
                "spec": spec,
            }
        )
        wait_until("our class to go", lambda: not has_ours())
        tenant.ordinary("nvidia", NVIDIA)
        tenant.wait_running("nvidia")
        assert modes(lab) == {"intel": "DRA", "nvidia": "DevicePlugin", "amd": "DRA"}
        lab.kubectl("delete", "deviceclass/theirs")
        wait_until("our class to come back", has_ours)
        tenant.kubectl("delete", "pod", "nvidia")
        wait_until("the idle node to go back", lambda: modes(lab)["nvidia"] == "DRA")


class TestOnKubernetes131:
    plan = LabSpec({"a": [CARDS["a"]]}, kubernetes="1.31.4")

    def test_an_ordinary_pod_runs(self, lab, tenant):
        tenant.ordinary("ordinary", NVIDIA)
        tenant.wait_running("ordinary")
        assert tenant.sees("ordinary") == nodes_of(lab.node("a"), CARDS["a"].address)
        assert not findings(lab)
