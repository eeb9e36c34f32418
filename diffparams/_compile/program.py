"""A traced function that runs on flat tensors, forwards and backwards."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Sequence
from threading import Event
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from diffparams._compile import backends, background
from diffparams._compile.partition import Partition, is_random
from diffparams._compile.tracing import Trace
from diffparams._model import cotangents
from diffparams._torch import engine, functorch, internals
from diffparams._torch.dynamo import opaque
from diffparams._utils import scope


class Backward(NamedTuple):
    """A backward graph, which gives the gradients of the inputs at `indices`."""

    indices: list[int]
    runner: backends.Runner | None


class Program:
    """Compiles each of its graphs when it is first run.

    Attributes:
        skeleton, sources, differentiable: As in `Trace`.
        saved_inputs: The indices of the inputs that the backward pass reads.
        outputs: How many tensors it returns.
        size: How many nodes its graph has.
        ops: The ops among those.
    """

    def __init__(self, trace: Trace, name: str) -> None:
        self.tree_spec, self.sources = trace.tree_spec, trace.sources
        self.differentiable = trace.differentiable
        self.outputs, self._reached, self._name = len(trace.outputs), trace.reached, name
        self._constant = [i for i in range(self.outputs) if i not in self.differentiable]
        self._partition = Partition(
            trace.graph, outputs=self.outputs, cotangents=len(self.differentiable)
        )
        self.size = len(trace.graph.graph.nodes)
        self.ops = frozenset(n.target for n in trace.graph.graph.nodes if n.op == "call_function")
        self.saved_inputs = self._partition.saved_inputs
        self._start()

    def __copy__(self) -> Program:
        """Each call may make one, and the general way takes ten times as long."""
        new = object.__new__(Program)
        vars(new).update(vars(self))
        return new

    def _start(self) -> None:
        self._forward: list[backends.Runner] = []
        """At most one. A copy with another skeleton shares it."""
        self._backward: dict[tuple[bool, ...], Backward] = {}
        self._waits, self._tickets = not scope.compiles_in_background(), list[Event]()

    def current(self) -> Program:
        """This program; or a new one, if it runs traced ops that now need not or may not run.

        Its own runners never change: each backward graph is built for the residuals' strides.
        """
        if self._waits != scope.compiles_in_background() and not any(
            map(Event.is_set, self._tickets)
        ):
            return self
        if not self._tickets:
            self._waits = not self._waits
            return self
        new = copy.copy(self)
        new._start()
        return new

    def _build(
        self, graph: fx.GraphModule, inputs: Sequence[Tensor], results: int, name: str
    ) -> backends.Runner:
        is_ours = self._waits or backends.is_at_hand(graph, inputs, results)
        if not (is_ours or (ticket := background.ticket(graph, inputs, results)).is_set()):
            self._tickets.append(ticket)
            return backends.interpreter(graph)
        return backends.build(graph, inputs, results, name)

    def forward_runner(self, inputs: Sequence[Tensor]) -> backends.Runner:
        """What maps such inputs to the outputs and then the residuals."""
        if not self._forward:
            job = self._partition.forward(), inputs, self.outputs
            runner = self._build(*job, self._name)
            checks = self._partition.checks
            self._forward.append(functools.partial(_checked, runner, checks) if checks else runner)
        return self._forward[0]

    def known_forward(self) -> backends.Runner | None:
        """What `forward_runner` has built, if it has."""
        return self._forward[0] if self._forward else None

    def traced_results(self, tensors: list[Tensor], constants: list[Tensor]) -> list[Tensor] | None:
        """The result's tensors from the graph's own ops; None if those draw random numbers."""
        graph = self._partition.forward()
        if any(map(is_random, graph.graph.nodes)):
            return None
        with torch.no_grad(), engine.without_autocast():
            available = [*tensors, *graph.forward(*laid_out(tensors + constants))]
        return [available[source] for source in self.sources]

    def forward(self, inputs: list[Tensor]) -> tuple[Sequence[Tensor], list[Tensor]]:
        """The outputs, and what `backward` needs. Takes over the contiguous `inputs`."""
        saved = [inputs[index] for index in self.saved_inputs]
        results = self.forward_runner(inputs)(inputs)
        saved += results[self.outputs :]
        return results[: self.outputs], saved

    def backward(
        self, saved: Sequence[Tensor], grads: Sequence[Tensor | None]
    ) -> Iterable[tuple[int, Tensor]]:
        """The inputs' gradients, with their indices, from those of the outputs, `laid_out`."""
        seeds = [grads[index] for index in self.differentiable]
        present = tuple([seed is not None for seed in seeds])
        inputs = [*saved, *[seed for seed in seeds if seed is not None]]
        if present not in self._backward:
            graph, gives = self._partition.backward(present)
            indices = [index for index, given in zip(self._reached, gives, strict=True) if given]
            name = f"the backward pass of {self._name}"
            runner = self._build(graph, inputs, len(indices), name) if indices else None
            self._backward[present] = Backward(indices, runner)
        indices, runner = self._backward[present]
        return zip(indices, runner(inputs), strict=True) if runner else ()

    def known_backward(self, grads: Sequence[Tensor | None]) -> Backward:
        """What `backward` has used for such gradients, if it has."""
        present = tuple([grads[index] is not None for index in self.differentiable])
        return self._backward.get(present, Backward([], None))

    def describe_outputs(self, ctx: Any, outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Tell autograd which outputs have no gradient, and to leave absent gradients None."""
        ctx.set_materialize_grads(False)
        if self._constant:
            ctx.mark_non_differentiable(*[outputs[index] for index in self._constant])
        return tuple(outputs)

    def __call__(self, tensors: list[Tensor], constants: list[Tensor]) -> Any:
        """Run once, as an op of autograd's, and rebuild the function's result."""
        with engine.without_autocast():
            if self.differentiable:
                outputs = _Compiled.apply(self, *tensors, *constants)
            else:
                with torch.no_grad():
                    outputs = self.forward(laid_out(tensors + constants))[0]
        available = [*tensors, *outputs]
        return self.tree_spec.fill([available[source] for source in self.sources])


def _checked(runner: backends.Runner, checks: list[Any], inputs: list[Tensor]) -> Sequence[Tensor]:
    """Compiled code would drop the ops that only raise, so they run after it."""
    results = runner(inputs)
    for node, value in zip(checks, results[-len(checks) :], strict=True):
        node.target(value, *node.args[1:], **node.kwargs)
    return results[: -len(checks)]


def laid_out(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors as a program takes them."""
    return list(map(Tensor.contiguous, map(internals.written_out, tensors)))


def laid_out_grads(grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if grad is None else internals.written_out(grad).contiguous() for grad in grads]


def single_backward(
    backward: cotangents.Pullback, grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Run a compiled backward pass: once for each cotangent, if those are mapped."""

    def plain(own: Sequence[Tensor | None]) -> cotangents.Grads:
        if functorch.in_legacy_vmap():
            raise RuntimeError("Compiled code takes one level of is_grads_batched. Use vmap.")
        with engine.without_autocast():
            return backward(own)

    if torch.is_grad_enabled() or (
        functorch.transforms_active() and any(functorch.transforms()[1:])
    ):
        raise RuntimeError(
            "Compiled code has one plain backward pass: no create_graph=True. Take the inner "
            "gradient inside the compiled function, or do not compile."
        )
    return list(cotangents.one_by_one(plain, grads))


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = program.forward(laid_out(inputs))
        ctx.program, ctx.size = program, len(inputs)
        ctx.save_for_backward(*saved)
        return program.describe_outputs(ctx, outputs)

    @staticmethod
    @opaque
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        def backward(own: Sequence[Tensor | None]) -> list[Tensor | None]:
            found = dict(ctx.program.backward(ctx.saved_tensors, laid_out_grads(own)))
            return list(map(found.get, range(ctx.size)))

        return None, *single_backward(backward, grads)
