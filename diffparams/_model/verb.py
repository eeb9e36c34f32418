"""`@verb`: what every public function does before its own body runs."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch

from diffparams._model import trees
from diffparams._model.model import Model, pin_frozen
from diffparams._torch import engine
from diffparams._torch.dynamo import opaque
from diffparams._utils import call_context
from diffparams._utils.cells.shown import Shown
from diffparams._utils.pytrees import PyTree

Params = ParamSpec("Params")
Result = TypeVar("Result")


def verb(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Decorate a public function that takes gradients.

    - `torch.compile` does not look into the call.
    - The call runs in a `CallContext`, which warns of each fallback once, at the end.
    - `compile="background"` is noted in that context, and the function receives `compile=True`.
    - Under `torch.inference_mode()`, the function runs as it does under `torch.no_grad()`.
    - An enclosing `torch.utils.checkpoint` does not discard what the call saves. Each inner
      gradient would otherwise run that whole block again, in the middle of the call.
    """
    return _decorate(function, takes_gradients=True)


def forward_verb(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Decorate a public function as `verb` does, but leave inference mode and checkpoints on."""
    return _decorate(function, takes_gradients=False)


def _decorate(
    function: Callable[Params, Result], *, takes_gradients: bool
) -> Callable[Params, Result]:
    signature = inspect.signature(function)

    @opaque
    @functools.wraps(function)
    def call_verb(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        background = kwargs.get("compile") == "background"
        if background:
            kwargs["compile"] = True
        saving = engine.without_checkpointing() if takes_gradients else contextlib.nullcontext()
        with call_context.CallContext(background=background), saving:
            if takes_gradients and torch.is_inference_mode_enabled():
                call = signature.bind(*args, **kwargs)
                with outside_inference_mode(call):
                    result = function(*call.args, **call.kwargs)
            else:
                result = function(*args, **kwargs)
        _pin_models(result)
        return result

    return call_verb


def _pin_models(result: object) -> None:
    """Have the Models in a new record raise once the module has changed their frozen weights."""
    if not isinstance(result, Shown) or isinstance(result, Model):
        return
    for name, value in vars(result).items():
        if isinstance(value, Model):
            vars(result)[name] = pin_frozen(value)
        else:
            _pin_models(value)


@contextlib.contextmanager
def outside_inference_mode(call: inspect.BoundArguments) -> Iterator[None]:
    """Switch from inference mode to `no_grad`, and give `call` arguments that autograd may save."""
    with torch.inference_mode(False), torch.no_grad():
        for name, value in call.arguments.items():
            # The result must go into the caller's own `out`, and not into a copy.
            if name != "out":
                call.arguments[name] = without_inference_tensors(value, as_models=name == "model")
        yield


@functools.singledispatch
def without_inference_tensors(tree: PyTree, *, as_models: bool = False) -> PyTree:
    """Return `tree` with copies of its inference tensors, which autograd may not save.

    A container that is not a pytree registers its own version.

    Args:
        tree: An argument of a verb.
        as_models: Whether a module that holds such a tensor comes back as a `Model`.
    """
    tensors, tree_spec = trees.split(tree, as_models=as_models, keep_factors=True)
    if not any(tensor.is_inference() for tensor in tensors):
        return tree
    copies = [tensor.clone() if tensor.is_inference() else tensor for tensor in tensors]
    return tree_spec.fill(copies)
