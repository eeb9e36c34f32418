"""What the pictures share. matplotlib is imported when the first is drawn."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from diffparams._model.trees import TreeSpec
from diffparams._torch import functorch
from diffparams._utils.tables import shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_KEY = re.compile(r"\[('(?:[^'\\\n]|\\[\\'nt])*')\]")
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
"""The properties that keep a user's name from being typeset."""


def axes(ax: Axes | None, width: float, height: float) -> Axes:
    """`ax`, or the axes of a new figure with this size in inches."""
    try:
        from matplotlib.axes import Axes
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "dp.plot needs matplotlib, which is not installed. Install it, or the extra "
            "diffparams[plot]."
        ) from error
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
    return ax


def legend(ax: Axes, handles: Sequence[Any], labels: Sequence[str], title: str = "") -> None:
    """A legend beside the axes. The labels are set afterwards, or `_name` would be left out."""
    box = ax.legend(
        handles, ["label"] * len(labels), loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )
    box.set_title(title)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, **PLAIN)


def paths(tree_spec: TreeSpec) -> list[str]:
    """Each tensor's name in a tree. A dict's keys read better without their quotes."""

    def unquoted(key: re.Match[str]) -> str:
        return "." + ast.literal_eval(key[1])

    return [_KEY.sub(unquoted, path).removeprefix(".") for path in tree_spec.paths("")]


def captions(names: Sequence[str], width: int) -> list[str]:
    """Dotted names in about `width` characters, and still unlike each other.

    Long names first lose the parts that all of them have, such as `base_model.model` in LoRA.
    """
    if all(len(name) <= width for name in names):
        return [shortened(name, width) for name in names]
    split = [name.split(".") for name in names]
    shared = set.intersection(*(set(name.split(".")) for name in names if len(name) > width))
    own = [".".join(p for p in path if p not in shared or p.isdigit()) for path in split]
    for choice in (own, names):
        for most in (width, 2 * width):
            if len(set(found := [shortened(name, most) for name in choice]) - {""}) == len(names):
                return found
    return [f"{shortened(name, width)} ({index})" for index, name in enumerate(names)]


def whole_ticks(*axis: Any) -> None:
    """Clients and steps have no halves."""
    for one in axis:
        one.get_major_locator().set_params(integer=True, min_n_ticks=1)


def log_ticks(axis: Any) -> None:
    """On a short log axis, plain numbers: matplotlib's own labels would run into each other."""
    from matplotlib import ticker

    low, high = axis.get_view_interval()
    if high < 300 * low:
        rounded = ticker.LogLocator(subs=(1, 2, 5)) if high > 5 * low else ticker.MaxNLocator(4)
        axis.set(major_locator=rounded, minor_formatter=ticker.NullFormatter())
        axis.set_major_formatter("{x:g}")


def readable(tensor: Tensor, verb: str) -> Tensor:
    """`tensor` without its graph, if it has values."""
    if tensor.is_meta or functorch.is_abstract(tensor) or functorch.transforms_active():
        raise ValueError(
            f"plot.{verb}() needs values, and has none on the meta device, under a torch.func "
            "transform or in compiled code. Return the result, and plot it outside."
        )
    return tensor.detach()
