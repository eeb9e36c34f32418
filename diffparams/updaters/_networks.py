"""The two ready-made learned optimisers."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffparams._model.batches import checks
from diffparams._model.model import named_tensors
from diffparams._utils import call_context
from diffparams._utils.numerics import as_real
from diffparams._utils.pytrees import PyTree
from diffparams.updaters._base import Tensors, Updater, check_like_params, check_slots, check_state
from diffparams.updaters._formulas import average, scalar_dtype, to_dtype
from diffparams.updaters._learned import Coordinatewise, add_changes, network_dtype
from diffparams.updaters._members import init_by_member, update_by_member

_BLOCK = 240
"""The most coordinates that go through one product, which then fits in the cache."""

Memory = list[dict[str, Tensor]]
"""The `"hidden"` and `"cell"` states of each layer of an LSTM."""


class _Cells(nn.Module):
    """Stacked LSTM cells, on tensors `[blocks, units, coordinates]`.

    With the coordinates last, each gate is contiguous.
    """

    def __init__(self, hidden_size: int, num_layers: int, scale: float) -> None:
        super().__init__()
        sizes = [2, *[hidden_size] * num_layers]
        self.cells = nn.ModuleList(nn.LSTMCell(*pair) for pair in pairwise(sizes))
        self.output = _small_output(hidden_size, 1)
        self.scale = scale

    def _shape(self, count: int) -> tuple[int, int, int]:
        """Return the shape for `count` coordinates. Each block is padded to a multiple of 8."""
        blocks = max(1, math.ceil(count / _BLOCK))
        return blocks, self.output.in_features, 8 * math.ceil(count / blocks / 8)

    def init(self, weights: Tensor) -> Memory:
        shape = self._shape(len(weights))
        return [{key: weights.new_zeros(shape) for key in ("hidden", "cell")} for _ in self.cells]

    def forward(self, inputs: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        count = len(inputs)
        shape = self._shape(count)
        if len(memory) != len(self.cells) or memory[0]["cell"].shape != shape:
            raise ValueError("state is of an LSTM of another size. Start from this one's init().")
        blocks, _, width = shape
        grad = F.pad(inputs[:, 0], (0, blocks * width - count)).view(blocks, 1, width)
        ones = torch.ones_like(grad)

        x = _log_and_sign(grad)
        new_memory = []
        for layer, old in zip(self.cells, memory, strict=True):
            cell = cast(nn.LSTMCell, layer)
            # One product does it all, and in the backward pass also sums the biases' gradient.
            bias = (cell.bias_ih + cell.bias_hh)[:, None]
            weight = torch.cat([cell.weight_ih, cell.weight_hh, bias], 1).expand(blocks, -1, -1)
            gates = weight.bmm(torch.cat([x, old["hidden"], ones], 1))
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
            cell_state = forget_gate.sigmoid() * old["cell"]
            cell_state = cell_state + input_gate.sigmoid() * _tanh(candidate)
            x = output_gate.sigmoid() * _tanh(cell_state)
            new_memory.append({"hidden": x, "cell": cell_state})

        out = (self.output.weight.mT * x).sum(1).flatten()[:count]
        return self.scale * (out + self.output.bias), new_memory


def _tanh(x: Tensor) -> Tensor:
    # Compiled for a CPU, `tanh` is far slower than a sigmoid. Uncompiled, four ops are slower.
    if call_context.is_tracing():
        return 2 * (2 * x).sigmoid() - 1
    return x.tanh()


def _log_and_sign(grad: Tensor, p: float = 10) -> Tensor:
    """Return `(log|g| / p, sign g)`, which continues as `(-1, e^p g)` below `|g| = e^-p`."""
    size = grad.abs().clamp(min=math.exp(-p)).log() / p
    return torch.cat([size, (math.exp(p) * grad).clamp(-1, 1)], 1)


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
        self.decays = tuple(map(float, decays))
        self.scale = float(scale)
        if not self.decays or not all(0 <= decay < 1 for decay in self.decays):
            raise ValueError(f"decays must be one or more numbers in [0, 1), not {decays!r}.")
        sizes = [2 + len(self.decays) + len(self._HORIZONS), *[hidden_size] * num_layers]
        hidden = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
        self.net = nn.Sequential(*hidden, _small_output(hidden_size, 2))

    def _shapes(self, param: Tensor) -> dict[str, tuple[int, ...]]:
        return {"step": (), "momenta": (len(self.decays), *as_real(param).shape)}

    @init_by_member
    def init(self, params: Tensors) -> dict[str, PyTree]:
        return {
            name: {
                "step": p.new_zeros((), dtype=torch.int64),
                "momenta": p.new_zeros(self._shapes(p)["momenta"], dtype=scalar_dtype(p.dtype)),
            }
            for name, p in named_tensors(params, "params").items()
        }

    @update_by_member
    def update(
        self, grads: Tensors, state: PyTree, params: Tensors, **extra: PyTree
    ) -> tuple[dict[str, Tensor], dict[str, PyTree]]:
        check_like_params(grads, named_tensors(params, "params"), "grads")
        check_state(self, state, params, ())
        features = {}
        new_state = dict(state)
        for name, param in params.items():
            check_slots(self, state[name], self._shapes(param), name)
            step = state[name]["step"]
            old = state[name]["momenta"]
            grad = to_dtype(as_real(grads[name]), old.dtype)
            weight = to_dtype(as_real(param), old.dtype)
            momenta = [average(m, grad, decay) for m, decay in zip(old, self.decays, strict=True)]
            new_state[name] = {"step": step + 1, "momenta": torch.stack(momenta)}
            features[name] = self._features([grad, weight, *momenta], step)

        inputs = torch.cat([features[name] for name in sorted(params)], 1).mT
        direction, magnitude = self.net(to_dtype(inputs, network_dtype(self, inputs))).unbind(1)
        return add_changes(params, self.scale * direction * (magnitude / 10).exp()), new_state

    def _features(self, tensors: list[Tensor], step: Tensor) -> Tensor:
        """Return `[features, weights]`, from the step and tensors of one parameter's shape."""
        count = tensors[0].numel()
        rows = torch.stack(tensors).reshape(len(tensors), count)
        mean_square = rows.square().sum(1, keepdim=True) / max(count, 1)
        t = step.to(rows.dtype)
        times = (torch.stack([t / horizon for horizon in self._HORIZONS]) - 1).tanh()
        return torch.cat([rows * (mean_square + 1e-12).rsqrt(), times[:, None].expand(-1, count)])


def _check_sizes(hidden_size: int, num_layers: int, scale: float) -> None:
    checks.check_count(hidden_size, "hidden_size", least=1)
    checks.check_count(num_layers, "num_layers", least=1)
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}.")


def _small_output(inputs: int, outputs: int) -> nn.Linear:
    """Return a last layer with small weights. With larger ones, the first unrolls diverge."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.1 / math.sqrt(inputs))
    nn.init.zeros_(layer.bias)
    return layer
