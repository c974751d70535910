"""The metrics on pending GPU pods."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime

from gpuherd.apis.k8s.core import Pod
from gpuherd.explain.protocol import Cause
from gpuherd.scheduler_sim.reasons import ReasonCode
from gpuherd.util.metrics import Family

_UNEXPLAINED, _FITS = "Unexplained", "Fits"


def waiting_metrics(pods: Collection[Pod], causes: Mapping[str, Cause], now: datetime) -> Iterator[Family]:
    """Yields the number of waiting pods, in all and by reason, and the age of the oldest.

    `causes` holds the explainer's reason codes by pod UID, for the pods that it has simulated.
    """
    yield Family("gpuherd_waiting_pods", "Pods that ask for GPUs and have no node.", (), {(): len(pods)})
    codes = Counter[str]()
    for pod in pods:
        if pod.metadata.uid not in causes:
            codes[_UNEXPLAINED] += 1
        elif cause := causes[pod.metadata.uid]:
            codes.update(cause)
        else:
            codes[_FITS] += 1
    yield Family(
        "gpuherd_waiting_pods_by_reason",
        "Waiting pods, by the codes of `gpuherd why`. A pod with several counts under each.",
        ("reason",),
        {(code,): codes[code] for code in (*map(str, ReasonCode), _UNEXPLAINED, _FITS)},
    )
    oldest = min((pod.metadata.creation_timestamp for pod in pods), default="")  # all in UTC, so they sort
    yield Family(
        "gpuherd_oldest_waiting_pod_age_seconds",
        "The time since the oldest waiting pod was created, or 0 if none waits.",
        (),
        {(): max(0.0, (now - datetime.fromisoformat(oldest)).total_seconds()) if oldest else 0.0},
    )
