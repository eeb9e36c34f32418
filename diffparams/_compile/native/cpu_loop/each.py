"""Run the program of one client for any number of them, in one native call each way.

A small client's tensors then stay in the nearest cache, and nothing is compiled for a new number.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._compile import backends
from diffparams._compile.accelerator import CPU_LOOP
from diffparams._compile.backends import Runner
from diffparams._compile.cache import BoundProgram
from diffparams._compile.native.cpu_loop.kernels import Kernels, check_equal
from diffparams._compile.native.cpu_loop.wrapper import Extent
from diffparams._compile.program import (
    KnownGradients,
    Program,
    laid_out,
    laid_out_grads,
    single_backward,
)
from diffparams._torch import engine, faking, inductor
from diffparams._torch.dynamo import opaque
from diffparams._torch.engine import FunctionContext
from diffparams._utils import memory
from diffparams._utils.cache import Cache
from diffparams._utils.pytrees import PyTree

_OPS_LEFT_TO_TORCH = ("convolution", "linalg", "scaled_dot", "sort", "topk", "rnn", "fft")
_MOST_BLOCK_BYTES = 2**20
"""The results of the clients that are differentiated in one native call fit in the cache."""

_stacked_extents: Cache[list[Extent]] = Cache(maxsize=256)


def for_each_client(
    bound: BoundProgram, tensors: list[Tensor], first_client: list[Tensor]
) -> PyTree | None:
    """Return the program's result for all clients, or None if a native loop cannot run it.

    Args:
        tensors: The function's arguments. The first of them have a client axis.
        first_client: Those, with the axis cut to length one, as the program was traced. Each of
            its outputs must have such an axis too.
    """
    program = bound.program
    if not _may_need_only_kernels(program.ops):
        return None
    stacked_count = len(first_client)
    inputs = tensors + bound.constants

    with engine.without_autocast():
        kernels = program.known_forward()
        if kernels is None:
            kernels = program.forward_runner(laid_out(first_client + inputs[stacked_count:]))
        if not isinstance(kernels, Kernels):
            return None
        for extent in kernels.outputs[: program.output_count]:
            if extent.shape[:1] != (1,):
                return None

        if program.differentiable:
            outputs = _RunForEachClient.apply(program, stacked_count, *inputs)
        else:
            with torch.no_grad():
                outputs = _forward(program, stacked_count, laid_out(inputs))
    return program.result(tensors, outputs)


def differentiate_each_client(
    bound: BoundProgram, tensors: list[Tensor], first_client: list[Tensor]
) -> KnownGradients | None:
    """Do as `for_each_client` does, and in the same call differentiate the first result's mean.

    That result has one number for each client. None of the results has a graph.
    """
    program = bound.program
    if not _may_need_only_kernels(program.ops):
        return None
    stacked_count = len(first_client)
    variables = tensors + bound.constants

    with engine.without_autocast(), torch.no_grad():
        whole = program.whole_runner(
            program.sources[0] - len(tensors),
            lambda: laid_out(first_client + variables[stacked_count:]),
        )
        if whole is None or not isinstance(whole.runner, Kernels):
            return None
        if any(extent.shape[:1] != (1,) for extent in whole.runner.outputs[: program.output_count]):
            return None
        inputs = laid_out(variables)
        seed = torch.full((1,), 1 / len(inputs[0]), dtype=whole.dtype, device="cpu")
        operands = _Operands(stacked=inputs[:stacked_count], shared=[*inputs[stacked_count:], seed])
        results = _run_whole(whole.runner, operands, program.output_count, whole.indices)
    return KnownGradients(
        result=program.result(tensors, results[: program.output_count]),
        inputs=[variables[index] for index in whole.indices],
        grads=results[program.output_count :],
    )


def _run_whole(
    kernels: Kernels, operands: _Operands, output_count: int, indices: list[int]
) -> list[Tensor]:
    """Return all clients' outputs, and then the gradients of the inputs at `indices`."""
    count = len(operands.stacked[0])
    is_summed = [False] * output_count + [index >= len(operands.stacked) for index in indices]
    block_size = max(1, _MOST_BLOCK_BYTES // max(1, sum(kernels.output_bytes)))
    if count > block_size:
        # Each client's own gradient is summed as soon as its block has run.
        blocks = zip(*(tensor.split(block_size) for tensor in operands.stacked), strict=True)
        parts: list[list[Tensor]] = [[] for _ in is_summed]
        for block in blocks:
            results = _run_whole(kernels, operands._replace(stacked=block), output_count, indices)
            for part, result, adds in zip(parts, results, is_summed, strict=True):
                if adds and part:
                    part[0] += result
                else:
                    part.append(result)
        return [part[0] if len(part) == 1 else torch.cat(part) for part in parts]

    results = _empty_results(kernels, count, concatenated=output_count)
    _run_clients(kernels, operands, results)
    for place in range(output_count, len(results)):
        results[place] = results[place].sum(0) if is_summed[place] else results[place].squeeze(1)
    return results


@functools.lru_cache(maxsize=256)
def _may_need_only_kernels(ops: frozenset[object]) -> bool:
    """Return False if a graph of these ops surely calls torch, which saves compiling it in vain."""
    for op in ops:
        if faking.has_tag(op, torch.Tag.nondeterministic_seeded):
            return False
        if any(word in str(op) for word in _OPS_LEFT_TO_TORCH):
            return False
    return True


class _Operands(NamedTuple):
    """The inputs of a graph for all clients, in the graph's order.

    Attributes:
        stacked: The graph takes one client's row of these, as an axis of length one.
        shared: The graph takes these whole.
        residuals: The graph takes one client's row of these, without that axis.
        cotangents: These are taken as the stacked ones are.
    """

    stacked: Sequence[Tensor]
    shared: Sequence[Tensor]
    residuals: Sequence[Tensor] = ()
    cotangents: Sequence[Tensor] = ()

    def whole(self) -> list[Tensor]:
        return [*self.stacked, *self.shared, *self.residuals, *self.cotangents]

    def of_client(self, client: int) -> list[Tensor]:
        row = slice(client, client + 1)
        inputs = [tensor[row] for tensor in self.stacked]
        inputs += self.shared
        inputs += [tensor[client] for tensor in self.residuals]
        inputs += [tensor[row] for tensor in self.cotangents]
        return inputs

    def byte_strides(self, count: int) -> list[int]:
        """Return the bytes from one client's row to the next, for each input."""
        strides = [tensor.nbytes // count for tensor in self.stacked]
        strides += [0] * len(self.shared)
        strides += [tensor.stride(0) * tensor.itemsize for tensor in self.residuals]
        strides += [tensor.nbytes // count for tensor in self.cotangents]
        return strides


def _forward(program: Program, stacked_count: int, inputs: list[Tensor]) -> list[Tensor]:
    """Return all clients' outputs and then their residuals.

    Args:
        stacked_count: How many of the first `inputs` have the client axis.
    """
    kernels = program.known_forward()
    assert isinstance(kernels, Kernels)
    results = _empty_results(kernels, inputs[0].shape[0], concatenated=program.output_count)
    operands = _Operands(stacked=inputs[:stacked_count], shared=inputs[stacked_count:])
    _run_clients(kernels, operands, results)
    return results


def _backward(
    program: Program, stacked_count: int, saved: Sequence[Tensor], grads: list[Tensor | None]
) -> dict[int, Tensor]:
    """Return the gradients of the inputs by their index, from those of the outputs."""
    seeds = [grads[index] for index in program.differentiable]
    cotangents = [seed for seed in seeds if seed is not None]
    if not cotangents:
        return {}
    stacked_saved = len([index for index in program.saved_inputs if index < stacked_count])
    operands = _Operands(
        stacked=saved[:stacked_saved],
        shared=saved[stacked_saved : len(program.saved_inputs)],
        residuals=saved[len(program.saved_inputs) :],
        cotangents=cotangents,
    )
    results = _empty_gradients(program, operands, grads)

    built = program.known_backward(grads)
    if built.runner is not None:
        _run_clients(built.runner, operands, results)
    input_grads = {}
    for index, per_client in zip(built.indices, results, strict=True):
        if index < stacked_count:
            input_grads[index] = per_client.squeeze(1)
        else:
            input_grads[index] = per_client.sum(0)
    return input_grads


def _empty_gradients(
    program: Program, operands: _Operands, grads: list[Tensor | None]
) -> list[Tensor]:
    """Allocate each client's gradients, and have the backward graph built if it is not."""
    count = operands.cotangents[0].shape[0]
    runner = program.known_backward(grads).runner
    if isinstance(runner, Kernels):
        return _empty_results(runner, count, concatenated=0)

    first_saved = operands._replace(cotangents=()).of_client(0)
    first_grads = [None if grad is None else grad[:1] for grad in grads]
    templates = dict(program.backward(first_saved, first_grads))
    return [template.new_empty(count, *template.shape) for template in templates.values()]


def _empty_results(kernels: Kernels, count: int, *, concatenated: int) -> list[Tensor]:
    """Allocate all clients' outputs, of which the first `concatenated` have a client axis."""
    key = (kernels, count, concatenated)
    extents = _stacked_extents.get(key)
    if extents is None:
        extents = [
            _stack(extent, count, has_client_axis=index < concatenated)
            for index, extent in enumerate(kernels.outputs)
        ]
        _stacked_extents[key] = extents

    allocate = inductor.cpu_allocator()
    results = []
    for extent in extents:
        if extent.nbytes < memory.HUGE:
            results.append(allocate(*extent))
        else:
            results.append(memory.on_huge_pages(*extent))
    return results


def _stack(extent: Extent, count: int, *, has_client_axis: bool) -> Extent:
    first_axis = 1 if has_client_axis else 0
    client_stride = extent.nbytes // extent.dtype.itemsize
    return Extent(
        shape=(count, *extent.shape[first_axis:]),
        strides=(client_stride, *extent.strides[first_axis:]),
        dtype=extent.dtype,
    )


def _run_clients(runner: Runner, operands: _Operands, results: list[Tensor]) -> None:
    """Write what `runner` returns for each client into that client's row of `results`."""
    if not isinstance(runner, Kernels):
        _run_one_by_one(runner, operands, results)
        return
    CPU_LOOP.attempt(
        lambda: _run_natively(runner, operands, results),
        lambda: _run_one_by_one(backends.interpreter(runner.graph), operands, results),
    )


def _run_one_by_one(runner: Runner, operands: _Operands, results: list[Tensor]) -> None:
    for client in range(results[0].shape[0]):
        for result, value in zip(results, runner(operands.of_client(client)), strict=True):
            result[client] = value


def _run_natively(kernels: Kernels, operands: _Operands, results: list[Tensor]) -> None:
    count = results[0].shape[0]
    kernels.each(operands.whole() + results, operands.byte_strides(count), count)
    if kernels.is_loop_checked:
        return
    expected = kernels(operands.of_client(count - 1))
    last_rows = [result[-1].view_as(row) for result, row in zip(results, expected, strict=True)]
    check_equal(last_rows, expected)
    # One client cannot show a wrong stride between the rows.
    kernels.is_loop_checked = count > 1


class _RunForEachClient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionContext, program: Program, stacked_count: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        inputs = laid_out(tensors)
        results = _forward(program, stacked_count, inputs)
        ctx.program = program
        ctx.stacked_count = stacked_count
        ctx.input_count = len(inputs)
        saved = [inputs[index] for index in program.saved_inputs]
        ctx.save_for_backward(*saved, *results[program.output_count :])
        return program.describe_outputs(ctx, results[: program.output_count])

    @staticmethod
    @opaque
    def backward(ctx: FunctionContext, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        def pull_back(seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
            cotangents = laid_out_grads(seeds)
            by_index = _backward(ctx.program, ctx.stacked_count, ctx.saved_tensors, cotangents)
            return list(map(by_index.get, range(ctx.input_count)))

        return None, None, *single_backward(pull_back, grads)
