"""The generated reference is current, links resolve, and the README's Python example runs."""

import re
from pathlib import Path

import pytest

from docs.generate_reference import render_pages

PROJECT_DIRECTORY = Path(__file__).parents[1]
README_PATH = PROJECT_DIRECTORY / "README.md"
DOCS_PATHS = sorted((PROJECT_DIRECTORY / "docs").rglob("*.md"))
PAGE_PATHS = [README_PATH, PROJECT_DIRECTORY / "CHANGELOG.md", *DOCS_PATHS]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read_prose(path):
    return CODE_BLOCK_PATTERN.sub("", path.read_text(encoding="utf-8"))


def find_anchors(path):
    """Return the anchors that GitHub generates for the headings of a page."""
    headings = re.findall(r"^#+ (.+)$", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iter_relative_links(path):
    """Yield the target path and the anchor, which may be empty, of each relative link."""
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_prose(path)):
        name, _, anchor = link.partition("#")
        yield (path.parent / name if name else path).resolve(), anchor


def test_generated_reference_is_current():
    for path, expected in render_pages().items():
        assert path.read_text(encoding="utf-8") == expected, f"{path.name} is stale: run make docs"


@pytest.mark.parametrize("path", PAGE_PATHS, ids=lambda path: path.name)
def test_relative_links_resolve(path):
    broken_links = [
        (target, anchor)
        for target, anchor in iter_relative_links(path)
        if not target.exists() or (anchor and anchor not in find_anchors(target))
    ]
    assert broken_links == []


def test_readme_links_to_every_page():
    targets = {target for target, _ in iter_relative_links(README_PATH)}
    assert {path.resolve() for path in DOCS_PATHS} - targets == set()


def test_readme_python_example_predicts_jel_codes(monkeypatch):
    blocks = CODE_BLOCK_PATTERN.findall(README_PATH.read_text(encoding="utf-8"))
    (source,) = [code for language, code in blocks if language == "python"]
    printed = []
    monkeypatch.chdir(PROJECT_DIRECTORY)
    exec(source, {"print": printed.append})
    score, (labels,) = printed
    assert 0 < score <= 1
    assert labels[0].startswith(("E", "G"))
