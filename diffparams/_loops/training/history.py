"""The norms that `record=True` takes in each inner step, and the record that holds them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._model.result import Result
from diffparams._utils.numerics import widen
from diffparams._utils.pytrees import record


@record
class Record(Result):
    """A history of the inner steps, from `record=True`. `plot.record` draws it.

    Each field maps the names of the trained parameters to Euclidean norms of the shape `[steps]`,
    or `[tasks, steps]`. They have no graph, and at least single precision.

    Attributes:
        grad_norm: Of the gradient that the updater got, with any proximal term.
        update_norm: Of the change that the step made.
        weight_norm: Of the weights before the step.
        sensitivity: Of the outer loss's gradient by the weights before the step. It is None until
            a backward pass has gone through the steps, and each such pass replaces it.
    """

    grad_norm: dict[str, Tensor]
    update_norm: dict[str, Tensor]
    weight_norm: dict[str, Tensor]
    sensitivity: dict[str, Tensor] | None = None


class History(NamedTuple):
    """The norms of one client's steps, or of several clients'. The parameters are the last axis.

    Attributes:
        tickets: The number that the `Recorder` gave each client. It travels with the client's
            results, and so tells in the end where each one's sensitivity belongs.
    """

    grad_norms: Tensor
    update_norms: Tensor | None = None
    weight_norms: Tensor | None = None
    tickets: Tensor | None = None


def norms(tensors: Iterable[Tensor], *, stacked: bool = False) -> Tensor:
    """Return the norm of each tensor along a new last axis; if `stacked`, of each of its rows."""
    with torch.no_grad():
        return torch.stack([_norm(tensor, stacked=stacked) for tensor in tensors], dim=-1)


def _norm(tensor: Tensor, *, stacked: bool) -> Tensor:
    """Return the norm of a tensor, or of each of its rows."""
    tensor = widen(tensor)
    if not stacked:
        return torch.linalg.vector_norm(tensor)
    if tensor.ndim == 1:
        return tensor.abs()
    return torch.linalg.vector_norm(tensor, dim=tuple(range(1, tensor.ndim)))


def by_name(table: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
    """Return views of a table whose last axis has an entry for each name."""
    return dict(zip(names, table.unbind(-1), strict=True))
