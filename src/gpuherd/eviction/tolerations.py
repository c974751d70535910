"""How long a pod may stay on a tainted GPU."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal

import msgspec

from gpuherd.apis.k8s.core import Pod
from gpuherd.apis.k8s.taints import NO_EXECUTE, TOLERATIONS_ANNOTATION, Taint, Toleration
from gpuherd.util.codec import decode
from gpuherd.util.errors import HerdError

AT_ONCE = datetime.fromtimestamp(0, UTC)
_LONGEST_TEXT = 8192


class _AnnotatedToleration(Toleration, frozen=True, forbid_unknown_fields=True):
    """A toleration from an annotation. No API server has validated it, so unknown fields are errors."""

    operator: Literal["", "Equal", "Exists"] = "Equal"
    effect: Literal["", "NoSchedule", "NoExecute"] = ""


def tolerations_from_annotation(pod: Pod) -> Sequence[Toleration]:
    """Returns the GPU tolerations in the pod's annotation. Raises HerdError if they are malformed."""
    text = pod.metadata.annotations.get(TOLERATIONS_ANNOTATION, "").removeprefix("\ufeff").strip()
    try:
        if len(text) > _LONGEST_TEXT:
            raise HerdError(f"it has more than {_LONGEST_TEXT} characters")
        written = decode(text or "[]", tuple[_AnnotatedToleration, ...] | _AnnotatedToleration)  # type: ignore[arg-type]
        listed: Sequence[Toleration] = written if isinstance(written, tuple) else (written,)
        if any(not toleration.key and toleration.operator != "Exists" for toleration in listed):
            raise HerdError("a toleration with no key needs the operator Exists")
    except (msgspec.DecodeError, HerdError) as error:
        raise HerdError(f"{TOLERATIONS_ANNOTATION} is no JSON list of tolerations: {error!s:.300}") from error
    return listed


def eviction_time(
    taint: Taint, tolerations: Sequence[Toleration], arrived: datetime | None
) -> datetime | None:
    """Returns when a pod must leave a GPU with a taint that evicts, or None for never.

    `arrived` is when the pod reached its node, if a scheduler has placed it by these tolerations.
    """
    matching = [toleration for toleration in tolerations if toleration.names(taint)]
    tolerated = any(toleration.effect in ("", taint.effect) for toleration in matching)
    if tolerated and arrived and taint.time_added and arrived > taint.time_added:
        return None  # the pod was placed in spite of the taint, and each replacement would be too
    seconds = [
        toleration.toleration_seconds for toleration in matching if toleration.effect in ("", NO_EXECUTE)
    ]
    times = [second for second in seconds if second is not None]
    if len(times) < len(seconds):
        return None
    if not times or min(times) <= 0 or not taint.time_added:
        return AT_ONCE  # whatever the node's clock says
    try:
        return (taint.time_added + timedelta(seconds=min(times))).astimezone(UTC)
    except OverflowError:
        return None
