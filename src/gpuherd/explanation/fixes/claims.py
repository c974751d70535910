"""Steps that change what a claim asks for."""

import json
from collections.abc import Iterable, Iterator
from difflib import get_close_matches

from gpuherd.allocation.codes import Code
from gpuherd.explanation.devices import DeviceSieve
from gpuherd.explanation.fixes.steps import Step, append, drop, escaped, patched, put
from gpuherd.explanation.sieve import Stand
from gpuherd.explanation.study import Study
from gpuherd.explanation.wording import amount, named
from gpuherd.model.taints import Taint, Toleration
from gpuherd.model.words import counted, joined


def unmet(study: Study) -> Iterator[tuple[str, DeviceSieve, Stand]]:
    """Each request that has too few devices on a node, on the nearest nodes first."""
    for place in study.places:
        for need, (_, nearest) in zip(study.needs, place.stands, strict=True):
            for sieve in () if nearest.enough else need:
                if isinstance(sieve, DeviceSieve) and not sieve.want.resource:
                    yield place.node, sieve, sieve.on(place.node)


def where(sieve: DeviceSieve) -> str:
    return f"request {sieve.want.label.partition(' ')[0]} of {named(sieve.want.source)}"


def similar(name: str, known: Iterable[str]) -> list[str]:
    """What may have been meant, the likeliest first."""
    spelt = {one.lower(): one for one in sorted(known) if one != name}
    containing = sorted(
        (one for one in spelt if name and (name.lower() in one or one in name.lower())), key=len
    )
    close = get_close_matches(name.lower(), spelt)
    return [spelt[one] for one in dict.fromkeys([*close[:1], *containing, *close]) if one]


def toleration_text(taints: Iterable[Taint]) -> tuple[list[Toleration], str]:
    """The narrowest that will do, and those as a manifest has them."""
    found = list(dict.fromkeys(Toleration(one.key, value=one.value, effect=one.effect) for one in taints))
    texts = [
        "{"
        + f"key: {one.key}, {f'value: {json.dumps(one.value)}, ' * bool(one.value)}effect: {one.effect}"
        + "}"
        for one in found
    ]
    return found, f"the toleration{'s' * (len(found) > 1)} {joined(texts)}"


def tolerate(study: Study) -> Iterator[Step]:
    for node, sieve, stand in unmet(study):
        if taints := [one.taint for device in stand.blocked for one in sieve.standing(device).taints]:
            want, (tolerations, text) = sieve.want, toleration_text(taints)
            operations = append(f"{want.pointer}/tolerations", want.spec.tolerations, tolerations)
            yield patched(want.source, f"add {text} to {where(sieve)}", node, *operations)


def ask_for_less(study: Study) -> Iterator[Step]:
    """The largest amount that fits, on whichever node."""
    found = []
    for node, sieve, stand in unmet(study):
        fates = [sieve.fate_of(device) for device in stand.blocked]
        short = [str(fate.detail) for fate in fates if fate.code == Code.INSUFFICIENT_CAPACITY]
        if short and (asked := sieve.want.amounts.get(short[0])):
            most = min(sieve.most(device, short[0]) for device in stand.blocked)
            clear = len(short) == len(fates) and not (stand.absent or study.barrier(node))
            clear = clear and not any(
                sieve.standing(one).held or sieve.standing(one).taints for one in stand.blocked
            )
            found += [(not clear, -most / asked.nanos, node, sieve, short[0], most)] * (
                0 < most < asked.nanos
            )
    for *_, node, sieve, name, most in sorted(found, key=lambda one: one[:2]):
        want = sieve.want
        message = f"ask for {amount(most)} of {name}, not {want.amounts[name].shortest}, in {where(sieve)}"
        yield patched(
            want.source, message, node, put(f"{want.pointer}/capacity/requests/{escaped(name)}", amount(most))
        )


def ask_for_fewer(study: Study) -> Iterator[Step]:
    found = [(node, sieve, stand.available) for node, sieve, stand in unmet(study) if stand.available]
    # Where each request has enough and they clash, fewer may settle it.
    found += [
        (place.node, sieve, count)
        for place in study.places[:1]
        for sieve, _ in place.stands
        if place.enough and isinstance(sieve, DeviceSieve) and not sieve.want.resource
        for count in {sieve.count - 1, sieve.count // 2, 1} - {0, sieve.count}
    ]
    for node, sieve, count in sorted(found, key=lambda one: (bool(study.barrier(one[0])), -one[2])):
        want = sieve.want
        message = (
            f"ask for {counted(count, 'device')}, not {'all' if want.all else want.count}, in {where(sieve)}"
        )
        mode = [put(f"{want.pointer}/allocationMode", "ExactCount")] * want.all
        yield patched(want.source, message, node, *mode, put(f"{want.pointer}/count", count))


def drop_constraint(study: Study) -> Iterator[Step]:
    for place in (place for place in study.places if place.enough):
        for rule in dict.fromkeys(rule for want in study.solution.asks.wants for rule in want.rules):
            message = f"remove the constraint {rule} from {named(rule.source)}"
            yield patched(rule.source, message, place.node, drop(rule.pointer))


def correct_names(study: Study) -> Iterator[Step]:
    """Of classes, and of capacities."""
    solution, classes = study.solution, study.solution.solver.cluster.classes
    for name in (one.about for one in solution.asks.problems if one.code == Code.CLASS_MISSING):
        wants = [want for want in solution.asks.wants if want.spec.device_class_name == name]
        sources = joined(list(dict.fromkeys(named(want.source) for want in wants)))
        for other in similar(name, classes) or list(classes)[: len(classes) == 1]:
            message = f"name the class {other}, not {name}, in {sources}"
            steps = (
                patched(want.source, "", "", put(f"{want.pointer}/deviceClassName", other)) for want in wants
            )
            yield Step(message, tuple(change for step in steps for change in step.changes))
    for node, sieve, stand in unmet(study):
        for standing in map(sieve.standing, stand.blocked[:1]):
            name, pointer = standing.lacks, f"{sieve.want.pointer}/capacity/requests/"
            for other in similar(name, standing.free) if name and name not in standing.free else ():
                move = {"op": "move", "from": pointer + escaped(name), "path": pointer + escaped(other)}
                yield patched(
                    sieve.want.source, f"ask for {other}, not {name}, in {where(sieve)}", node, move
                )
