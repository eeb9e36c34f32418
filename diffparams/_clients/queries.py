"""Directions in the space of the parameters, one or many, as users pass them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._model.batches import checks
from diffparams._model.model import named_tensors
from diffparams._utils.numerics import wide_dtype
from diffparams.updaters._base import check_names


class Queries(NamedTuple):
    """Checked directions.

    Attributes:
        tensors: For each parameter, a tensor `[queries, *shape]` in at least single precision.
        has_axis: Whether the user gave that leading axis, and not a single direction.
    """

    tensors: list[Tensor]
    has_axis: bool


def stacked(given: object, templates: Mapping[str, Tensor], what: str) -> Queries:
    """Check the argument `what`, which is `given` as a dict keyed like `templates`."""
    directions = named_tensors(given, what)
    check_names(directions, templates, what)
    first = next(iter(templates))
    has_axis = directions[first].ndim == templates[first].ndim + 1
    leading = torch.Size()
    if has_axis:
        leading = directions[first].shape[:1]

    for name, template in templates.items():
        if directions[name].shape != leading + template.shape:
            message = (
                f"{what}[{name!r}] has shape {tuple(directions[name].shape)}, but the parameter "
                f"has shape {tuple(template.shape)}"
            )
            if has_axis:
                message += f", and {first!r} has an axis of {leading[0]} queries"
            raise ValueError(f"{message}. Give all tensors one leading axis, or none.")
        _check_kind(directions[name], template, f"{what}[{name!r}]")
    if 0 in leading:
        raise ValueError(f"{what} has no queries: its axis 0 is empty.")
    checks.check_devices(model=dict(templates), **{what: dict(directions)})

    tensors = [directions[name].to(wide_dtype(t.dtype)) for name, t in templates.items()]
    if not has_axis:
        tensors = [tensor[None] for tensor in tensors]
    return Queries(tensors=tensors, has_axis=has_axis)


def named(
    tensors: Sequence[Tensor], templates: Mapping[str, Tensor], has_axis: bool
) -> dict[str, Tensor]:
    """Return `tensors` in the form in which the user gave the queries: the inverse of `stacked`."""
    if not has_axis:
        tensors = [tensor[0] for tensor in tensors]
    pairs = zip(templates.items(), tensors, strict=True)
    return {name: tensor.to(template.dtype) for (name, template), tensor in pairs}


def _check_kind(direction: Tensor, template: Tensor, name: str) -> None:
    if direction.is_sparse:
        raise TypeError(f"{name} is sparse. Call to_dense() on it.")
    if direction.is_complex() and not template.is_complex():
        raise TypeError(f"{name} is complex, but the parameter is {template.dtype}.")
