"""Have an index that is out of range raise in native code on a CPU, as it does in torch.

Inductor takes some negative indices from the end where torch refuses them. And it throws from
inside its kernels, which in a parallel region ends the process.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from diffparams._torch import faking, inductor

aten = torch.ops.aten

_ALONG_DIM = ("gather", "index_select", "index_add", "index_copy", "index_fill", "scatter")
_REARRANGING = ("expand", "unsqueeze", "squeeze", "reshape", "view", "permute")
_IN_RANGE = ("max_pool", "adaptive_max_pool", "argm", "max.dim", "min.dim", "sort", "topk")
_NEVER = -(2**62)


def _name(node: fx.Node) -> str:
    return str(node.target).removeprefix("aten.") if faking.is_op(node.target) else ""


def _indices(node: Any) -> Iterator[tuple[fx.Node, int, int, int]]:
    """Each index that the op takes, its least value, the size of its axis, and a value to skip."""
    name, args = _name(node), node.args

    def size(at: int, dim: int) -> int:
        return (faking.fake_value(args[at]).shape or (1,))[dim]

    if name.startswith(_ALONG_DIM):
        yield args[2], -size(0, args[1]) * name.startswith("index_fill"), size(0, args[1]), _NEVER
    elif name.startswith("embedding."):
        yield args[1], 0, size(0, 0), _NEVER
    elif name.startswith(("nll_loss_forward", "nll_loss2d_forward")):
        yield args[1], 0, size(0, int(faking.fake_value(args[0]).ndim > 1)), args[4]
    elif name.startswith("take."):
        yield args[1], -(count := faking.fake_value(args[0]).numel()), count, _NEVER
    elif name.startswith(("index.", "index_put.")):
        dim = 0
        for index in args[1]:
            is_mask = index is not None and faking.fake_value(index).dtype == torch.bool
            if index is not None and not is_mask:
                yield index, -size(0, dim), size(0, dim), _NEVER
            dim += faking.fake_value(index).ndim if is_mask else 1


def guarded(module: fx.GraphModule, least_parallel: int) -> fx.GraphModule:
    """A copy in which each index that comes from the data is checked before any use of it."""
    if not any(any(_indices(n)) for n in module.graph.nodes):
        return module
    values = (faking.fake_value(node) for node in module.graph.nodes)
    largest = max(value.numel() for value in values if isinstance(value, Tensor))
    parallel = torch.get_num_threads() > 1 and largest >= least_parallel
    wanted: dict[fx.Node, dict[fx.Node, Any]] = {}
    for node in module.graph.nodes:
        for index, *limits in _indices(node):
            if _is_data(index) and (parallel or _name(node).startswith(_WRAPPED)):
                wanted.setdefault(node, {})[index] = tuple(limits)
    graph, new = fx.Graph(), dict[fx.Node, fx.Node]()

    @functools.cache
    def checked(index: fx.Node, limits: tuple[int, ...]) -> fx.Node:
        if _name(index).startswith(_REARRANGING):
            source = index.all_input_nodes[0]
            return graph.node_copy(index, lambda _: checked(source, limits))
        if parallel:
            return graph.call_function(_in_range(), (new[index], *limits))
        negative = graph.call_function(aten.lt.Scalar, (new[index], 0))
        return graph.call_function(aten.masked_fill.Scalar, (new[index], negative, limits[1]))

    for node in module.graph.nodes:
        own = {index: checked(index, limits) for index, limits in wanted.get(node, {}).items()}
        new[node] = graph.node_copy(node, lambda arg: own.get(arg) or new[arg])  # noqa: B023
        if parallel:
            # What uses the same index later, such as the op's gradient, waits for the check.
            new |= own
    return fx.GraphModule(module, graph)


_INCLUDE = "#include <stdexcept>"
_WRAPPED = ("index_select", "index_add", "index_copy", "embedding.", "scatter")
"""Inductor counts a negative index of these from the end."""


def _is_data(index: fx.Node) -> bool:
    """Whether an input decides it, and not only a range or a search along the same axis."""
    pending, seen = [index], set()
    while pending:
        node = pending.pop()
        if node.op == "placeholder":
            return True
        if node not in seen and not _name(node).startswith(_IN_RANGE):
            seen.add(node)
            pending += node.all_input_nodes
    return False


def _source(operands: list[inductor.Operand], low: int, size: int, skipped: int) -> str:
    ((_, shape, strides, offset),) = operands
    loops = "".join(f"for (long i{d} = 0; i{d} < {n}; ++i{d}) " for d, n in enumerate(shape))
    place = " + ".join([str(offset), *(f"i{d} * {step}" for d, step in enumerate(strides))])
    return (
        f"bool bad = false; {loops}{{ const auto v = *out++ = in0[{place}]; "
        f"bad |= (v < {low} || v >= {size}) && v != {skipped}LL; }} "
        f'if (bad) throw std::runtime_error("index out of bounds for size {size}");'
    )


@functools.cache
def _in_range() -> Any:
    def copy(index: Tensor, low: int, size: int, skipped: int) -> Tensor:
        if (((index < low) | (index >= size)) & (index != skipped)).any():
            raise IndexError(f"an index is out of bounds for an axis of size {size}")
        return index.clone(memory_format=torch.contiguous_format)

    op = torch.library.custom_op("diffparams::in_range", copy, mutates_args=())
    op.register_fake(lambda index, *_: index.new_empty(index.shape))
    inductor.lower_to_cpp(torch.ops.diffparams.in_range.default, _INCLUDE, _source)
    return torch.ops.diffparams.in_range.default
