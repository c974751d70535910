"""The worked examples of Intel's labels, from a node's files to its Node."""

from dataclasses import replace

import pytest

from gpuherd.lab.gpu_models import flex_170
from gpuherd.lab.lab import Lab
from gpuherd.lab.process import wait_until
from gpuherd.lab.sysfs import sysfs_folder
from tests.support.cluster.plans import sharing_plan
from tests.support.cluster.queries import add_pool, patch
from tests.support.cluster.slots import FRACTIONAL, allocatable

FLEX = flex_170("0000:03:00.0")
NODES = {
    "three": [replace(FLEX, memory=16000, tiles=2)],
    "four": [replace(FLEX, memory=8086)],
    "five": [],
    "six": [flex_170(f"0000:{bus:02x}:00.0") for bus in range(1, 28)],
}


@pytest.mark.long
def test_examples_3_to_6_and_that_the_labels_go_with_the_mode(tmp_path):
    with Lab.temporary(
        tmp_path / "lab", sharing_plan(NODES, kubelets=False, pool=FRACTIONAL, scan_interval=1.0)
    ) as lab:

        def labels(node):
            found = lab.get(f"node/{node}")["metadata"]["labels"]
            return {key.partition("/")[2]: value for key, value in found.items() if "intel" in key}

        add_pool(
            lab, "reserving", **FRACTIONAL, memoryReserved=86, nodeSelector={"kubernetes.io/hostname": "four"}
        )
        lab.node("five").machine.fs.write(sysfs_folder(FLEX), sriov_numvfs=1)
        lab.node("five").machine.plug(FLEX)

        expected = {"memory.max": "16000", "tiles": "2", "millicores": "1000"}
        wait_until("example 3", lambda: labels("three").items() >= expected.items())
        assert (
            allocatable(lab, "three").items()
            >= {f"gpu.intel.com/{key}": int(n) for key, n in expected.items()}.items()
        )
        wait_until("example 4", lambda: labels("four").get("memory.max") == "8000")
        wait_until("example 5", lambda: labels("five") == {"tiles": "0"})
        wait_until("example 6", lambda: labels("six").get("gpu-numbers2") == "Z.6.7.8.9")

        lab.kubectl("label", "node", "three", "gpu.intel.com/xe-links=0.0-1.0")
        patch(lab, "gpupool/default", spec={"mode": "Observe", "fractional": False})
        wait_until("the pool's labels to go", lambda: "memory.max" not in labels("three"))
        assert labels("three").items() >= {"xe-links": "0.0-1.0", "product": "Flex_170"}.items()
        assert allocatable(lab, "three").keys() == {"cpu", "memory", "pods"}
