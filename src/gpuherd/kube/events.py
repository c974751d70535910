"""Events, which tell people what gpuherd did to a pod or saw on a node."""

import hashlib
import logging
from datetime import UTC, datetime

from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.core import Event, EventSource, EventSubject, Node
from gpuherd.apis.k8s.meta import ApiObject, ObjectMeta
from gpuherd.kube.client import Client
from gpuherd.kube.errors import ApiError

log = logging.getLogger(__name__)


async def emit_event(
    client: Client,
    about: ApiObject,
    reason: str,
    message: str,
    *,
    warning: bool = True,
    occasion: object = "",
    dedup_key: str = "",
    insist: bool = False,
) -> None:
    """Creates an Event about an object.

    The Event's name is a digest of the object, `reason`, `message` and `occasion`, so a retry adds no
    duplicate. Pass `dedup_key` to replace a message that may vary in that digest. An error from the server is
    only logged; with `insist`, one that may be temporary is raised.
    """
    namespace, uid, subject = (
        about.metadata.namespace,
        about.metadata.uid,
        f"{about.kind.lower()} {about.key}",
    )
    message = message.encode(errors="replace").decode()
    digest = hashlib.sha256(f"{uid} {reason} {dedup_key or message} {occasion}".encode()).hexdigest()[:16]
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    event = Event(
        metadata=ObjectMeta(f"{about.name[:200].rstrip('.-')}.{digest}", namespace or "default"),
        involved_object=EventSubject(about.api_version, about.kind, namespace, about.name, uid),
        reason=reason,
        message=message[:1000],
        type="Warning" if warning else "Normal",
        source=EventSource("gpuherd"),
        count=1,
        first_timestamp=now,
        last_timestamp=now,
    )
    try:
        await client.create(event)
        log.info("%s: %s", subject, message)
    except ApiError as error:
        if insist and not (error.is_conflict_or_gone or error.refused):
            raise
        if not error.is_conflict_or_gone:
            log.warning("%s: %s; the Event could not be created: %s", subject, message, error)


async def emit_node_event(client: Client, herd_node: HerdNode | None, reason: str, message: str) -> None:
    """Creates a Normal Event on the Node that owns the HerdNode.

    The Event goes on the Node because a deleted object cannot record who deleted it, or why.
    """
    if not herd_node:
        return
    for owner in herd_node.metadata.owner_references[:1]:
        node = Node(metadata=ObjectMeta(owner.name, uid=owner.uid))
        await emit_event(client, node, reason, message, warning=False, occasion=datetime.now(UTC))
