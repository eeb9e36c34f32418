"""Recurrent layers as a loop over cells: the fused kernels have no batching rule or `jvp`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.autocast import linear, lowered
from diffparams._ops.mode import Rewrites, rewrites
from diffparams._torch import engine, kernels

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]
"""`(input's projection, hidden state's projection, state) -> state`, the output first."""


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    enter, forget, candidate, leave = (from_input + from_hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (
        from_input.chunk(3, -1),
        from_hidden.chunk(3, -1),
    )
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (new + (x_keep + h_keep).sigmoid() * (state[0] - new),)


def _elman(activation: Callable[[Tensor], Tensor]) -> Cell:
    return lambda from_input, from_hidden, _: (activation(from_input + from_hidden),)


def _sweep(
    cell: Cell,
    x: Tensor,
    sizes: list[int] | None,
    state: State,
    weights: Sequence[Tensor],
    reverse: bool,
) -> tuple[Tensor, State]:
    """One layer in one direction. `weights` is input, hidden, [their biases], [a projection].

    `sizes` are those of a packed sequence's steps, at each of which only the first rows advance.
    """
    input_bias, hidden_bias = weights[2:4] if len(weights) > 3 else (None, None)
    projected = linear(x, weights[0], input_bias)
    steps = projected.unbind() if sizes is None else projected.split(sizes)
    outputs = []
    for from_input in reversed(steps) if reverse else steps:
        rows, ragged = len(from_input), len(from_input) < len(state[0])
        new = tuple(s[:rows] for s in state) if ragged else state
        new = cell(from_input, linear(new[0], weights[1], hidden_bias), new)
        if len(weights) % 2:
            new = (linear(new[0], weights[-1]), *new[1:])
        outputs.append(new[0])
        if ragged:
            new = tuple(torch.cat([n, s[rows:]]) for n, s in zip(new, state, strict=True))
        state = new
    join = torch.stack if sizes is None else torch.cat
    return join(outputs[::-1] if reverse else outputs), state


def _runs_on_onednn(x: Tensor, initial: State) -> bool:
    """Whether torch gives an LSTM to one kernel, all of whose inputs autocast then lowers."""
    projected = initial[0].shape[-1] != initial[1].shape[-1]
    onednn: Any = torch.backends.mkldnn
    return x.is_cpu and not projected and onednn.is_available() and onednn.enabled


def _has_kernel(x: Tensor) -> bool:
    """Autocast lowers the inputs of oneDNN's LSTM even on a CPU that then cannot run it."""
    dtype = lowered(x.new_empty(0)).dtype if engine.any_autocast() else x.dtype
    return dtype == x.dtype or (dtype == torch.bfloat16 and kernels.has_onednn_bfloat16())


def _register(cell: Cell, layer_op: Any, cell_op: Any) -> None:
    @rewrites(layer_op)
    def layers(mode: Rewrites, x: Tensor, *rest: Any) -> Any:
        packed = not isinstance(rest[2], bool)
        depth, dropout, training = rest[3 + packed : 6 + packed]
        # cuDNN has no backward pass for a layer in eval mode. Its dropout keeps a random state of
        # its own, which a replay could not restore.
        suits_cudnn = not (dropout and depth > 1) if training else not torch.is_grad_enabled()
        if mode.ordinary and ((cell is not _lstm or _has_kernel(x)) if x.is_cpu else suits_cudnn):
            return NotImplemented
        sizes = None
        if packed:
            sizes, rest = rest[0].tolist(), (*rest[1:], False)
        initial, weights, _, depth, dropout, training, bidirectional, batch_first = rest
        initial = (initial,) if isinstance(initial, Tensor) else initial
        if cell is _lstm and not packed and _runs_on_onednn(x, initial):
            initial = tuple(map(lowered, initial))
        directions = 1 + bidirectional
        each = len(weights) // (depth * directions)
        x = x.transpose(0, 1) if batch_first else x
        finals: list[State] = []
        for layer in range(depth):
            if layer and dropout:
                x = F.dropout(x, dropout, training)
            outputs = []
            for reverse in range(directions):
                at = layer * directions + reverse
                own, state = weights[at * each : (at + 1) * each], tuple(s[at] for s in initial)
                output, state = _sweep(cell, x, sizes, state, own, bool(reverse))
                outputs.append(output)
                finals.append(state)
            x = torch.cat(outputs, -1) if bidirectional else outputs[0]
        x = x.transpose(0, 1) if batch_first else x
        return x, *map(torch.stack, zip(*finals, strict=True))

    @rewrites(cell_op)
    def one_step(
        mode: Rewrites,
        input: Tensor,
        hx: Any,
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor | None = None,
        b_hh: Tensor | None = None,
    ) -> Any:
        state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
        # Sizes that would broadcast are left to the kernel, which refuses them.
        if mode.ordinary or any(s.shape != (len(input), w_hh.shape[1]) for s in state):
            return NotImplemented
        state = cell(linear(input, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)
        return state[0] if isinstance(hx, Tensor) else state


_register(_lstm, torch.lstm, torch.lstm_cell)
_register(_gru, torch.gru, torch.gru_cell)
_register(_elman(torch.tanh), torch.rnn_tanh, torch.rnn_tanh_cell)
_register(_elman(torch.relu), torch.rnn_relu, torch.rnn_relu_cell)
