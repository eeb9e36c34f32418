"""Run the program of one client for any number of them, in one native call each way.

A small client's tensors then stay in the nearest cache, and nothing is compiled for a new number.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._compile.backends import Runner, interpreter
from diffparams._compile.cache import BoundProgram
from diffparams._compile.native.cpu_loop.kernels import Kernels, check_equal
from diffparams._compile.native.cpu_loop.wrapper import Extent
from diffparams._compile.program import Program, laid_out, laid_out_grads, single_backward
from diffparams._torch import engine, faking, inductor
from diffparams._torch.dynamo import opaque
from diffparams._utils import memory
from diffparams._utils.accelerators import CPU_LOOP

_LEFT_TO_TORCH = ("convolution", "linalg", "scaled_dot", "sort", "topk", "rnn", "fft")


@functools.lru_cache(maxsize=256)
def _may_be_bare(ops: frozenset[Any]) -> bool:
    """It only saves compiling in vain: a graph that calls torch's kernels has no `Kernels`."""
    is_random = any(faking.has_tag(op, torch.Tag.nondeterministic_seeded) for op in ops)
    return not (is_random or any(word in str(op) for op in ops for word in _LEFT_TO_TORCH))


def for_each(found: BoundProgram, tensors: list[Tensor], firsts: list[Tensor]) -> Any:
    """The result for all clients, or None if the program cannot serve.

    The first of `tensors` have a client axis. The program was traced on their `firsts`, where that
    axis has the length one, and each of its outputs must have such an axis too.
    """
    (program, constants), own = found, len(firsts)
    if not _may_be_bare(program.ops):
        return None
    with engine.without_autocast():
        if (kernels := program.known_forward()) is None:
            kernels = program.forward_runner(laid_out([*firsts, *tensors[own:], *constants]))
        if not isinstance(kernels, Kernels) or _stacked(kernels, program.outputs, 1) is None:
            return None
        if program.differentiable:
            outputs = _Each.apply(program, own, *tensors, *constants)
        else:
            with torch.no_grad():
                outputs = _forward(program, own, laid_out(tensors + constants))
    available = [*tensors, *outputs]
    return program.tree_spec.fill([available[source] for source in program.sources])


@functools.lru_cache(maxsize=256)
def _stacked(kernels: Kernels, joined: int, count: int) -> list[Extent] | None:
    """The outputs of all clients. The first are `joined` along axis 0, and the rest get an axis."""
    if any(extent.shape[:1] != (1,) for extent in kernels.outputs[:joined]):
        return None
    found = []
    for index, (shape, strides, dtype) in enumerate(kernels.outputs):
        span, cut = kernels.outputs[index].nbytes // dtype.itemsize, int(index < joined)
        found.append(Extent((count, *shape[cut:]), (span, *strides[cut:]), dtype))
    return found


def _empty(extent: Extent) -> Tensor:
    if extent.nbytes < memory.HUGE:
        return inductor.cpu_allocator()(*extent)
    return memory.on_huge_pages(*extent)


def _forward(program: Program, own: int, inputs: list[Tensor]) -> list[Tensor]:
    """The outputs, and then the residuals."""
    kernels: Any = program.known_forward()
    count = inputs[0].shape[0]
    extents: Any = _stacked(kernels, program.outputs, count)
    results = list(map(_empty, extents))

    def row(client: int) -> list[Tensor]:
        return [tensor[client : client + 1] for tensor in inputs[:own]] + inputs[own:]

    steps = [tensor.nbytes // count for tensor in inputs[:own]] + [0] * (len(inputs) - own)
    _fill(results, kernels, inputs, steps, row)
    return results


def _fill(
    results: list[Tensor], runner: Any, inputs: list[Tensor], steps: list[int], row: Any
) -> None:
    """Write `runner(row(client))` into the results. A client's inputs lie `steps` bytes on."""
    count = results[0].shape[0]

    def one_by_one(run: Runner) -> None:
        for client in range(count):
            for result, value in zip(results, run(row(client)), strict=True):
                result[client] = value

    def natively() -> None:
        runner.each(inputs + results, steps, count)
        if not runner.repeated:
            expected = runner(row(count - 1))
            check_equal(
                [r[-1].view_as(e) for r, e in zip(results, expected, strict=True)], expected
            )
            runner.repeated = count > 1

    if isinstance(runner, Kernels):
        CPU_LOOP.attempt(natively, lambda: one_by_one(interpreter(runner.graph)))
    else:
        one_by_one(runner)


def _backward(
    program: Program, own: int, saved: Sequence[Tensor], grads: list[Tensor | None], size: int
) -> list[Tensor | None]:
    kept, count = len(program.saved_inputs), next(g for g in grads if g is not None).shape[0]
    seeds = [seed for index in program.differentiable if (seed := grads[index]) is not None]
    apart = sum(index < own for index in program.saved_inputs)

    def row(client: int) -> list[Tensor]:
        rows = slice(client, client + 1)
        inputs = [tensor[rows] for tensor in saved[:apart]] + list(saved[apart:kept])
        return inputs + [t[client] for t in saved[kept:]] + [seed[rows] for seed in seeds]

    indices, runner = program.known_backward(grads)
    if isinstance(runner, Kernels):
        results = list(map(_empty, _stacked(runner, 0, count) or ()))
    else:
        first = dict(
            program.backward(row(0)[: len(saved)], [g if g is None else g[:1] for g in grads])
        )
        indices, runner = program.known_backward(grads)
        results = [grad.new_empty(count, *grad.shape) for grad in first.values()]
    found: list[Tensor | None] = [None] * size
    if results:
        inputs = [*saved, *seeds]
        steps = [t.nbytes // count for t in inputs]
        steps[apart:kept] = [0] * (kept - apart)
        steps[kept : len(saved)] = [t.stride(0) * t.itemsize for t in saved[kept:]]
        _fill(results, runner, inputs, steps, row)
    for index, result in zip(indices, results, strict=True):
        found[index] = result.squeeze(1) if index < own else result.sum(0)
    return found


class _Each(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, own: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = _forward(program, own, inputs := laid_out(tensors))
        ctx.program, ctx.own, ctx.size = program, own, len(inputs)
        saved = [inputs[index] for index in program.saved_inputs]
        ctx.save_for_backward(*saved, *results[program.outputs :])
        return program.describe_outputs(ctx, results[: program.outputs])

    @staticmethod
    @opaque
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        def backward(seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
            if all(seed is None for seed in seeds):
                return [None] * ctx.size
            return _backward(
                ctx.program, ctx.own, ctx.saved_tensors, laid_out_grads(seeds), ctx.size
            )

        return None, None, *single_backward(backward, grads)
