"""Run a recipe as the manual shows it, so that a test can compare what it leaves with a formula."""

import re
from pathlib import Path
from types import SimpleNamespace

import torch

DOCS = Path(__file__).parents[2] / "docs"


def run_recipe(title, page="recipes.md", dtype=torch.float64):
    """Return the variables after the page's set-up and the section `## title` have run."""
    setup, *sections = re.split(r"^## ", (DOCS / page).read_text(), flags=re.MULTILINE)
    (section,) = [text for text in sections if text.partition("\n")[0] == title]
    blocks = re.findall(r"^```python\n(.*?)^```", setup + section, re.MULTILINE | re.DOTALL)
    variables = {"__name__": "__main__"}
    usual_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        for code in blocks:
            exec(compile(code, f"{page}, {title}", "exec"), variables)
    finally:
        torch.set_default_dtype(usual_dtype)
    return SimpleNamespace(**variables)
