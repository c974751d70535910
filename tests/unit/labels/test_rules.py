"""NodeFeatureRules: matching, templates, and what may reach a Node."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuherd.apis.external.nfd import NodeFeature
from gpuherd.apis.gpuherd.features import Features, SourceReport
from gpuherd.apis.gpuherd.label_settings import MasterSettings
from gpuherd.apis.k8s.label_values import as_value
from gpuherd.labels.evaluation import MAX_PER_NODE, evaluate
from gpuherd.labels.feature_requests import RuleLimits, build_requests, selected
from gpuherd.labels.key_validation import is_value
from gpuherd.labels.rules import parse_rules
from gpuherd.labels.worker.templates import Templates
from gpuherd.util.codec import from_builtins
from tests.support.builders.labels import node_feature, rule, short, term

FEATURES = Features(
    {"cpu.cpuid": ("AVX", "AVX2", "SSE")},
    {
        "kernel.version": {"full": "6.8.0-45-generic", "major": "6", "minor": "8"},
        "kernel.config": {"X86": "y", "HZ": "250", "DUMMY": "m"},
        "kernel.selinux": {"enabled": "false"},
    },
    {
        "pci.device": (
            {"class": "0302", "vendor": "10de", "device": "20b0"},
            {"class": "0302", "vendor": "10de", "device": "2330"},
            {"class": "0200", "vendor": "15b3", "device": "101b", "sriov_totalvfs": "8"},
        )
    },
)


@pytest.fixture(scope="module")
def outcome():
    with Templates() as templates:

        def outcome(*rules, features=FEATURES, sources=None, others=(), **settings):
            return evaluate(
                sources or {"kernel": SourceReport(features=features)},
                [from_builtins(one, NodeFeature) for one in others],
                list(parse_rules("object", rules)),
                from_builtins(settings, MasterSettings),
                templates.expand,
            )

        yield outcome


def labels(found):
    return short(found.metadata.labels)


@pytest.mark.parametrize(
    ("element", "true", "false"),
    [
        ("HZ", "Exists, In 1 250, NotIn 25, InRegexp x 5", "DoesNotExist, In 25, NotIn 250, InRegexp ^5"),
        ("HZ", "Gt 249, Ge 250, Lt 1000, Le 250, Gt -1", "Gt 250, Ge 251, Lt 250, Le 249"),
        ("HZ", "GtLt 249 251, GeLe 250 251, GeLe 1 250", "GtLt 250 251, GtLt 1 250, GeLe 251 252"),
        ("X86", "In y", "IsTrue, IsFalse"),
        ("ABSENT", "DoesNotExist", "Exists, In y, NotIn y, InRegexp .*, Gt 1, IsFalse"),
    ],
)
def test_operators(outcome, element, true, false):
    expected = dict.fromkeys(true.split(", "), True) | dict.fromkeys(false.split(", "), False)
    found = outcome(*(rule("r", term("kernel.config", **{element: text})) for text in expected))
    assert dict(zip(expected, (bool(one.output) for one in found.results), strict=True)) == expected
    assert not any(one.error for one in found.results)


@pytest.mark.parametrize(("bound", "matches"), [("6.8", True), ("6.10", False), ("5.15.99", True)])
def test_versions_compare_by_their_numbers(outcome, bound, matches):
    expression = {"op": "Ge", "value": [bound], "type": "version"}
    found = outcome(rule("r", {"feature": "kernel.version", "matchExpressions": {"full": expression}}))
    assert bool(labels(found)) == matches


@pytest.mark.parametrize(
    ("terms", "reason"),
    [
        (
            [term("cpu.cpuid", AVX="Exists", AMX="DoesNotExist"), term("Kernel.SELinux", enabled="IsFalse")],
            "",
        ),
        ([term("pci.device", vendor="In 15b3", sriov_totalvfs="Gt 0")], ""),
        ([term("cpu.cpuid", name="InRegexp ^AVX")], ""),
        ([], ""),
        ([term("pci.device", vendor="In 10de", device="In 101b")], "no instance with vendor In 10de and"),
        ([term("cpu.cpuid", AVX="In true")], "AVX of cpu.cpuid is there, and the rule needs In true"),
        ([term("cpu.cpuid", name="In AMX")], "no element whose name is In AMX"),
        ([term("usb.device", vendor="DoesNotExist")], "the node has no feature usb.device"),
        ([term("kernel.version", major="Lt 6")], "major of kernel.version is '6', and the rule needs Lt 6"),
    ],
)
def test_terms_and_why_they_fail(outcome, terms, reason):
    (result,) = outcome(rule("r", *terms)).results
    assert reason in result.reason
    assert bool(result.output) == (not reason)


def test_match_any_and_match_features_must_both_hold(outcome):
    yes, no = term("cpu.cpuid", AVX="Exists"), term("cpu.cpuid", AMX="Exists")
    either, neither = ([{"matchFeatures": [one]} for one in pair] for pair in ((no, yes), (no, no)))
    found = outcome(
        rule("a", yes, matchAny=either), rule("b", no, matchAny=either), rule("c", yes, matchAny=neither)
    )
    assert labels(found) == {"a": "true"}


def test_a_template_sees_what_matched_once_for_each_branch(outcome):
    template = "{{ range .pci.device }}{{ .device }}={{ len $.pci.device }}-{{ .vendor | upper }}\n{{ end }}"
    branches = [{"matchFeatures": [term("pci.device", vendor=f"In {one}")]} for one in ("10de", "15b3", "x")]
    found = outcome(rule("r", matchAny=branches, labelsTemplate=template, labels={"2330": "static"}))
    assert labels(found) == {"20b0": "2-10DE", "2330": "static", "101b": "1-15B3"}


def test_back_references_and_dynamic_values(outcome):
    found = outcome(
        rule("early", term("rule.matched", hz="Exists")),
        rule(
            "vars", term("kernel.config", HZ="Exists"), varsTemplate="hz={{ (index .kernel.config 0).Value }}"
        ),
        rule("late", term("rule.matched", hz="Gt 100")),
        rule(
            "copies",
            term("rule.matched", late="IsTrue"),
            labels={"ticks": "@rule.matched.hz", "none": "@kernel.version.nothing"},
            extendedResources={"x.io/major": "@kernel.version.major", "x.io/text": "@kernel.config.X86"},
        ),
    )
    assert labels(found) == {"late": "true", "ticks": "250"}
    assert {name: int(amount) for name, amount in found.metadata.resources.items()} == {"x.io/major": 6}
    assert len(found.rejected_keys) == 2


ANY = term("cpu.cpuid", name="Exists")


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (rule("r", term("kernel.config", X86="Gt 1")), "Gt needs integers, and has 'y'"),
        (rule("r", term("kernel.config", HZ="GtLt 5 5")), "must be below"),
        (rule("r", term("kernel.config", HZ="In")), "In takes one value or more"),
        (rule("r", term("kernel.config", HZ="InRegexp (?=x)")), "is not a valid regular expression"),
        (rule("r", term("kernel.config", HZ="Near 5")), "Near"),
        (rule("r", term("kernel.config", HZ="In" + " 1" * 2000)), "more than 2000 expressions"),
        (
            rule("r", ANY, varsTemplate="{{ range until 10001 }}v{{ . }}=1\n{{ end }}"),
            "10000 labels and vars",
        ),
        (rule("r", lables={"a": "b"}), "lables"),
        (rule("r", ANY, labelsTemplate="{{ .cpu.model }}"), "model"),
        (rule("r", ANY, labelsTemplate="{{ range }}"), "its template fails"),
        (rule("r", ANY, labelsTemplate="bare"), "not KEY=VALUE"),
        (rule("r", ANY, labelsTemplate='a={{ env "HOME" }}'), "env"),
        (rule("r", ANY, labelsTemplate="a={{ now }}"), "now"),
        (rule("r", ANY, labelsTemplate=" " * 70_000), "longer than 64 KiB"),
        (rule("r", ANY, labelsTemplate="{{ range 99999 }}" * 3 + "{{ end }}" * 3), "its template"),
        (rule("r", ANY, labelsTemplate='{{ $x := repeat 2000000000 "ab" }}'), "its template"),
        (rule("r", ANY, labelsTemplate="{{ range until 99999 }}many=labels\n{{ end }}"), "its template"),
        (
            rule("r", ANY, labelsTemplate='{{ define "a" }}{{ template "a" }}{{ end }}{{ template "a" }}'),
            "its t",
        ),
    ],
)
def test_a_bad_rule_is_reported_and_the_next_one_runs(outcome, bad, error):
    found = outcome(bad, rule("good", ANY, labelsTemplate="good={{ len .cpu.cpuid }}"))
    assert error in found.results[0].error
    assert labels(found) == {"good": "3"}


def test_a_pattern_that_backtracks_elsewhere_ends(outcome):
    features = Features(attributes={"local.label": {"a": "a" * 5000 + "!"}})
    (result,) = outcome(rule("r", term("local.label", a="InRegexp ^(a+)+$")), features=features).results
    assert "the rule needs InRegexp" in result.reason


KEYS = (
    "bare x.io/a sub.feature.node.kubernetes.io/a profile.node.kubernetes.io/a denied.io/a a.denied.io/a "
    "node-role.kubernetes.io/a kubernetes.io/a k8s.io/a gpuherd.io/gpu.count Bad_Domain/a x.io/a/b"
)
OPEN = {"bare", "x.io/a", "sub.feature.node.kubernetes.io/a", "denied.io/a", "a.denied.io/a"}


def test_namespaces(outcome):
    entry = dict.fromkeys(KEYS.split(), "1")
    taints = [{"key": key, "effect": "NoSchedule"} for key in entry]
    everything = rule("r", labels=entry, annotations=entry, extendedResources=entry, taints=taints)
    marks = outcome(everything, enableTaints=True).metadata
    assert set(short(marks.labels)) == OPEN | {"profile.node.kubernetes.io/a"}
    assert set(short(marks.annotations)) == set(short(marks.resources)) == OPEN
    assert {taint.key for taint in marks.taints} == OPEN - {"bare"}

    found = outcome(everything, denyLabelNs=["*denied.io"], extraLabelNs=["a.denied.io", "k8s.io"])
    assert set(labels(found)) ^ set(short(marks.labels)) == {"denied.io/a", "k8s.io/a"}
    assert not found.metadata.taints


def test_no_setting_lets_a_feature_file_set_a_protected_label(outcome):
    written = {"node-role.kubernetes.io/master": "", "gpuherd.io/gpu.count": "9", "x.io/a": "1"}
    found = outcome(sources={"local": SourceReport(written)}, extraLabelNs=["node-role.kubernetes.io"])
    assert labels(found) == {"x.io/a": "1"}


def test_rules_beat_node_features_which_beat_the_node(outcome):
    sources = {
        "local": SourceReport({"a": "file", "b": "file", "c": "file"}),
        "cpu": SourceReport({"a": "cpu"}),
    }
    flags = {"flags": {"vendor.card": {"elements": {"fast": {}}}}}
    other = node_feature("o", "n", labels={"b": "other", "c": "other"}, features=flags)
    mine = rule("r", term("vendor.card", fast="Exists"), labels={"c": "rule"})
    assert labels(outcome(mine, sources=sources, others=[other])) == {"a": "file", "b": "other", "c": "rule"}
    denied = outcome(mine, sources=sources, others=[other], restrictions={"denyNodeFeatureLabels": True})
    assert labels(denied) == {"a": "file", "b": "file", "c": "rule"}


def test_a_node_gets_a_bounded_number_of_labels(outcome):
    found = outcome(rule("r", ANY, labelsTemplate="{{ range until 1500 }}l{{ . }}=1\n{{ end }}"))
    assert len(labels(found)) == MAX_PER_NODE["label"]
    assert "1000 at most" in found.rejected_keys[0].message


@given(st.text())
def test_any_text_becomes_a_valid_value(text):
    assert is_value(as_value(text))


def test_long_texts_stay_different():
    assert as_value("x" * 80 + "1") != as_value("x" * 80 + "2")


def test_only_what_a_rule_can_match_leaves_the_node():
    rules = [rule("r", term("kernel.config", HZ="Gt 1"), term("pci.device", vendor="In 15b3"))]
    assert selected(FEATURES, build_requests(parse_rules("o", rules))) == Features(
        {}, {"kernel.config": {"HZ": "250"}}, {"pci.device": FEATURES.instances["pci.device"][2:]}
    )


EXPRESSIONS = st.sampled_from(
    ["Exists", "DoesNotExist", "In 10de 0200 y HZ AVX", "NotIn 15b3 SSE 250", "InRegexp ^[AD0]", "Gt 7"]
)
ELEMENTS = st.sampled_from(["AVX", "AMX", "HZ", "X86", "vendor", "class", "sriov_totalvfs"])
TERMS = st.builds(
    lambda feature, name, expressions: term(feature, **expressions) | (term(feature, name) if name else {}),
    st.sampled_from(["cpu.cpuid", "kernel.config", "pci.device", "usb.device"]),
    st.none() | EXPRESSIONS,
    st.dictionaries(ELEMENTS, EXPRESSIONS, max_size=2),
)


@given(listed=st.lists(st.lists(TERMS, min_size=1, max_size=2), min_size=1, max_size=3))
def test_leaving_the_rest_on_the_node_changes_no_result(outcome, listed):
    shown = {"labelsTemplate": "seen={{ toJson . | sha1sum }}", "labels": {"hz": "@kernel.config.HZ"}}
    rules = [rule("r", *terms, **shown) for terms in listed]
    sent = selected(FEATURES, build_requests(parse_rules("o", rules)))
    whole, part = outcome(*rules), outcome(*rules, features=sent)
    assert [(one.output, bool(one.error)) for one in part.results] == [
        (one.output, bool(one.error)) for one in whole.results
    ]
    assert part.metadata == whole.metadata


def test_a_missing_attribute_is_empty_as_in_go(outcome):
    template = '{{ range .pci.device }}d{{ .device }}={{ index . "sriov_totalvfs" }}\n{{ end }}'
    found = outcome(rule("r", term("pci.device", vendor="Exists"), labelsTemplate=template))
    assert labels(found) == {"d20b0": "", "d2330": "", "d101b": "8"}


def test_what_a_template_refers_to_leaves_the_node(outcome):
    referring = rule("r", ANY, labelsTemplate="hz=@kernel.config.HZ")
    sent = selected(FEATURES, build_requests(parse_rules("o", [referring])))
    assert labels(outcome(referring, features=sent)) == {"hz": "250"}


@pytest.mark.parametrize(
    ("expressions", "error"),
    [
        (lambda n: {"HZ": f"InRegexp ^{n}"}, "InRegexp in over 128 ways"),
        (lambda n: {f"OPTION_{n}_{one}": "Exists" for one in range(50)}, "over 64 KiB"),
    ],
)
def test_all_rules_together_are_bounded(expressions, error):
    rules = (rule("r", term("kernel.config", **expressions(n))) for n in range(200))
    admitted = list(map(RuleLimits().admit, parse_rules("o", rules)))
    assert not admitted[0].error
    assert error in admitted[-1].error


def test_no_rule_sets_a_plugins_resource(outcome):
    found = outcome(rule("r", extendedResources={"nvidia.com/gpu": "8"}))
    assert not found.metadata.resources
    assert "only device plugins and pools may set" in found.rejected_keys[0].message


def test_a_partial_read_holds_only_what_depends_on_it(outcome):
    rules = (
        rule("bus", term("pci.device", vendor="In 10de")),
        rule("tick", term("kernel.config", HZ="Exists")),
    )
    found = outcome(*rules, sources={"pci": SourceReport(error="unreadable", partial=True)})
    assert list(short(dict.fromkeys(found.metadata.kept))) == ["bus"]
