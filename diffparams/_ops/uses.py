"""Intercept each use of a weight tensor in a linear map, a convolution or a table lookup.

Tensors are followed, not modules, so a tied weight or one that a parent module reads gives one
`Use` each time. Any other op on a weight runs as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffparams._ops import convolution
from diffparams._torch import engine


class Linear(NamedTuple):
    """Maps the input's last axis. The weight is `[out, in]`, or `[in, out]` if `transposed`."""

    transposed: bool

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(input, weight.t() if self.transposed else weight, bias)


class Convolution(NamedTuple):
    """The options of `torch.convolution`, in its order. The input always has a batch axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(input, weight, bias, *self)


class Lookup(NamedTuple):
    """Takes the rows that the input names. The row `padding_idx` gets no gradient."""

    padding_idx: int | None = None

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding_idx is not None:
            return F.embedding(input, weight, self.padding_idx)
        return weight.index_select(0, input.reshape(-1)).reshape(*input.shape, weight.shape[1])


class Use(NamedTuple):
    """One application of a weight, in a standard form: `op(input, weight, bias)`."""

    op: Linear | Convolution | Lookup
    slot: int
    """The weight's position among those that are watched."""
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    """A vector that the same call adds; `Uses.slot_of` tells whether it is watched too."""


class Uses(TorchFunctionMode):
    """Lets `handle` compute each use of one of `weights`, in this thread.

    Enter it before `Rewrites`, that is, outside `binding.run`: it then also sees the ops that the
    rewrites make of recurrent layers, attention and embeddings. The mode is off inside `handle`.

    Args:
        weights: The very tensors that the code inside reads. Their transposes are followed too.
        handle: Returns the value of the use's op, or `NotImplemented` to leave the call alone. The
            value may be a view, whose node an in-place op later takes out of the graph.
    """

    def __init__(self, weights: Sequence[Tensor], handle: Callable[[Use], Any]) -> None:
        self._weights = list(weights)
        self._slots = {id(weight): slot for slot, weight in enumerate(weights)}
        self._transposes: dict[int, tuple[int, Tensor, int]] = {}
        self._handle = handle

    def slot_of(self, tensor: Tensor | None) -> int | None:
        """The position of `tensor` among the weights, if it is one."""
        return self._slots.get(id(tensor))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        reader = _READERS.get(func)
        if reader is not None and "out" not in kwargs:
            result = reader(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        if func in TRANSPOSES and args and (slot := self.slot_of(args[0])) is not None:
            axes = {axis % 2 for axis in (*args[1:], *kwargs.values()) if isinstance(axis, int)}
            if args[0].ndim == 2 and len(axes) != 1 and torch.is_grad_enabled():
                self._transposes[id(result)] = slot, result, engine.version(result)
        return result

    def _matrix(self, tensor: Any) -> tuple[int, bool] | None:
        """The slot of a watched matrix, and whether `tensor` is its transpose."""
        if (slot := self.slot_of(tensor)) is not None:
            return (slot, False) if tensor.ndim == 2 else None
        known = self._transposes.get(id(tensor))
        return (known[0], True) if known and engine.version(tensor) == known[2] else None

    def _offer(self, op: Any, slot: int, input: Tensor, bias: Tensor | None) -> Any:
        return self._handle(Use(op, slot, input, self._weights[slot], bias))


# Each reader takes its op's arguments. What is unusual or malformed it leaves to the op itself.


def _dense(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not value.is_nested
        and value.ndim > 0
    )


def _is_bias(value: Any, size: int) -> bool:
    return value is None or (_dense(value) and value.shape == (size,))


def _linear(uses: Uses, input: Any, weight: Any, bias: Any = None) -> Any:
    found = uses._matrix(weight)
    if not (found and _dense(input) and _is_bias(bias, weight.shape[0])):
        return NotImplemented
    fits = input.shape[-1] == weight.shape[1]
    return uses._offer(Linear(found[1]), found[0], input, bias) if fits else NotImplemented


def _product(uses: Uses, left: Any, right: Any, bias: Tensor | None = None) -> Any:
    if not (_dense(left) and _dense(right)):
        return NotImplemented
    if (found := uses._matrix(right)) and left.shape[-1] == right.shape[0]:
        return uses._offer(Linear(not found[1]), found[0], left, bias)
    inner = right.shape[-min(right.ndim, 2)]
    if bias is None and (found := uses._matrix(left)) and left.shape[1] == inner:
        vector = right.ndim == 1
        out = uses._offer(Linear(found[1]), found[0], right if vector else right.mT, None)
        return out if vector or out is NotImplemented else out.mT.contiguous()
    return NotImplemented


def _matmul(uses: Uses, input: Any = None, other: Any = None) -> Any:
    return _product(uses, input, other)


def _matrices(*values: Any) -> bool:
    return all(_dense(value) and value.ndim == 2 for value in values)


def _mm(uses: Uses, input: Any = None, mat2: Any = None, *rest: Any, **more: Any) -> Any:
    plain = _matrices(input, mat2) and not (rest or more)
    return _product(uses, input, mat2) if plain else NotImplemented


def _addmm(
    uses: Uses, input: Any = None, mat1: Any = None, mat2: Any = None, *rest: Any, **more: Any
) -> Any:
    if rest or more or not (_dense(input) and _matrices(mat1, mat2)):
        return NotImplemented
    if uses._matrix(mat2) and _is_bias(input, mat2.shape[1]):
        return _product(uses, mat1, mat2, input)
    shape = (mat1.shape[0], mat2.shape[1])
    fits = all(n in (1, m) for n, m in zip(input.shape[::-1], shape[::-1], strict=False))
    if input.ndim > 2 or not fits or input.dtype != mat1.dtype or engine.any_autocast():
        return NotImplemented
    out = _product(uses, mat1, mat2)
    return out if out is NotImplemented else out + input


def _convolution(rank: int, transposed: bool) -> Callable[..., Any]:
    def read(uses: Uses, *args: Any, **kwargs: Any) -> Any:
        given = convolution.named(transposed, args, kwargs)
        input: Any = given.get("input")
        slot = uses.slot_of(given.get("weight"))
        if slot is None or not _dense(input) or input.ndim - rank not in (1, 2):
            return NotImplemented
        stride, padding, dilation, extra = convolution.sizes(given, rank)
        if isinstance(padding[0], str):
            kernel = zip(given["weight"].shape[2:], dilation, strict=False)
            spans = [(size - 1) * gap * (padding[0] == "same") for size, gap in kernel]
            unit = padding[0] == "valid" or (padding[0] == "same" and set(stride) == {1})
            if transposed or not unit or any(span % 2 for span in spans):
                return NotImplemented
            padding = tuple(span // 2 for span in spans)
        op = Convolution(stride, padding, dilation, transposed, extra, given.get("groups", 1))
        alone = input.ndim == rank + 1
        out = uses._offer(op, slot, input[None] if alone else input, given.get("bias"))
        return out[0] if alone and out is not NotImplemented else out

    return read


def _rows(uses: Uses, table: Any, ids: Any, padding_idx: int | None = None) -> Any:
    found = uses._matrix(table)
    if found and not found[1] and _dense(ids) and ids.dtype in (torch.int32, torch.int64):
        return uses._offer(Lookup(padding_idx), found[0], ids, None)
    return NotImplemented


def _embedding(
    uses: Uses,
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if max_norm is not None or scale_grad_by_freq or sparse:
        return NotImplemented
    return _rows(uses, weight, input, padding_idx)


def _index_select(uses: Uses, input: Any = None, dim: Any = None, index: Any = None) -> Any:
    plain = dim == 0 and _dense(index) and index.ndim == 1
    return _rows(uses, input, index) if plain else NotImplemented


def _subscript(uses: Uses, table: Any, ids: Any) -> Any:
    if uses.slot_of(table) is None or not _dense(ids) or ids.dtype != torch.int64:
        return NotImplemented
    if table.ndim != 2 or ids.device != table.device:
        return NotImplemented
    return _rows(uses, table, torch.where(ids < 0, ids + len(table), ids))


_READERS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    Tensor.__getitem__: _subscript,
    Tensor.__matmul__: _matmul,
}
for _owner in (torch, Tensor):
    _READERS |= {_owner.mm: _mm, _owner.matmul: _matmul, _owner.addmm: _addmm}
    _READERS[_owner.index_select] = _index_select
for _rank in (1, 2, 3):
    _READERS[getattr(F, f"conv{_rank}d")] = _convolution(_rank, False)
    _READERS[getattr(F, f"conv_transpose{_rank}d")] = _convolution(_rank, True)

TRANSPOSES = {torch.t, Tensor.t, torch.transpose, Tensor.transpose}
TRANSPOSES |= {getattr(Tensor, name).__get__ for name in ("T", "mT")}
