"""Directions in the space of the parameters, one or many, as users pass them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._model import named_grads, trees
from diffparams._model.batches import checks
from diffparams._model.named_grads import Grad
from diffparams._ops.low_rank import LowRank
from diffparams._utils.numerics import wide_dtype
from diffparams.updaters._base import check_names


class Queries(NamedTuple):
    """Checked directions.

    Attributes:
        directions: For each parameter, a tensor `[queries, *shape]` in at least single precision,
            or factors that are smaller than that.
        has_axis: Whether the user gave that leading axis, and not a single direction.
    """

    directions: list[Grad]
    has_axis: bool


def stacked(given: object, templates: Mapping[str, Tensor], what: str) -> tuple[list[Tensor], bool]:
    """Return the fields of `checked`, with every direction formed."""
    directions, has_axis = checked(given, templates, what)
    return [named_grads.formed(direction) for direction in directions], has_axis


def checked(given: object, templates: Mapping[str, Tensor], what: str) -> Queries:
    """Check the argument `what`, which is `given` as a dict keyed like `templates`."""
    directions = named_grads.checked(given, what)
    check_names(directions, templates, what)
    shapes = {name: named_grads.shape_of(direction) for name, direction in directions.items()}
    first = next(iter(templates))
    has_axis = len(shapes[first]) == templates[first].ndim + 1
    leading = torch.Size()
    if has_axis:
        leading = shapes[first][:1]

    for name, template in templates.items():
        if shapes[name] != leading + template.shape:
            message = (
                f"{what}[{name!r}] has shape {tuple(shapes[name])}, but the parameter "
                f"has shape {tuple(template.shape)}"
            )
            if has_axis:
                message += f", and {first!r} has an axis of {leading[0]} queries"
            raise ValueError(f"{message}. Give all tensors one leading axis, or none.")
        _check_kind(named_grads.first_tensor(directions[name]), template, f"{what}[{name!r}]")
    if 0 in leading:
        raise ValueError(f"{what} has no queries: its axis 0 is empty.")
    checks.check_devices(model=dict(templates), **{what: dict(directions)})

    standard = [_standard_form(directions[name], t, has_axis) for name, t in templates.items()]
    return Queries(directions=standard, has_axis=has_axis)


def _standard_form(direction: Grad, template: Tensor, has_axis: bool) -> Grad:
    def widened(tensor: Tensor) -> Tensor:
        tensor = tensor.to(wide_dtype(template.dtype))
        return tensor if has_axis else tensor[None]

    direction = trees.map_tensors(widened, direction)
    if isinstance(direction, LowRank) and template.ndim == 2 and not template.is_complex():
        rank = direction.right.shape[1]
        if rank * sum(template.shape) < template.numel():
            return direction
    return named_grads.formed(direction)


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
