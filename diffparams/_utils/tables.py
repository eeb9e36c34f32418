"""Models and records as a line of text, and as a table for notebooks.

A record may list in `_stacked` its fields that have a client or task axis, to have their norms
shown per client. Any other class takes part through a method `_sections() -> list[Section]`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import html
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from diffparams._torch import functorch
from diffparams._utils.numerics import is_differentiable

_HEAD, _TAIL, _DEPTH, _WIDTH = 6, 2, 8, 60
_MOST_READ = 2**26
"""How many of a tensor's numbers are read, so that showing a huge result is quick."""
_COLUMNS = ("", "shape", "dtype", "norm", "values", "autograd")


class Entry(NamedTuple):
    """A leaf; `stacked` if it has a client axis."""

    name: str
    value: Any
    stacked: bool


class Section(NamedTuple):
    """A field. If it is a leaf itself, its one entry has no name."""

    name: str
    entries: list[Entry]


def line(record: Any) -> str:
    """A record's `repr`: its fields' shapes and sizes."""
    fields = (f"{name}={_brief(value)}" for name, value in _fields(record))
    return f"{type(record).__name__}({', '.join(fields)})"


def table(value: Any) -> str:
    """The `_repr_html_` of a record or Model. It sets no colour, and so suits any theme."""
    title = repr(value) if hasattr(value, "_sections") else type(value).__name__
    rows = [f'<tr><th colspan="6" style="text-align:left">{_code(title, 200)}</th></tr>']
    rows.append(_row(_COLUMNS[0], _COLUMNS[1:], tag="th"))
    for name, entries in _sections(value, stacked=False):
        if len(entries) == 1 and not entries[0].name:
            rows.append(_row(f"<b>{_code(name)}</b>", _cells(entries[0])))
        elif entries:
            rows.append(_row(f"<b>{_code(name)}</b>", [_total(entries)], note=True))
            rows += _entry_rows(entries)
    # The classes keep MathJax from typesetting a name with dollar signs.
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'


def shortened(text: str, width: int) -> str:
    """`text` on one line of at most `width` characters, without its middle if need be."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    half = (width - 1) // 2
    return text if len(text) <= width else f"{text[:half]}…{text[-half:]}"


def counted(number: int, noun: str) -> str:
    """Such as "1 tensor" or "1,200 tensors"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value)


def _is_record(value: Any) -> bool:
    return getattr(type(value), "__repr__", None) is line


def _fields(value: Any) -> list[tuple[str, Any]]:
    return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]


def _sections(value: Any, stacked: bool) -> Iterator[Section]:
    if hasattr(value, "_sections"):
        yield from value._sections()
        return
    for name, field in _fields(value):
        own = stacked or name in getattr(value, "_stacked", ())
        if _is_record(field) or hasattr(type(field), "_sections"):
            yield from (Section(f"{name}.{s.name}", s.entries) for s in _sections(field, own))
        else:
            yield Section(name, list(_entries(field, "", own, ())))


def _entries(value: Any, path: str, stacked: bool, above: tuple[int, ...]) -> Iterator[Entry]:
    """The leaves. `pytrees.flatten` would register the types that it meets, and fail on a cycle."""
    children: Any = None
    if isinstance(value, Mapping):
        children = [(f".{key}", child) for key, child in value.items()]
    elif isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        children = [(f"[{index}]", child) for index, child in enumerate(value)]
    elif dataclasses.is_dataclass(type(value)):
        children = [(f".{name}", child) for name, child in _fields(value)]
    if children is not None and len(above) < _DEPTH and id(value) not in above:
        for step, child in children:
            yield from _entries(child, path + step, stacked, (*above, id(value)))
    elif value is not None:
        yield Entry(path.removeprefix("."), value, stacked)


def _brief(value: Any) -> str:
    if _is_tensor(value):
        shape, dtype, _, values, _ = _facts(value, stacked=False, read=value.ndim == 0)
        return values or f"{dtype}{shape}"
    if _is_record(value) or hasattr(type(value), "_sections"):
        return repr(value)
    tensors = sum(_is_tensor(entry.value) for entry in _entries(value, "", False, ()))
    return f"<{counted(tensors, 'tensor')}>" if tensors else shortened(reprlib.repr(value), _WIDTH)


def _total(entries: list[Entry]) -> str:
    tensors = [entry.value for entry in entries if _is_tensor(entry.value)]
    if not tensors:
        return counted(len(entries), "item")
    numbers = sum(tensor.numel() for tensor in tensors)
    return f"{counted(len(tensors), 'tensor')}, {counted(numbers, 'number')}"


def _entry_rows(entries: list[Entry]) -> list[str]:
    def rows(part: list[Entry]) -> list[str]:
        return [_row("&emsp;" + _code(entry.name), _cells(entry)) for entry in part]

    hidden = len(entries) - _HEAD - _TAIL
    if hidden < 2:
        return rows(entries)
    gap = _row("&emsp;…", [f"{hidden:,} more"], note=True)
    return [*rows(entries[:_HEAD]), gap, *rows(entries[-_TAIL:])]


def _cells(entry: Entry) -> list[str]:
    if _is_tensor(entry.value):
        return _facts(entry.value, entry.stacked)
    return [shortened(reprlib.repr(entry.value), _WIDTH)]


def _facts(tensor: Tensor, stacked: bool, *, read: bool = True) -> list[str]:
    """A tensor's cells, in the order of `_COLUMNS`."""
    shape = "nested" if tensor.is_nested else str(list(tensor.shape))
    dtype = str(tensor.dtype).removeprefix("torch.")
    dtype += "" if tensor.is_cpu else f" on {tensor.device}"
    autograd = "leaf" if tensor.is_leaf else "not a leaf"
    norm = values = ""
    if read and not functorch.is_abstract(tensor):
        # Sparse, quantised, meta and other exotic tensors lack some op; they show no numbers.
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            norm, values = functorch.on_plain(lambda t: _numbers(t, stacked), tensor)
    return [shape, dtype, norm, values, autograd if functorch.needs_grad(tensor) else "no grad"]


def _numbers(tensor: Tensor, stacked: bool) -> tuple[str, str]:
    """The norm, or the range of the clients' norms; and the range of the values."""
    if not (tensor.ndim and tensor.numel()):
        return "", _number(tensor.item()) if tensor.numel() else ""
    part = ""
    if tensor.numel() > _MOST_READ:
        rows = _MOST_READ // tensor[0].numel()
        if not (stacked and rows):
            return "too large", ""
        tensor, part = tensor[:rows], f" (first {rows:,})"
    values = "" if tensor.is_complex() else _range(tensor) + part
    if not is_differentiable(tensor) or (stacked and tensor.ndim == 1):
        return "", values
    norms = row_norms(tensor if stacked else tensor[None])
    return "each " * stacked + _range(norms) + part, values


def row_norms(tensor: Tensor) -> Tensor:
    """The norm of each `tensor[i]`, as float64 on the CPU, even where its square overflows."""
    rows = tensor.detach().reshape(len(tensor), math.prod(tensor.shape[1:]))
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    norms = torch.linalg.vector_norm(rows, dim=1).cpu().double()
    doubtful = (norms.isinf() | (norms < 1e-15)).nonzero()[:, 0]
    if len(doubtful) and rows.shape[1]:
        sizes = rows[doubtful].abs().cpu().double()
        scale = sizes.amax(1).nan_to_num(posinf=1.0).clamp(min=1e-300)
        norms[doubtful] = scale * torch.linalg.vector_norm(sizes / scale[:, None], dim=1)
    return norms


def _range(tensor: Tensor) -> str:
    low, high = (_number(end.item()) for end in torch.aminmax(tensor))
    if low == "nan":
        return "has NaN"
    return low if low == high else f"{low} to {high}"


def _number(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.3g}"


def _code(text: str, width: int = _WIDTH) -> str:
    return f'<code style="background:none">{html.escape(shortened(text, width))}</code>'


def _row(label: str, cells: Any, *, tag: str = "td", note: bool = False) -> str:
    """`label` is HTML, and `cells` are text. A lone cell takes the rest of the row."""
    left = f'<{tag} style="text-align:left"'
    start = f'<{tag} style="text-align:left;opacity:0.7"' if note else left
    start += ' colspan="5"' * (len(cells) == 1)
    rest = "".join(f"{start}>{html.escape(cell)}</{tag}>" for cell in cells)
    return f"<tr>{left}>{label}</{tag}>{rest}</tr>"
