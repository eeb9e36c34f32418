"""Every Python example of the manual runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", filter(examples, PAGES), ids=lambda page: page.name)
@pytest.mark.cpu
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, code in enumerate(examples(page), 1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), namespace)


def test_links_resolve_and_the_readme_lists_every_page():
    def links(page):
        targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
        return {(page.parent / target).resolve() for target in targets}

    assert [target for page in PAGES for target in links(page) if not target.exists()] == []
    assert {page.resolve() for page in PAGES[1:]} <= links(PAGES[0])
