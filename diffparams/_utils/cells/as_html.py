"""Lay out a `Cell` for a notebook: HTML without a script, in which `<details>` does the folding.

Text takes the page's colour, and the few accents are readable on light and on dark ground. Every
text that a user may have chosen goes through `_tag` or `html.escape`. The style sheet undoes what
sites such as MkDocs' make of `<details>`.
"""

from __future__ import annotations

import html
from collections.abc import Iterator

from diffparams._utils.cells.cell import Cell, Columns, Row
from diffparams._utils.cells.findings import QUANTILES, Bar, Fact, Findings

_STYLE = """
.dp{font:12px/20px var(--jp-code-font-family,ui-monospace,monospace);overflow-x:auto}
.dp .dp-title{font-weight:bold;font-size:13px;margin-bottom:2px}
.dp .dp-line{display:flex;gap:0 2ch;align-items:baseline}
.dp .dp-line>span{flex:none;overflow-wrap:anywhere}
.dp .dp-line>.dp-wide{flex:1}
.dp .dp-faint{opacity:.7}
.dp .dp-alarm{color:#e5484d;font-weight:bold}
.dp .dp-chart{display:inline-flex;align-items:flex-end;gap:1px;height:26px;margin:4px 0 0;
vertical-align:text-bottom;border-bottom:1px solid #8888}
.dp .dp-chart>i{width:7px;background:#4c8fd8}
.dp .dp-chart>.dp-marked{background:#e0912f}
.dp .dp-trees{margin-top:8px}
.dp .dp-row{display:grid;grid-template-columns:var(--dp-columns);gap:0 2ch;overflow-wrap:anywhere}
.dp .dp-row:hover{background:#8882}
.dp .dp-head{border-bottom:1px solid #8888}
.dp details,.dp summary{margin:0!important;padding:0!important;border:0!important;font:inherit;
background:none;box-shadow:none!important;min-height:0}
.dp details>div{margin-bottom:0!important}
.dp summary::before,.dp summary::after{display:none}
.dp summary{cursor:pointer;list-style:none}
.dp summary::-webkit-details-marker{display:none}
.dp .dp-row>:first-child{padding-left:2ch;text-indent:-2ch}
.dp .dp-row>:first-child::before{content:"";display:inline-block;width:2ch;text-indent:0;opacity:.7}
.dp summary.dp-row>:first-child::before{content:"▸"}
.dp details[open]>summary.dp-row>:first-child::before{content:"▾"}
.dp .dp-share{background:linear-gradient(#4c8fd866,#4c8fd866) 0/0 70% no-repeat}
""".replace("\n", "")
_INDENT = 2
_GAP = 2
_WIDEST_NAME = 48
_WIDEST_COLUMN = 32
_SHARE_WIDTH = 8
_LOWEST_BAR = 0.08
"""The least height of a bar that is not empty, so that one client among thousands shows."""


def as_html(cell: Cell) -> str:
    """Return the findings, and below them the trees."""
    parts = [_tag("div", cell.findings.title, "dp-title"), *_findings(cell.findings)]
    if cell.roots:
        parts.append(_trees(cell.roots))
    # The other classes keep MathJax from typesetting a name with dollar signs.
    classes = "dp tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}"><style>{_STYLE}</style>{"".join(parts)}</div>'


def _tag(tag: str, text: str, classes: str = "", *, style: str = "", title: str = "") -> str:
    named = {"class": classes, "style": style, "title": title}
    attributes = "".join(f' {key}="{html.escape(value)}"' for key, value in named.items() if value)
    return f"<{tag}{attributes}>{html.escape(text)}</{tag}>"


def _span(text: str, width: int, classes: str = "") -> str:
    return _tag("span", text, classes, style=f"width:{width}ch")


def _line(spans: list[str], classes: str = "dp-line", tag: str = "div") -> str:
    # The spaces keep the columns apart where a viewer removes the style sheet.
    return f'<{tag} class="{classes}">{" ".join(spans)}</{tag}>'


def _findings(findings: Findings) -> Iterator[str]:
    labels = [*findings.quantiles, *(fact.label for fact in findings.facts)]
    label_width = max(map(len, labels), default=0) + 1
    if findings.quantiles:
        table = {"": list(QUANTILES), **findings.quantiles}
        width = max(len(text) for texts in table.values() for text in texts) + 1
        for label, texts in table.items():
            spans = [_span(text, width, "" if label else "dp-faint") for text in texts]
            yield _line([_span(label, label_width, "dp-faint"), *spans])
    for fact in findings.facts:
        label = _span(fact.label, label_width, "dp-alarm" if fact.is_alarm else "dp-faint")
        yield _line([label, _fact(fact)])


def _fact(fact: Fact) -> str:
    if not fact.bars:
        return _tag("span", fact.text, "dp-wide dp-alarm" if fact.is_alarm else "dp-wide")
    chart = f'<span class="dp-chart">{"".join(map(_bar, fact.bars))}</span>'
    return f"<span>{html.escape(fact.text)} {chart} {html.escape(fact.after)}</span>"


def _bar(bar: Bar) -> str:
    height = max(bar.height, _LOWEST_BAR) if bar.height else 0
    classes = "dp-marked" if bar.is_marked else ""
    return _tag("i", "", classes, style=f"height:{height:.0%}", title=bar.title)


def _trees(roots: list[Row]) -> str:
    rows = [row for root in roots for row in root.walk()]
    widths = {}
    for heading in Columns._fields:
        longest = max(len(getattr(row.columns, heading)) for row in rows)
        if longest:
            widths[heading] = min(max(longest, len(heading)), _WIDEST_COLUMN) + 1
    if "share" in widths:
        widths["share"] = _SHARE_WIDTH

    # The names take what the other columns leave, so those line up at any depth.
    name_width = min(max(map(_name_width, roots)), _WIDEST_NAME) + 1
    total = name_width + sum(_GAP + width for width in widths.values())
    columns = " ".join(f"{width}ch" for width in widths.values())
    head = _line([_tag("span", text) for text in ["", *widths]], "dp-row dp-head dp-faint")
    body = "".join(_tree(root, list(widths)) for root in roots)
    style = f"width:{total}ch;--dp-columns:1fr {columns}"
    return f'<div class="dp-trees" style="{style}">{head}{body}</div>'


def _name_width(row: Row) -> int:
    """Return how many characters the names of a tree take, with their indents and markers."""
    return _INDENT + max([len(row.label), *map(_name_width, row.children)])


def _tree(row: Row, headings: list[str]) -> str:
    """Return a row, and folded below it those of its children."""
    spans = [_tag("span", row.label, title=row.name)]
    spans += [_column(row, heading) for heading in headings]
    if not row.children:
        return _line(spans, "dp-row")
    summary = _line(spans, "dp-row", tag="summary")
    children = "".join(_tree(child, headings) for child in row.children)
    state = ' open=""' if row.is_open else ""
    indented = f'<div style="margin-left:{_INDENT}ch">{children}</div>'
    return f"<details{state}>{summary}{indented}</details>"


def _column(row: Row, heading: str) -> str:
    text = getattr(row.columns, heading)
    if heading == "share" and row.share is not None:
        return _tag("span", text, "dp-share", style=f"background-size:{row.share:.0%} 70%")
    if heading == "notes" and row.is_alarm:
        return _tag("span", text, "dp-alarm")
    return _tag("span", text, "dp-faint" if text and heading in ("shape", "notes") else "")
