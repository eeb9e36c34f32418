"""A traced function that runs on flat lists of tensors, forwards and backwards."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from diffparams._compile import backends, background, nodes
from diffparams._compile.backends import Runner
from diffparams._compile.build_request import BuildRequest
from diffparams._compile.partition import Partition
from diffparams._compile.tracing import Trace
from diffparams._model import cotangents
from diffparams._model.trees import TreeSpec
from diffparams._torch import cudnn, engine, functorch, internals
from diffparams._torch.dynamo import opaque
from diffparams._torch.engine import FunctionContext
from diffparams._torch.faking import TensorLayout
from diffparams._utils import call_context
from diffparams._utils.pytrees import PyTree


class BackwardRunner(NamedTuple):
    """A built backward graph, which gives the gradients of the inputs at `indices`, if any."""

    indices: list[int]
    runner: Runner | None


class KnownGradients(NamedTuple):
    """A function's result, and the gradients by some of its inputs, taken along with it."""

    result: PyTree
    inputs: list[Tensor]
    grads: list[Tensor]


class WholeRunner(NamedTuple):
    """A built graph that takes the inputs and one output's cotangent, of this `dtype`.

    It gives the outputs, and then the gradients of the inputs at `indices`.
    """

    indices: list[int]
    runner: Runner
    dtype: torch.dtype


@dataclasses.dataclass
class _Runners:
    """The graphs of a program that have been built so far.

    Attributes:
        in_background: Whether new graphs go to another process, while their ops run here.
        backward: By the outputs that have a cotangent.
        whole: By the one output that has a cotangent.
        pending: For each graph whose ops run meanwhile, the event that says that it is built.
    """

    in_background: bool
    forward: Runner | None = None
    backward: dict[tuple[bool, ...], BackwardRunner] = dataclasses.field(default_factory=dict)
    whole: dict[int, WholeRunner] = dataclasses.field(default_factory=dict)
    pending: list[threading.Event] = dataclasses.field(default_factory=list)


class Program:
    """The forward and backward graphs of a trace. Each is built when it is first run.

    Its inputs are the tensors of the function's arguments, and then the trace's constants.

    Args:
        name: What messages call the function.

    Attributes:
        tree_spec: The structure of the function's result.
        sources: For each tensor of that result, its index in `(*arguments, *outputs)`.
        output_count: How many tensors the forward graph returns before its residuals.
        differentiable: The indices of the outputs that require grad.
        saved_inputs: The indices of the inputs that the backward pass reads.
        node_count: How many nodes the trace has.
        ops: The ops among those.
    """

    def __init__(self, trace: Trace, name: str) -> None:
        self.tree_spec = trace.tree_spec
        self.sources = trace.sources
        self.output_count = trace.output_count
        self.differentiable = trace.differentiable
        self._name = name
        self._inputs_with_gradient = trace.inputs_with_gradient
        self._non_differentiable = sorted(set(range(self.output_count)) - set(self.differentiable))

        self._partition = Partition(
            trace.graph, output_count=self.output_count, cotangent_count=len(self.differentiable)
        )
        self.saved_inputs = self._partition.saved_inputs
        graph_nodes = trace.graph.graph.nodes
        self.node_count = len(graph_nodes)
        self.ops = frozenset(node.target for node in graph_nodes if node.op == "call_function")
        self._runners = _Runners(in_background=call_context.compiles_in_background())

    def __call__(self, tensors: list[Tensor], constants: list[Tensor]) -> PyTree:
        """Run once, as an op of autograd's, and return the function's result."""
        with engine.without_autocast():
            if self.differentiable:
                outputs = _RunProgram.apply(self, *tensors, *constants)
            else:
                with torch.no_grad():
                    outputs, _ = self.forward(laid_out(tensors + constants))
        return self.result(tensors, outputs)

    def result(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> PyTree:
        """Put the function's result together from its arguments' `tensors` and the `outputs`."""
        available = [*tensors, *outputs]
        return self.tree_spec.fill([available[source] for source in self.sources])

    def forward(self, inputs: list[Tensor]) -> tuple[Sequence[Tensor], list[Tensor]]:
        """Return the outputs and what `backward` needs. It may empty the `laid_out` inputs."""
        saved = [inputs[index] for index in self.saved_inputs]
        results = self.forward_runner(inputs)(inputs)
        saved += results[self.output_count :]
        return results[: self.output_count], saved

    def backward(
        self, saved: Sequence[Tensor], grads: Sequence[Tensor | None]
    ) -> Iterable[tuple[int, Tensor]]:
        """Return the inputs' gradients with their indices, from the outputs' `laid_out_grads`."""
        seeds = [grads[index] for index in self.differentiable]
        present = tuple([seed is not None for seed in seeds])
        inputs = [*saved, *[seed for seed in seeds if seed is not None]]
        built = self._runners.backward.get(present)
        if built is None:
            built = self._build_backward(present, inputs)
            self._runners.backward[present] = built
        if built.runner is None:
            return ()
        return zip(built.indices, built.runner(inputs), strict=True)

    def forward_runner(self, inputs: Sequence[Tensor]) -> Runner:
        """Return the runner from such inputs to the outputs and then the residuals."""
        if self._runners.forward is None:
            graph = self._partition.forward()
            runner = self._build(graph, inputs, result_count=self.output_count, is_backward=False)
            if self._partition.checks:
                runner = functools.partial(_run_and_check, runner, self._partition.checks)
            self._runners.forward = runner
        return self._runners.forward

    def whole_runner(self, output: int, inputs: Callable[[], list[Tensor]]) -> WholeRunner | None:
        """Return both passes as one graph, or None if `output` gives no input a gradient.

        Args:
            output: The index of the output to differentiate, which has one element.
            inputs: Returns such inputs as it will get, if it is yet to be built.
        """
        if output in self._runners.whole:
            return self._runners.whole[output]
        if output not in self.differentiable or self._partition.checks:
            return None
        whole = self._partition.whole([index == output for index in self.differentiable])
        indices = list(itertools.compress(self._inputs_with_gradient, whole.has_gradient))
        if not indices:
            return None
        dtype = self._partition.output_dtype(output)
        examples = inputs()
        examples.append(torch.ones(1, dtype=dtype, device=examples[0].device))
        result_count = self.output_count + len(indices)
        # As in any forward pass, the indices are yet to be checked.
        runner = self._build(whole.graph, examples, result_count=result_count, is_backward=False)
        self._runners.whole[output] = WholeRunner(indices=indices, runner=runner, dtype=dtype)
        return self._runners.whole[output]

    def known_forward(self) -> Runner | None:
        """Return what `forward_runner` has built, if it has been called."""
        return self._runners.forward

    def known_backward(self, grads: Sequence[Tensor | None]) -> BackwardRunner:
        """Return what `backward` has built for gradients of these outputs; no runner if nothing."""
        present = tuple([grads[index] is not None for index in self.differentiable])
        return self._runners.backward.get(present, _NOT_BUILT)

    def describe_outputs(
        self, ctx: FunctionContext, outputs: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Tell autograd which outputs have no gradient, and to leave absent gradients None."""
        ctx.set_materialize_grads(False)
        if self._non_differentiable:
            ctx.mark_non_differentiable(*[outputs[index] for index in self._non_differentiable])
        return tuple(outputs)

    def traced_results(self, tensors: list[Tensor], constants: list[Tensor]) -> list[Tensor] | None:
        """Return the result's tensors by the traced ops, or None if those draw random numbers."""
        graph = self._partition.forward()
        if any(map(nodes.is_random, graph.graph.nodes)):
            return None
        with torch.no_grad(), engine.without_autocast():
            available = [*tensors, *graph.forward(*laid_out(tensors + constants))]
        return [available[source] for source in self.sources]

    def with_tree_spec(self, tree_spec: TreeSpec) -> Program:
        """Return a program that shares all else with this one, its future runners too."""
        # Each call may need one, and `copy.copy` takes ten times as long.
        program = object.__new__(Program)
        vars(program).update(vars(self))
        program.tree_spec = tree_spec
        return program

    def refreshed(self) -> Program:
        """Return this program, or a new one once a background build is done or is not wanted.

        A program's runners never change: each backward graph is built for the residuals' strides.
        """
        in_background = call_context.compiles_in_background()
        pending = self._runners.pending
        if not pending:
            self._runners.in_background = in_background
            return self
        if in_background and not any(event.is_set() for event in pending):
            return self
        program = self.with_tree_spec(self.tree_spec)
        program._runners = _Runners(in_background=in_background)
        return program

    def _build_backward(self, present: Sequence[bool], inputs: list[Tensor]) -> BackwardRunner:
        backward = self._partition.backward(present)
        indices = list(itertools.compress(self._inputs_with_gradient, backward.has_gradient))
        if not indices:
            return BackwardRunner(indices=[], runner=None)
        runner = self._build(backward.graph, inputs, result_count=len(indices), is_backward=True)
        return BackwardRunner(indices=indices, runner=runner)

    def _build(
        self,
        graph: fx.GraphModule,
        inputs: Sequence[Tensor],
        *,
        result_count: int,
        is_backward: bool,
    ) -> Runner:
        name = self._name
        if is_backward:
            name = f"the backward pass of {name}"
        request = BuildRequest(
            graph=graph,
            code=graph.code,
            inputs=tuple(map(TensorLayout.of, inputs)),
            result_count=result_count,
            is_backward=is_backward,
            name=name,
        )
        if self._runners.in_background and not backends.is_at_hand(request):
            built = background.submit(request)
            if not built.is_set():
                self._runners.pending.append(built)
                return backends.interpreter(graph)
        return backends.build(request)


_NOT_BUILT = BackwardRunner(indices=[], runner=None)


def _run_and_check(runner: Runner, checks: list[fx.Node], inputs: list[Tensor]) -> Sequence[Tensor]:
    """Run a forward graph and then the ops that only raise, which compiled code would drop."""
    results = runner(inputs)
    first_checked = len(results) - len(checks)
    for check, value in zip(checks, results[first_checked:], strict=True):
        assert callable(check.target)
        check.target(value, *check.args[1:], **check.kwargs)
    return results[:first_checked]


def laid_out(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors as a program takes them: contiguous, and with their values in memory."""
    return list(map(Tensor.contiguous, map(internals.written_out, tensors)))


def laid_out_grads(grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Return the gradients `laid_out`, with the absent ones left None."""
    return [None if grad is None else internals.written_out(grad).contiguous() for grad in grads]


def single_backward(
    backward: cotangents.Pullback, grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Run a compiled backward pass on `grads`: once for each cotangent, if those are mapped."""
    is_nested = functorch.transforms_active() and any(functorch.transforms()[1:])
    if torch.is_grad_enabled() or is_nested:
        raise RuntimeError(
            "Compiled code has one plain backward pass: no create_graph=True. Take the inner "
            "gradient inside the compiled function, or do not compile."
        )

    def on_plain_tensors(seeds: Sequence[Tensor | None]) -> cotangents.Grads:
        if functorch.in_legacy_vmap():
            raise RuntimeError("Compiled code takes one level of is_grads_batched. Use vmap.")
        with engine.without_autocast():
            return backward(seeds)

    return list(cotangents.one_by_one(on_plain_tensors, grads))


class _RunProgram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionContext, program: Program, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = program.forward(laid_out(inputs))
        ctx.program = program
        ctx.input_count = len(inputs)
        ctx.save_for_backward(*saved)
        return program.describe_outputs(ctx, outputs)

    @staticmethod
    @opaque
    def backward(ctx: FunctionContext, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        def pull_back(seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
            by_index = dict(ctx.program.backward(ctx.saved_tensors, laid_out_grads(seeds)))
            return list(map(by_index.get, range(ctx.input_count)))

        input_grads = single_backward(pull_back, grads)
        cudnn.guard_unreached_inputs(ctx, input_grads)
        return None, *input_grads
