"""What the pictures share. matplotlib is imported when the first is drawn."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict, cast

from torch import Tensor

from diffparams._model.result import ClientResult, has_client_axis
from diffparams._model.trees import TreeSpec
from diffparams._torch import functorch
from diffparams._utils.wording import number, shortened

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.ticker import MaxNLocator


class TextProperties(TypedDict):
    """The properties of matplotlib's text that decide whether it is typeset."""

    parse_math: bool
    usetex: bool


_KEY = re.compile(r"\[('(?:[^'\\\n]|\\[\\'nt])*')\]")
PLAIN: TextProperties = {"parse_math": False, "usetex": False}
"""The properties that keep a user's name from being typeset."""


def axes(ax: Axes | None, width: float, height: float) -> Axes:
    """Return `ax`, or the axes of a new figure with this size in inches."""
    check_axes(ax)
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def check_axes(ax: object) -> None:
    """Raise unless matplotlib is installed, and `ax` is its axes or None."""
    try:
        from matplotlib.axes import Axes
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "dp.plot needs matplotlib, which is not installed. Install it, or the extra "
            "diffparams[plot]."
        ) from error
    if ax is not None and not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")


def legend(ax: Axes, handles: Sequence[Artist], labels: Sequence[str], title: str = "") -> None:
    """Draw a legend beside the axes, with the labels as plain text."""
    # The labels are set afterwards, because matplotlib leaves out one that starts with "_".
    placeholders = ["label"] * len(labels)
    box = ax.legend(handles, placeholders, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    box.set_title(title)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, **PLAIN)


def paths(tree_spec: TreeSpec) -> list[str]:
    """Return the name of each tensor in a tree, with no quotes around a dict's keys."""

    def unquoted(key: re.Match[str]) -> str:
        return "." + ast.literal_eval(key[1])

    return [_KEY.sub(unquoted, path).removeprefix(".") for path in tree_spec.paths("")]


def captions(names: Sequence[str], width: int) -> list[str]:
    """Shorten dotted names to about `width` characters, so that they still differ from each other.

    Long names first lose, from the left, as many as it takes of the parts that most of them have,
    such as `base_model.model` in LoRA.
    """
    long_names = [name for name in names if len(name) > width]
    if not long_names:
        return [shortened(name, width) for name in names]

    trimmed_names = list(names)
    for part in max(long_names, key=len).split("."):
        holders = sum(part in name.split(".") for name in long_names)
        is_common = holders > 0.75 * len(long_names) and not part.isdigit()
        if is_common and max(map(len, trimmed_names)) > width:
            trimmed_names = [_without(part, name) for name in trimmed_names]

    for candidates in (trimmed_names, names):
        for allowed_width in (width, 2 * width):
            short_names = [shortened(name, allowed_width) for name in candidates]
            if all(short_names) and len(set(short_names)) == len(names):
                return short_names
    return [f"{shortened(name, width)} ({index})" for index, name in enumerate(names)]


def _without(part: str, name: str) -> str:
    """Return a dotted name without `part`, unless that is its last."""
    *parents, last = name.split(".")
    return ".".join([*(parent for parent in parents if parent != part), last])


def whole_ticks(axis: Axis) -> None:
    """Put ticks at whole numbers only, for an axis that counts clients or steps."""
    locator = cast("MaxNLocator", axis.get_major_locator())
    locator.set_params(integer=True, min_n_ticks=1)


def log_ticks(axis: Axis) -> None:
    """Label a short log axis with plain numbers. matplotlib's labels would run into each other."""
    from matplotlib import ticker

    low, high = axis.get_view_interval()
    if high >= 300 * low:
        return
    if high > 5 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    else:
        axis.set_major_locator(ticker.MaxNLocator(4))
    axis.set_minor_formatter(ticker.NullFormatter())
    axis.set_major_formatter("{x:g}")


def readable(tensor: Tensor, plot: str) -> Tensor:
    """Return `tensor` without its graph, or raise if the function `plot` cannot read its values."""
    if tensor.is_meta or functorch.is_abstract(tensor) or functorch.transforms_active():
        raise ValueError(
            f"plot.{plot}() needs values, and has none on the meta device, under a torch.func "
            "transform or in compiled code. Return the result, and plot it outside."
        )
    return tensor.detach()


def check_client_axis(result: object, plot: str) -> None:
    """Refuse one client's result, the first axes of whose tensors would be taken for clients."""
    if isinstance(result, ClientResult) and not has_client_axis(result):
        raise ValueError(
            f"plot.{plot}() needs a result with one axis of clients. To keep that axis for a "
            "single client, write result[[i]]."
        )


def labels_as_list(labels: Any, count: int, name: str) -> list[Any]:
    """Return the option `name` as `count` numbers or strings, which can be sorted."""
    items = list(labels.tolist() if hasattr(labels, "tolist") else labels)
    if len(items) != count:
        raise ValueError(f"{name} has {len(items)} labels, but {count} are drawn.")
    items = [item.tolist() if hasattr(item, "tolist") else item for item in items]
    # The labels of examples have a batch axis of length one.
    items = [item[0] if isinstance(item, list) and len(item) == 1 else item for item in items]
    if all(isinstance(item, int | float) for item in items):
        return items
    return [str(item) for item in items]


def label_texts(labels: Sequence[object]) -> list[str]:
    """Return labels as short texts."""
    return [
        number(label) if isinstance(label, float) else shortened(str(label), 32) for label in labels
    ]
