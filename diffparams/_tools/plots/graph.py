"""The picture of autograd's graph: names on the left, boxes of ops, and the loss on the right."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING

from torch import Tensor

from diffparams._tools.plots import diagram
from diffparams._tools.plots.axes import captions
from diffparams._tools.plots.diagram import Box
from diffparams._tools.plots.reach import (
    OPAQUE_OPS,
    Status,
    TensorStatus,
    examine,
    trainable_tensors,
)
from diffparams._utils.pytrees import PyTree
from diffparams._utils.wording import counted, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMES = 32
_ROWS = 4
# The colours of a box: its fill, and its border.
_GREEN = ("#d9f0dc", "#1b7837")
_RED = ("#fddbd5", "#b2182b")
_AMBER = ("#feefc3", "#a86a00")
_GREY = ("#f2f2f2", "#808080")
_BLUE = ("#dbe9f6", "#2166ac")
_MARKS = {Status.REACHED: "✓", Status.CUT: "✗", Status.CONSTANT: "✗", Status.UNKNOWN: "?"}


def graph(loss: Tensor, *, ax: Axes | None = None, **named: PyTree) -> Axes:
    """Draw the autograd graph of `loss`, and whether it reaches each named thing.

    A name is green if `loss.backward()` would give all of its tensors a gradient, even one of
    zero; red if none; and amber otherwise. Ops that depend on the same names fold into one box, so
    an unroll of any length stays small.

    Compiled code, every method but `Reverse`, and custom Functions hide their ops. To see through
    them, `graph` runs a backward pass of zeros that keeps the graph and fills no `.grad`. So call
    it before `backward()`: afterwards, it says "cannot tell" of what lies behind them.

    Args:
        loss: Any tensor.
        ax: The axes to draw on; by default those of a new figure of the right size.
        **named: Up to 32 tensors, modules, Models, updaters or pytrees of them, leaves or not.

    Returns:
        The matplotlib axes.

    Example:
        >>> net, lr = nn.Linear(2, 1), torch.tensor(0.1, requires_grad=True)
        >>> sgd = dp.updaters.SGD(lr)
        >>> adapted = dp.adapt(lambda net, x: net(x).square().sum(), net, sgd, torch.ones(2))
        >>> ax = dp.plot.graph(adapted.model(torch.ones(2)).sum(), net=net, updater=sgd)
    """
    if not isinstance(loss, Tensor):
        raise TypeError(f"plot.graph() takes the loss as a tensor, not {type(loss).__name__}.")
    if len(named) > _MOST_NAMES:
        raise ValueError(
            f"plot.graph() takes at most {_MOST_NAMES} names, not {len(named)}. "
            "Pass a module, or a dict of tensors, under one name."
        )
    tensors = {name: trainable_tensors(name, value) for name, value in named.items()}
    items, folded = examine(loss, tensors)

    # The vertices are numbered as `FoldedGraph` says.
    boxes = {vertex: _name_box(name, items[name]) for vertex, name in enumerate(items)}
    if folded.unnamed:
        boxes[len(items)] = Box([counted(folded.unnamed, "unnamed tensor")], *_GREY)
    for vertex, counts in enumerate(folded.boxes, start=len(items) + 1):
        boxes[vertex] = _ops_box(counts)
    boxes[len(items) + 1 + len(folded.boxes)] = _loss_box(loss)
    return diagram.draw(boxes, folded.edges, ax)


def _loss_box(loss: Tensor) -> Box:
    if loss.requires_grad:
        return Box(["loss"], *_BLUE)
    return Box(["loss", "has no graph"], *_RED)


def _verdict(items: list[TensorStatus]) -> tuple[str, tuple[str, str]]:
    """Return what to say of the tensors under one name, and in which colours."""
    statuses = {item.status for item in items}
    reached = [item for item in items if item.status is Status.REACHED]
    if not items:
        return "nothing to learn", _RED
    if len(reached) == len(items):
        return Status.REACHED.value, _GREEN
    if reached:
        return f"{len(reached):,} of {len(items):,} reached", _AMBER
    if Status.UNKNOWN in statuses:
        return Status.UNKNOWN.value, _AMBER
    if statuses == {Status.CONSTANT}:
        return Status.CONSTANT.value, _RED
    return Status.CUT.value, _RED


def _name_box(name: str, items: list[TensorStatus]) -> Box:
    verdict, colours = _verdict(items)
    # What is not reached comes first, since a long list is cut short.
    items = sorted(items, key=lambda item: item.status is Status.REACHED)
    labels = captions([item.path for item in items], 30)
    rows = [_row(item, label) for item, label in zip(items, labels, strict=True)]
    return Box([f"{shortened(name, 24)}: {verdict}", *_cut_short(rows, "more tensor")], *colours)


def _row(item: TensorStatus, caption: str) -> str:
    words = [_MARKS[item.status]]
    if caption:
        words.append(caption)
    if item.tensor.ndim == 0:
        words.append("scalar")
    else:
        words.append(str(list(item.tensor.shape)))
    row = " ".join(words)
    if not item.tensor.is_leaf:
        row += ", not a leaf"
    return row


def _ops_box(counts: collections.Counter[str]) -> Box:
    """List the ops in their order; or the commonest first, if the list will be cut short."""
    names = list(counts)
    if len(names) > _ROWS + 1:
        names = [name for name, _ in counts.most_common()]
    names.sort(key=lambda name: name not in OPAQUE_OPS.values())

    rows = []
    for name in names:
        row = shortened(name, 20)
        if counts[name] > 1:
            row += f" x{counts[name]:,}"
        rows.append(row)
    return Box([counted(counts.total(), "op"), *_cut_short(rows, "other kind")], *_GREY)


def _cut_short(rows: list[str], noun: str) -> list[str]:
    if len(rows) <= _ROWS + 1:
        return rows
    return [*rows[:_ROWS], counted(len(rows) - _ROWS, noun)]
