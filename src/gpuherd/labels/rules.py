"""Parses rules, and runs them in order on a node's features."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from msgspec import ValidationError
from msgspec.structs import replace

from gpuherd.apis.external.nfd import MATCHED, FeatureMatcherTerm, FeatureRule
from gpuherd.apis.gpuherd.features import Features
from gpuherd.labels.matching import Matched, RuleError, check, match
from gpuherd.util.codec import from_builtins, place_and_cause, without_nulls

MAX_TEMPLATE_BYTES = 64 * 1024  # as in NFD

MAX_OPERANDS = 2000  # in one rule
MAX_STEPS = 200_000  # elements that one rule looks at on one node
MAX_VARS = 10_000  # with the labels of all rules

Expand = Callable[[str, list[Matched]], str]  # runs a Go template on each match, or raises RuleError


class ParsedRule(NamedTuple):
    """A rule and where it was written. If the rule is unusable, `rule` is None and `error` says why."""

    owner: str  # an object's key, or a file
    name: str
    rule: FeatureRule | None
    error: str = ""
    malformed: bool = False  # NFD's schema would have rejected it

    def __str__(self) -> str:
        return f"rule {self.name[:100]!r} of {self.owner}"


class RuleResult(NamedTuple):
    """The result of one rule on one node: its output, the reason why it did not match, or an error."""

    entry: ParsedRule
    output: FeatureRule | None = None  # with its templates expanded, if it has matched
    reason: str = ""  # why the rule has not matched
    error: str = ""


def parse_rules(owner: str, written: Iterable[Any]) -> Iterator[ParsedRule]:
    """Parses and checks each rule. An invalid rule is yielded with its error, and affects no other."""
    for index, plain in enumerate(written):
        name = str(plain.get("name", index)) if isinstance(plain, dict) else str(index)
        try:
            rule = from_builtins(without_nulls(plain), FeatureRule)
            _check(rule)
        except (ValidationError, RecursionError) as error:
            yield ParsedRule(owner, name, None, place_and_cause(error), malformed=True)
        except RuleError as error:
            yield ParsedRule(owner, name, None, str(error))
        else:
            yield ParsedRule(owner, name, rule)


def run_rules(
    rules: Iterable[ParsedRule], features: Features, expand: Expand
) -> tuple[list[RuleResult], Features]:
    """Runs the rules in order. Returns their results, and the features with `rule.matched` added.

    `rule.matched` holds the labels and vars that earlier rules have set. It exists once a rule has run
    without an error.
    """
    features, results = replace(features, attributes=dict(features.attributes)), []
    earlier = dict(features.attributes.get(MATCHED, {}))
    for entry in rules:
        if not entry.rule:
            results.append(RuleResult(entry, error=entry.error))
            continue
        try:
            output = _output(entry.rule, features, expand)
            if (
                isinstance(output, FeatureRule)
                and len(earlier) + len(output.labels) + len(output.vars) > MAX_VARS
            ):
                raise RuleError(f"with it, the rules set more than {MAX_VARS} labels and vars")
        except RuleError as error:
            results.append(RuleResult(entry, error=str(error)))
            continue
        if isinstance(output, str):
            results.append(RuleResult(entry, reason=output))
        else:
            results.append(RuleResult(entry, output))
            earlier |= output.labels | output.vars
        features.attributes[MATCHED] = earlier
    return results, features


def _check(rule: FeatureRule) -> None:
    if (
        sum(1 + len(expression.value) for term in rule.terms for expression in term.expressions.values())
        > MAX_OPERANDS
    ):
        raise RuleError(f"it has more than {MAX_OPERANDS} expressions and values")
    for term in rule.terms:
        for key, expression in term.expressions.items():
            try:
                check(expression)
            except RuleError as error:
                raise RuleError(f"{key} of {term.feature}: {error}") from None
    if max(len(rule.labels_template.encode()), len(rule.vars_template.encode())) > MAX_TEMPLATE_BYTES:
        raise RuleError(f"a template is longer than {MAX_TEMPLATE_BYTES // 1024} KiB")


def _output(rule: FeatureRule, features: Features, expand: Expand) -> FeatureRule | str:
    """Returns the rule with its templates expanded if it matches, or else the reason why it does not."""
    if sum(_steps(term, features) for term in rule.terms) > MAX_STEPS:
        raise RuleError(f"it looks at more than {MAX_STEPS} elements")
    matches: list[Matched] = []
    reasons = []
    for branch in rule.match_any:
        if isinstance(matched := match(branch.match_features, features), str):
            reasons.append(matched)
            continue
        matches.append(matched)
        if not (rule.labels_template or rule.vars_template):
            break
    if reasons and not matches:
        return f"no entry of matchAny holds: {'; '.join(reasons[:3])}"
    if rule.match_features:
        if isinstance(matched := match(rule.match_features, features), str):
            return matched
        matches.append(matched)

    def expanded(template: str) -> dict[str, str]:
        return dict(_pairs(expand(template, matches))) if template and matches else {}

    labels, variables = expanded(rule.labels_template), expanded(rule.vars_template)
    return replace(rule, labels=labels | rule.labels, vars=variables | rule.vars)


def _steps(term: FeatureMatcherTerm, features: Features) -> int:
    """Returns an estimate of how many elements the term looks at."""
    name = term.feature.lower()
    named = len(features.flags.get(name, ())) + len(features.attributes.get(name, ()))
    instances = len(features.instances.get(name, ()))
    return (named if term.match_name else 0) + (1 + instances) * max(1, len(term.expressions))


def _pairs(text: str) -> Iterator[tuple[str, str]]:
    for line in filter(None, map(str.strip, text.split("\n"))):
        key, equals, value = line.partition("=")
        if not equals:
            raise RuleError(f"its template gives the line {line[:64]!r}, which is not KEY=VALUE")
        yield key, value
