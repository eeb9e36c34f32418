"""What one client's forward pass does, as found by running it once in plain torch."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._model import trees
from diffparams._model.gradient import Objective, differentiate
from diffparams._model.model import Model, parts
from diffparams._ops.uses import Convolution, Linear, Use, Uses
from diffparams._torch import engine, functorch, internals
from diffparams._utils import generators, pytrees, recording

_CONVOLUTIONS = {getattr(F, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in "123"}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_NORMS = {F.batch_norm, F.group_norm, F.instance_norm}
_MOST_KNOWN = 4096


class Map(NamedTuple):
    """A matrix of `size` numbers, whose sides add up to `sides`, applied to so many `rows`."""

    size: int
    sides: int
    rows: float
    trainable: bool


class Profile(NamedTuple):
    """The sizes of one forward pass.

    Attributes:
        trainable: How many numbers the model trains.
        calls: How many ops ran.
        activations: How many numbers they made, or would without fused kernels.
        maps: The weights that linear maps use.
        dense: How many trainable numbers other ops read, whose gradients cannot stay factored.
        convolved: The multiplications in convolutions.
        normalised: The numbers that went through a norm over channels.
        recurrent: The multiplications in oneDNN's LSTM, of which `vmap` makes a loop of cells.
        cells: The steps of all recurrent layers.
        attended: The attention weights.
    """

    trainable: int = 0
    calls: float = 0
    activations: float = 0
    maps: tuple[Map, ...] = ()
    dense: int = 0
    convolved: float = 0
    normalised: float = 0
    recurrent: float = 0
    cells: float = 0
    attended: float = 0

    def scaled(self, factor: float) -> Profile:
        """For a batch that is `factor` times as large."""
        names = ("activations", "convolved", "normalised", "recurrent", "attended")
        sizes: Any = {name: getattr(self, name) * factor for name in names}
        maps = tuple(m._replace(rows=m.rows * factor) for m in self.maps)
        return self._replace(maps=maps, **sizes)


_known: dict[Any, tuple[Profile, int]] = {}


def survey(objective: Objective, model: Model, batch: Any, shapes: Sequence[torch.Size]) -> Profile:
    """Of the client that `batch()` gives, whose tensors have these `shapes`.

    Batches within a factor of two of each other share one run.
    """
    loss = getattr(objective.loss, "func", objective.loss)
    module_spec, tensors = parts(model)
    size = max(1, sum(shape.numel() for shape in shapes))
    shared = [t.shape for t in trees.split(objective.args)[0]] if objective.args else ()
    code = getattr(loss, "__code__", type(loss))
    key = (code, hash(module_spec), tensors[0].dtype, size.bit_length(), *map(len, shapes), *shared)
    if (found := _known.get(key)) is None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        found = _known[key] = _measured(objective, *batch()), size
    return found[0] if found[1] == size else found[0].scaled(size / found[1])


@recording.unrecorded
def _measured(objective: Objective, model: Model, batch: Any, client_args: Any) -> Profile:
    module_spec, tensors = parts(model)
    meter, args = _Meter(tensors[module_spec.frozen]), (*objective.args, *client_args)
    with generators.forked(tensors[0].device), torch.no_grad(), contextlib.suppress(_Measured):
        differentiate(_forward, model, batch, (objective.loss, *args), probes=[meter])
    return meter.result()


def _forward(net: Any, batch: Any, loss: Any, *args: Any) -> NoReturn:
    loss(net, batch, *args)
    raise _Measured


class _Measured(Exception):
    """The forward pass is over, and no backward pass is wanted."""


class _Meter(Uses):
    """The `Probe` that counts."""

    covers_params = False

    def __init__(self, frozen: Sequence[Tensor]) -> None:
        self._frozen = frozen

    def watch(self, params: list[Tensor]) -> _Meter:
        super().__init__([*params, *self._frozen], self._note)
        self._trainable = len(params)
        self._counts: dict[str, Any] = dict.fromkeys(Profile._fields, 0)
        self._rows: dict[int, float] = {}
        self._dense: set[int] = set()
        return self

    def targets(self) -> list[Any]:
        return []

    def read(self, grads: Sequence[Tensor | None]) -> None:
        return None

    def result(self) -> Profile:
        weights, count = self._weights, self._trainable
        rows = self._rows.items()
        maps = [Map(weights[i].numel(), sum(weights[i].shape), n, i < count) for i, n in rows]
        dense = sum(weights[slot].numel() for slot in self._dense if slot < count)
        # The handle is a cycle, which would keep the copy of the module until a collection.
        del self._handle
        total = sum(map(Tensor.numel, weights[:count]))
        return Profile(**self._counts)._replace(trainable=total, maps=tuple(maps), dense=dense)

    def _note(self, use: Use) -> Any:
        if isinstance(use.op, Linear):
            rows = math.prod(use.input.shape[:-1])
            self._rows[use.slot] = self._rows.get(use.slot, 0) + rows
        self._factored = None if isinstance(use.op, Convolution) else use.slot
        return NotImplemented

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward:
            with self:
                return internals.see_through(func)(*args, **kwargs)
        self._factored = None
        result = super().__torch_function__(func, types, args, kwargs)
        out = result[0] if isinstance(result, tuple) and result else result
        if isinstance(out, Tensor) and not out.is_nested:
            inputs = [x for x in pytrees.flatten((args, kwargs))[0] if isinstance(x, Tensor)]
            self._count(func, inputs, out)
        return result

    def _count(self, func: Any, inputs: list[Tensor], out: Tensor) -> None:
        counts, size = self._counts, out.numel()
        counts["calls"] += 1
        if inputs and functorch.storage_id(inputs[0]) == functorch.storage_id(out):
            return
        counts["activations"] += size
        bases = (x if (base := engine.view_base(x)) is None else base for x in inputs)
        self._dense |= set(map(self.slot_of, bases)) - {None, self._factored}  # type: ignore[arg-type]
        if func in _CONVOLUTIONS:
            image = inputs[0] if "transpose" in func.__name__ else out
            counts["convolved"] += image.numel() * inputs[1].shape[1:].numel()
        elif func in _NORMS:
            counts["normalised"] += size
        elif func is F.scaled_dot_product_attention:
            weights = out.shape[:-1].numel() * inputs[1].shape[-2]
            counts["attended"] += weights
            counts["activations"] += 3 * weights
        elif func in _RECURRENT:
            matrices = [x for x in inputs[2:] if x.ndim == 2]
            rows, batch = (
                out.shape[:-1].numel(),
                next(x for x in inputs if x.ndim == 3 and x is not inputs[0]).shape[1],
            )
            counts["cells"] += rows // max(batch, 1) * len(matrices) // 2
            counts["activations"] += 3 * rows * sum(map(len, matrices))
            if func is torch.lstm and out.dtype == torch.float32:
                counts["recurrent"] += rows * sum(map(Tensor.numel, matrices))
