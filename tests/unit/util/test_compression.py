"""The mapping that keeps its values compressed."""

from copy import copy

from gpuherd.apis.k8s.resource import ResourceClaim
from gpuherd.util.codec import encode, from_builtins
from gpuherd.util.compression import CompressedDict, Compressor, differing_keys


def claim(name, memory="1Gi", **metadata):
    request = {"name": "gpu", "exactly": {"capacity": {"requests": {"memory": memory}}}}
    plain = {"metadata": {"name": name, **metadata}, "spec": {"devices": {"requests": [request]}}}
    return from_builtins(plain, ResourceClaim)


def filled(compressor, *claims):
    values = CompressedDict(compressor)
    values.update((each.key, each) for each in claims)
    return values


def test_it_gives_back_what_was_stored_whichever_value_came_first():
    long = claim("long", annotations={"note": "é☃" + "".join(map(str, range(5000)))})
    claims = [claim("a"), claim("b", "1500m"), claim("c", "1n"), long]
    for order in (claims, claims[::-1]):
        assert dict(filled(Compressor(ResourceClaim), *order)) == {each.key: each for each in claims}


def test_a_value_takes_a_fraction_of_its_json():
    compressor = Compressor(ResourceClaim)
    compressor.compress(claim("a"))
    assert len(compressor.compress(claim("b"))) < len(encode(claim("b"))) / 4


def test_a_copy_keeps_its_values_and_shows_what_has_changed_since():
    values = filled(Compressor(ResourceClaim), claim("same"), claim("changed"), claim("deleted"))
    before = copy(values)
    values.update({"same": claim("same"), "changed": claim("changed", "2Gi"), "added": claim("added")})
    del values["deleted"]
    assert (before["changed"], values["changed"]) == (claim("changed"), claim("changed", "2Gi"))
    assert differing_keys(before, values) == ["changed", "deleted"]
    assert differing_keys(values, before) == ["changed", "added"]
