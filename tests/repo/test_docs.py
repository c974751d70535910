"""The README and the manual hold together."""

import re

import pytest

from tests.support.helpers import ROOT

INDEX = ROOT / "docs/README.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(INDEX.parent.glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The relative ones, each as a file and an anchor."""
    for target in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def broken(page):
    return [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert broken(page) == []


def test_a_broken_link_would_be_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# It's `here`\n[a](#its-here) [b](#gone) [`c`](gone.md) [d](https://example.com)")
    assert broken(page) == ["page.md#gone", "gone.md#"]


def test_the_index_has_every_page():
    listed = {path.name for path, _ in links(INDEX)}
    assert {page.name for page in INDEX.parent.glob("*.md")} - listed == {INDEX.name}


def test_the_pages_that_messages_name_exist():
    sources = (*ROOT.glob("src/**/*.py"), *ROOT.glob("deploy/chart/**/*.yaml"))
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_each_example_is_run_on_a_cluster():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/cluster/*/test_*.py"))
    run = set(re.findall(r'\bexample\("(.+?)"\)', tests))
    assert {path.name for path in ROOT.glob("examples/*.yaml")} == run
