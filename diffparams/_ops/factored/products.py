"""Apply a weight by its base and its `Change`, without forming it.

Under `vmap` with a shared base, the product with the base is one matrix product for all clients.
Everything here is ordinary differentiable code.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.autocast import lowered
from diffparams._ops.factored.change import Change, scaled
from diffparams._ops.uses import Convolution, rows_of
from diffparams._torch import engine, functorch


def linear(rows: Tensor, base: Tensor, change: Change, *, transposed: bool) -> Tensor:
    """Return `rows @ weight.T`, or `rows @ weight` if `transposed`."""
    matrix = lowered(base)
    output = torch.mm(rows, matrix if transposed else matrix.t())
    return with_change(output, rows, change, transposed=transposed)


def with_change(output: Tensor, rows: Tensor, change: Change, *, transposed: bool) -> Tensor:
    """Return `linear`, given the `output` of the base alone."""
    output = scaled(output, change.scale)
    if change.low_rank is not None:
        left = lowered(change.low_rank.left)
        right = lowered(change.low_rank.right)
        if transposed:
            output = _add_product(output, _project(rows, left), right)
        else:
            output = _add_product(output, _project(rows, right.t()), left.t())

    if change.rows is not None:
        places = change.rows.ids.expand(rows.shape[0], -1)
        added = lowered(change.rows.rows)
        if transposed:
            output = output + torch.mm(rows.gather(1, places), added)
        else:
            output = output.scatter_add(1, places, torch.mm(rows, added.t()))
    return output


def _project(rows: Tensor, factor: Tensor) -> Tensor:
    """Return `rows @ factor`, as one matrix product for all clients if they share the rows."""
    if functorch.is_batched(factor) and not functorch.is_batched(rows):
        return torch.mm(factor.t(), rows.t()).t()
    return torch.mm(rows, factor)


def _add_product(output: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return `output + left @ right`. Of rank 1, the product takes no pass or memory of its own."""
    if left.shape[1] == 1:
        return torch.addcmul(output, left, right)
    return output + torch.mm(left, right)


def look_up(ids: Tensor, base: Tensor, change: Change) -> Tensor:
    """Return the rows of the weight that the vector `ids` names."""
    output = scaled(rows_of(base, ids), change.scale)
    if change.low_rank is not None:
        output = output + _exact_mm(rows_of(change.low_rank.left, ids), change.low_rank.right)
    if change.rows is not None:
        matches = ids[:, None] == change.rows.ids
        output = output + _exact_mm(matches.to(output.dtype), change.rows.rows)
    return output


def _exact_mm(left: Tensor, right: Tensor) -> Tensor:
    """Multiply in the matrices' own dtype, since autocast leaves a lookup alone."""
    with engine.without_autocast():
        return torch.mm(left, right)


def has_patches(op: Convolution) -> bool:
    """Return whether the convolution is one linear map of `patches`."""
    return not op.transposed and op.groups == 1 and len(op.stride) <= 2


def patches(images: Tensor, op: Convolution, kernel: Sequence[int]) -> Tensor:
    """Return what the kernel sees at each place of each image, as the rows of a matrix."""
    if images.ndim == 3:
        dilation, padding, stride = (1, *op.dilation), (0, *op.padding), (1, *op.stride)
        columns = F.unfold(images[:, :, None], (1, *kernel), dilation, padding, stride)
    else:
        columns = F.unfold(images, tuple(kernel), op.dilation, op.padding, op.stride)
    return columns.mT.flatten(0, 1)


def convolved_with_change(
    output: Tensor, images: Tensor, change: Change, op: Convolution, shape: Sequence[int]
) -> Tensor:
    """Return any convolution by a weight of this `shape`, given the `output` of its base.

    The rows of the right factor are the kernels of a thin convolution.
    """
    output = scaled(output, change.scale)
    if change.low_rank is None:
        return output

    # Each group has its own rows of the left factor, and all of the right one.
    left = lowered(change.low_rank.left).unflatten(0, (op.groups, -1))
    kernels = lowered(change.low_rank.right).repeat(op.groups, 1).unflatten(1, shape[1:])
    if op.transposed:
        return output + op(_mix_channels(left.mT, images), kernels, None)
    return output + _mix_channels(left, op(images, kernels, None))


def _mix_channels(matrices: Tensor, images: Tensor) -> Tensor:
    """Multiply each group of the channels of `images` by its matrix."""
    groups, outputs, inputs = matrices.shape
    count, _, *grid = images.shape
    mixed = matrices @ images.reshape(count, groups, inputs, math.prod(grid))
    return mixed.reshape(count, groups * outputs, *grid)
