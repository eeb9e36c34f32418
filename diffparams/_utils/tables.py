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
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from diffparams._torch import functorch
from diffparams._utils.numerics import is_differentiable, widen

_HEAD = 6
_TAIL = 2
"""A long section shows so many of its first entries, and so many of its last."""
_DEPTH = 8
_WIDTH = 60
_MOST_READ = 2**26
"""How many of a tensor's numbers are read, so that showing a huge result is quick."""


class _TensorCells(NamedTuple):
    """The cells of a tensor's row. The names of the fields are the table's headings."""

    shape: str
    dtype: str
    norm: str
    values: str
    autograd: str


class Entry(NamedTuple):
    """One row of a table: a leaf of a field. It is `stacked` if it has a client axis."""

    name: str
    value: object
    stacked: bool


class Section(NamedTuple):
    """One field of a record. If it is a leaf itself, its one entry has no name."""

    name: str
    entries: list[Entry]


def line(record: object) -> str:
    """Return the `repr` of a record, which gives its fields' shapes and sizes."""
    fields = (f"{name}={_brief(value)}" for name, value in _fields(record))
    return f"{type(record).__name__}({', '.join(fields)})"


def table(value: object) -> str:
    """Return the `_repr_html_` of a record or Model. It sets no colour, and so suits any theme."""
    title = repr(value) if hasattr(value, "_sections") else type(value).__name__
    rows = [
        f'<tr><th colspan="6" style="text-align:left">{_code(title, 200)}</th></tr>',
        _row("", _TensorCells._fields, tag="th"),
    ]
    for name, entries in _sections(value, stacked=False):
        label = f"<b>{_code(name)}</b>"
        if len(entries) == 1 and not entries[0].name:
            rows.append(_row(label, _cells(entries[0])))
        elif entries:
            rows.append(_row(label, [_total(entries)], faint=True))
            rows += _entry_rows(entries)
    # The classes keep MathJax from typesetting a name with dollar signs.
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'


def shortened(text: str, width: int) -> str:
    """Return `text` on one line of at most `width` characters, without its middle if need be."""
    text = "".join(map(_printable, text))
    if len(text) <= width:
        return text
    half = (width - 1) // 2
    return f"{text[:half]}…{text[-half:]}"


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    return repr(character)[1:-1]


def counted(number: int, noun: str) -> str:
    """Return a phrase such as "1 tensor" or "1,200 tensors"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def _is_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not is_lazy(value)


def _has_sections(value: object) -> bool:
    """Return whether `value` is a record, or another object that can be shown as a table."""
    is_record = getattr(type(value), "__repr__", None) is line
    return is_record or hasattr(type(value), "_sections")


def _fields(value: object) -> list[tuple[str, object]]:
    assert dataclasses.is_dataclass(value)
    return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]


def _sections(value: object, *, stacked: bool) -> Iterator[Section]:
    if hasattr(value, "_sections"):
        yield from value._sections()
        return
    for name, field in _fields(value):
        is_stacked = stacked or name in getattr(value, "_stacked", ())
        if _has_sections(field):
            for section in _sections(field, stacked=is_stacked):
                yield Section(f"{name}.{section.name}", section.entries)
        else:
            yield Section(name, list(_entries(field, stacked=is_stacked)))


def _children(value: object) -> list[tuple[str, object]] | None:
    """Return each child of a container after its step in a path, or None for a leaf."""
    if isinstance(value, Mapping):
        return [(f".{key}", child) for key, child in value.items()]
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return [(f"[{index}]", child) for index, child in enumerate(value)]
    if dataclasses.is_dataclass(type(value)):
        return [(f".{name}", child) for name, child in _fields(value)]
    return None


def _entries(
    value: object, *, stacked: bool, path: str = "", ancestors: tuple[int, ...] = ()
) -> Iterator[Entry]:
    """Yield the leaves. `pytrees.flatten` would register the types it meets, and fail on cycles."""
    children = _children(value)
    if children is not None and len(ancestors) < _DEPTH and id(value) not in ancestors:
        ancestors = (*ancestors, id(value))
        for step, child in children:
            yield from _entries(child, stacked=stacked, path=path + step, ancestors=ancestors)
    elif value is not None:
        yield Entry(name=path.removeprefix("."), value=value, stacked=stacked)


def _brief(value: object) -> str:
    """Describe one field in a few words."""
    if _is_tensor(value):
        cells = _tensor_cells(value, stacked=False, read=value.ndim == 0)
        return cells.values or f"{cells.dtype}{cells.shape}"
    if _has_sections(value):
        return repr(value)
    tensors = [entry for entry in _entries(value, stacked=False) if _is_tensor(entry.value)]
    if tensors:
        return f"<{counted(len(tensors), 'tensor')}>"
    return shortened(reprlib.repr(value), _WIDTH)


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
    gap = _row("&emsp;…", [f"{hidden:,} more"], faint=True)
    return [*rows(entries[:_HEAD]), gap, *rows(entries[-_TAIL:])]


def _cells(entry: Entry) -> Sequence[str]:
    if _is_tensor(entry.value):
        return _tensor_cells(entry.value, stacked=entry.stacked)
    return [shortened(reprlib.repr(entry.value), _WIDTH)]


def _tensor_cells(tensor: Tensor, *, stacked: bool, read: bool = True) -> _TensorCells:
    """Describe a tensor. Its values are looked at only if `read` is true."""
    shape = "nested" if tensor.is_nested else str(list(tensor.shape))
    dtype = str(tensor.dtype).removeprefix("torch.")
    if not tensor.is_cpu:
        dtype += f" on {tensor.device}"

    if not functorch.needs_grad(tensor):
        autograd = "no grad"
    elif tensor.is_leaf:
        autograd = "leaf"
    else:
        autograd = "not a leaf"

    norm = values = ""
    if read and not functorch.is_abstract(tensor):
        # Sparse, quantised, meta and other exotic tensors lack some op; they show no numbers.
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            norm, values = functorch.on_plain(lambda plain: _numbers(plain, stacked), tensor)
    return _TensorCells(shape=shape, dtype=dtype, norm=norm, values=values, autograd=autograd)


def _numbers(tensor: Tensor, stacked: bool) -> tuple[str, str]:
    """Return the norm, or the range of the clients' norms; and the range of the values."""
    if tensor.numel() == 0:
        return "", ""
    if tensor.ndim == 0:
        return "", _number(tensor.item())

    caveat = ""
    if tensor.numel() > _MOST_READ:
        rows = _MOST_READ // tensor[0].numel()
        if not stacked or rows == 0:
            return "too large", ""
        tensor = tensor[:rows]
        caveat = f" (first {rows:,})"

    values = "" if tensor.is_complex() else _range(tensor) + caveat
    if not is_differentiable(tensor) or (stacked and tensor.ndim == 1):
        return "", values
    if stacked:
        return f"each {_range(row_norms(tensor))}{caveat}", values
    return _range(row_norms(tensor[None])), values


def row_norms(tensor: Tensor) -> Tensor:
    """Return the norm of each `tensor[i]` in float64 on the CPU, even if its square overflows."""
    rows = tensor.detach().reshape(len(tensor), math.prod(tensor.shape[1:]))
    rows = widen(rows)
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
    if low == high:
        return low
    return f"{low} to {high}"


def _number(value: complex) -> str:
    if isinstance(value, int):
        return str(value)
    return f"{value:.3g}"


def _code(text: str, width: int = _WIDTH) -> str:
    return f'<code style="background:none">{html.escape(shortened(text, width))}</code>'


def _row(label: str, cells: Sequence[str], *, tag: str = "td", faint: bool = False) -> str:
    """Return one row. `label` is HTML, and `cells` are text. A lone cell takes the whole width."""
    attributes = 'style="text-align:left"'
    row = f"<{tag} {attributes}>{label}</{tag}>"
    if faint:
        attributes = 'style="text-align:left;opacity:0.7"'
    if len(cells) == 1:
        attributes += ' colspan="5"'
    for cell in cells:
        row += f"<{tag} {attributes}>{html.escape(cell)}</{tag}>"
    return f"<tr>{row}</tr>"
