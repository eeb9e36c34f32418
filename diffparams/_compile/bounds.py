"""Have an index that is out of range raise in native code on a CPU, as it does in torch.

Inductor counts some negative indices from the end where torch refuses them. And it throws from
inside its kernels, which in a parallel region ends the process.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, fx

from diffparams._compile.nodes import argument, aten_name
from diffparams._torch import faking, inductor
from diffparams._torch.faking import fake_tensor

aten = torch.ops.aten

_INDEX_ALONG_DIM = ("gather", "index_select", "index_add", "index_copy", "index_fill", "scatter")
_WRAPPED_BY_INDUCTOR = ("index_select", "index_add", "index_copy", "embedding.", "scatter")
"""Inductor counts a negative index of these ops from the end."""
_REARRANGING = ("expand", "unsqueeze", "squeeze", "reshape", "view", "permute")
_SEARCHES = ("max_pool", "adaptive_max_pool", "argm", "max.dim", "min.dim", "sort", "topk")
"""The indices that these ops return are in range, whatever the data."""


class _Bounds(NamedTuple):
    """An index must be at least `low` and less than `size`, unless it equals `ignored`."""

    low: int
    size: int
    ignored: int = -(2**62)


def with_checked_indices(module: fx.GraphModule, min_parallel_numel: int) -> fx.GraphModule:
    """Return the graph with each index that comes from the data checked before any use of it.

    Args:
        min_parallel_numel: From so many elements, Inductor runs a loop on several threads.
    """
    indexing = {node: dict(_indices(node)) for node in module.graph.nodes}
    if not any(indexing.values()):
        return module

    is_parallel = torch.get_num_threads() > 1 and _largest_numel(module) >= min_parallel_numel
    copy = _CheckedCopy(is_parallel=is_parallel)
    for node, indices in indexing.items():
        to_check = {}
        if is_parallel or aten_name(node).startswith(_WRAPPED_BY_INDUCTOR):
            to_check = {index: bounds for index, bounds in indices.items() if _is_data(index)}
        copy.add(node, to_check)
    return fx.GraphModule(module, copy.graph)


class _CheckedCopy:
    """A copy of a graph, made node by node."""

    def __init__(self, *, is_parallel: bool) -> None:
        self.graph = fx.Graph()
        self._is_parallel = is_parallel
        self._copies: dict[fx.Node, fx.Node] = {}
        self._checks: dict[tuple[fx.Node, _Bounds], fx.Node] = {}

    def add(self, node: fx.Node, indices: dict[fx.Node, _Bounds]) -> None:
        """Copy `node`, after a check of each of its arguments that is among `indices`."""
        checked = {index: self._checked(index, bounds) for index, bounds in indices.items()}

        def translate(operand: fx.Node) -> fx.Node:
            return checked.get(operand) or self._copies[operand]

        self._copies[node] = self.graph.node_copy(node, translate)
        if self._is_parallel:
            # What uses the same index later, such as the op's gradient, must wait for the check.
            self._copies.update(checked)

    def _checked(self, index: fx.Node, bounds: _Bounds) -> fx.Node:
        if (index, bounds) not in self._checks:
            self._checks[index, bounds] = self._new_check(index, bounds)
        return self._checks[index, bounds]

    def _new_check(self, index: fx.Node, bounds: _Bounds) -> fx.Node:
        if aten_name(index).startswith(_REARRANGING):
            # The source has the same values, and often far fewer of them.
            source = self._checked(index.all_input_nodes[0], bounds)
            return self.graph.node_copy(index, lambda _: source)

        unchecked = self._copies[index]
        if self._is_parallel:
            return self.graph.call_function(_in_range_op(), (unchecked, *bounds))
        # On one thread Inductor's check is safe, so a negative index need only be made too large.
        is_negative = self.graph.call_function(aten.lt.Scalar, (unchecked, 0))
        arguments = (unchecked, is_negative, bounds.size)
        return self.graph.call_function(aten.masked_fill.Scalar, arguments)


def _indices(node: fx.Node) -> Iterator[tuple[fx.Node, _Bounds]]:
    """Yield each index that the op takes, with its bounds."""
    name = aten_name(node)
    if name.startswith(_INDEX_ALONG_DIM):
        size = _axis_size(node, _integer(node, 1))
        low = 0
        if name.startswith("index_fill"):
            low = -size
        yield argument(node, 2), _Bounds(low=low, size=size)
    elif name.startswith("embedding."):
        yield argument(node, 1), _Bounds(low=0, size=_axis_size(node, 0))
    elif name.startswith(("nll_loss_forward", "nll_loss2d_forward")):
        class_axis = 1 if fake_tensor(argument(node, 0)).ndim > 1 else 0
        size = _axis_size(node, class_axis)
        yield argument(node, 1), _Bounds(low=0, size=size, ignored=_integer(node, 4))
    elif name.startswith("take."):
        size = fake_tensor(argument(node, 0)).numel()
        yield argument(node, 1), _Bounds(low=-size, size=size)
    elif name.startswith(("index.", "index_put.")):
        yield from _subscripts(node)


def _subscripts(node: fx.Node) -> Iterator[tuple[fx.Node, _Bounds]]:
    """Yield each integer tensor among the subscripts of `x[a, :, b]`, with its bounds."""
    subscripts = node.args[1]
    assert isinstance(subscripts, (list, tuple))
    axis = 0
    for subscript in subscripts:
        if not isinstance(subscript, fx.Node):
            axis += 1
        elif fake_tensor(subscript).dtype == torch.bool:
            axis += fake_tensor(subscript).ndim
        else:
            size = _axis_size(node, axis)
            yield subscript, _Bounds(low=-size, size=size)
            axis += 1


def _integer(node: fx.Node, position: int) -> int:
    value = node.args[position]
    assert isinstance(value, int)
    return value


def _axis_size(node: fx.Node, axis: int) -> int:
    """Return the size of an axis of the op's first argument. A scalar counts as one entry."""
    shape = fake_tensor(argument(node, 0)).shape
    return shape[axis] if shape else 1


def _largest_numel(module: fx.GraphModule) -> int:
    values = [faking.fake_value(node) for node in module.graph.nodes]
    return max(value.numel() for value in values if isinstance(value, Tensor))


def _is_data(index: fx.Node) -> bool:
    """Return whether an input decides `index`, and not only a range or a search along the axis."""
    pending = [index]
    seen = set()
    while pending:
        node = pending.pop()
        if node.op == "placeholder":
            return True
        if node not in seen and not aten_name(node).startswith(_SEARCHES):
            seen.add(node)
            pending += node.all_input_nodes
    return False


@functools.cache
def _in_range_op() -> faking.Op:
    """Return the op that copies an index, and raises on one thread if it is out of bounds."""

    def in_range(index: Tensor, low: int, size: int, ignored: int) -> Tensor:
        is_outside = (index < low) | (index >= size)
        if (is_outside & (index != ignored)).any():
            raise IndexError(f"an index is out of bounds for an axis of size {size}")
        return index.clone(memory_format=torch.contiguous_format)

    definition = torch.library.custom_op("diffparams::in_range", in_range, mutates_args=())
    definition.register_fake(lambda index, *_: index.new_empty(index.shape))
    op = torch.ops.diffparams.in_range.default
    inductor.lower_to_cpp(op, "#include <stdexcept>", _in_range_cpp)
    return op


def _in_range_cpp(operands: list[inductor.Operand], low: int, size: int, ignored: int) -> str:
    (index,) = operands
    loops = ""
    position = str(index.offset)
    for axis, (length, stride) in enumerate(zip(index.shape, index.strides, strict=True)):
        loops += f"for (long i{axis} = 0; i{axis} < {length}; ++i{axis}) "
        position += f" + i{axis} * {stride}"
    return (
        f"bool bad = false; {loops}{{ const auto v = *out++ = in0[{position}]; "
        f"bad |= (v < {low} || v >= {size}) && v != {ignored}LL; }} "
        f'if (bad) throw std::runtime_error("index out of bounds for size {size}");'
    )
