"""A learned optimiser for models far larger than those that it was meta-trained on."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from diffparams._utils.numerics import safe_sqrt
from diffparams.updaters._base import Tensors
from diffparams.updaters._formulas import at_least_single, average, cast, decayed, orthogonal
from diffparams.updaters._hypers import RATE, Hyper
from diffparams.updaters._rule import Rule, Shapes, Slots, Stepped

_WEIGHTS = Path(__file__).with_name("celo.pt")
_DECAYS, _SQUARE_DECAY = (0.9, 0.99, 0.999), 0.95
_FLOOR = 1e-4
"""Added to a mean square relative to its tensor's average, so that a dead unit stays bounded."""
_OF_ENTRY, _OF_LINE, _HIDDEN = 18, 6, 8
"""The features that are a weight's own, those of its row or of its column, and the MLP's width."""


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
    _OPTIONS: ClassVar = {"lr": RATE, "weight_decay": RATE}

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
        self.net: Any = nn.ModuleList(
            [
                nn.Linear(_OF_ENTRY + 2 * _OF_LINE, _HIDDEN),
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
        with torch.random.fork_rng(devices=[]):
            celo = cls(lr, **options)
        celo.net.load_state_dict(torch.load(_WEIGHTS, weights_only=True))
        celo.net.requires_grad_(False)
        return celo

    def _shapes(self, name: str, param: Tensor, h: Any) -> Shapes:
        if param.is_complex():
            raise TypeError(f"Celo cannot update the complex parameter {name!r}.")
        rows, columns = param.shape[:1].numel(), param.shape[1:].numel()
        is_table = any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in self.embeddings)
        if is_table or min(rows, columns) < 2:
            return {"step": (), "exp_avg": param.shape, "exp_avg_sq": param.shape}
        return {
            "momenta": (len(_DECAYS), rows, columns),
            "exp_avg_sq": (rows, columns),
            "row_var": (len(_DECAYS), rows, 1),
            "col_var": (len(_DECAYS), 1, columns),
        }

    def _settings(
        self, options: dict[str, Any], params: Tensors, step: Tensor | None
    ) -> dict[str, SimpleNamespace]:
        # A step that is recomputed for its backward pass is differentiated by its arguments alone.
        settings = super()._settings(options, params, step)
        layers = [(layer.weight, layer.bias) for layer in self.net]
        for h in settings.values():
            h.layers = layers
        return settings

    def _factors(self, t: Tensor, h: Any) -> tuple[Tensor, ...]:
        return 1 - _DECAYS[0] ** t, 1 - _SQUARE_DECAY**t

    def _step(self, param: Tensor, grad: Tensor, state: Slots, h: Any, factors: Any) -> Stepped:
        dtype = at_least_single(param.dtype)
        grad, state = cast(grad, dtype), {slot: cast(old, dtype) for slot, old in state.items()}
        if "momenta" in state:
            direction, new = _learned(cast(param, dtype).flatten(1), grad.flatten(1), state, h)
        else:
            mean = average(state["exp_avg"], grad, _DECAYS[0])
            square = average(state["exp_avg_sq"], grad * grad, _SQUARE_DECAY)
            direction = mean / factors[0] / (safe_sqrt(square / factors[1]) + 1e-8)
            new = {"exp_avg": mean, "exp_avg_sq": square}
        return decayed(param, grad, h, decoupled=True)[0] - h.lr * direction.view_as(param), new


def _learned(param: Tensor, grad: Tensor, state: Slots, h: Any) -> Stepped:
    """The direction for a matrix, and its new statistics."""

    def averages(old: Tensor, new: Tensor) -> Tensor:
        return torch.stack([average(x, new, decay) for x, decay in zip(old, _DECAYS, strict=True)])

    square = grad * grad
    new = {
        "momenta": averages(state["momenta"], grad),
        "exp_avg_sq": average(state["exp_avg_sq"], square, _SQUARE_DECAY),
        "row_var": averages(state["row_var"], square.mean(1, keepdim=True)),
        "col_var": averages(state["col_var"], square.mean(0, keepdim=True)),
    }
    g, m = _unit(grad[None]), new["momenta"]
    v, rows, columns = map(_relative, (new["exp_avg_sq"][None], new["row_var"], new["col_var"]))
    by_entry, by_row, by_column = ((x + _FLOOR).rsqrt() for x in (v, rows, columns))
    factored = by_row * by_column
    entries = [g, g.clamp(-1, 1), param[None], m, v, by_entry]
    entries += [g * by_entry, m * by_entry, g * factored, m * factored]
    groups = [entries, [rows, by_row], [columns, by_column]]

    # A row's features pass the first layer once, and not once for each weight of the row.
    (weight, bias), *others = [(w.to(grad), b.to(grad)[:, None, None]) for w, b in h.layers]
    parts = zip(weight.split([_OF_ENTRY, _OF_LINE, _OF_LINE], 1), groups, strict=True)
    own, of_row, of_column = (torch.tensordot(w, _unit(torch.cat(x)), 1) for w, x in parts)
    x = own + (of_row + bias) + of_column
    for weight, bias in others:
        x = torch.tensordot(weight, x.relu(), 1) + bias
    # The network has an answer even for a matrix that has never had a gradient.
    return _unit(orthogonal(x[0])) * (v.sum() != 0), new


def _mean(x: Tensor) -> Tensor:
    """Each matrix's mean, or one in place of zero."""
    mean = x.mean((-2, -1), keepdim=True)
    return mean.masked_fill(mean == 0, 1)


def _relative(squares: Tensor) -> Tensor:
    return squares / _mean(squares)


def _unit(x: Tensor) -> Tensor:
    return x / _mean(x * x).sqrt()
