"""The hooks of mkdocs.yml, which put the notebooks into the site."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.pages import Page


def on_config(config: MkDocsConfig) -> None:
    """Fill the section "Notebooks", in the order of the numbers in the files' names."""
    paths = Path(config.docs_dir).glob("notebooks/*.ipynb")
    names = sorted((path.name for path in paths), key=lambda name: int(name.partition("-")[0]))
    (section,) = (entry for entry in config.nav if "Notebooks" in entry)
    section["Notebooks"] = [f"notebooks/{name}" for name in names]


def on_page_content(html: str, page: Page, **_: Any) -> str:
    """Point a notebook's links at the built pages, as MkDocs does only for Markdown files."""
    if not page.file.src_uri.endswith(".ipynb"):
        return html
    return re.sub(r'(href="[\w./-]+)\.(?:md|ipynb)(?=[#"])', r"\1.html", html)
