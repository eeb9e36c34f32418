"""A picture of the inner steps: for each layer and step, the norms of a `Record`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from diffparams._clients.maml import Tasks
from diffparams._loops.training import Adapted, Record
from diffparams._model.batches import checks
from diffparams._tools.plots.axes import (
    PLAIN,
    captions,
    check_axes,
    log_ticks,
    readable,
    whole_ticks,
)
from diffparams._tools.plots.layers import layer_norms

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELS = 120
_ROW_INCHES = 0.14
_ZERO_COLOUR = "lightgrey"
_NONFINITE_COLOUR = "red"


def record(
    record: Record | Adapted | Tasks,
    *,
    depth: int | None = None,
    task: int | None = None,
    ax: Sequence[Axes] | None = None,
) -> list[Axes]:
    """Draw the gradients, the updates and the sensitivity of the inner steps, by layer and step.

    Each is a heat map of norms on a log scale. A norm of zero is grey, and one that is not finite
    is red. The backward pass runs from right to left, so a meta-gradient that explodes grows
    brighter towards the left, one that vanishes grows darker, and one that is cut turns grey.

    Args:
        record: The result of `adapt` or `maml` with `record=True`, or its `Record`.
        depth: Join the parameters whose names agree in so many dotted parts. By default, those of
            each submodule are joined, and over 48 submodules are grouped.
        task: The task or member to draw. By default each cell shows the largest of all.
        ax: Three axes to draw on; by default those of a new figure.

    Returns:
        The three matplotlib axes.

    Example:
        >>> def loss(net, x):
        ...     return net(x).square().mean()
        >>> x, sgd = torch.randn(8, 2), dp.updaters.SGD(0.1)
        >>> adapted = dp.adapt(loss, nn.Linear(2, 1), sgd, x, steps=5, record=True)
        >>> loss(adapted.model, x).backward()
        >>> axes = dp.plot.record(adapted.record)
    """
    record = _record_of(record)
    checks.check_count(depth, "depth", least=1)
    fields = {
        "gradient": record.grad_norm,
        "update": record.update_norm,
        "sensitivity": record.sensitivity,
    }
    layers = {
        title: _worst_norms(norms, depth, task)
        for title, norms in fields.items()
        if norms is not None
    }
    labels = captions(list(layers["gradient"]), 32)

    panels = _three_axes(ax, len(labels))
    for panel, title in zip(panels, fields, strict=True):
        if title in layers:
            _draw(panel, title, torch.stack(list(layers[title].values())), labels)
        else:
            _say_missing(panel, title)

    stride = math.ceil(len(labels) / _MOST_LABELS)
    panels[0].set_yticks(range(0, len(labels), stride), labels[::stride], fontsize="small", **PLAIN)
    has_tasks = any(norms.ndim > 1 for norms in record.grad_norm.values())
    panels[0].set_ylabel("layer (worst task)" if has_tasks and task is None else "layer")
    return panels


def _record_of(result: object) -> Record:
    if isinstance(result, Tasks):
        result = result.adapted
    if isinstance(result, Adapted):
        result = result.record
    if result is None:
        raise ValueError("plot.record() needs a record: pass record=True to adapt() or maml().")
    if not isinstance(result, Record):
        raise TypeError(
            f"plot.record() takes the result of adapt() or maml(), or its record, not "
            f"{type(result).__name__}."
        )
    return result


def _worst_norms(
    norms: Mapping[str, Tensor], depth: int | None, task: int | None
) -> dict[str, Tensor]:
    """Return the `[steps]` norms of each layer, of one task or else the largest of all."""
    drawn = {
        name: _of_task(readable(values, "record"), task).cpu().double()
        for name, values in norms.items()
    }
    layers = layer_norms(drawn, depth)
    return {layer: values.amax(0) for layer, values in layers.items()}


def _of_task(values: Tensor, task: int | None) -> Tensor:
    """Return the `[tasks, steps]` norms that are to be drawn."""
    if values.numel() == 0:
        raise ValueError("plot.record() has nothing to draw: the record has no step or no task.")
    if task is None:
        return values.reshape(-1, values.shape[-1])
    if values.ndim != 2:
        raise ValueError("This record is of one model, so leave task= out.")
    if not isinstance(task, int) or not -len(values) <= task < len(values):
        raise ValueError(f"task must be the number of one of {len(values)} tasks, not {task!r}.")
    return values[task][None]


def _three_axes(ax: Sequence[Axes] | None, row_count: int) -> list[Axes]:
    check_axes(None)
    from matplotlib import pyplot

    if ax is None:
        height = 2.4 + _ROW_INCHES * min(row_count, _MOST_LABELS)
        return list(pyplot.subplots(1, 3, figsize=(11, height), layout="constrained")[1])
    if isinstance(ax, pyplot.Axes) or len(ax) != 3:
        raise TypeError("ax must be three matplotlib Axes, as plt.subplots(1, 3) gives.")
    for panel in ax:
        check_axes(panel)
    return list(ax)


def _draw(ax: Axes, title: str, table: Tensor, labels: list[str]) -> None:
    """Draw the `[layers, steps]` norms of one field, and name its worst cell in the title."""
    from matplotlib import cm, colormaps, colors

    is_shown = table.isfinite() & (table > 0)
    low, high = 0.1, 10.0
    if is_shown.any():
        low, high = table[is_shown].min().item(), table[is_shown].max().item()
    # A scale of at least a decade keeps small differences from looking like findings.
    scale = colors.LogNorm(min(low, high / 10), high)
    shades = colormaps["viridis"]
    pixels = shades(scale(torch.where(is_shown, table, high).numpy()))
    pixels[(table == 0).numpy()] = colors.to_rgba(_ZERO_COLOUR)
    pixels[~table.isfinite().numpy()] = colors.to_rgba(_NONFINITE_COLOUR)

    ax.imshow(pixels, aspect="auto", interpolation="nearest")
    bar = ax.figure.colorbar(
        cm.ScalarMappable(scale, shades), ax=ax, location="bottom", aspect=30, pad=0.01
    )
    log_ticks(bar.ax.xaxis)
    ax.set_title(_title(title, table, labels), fontsize="small", **PLAIN)
    ax.set(xlabel="step", yticks=[])
    whole_ticks(ax.xaxis)


def _title(field: str, table: Tensor, labels: list[str]) -> str:
    """Say where the norms first stop being finite, or else where they are largest."""
    # The sensitivity is computed from the last step to the first.
    goes_backwards = field == "sensitivity"
    bad_steps = (~table.isfinite()).any(0).nonzero().flatten().tolist()
    if bad_steps:
        step = bad_steps[-1] if goes_backwards else bad_steps[0]
        layer = int((~table[:, step].isfinite()).nonzero()[0])
        return f"{field}\nfirst not finite at step {step}, in\n{labels[layer]}"
    if not table.any():
        return f"{field}\nzero throughout\n"

    first_reached = int(table.any(0).nonzero()[0])
    if goes_backwards and first_reached > 0:
        field += f", cut before step {first_reached}"
    layer, step = divmod(int(table.argmax()), table.shape[1])
    return f"{field}\nlargest {table[layer, step]:.3g} at step {step}, in\n{labels[layer]}"


def _say_missing(ax: Axes, title: str) -> None:
    ax.set_title(f"{title}\n\n", fontsize="small")
    text = "No backward pass has\ngone through the steps."
    ax.text(0.5, 0.5, text, ha="center", va="center", transform=ax.transAxes)
    ax.set(xticks=[], yticks=[])
