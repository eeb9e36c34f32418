"""Run code around a module's calls, without a trace in its copies or its pickles.

Forward hooks would not do: they are copied and saved with the module, and after a
`KeyboardInterrupt` none of them runs to leave a mode that an earlier one entered.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from diffparams._torch import internals

Around = Callable[[Callable[[], Any], nn.Module, tuple[Any, ...], dict[str, Any]], Any]
"""`around(call, module, args, kwargs)` returns `call()`, or what is to take its place."""


class _Interceptor:
    """A module's call. It keeps neither the module nor the owners of `arounds` alive."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self.arounds: list[weakref.WeakMethod[Any]] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        call = functools.partial(internals.plain_call(module), *args, **kwargs)
        for reference in self.arounds:
            if (around := reference()) is not None:
                call = functools.partial(around, call, module, args, kwargs)
        return call()

    def __reduce__(self) -> tuple[Any, ...]:
        # Most modules leave this attribute out of their state. For the others it reads as unset.
        return type(None), ()


def check_watchable(root: nn.Module) -> None:
    """Compiled code does not call its submodules, and shows no intermediate tensor."""
    for path, module in root.named_modules():
        own = internals.call_override(module)
        compiled = own is not None and not isinstance(own, _Interceptor)
        if compiled or internals.is_compiled_wrapper(module):
            kind = "compiled with torch.compile"
        elif isinstance(module, torch.jit.ScriptModule):
            kind = "a TorchScript module"
        elif isinstance(module, nn.DataParallel):
            kind = "a DataParallel, which runs copies"
        else:
            continue
        raise TypeError(
            f"{repr(path) if path else 'The module'} is {kind}, so its tensors cannot be watched. "
            "Pass and call the plain module."
        )


def intercept(module: nn.Module, around: Around) -> Callable[[], None]:
    """Have the bound method `around` make each call of `module`; the result undoes that."""
    interceptor = internals.call_override(module)
    if not isinstance(interceptor, _Interceptor):
        internals.set_call_override(module, interceptor := _Interceptor(module))
    reference, owner = weakref.WeakMethod(around), weakref.ref(module)
    interceptor.arounds = [*interceptor.arounds, reference]

    def undo() -> None:
        interceptor.arounds = [other for other in interceptor.arounds if other is not reference]
        module = owner()
        if (
            module is not None
            and not interceptor.arounds
            and internals.call_override(module) is interceptor
        ):
            internals.set_call_override(module, None)

    return undo


def undo_all(undos: list[Callable[[], None]]) -> None:
    """Run what `intercept` returned."""
    for undo in undos:
        undo()
