"""Write docs/api.md from the docstrings.

python -m tools.reference
"""

from __future__ import annotations

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import diffparams as dp
from diffparams._model.result import Result

PAGE = Path(__file__).resolve().parent.parent / "docs" / "api.md"
HEADER = """# API reference

Made from the docstrings by `python -m tools.reference`. The examples run as doctests, after
`import torch`, `import torch.nn.functional as F`, `from torch import nn` and
`import diffparams as dp`."""
LISTS = ("Args", "Attributes", "Raises")


def page() -> str:
    """The whole reference: an index, then each namespace."""
    modules = {"dp": dp} | {f"dp.{n}": v for n, v in exports(dp) if inspect.ismodule(v)}
    index, body = ["| namespace | names |", "|---|---|"], []
    for path, module in modules.items():
        named = [(name, value) for name, value in exports(module) if not inspect.ismodule(value)]
        body += [f"## `{path}`", *blocks(module)]
        links = []
        for name, value in named:
            title = heading(path, module, name)
            links.append(f"[`{name}`](#{anchor(title)})")
            body += [f"### {title}", *entry(f"{path}.{name}", value)]
        index.append(f"| `{path}` | {', '.join(links)} |")
    return "\n\n".join([HEADER, "\n".join(index), *body]) + "\n"


def exports(module: ModuleType) -> list[tuple[str, Any]]:
    return [(name, getattr(module, name)) for name in sorted(module.__all__, key=str.lower)]


def heading(path: str, module: ModuleType, name: str) -> str:
    """Anchors ignore case, so the heading of `Gradient` must differ more from `gradient`'s."""
    has_twin = name != name.lower() and name.lower() in module.__all__
    return f"`{path}.{name}`" + " (class)" * has_twin


def anchor(title: str) -> str:
    """The anchor that both GitHub and MkDocs give to a heading."""
    return re.sub(r"[^\w ]", "", title).lower().replace(" ", "-")


def entry(path: str, value: Any) -> Iterator[str]:
    """A function, or a class with its documented members."""
    if not value.__doc__:
        raise ValueError(f"{path} has no docstring.")
    name = path.rpartition(".")[2]
    # Users get these from a verb, and do not construct them.
    is_result = value is dp.Model or (dataclasses.is_dataclass(value) and path.count(".") == 1)
    if value is dp.LowRank or not (is_result or value is dp.Updater):
        yield signature(name, value)
    yield from blocks(value)
    for key, member in members(value).items():
        is_method = inspect.isfunction(member)
        public = not key.startswith("_") or key == "__call__"
        if public and (is_method or isinstance(member, property)) and member.__doc__:
            yield f"#### `{name}.{key}`"
            yield from [signature(key, member)] if is_method else []
            yield from blocks(member)


def members(value: Any) -> dict[str, Any]:
    """What a class defines, and for a result what all results have."""
    if not inspect.isclass(value):
        return {}
    return {**vars(value), **(vars(Result) if issubclass(value, Result) else {})}


def signature(name: str, value: Any) -> str:
    """The call as a block of text, with its defaults and without annotations."""
    found = inspect.signature(value)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    call = name + str(found.replace(parameters=bare, return_annotation=found.empty))
    lines = textwrap.fill(call, 96, subsequent_indent="    ", break_on_hyphens=False)
    return f"```text\n{lines}\n```"


def blocks(value: Any) -> Iterator[str]:
    """A Google-style docstring as Markdown."""
    text = inspect.cleandoc(value.__doc__)
    for part in re.split(r"^(\w+:\n(?:(?:    .*)?\n)*)", text + "\n", flags=re.MULTILINE):
        section = re.fullmatch(r"(\w+):\n(.*)", part, re.DOTALL)
        if section is None:
            yield from filter(None, [part.strip()])
            continue
        title, body = section[1], textwrap.dedent(section[2]).strip()
        if body.startswith(">>>"):
            yield f"```pycon\n{body}\n```"
        elif title in LISTS:
            items = re.sub(r"^(\S.*?):(?=\s)", r"- `\1`:", body, flags=re.MULTILINE)
            yield f"{title}:\n\n{items}"
        else:
            yield f"{title}: {body}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
