"""The rows of gradients and weights that are kept as factors. They are measured, and not formed."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._model import named_grads, trees
from diffparams._ops import terms
from diffparams._ops.factored import Change
from diffparams._ops.low_rank import LowRank
from diffparams._ops.terms import Compact, Tied, structure
from diffparams._torch import engine, functorch
from diffparams._utils.cells.leaves import children
from diffparams._utils.cells.measures import Array, Measure, can_read, is_tensor, measure, traits_of


class FactoredParameter(NamedTuple):
    """A parameter that its Model keeps as a base and a change. `shape` is one model's."""

    base: Tensor
    change: Change
    shape: torch.Size


@children.register(LowRank)
@children.register(FactoredParameter)
def _is_a_leaf(_: object) -> None:
    return None


@measure.register
def _measure_low_rank(factors: LowRank, *, stacked: bool) -> Measure:
    left, right = factors.left, factors.right
    if not (is_tensor(left) and is_tensor(right) and left.ndim == right.ndim >= 2):
        return Measure()
    shape = named_grads.shape_of(factors)
    norms = None
    if left.ndim == 2 + stacked and _can_read(factors):
        norms = _norms(factors, None, 1.0, has_axis=stacked)
    traits = (*traits_of(left), f"rank {left.shape[-1]}")
    return Measure(shape=str(list(shape)), size=shape.numel(), traits=traits, norms=norms)


@measure.register
def _measure_parameter(parameter: FactoredParameter, *, stacked: bool) -> Measure:
    base, change, shape = parameter
    clients = change.batch_shape or tuple(base.shape[: base.ndim - len(shape)])
    if not _can_read((base, change)) or len(clients) > 1:
        norms = None
    elif base.ndim > len(shape) or (term := _as_term(change)) is None:
        # Each member has a base of its own, so this takes no more memory than that.
        with torch.no_grad():
            norms = measure(change.dense(base, shape), stacked=stacked).norms
    else:
        norms = _norms(term, base, change.scale, has_axis=stacked)

    rank = 0 if change.low_rank is None else change.low_rank.left.shape[-1]
    rank += 0 if change.rows is None else change.rows.ids.shape[-1]
    traits = [trait for trait in traits_of(base) if "leaf" not in trait]
    if any(map(functorch.needs_grad, trees.tensors_in((base, change)))):
        traits.append("not a leaf")
    whole = torch.Size((*clients, *shape))
    return Measure(str(list(whole)), whole.numel(), (*traits, f"base + rank {rank}"), norms)


def _can_read(tree: object) -> bool:
    tensors = trees.tensors_in(tree)
    is_real = not any(tensor.is_complex() for tensor in tensors)
    return is_real and all(map(can_read, tensors)) and not functorch.transforms_active()


def _as_term(change: Change) -> Compact | None:
    if change.low_rank is not None and change.rows is not None:
        return Tied(change.low_rank, change.rows)
    return change.low_rank or change.rows


@torch.no_grad()
def _norms(term: Compact, base: Tensor | None, scale: float | Tensor, *, has_axis: bool) -> Array:
    """Return each client's norm of `scale * base + term`, or that of `term` if there is no base."""
    if not has_axis:
        term = structure.map_tensors(lambda tensor: tensor[None], term)
    with engine.without_autocast():
        squares = _squared_norms(term, base, scale, torch.float32)
        if not (squares.isfinite() & (squares > torch.finfo(torch.float32).tiny)).all():
            # A square may have left the range of single precision.
            on_cpu = structure.map_tensors(Tensor.cpu, term)
            squares = _squared_norms(on_cpu, base, scale, torch.float64)
    norms: Array = squares.clamp(min=0).sqrt().cpu().double().numpy()
    return norms if has_axis else norms.reshape(())


def _squared_norms(
    term: Compact, base: Tensor | None, scale: float | Tensor, dtype: torch.dtype
) -> Tensor:
    """Return `|s W + D|^2 = s^2 |W|^2 + 2 s <W, D> + |D|^2`, with a few clients at a time."""
    tensors = structure.tensors(term)
    empty = tensors[-1].new_zeros(0, dtype=dtype)
    entries = sum(tensor.shape[1:].numel() for tensor in tensors)
    matrix = None if base is None else base.flatten(1).to(empty)

    squares = [empty]
    products = [empty]
    for _, block in structure.in_blocks(term, max(1, entries)):
        block = structure.map_tensors(functools.partial(_cast, dtype=dtype), block)
        squares.append(terms.squared_norms(_smaller(block)))
        if matrix is not None:
            products.append(terms.dots(block, matrix[None])[:, 0])
    if matrix is None:
        return torch.cat(squares)
    scale = torch.as_tensor(scale).to(empty)
    return scale**2 * matrix.square().sum() + 2 * scale * torch.cat(products) + torch.cat(squares)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _smaller(term: Compact) -> Compact:
    """Form factors whose rank is so high that the products of their rows would be larger."""
    if not isinstance(term, LowRank):
        return term
    _, height, rank = term.left.shape
    if rank**2 > height * term.right.shape[2]:
        return terms.Dense(term.dense())
    return term
