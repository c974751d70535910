"""Telling a pod's owner what gpuherd did to it."""

import hashlib
import logging
from datetime import UTC, datetime

from gpuherd.kube.client import Client
from gpuherd.kube.errors import ApiError
from gpuherd.model.core import Event, EventSource, EventSubject, Pod
from gpuherd.model.meta import ObjectMeta

log = logging.getLogger(__name__)


async def tell(client: Client, pod: Pod, reason: str, message: str, *, warning: bool = True) -> None:
    """The same words make the same Event, so a retry adds none. A refusal holds nothing up."""
    namespace, uid = pod.metadata.namespace, pod.metadata.uid
    digest = hashlib.sha256(f"{uid} {reason} {message}".encode()).hexdigest()[:16]
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    event = Event(
        metadata=ObjectMeta(f"{pod.name[:200].rstrip('.-')}.{digest}", namespace),
        involved_object=EventSubject("v1", "Pod", namespace, pod.name, uid),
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
        log.info("pod %s: %s", pod.key, message)
    except ApiError as error:
        if not error.outdated:
            log.warning("pod %s: %s; and no Event says so: %s", pod.key, message, error)
