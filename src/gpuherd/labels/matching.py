"""Decides whether a node's features satisfy the terms of a rule, and if not, says why."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from operator import ge, gt, le, lt
from typing import Any

from gpuherd.apis.external.nfd import FeatureMatcherTerm
from gpuherd.apis.gpuherd.features import Element, Features, MatchExpression
from gpuherd.util.errors import HerdError

Matched = dict[str, dict[str, list[Element]]]  # by source and feature, as a template sees it

# Each operator's comparisons of the value with its operands.
_ORDERINGS: dict[str, tuple[Callable[[Any, Any], bool], ...]] = {
    "Gt": (gt,),
    "Ge": (ge,),
    "Lt": (lt,),
    "Le": (le,),
    "GtLt": (gt, lt),
    "GeLe": (ge, le),
}
_LISTS = ("In", "NotIn", "InRegexp")
_INTEGER = re.compile("[+-]?[0-9]{1,19}")
_VERSION = re.compile(r"v?([0-9]{1,19})(?:\.([0-9]{1,19}))?(?:\.([0-9]{1,19}))?(?:[-+][0-9A-Za-z.+-]+)?")
_REGEXP_BYTES = 2**20
MAX_PATTERNS = 128  # different InRegexp expressions, in all rules together


class RuleError(HerdError):
    """An error in a rule, for which the whole rule is skipped."""


def check(expression: MatchExpression) -> None:
    """Raises RuleError if the expression is invalid whatever the node."""
    op, operands = expression.op, expression.value
    needed = len(_ORDERINGS.get(op, ()))
    if op in _LISTS and not operands:
        raise RuleError(f"{op} takes one value or more")
    if op not in _LISTS and len(operands) != needed:
        raise RuleError(f"{op} takes {('no value', 'one value', 'two values')[needed]}")
    if op == "InRegexp":
        if len(operands) > 1:
            for pattern in operands:
                _compiled(pattern)
        regexp(*operands)
    bounds = [_ordered(operand, expression) for operand in operands[:needed]]
    if needed == 2 and not expression.type and bounds[0] >= bounds[1]:
        raise RuleError(f"the first value of {op} must be below the second")


@lru_cache(maxsize=MAX_PATTERNS)
def regexp(*patterns: str) -> Callable[[str], object]:
    """Returns a function that searches a text for any of the patterns. Raises RuleError."""
    return _compiled(
        patterns[0] if len(patterns) == 1 else "|".join(f"(?:{pattern})" for pattern in patterns)
    )


def _compiled(pattern: str) -> Callable[[str], object]:
    """Compiles a pattern with RE2, as Go does, so that no search takes more than linear time."""
    import re2  # most processes never need it

    options = re2.Options()
    options.log_errors, options.max_mem = False, _REGEXP_BYTES
    try:
        search: Callable[[str], object] = re2.compile(pattern, options).search
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise RuleError(f"{pattern[:64]!r} is not a valid regular expression: {cause}") from None
    return search


def holds(expression: MatchExpression, value: str | None) -> bool:
    """Returns whether the expression is true of a value. None stands for an element that is absent."""
    op, operands = expression.op, expression.value
    if op in ("Exists", "DoesNotExist") or value is None:
        return op == ("DoesNotExist" if value is None else "Exists")
    if op in ("In", "NotIn"):
        return (value in operands) == (op == "In")
    if op == "InRegexp":
        return bool(regexp(*operands)(value))
    if op in _ORDERINGS:
        pairs = zip(_ORDERINGS[op], operands, strict=True)
        return all(
            compare(_ordered(value, expression), _ordered(operand, expression)) for compare, operand in pairs
        )
    return value == op.removeprefix("Is").lower()


def passes(expressions: dict[str, MatchExpression], instance: Element) -> bool:
    """Returns whether an instance satisfies all the expressions.

    Comparisons run last, so that a false expression takes precedence over the error for a value that is not a
    number, whichever is written first.
    """
    ordered = sorted(expressions.items(), key=lambda item: item[1].op in _ORDERINGS)
    return all(holds(expression, instance.get(name)) for name, expression in ordered)


def match(terms: Iterable[FeatureMatcherTerm], features: Features) -> Matched | str:
    """Returns the elements that matched if all the terms hold, or else the reason why a term does not."""
    matched: Matched = defaultdict(lambda: defaultdict(list))
    for term in terms:
        name, elements = term.feature.lower(), list[Element]()
        if name not in features:
            return f"the node has no feature {name}"
        if term.match_expressions is not None:
            if isinstance(result := _by_expressions(term.match_expressions, name, features), str):
                return result
            elements += result
        if term.match_name:
            if not (named := list(_by_name(term.match_name, name, features))):
                return f"{name} has no element whose name is {term.match_name}"
            elements += named
        source, _, feature = term.feature.partition(".")
        matched[source][feature] += elements
    return {source: dict(by_feature) for source, by_feature in matched.items()}


def _by_expressions(
    expressions: dict[str, MatchExpression], name: str, features: Features
) -> list[Element] | str:
    flags, attributes = features.flags.get(name), features.attributes.get(name)
    instances = [instance for instance in features.instances.get(name, ()) if passes(expressions, instance)]
    if flags is None and attributes is None:
        wanted = " and ".join(f"{key} {expression}" for key, expression in expressions.items())
        if instances:
            return instances
        return f"{name} has no instance with {wanted}" if wanted else f"{name} has no instance"
    elements = []
    for key, expression in sorted(expressions.items()):
        is_flag, value = key in (flags or ()), (attributes or {}).get(key)
        if is_flag and expression.op == "Exists":
            elements.append({"Name": key})
        elif holds(expression, value) and not (is_flag and value is None):
            elements.append({"Name": key} | ({} if attributes is None else {"Value": value or ""}))
        else:
            state = f"is {value[:64]!r}" if value is not None else "is there" if is_flag else "is absent"
            return instances or f"{key} of {name} {state}, and the rule needs {expression}"
    return elements + instances


def _by_name(expression: MatchExpression, name: str, features: Features) -> Iterator[Element]:
    named = [{"Name": flag} for flag in features.flags.get(name, ())]
    named += [{"Name": key, "Value": value} for key, value in features.attributes.get(name, {}).items()]
    yield from sorted(
        (element for element in named if holds(expression, element["Name"])),
        key=lambda element: element["Name"],
    )
    yield from (
        instance
        for instance in features.instances.get(name, ())
        if any(holds(expression, key) for key in instance)
    )


def _ordered(text: str, expression: MatchExpression) -> tuple[int, ...]:
    """Parses an integer or a version, as the expression's type says, into a form that can be compared."""
    if expression.type and (match := _VERSION.fullmatch(text)):
        return tuple(map(int, match.groups("0")))
    if not expression.type and _INTEGER.fullmatch(text):
        return (int(text),)
    raise RuleError(
        f"{expression.op} needs {'versions' if expression.type else 'integers'}, and has {text[:64]!r}"
    )
