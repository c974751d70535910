"""A pod's CPU and memory, as the scores count them."""

import pytest

from gpuherd.apis.k8s.core import Container, ContainerResources, PodSpec
from gpuherd.apis.k8s.pod_resources import amounts_of, cpu_and_memory_of

SMALL = Container("small", resources=ContainerResources(requests={"cpu": "250m"}, limits={"memory": "1Gi"}))
LARGE = Container("large", resources=ContainerResources(requests={"cpu": "2"}, limits={"cpu": "4"}))


@pytest.mark.parametrize(
    "spec",
    [
        PodSpec(containers=(Container("bare"),)),
        PodSpec(containers=(SMALL, LARGE)),
        PodSpec(init_containers=(LARGE,), containers=(SMALL,)),
        PodSpec(containers=(SMALL,), overhead={"memory": "64Mi"}),
        PodSpec(containers=(SMALL,), resources=ContainerResources(requests={"cpu": "3"})),
    ],
)
def test_the_quick_sum_agrees_with_the_general_one(spec):
    amounts = amounts_of(spec)
    assert cpu_and_memory_of(spec) == (amounts["cpu"], amounts["memory"])
