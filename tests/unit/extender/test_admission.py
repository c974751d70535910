"""What the webhook makes of a new pod."""

import jsonpatch
import pytest

from gpuherd.extender.admission import complete_hami_pod
from tests.support.builders.hami import amd, nvidia
from tests.support.helpers import asking, manifest, pod


def admitted(*containers, **spec):
    patch = complete_hami_pod(pod(*containers, **spec).spec)
    return jsonpatch.apply_patch(manifest("pod", *containers, **spec), patch)["spec"]


def test_a_container_with_only_nvidias_amounts_gets_one_gpu():
    off = nvidia("off", mem=1, **{"nvidia.com/gpu": 0})
    containers = (
        nvidia("two", 2, mem=1),
        nvidia("cores", 0, cores=10),
        off,
        amd("amd", 0, mem=1),
        {"name": "x"},
    )
    spec = admitted(*containers, init=[nvidia("init", 0, percent=10)])
    assert [
        container.get("resources", {}).get("limits", {}).get("nvidia.com/gpu")
        for container in (*spec["initContainers"], *spec["containers"])
    ] == ["1", 2, "1", 0, None, None]


@pytest.mark.parametrize(
    ("container", "spec", "scheduler", "count"),
    [
        (nvidia(gpus=0, mem=1), {}, "gpuherd", "1"),
        (nvidia(), {}, "gpuherd", 1),
        (amd(), {}, "gpuherd", None),
        (asking(), {}, None, None),
        (nvidia(gpus=0, mem=1), {"schedulerName": "hami-scheduler"}, "hami-scheduler", "1"),
        (nvidia(gpus=0, mem=1), {"schedulerName": "volcano"}, "volcano", None),
        (nvidia(gpus=0, mem=1), {"nodeName": "a"}, None, "1"),
    ],
)
def test_only_a_pod_that_has_made_no_choice_is_routed(container, spec, scheduler, count):
    found = admitted(container, **spec)
    assert found.get("schedulerName") == scheduler
    assert found["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") == count
