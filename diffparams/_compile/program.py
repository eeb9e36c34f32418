"""A traced function that runs on flat tensors, forwards and backwards."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._compile import backends
from diffparams._compile.partition import Partition
from diffparams._compile.tracing import Trace
from diffparams._core import private


class Program:
    """Compiles each of its graphs when it is first run.

    Attributes:
        skeleton, sources, outputs, differentiable, reached: As in `Trace`.
        size: How many nodes its graph has.
    """

    def __init__(self, trace: Trace, name: str) -> None:
        self.skeleton, self.sources, self.outputs = trace.skeleton, trace.sources, trace.outputs
        self.differentiable, self.reached = trace.differentiable, trace.reached
        self.partition = Partition(
            trace.graph, outputs=len(trace.outputs), cotangents=len(trace.differentiable)
        )
        self.size = len(trace.graph.graph.nodes)
        self._name = name
        self._forward: backends.Runner | None = None
        self._backward: dict[tuple[bool, ...], tuple[list[int], Any]] = {}

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], list[Tensor]]:
        """The outputs, and what `backward` needs. `inputs` are contiguous, the constants last."""
        if self._forward is None:
            self._forward = backends.build(self.partition.forward(), inputs, self._name)
        results = self._forward(list(inputs))
        count = len(self.outputs)
        return results[:count], [
            *(inputs[i] for i in self.partition.saved_inputs),
            *results[count:],
        ]

    def backward(
        self, saved: Sequence[Tensor], cotangents: Sequence[Tensor | None]
    ) -> Iterable[tuple[int, Tensor]]:
        """The inputs' gradients, with their indices, from the outputs' cotangents."""
        present = tuple([cotangent is not None for cotangent in cotangents])
        inputs = [*saved, *[c.contiguous() for c in cotangents if c is not None]]
        if present not in self._backward:
            graph, gives = self.partition.backward(present)
            indices = [index for index, given in zip(self.reached, gives, strict=True) if given]
            name = f"the backward pass of {self._name}"
            self._backward[present] = indices, indices and backends.build(graph, inputs, name)
        indices, runner = self._backward[present]
        return zip(indices, runner(inputs), strict=True) if indices else ()

    def __call__(self, tensors: list[Tensor], constants: list[Tensor]) -> Any:
        """Run once, as an op of autograd's, and rebuild the function's result."""
        inputs = [tensor.contiguous() for tensor in tensors + constants]
        with private.without_autocast():
            if self.differentiable:
                outputs = _Compiled.apply(self, *inputs)
            else:
                with torch.no_grad():
                    outputs = self.forward(inputs)[0]
        available = [*tensors, *outputs]
        return self.skeleton.fill([available[source] for source in self.sources])


def check_single_backward() -> None:
    """Refuse a backward pass that will itself be differentiated, or mapped."""
    if torch.is_grad_enabled() or private.transforms_active():
        raise RuntimeError(
            "Compiled code has one plain backward pass: no create_graph=True, and no batched "
            "gradients. Take the inner gradient inside the compiled function, or do not compile."
        )


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = program.forward(inputs)
        ctx.program, ctx.size = program, len(inputs)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if len(program.differentiable) < len(outputs):
            constant = (t for i, t in enumerate(outputs) if i not in program.differentiable)
            ctx.mark_non_differentiable(*constant)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        check_single_backward()
        program: Program = ctx.program
        cotangents = [grads[index] for index in program.differentiable]
        result: list[Tensor | None] = [None] * (1 + ctx.size)
        with private.without_autocast():
            for index, gradient in program.backward(ctx.saved_tensors, cotangents):
                result[1 + index] = gradient
        return tuple(result)
