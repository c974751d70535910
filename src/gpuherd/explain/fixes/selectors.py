"""Candidate fixes that edit a CEL selector."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from gpuherd.explain.analysis import Analysis
from gpuherd.explain.device_filter import FilterStage
from gpuherd.explain.dra_filter import DraFilter
from gpuherd.explain.fixes.candidates import EXAMPLES, attribute_names, similar, unmet, where
from gpuherd.explain.fixes.patches import CandidateFix, drop, patched, put
from gpuherd.explain.text import named, one_line
from gpuherd.scheduler_sim.expressions import ATTRIBUTES, CAPACITY, AttributeRef, Clause
from gpuherd.scheduler_sim.reasons import ReasonCode
from gpuherd.scheduler_sim.selectors import LocatedSelector, SelectorMismatch
from gpuherd.util.quantity import Quantity

_LITERAL = re.compile(r"""(["'])([^"'\\]*)\1""")
_QUALIFIED_KEY = re.compile(r"""\[(["'])([\w.-]+)/(\w+)\1\](\.\3\b)?""")


class _Failure(NamedTuple):
    """A selector's clause that rejects some devices for a request, or fails on them with an error."""

    device_filter: DraFilter
    selector: LocatedSelector
    clause: Clause
    devices: list[int]
    error: bool

    @property
    def own(self) -> bool:
        """Returns whether the selector belongs to the request and not to its DeviceClass."""
        return self.selector.source is self.device_filter.request.source

    @property
    def where(self) -> str:
        return where(self.device_filter) if self.own else named(self.selector.source)

    def rewritten(self, clause: str, message: str, node: str = "") -> CandidateFix:
        expression = self.selector.expression.replace(self.clause.text, clause)
        return patched(
            self.selector.source, f"{message} in {self.where}", node, put(self.selector.pointer, expression)
        )


def correct_keys(analysis: Analysis) -> Iterator[CandidateFix]:
    """Proposes corrections to a name or domain that a selector reads and no device has."""
    for failure in _failures(analysis):
        text = failure.clause.text
        if match := _QUALIFIED_KEY.search(text):
            right = f'["{match[2]}"].{match[3]}'
            yield failure.rewritten(text.replace(match[0], right), f"write {right}, not {match[0]},")
        for field, domain, name in _keys(failure.clause):
            if any(analysis.simulation.simulator.selectors.facts(AttributeRef(field, domain, name))):
                continue
            known = attribute_names(analysis, failure.devices, field)
            for other in similar(name, {known_key[1] for known_key in known if known_key[0] == domain}):
                edited = re.sub(rf"""(?<=[.?"']){re.escape(name)}(?![\w.]*["']\]\.)\b""", other, text)
                yield failure.rewritten(edited, f"read {other}, not {name},")
            for other in sorted(known_key[0] for known_key in known if known_key[1] == name):
                yield failure.rewritten(
                    _with_literal(text, domain, other), f"read {name} from the domain {other}, not {domain},"
                )


def correct_types(analysis: Analysis) -> Iterator[CandidateFix]:
    """Proposes corrections where a selector compares a number or a version with a string."""
    for failure in _failures(analysis):
        text, keys = failure.clause.text, _keys(failure.clause)
        kinds = {
            fact[2]
            for key in keys
            for fact in failure.device_filter.facts(AttributeRef(*key), failure.devices[0])
        }
        for match in re.finditer(r"""(?<=[=<>]) *((["'])([0-9.]+)\2)""", text):
            for kind, right in (("int", match[3]), ("version", f"semver({match[1]})")):
                if kind in kinds:
                    yield failure.rewritten(
                        text.replace(match[1], right), f"compare with {right}, not {match[1]},"
                    )


def add_has_check(analysis: Analysis) -> Iterator[CandidateFix]:
    """Proposes an `in` guard for a clause that fails on devices that lack what it reads."""
    for failure in (failure for failure in _failures(analysis) if failure.error):
        absent = [
            key
            for key in _keys(failure.clause)
            if not failure.device_filter.facts(AttributeRef(*key), failure.devices[0])
        ]
        if tests := " && ".join(f'"{name}" in device.{field}["{domain}"]' for field, domain, name in absent):
            text = failure.clause.text
            guarded = f"{tests} && ({text}\n)" if "//" in text else f"{tests} && ({text})"
            yield failure.rewritten(guarded, f"put the guard `{tests} &&` before `{one_line(text, 60)}`")


def change_value(analysis: Analysis) -> Iterator[CandidateFix]:
    """Proposes comparing with a free device's value: a smaller quantity, or a string like the one
    asked for.
    """
    for failure in (failure for failure in _failures(analysis) if failure.own and not failure.error):
        device_filter, text, keys = failure.device_filter, failure.clause.text, _keys(failure.clause)
        free = (
            device for device in failure.devices if device_filter.match(device)._replace(mismatch=None).open
        )
        usable = (
            (device, node)
            for device in free
            for node in device_filter.nodes_of(device)[:1]
            if not analysis.node_filter_failure(node)
        )
        values = {
            fact[2:]: node
            for device, node in islice(usable, EXAMPLES)
            for key in keys
            for fact in device_filter.facts(AttributeRef(*key), device)
        }
        for literal in (
            match[2] for match in _LITERAL.finditer(text) if not any(match[2] in key for key in keys)
        ):
            amounts = sorted(
                (str(value) for kind, value in values if kind == "quantity"), key=Quantity, reverse=True
            )
            strings = similar(literal, (str(value) for kind, value in values if kind == "string"))
            for kind, other in [("quantity", amount) for amount in amounts] + [
                ("string", string) for string in strings
            ]:
                message = f"compare with {json.dumps(other)}, not {json.dumps(literal)},"
                yield failure.rewritten(_with_literal(text, literal, other), message, values[kind, other])


def drop_clause(analysis: Analysis) -> Iterator[CandidateFix]:
    """Proposes removing a clause that rejects devices from the request's own selectors."""
    for node, device_filter, availability in unmet(analysis, ReasonCode.SELECTOR_MISMATCH):
        for mismatch in dict.fromkeys(
            filter(None, (device_filter.match(device).mismatch for device in availability.blocked))
        ):
            selector, clause = device_filter.clause(mismatch)
            if selector.source is device_filter.request.source:
                rest = [
                    own_clause.text
                    for own_clause in analysis.simulation.simulator.cel_cache.clauses(selector.expression)
                    if own_clause != clause
                ]
                whole = drop(selector.pointer.removesuffix("/cel/expression"))
                operation = put(selector.pointer, "\n&& ".join(rest)) if rest else whole
                message = (
                    f"accept other devices: remove `{one_line(clause.text)}` from {where(device_filter)}"
                )
                yield patched(selector.source, message, "" if mismatch.error else node, operation)


def _failures(analysis: Analysis) -> Iterator[_Failure]:
    """Yields the failing clauses of the requests that lack devices or that make the scheduler abort."""
    lacking = {device_filter for _, device_filter, _ in islice(unmet(analysis), len(analysis.filters))}
    for dra_filter in (
        device_filter for device_filter in analysis.filters if isinstance(device_filter, DraFilter)
    ):
        for outcome, devices in dra_filter.groups.items():
            error = outcome.code == ReasonCode.SELECTOR_ERROR
            counts = dra_filter in lacking and (outcome.stage > FilterStage.CLASS or not dra_filter.in_class)
            if isinstance(outcome.detail, SelectorMismatch) and (
                counts or (error and analysis.simulation.aborting_nodes)
            ):
                yield _Failure(dra_filter, *dra_filter.clause(outcome.detail), devices, error)


def _keys(clause: Clause) -> list[tuple[str, str, str]]:
    return [
        (field, domain, name)
        for field, domain, name in clause.reads
        if field in (ATTRIBUTES, CAPACITY) and domain and name
    ]


def _with_literal(text: str, old: str, new: str) -> str:
    return _LITERAL.sub(
        lambda match: json.dumps(new, ensure_ascii=False) if match[2] == old else match[0], text
    )
