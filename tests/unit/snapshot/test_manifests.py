import json

import msgspec

from gpuherd.snapshot.files import TYPES
from gpuherd.snapshot.manifests import from_json


def test_an_item_of_a_live_list_is_converted_from_an_older_version():
    request = {"name": "gpu", "deviceClassName": "gpu.example.com"}
    item = {"metadata": {"name": "it", "uid": "1"}, "spec": {"devices": {"requests": [request]}}}
    raw = msgspec.Raw(json.dumps(item).encode())
    [(_, claim)] = from_json(raw, TYPES, "resource.k8s.io/v1beta1", "ResourceClaim")
    assert claim.spec.devices.requests[0].exactly.device_class_name == "gpu.example.com"
