"""Steps that change what a claim asks for."""

import json
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from itertools import islice

from gpuherd.allocation.asks import Rule
from gpuherd.allocation.codes import Code
from gpuherd.allocation.expressions import ATTRIBUTES, Read
from gpuherd.explanation.devices import DeviceSieve
from gpuherd.explanation.fixes.steps import Step, append, drop, escaped, patched, put
from gpuherd.explanation.sieve import Stand
from gpuherd.explanation.study import Study
from gpuherd.explanation.wording import amount, named
from gpuherd.model.codec import to_plain
from gpuherd.model.taints import Taint, Toleration
from gpuherd.model.words import counted, joined

EXAMPLES = 2000  # devices that are looked at for what may have been meant
_MIXED_CASES = 20


def unmet(study: Study, code: Code | None = None) -> Iterator[tuple[str, DeviceSieve, Stand]]:
    """Each request that has too few devices on a node, on the nearest nodes first.

    With a code: where devices with that code would be enough, it is they that are in the way.
    """
    later: list[tuple[str, DeviceSieve, Stand]] = []
    for place in study.places:
        for need, (_, nearest) in zip(study.needs, place.stands, strict=True):
            for sieve in () if nearest.enough else need:
                if isinstance(sieve, DeviceSieve) and not sieve.want.resource:
                    stand = sieve.but_for(code, place.node) if code else sieve.on(place.node)
                    if stand:
                        yield place.node, sieve, stand
                    elif len(later) < _MIXED_CASES:
                        later.append((place.node, sieve, sieve.on(place.node)))
    yield from later


def where(sieve: DeviceSieve) -> str:
    return f"request {sieve.want.label.partition(' ')[0]} of {named(sieve.want.source)}"


def similar(name: str, known: Iterable[str]) -> list[str]:
    """What may have been meant, the likeliest first."""
    spelt, lower = {one.lower(): one for one in sorted(known) if one != name}, name.lower()
    containing = sorted((one for one in spelt if re.search(rf"\b{re.escape(lower)}\b", one)), key=len)
    close = get_close_matches(lower, spelt) or get_close_matches(lower.rpartition("/")[2], spelt)
    return [spelt[one] for one in dict.fromkeys([*close[:1], *containing, *close])] if name else []


def toleration_text(taints: Iterable[Taint]) -> tuple[list[Toleration], str]:
    """The narrowest that will do, and those as a manifest has them."""
    found = list(dict.fromkeys(Toleration(one.key, value=one.value, effect=one.effect) for one in taints))
    texts = [json.dumps(to_plain(one)) for one in found]
    return found, f"the toleration{'s' * (len(found) > 1)} {joined(texts)}"


def tolerate(study: Study) -> Iterator[Step]:
    for node, sieve, stand in unmet(study, Code.TAINTED):
        if taints := [one.taint for device in stand.blocked for one in sieve.standing(device).taints]:
            want, (tolerations, text) = sieve.want, toleration_text(taints)
            operations = append(f"{want.pointer}/tolerations", want.spec.tolerations, tolerations)
            yield patched(want.source, f"add {text} to {where(sieve)}", node, *operations)


def ask_for_less(study: Study) -> Iterator[Step]:
    """The largest amount that fits, on whichever node."""
    found = []
    for node, sieve, stand in unmet(study, Code.INSUFFICIENT_CAPACITY):
        standings = [sieve.standing(device) for device in stand.blocked]
        name = next((one.lacks or one.short for one in standings if not one.has_room), "")
        if asked := sieve.want.amounts.get(name):
            most = min(sieve.most(device, name) for device in stand.blocked)
            more = stand.absent or any(one.miss or one.held or one.taints for one in standings)
            if 0 < most < asked.nanos:
                found.append(
                    (bool(more or study.barrier(node)), -most / asked.nanos, node, sieve, name, most)
                )
    for *_, node, sieve, name, most in sorted(found, key=lambda one: one[:2]):
        want = sieve.want
        message = f"ask for {amount(most)} of {name}, not {want.amounts[name].shortest}, in {where(sieve)}"
        operation = put(f"{want.pointer}/capacity/requests/{escaped(name)}", amount(most))
        yield patched(want.source, message, node, operation)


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
    """Of classes, capacities, and the attributes of constraints."""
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
    for node, sieve, stand in islice(unmet(study, Code.INSUFFICIENT_CAPACITY), _MIXED_CASES):
        for standing in map(sieve.standing, stand.blocked[:1]):
            name, pointer = standing.lacks, f"{sieve.want.pointer}/capacity/requests/"
            for other in similar(name, standing.free) if name and name not in standing.free else ():
                move = {"op": "move", "from": pointer + escaped(name), "path": pointer + escaped(other)}
                yield patched(
                    sieve.want.source, f"ask for {other}, not {name}, in {where(sieve)}", node, move
                )
    for rule in dict.fromkeys(
        rule for want in solution.asks.wants for rule in want.rules if solution.outcomes
    ):
        facts = solution.solver.selectors.facts
        if not any(facts(Read(ATTRIBUTES, *rule.attribute.rpartition("/")[::2]))):
            yield from _other_attributes(rule, study)


def attribute_names(study: Study, devices: Iterable[int], field: str) -> set[tuple[str, str]]:
    """With their domains. Some of the devices stand for all."""
    inventory, known = study.solution.solver.inventory, set[tuple[str, str]]()
    for device in islice(devices, EXAMPLES):
        for key in getattr(inventory.devices[device], field):
            domain, _, name = key.rpartition("/")
            known.add((domain or inventory.driver_of(device), name))
    return known


def _other_attributes(rule: Rule, study: Study) -> Iterator[Step]:
    sieves = (one for one in study.sieves if isinstance(one, DeviceSieve) and rule in one.want.rules)
    free = (
        device for one in sieves for fate, group in one.groups.items() if not fate.code for device in group
    )
    domains = {name: domain for domain, name in sorted(attribute_names(study, free, ATTRIBUTES))}
    name, field = rule.attribute.rpartition("/")[2], str(rule).partition(" ")[0]
    for other in [name] * (name in domains) + similar(name, domains):
        meant = f"{domains[other]}/{other}"
        message = f"name {meant}, not {rule.attribute}, as the {field} of {named(rule.source)}"
        yield patched(rule.source, message, "", put(f"{rule.pointer}/{field}", meant))
