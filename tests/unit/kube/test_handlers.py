"""When an informer calls its handlers, on informers that are filled by hand."""

from gpuherd.apis.k8s.core import Pod, PodSpec
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.kube.client import ListOptions, WatchEvent
from gpuherd.kube.informer import Informer
from gpuherd.util.codec import encode
from gpuherd.util.compression import Compressor


def pod(name, node, version):
    return Pod(ObjectMeta(name, resource_version=str(version)), PodSpec(node_name=node))


def list_into(informer, *pods):
    listed = informer._new_items()
    informer._begin_list()
    for each in pods:
        informer._add_listed(encode(each), listed)
    return listed


def test_a_handler_of_one_part_hears_of_no_other_change():
    informer, keys = Informer(None, ListOptions(Pod)), []
    informer.on_change_of(lambda each: each.spec.node_name, keys.append)

    def heard():
        return [keys.pop() for _ in list(keys)][::-1]

    informer._replace(list_into(informer, pod("a", "x", 1), pod("b", "x", 1), pod("c", "x", 1)), "1")
    assert heard() == ["a", "b", "c"]
    informer._apply(WatchEvent("MODIFIED", encode(pod("a", "x", 2))))
    assert heard() == []
    informer._apply(WatchEvent("MODIFIED", encode(pod("a", "y", 3))))
    informer._apply(WatchEvent("ADDED", encode(pod("d", "x", 4))))
    informer._apply(WatchEvent("DELETED", encode(pod("d", "x", 5))))
    assert heard() == ["a", "d", "d"]
    informer._replace(list_into(informer, pod("a", "y", 6), pod("b", "y", 6), pod("e", "x", 6)), "6")
    assert sorted(heard()) == ["b", "c", "e"]


def test_a_gradual_informer_announces_its_first_list_as_it_arrives_and_only_once():
    informer, seen = Informer(None, ListOptions(Pod), compressor=Compressor(Pod), gradual=True), []
    informer.add_handler(seen.append)
    first = [pod("a", "x", 1), pod("b", "x", 1)]
    listed = list_into(informer, *first)
    assert (seen, informer.synced.is_set()) == (first, False)
    informer._replace(listed, "1")
    assert seen == first

    list_into(informer, pod("c", "x", 2))  # a later list that breaks off changes nothing
    assert (seen, list(informer.items)) == (first, ["a", "b"])


def test_a_first_list_that_breaks_off_leaves_nothing_behind_after_the_next():
    informer = Informer(None, ListOptions(Pod), compressor=Compressor(Pod), gradual=True)
    by_node = informer.add_index(lambda each: [each.spec.node_name])
    list_into(informer, pod("gone", "x", 1), pod("moved", "", 1))
    informer._replace(list_into(informer, pod("moved", "y", 2)), "2")
    assert {node: list(by_node.view(node)) for node in by_node.values} == {"y": [pod("moved", "y", 2)]}


def test_during_a_later_list_a_changed_object_stays_in_its_index():
    informer, seen = Informer(None, ListOptions(Pod)), []
    by_node = informer.add_index(lambda each: [each.spec.node_name])
    informer._replace(list_into(informer, pod("a", "", 1), pod("b", "x", 1)), "1")
    informer.add_handler(lambda _: seen.append(by_node.get("x")))
    informer._replace(list_into(informer, pod("a", "", 2), pod("b", "x", 2)), "2")
    assert seen == 4 * [[pod("b", "x", 2)]]
