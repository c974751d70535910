"""Sharing equal parts between cached objects."""

import json
import sys

from gpuherd.apis.gpuherd.rollout import DesiredProfile
from gpuherd.apis.k8s.core import Node, Pod
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.apis.k8s.resource import Device
from gpuherd.util.codec import decode, encode
from gpuherd.util.interning import Interner
from gpuherd.util.overlay import Overlay


def pod(name, image_pull="Always"):
    container = {"name": "main", "env": [{"name": "PULL", "value": image_pull}]}
    plain = {"metadata": {"name": name, "namespace": "research"}, "spec": {"containers": [container]}}
    return decode(json.dumps(plain), Pod)


def test_objects_stay_equal_and_share_what_they_have_in_common():
    interned = Interner()
    first, other, last = (interned(one) for one in (pod("a"), pod("b", "Never"), pod("c")))
    assert (first, other, last) == (pod("a"), pod("b", "Never"), pod("c"))
    assert first.spec is last.spec
    assert first.metadata.namespace is other.metadata.namespace


def test_values_that_only_python_takes_for_equal_stay_apart():
    interned = Interner()
    values = [interned(Device("gpu", {"one": {"int": value}})) for value in (1, True, 1.0)]
    assert [type(one.attributes["one"]["int"]) for one in values] == [int, bool, float]


def test_it_keeps_what_is_common_and_lets_go_of_the_rest():
    interned = Interner()
    first = interned(pod("first"))
    held = sys.getrefcount(first)
    for number in range(10_000):
        last = interned(pod(f"pod-{number}"))
    assert last.spec is first.spec
    assert sys.getrefcount(first) == held - 1


def test_a_default_that_other_objects_spell_out_is_still_left_out():
    interned = Interner()
    interned(decode('{"mixed": "false"}', dict[str, str]))
    assert encode(interned(DesiredProfile("p"))) == b'{"name":"p"}'


def node(name, zone="a", **more):
    labels = {"host": name, "zone": zone, **{f"feature-{number}": "true" for number in range(10)}, **more}
    return Node(metadata=ObjectMeta(name, labels=labels, annotations=labels.copy()))


def test_labels_that_differ_in_little_are_stored_as_the_difference_and_read_as_before():
    interned = Interner()
    nodes = [node("first"), node("second"), node("third", "b"), node("fourth", more="keys")]
    kept = list(map(interned, nodes))
    assert [type(each.metadata.labels) for each in kept] == [dict, Overlay, Overlay, dict]
    assert {type(each.metadata.annotations) for each in kept} == {dict}
    assert (kept, nodes, encode(kept)) == (nodes, list(map(interned, kept)), encode(nodes))
    for overlay, plain in ((kept[n].metadata.labels, nodes[n].metadata.labels) for n in (1, 2)):
        for read in (dict, len, repr, lambda labels: [*labels.items(), *labels.keys(), *labels.values()]):
            assert read(overlay) == read(plain)
        for key in ("host", "zone", "feature-0", "absent"):
            assert (key in overlay, overlay.get(key, "")) == (key in plain, plain.get(key, ""))
    assert kept[1].metadata.labels != kept[2].metadata.labels


def test_a_new_version_takes_its_unchanged_parts_from_the_last_however_old_that_is():
    last = Interner()(pod("a"))
    renamed, changed = (Interner()(new, last) for new in (pod("b"), pod("a", "Never")))
    assert (renamed, changed) == (pod("b"), pod("a", "Never"))
    assert renamed.spec is last.spec
    assert changed.metadata is last.metadata
