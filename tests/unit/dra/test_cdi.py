import json
import os

import pytest
from msgspec.structs import replace

from gpuherd.apis.cdi import ContainerEdits
from gpuherd.apis.k8s.core import Pod
from gpuherd.dra.agent.cdi import ClaimFiles, cdi_ids, last_answer
from gpuherd.dra.by_path import links_by_request, requests_per_container
from gpuherd.util.codec import from_builtins
from gpuherd.util.errors import HerdError
from tests.support.helpers import claim, gpu, grant

TWO = claim("c", grant(3, "first"), grant(4, "second"))


def cards(**numbers):
    found = [
        gpu(int(bus[1:]), device_nodes=(f"/dev/dri/card{n}",), by_path={bus: f"card{n}"})
        for bus, n in numbers.items()
    ]
    return {one.name: one for one in found}


@pytest.fixture
def write(tmp_path):
    files = ClaimFiles(tmp_path / "cdi", tmp_path / "links")
    return lambda gpus, held=TWO: files.write(held, [], gpus, "/run/limits")


def nodes_in(tmp_path):
    devices = [
        device for path in (tmp_path / "cdi").iterdir() for device in json.loads(path.read_text())["devices"]
    ]
    return {
        device["name"]: [node["path"] for node in device["containerEdits"]["deviceNodes"]]
        for device in devices
        if "." not in device["name"]
    }


def test_files_follow_the_hardware(write, tmp_path):
    assert write(cards(b3=0, b4=1))
    assert not write(cards(b3=0, b4=1))
    assert write(cards(b3=1, b4=0))
    assert nodes_in(tmp_path) == {"uid-c-first": ["/dev/dri/card1"], "uid-c-second": ["/dev/dri/card0"]}
    assert str((tmp_path / "links/uid-c/first/b3").readlink()) == "../card1"


def test_a_lost_gpus_nodes_are_not_left_for_another_to_inherit(write, tmp_path):
    write(cards(b3=0, b4=1))
    write(cards(b4=0))
    assert nodes_in(tmp_path) == {"uid-c-second": ["/dev/dri/card0"]}
    write({})
    assert nodes_in(tmp_path) == {}


def test_with_no_pod_to_read_every_request_gets_every_link(write, tmp_path):
    write(cards(b3=0, b4=1), claim("c", *TWO.grants, used_together=requests_per_container(None, [TWO])))
    assert sorted(path.name for path in (tmp_path / "links/uid-c/second").iterdir()) == ["b3", "b4"]


@pytest.mark.parametrize(("user_of_second", "groups"), [("a", 1), ("b", 0)])
def test_extended_resources_of_one_container_are_used_together(user_of_second, groups):
    mappings = [
        {"containerName": "a", "requestName": "first"},
        {"containerName": user_of_second, "requestName": "second"},
    ]
    pod = {
        "metadata": {"name": "p"},
        "spec": {"containers": [{"name": "a"}, {"name": "b"}]},
        "status": {"extendedResourceClaimStatus": {"resourceClaimName": "c", "requestMappings": mappings}},
    }
    assert (
        requests_per_container(from_builtins(pod, Pod), [TWO]) == requests_per_container(None, [TWO])[:groups]
    )


@pytest.mark.parametrize("uid", ["", "..", "../../etc", "a/b"])
def test_a_uid_is_never_a_path(tmp_path, uid):
    with pytest.raises(HerdError, match="not a valid UID"):
        ClaimFiles(tmp_path, tmp_path).remove(uid)


def test_links_are_left_to_a_toolkit_that_makes_its_own():
    gpus = cards(b3=0, b4=1)
    gpus[gpu(3).name] = replace(gpus[gpu(3).name], toolkit_edits=ContainerEdits())
    assert links_by_request(TWO, [], gpus) == {"first": {}, "second": {"b4": "card1"}}
    together = replace(TWO, used_together=requests_per_container(None, [TWO]))
    assert links_by_request(together, [], gpus)["second"] == {"b3": "card0", "b4": "card1"}


def test_each_answer_leads_with_new_ids_and_the_old_ones_stay_valid(write, tmp_path):
    pair = claim("c", grant(3), grant(4))
    answers = [ids for number in (1, 2, 3) for ids in cdi_ids(replace(pair, answers=number))]
    write(cards(b3=0, b4=1), replace(pair, answers=3))
    (spec,) = (json.loads(path.read_text()) for path in (tmp_path / "cdi").iterdir())
    assert len({ids[0] for ids in answers}) == 6
    assert {f"{spec['kind']}={device['name']}" for device in spec["devices"]} == set().union(*answers)
    assert last_answer(set().union(*answers)) == 3


def test_device_nodes_are_open_to_every_user_of_the_container(write, tmp_path):
    write(cards(b3=0, b4=1))
    (spec,) = (json.loads(path.read_text()) for path in (tmp_path / "cdi").iterdir())
    nodes = [node for device in spec["devices"] for node in device["containerEdits"]["deviceNodes"]]
    assert {node["fileMode"] for node in nodes} == {0o666}


def test_under_selinux_the_links_get_the_type_that_containers_may_read(write, tmp_path):
    write(cards(b3=0, b4=1))
    paths = [tmp_path / "links/uid-c/first", tmp_path / "links/uid-c/first/b3"]
    try:
        for path in paths:
            os.setxattr(
                path, "security.selinux", b"system_u:object_r:container_var_lib_t:s0", follow_symlinks=False
            )
    except OSError as error:
        pytest.skip(f"files cannot be labelled here: {error}")
    write(cards(b3=0, b4=1))
    labels = {os.getxattr(path, "security.selinux", follow_symlinks=False).rstrip(b"\0") for path in paths}
    assert labels == {b"system_u:object_r:container_file_t:s0"}
