"""The admission webhook that sends GPU pods to gpuherd's own scheduler."""

import base64

from aiohttp import web
from msgspec import field

from gpuherd.apis.gpuherd.names import SCHEDULER_NAME
from gpuherd.apis.k8s.core import DEFAULT_SCHEDULER, PodSpec
from gpuherd.extender.controller.routes import MAX_BODY, json_response, read_json
from gpuherd.placement.requests import asks_for_gpus
from gpuherd.util.codec import Record, encode

_PATCH = base64.b64encode(
    encode([{"op": "add", "path": "/spec/schedulerName", "value": SCHEDULER_NAME}])
).decode()


class _NewPod(Record, frozen=True):
    spec: PodSpec  # only the spec, since the pod may have no name yet


class _Request(Record, frozen=True):
    uid: str
    pod: _NewPod = field(name="object")


class _Review(Record, frozen=True):
    request: _Request


def webhook_application() -> web.Application:
    application = web.Application(client_max_size=MAX_BODY)
    application.router.add_post("/mutate", _mutate)
    return application


async def _mutate(request: web.Request) -> web.Response:
    """Assigns a GPU pod to gpuherd's scheduler, unless the pod names a node or another scheduler."""
    admission: _Request = (await read_json(request, _Review)).request
    spec, response = admission.pod.spec, {"uid": admission.uid, "allowed": True}
    undecided = spec.scheduler_name == DEFAULT_SCHEDULER and not spec.node_name
    if undecided and any(map(asks_for_gpus, spec.all_containers)):
        response |= {"patchType": "JSONPatch", "patch": _PATCH}
    return json_response(
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    )
