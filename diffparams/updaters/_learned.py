"""Updaters whose rule is learned."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from diffparams._core import checks
from diffparams._core.model import Model, check_single, functional, named_tensors
from diffparams.updaters._base import Tensors, Updater, check_like_params, check_slots, check_state
from diffparams.updaters._formulas import at_least_single, average, cast
from diffparams.updaters._rule import as_real
from diffparams.updaters._sgd import SGD

MEMORY = ".memory"
"""The state's key for what a recurrent network remembers of all coordinates."""


class MetaSGD(SGD):
    """SGD with a learned rate for every single weight (Li et al. 2017). Rates may turn negative.

    Args:
        params: A module, a Model, or a mapping from names to tensors. Only shapes, dtypes and
            devices are taken from it.
        lr: Every rate's first value.

    Example:
        >>> dp.updaters.MetaSGD(nn.Linear(2, 1), lr=0.5).state_dict()["lr.weight"]
        tensor([[0.5000, 0.5000]])
    """

    def __init__(self, params: Tensors | Model | nn.Module, lr: float = 0.01) -> None:
        if isinstance(params, (Model, nn.Module)):
            check_single(params := functional(params), "MetaSGD()")
            params = params.params
        if not isinstance(lr, numbers.Real):
            raise TypeError(
                f"lr must be a number, the rates' first value, not {type(lr).__name__}."
            )
        rates = {
            name: nn.Parameter(p.new_full(p.shape, lr, dtype=at_least_single(p.dtype)))
            for name, p in named_tensors(params, "params").items()
        }
        super().__init__(rates)


class Coordinatewise(Updater):
    """Add to every weight what one small network makes of its gradient.

    All `N` weights of a model go through the network in one call, so it fits a model of any shape.

    Args:
        net: Maps inputs `[N, features]` to changes `[N, 1]` or `[N]`. A recurrent network also
            has a method `init(weights) -> memory`, for `weights` of shape `[N]`, and is called as
            `net(inputs, memory) -> (changes, memory)`. The memory is any pytree of tensors.
        features: `features(grads, weights) -> inputs`, from two vectors `[N]`. By default the
            gradient is the only feature.

    Example:
        >>> updater = dp.updaters.Coordinatewise(nn.Linear(1, 1, bias=False))
        >>> _ = nn.init.constant_(updater.net.weight, -0.5)
        >>> params, grads = {"w": torch.ones(2)}, {"w": torch.tensor([2.0, 4.0])}
        >>> updater.update(grads, updater.init(params), params)[0]["w"].tolist()
        [0.0, -1.0]
    """

    def __init__(
        self, net: nn.Module, *, features: Callable[[Tensor, Tensor], Tensor] | None = None
    ) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be an nn.Module, not {type(net).__name__}.")
        if features is not None:
            checks.check_callable(features, "features", "(grads, weights) -> inputs")
        self.net: Any = net
        self.features = features

    @property
    def _is_recurrent(self) -> bool:
        return hasattr(type(self.net), "init")

    def init(self, params: Tensors) -> dict[str, Any]:
        # An entry with no tensor, whose key lets `update` tell a state of other parameters.
        state: dict[str, Any] = {
            name: {_size_key(p): ()} for name, p in named_tensors(params, "params").items()
        }
        if self._is_recurrent:
            state[MEMORY] = self.net.init(_joined(self, params))
        return state

    def update(
        self, grads: Tensors, state: Any, params: Tensors, **extra: Any
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        check_like_params(grads, named_tensors(params, "params"), "grads")
        check_state(self, state, params, (MEMORY,) if self._is_recurrent else ())
        for name, param in params.items():
            if not isinstance(state[name], Mapping) or list(state[name]) != [_size_key(param)]:
                raise ValueError(
                    f"state[{name!r}] is of another updater, or of a parameter of another shape. "
                    f"Start from the init(params) of this {type(self).__name__}."
                )
        slopes = _joined(self, grads)
        if self.features is None:
            inputs = slopes[:, None]
        else:
            inputs = self.features(slopes, _joined(self, params))
        if not self._is_recurrent:
            return _moved(params, self.net(inputs)), dict(state)
        out = self.net(inputs, state[MEMORY])
        if not isinstance(out, tuple) or len(out) != 2:
            raise TypeError("net has an init method, so it must return a pair (changes, memory).")
        return _moved(params, out[0]), {**state, MEMORY: out[1]}


def _size_key(param: Tensor) -> str:
    return str(list(as_real(param).shape))


class _Cells(nn.Module):
    """Stacked LSTM cells with the coordinates along the last axis, so that gates are contiguous."""

    def __init__(self, hidden_size: int, num_layers: int, scale: float) -> None:
        super().__init__()
        sizes = [2, *[hidden_size] * num_layers]
        self.cells: Any = nn.ModuleList(nn.LSTMCell(*pair) for pair in pairwise(sizes))
        self.output = _small_output(hidden_size, 1)
        self.scale = scale

    def init(self, weights: Tensor) -> list[dict[str, Tensor]]:
        shape = (self.output.in_features, len(weights))
        return [{key: weights.new_zeros(shape) for key in ("hidden", "cell")} for _ in self.cells]

    def forward(self, inputs: Tensor, memory: Any) -> tuple[Tensor, list[dict[str, Tensor]]]:
        x, new = _log_and_sign(inputs[:, 0]), []
        if len(memory) != len(self.cells) or len(memory[0]["cell"]) != self.output.in_features:
            raise ValueError("state is of an LSTM of another size. Start from this one's init().")
        for cell, old in zip(self.cells, memory, strict=True):
            weight = torch.cat([cell.weight_ih, cell.weight_hh], 1)
            gates = weight @ torch.cat([x, old["hidden"]]) + (cell.bias_ih + cell.bias_hh)[:, None]
            enter, forget, candidate, leave = gates.chunk(4)
            kept = forget.sigmoid() * old["cell"] + enter.sigmoid() * candidate.tanh()
            x = leave.sigmoid() * kept.tanh()
            new.append({"hidden": x, "cell": kept})
        return self.scale * ((self.output.weight.mT * x).sum(0) + self.output.bias), new


def _log_and_sign(grad: Tensor, p: float = 10) -> Tensor:
    """`(log|g| / p, sign g)`, which continues as `(-1, e^p g)` below `|g| = e^-p`."""
    size = grad.abs().clamp(min=math.exp(-p)).log() / p
    return torch.stack([size, (math.exp(p) * grad).clamp(-1, 1)])


class LSTM(Coordinatewise):
    """The learned optimiser of Andrychowicz et al. (2016): one small LSTM for every weight.

    Its inputs are the logarithm and the sign of the weight's gradient.

    Args:
        hidden_size: The units of each layer.
        num_layers: The number of layers.
        scale: Multiplies the network's output to give the weight's change.

    Example:
        >>> lstm = dp.updaters.LSTM()
        >>> def loss(net, x):
        ...     return net(x).square().mean()
        >>> dp.adapt(loss, nn.Linear(3, 2), lstm, torch.ones(3), steps=5).losses.sum().backward()
        >>> lstm.net.output.weight.grad.shape
        torch.Size([1, 20])
    """

    def __init__(self, hidden_size: int = 20, *, num_layers: int = 2, scale: float = 0.1) -> None:
        _check_sizes(hidden_size, num_layers, scale)
        super().__init__(_Cells(hidden_size, num_layers, float(scale)))


class MLP(Updater):
    """A small MLP that every weight shares, on momentum features, after Metz et al. (2019).

    A weight's features are its gradient, its value and its momenta, each divided by its root mean
    square over the parameter; and `tanh(t / T - 1)` of the step `t`, for `T` of 3, 10, ... 3000.
    From two outputs `d` and `m`, the weight changes by `scale * d * exp(m / 10)`.

    Args:
        hidden_size: The units of each hidden layer.
        num_layers: The number of hidden layers.
        decays: One momentum is kept for each.
        scale: Multiplies the network's output.

    Example:
        >>> mlp = dp.updaters.MLP(decays=(0.5, 0.9))
        >>> mlp.init({"w": torch.ones(4, 3)})["w"]["momenta"].shape
        torch.Size([2, 4, 3])
    """

    _HORIZONS = (3, 10, 30, 100, 300, 1000, 3000)

    def __init__(
        self,
        hidden_size: int = 32,
        *,
        num_layers: int = 2,
        decays: Sequence[float] = (0.5, 0.9, 0.99, 0.999),
        scale: float = 0.01,
    ) -> None:
        super().__init__()
        _check_sizes(hidden_size, num_layers, scale)
        self.decays, self.scale = tuple(map(float, decays)), float(scale)
        if not self.decays or not all(0 <= decay < 1 for decay in self.decays):
            raise ValueError(f"decays must be one or more numbers in [0, 1), not {decays!r}.")
        sizes = [2 + len(self.decays) + len(self._HORIZONS), *[hidden_size] * num_layers]
        hidden = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
        self.net = nn.Sequential(*hidden, _small_output(hidden_size, 2))

    def _shapes(self, param: Tensor) -> dict[str, tuple[int, ...]]:
        return {"step": (), "momenta": (len(self.decays), *as_real(param).shape)}

    def init(self, params: Tensors) -> dict[str, Any]:
        return {
            name: {
                "step": p.new_zeros((), dtype=torch.int64),
                "momenta": p.new_zeros(self._shapes(p)["momenta"], dtype=at_least_single(p.dtype)),
            }
            for name, p in named_tensors(params, "params").items()
        }

    def update(
        self, grads: Tensors, state: Any, params: Tensors, **extra: Any
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        check_like_params(grads, named_tensors(params, "params"), "grads")
        check_state(self, state, params, ())
        columns, new = {}, {}
        for name, param in params.items():
            check_slots(self, state[name], self._shapes(param), name)
            step, old = state[name]["step"], state[name]["momenta"]
            grad, weight = (cast(as_real(t), old.dtype) for t in (grads[name], param))
            momenta = [average(m, grad, decay) for m, decay in zip(old, self.decays, strict=True)]
            new[name] = {"step": step + 1, "momenta": torch.stack(momenta)}
            rows = torch.stack([grad, weight, *momenta]).reshape(2 + len(momenta), grad.numel())
            mean_square = rows.square().sum(1, keepdim=True) / max(grad.numel(), 1)
            t = step.to(old.dtype)
            times = (torch.stack([t / horizon for horizon in self._HORIZONS]) - 1).tanh()
            times = times[:, None].expand(-1, grad.numel())
            columns[name] = torch.cat([rows * (mean_square + 1e-12).rsqrt(), times])
        inputs = torch.cat([columns[name] for name in sorted(params)], 1).mT
        direction, magnitude = self.net(cast(inputs, _precision(self, inputs))).unbind(1)
        return _moved(params, self.scale * direction * (magnitude / 10).exp()), new


def _check_sizes(hidden_size: int, num_layers: int, scale: float) -> None:
    checks.check_count(hidden_size, "hidden_size", least=1)
    checks.check_count(num_layers, "num_layers", least=1)
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}.")


def _small_output(inputs: int, outputs: int) -> nn.Linear:
    """An untrained updater should barely move the weights, or the first unrolls diverge."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.1 / math.sqrt(inputs))
    nn.init.zeros_(layer.bias)
    return layer


def _precision(updater: Updater, default: Tensor) -> torch.dtype:
    """A network runs in its own dtype, whatever the model's."""
    return next((p for p in updater.parameters() if p.is_floating_point()), default).dtype


def _joined(updater: Updater, tensors: Tensors) -> Tensor:
    """One vector, in the order of the sorted names: a memory must outlast a reordered dict."""
    vector = torch.cat([as_real(tensors[name]).reshape(-1) for name in sorted(tensors)])
    return cast(vector, _precision(updater, vector))


def _moved(params: Tensors, changes: Any) -> dict[str, Tensor]:
    """`params` plus `changes`, which is in the order of `_joined`."""
    real = {name: as_real(params[name]) for name in sorted(params)}
    sizes = [param.numel() for param in real.values()]
    if getattr(changes, "shape", None) not in ((sum(sizes),), (sum(sizes), 1)):
        found = tuple(changes.shape) if isinstance(changes, Tensor) else type(changes).__name__
        raise ValueError(
            f"net must return one change for each weight, a tensor of shape ({sum(sizes)}, 1), not "
            f"{found}. A network with a memory needs a method init(weights)."
        )
    new = {}
    for (name, param), change in zip(real.items(), changes.split(sizes), strict=True):
        moved = cast(param + change.reshape(param.shape), param.dtype)
        new[name] = moved if param is params[name] else torch.view_as_complex(moved.contiguous())
    return {name: new[name] for name in params}
