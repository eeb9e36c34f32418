"""Indexing, views and ops on scalars, whose batching rules confuse the axes or the clients.

The rule of `x[:, ids] = value` puts the axes of `value` in the wrong order unless the tensors among
the indices come first. It then raises, or writes the transpose if the sizes happen to fit.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import NotImplementedType
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import functorch


class _TensorIndex(NamedTuple):
    """A tensor among the indices, and the axes that it indexes once the others have been applied.

    Attributes:
        is_integer: Whether it is a scalar, which torch treats as a Python integer.
    """

    tensor: Tensor
    axes: range
    is_integer: bool


@rewrites(Tensor.__setitem__)
def _setitem(
    mode: Rewrites, tensor: Tensor, index: object, value: Tensor | float
) -> NotImplementedType | None:
    if not mode.batched:
        return NotImplemented
    if isinstance(index, Tensor) and _is_number_through_mask(tensor, index, value):
        # The shape does not depend on the mask, but torch would look for its nonzero entries.
        trailing_axes = (None,) * (tensor.ndim - index.ndim)
        tensor.masked_fill_(index[..., *trailing_axes], value)
        return None

    view, indices = _apply_basic_indices(tensor, _as_entries(index))
    if _is_safe(indices):
        return NotImplemented
    target = _with_indexed_axes_first(view, indices)
    if isinstance(value, Tensor):
        value = _aligned_value(value, view, indices)
    target[_leading_indices(indices)] = value
    return None


@rewrites(Tensor.__getitem__)
def _getitem(mode: Rewrites, tensor: Tensor, index: object) -> Tensor | NotImplementedType:
    """Index by each client's own scalar, as in `logits[label]`, which torch reads in Python."""
    given = _as_entries(index)
    if not (any(map(_is_integer_of_each_client, given)) and mode.has_model):
        return NotImplemented
    entries: list[Any] = [_as_tensor_if_advanced(entry, tensor.device) for entry in given]
    ellipsis_width = tensor.ndim - sum(map(_count_indexed_axes, entries))
    picked = tensor
    axis = 0
    for place, entry in enumerate(entries):
        if _is_integer_of_each_client(entry):
            picked = picked[(slice(None),) * axis + (entry[None],)]
            entries[place] = 0
        axis += ellipsis_width if entry is Ellipsis else _count_indexed_axes(entry)
    return mode.protection.copied_view(tensor, picked[tuple(entries)])


def _is_integer_of_each_client(entry: object) -> TypeGuard[Tensor]:
    if not isinstance(entry, Tensor) or not functorch.is_batched(entry):
        return False
    return entry.ndim == 0 and entry.dtype in (torch.int32, torch.int64)


@rewrites(Tensor.view)
def _view(mode: Rewrites, tensor: Tensor, *shape: Any, **options: Any) -> object:
    """Copy where the clients' axis lies between those to be joined, as after a convolution."""
    if options or not (shape and mode.has_model and mode.batched):
        return NotImplemented
    try:
        return tensor.view(*shape)
    except (RuntimeError, ValueError):
        if isinstance(shape[0], torch.dtype):
            raise
    # If plain torch has no such view either, the check on first use sends the clients to a loop.
    return mode.protection.copied_view(tensor, tensor.reshape(*shape))


@rewrites(torch.index_put_, Tensor.index_put_)
def _index_put(
    mode: Rewrites,
    input: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
) -> Tensor | NotImplementedType:
    """Serve exported graphs, which have None for a slice."""
    if not mode.batched or all(index is not None for index in indices):
        return NotImplemented
    entries = [slice(None) if index is None else index for index in indices]
    view, tensor_indices = _apply_basic_indices(input, entries, scalars_are_integers=False)
    if _is_safe(tensor_indices):
        return NotImplemented
    target = _with_indexed_axes_first(view, tensor_indices)
    values = _aligned_value(values, view, tensor_indices)
    target.index_put_(_leading_indices(tensor_indices), values, accumulate=accumulate)
    return input


def _is_number_through_mask(tensor: Tensor, index: Tensor, value: object) -> bool:
    if index.dtype != torch.bool or not isinstance(value, int | float):
        return False
    return index.shape == tensor.shape[: index.ndim] and index.device == tensor.device


def _as_entries(index: object) -> Sequence[object]:
    if isinstance(index, tuple):
        return index
    # torch takes a list for a tuple if it holds more than numbers.
    if isinstance(index, list) and not all(isinstance(item, int | np.generic) for item in index):
        return index
    return [index]


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _apply_basic_indices(
    tensor: Tensor, entries: Sequence[object], *, scalars_are_integers: bool = True
) -> tuple[Tensor, list[_TensorIndex]]:
    """Return the view that the integers and slices select, and the tensors that index that view."""
    entries = [_as_tensor_if_advanced(entry, tensor.device) for entry in entries]
    if not any(isinstance(entry, Tensor) for entry in entries):
        return tensor, []
    ellipsis_width = tensor.ndim - sum(map(_count_indexed_axes, entries))

    basic: list[Any] = []
    indices = []
    axis = 0
    for entry in entries:
        if isinstance(entry, Tensor):
            width = _count_indexed_axes(entry)
            if width == 0:
                # A boolean scalar is a mask over a new axis.
                basic.append(None)
                entry = entry.reshape(1)
            basic.extend([slice(None)] * width)
            axes = range(axis, axis + max(width, 1))
            is_integer = scalars_are_integers and entry.ndim == 0
            indices.append(_TensorIndex(tensor=entry, axes=axes, is_integer=is_integer))
            axis = axes.stop
            continue
        basic.append(entry)
        if entry is Ellipsis:
            axis += ellipsis_width
        elif entry is None or isinstance(entry, slice):
            axis += 1
    return tensor[tuple(basic)], indices


def _as_tensor_if_advanced(entry: object, device: torch.device) -> object:
    if isinstance(entry, list | tuple | range) and len(entry) == 0:
        return torch.empty(0, dtype=torch.int64, device=device)
    if isinstance(entry, bool | list | tuple | range | np.ndarray):
        return torch.as_tensor(entry, device=device)
    return entry


def _count_indexed_axes(entry: object) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    if isinstance(entry, Tensor) and _is_mask(entry):
        return entry.ndim
    return 1


def _indexed_axes(indices: list[_TensorIndex]) -> list[int]:
    return [axis for index in indices for axis in index.axes]


def _is_safe(indices: list[_TensorIndex]) -> bool:
    """Return whether the tensors index the first axes, and torch can read every scalar's value."""
    if any(index.is_integer and functorch.is_batched(index.tensor) for index in indices):
        return False
    axes = _indexed_axes(indices)
    return all(index.is_integer for index in indices) or axes == list(range(len(axes)))


def _with_indexed_axes_first(view: Tensor, indices: list[_TensorIndex]) -> Tensor:
    axes = _indexed_axes(indices)
    return view.movedim(axes, list(range(len(axes))))


def _leading_indices(indices: list[_TensorIndex]) -> tuple[Tensor, ...]:
    # torch reads a scalar in Python, which `vmap` cannot do.
    return tuple(index.tensor[None] if index.is_integer else index.tensor for index in indices)


def _aligned_value(value: Tensor, view: Tensor, indices: list[_TensorIndex]) -> Tensor:
    """Move the axes of `value` that run over the indices to the front.

    They stand where the indexed axes stood if those are adjacent, and otherwise at the front.
    """
    arrays = [index for index in indices if not index.is_integer]
    indexed = _indexed_axes(indices)
    sliced = [axis for axis in range(view.ndim) if axis not in indexed]
    starts = {sum(axis < index.axes.start for axis in sliced) for index in arrays}
    if len(starts) != 1:
        return value
    (start,) = starts

    index_ndim = max(1 if _is_mask(index.tensor) else index.tensor.ndim for index in arrays)
    ndim = len(sliced) + index_ndim
    while value.ndim > ndim and len(value) == 1:
        value = value[0]
    value = value[(None,) * (ndim - value.ndim)]
    return value.movedim(list(range(start, start + index_ndim)), list(range(index_ndim)))


@rewrites(torch.squeeze, Tensor.squeeze)
def _squeeze(
    mode: Rewrites, input: Tensor, dim: object = None, *further_dims: int
) -> Tensor | NotImplementedType:
    """Let a scalar be squeezed along its pretended axis, which the batching rule refuses."""
    if input.ndim > 0 or further_dims:
        return NotImplemented
    if dim in (0, -1, (0,), (-1,), [0], [-1]) and mode.batched:
        return input.view(())
    return NotImplemented


@rewrites(torch.roll, Tensor.roll)
def _roll(
    mode: Rewrites, input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] = ()
) -> Tensor | NotImplementedType:
    """Keep the batching rule from rolling a scalar along the clients' axis."""
    if input.ndim == 0 and dims in ((), []) and mode.batched:
        return input[None].roll(shifts)[0]
    return NotImplemented


@rewrites(torch.index_fill, Tensor.index_fill)
def _index_fill(
    mode: Rewrites, input: Tensor, dim: int, index: Tensor, value: Tensor | float
) -> Tensor | NotImplementedType:
    """Fill through a mask: with a tensor as the value, the batching rule mixes the clients."""
    if not (isinstance(value, Tensor) and value.ndim == 0 and mode.batched):
        return NotImplemented
    rows = torch.atleast_1d(input).movedim(dim, -1)
    nothing_filled = torch.zeros(rows.shape[-1], dtype=torch.bool, device=input.device)
    is_filled = nothing_filled.index_fill(0, index, value=True)
    filled = torch.where(is_filled, value.to(input.dtype), rows)
    return filled.movedim(-1, dim).reshape(input.shape)
