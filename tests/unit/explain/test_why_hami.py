"""What `why` says of pods that were written for HAMi."""

import pytest

from gpuherd.apis.gpuherd.names import API_VERSION
from gpuherd.apis.k8s.resource import DRIVER
from gpuherd.explain.client.why import WhyOptions, answer
from gpuherd.explain.explain import summary
from gpuherd.scheduler_sim.equivalence import equivalence_key
from gpuherd.snapshot.targets import Target
from gpuherd.util.codec import to_builtins
from tests.support.builders import dra, fleets
from tests.support.builders.hami import nvidia, nvidia_card, quota
from tests.support.helpers import manifest


def node(name, *gpus, fractional=True):
    spec = {"mode": "DevicePlugin", "fractional": fractional, "pool": "default", "maxShares": 10}
    status = {"gpus": to_builtins(gpus), "devicePlugin": {"slots": "Fractional" if fractional else "Plain"}}
    report = dra.thing("HerdNode", name, API_VERSION, spec=spec, status=status)
    return [dra.node(name, allocatable={"nvidia.com/gpu": str(10 * len(gpus))}), report]


def dra_node(name):
    """Its GPU is also offered as nvidia.com/gpu."""
    backed = dra.device_class("nvidia", f'device.driver == "{DRIVER}"', extendedResourceName="nvidia.com/gpu")
    return [backed, *fleets.served(name, fleets.gpu(0, 80, vendor="nvidia"))]


def ask(objects, container, **more):
    return dra.ask([*objects, manifest("it", container, **more)])


def fixes(found):
    return [fix.message for fix in found.fixes]


FRACTIONAL = node("a", nvidia_card(0))
BUSY = [*FRACTIONAL, manifest("busy", nvidia(mem=32768, cores=80), nodeName="a")]


def test_the_pod_fits_although_no_node_has_its_resources():
    assert ask(BUSY, nvidia(mem=8192, cores=20, **{"nvidia.com/priority": 1})).nodes == ("a",)


@pytest.mark.parametrize(
    ("container", "words", "fix"),
    [
        (nvidia(mem=10000), "8Gi free where it takes 10000Mi", "8192 of nvidia.com/gpumem, not 10000"),
        (nvidia(percent=50), "8Gi free where it takes 20Gi", "20 of nvidia.com/gpumem-percentage, not 50"),
        (nvidia(mem=1, cores=30), "200 free where it takes 300", "20 of nvidia.com/gpucores, not 30"),
    ],
)
def test_a_smaller_request_is_given_in_hamis_units(container, words, fix):
    found = ask(BUSY, container)
    assert words in found.verdict
    assert fixes(found) == ["Wait for pod default/busy to end", f"Ask for {fix}, in container main"]


def test_the_funnel_says_what_the_pod_asks_for_and_which_annotation_rejects_a_gpu():
    found = ask(FRACTIONAL, nvidia(percent=100), notes={"nvidia.com/use-gputype": "H100"})
    assert found.funnels[0].asks == (
        "1 GPU, with 100% of the memory and 100% of the cores, whole, since it takes all of a GPU's cores"
    )
    assert "rejected by the pod's nvidia.com/use-gputype" in found.verdict
    assert fixes(found) == ["Remove the pod's annotation nvidia.com/use-gputype"]


@pytest.mark.parametrize("objects", [node("b", nvidia_card(0), fractional=False), dra_node("b")])
@pytest.mark.parametrize("container", [nvidia(mem=3000), nvidia(gpus=0, mem=3000)])
def test_with_no_fractional_pool_the_pod_is_told_how_to_get_one(objects, container):
    found = ask(objects, container)
    assert found.cause == ("NoFractionalPool",)
    assert found.verdict.endswith("gpumem, which needs a fractional pool, and there is none on node b")
    assert "`fractional: true`" in fixes(found)[0]
    assert "scheduler.hami" in fixes(found)[0]
    simulator = dra.solver_of([*objects, manifest("it", container)])
    assert summary("it", simulator.cluster.pods["default/it"], simulator).cause == found.cause


@pytest.mark.parametrize("other", [node("b", nvidia_card(0), fractional=False), dra_node("b")])
def test_a_node_outside_the_fractional_pool_is_never_offered(other):
    assert ask([*FRACTIONAL, *other], nvidia()).nodes == ("a", "b")
    assert ask([*FRACTIONAL, *other], nvidia(mem=3000)).nodes == ("a",)
    full = ask([*BUSY, *other], nvidia(mem=30000))
    assert full.schedulable is False
    assert "The GPUs of node b are in no fractional pool" in full.notes[0]
    pinned = ask([*FRACTIONAL, *other], nvidia(mem=3000), nodeSelector={"kubernetes.io/hostname": "b"})
    assert pinned.cause == ("NoFractionalPool",)


def test_an_annotation_that_nothing_would_follow_is_noted():
    found = ask(
        node("b", nvidia_card(0), fractional=False), nvidia(), notes={"nvidia.com/use-gputype": "H100"}
    )
    assert found.schedulable
    assert any("nvidia.com/use-gputype only in a fractional pool" in note for note in found.notes)


def test_a_scheduler_that_looks_for_the_resources_on_nodes_is_the_cause():
    said = "0/1 nodes are available: 1 Insufficient nvidia.com/gpumem-percentage. preemption: not helpful."
    condition = {"type": "PodScheduled", "status": "False", "message": said}
    waiting = manifest("it", nvidia(percent=10)) | {"status": {"phase": "Pending", "conditions": [condition]}}
    ours = manifest("ours", nvidia(mem=1), nodeName="a", schedulerName="gpuherd")
    found = dra.ask([*FRACTIONAL, ours, waiting])
    assert "default-scheduler looks for nvidia.com/gpumem-percentage on the Nodes" in found.verdict
    assert fixes(found) == ["Set the pod's schedulerName to gpuherd"]


def test_a_quota_counts_the_namespaces_pods_on_all_nodes():
    objects = [*BUSY, *node("b", nvidia_card(0)), quota(namespace="default", gpumem=40000)]
    assert ask(objects, nvidia(mem=7232)).nodes == ("a", "b")
    found = ask(objects, nvidia(mem=8000))
    assert found.cause == ("QuotaExceeded",)
    assert "has 7232 of its 40000 limits.nvidia.com/gpumem left, and the pod needs 8000" in found.verdict
    assert "Raise limits.nvidia.com/gpumem of ResourceQuota gpus to 40768" in fixes(found)


def test_equal_pods_are_explained_apart_if_one_has_a_quota():
    pods = [manifest("it", nvidia(mem=1)) for _ in "ab"]
    pods[0]["metadata"]["namespace"] = "team"
    simulator = dra.solver_of([*FRACTIONAL, quota(gpumem=0), *pods])
    assert len({equivalence_key(pod, simulator) for pod in simulator.cluster.pods.values()}) == 2


def test_only_the_replicas_within_the_quota_fit(tmp_path):
    template = {"spec": {"containers": [nvidia(mem=30000)]}}
    job = dra.thing("Job", "train", "batch/v1", spec={"template": template, "parallelism": 3})
    nodes = [one for name in "abc" for one in node(name, nvidia_card(0))]
    saved = fleets.save(tmp_path / "saved", [*nodes, quota(namespace="default", gpumem=60000), job])
    found = answer(WhyOptions(Target.parse(["job/train"]), (str(saved),), live=False))
    assert "only 2 of its 3 pods fit" in found.verdict
