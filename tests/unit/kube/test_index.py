from gpuherd.apis.k8s.core import Pod, PodSpec
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.kube.client import ListOptions
from gpuherd.kube.informer import Informer


def pod_on(node, version):
    return Pod(ObjectMeta("it", "team", resource_version=version), PodSpec(node_name=node))


def test_a_forgotten_object_leaves_the_indexes_and_calls_no_handler():
    informer, calls = Informer(None, ListOptions(Pod)), []
    by_node = informer.add_index(lambda pod: [pod.spec.node_name])
    old, new = pod_on("a", "1"), pod_on("b", "3")
    informer._replace({old.key: old}, "1")
    informer.add_handler(calls.append)
    by_node.add_handler(calls.append)

    informer.forget(old)
    assert (list(by_node.values), calls) == ([], [])

    informer.store_write(new)
    assert (by_node.get("a"), by_node.get("b")) == ([], [new])
