"""The user's Python in a backward pass: hooks, and Functions that fill `.grad` themselves.

A reversible or recomputed block calls `backward()` inside its backward pass. `autograd.grad` would
miss what that gives the weights, and it could run on into the `.grad` of the user's module.
"""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from diffparams._ops import protection
from diffparams._ops.mode import Rewrites, caller, innermost, is_called_by_us, rewrites
from diffparams._ops.protection import SET_GRAD, Protection
from diffparams._ops.watch import Arguments, Keywords, TorchFunction, Watch
from diffparams._torch import engine, functorch, graphs
from diffparams._utils import call_context
from diffparams._utils.numerics import added

Hook = Callable[..., Any]
Tensors = Tensor | Sequence[Tensor]

_running: contextvars.ContextVar[GradientPass | None] = contextvars.ContextVar(
    "diffparams.pass", default=None
)
_GET_GRAD = vars(Tensor.__base__)["grad"].__get__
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


class ParameterHooks(NamedTuple):
    """The hooks that the user has registered on one parameter of a module.

    Attributes:
        on_gradient: Those from `register_hook`, which get the gradient and may replace it.
        after_accumulation: Those from `register_post_accumulate_grad_hook`, which get the
            parameter and may change its `.grad`.
    """

    on_gradient: Sequence[Hook]
    after_accumulation: Sequence[Hook]


class _AdoptedHooks(NamedTuple):
    """What one pass has made of a parameter's hooks."""

    handles: list[RemovableHandle]
    after_accumulation: Sequence[Hook]
    protection: Protection

    def run_after_accumulation(self, param: Tensor) -> bool:
        """Run those hooks on `param`, and return whether they have written to any tensor."""
        written: list[Tensor] = []

        def note_writes(func: TorchFunction, args: Arguments, kwargs: Keywords) -> None:
            written.extend(protection.targets(func, args, kwargs))

        guard = Rewrites(passes=0, protection=self.protection)
        with torch.no_grad(), guard.applied(), Watch(before=note_writes):
            for hook in self.after_accumulation:
                hook(param)
        return bool(written)


class GradientPass:
    """Encloses one forward and one backward pass.

    Args:
        params: The variables that stand for the trainable parameters.
        inputs: Returns the caller's tensors, whose `.grad` must stay as it is.
        originals: The parameters of the user's module, for which `params` stand.

    Attributes:
        first_node: The number of its first autograd node.
        fault: Why the gradient cannot be differentiated again, if the backward pass has shown that.
        has_functions: Whether the graph has an `autograd.Function` of the user's.
        filled: The ids of the tensors whose `.grad` the user's code has filled.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        inputs: Callable[[], Sequence[Tensor]],
        originals: Sequence[weakref.ref[Tensor]],
    ) -> None:
        self.params = params
        self._originals = originals
        self._inputs = inputs
        self.first_node = engine.next_node_number()
        self.fault: str | None = None
        self.has_functions = False
        self.filled: set[int] = set()
        self._hooks: dict[int, _AdoptedHooks] = {}

    def __enter__(self) -> GradientPass:
        self._token = _running.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _running.reset(self._token)
        # An outer derivative also passes through the variables, and meets the hooks at the leaves.
        for key in list(self._hooks):
            self._drop_hooks(key)

    def adopt_hooks(self, variable: Tensor, hooks: ParameterHooks, protection: Protection) -> None:
        """Have the hooks of a parameter act on the variable that stands for it, in this pass."""
        # A tied parameter comes once for each of its names, and a loss may start again.
        self._drop_hooks(id(variable))
        self._hooks[id(variable)] = _AdoptedHooks(
            handles=[variable.register_hook(hook) for hook in hooks.on_gradient],
            after_accumulation=hooks.after_accumulation,
            protection=protection,
        )

    def _drop_hooks(self, key: int) -> None:
        if key in self._hooks:
            for handle in self._hooks.pop(key).handles:
                handle.remove()

    @property
    def has_hooks(self) -> bool:
        """Whether a hook must be given the whole gradient of some parameter."""
        return bool(self._hooks)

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
        if self._hooks:
            self._run_hooks_after_accumulation(grads)
        return grads

    def _run_hooks_after_accumulation(self, grads: list[Tensor | None]) -> None:
        """Lend each such hook its parameter's gradient as `.grad`, and take what it writes."""
        for index, param in enumerate(self.params):
            adopted = self._hooks.get(id(param))
            grad = grads[index]
            if adopted is None or not adopted.after_accumulation or grad is None:
                continue
            param.grad = grad.detach().clone()
            self.filled.add(id(param))
            if adopted.run_after_accumulation(param):
                grads[index] = param.grad
                self.fault = "A hook from register_post_accumulate_grad_hook changes .grad"
            param.grad = None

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

    def filled_variable_for(self, tensor: Tensor) -> Tensor | None:
        """Return the variable for an original parameter, if the loss has filled its `.grad`."""
        if not self.filled:
            return None
        for param, original in zip(self.params, self._originals, strict=False):
            if original() is tensor and tensor is not param and id(param) in self.filled:
                return param
        return None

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


def adopt_hooks(parameter: Tensor, hooks: ParameterHooks) -> None:
    """Give `hooks` to the running pass, if it differentiates by this parameter of a copy."""
    running = _running.get()
    mode = innermost()
    if running is not None and mode is not None and is_variable(parameter):
        running.adopt_hooks(parameter, hooks, mode.protection)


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


def _holder_of_grad(tensor: Tensor) -> Tensor:
    """Return the tensor whose `.grad` the code means. An optimiser knows only the originals."""
    running = _running.get()
    variable = None if running is None else running.filled_variable_for(tensor)
    if variable is None:
        return tensor
    if caller() != ("torch", "zero_grad"):
        raise RuntimeError(
            "After a backward pass, the loss or a hook uses .grad of your own module, as an "
            "optimiser's step() does. But the call runs on a copy of the module. Read .grad from "
            "the loss's or the hook's argument, and take the steps outside the call."
        )
    return variable


@rewrites(_GET_GRAD)
def _get_grad(mode: Rewrites, tensor: Tensor) -> Tensor | None:
    holder = _holder_of_grad(tensor)
    if id(holder) in mode.protection.trainable_ids and not holder.is_leaf:
        running = _running.get()
        if running is None or id(holder) not in running.filled:
            # Torch would warn that it is no leaf, although the module's parameter is one.
            return None
    return holder.grad


@rewrites(SET_GRAD)
def _set_grad(mode: Rewrites, tensor: Tensor, grad: Tensor | None) -> None:
    holder = _holder_of_grad(tensor)
    holder.grad = grad
    running = _running.get()
    if running is not None and grad is not None and is_variable(holder):
        running.filled.add(id(holder))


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
    if mode.batched and mode.passes and not is_called_by_us():
        # It would act on the inner gradient, and be missed by the outer one.
        raise RuntimeError("a tensor hook under a second derivative needs plain autograd.")
    return tensor.register_hook(watched(hook))
