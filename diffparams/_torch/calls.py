"""Calls that no function mode sees: of an `autograd.Function`, and of a scripted function."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, Function
from torch.autograd.graph import Node

from diffparams._torch import engine, overrides
from diffparams._torch.overrides import overriding

ScriptHandler = Callable[[object, Callable[..., object], tuple[Any, ...], dict[str, Any]], object]
"""`handler(scripted function, torch's own way to run it, args, kwargs) -> result`."""


_function_watchers: list[Callable[[type[Function], Node], Callable[..., None] | None]] = []


def watch_functions(started: Callable[[type[Function], Node], Callable[..., None] | None]) -> None:
    """Have `FUNCTION_WATCH` call `started(function, node)` when `apply` reaches plain autograd.

    If that returns a function, it gets the arguments just before `forward` does. From torch 2.14
    on `apply` is native, and an alias of it cannot be replaced. Every release makes the node first.
    """
    _function_watchers.append(started)


def _init_node(node: Node) -> None:
    function = engine.custom_function_of(node)
    if overriding.depth == 0 or not issubclass(function, Function):
        return
    for started in _function_watchers:
        on_arguments = started(function, node)
        if on_arguments is not None:
            _before_forward(function, node, on_arguments)


FUNCTION_WATCH = overrides.Patch(
    lambda patch: patch.replace(BackwardCFunction, "__init__", _init_node)
)
"""It is apart from the usual patch, because Python visits every Function to install it."""


def _before_forward(
    function: type[Function], node: Node, on_arguments: Callable[..., None]
) -> None:
    """Pass the arguments of this thread's next call of `function.forward` to `on_arguments`.

    The class has its own `forward` back before any of the user's code runs.
    """
    defined_here = vars(function).get("forward")
    forward = function.forward
    waiting_threads = {threading.get_ident()}

    @functools.wraps(forward)
    def forward_once(*args: object, **kwargs: object) -> object:
        if threading.get_ident() in waiting_threads:
            waiting_threads.clear()
            if defined_here is None:
                delattr(function, "forward")
            else:
                type.__setattr__(function, "forward", defined_here)
            takes_context = bool(args) and args[0] is node
            on_arguments(args[1:] if takes_context else args, kwargs)
        return forward(*args, **kwargs)

    type.__setattr__(function, "forward", staticmethod(forward_once))


def handle_scripts(handler: ScriptHandler) -> None:
    """Pass each call of a function from `torch.jit` to `handler`, while a verb runs."""
    original = vars(torch.jit.ScriptFunction)["__call__"]

    def call(self: object, /, *args: object, **kwargs: object) -> object:
        if overriding.depth > 0:
            return handler(self, original.__get__(self), args, kwargs)
        return original.__get__(self)(*args, **kwargs)

    overrides.replace_during_calls(torch.jit.ScriptFunction, "__call__", call)


def source_of(scripted: object) -> Callable[..., Any] | None:
    """Return the Python function that was scripted or traced; a loaded one has none."""
    return vars(scripted).get("_torchdynamo_inline")


def operator_name(function: object) -> tuple[str, str] | None:
    """Return the namespace and the name of anything in `torch.ops`, without its overload."""
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    if isinstance(function, torch._ops.OpOverloadPacket):
        namespace, _, name = function._qualified_op_name.partition("::")
        return namespace, name
    if isinstance(function, torch._ops.HigherOrderOperator):
        return "higher_order", function.name()
    return None
