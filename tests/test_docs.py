"""Every Python example of the manual runs, and its links lead somewhere."""

import inspect
import json
import re
from pathlib import Path

import pytest
from matplotlib import pyplot

import diffparams as dp
from tools import reference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", filter(examples, PAGES), ids=lambda page: page.name)
@pytest.mark.cpu
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, code in enumerate(examples(page), 1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), namespace)
    pyplot.close("all")


def test_links_resolve_and_the_readme_lists_every_page():
    def links(page):
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
        return {(page.parent / target).resolve() for target in targets}

    assert [
        target for page in PAGES + NOTEBOOKS for target in links(page) if not target.exists()
    ] == []
    assert {page.resolve() for page in PAGES[1:]} <= links(PAGES[0])
    assert {path.resolve() for path in NOTEBOOKS} <= links(ROOT / "docs/notebooks.md")


def test_the_reference_is_current():
    is_current = reference.PAGE.read_text(encoding="utf-8") == reference.page()
    assert is_current, "Renew docs/api.md with `python -m tools.reference`."


def test_the_reference_gives_a_signature_arguments_and_an_example():
    entry = reference.page().partition("### `dp.adapt`\n")[2].partition("###")[0]
    for part in ("adapt(loss, model, updater, batch, *,", "\n- `steps`: ", "```pycon\n>>> "):
        assert part in entry


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_saved_after_one_clean_run_with_small_outputs(path):
    cells = [c for c in json.loads(path.read_bytes())["cells"] if c["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert "error" not in [output["output_type"] for output in outputs]
    logged = [line for o in outputs if o.get("name") == "stderr" for line in o["text"]]
    assert all(line.startswith("diffparams: compiling") for line in logged)
    texts = [o.get("text") or o["data"] | {"image/png": ""} for o in outputs]
    assert not re.findall(r"(?<![<\w])/\w+/\S*", json.dumps(texts)), "An output holds a path."
    assert path.stat().st_size < 200_000


def test_every_public_function_says_what_it_returns():
    def functions(owner):
        named = reference.exports(owner) if inspect.ismodule(owner) else vars(owner).items()
        for name, value in named:
            if inspect.ismodule(value) or (inspect.isclass(value) and inspect.ismodule(owner)):
                yield from functions(value)
            elif inspect.isfunction(value) and value.__doc__ and not name.startswith("_"):
                yield value

    gives = [fn for fn in functions(dp) if inspect.signature(fn).return_annotation != "None"]
    assert len(gives) > 40
    assert [fn.__qualname__ for fn in gives if "Return" not in fn.__doc__] == []


def test_links_to_sections_name_a_heading():
    def anchors(page):
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    links = [
        (page.name, page.parent / (target or page.name), anchor)
        for page in PAGES + NOTEBOOKS
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text())
        if page != reference.PAGE
    ]
    assert len(links) > 50
    assert [link for link in links if link[2] not in anchors(link[1])] == []
