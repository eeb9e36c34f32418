"""Recurrent layers as a loop over cells: the fused kernels have no batching rule or `jvp`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.autocast import linear, lowered
from diffparams._ops.mode import Rewrites, rewrites
from diffparams._ops.watch import TorchFunction
from diffparams._torch import engine, kernels

CellState = tuple[Tensor, ...]
"""The hidden state, which is also the output, and then an LSTM's memory."""
Cell = Callable[[Tensor, Tensor, CellState], CellState]
"""From the projections of the input and of the hidden state, and the state, to the next state."""


def _lstm_cell(from_input: Tensor, from_hidden: Tensor, state: CellState) -> CellState:
    _, memory = state
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    memory = forget_gate.sigmoid() * memory + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * memory.tanh(), memory


def _gru_cell(from_input: Tensor, from_hidden: Tensor, state: CellState) -> CellState:
    (hidden,) = state
    input_reset, input_update, input_new = from_input.chunk(3, -1)
    hidden_reset, hidden_update, hidden_new = from_hidden.chunk(3, -1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    update_gate = (input_update + hidden_update).sigmoid()
    return (new + update_gate * (hidden - new),)


def _tanh_cell(from_input: Tensor, from_hidden: Tensor, state: CellState) -> CellState:
    return ((from_input + from_hidden).tanh(),)


def _relu_cell(from_input: Tensor, from_hidden: Tensor, state: CellState) -> CellState:
    return ((from_input + from_hidden).relu(),)


class _CellWeights(NamedTuple):
    """The parameters of one layer in one direction, by the names that `nn.LSTM` gives them."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    weight_hr: Tensor | None


def _cell_weights(flat: Sequence[Tensor]) -> _CellWeights:
    """Name two weights, which two biases and then a projection may follow."""
    weight_ih, weight_hh, *others = flat
    weight_hr = None
    if len(others) % 2:
        weight_hr = others.pop()
    bias_ih, bias_hh = others or (None, None)
    return _CellWeights(
        weight_ih=weight_ih,
        weight_hh=weight_hh,
        bias_ih=bias_ih,
        bias_hh=bias_hh,
        weight_hr=weight_hr,
    )


class _LayerArguments(NamedTuple):
    """The arguments of `torch.lstm` and its kin. Only a packed sequence has `batch_sizes`."""

    input: Tensor
    hx: Tensor | Sequence[Tensor]
    params: Sequence[Tensor]
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool = False
    batch_sizes: Tensor | None = None


def _parse(args: Sequence[Any]) -> _LayerArguments:
    """Name the arguments of either overload. The packed one has `batch_sizes` in second place."""
    if isinstance(args[_LayerArguments._fields.index("has_biases")], bool):
        return _LayerArguments(*args)
    data, batch_sizes, *others = args
    return _LayerArguments(data, *others)._replace(batch_sizes=batch_sizes)


def _as_state(hx: Tensor | Sequence[Tensor]) -> CellState:
    if isinstance(hx, Tensor):
        return (hx,)
    return tuple(hx)


def _step(cell: Cell, from_input: Tensor, state: CellState, weights: _CellWeights) -> CellState:
    from_hidden = linear(state[0], weights.weight_hh, weights.bias_hh)
    hidden, *memory = cell(from_input, from_hidden, state)
    if weights.weight_hr is not None:
        hidden = linear(hidden, weights.weight_hr)
    return hidden, *memory


def _run_direction(
    cell: Cell,
    x: Tensor,
    state: CellState,
    weights: _CellWeights,
    *,
    batch_sizes: list[int] | None,
    reverse: bool,
) -> tuple[Tensor, CellState]:
    """Run one layer in one direction, and return its outputs and its last state."""
    projected = linear(x, weights.weight_ih, weights.bias_ih)
    if batch_sizes is None:
        steps = list(projected.unbind())
    else:
        steps = list(projected.split(batch_sizes))
    if reverse:
        steps.reverse()
    outputs = []
    for from_input in steps:
        row_count = len(from_input)
        if row_count == len(state[0]):
            state = _step(cell, from_input, state, weights)
            outputs.append(state[0])
            continue
        # In a packed sequence, only the first rows advance.
        advanced = _step(cell, from_input, tuple(part[:row_count] for part in state), weights)
        outputs.append(advanced[0])
        pairs = zip(advanced, state, strict=True)
        state = tuple(torch.cat([new, old[row_count:]]) for new, old in pairs)
    if reverse:
        outputs.reverse()
    if batch_sizes is None:
        return torch.stack(outputs), state
    return torch.cat(outputs), state


def _run_layers(cell: Cell, call: _LayerArguments) -> tuple[Tensor, ...]:
    """Return the last layer's outputs, and then each part of the last states, stacked."""
    batch_sizes = None if call.batch_sizes is None else call.batch_sizes.tolist()
    initial = _as_state(call.hx)
    if cell is _lstm_cell and batch_sizes is None and _runs_on_onednn(call.input, initial):
        initial = tuple(map(lowered, initial))
    directions = (False, True) if call.bidirectional else (False,)
    params_per_cell = len(call.params) // (call.num_layers * len(directions))

    x = call.input
    if call.batch_first:
        x = x.transpose(0, 1)
    last_states: list[CellState] = []
    for layer in range(call.num_layers):
        if layer > 0 and call.dropout:
            x = F.dropout(x, call.dropout, call.train)
        outputs = []
        for reverse in directions:
            index = len(last_states)
            start = index * params_per_cell
            weights = _cell_weights(call.params[start : start + params_per_cell])
            state = tuple(part[index] for part in initial)
            output, state = _run_direction(
                cell, x, state, weights, batch_sizes=batch_sizes, reverse=reverse
            )
            outputs.append(output)
            last_states.append(state)
        if call.bidirectional:
            x = torch.cat(outputs, -1)
        else:
            (x,) = outputs
    if call.batch_first:
        x = x.transpose(0, 1)
    return x, *map(torch.stack, zip(*last_states, strict=True))


def _runs_on_onednn(x: Tensor, initial: CellState) -> bool:
    """Return whether torch gives an LSTM to one kernel, all of whose inputs autocast lowers."""
    hidden, memory = initial
    has_projection = hidden.shape[-1] != memory.shape[-1]
    onednn = torch.backends.mkldnn
    return x.is_cpu and not has_projection and onednn.is_available() and bool(onednn.enabled)


def _kernel_suits_training_loop(cell: Cell, call: _LayerArguments) -> bool:
    """Return whether torch's kernel is right for one plain backward pass."""
    if call.input.is_cpu:
        if cell is not _lstm_cell or not engine.any_autocast():
            return True
        # Autocast lowers the inputs of oneDNN's LSTM even on a CPU that then cannot run it.
        dtype = lowered(call.input.new_empty(0)).dtype
        if dtype == call.input.dtype:
            return True
        return dtype == torch.bfloat16 and kernels.has_onednn_bfloat16()
    if not call.train:
        # cuDNN has no backward pass for a layer in eval mode.
        return not torch.is_grad_enabled()
    # cuDNN's dropout keeps a separate random state, which a replay could not restore.
    return not (call.dropout and call.num_layers > 1)


def _register(cell: Cell, *, layer_op: TorchFunction, cell_op: TorchFunction) -> None:
    @rewrites(layer_op)
    def layer_rule(mode: Rewrites, *args: object) -> tuple[Tensor, ...] | NotImplementedType:
        call = _parse(args)
        if mode.ordinary and _kernel_suits_training_loop(cell, call):
            return NotImplemented
        return _run_layers(cell, call)

    @rewrites(cell_op)
    def cell_rule(
        mode: Rewrites,
        input: Tensor,
        hx: Tensor | Sequence[Tensor],
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor | None = None,
        b_hh: Tensor | None = None,
    ) -> Tensor | CellState | NotImplementedType:
        state = _as_state(hx)
        # Sizes that would broadcast are left to the kernel, which refuses them.
        if mode.ordinary or any(part.shape != (len(input), w_hh.shape[1]) for part in state):
            return NotImplemented
        state = cell(linear(input, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)
        if isinstance(hx, Tensor):
            return state[0]
        return state


_register(_lstm_cell, layer_op=torch.lstm, cell_op=torch.lstm_cell)
_register(_gru_cell, layer_op=torch.gru, cell_op=torch.gru_cell)
_register(_tanh_cell, layer_op=torch.rnn_tanh, cell_op=torch.rnn_tanh_cell)
_register(_relu_cell, layer_op=torch.rnn_relu, cell_op=torch.rnn_relu_cell)
