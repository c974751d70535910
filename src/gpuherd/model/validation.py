"""What the API server would refuse in a claim's manifest, where reading on would give a wrong answer."""

from collections.abc import Iterator

from gpuherd.model.dra import MAX_RESULTS, ClaimSpec, ResourceClaim, ResourceClaimTemplate
from gpuherd.model.meta import ApiObject


def mistakes(found: ApiObject) -> Iterator[str]:
    """Each names its field."""
    if isinstance(found, ResourceClaim):
        yield from _in_claim(found.spec, "spec.devices")
    elif isinstance(found, ResourceClaimTemplate):
        yield from _in_claim(found.spec.spec, "spec.spec.devices")


def _in_claim(spec: ClaimSpec, root: str) -> Iterator[str]:
    requests, names = spec.devices.requests, set[str]()
    if len(requests) > MAX_RESULTS:
        yield f"{root}.requests: there may be {MAX_RESULTS} at most"
    for index, request in enumerate(requests):
        at = f"{root}.requests[{index}]"
        if request.name in names:
            yield f"{at}.name: two requests are named {request.name}"
        names |= {request.name, *(f"{request.name}/{one.name}" for one in request.first_available)}
        if bool(request.exactly) == bool(request.first_available):
            yield f"{at}: it needs either exactly or firstAvailable"
        for rank, one in enumerate(request.alternatives):
            place = f"{at}.firstAvailable[{rank}]" if request.first_available else f"{at}.exactly"
            if not one.device_class_name:
                yield f"{place}.deviceClassName: it is missing"
            if one.allocation_mode not in ("", "ExactCount", "All"):
                yield f"{place}.allocationMode: it must be ExactCount or All"
            if one.count < 0 or (one.count and one.allocation_mode == "All"):
                yield f"{place}.count: it must be positive, and absent in mode All"
    for index, constraint in enumerate(spec.devices.constraints):
        at = f"{root}.constraints[{index}]"
        if bool(constraint.match_attribute) == bool(constraint.distinct_attribute):
            yield f"{at}: it needs either matchAttribute or distinctAttribute"
        elif "/" not in (constraint.match_attribute or constraint.distinct_attribute):
            yield f"{at}: the attribute needs its domain, as in example.com/model"
        for name in set(constraint.requests) - names:
            yield f"{at}.requests: no request is named {name}"
