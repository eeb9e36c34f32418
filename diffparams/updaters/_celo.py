"""A learned optimiser for models far larger than those that it was meta-trained on."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from diffparams._utils import random_state
from diffparams._utils.numerics import safe_sqrt
from diffparams.updaters._base import Tensors
from diffparams.updaters._formulas import average, decayed, orthogonal, scalar_dtype, to_dtype
from diffparams.updaters._hypers import NON_NEGATIVE, Hyper, Options
from diffparams.updaters._rule import Coefficients, Rule, Shapes, Slots, Stepped

_WEIGHTS = Path(__file__).with_name("celo.pt")
_DECAYS = (0.9, 0.99, 0.999)
_SQUARE_DECAY = 0.95
_FLOOR = 1e-4
"""Added to a mean square relative to its tensor's average, so that a dead unit stays bounded."""
_ENTRY_FEATURES = 18
"""The number of the MLP's inputs that describe a single weight."""
_LINE_FEATURES = 6
"""The number that describe its row. As many describe its column."""
_HIDDEN = 8


class Celo(Rule):
    """A learned optimiser after Celo2 (arXiv 2602.19142). `Celo.pretrained()` is ready for use.

    For each weight of a matrix, an MLP 30-8-8-1 turns statistics of the gradient into a direction.
    Each statistic is divided by its root mean square over the matrix, so the scale of the loss does
    not matter. The matrix of directions is made nearly orthogonal, as in `Muon`, and scaled to a
    root mean square of one. The weights then move by `lr` times that. A convolution's kernel counts
    as a matrix with a row for each output channel.

    Vectors, embeddings and matrices with a single row or column take AdamW's step at the same rate,
    with `betas=(0.9, 0.95)`.

    Args:
        lr: The rate, in any form that the other rules take: a number, a tensor, a mapping from
            parameter names or a function of the step.
        weight_decay: Shrinks the weights by `lr * weight_decay` at each step, as in AdamW.
        embeddings: Shell patterns for the names of the embedding tables, in any letter case.

    Example:
        >>> net = nn.Linear(4, 3)
        >>> optimizer = dp.updaters.to_torch(dp.updaters.Celo.pretrained(lr=0.01), net)
        >>> before = net.weight.detach().clone()
        >>> net(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
        >>> round((net.weight - before).square().mean().sqrt().item(), 4)
        0.01
    """

    _ELEMENTWISE: ClassVar = False
    _OPTIONS: ClassVar = {"lr": NON_NEGATIVE, "weight_decay": NON_NEGATIVE}

    def __init__(
        self,
        lr: Hyper = 1e-3,
        *,
        weight_decay: Hyper = 0.0,
        embeddings: Sequence[str] = ("*emb*", "*wte*", "*wpe*"),
    ) -> None:
        super().__init__({}, lr=lr, weight_decay=weight_decay)
        if isinstance(embeddings, str) or not all(isinstance(name, str) for name in embeddings):
            raise TypeError(f"embeddings must be a list of patterns of names, not {embeddings!r}.")
        self.embeddings = tuple(pattern.lower() for pattern in embeddings)
        self.net = nn.ModuleList(
            [
                nn.Linear(_ENTRY_FEATURES + 2 * _LINE_FEATURES, _HIDDEN),
                nn.Linear(_HIDDEN, _HIDDEN),
                nn.Linear(_HIDDEN, 1),
            ]
        )

    @classmethod
    def pretrained(cls, lr: Hyper = 1e-3, **options: Any) -> Self:
        """Return a `Celo` with the weights that `examples/celo.py` meta-trained on small MLPs.

        They are this project's weights, and not the paper's. They are frozen; to meta-train them
        further, call `.net.requires_grad_()`. The arguments are those of `Celo`.
        """
        with random_state.preserved():
            celo = cls(lr, **options)
        celo.net.load_state_dict(torch.load(_WEIGHTS, weights_only=True))
        celo.net.requires_grad_(False)
        return celo

    def _shapes(self, name: str, param: Tensor, options: Options) -> Shapes:
        if param.is_complex():
            raise TypeError(f"Celo cannot update the complex parameter {name!r}.")
        rows = param.shape[:1].numel()
        columns = param.shape[1:].numel()
        is_table = any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in self.embeddings)
        if is_table or min(rows, columns) < 2:
            return {"step": (), "exp_avg": param.shape, "exp_avg_sq": param.shape}
        return {
            "momenta": (len(_DECAYS), rows, columns),
            "exp_avg_sq": (rows, columns),
            "row_var": (len(_DECAYS), rows, 1),
            "col_var": (len(_DECAYS), 1, columns),
        }

    def _options_by_parameter(self, params: Tensors, step: Tensor | None) -> dict[str, Options]:
        # A step that is recomputed for its backward pass is differentiated by its arguments alone.
        by_parameter = super()._options_by_parameter(params, step)
        layers = [(layer.weight, layer.bias) for layer in self.net]
        for options in by_parameter.values():
            options.layers = layers
        return by_parameter

    def _coefficients(self, t: Tensor, options: Options) -> Coefficients:
        return 1 - _DECAYS[0] ** t, 1 - _SQUARE_DECAY**t

    def _step(
        self, param: Tensor, grad: Tensor, state: Slots, options: Options, coefs: Coefficients
    ) -> Stepped:
        dtype = scalar_dtype(param.dtype)
        grad = to_dtype(grad, dtype)
        state = {slot: to_dtype(old, dtype) for slot, old in state.items()}
        if "momenta" in state:
            matrix = to_dtype(param, dtype).flatten(1)
            new = _statistics(grad.flatten(1), state)
            direction = _learned_direction(matrix, grad.flatten(1), new, options.layers)
        else:
            mean = average(state["exp_avg"], grad, _DECAYS[0])
            square = average(state["exp_avg_sq"], grad * grad, _SQUARE_DECAY)
            mean_bias, square_bias = coefs
            direction = mean / mean_bias / (safe_sqrt(square / square_bias) + 1e-8)
            new = {"exp_avg": mean, "exp_avg_sq": square}
        param, _ = decayed(param, grad, options, decoupled=True)
        return param - options.lr * direction.view_as(param), new


def _statistics(grad: Tensor, state: Slots) -> Slots:
    """Return the running averages of a matrix after one more gradient."""

    def averages(old: Tensor, new: Tensor) -> Tensor:
        return torch.stack([average(x, new, decay) for x, decay in zip(old, _DECAYS, strict=True)])

    square = grad * grad
    return {
        "momenta": averages(state["momenta"], grad),
        "exp_avg_sq": average(state["exp_avg_sq"], square, _SQUARE_DECAY),
        "row_var": averages(state["row_var"], square.mean(1, keepdim=True)),
        "col_var": averages(state["col_var"], square.mean(0, keepdim=True)),
    }


def _learned_direction(
    param: Tensor, grad: Tensor, statistics: Slots, layers: list[tuple[Tensor, Tensor]]
) -> Tensor:
    """Return the direction that the MLP, whose weights and biases are `layers`, gives a matrix."""
    g = _unit(grad[None])
    m = statistics["momenta"]
    v = _relative(statistics["exp_avg_sq"][None])
    rows = _relative(statistics["row_var"])
    columns = _relative(statistics["col_var"])
    by_entry = (v + _FLOOR).rsqrt()
    by_row = (rows + _FLOOR).rsqrt()
    by_column = (columns + _FLOOR).rsqrt()
    factored = by_row * by_column
    entries = [g, g.clamp(-1, 1), param[None], m, v, by_entry]
    entries += [g * by_entry, m * by_entry, g * factored, m * factored]

    def project(weight: Tensor, features: list[Tensor]) -> Tensor:
        return torch.tensordot(weight, _unit(torch.cat(features)), 1)

    # A row's features pass the first layer once, and not once for each weight of the row.
    layers = [(weight.to(grad), bias.to(grad)[:, None, None]) for weight, bias in layers]
    weight, bias = layers[0]
    sizes = [_ENTRY_FEATURES, _LINE_FEATURES, _LINE_FEATURES]
    entry_weight, row_weight, column_weight = weight.split(sizes, 1)
    x = project(entry_weight, entries) + (project(row_weight, [rows, by_row]) + bias)
    x = x + project(column_weight, [columns, by_column])
    for weight, bias in layers[1:]:
        x = torch.tensordot(weight, x.relu(), 1) + bias

    # The network has an answer even for a matrix that has never had a gradient.
    has_gradient = v.sum() != 0
    return _unit(orthogonal(x[0])) * has_gradient


def _mean(x: Tensor) -> Tensor:
    """Return each matrix's mean, or one in place of zero."""
    mean = x.mean((-2, -1), keepdim=True)
    return mean.masked_fill(mean == 0, 1)


def _relative(squares: Tensor) -> Tensor:
    return squares / _mean(squares)


def _unit(x: Tensor) -> Tensor:
    return x / _mean(x * x).sqrt()
