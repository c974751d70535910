import pytest

from gpuherd.kube.errors import ApiError, Status, UnreachableError
from gpuherd.kube.eviction import EvictionOutcome, evict_pod
from gpuherd.util.codec import from_builtins
from tests.support.helpers import pod

BUDGET = {"causes": [{"reason": "DisruptionBudget", "message": "it needs 2 healthy pods"}]}


class FailingClient:
    def __init__(self, error):
        self._error = error

    async def evict(self, pod, *, dry_run):
        raise self._error


@pytest.mark.parametrize(
    ("code", "details", "outcome", "message"),
    [
        (404, {}, EvictionOutcome.EVICTED, ""),
        (429, BUDGET, EvictionOutcome.BLOCKED_BY_BUDGET, "it needs 2 healthy pods"),
        (429, {}, EvictionOutcome.FAILED, "no"),
        (409, {}, EvictionOutcome.CONFLICT, "no"),
        (403, {}, EvictionOutcome.FORBIDDEN, "no"),
        (500, {}, EvictionOutcome.FAILED, "no"),
    ],
)
async def test_each_error_status_has_an_outcome(code, details, outcome, message):
    error = ApiError(from_builtins({"code": code, "message": "no", "details": details}, Status))
    result = await evict_pod(FailingClient(error), pod())
    assert (result.outcome, result.message) == (outcome, message)
    assert result.error is (None if result.evicted else error)


async def test_no_answer_is_no_outcome():
    with pytest.raises(UnreachableError):
        await evict_pod(FailingClient(UnreachableError()), pod())
