"""The picture of autograd's graph: names on the left, boxes of ops, and the loss on the right."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any

from torch import Tensor

from diffparams._tools.plots import diagram as _diagram
from diffparams._tools.plots.axes import captions
from diffparams._tools.plots.diagram import Box
from diffparams._tools.plots.reach import OPAQUE, Item, Status, examine, trainable
from diffparams._utils.tables import counted, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMES, _ROWS = 32, 4
_GREEN, _RED, _AMBER = ("#d9f0dc", "#1b7837"), ("#fddbd5", "#b2182b"), ("#feefc3", "#a86a00")
_GREY, _BLUE = ("#f2f2f2", "#808080"), ("#dbe9f6", "#2166ac")
_MARKS = {Status.REACHED: "✓", Status.CUT: "✗", Status.CONSTANT: "✗", Status.UNKNOWN: "?"}


def graph(loss: Tensor, *, ax: Axes | None = None, **named: Any) -> Axes:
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
    cards, folded = examine(loss, {name: trainable(name, value) for name, value in named.items()})
    others = Box([counted(folded.unnamed, "unnamed tensor")], *_GREY) if folded.unnamed else None
    end = Box(["loss"], *_BLUE) if loss.requires_grad else Box(["loss", "has no graph"], *_RED)
    boxes = [*map(_card, cards, cards.values()), others, *map(_ops, folded.boxes), end]
    return _diagram.draw({i: box for i, box in enumerate(boxes) if box}, folded.edges, ax)


def _card(name: str, items: list[Item]) -> Box:
    statuses = {item.status for item in items}
    reached = sum(item.status is Status.REACHED for item in items)
    if not items:
        verdict, colours = "nothing to learn", _RED
    elif reached:
        partly = reached < len(items)
        verdict = f"{reached:,} of {len(items):,} reached" if partly else "reached"
        colours = _AMBER if partly else _GREEN
    elif Status.UNKNOWN in statuses:
        verdict, colours = Status.UNKNOWN.value, _AMBER
    else:
        verdict, colours = (statuses.pop() if len(statuses) == 1 else Status.CUT).value, _RED
    # What is not reached comes first, since a long list is cut short.
    items = sorted(items, key=lambda item: item.status is Status.REACHED)
    rows = list(map(_row, items, captions([item.path for item in items], 30)))
    return Box([f"{shortened(name, 24)}: {verdict}", *_clipped(rows)], *colours)


def _row(item: Item, caption: str) -> str:
    shape = str(list(item.tensor.shape)) if item.tensor.ndim else "scalar"
    words = [_MARKS[item.status], caption, shape]
    return " ".join(filter(None, words)) + ", not a leaf" * (not item.tensor.is_leaf)


def _ops(counts: collections.Counter[str]) -> Box:
    kinds = counts.most_common() if len(counts) > _ROWS + 1 else counts.items()
    kinds = sorted(kinds, key=lambda kind: kind[0] not in OPAQUE.values())
    rows = [shortened(name, 20) + f" x{count:,}" * (count > 1) for name, count in kinds]
    return Box([counted(counts.total(), "op"), *_clipped(rows, "other kind")], *_GREY)


def _clipped(rows: list[str], noun: str = "more tensor") -> list[str]:
    return rows if len(rows) <= _ROWS + 1 else [*rows[:_ROWS], counted(len(rows) - _ROWS, noun)]
