"""The admission webhook that sends GPU pods to gpuherd's own scheduler, and completes HAMi's pods."""

import base64
from collections.abc import Callable
from functools import partial

from aiohttp import web
from msgspec import field

from gpuherd.apis.k8s.core import PodSpec
from gpuherd.extender.admission import Patch, complete_hami_pod, route_gpu_pod
from gpuherd.extender.controller.routes import MAX_BODY, json_response, read_json
from gpuherd.util.codec import Record, encode


class _NewPod(Record, frozen=True):
    spec: PodSpec  # only the spec, since the pod may have no name yet


class _Request(Record, frozen=True):
    uid: str
    pod: _NewPod = field(name="object")


class _Review(Record, frozen=True):
    request: _Request


def webhook_application() -> web.Application:
    """Returns the webhook. Its configuration in the chart decides which pods reach each path."""
    application = web.Application(client_max_size=MAX_BODY)
    application.router.add_post("/mutate", partial(_mutate, route_gpu_pod))
    application.router.add_post("/mutate-hami", partial(_mutate, complete_hami_pod))
    return application


async def _mutate(patch_for: Callable[[PodSpec], Patch], request: web.Request) -> web.Response:
    admission: _Request = (await read_json(request, _Review)).request
    response = {"uid": admission.uid, "allowed": True}
    if patch := patch_for(admission.pod.spec):
        response |= {"patchType": "JSONPatch", "patch": base64.b64encode(encode(patch)).decode()}
    return json_response(
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    )
