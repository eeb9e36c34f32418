"""Directions in the space of the parameters, one or many, as users pass them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from diffparams._clients.weighting import at_least_single
from diffparams._model.batches import checks
from diffparams._model.model import named_tensors
from diffparams.updaters._base import check_names


def stacked(given: Any, templates: Mapping[str, Tensor], what: str) -> tuple[list[Tensor], bool]:
    """A tensor `[queries, *shape]` for each parameter, and whether that axis was there."""
    check_names(named_tensors(given, what), templates, what)
    first, like = next(iter(templates.items()))
    lead = given[first].shape[: int(given[first].ndim == like.ndim + 1)]
    for name, like in templates.items():
        own = given[name]
        if own.shape != lead + like.shape:
            queries = f", and {first!r} has an axis of {lead[0]} queries" if lead else ""
            raise ValueError(
                f"{what}[{name!r}] has shape {tuple(own.shape)}, but the parameter has shape "
                f"{tuple(like.shape)}{queries}. Give all tensors one leading axis, or none."
            )
        if own.is_sparse:
            raise TypeError(f"{what}[{name!r}] is sparse. Call to_dense() on it.")
        if own.is_complex() and not like.is_complex():
            raise TypeError(f"{what}[{name!r}] is complex, but the parameter is {like.dtype}.")
    if 0 in lead:
        raise ValueError(f"{what} has no queries: its axis 0 is empty.")
    checks.check_devices(model=dict(templates), **{what: dict(given)})
    wide = (given[n].to(at_least_single(t.new_empty(0)).dtype) for n, t in templates.items())
    return [tensor if lead else tensor[None] for tensor in wide], bool(lead)


def named(
    tensors: Sequence[Tensor], templates: Mapping[str, Tensor], many: bool
) -> dict[str, Tensor]:
    """The inverse of `stacked`."""
    pairs = zip(templates.items(), tensors, strict=True)
    return {name: (own if many else own[0]).to(like.dtype) for (name, like), own in pairs}
