"""The user's own Python in a backward pass: hooks, and Functions that fill `.grad` themselves.

A reversible or recomputed block calls `backward()` inside its backward pass. `autograd.grad` would
miss what that gives the weights, and it could run on into the `.grad` of the user's module.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from diffparams._ops.mode import Rewrites, rewrites
from diffparams._ops.protection import SET_GRAD
from diffparams._torch import engine, functorch, graphs
from diffparams._utils import scope
from diffparams._utils.numerics import added

_running: contextvars.ContextVar[Pass | None] = contextvars.ContextVar(
    "diffparams.pass", default=None
)
_CUTS = {
    *(Tensor.detach, torch.detach, Tensor.data.__get__, Tensor.item, Tensor.tolist, Tensor.numpy),  # type: ignore[attr-defined]
    *(Tensor.__float__, torch.autograd.grad, engine.SET_GRAD_ENABLED),
}


class Pass:
    """Encloses one forward and one backward pass on the variables `params`.

    Attributes:
        start: The number of its first autograd node.
        fault: Why the gradient cannot be differentiated again, if the backward pass has shown that.
    """

    def __init__(self, params: Sequence[Tensor], inputs: Callable[[], Sequence[Tensor]]) -> None:
        self._params, self._inputs = params, inputs
        self.start = engine.next_node_number()
        self.fault: str | None = None
        self.has_functions = False
        self.filled: set[int] = set()

    def __enter__(self) -> Pass:
        self._token = _running.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _running.reset(self._token)

    def gradients(self, value: Tensor, targets: list[Any], **options: Any) -> Sequence[Any]:
        """`autograd.grad`, plus what was put into the `.grad` of the parameters, which lead."""
        edges, handles = [], []
        for node in graphs.nodes([value], since=self.start) if self.has_functions else ():
            if engine.custom_function_of(node):
                # A Function must run even if none of its inputs leads to a parameter.
                edges += [GradientEdge(*edge) for edge in node.next_functions if edge[0]]
                handles.append(node.register_prehook(_watch_the_node))
        try:
            found = torch.autograd.grad(value, targets + edges, allow_unused=True, **options)
        finally:
            for handle in handles:
                handle.remove()
        grads: list[Any] = list(found)
        for index, param in enumerate(self._params if self.filled else ()):
            if id(param) in self.filled:
                grads[index], param.grad = added(grads[index], param.grad), None
                self.fault = "The loss or a backward pass in it fills .grad itself"
        return grads[: len(targets)]

    def backward(self, roots: Any, seeds: Any, retain: Any, create: bool) -> None:
        """`backward()`, which stops at the parameters and spares the caller's tensors."""
        roots = [roots] if isinstance(roots, Tensor) else list(roots)
        foreign = set(map(id, self._inputs()))
        near = graphs.nodes(roots, since=self.start)
        leaves = (node.variable for node in near if not node.next_functions)
        local = [t for t in leaves if not isinstance(t, nn.Parameter) and id(t) not in foreign]
        variables = [*self._params, *local]
        edges = list(map(get_gradient_edge, variables))
        grads = torch.autograd.grad(roots, edges, seeds, retain, create, allow_unused=True)
        for variable, grad in zip(variables, grads, strict=True):
            if grad is not None:
                has_one = variable.is_leaf or id(variable) in self.filled
                variable.grad = added(variable.grad if has_one else None, grad.clone())
                self.filled.add(id(variable))


def expect_functions() -> None:
    """Tell the running pass that its graph has a Function of the user's."""
    if (running := _running.get()) is not None and not functorch.transforms_active():
        running.has_functions = True


def _watch_the_node(_: Any) -> None:
    # The engine restores the thread's modes when the node is done.
    _Watching().__enter__()


def _redirected(
    roots: Any,
    gradient: Any = None,
    retain_graph: Any = None,
    create_graph: bool = False,
    inputs: Any = None,
    grad_tensors: Any = None,
    grad_variables: Any = None,
) -> Any:
    running = _running.get()
    if running is None or inputs or functorch.transforms_active():
        return NotImplemented
    if scope.tracing():
        raise RuntimeError("it uses backward() or .grad; keep those outside compiled code.")
    seeds = grad_tensors if gradient is None else gradient
    return running.backward(roots, seeds, retain_graph, create_graph)


@rewrites(Tensor.backward, torch.autograd.backward)
def _in_the_loss(mode: Rewrites, *args: Any, **kwargs: Any) -> Any:
    return _redirected(*args, **kwargs) if mode.has_model else NotImplemented


class _Watching(TorchFunctionMode):
    """Over a Function's backward pass or a hook."""

    cut = False
    """Whether a value has left the graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.cut |= func in _CUTS
        if func in (Tensor.backward, torch.autograd.backward):
            if _redirected(*args, **kwargs) is None:
                return None
        elif func == SET_GRAD and (running := _running.get()) is not None:
            running.filled.add(id(args[0]))
        return func(*args, **kwargs)


def watched(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A backward hook that reports if it replaces a gradient by one with an incomplete graph."""

    def run(*args: Any) -> Any:
        if (running := _running.get()) is None:
            return hook(*args)
        with _Watching() as mode:
            result = hook(*args)
        if mode.cut and result is not None and not any(result is arg for arg in args):
            name = getattr(hook, "__name__", type(hook).__name__)
            running.fault = f"The backward hook {name} computes its result outside autograd"
        return result

    return run


@rewrites(Tensor.register_hook)
def _tensor_hook(mode: Rewrites, tensor: Tensor, hook: Any) -> Any:
    """Under `vmap` it would act on the inner gradient, and be missed by the outer one."""
    if mode.batched and mode.has_model and mode.passes:
        raise RuntimeError("a tensor hook under a second derivative needs plain autograd.")
    return tensor.register_hook(watched(hook)) if mode.has_model else NotImplemented
