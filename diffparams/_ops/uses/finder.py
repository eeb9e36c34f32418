"""Recognise the calls of torch functions that are uses of a weight."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops.uses import einsum
from diffparams._ops.uses.use import Convolution, Linear, Lookup, Use, convolution_arguments
from diffparams._torch import engine

_TRANSPOSES = frozenset(
    {
        torch.t,
        torch.transpose,
        Tensor.t,
        Tensor.transpose,
        *(getattr(Tensor, name).__get__ for name in ("T", "mT")),
    }
)
_CASTS = frozenset(
    getattr(Tensor, name) for name in ("to", "type_as", "double", "float", "half", "bfloat16")
)
_UNUSUAL_KEYWORDS = frozenset({"out", "axis", "x", "a", "x1", "x2"})
"""`out`, and NumPy's names for arguments, which torch's native functions also accept."""

GRAPH_ACCESS = frozenset(
    {
        torch.autograd.grad,
        torch.autograd.backward,
        Tensor.backward,
        Tensor.register_hook,
        inspect.getattr_static(Tensor, "grad_fn").__get__,
    }
)
"""The functions by which a loss could tell that the gradient of a use does not reach its weight."""


class _Matrix(NamedTuple):
    """A watched matrix, as an operand that may be its transpose and may have another dtype."""

    slot: int
    weight: Tensor
    is_transpose: bool
    dtype: torch.dtype

    def use(
        self, input: Tensor, *, transposed: bool, bias: Tensor | None = None, flipped: bool = False
    ) -> Use:
        """Return the linear map of `input` by the operand, which is `[in, out]` if `transposed`."""
        return Use(
            op=Linear(transposed=transposed != self.is_transpose),
            slot=self.slot,
            input=input,
            weight=self.weight,
            bias=bias,
            cast_to=None if self.dtype == self.weight.dtype else self.dtype,
            flipped=flipped,
        )


class _Derived(NamedTuple):
    """A transpose or a cast of a watched matrix. It is held, so that its id stays its own."""

    tensor: Tensor
    matrix: _Matrix
    version: int


class UseFinder:
    """Tells which calls are uses of `weights`. A function mode shows it each call.

    The mode should see the ops that `Rewrites` makes of recurrent layers, attention and
    embeddings, or else look inside those itself.

    Attributes:
        weights: The very tensors that the watched code reads.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights = list(weights)
        self._slots = {id(weight): slot for slot, weight in enumerate(weights)}
        self._derived: dict[int, _Derived] = {}

    def slot_of(self, value: object) -> int | None:
        """Return the position of `value` among the weights, or None if it is none of them."""
        return self._slots.get(id(value))

    def add_weight(self, weight: Tensor) -> None:
        """Watch one more tensor, in the next slot."""
        self._slots[id(weight)] = len(self.weights)
        self.weights.append(weight)

    def find(
        self, func: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Use | None:
        """Return the use that `func(*args, **kwargs)` is, or None for any other call.

        A call that is unusual or malformed is no use, and so is left to the function itself.
        """
        parse = _PARSERS.get(func)
        if parse is None or not _UNUSUAL_KEYWORDS.isdisjoint(kwargs):
            return None
        return parse(self, *args, **kwargs)

    def follow(
        self, func: object, args: Sequence[object], kwargs: Mapping[str, object], result: object
    ) -> None:
        """Remember the `result` of a call if it is a weight's transpose, for its later uses."""
        if func not in _TRANSPOSES or not args or not torch.is_grad_enabled():
            return
        matrix = self.matrix(args[0])
        if matrix is None or not _is_matrix(result) or result is args[0]:
            return
        options = (*args[1:], *kwargs.values())
        axes = {axis % 2 for axis in options if isinstance(axis, int)}
        # `transpose(0, 0)` changes nothing.
        if len(axes) != 1:
            self._remember(result, matrix._replace(is_transpose=not matrix.is_transpose))

    def follow_cast(self, func: object, args: Sequence[object], result: object) -> None:
        """Remember the `result` of a call if it is a weight in another dtype, as for autocast."""
        if func not in _CASTS or not args or not torch.is_grad_enabled():
            return
        matrix = self.matrix(args[0])
        if matrix is None or not _is_matrix(result) or result is args[0]:
            return
        # Two casts in a row may round more coarsely than the last one alone.
        is_first_cast = matrix.dtype == matrix.weight.dtype
        if is_first_cast and result.is_floating_point() and result.device == matrix.weight.device:
            self._remember(result, matrix._replace(dtype=result.dtype))

    def _remember(self, tensor: Tensor, matrix: _Matrix) -> None:
        version = engine.version(tensor)
        self._derived[id(tensor)] = _Derived(tensor=tensor, matrix=matrix, version=version)

    def matrix(self, value: object) -> _Matrix | None:
        """Return the watched matrix that `value` is or is derived from, if there is one."""
        slot = self.slot_of(value)
        if slot is not None:
            weight = self.weights[slot]
            if weight.ndim != 2:
                return None
            return _Matrix(slot=slot, weight=weight, is_transpose=False, dtype=weight.dtype)

        known = self._derived.get(id(value))
        if known is None or engine.version(known.tensor) != known.version:
            return None
        return known.matrix


def _is_strided(value: object) -> TypeGuard[Tensor]:
    """Return whether `value` is an ordinary tensor with at least one axis."""
    if not isinstance(value, Tensor):
        return False
    return value.layout == torch.strided and not value.is_nested and value.ndim > 0


def _is_matrix(value: object) -> TypeGuard[Tensor]:
    return _is_strided(value) and value.ndim == 2


def _is_vector(value: object, size: int) -> bool:
    return _is_strided(value) and value.shape == (size,)


# Each parser below takes the arguments of its torch function, under the same names.


def _parse_linear(
    finder: UseFinder, input: object, weight: Tensor, bias: Tensor | None = None
) -> Use | None:
    matrix = finder.matrix(weight)
    if matrix is None or not _is_strided(input) or input.shape[-1] != weight.shape[1]:
        return None
    if bias is not None and not _is_vector(bias, weight.shape[0]):
        return None
    return matrix.use(input, transposed=False, bias=bias)


def _parse_matmul(finder: UseFinder, input: object = None, other: object = None) -> Use | None:
    if not (_is_strided(input) and _is_strided(other)):
        return None

    matrix = finder.matrix(other)
    if matrix is not None and input.shape[-1] == other.shape[0]:
        return matrix.use(input, transposed=True)

    matrix = finder.matrix(input)
    if matrix is None:
        return None
    # `W @ X` is `(X' W')'`, so the rows that the weight maps are the columns of `X`.
    flipped = other.ndim > 1
    rows = other.mT if flipped else other
    if rows.shape[-1] != input.shape[1]:
        return None
    return matrix.use(rows, transposed=False, flipped=flipped)


def _parse_mm(
    finder: UseFinder, input: object = None, mat2: object = None, *rest: object, **options: object
) -> Use | None:
    if rest or options or not (_is_matrix(input) and _is_matrix(mat2)):
        return None
    return _parse_matmul(finder, input, mat2)


def _parse_addmm(
    finder: UseFinder,
    input: object = None,
    mat1: object = None,
    mat2: object = None,
    *rest: object,
    **options: object,
) -> Use | None:
    if rest or options or not (_is_strided(input) and _is_matrix(mat1) and _is_matrix(mat2)):
        return None
    use = _parse_matmul(finder, mat1, mat2)
    if use is None:
        return None
    if not use.flipped and _is_vector(input, mat2.shape[1]):
        return use._replace(bias=input)

    # A separate addition would broadcast and promote where `addmm` refuses, or casts.
    shape = (mat1.shape[0], mat2.shape[1])
    sizes = zip(reversed(input.shape), reversed(shape), strict=False)
    fits = input.ndim <= 2 and all(size in (1, wanted) for size, wanted in sizes)
    if not fits or input.dtype != mat1.dtype or engine.any_autocast():
        return None
    return use._replace(addend=input)


def _parse_einsum(finder: UseFinder, equation: object = None, *operands: object) -> Use | None:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or len(operands) != 2 or equation.count(",") != 1:
        return None
    letters, output = einsum.subscripts(equation)
    position = 0 if finder.matrix(operands[1]) is None else 1
    weight = operands[position]
    input = operands[1 - position]
    matrix = finder.matrix(weight)
    if matrix is None or not (_is_strided(input) and _is_matrix(weight)):
        return None

    axis_map = einsum.as_axis_map(letters[1 - position], letters[position], output, input.ndim)
    if axis_map is None:
        return None
    # `einsum` would broadcast an axis of length one.
    if input.shape[axis_map.order[-1]] != weight.shape[0 if axis_map.transposed else 1]:
        return None
    use = matrix.use(input.permute(axis_map.order), transposed=axis_map.transposed)
    return use._replace(place=axis_map.place)


def _parse_convolution(
    rank: int, finder: UseFinder, *args: object, transposed: bool, **kwargs: object
) -> Use | None:
    arguments = convolution_arguments(args, kwargs, transposed=transposed)
    input = arguments.get("input")
    slot = finder.slot_of(arguments.get("weight"))
    if slot is None or not _is_strided(input) or input.ndim - rank not in (1, 2):
        return None

    weight = finder.weights[slot]
    op = Convolution.from_arguments(arguments, rank, transposed=transposed)
    if isinstance(op.padding[0], str):
        sizes = _padding_sizes(op.padding[0], op, weight.shape[2:])
        if sizes is None:
            return None
        op = op._replace(padding=sizes)

    unbatched = input.ndim == rank + 1
    if unbatched:
        input = input[None]
    bias = arguments.get("bias")
    return Use(op=op, slot=slot, input=input, weight=weight, bias=bias, unbatched=unbatched)


def _padding_sizes(name: str, op: Convolution, kernel: Sequence[int]) -> tuple[int, ...] | None:
    """Return the padding "valid" or "same" in numbers, or None if it is not equal on both sides."""
    if op.transposed:
        return None
    if name == "valid":
        return (0,) * len(kernel)
    spans = [(size - 1) * gap for size, gap in zip(kernel, op.dilation, strict=False)]
    if name != "same" or set(op.stride) != {1} or any(span % 2 for span in spans):
        return None
    return tuple(span // 2 for span in spans)


def _parse_lookup(
    finder: UseFinder, table: object, ids: object, padding_idx: int | None = None
) -> Use | None:
    matrix = finder.matrix(table)
    if matrix is None or matrix.is_transpose or matrix.dtype != matrix.weight.dtype:
        return None
    if not _is_strided(ids) or ids.dtype not in (torch.int32, torch.int64):
        return None
    return Use(op=Lookup(padding_idx), slot=matrix.slot, input=ids, weight=matrix.weight)


def _parse_embedding(
    finder: UseFinder,
    input: object,
    weight: object,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Use | None:
    if max_norm is not None or scale_grad_by_freq or sparse:
        return None
    return _parse_lookup(finder, weight, input, padding_idx)


def _parse_native_embedding(
    finder: UseFinder,
    weight: object = None,
    indices: object = None,
    *rest: object,
    **options: object,
) -> Use | None:
    if rest or options:
        return None
    return _parse_lookup(finder, weight, indices)


def _parse_index_select(
    finder: UseFinder, input: object = None, dim: object = None, index: object = None
) -> Use | None:
    if dim != 0 or not _is_strided(index) or index.ndim != 1:
        return None
    return _parse_lookup(finder, input, index)


def _parse_subscript(finder: UseFinder, table: Tensor, ids: object) -> Use | None:
    if finder.slot_of(table) is None or not _is_strided(ids) or ids.dtype != torch.int64:
        return None
    if table.ndim != 2 or ids.device != table.device:
        return None
    from_start = torch.where(ids < 0, ids + len(table), ids)
    return _parse_lookup(finder, table, from_start)


_PARSERS: dict[object, Callable[..., Use | None]] = {
    F.linear: _parse_linear,
    torch.matmul: _parse_matmul,
    Tensor.matmul: _parse_matmul,
    Tensor.__matmul__: _parse_matmul,
    torch.mm: _parse_mm,
    Tensor.mm: _parse_mm,
    torch.addmm: _parse_addmm,
    Tensor.addmm: _parse_addmm,
    torch.einsum: _parse_einsum,
    F.conv1d: functools.partial(_parse_convolution, 1, transposed=False),
    F.conv2d: functools.partial(_parse_convolution, 2, transposed=False),
    F.conv3d: functools.partial(_parse_convolution, 3, transposed=False),
    F.conv_transpose1d: functools.partial(_parse_convolution, 1, transposed=True),
    F.conv_transpose2d: functools.partial(_parse_convolution, 2, transposed=True),
    F.conv_transpose3d: functools.partial(_parse_convolution, 3, transposed=True),
    F.embedding: _parse_embedding,
    torch.embedding: _parse_native_embedding,
    torch.index_select: _parse_index_select,
    Tensor.index_select: _parse_index_select,
    Tensor.__getitem__: _parse_subscript,
}
