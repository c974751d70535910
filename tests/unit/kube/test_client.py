from gpuherd.apis.k8s.core import Node
from gpuherd.apis.k8s.meta import ObjectMeta
from gpuherd.kube.client import Client
from gpuherd.kube.credentials import Credentials, RestConfig


async def test_a_guarded_merge_patch_needs_no_metadata_of_its_own(monkeypatch):
    sent = []

    async def record(*_, body):
        sent.append(body)

    async with Client(Credentials(lambda: RestConfig("https://unused.test")), "test") as client:
        monkeypatch.setattr(client, "_call", record)
        node = Node(ObjectMeta("a", resource_version="7"))
        await client.merge_patch(node, {"spec": {"unschedulable": True}}, unchanged=True)
    assert sent == [{"spec": {"unschedulable": True}, "metadata": {"resourceVersion": "7"}}]
