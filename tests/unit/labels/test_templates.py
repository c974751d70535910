"""The process that runs users' templates."""

from unittest.mock import patch

from gpuherd.labels.worker.templates import Templates

TEMPLATE = "{{ range .kernel.version }}minor={{ .Value }}{{ end }}"


def test_a_template_runs_again_only_for_another_input():
    inputs = [[{"kernel": {"version": [{"Name": "minor", "Value": value}]}}] for value in "8898"]
    with Templates() as templates, patch.object(templates, "call", wraps=templates.call) as call:
        outputs = [templates.expand(TEMPLATE, matches).strip() for matches in inputs]
    assert outputs == ["minor=8", "minor=8", "minor=9", "minor=8"]
    assert call.call_count == 3
