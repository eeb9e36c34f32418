"""The user's Python in a backward pass: hooks, and Functions that fill `.grad` themselves.

A reversible or recomputed block calls `backward()` inside its backward pass. `autograd.grad` would
miss what that gives the weights, and it could run on into the `.grad` of the user's module.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.overrides import TorchFunctionMode

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._ops.protection import SET_GRAD
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import engine, functorch, graphs
from diffparams._utils import call_context
from diffparams._utils.numerics import added

Hook = Callable[..., Any]
Tensors = Tensor | Sequence[Tensor]

_running: contextvars.ContextVar[GradientPass | None] = contextvars.ContextVar(
    "diffparams.pass", default=None
)
_BACKWARD_CALLS = (Tensor.backward, torch.autograd.backward)
_GRAPH_CUTS = {
    Tensor.detach,
    torch.detach,
    vars(Tensor.__base__)["data"].__get__,
    Tensor.item,
    Tensor.tolist,
    Tensor.numpy,
    Tensor.__float__,
    torch.autograd.grad,
    engine.SET_GRAD_ENABLED,
}
"""The calls by which a value can leave autograd's graph."""


class GradientPass:
    """Encloses one forward and one backward pass.

    Args:
        params: The variables that stand for the trainable parameters.
        inputs: Returns the caller's tensors, whose `.grad` must stay as it is.

    Attributes:
        first_node: The number of its first autograd node.
        fault: Why the gradient cannot be differentiated again, if the backward pass has shown that.
        has_functions: Whether the graph has an `autograd.Function` of the user's.
        filled: The ids of the tensors whose `.grad` the user's code has filled.
    """

    def __init__(self, params: Sequence[Tensor], inputs: Callable[[], Sequence[Tensor]]) -> None:
        self.params = params
        self._inputs = inputs
        self.first_node = engine.next_node_number()
        self.fault: str | None = None
        self.has_functions = False
        self.filled: set[int] = set()

    def __enter__(self) -> GradientPass:
        self._token = _running.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _running.reset(self._token)

    def gradients(
        self,
        value: Tensor,
        targets: Sequence[Tensor | GradientEdge],
        *,
        retain_graph: bool,
        create_graph: bool = False,
    ) -> list[Tensor | None]:
        """Return the gradients of `value` by `targets`, which start with the parameters.

        What the user's code has put into a parameter's `.grad` is added to its gradient.
        """
        inputs: list[Any] = list(targets)
        handles = []
        for node in self._function_nodes(value):
            # A Function must run even if none of its inputs leads to a parameter.
            inputs += [GradientEdge(parent, at) for parent, at in node.next_functions if parent]
            handles.append(node.register_prehook(_redirect_during_node))
        try:
            every_grad = torch.autograd.grad(
                value,
                inputs,
                retain_graph=retain_graph,
                create_graph=create_graph,
                allow_unused=True,
            )
        finally:
            for handle in handles:
                handle.remove()

        grads: list[Tensor | None] = list(every_grad[: len(targets)])
        if self.filled:
            self._add_filled(grads)
        return grads

    def _function_nodes(self, value: Tensor) -> list[Node]:
        if not self.has_functions:
            return []
        nodes = graphs.nodes([value], since=self.first_node)
        return [node for node in nodes if engine.custom_function_of(node)]

    def _add_filled(self, grads: list[Tensor | None]) -> None:
        for index, param in enumerate(self.params):
            if id(param) in self.filled:
                grads[index] = added(grads[index], param.grad)
                param.grad = None
                self.fault = "The loss or a backward pass in it fills .grad itself"

    def backward(
        self,
        roots: Tensors,
        seeds: Tensors | None,
        *,
        retain_graph: bool | None,
        create_graph: bool,
    ) -> None:
        """Act as `backward()` does, but stop at the parameters and spare the caller's tensors."""
        roots = [roots] if isinstance(roots, Tensor) else list(roots)
        variables = [*self.params, *self._local_leaves(roots)]
        grads = torch.autograd.grad(
            roots,
            [get_gradient_edge(variable) for variable in variables],
            seeds,
            retain_graph=retain_graph,
            create_graph=create_graph,
            allow_unused=True,
        )
        for variable, grad in zip(variables, grads, strict=True):
            if grad is None:
                continue
            earlier = None
            # Torch warns if the empty `.grad` of a tensor that is no leaf is read.
            if variable.is_leaf or id(variable) in self.filled:
                earlier = variable.grad
            variable.grad = added(earlier, grad.clone())
            self.filled.add(id(variable))

    def _local_leaves(self, roots: Sequence[Tensor]) -> list[Tensor]:
        """Return the leaves behind `roots` that the user's code has made during this pass."""
        input_ids = set(map(id, self._inputs()))
        nodes = graphs.nodes(roots, since=self.first_node)
        leaves = [node.variable for node in nodes if not node.next_functions]
        return [
            leaf
            for leaf in leaves
            if not isinstance(leaf, nn.Parameter) and id(leaf) not in input_ids
        ]


def is_variable(tensor: Tensor) -> bool:
    """Return whether the running pass differentiates by `tensor`."""
    running = _running.get()
    return running is not None and any(tensor is param for param in running.params)


def expect_functions() -> None:
    """Tell the running pass that its graph has a Function of the user's."""
    running = _running.get()
    if running is not None and not functorch.transforms_active():
        running.has_functions = True


def _redirected(
    roots: Tensors,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
    grad_tensors: Tensors | None = None,
    grad_variables: object = None,
) -> object:
    """Hand a call of `Tensor.backward` or `torch.autograd.backward` to the running pass."""
    running = _running.get()
    if running is None or inputs or functorch.transforms_active():
        return NotImplemented
    if call_context.is_tracing():
        raise RuntimeError("it uses backward() or .grad; keep those outside compiled code.")
    seeds = grad_tensors if gradient is None else gradient
    running.backward(roots, seeds, retain_graph=retain_graph, create_graph=create_graph)
    return None


@rewrites(*_BACKWARD_CALLS)
def _backward_in_the_loss(mode: Rewrites, *args: Any, **kwargs: Any) -> object:
    if not mode.has_model:
        return NotImplemented
    return _redirected(*args, **kwargs)


class _RedirectBackward(TorchFunctionMode):
    """Applies that rule in a Function's backward pass or in a hook, where `Rewrites` has ended.

    Attributes:
        has_cut_graph: Whether a value has left the graph.
    """

    has_cut_graph = False

    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in _GRAPH_CUTS:
            self.has_cut_graph = True
        if func in _BACKWARD_CALLS and _redirected(*args, **kwargs) is not NotImplemented:
            return None
        running = _running.get()
        if func == SET_GRAD and running is not None:
            running.filled.add(id(args[0]))
        return func(*args, **kwargs)


def _redirect_during_node(_grads: object) -> None:
    # The engine restores the thread's modes when the node is done.
    _RedirectBackward().__enter__()


def watched(hook: Hook) -> Hook:
    """Wrap a backward hook, to learn if it replaces a gradient by one with an incomplete graph."""

    def watched_hook(*args: object) -> object:
        running = _running.get()
        if running is None:
            return hook(*args)
        with _RedirectBackward() as mode:
            result = hook(*args)
        replaces_gradient = result is not None and not any(result is arg for arg in args)
        if replaces_gradient and mode.has_cut_graph:
            name = getattr(hook, "__name__", type(hook).__name__)
            running.fault = f"The backward hook {name} computes its result outside autograd"
        return result

    return watched_hook


@rewrites(Tensor.register_hook)
def _register_hook(mode: Rewrites, tensor: Tensor, hook: Hook) -> object:
    if not mode.has_model:
        return NotImplemented
    if mode.batched and mode.passes:
        # It would act on the inner gradient, and be missed by the outer one.
        raise RuntimeError("a tensor hook under a second derivative needs plain autograd.")
    return tensor.register_hook(watched(hook))
