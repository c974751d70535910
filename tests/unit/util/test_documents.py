import msgspec
import pytest

from gpuherd.apis.k8s.core import Node
from gpuherd.snapshot.files import TYPES
from gpuherd.snapshot.manifests import read_objects
from gpuherd.util.codec import decode_stored
from gpuherd.util.documents import MAX_BYTES, parse_documents


@pytest.mark.parametrize(
    "content",
    [
        b"a: [1]\n",
        b"\xef\xbb\xbfa: [1]\r\n",
        "a: [1]\r\n".encode("utf-16"),
        b"---\n# nothing\n---\na: [1]\n...\n",
        b'{\n\t"a": [1]\n}',
    ],
)
def test_files_as_people_save_them(content):
    assert parse_documents(content) == [{"a": [1]}]


def test_json_is_read_as_json():
    assert parse_documents(rb'{"a": "\ud83d\ude00", "b": 1e3}') == [{"a": "\U0001f600", "b": 1000}]


def test_yaml_has_no_dates_and_no_base_60():
    assert parse_documents(b"[2026-13-45, 12:30, =, 0x1f]") == [["2026-13-45", "12:30", "=", 31]]


def alias_bomb():
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join(["l0: &l0 [x]", *levels]).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b"a: 1\n b: 2\n", "line 2", id="syntax"),
        pytest.param("é:\r\n\tb: 1".encode(), r"line 2: .*'\\t'", id="tab"),
        pytest.param(b"a: \xff", "can't decode", id="encoding"),
        pytest.param(b"a: !!python/name:os.system", "constructor", id="code"),
        pytest.param(b"a: " + b"[" * 100 + b"]" * 100, "nested", id="depth"),
        pytest.param(b'{"a":' * 100_000, "nest", id="JSON depth"),
        pytest.param(b"#" * (MAX_BYTES + 1), "larger than", id="size"),
        pytest.param(alias_bomb(), "more than 500000 values", id="aliases"),
    ],
)
def test_refusals_name_the_cause(content, cause):
    with pytest.raises(ValueError, match=cause):
        parse_documents(content)


def test_a_null_is_dropped_from_a_stored_object_but_another_error_stays():
    text = b'{"metadata": {"name": "a", "labels": null}, "spec": {"unschedulable": %s}}'
    assert decode_stored(text % b"true", Node).spec.unschedulable
    with pytest.raises(msgspec.ValidationError, match="unschedulable"):
        decode_stored(text % b"3", Node)


def test_only_what_is_nested_too_deep_is_dropped_from_a_stored_object():
    text = '{"a": "]]\\\\\\"[{", "deep": ' + '[{"b":' * 2000 + "1" + "}]" * 2000 + ', "z": [1]}'
    found = decode_stored(text.encode(), dict)
    assert (found["a"], found["z"], str(found["deep"]).count("[")) == (']]\\"[{', [1], 49)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("kind: Pod\nmetadata:\n  name:\u00a0a\n  namespace: b\n", 3),
        ("kind: Pod\nmetadata:\u00a0\n  name: a\n", 2),
        ("kind: Pod\nmetadata:\n\u00a0\u00a0name: a\n", 3),
        ("limits:\n  memory:\u202f4Gi\n", 2),
        ("args:\n-\u00a0one\n", 2),
    ],
)
def test_a_no_break_space_in_the_place_of_a_plain_one_is_named(text, line):
    with pytest.raises(ValueError, match=f"line {line}: it has a .*no-break space"):
        parse_documents(text.encode())


def test_a_no_break_space_in_a_value_or_a_comment_is_text():
    text = "# note:\u00a0this\nprice: 5\u00a0EUR\nscript: |\n  a:\u00a0b\n  \u00a0c\n"
    assert parse_documents(text.encode()) == [{"price": "5\u00a0EUR", "script": "a:\u00a0b\n\u00a0c\n"}]


@pytest.mark.parametrize("kind", ["Pod.", ".Pod", "Pod,", '"Pod "'])
def test_a_kind_with_a_stray_character_is_named(kind):
    with pytest.raises(ValueError, match=r"there is no kind '.*Pod.*', but there is Pod"):
        read_objects(f"apiVersion: v1\nkind: {kind}\nmetadata: {{name: a}}".encode(), TYPES)
