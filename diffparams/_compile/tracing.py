"""Record a function and its backward pass as one functional graph of ATen ops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from diffparams._compile import gates, nodes, refusals, strides
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.gradient import uncached_autocast
from diffparams._model.inspection import FunctionTrial
from diffparams._model.inspection.aliases import Aliases
from diffparams._model.trees import TreeSpec
from diffparams._ops import Rewrites
from diffparams._torch import engine, faking, graphs
from diffparams._utils.call_context import CallContext
from diffparams._utils.fallbacks import Unsupported, raise_interruption
from diffparams._utils.pytrees import PyTree
from diffparams._utils.recording import Recording


class Trace(NamedTuple):
    """A graph from `(*inputs, *constants, *cotangents)` to `(*outputs, *gradients)`.

    Attributes:
        constants: The real tensors that the function used without getting them as arguments.
        tree_spec: The structure of the function's result.
        sources: For each tensor of that result, its index in `(*inputs, *outputs)`.
        output_count: How many outputs the graph has.
        differentiable: The indices of the outputs that have a cotangent.
        inputs_with_gradient: The indices of the inputs that have a gradient.
        reads_layout: Whether it holds only for inputs that are contiguous and no slices.
    """

    graph: fx.GraphModule
    constants: list[Tensor]
    tree_spec: TreeSpec
    sources: list[int]
    output_count: int
    differentiable: list[int]
    inputs_with_gradient: list[int]
    reads_layout: bool


def trace(
    fn: Callable[..., PyTree],
    tensors: Sequence[Tensor],
    tree_spec: TreeSpec,
    trial: FunctionTrial,
    name: str,
) -> Trace:
    """Trace `fn(*tree_spec.fill(tensors))`, which has passed its `trial`, without running a kernel.

    Raises:
        Unsupported: If a graph cannot stand for the function.
        RuntimeError: If it closes over a tensor that needs a gradient. That error calls it `name`.
    """
    joint = _JointFunction(fn, tree_spec)
    with trial.tracing() as recording, _failing_as_unsupported():
        graph = joint.record(tensors, recording)
    if joint.captures_gradient:
        raise checks.capture_error(name, "compiled code")
    # Our Functions take None for zeros, but a user's may tell the two apart.
    if joint.may_pass_none and "set_materialize_grads" in recording.names():
        raise Unsupported(
            "an autograd.Function with set_materialize_grads(False) gets None for the outputs "
            "that have no gradient, and a graph cannot know which those will be."
        )

    with _failing_as_unsupported():
        constants = _lift_inputs(graph, joint.cotangent_nodes)
        refusals.check_plain_tensors(constants)
        graph = _functionalized(graph, [*tensors, *constants, *joint.cotangents])
    return Trace(
        graph=graph,
        constants=constants,
        tree_spec=joint.result_spec,
        sources=joint.sources,
        output_count=joint.output_count,
        differentiable=joint.differentiable,
        inputs_with_gradient=joint.inputs_with_gradient,
        reads_layout=joint.reads_layout,
    )


class _JointFunction:
    """Runs a function and then its backward pass on stand-ins, and notes what a `Trace` needs.

    Attributes:
        cotangent_nodes: The nodes that made the cotangents, whose shapes were not known earlier.
        captures_gradient: Whether an output depends on a real tensor that requires grad.
        may_pass_none: As in `gates.GatedPass`.
    """

    result_spec: TreeSpec
    sources: list[int]
    output_count: int
    differentiable: list[int]
    reads_layout: bool

    def __init__(self, fn: Callable[..., PyTree], tree_spec: TreeSpec) -> None:
        self._fn = fn
        self._tree_spec = tree_spec
        self._keeps_graph = torch.is_grad_enabled()
        self.cotangents: list[Tensor] = []
        self.cotangent_nodes: list[fx.Node] = []
        self.inputs_with_gradient: list[int] = []
        self.captures_gradient = False
        self.may_pass_none = False

    def record(self, tensors: Sequence[Tensor], recording: Recording) -> fx.GraphModule:
        """Return the graph on stand-ins for `tensors`, and note in `recording` which code ran."""
        fakes = faking.stand_ins(tensors)
        for fake, tensor in zip(fakes, tensors, strict=True):
            fake.requires_grad_(self._keeps_graph and tensor.requires_grad)

        def joint(*inputs: Tensor) -> list[Tensor]:
            with recording.on():
                outputs = self._forward(inputs)
                differentiable = [outputs[index] for index in self.differentiable]
                return outputs + self._backward(differentiable, inputs)

        with (
            CallContext(differentiable=True, tracing=True),
            uncached_autocast(),
            torch.autograd.set_multithreading_enabled(False),
            # It would look for NaNs in the stand-ins.
            torch.autograd.set_detect_anomaly(False),
        ):
            return faking.record_graph(joint, fakes)

    def _forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the distinct tensors of the function's result that are not among its inputs."""
        rewrites = Rewrites(passes=1 if self._keeps_graph else 0)
        with refusals.refusing_value_reads(), Aliases() as aliases, rewrites.applied():
            result = self._fn(*self._tree_spec.fill(inputs))
        returned, self.result_spec = trees.split(result)

        aliases.read(returned)
        if aliases.fallback_reason is not None:
            raise Unsupported(aliases.fallback_reason)
        self.reads_layout = aliases.reads_layout
        refusals.check_unwritten(inputs)
        refusals.check_result(returned, self.result_spec)

        distinct = {id(tensor): tensor for tensor in (*inputs, *returned)}
        index_of = {key: index for index, key in enumerate(distinct)}
        self.sources = [index_of[id(tensor)] for tensor in returned]
        outputs = list(distinct.values())[len(inputs) :]
        self.output_count = len(outputs)
        self.differentiable = [
            index
            for index, output in enumerate(outputs)
            if self._keeps_graph and output.requires_grad
        ]
        return outputs

    def _backward(self, outputs: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the gradients of those `inputs` that the differentiable `outputs` reach."""
        if not all(map(faking.is_fake, graphs.leaves(outputs))):
            self.captures_gradient = True
            return []
        for output in outputs:
            cotangent = torch.empty(output.shape, dtype=output.dtype, device=output.device)
            self.cotangents.append(cotangent)
            self.cotangent_nodes.append(faking.node_of(cotangent))

        variables = {index: tensor for index, tensor in enumerate(inputs) if tensor.requires_grad}
        if not outputs or not variables:
            return []
        with engine.without_autocast(), refusals.refusing_value_reads():
            backward = gates.trace_backward(outputs, list(variables.values()), self.cotangents)
        self.may_pass_none = backward.may_pass_none

        gradients = []
        for index, grad in zip(variables, backward.grads, strict=True):
            if grad is not None:
                self.inputs_with_gradient.append(index)
                gradients.append(grad)
        return gradients


@contextlib.contextmanager
def _failing_as_unsupported() -> Iterator[None]:
    """Take any error for a limit of tracing. If the fault is the user's, it recurs uncompiled."""
    try:
        yield
    except Exception as error:
        raise_interruption(error)
        raise Unsupported(error) from error


def _lift_inputs(module: fx.GraphModule, cotangents: list[fx.Node]) -> list[Tensor]:
    """Turn the graph's real tensors, which it returns, and then the `cotangents` into inputs."""
    graph = module.graph
    constants: dict[int, Tensor] = {}
    placeholders: dict[int, fx.Node] = {}
    replacements: dict[fx.Node, fx.Node] = {}
    attributes = [node for node in graph.nodes if node.op == "get_attr"]
    first_op = next(node for node in graph.nodes if node.op != "placeholder")

    with graph.inserting_before(first_op):
        for node in attributes:
            value = getattr(module, node.target)
            if not isinstance(value, Tensor) or faking.is_fake(value):
                raise Unsupported(f"it uses a {type(value).__name__} that a graph cannot hold.")
            if id(value) not in constants:
                placeholders[id(value)] = graph.placeholder(f"constant_{len(constants)}")
                constants[id(value)] = value
            replacements[node] = placeholders[id(value)]
        for index, node in enumerate(cotangents):
            replacements[node] = graph.placeholder(f"cotangent_{index}")

    for node, placeholder in replacements.items():
        node.replace_all_uses_with(placeholder)
        graph.erase_node(node)
    module.recompile()
    return list(constants.values())


def _functionalized(module: fx.GraphModule, inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Return the same graph without in-place ops and without `as_strided`."""
    with torch.no_grad(), engine.without_autocast():
        result = faking.record_graph(torch.func.functionalize(module), faking.stand_ins(inputs))
        if strides.replace_strided(result):
            result = faking.record_graph(nodes.views_to_reshapes(result), faking.stand_ins(inputs))
    # Only a write to an input is left, as a copy at the end.
    if result.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        raise Unsupported(refusals.WRITES)
    return result
