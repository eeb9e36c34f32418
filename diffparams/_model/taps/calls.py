"""Run code around a module's calls, without a trace in its copies or its pickles.

Forward hooks would not do: they are copied and saved with the module, and after a
`KeyboardInterrupt` none of them runs to leave a mode that an earlier one entered.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

import torch
from torch import nn

from diffparams._torch import internals
from diffparams._utils.pytrees import PyTree

Around = Callable[[Callable[[], PyTree], nn.Module, tuple[PyTree, ...], dict[str, PyTree]], PyTree]
"""`around(call, module, args, kwargs)` returns `call()`, or what is to take its place."""


class _Interceptor:
    """Stands in for a module's call, and passes it through each of `arounds`.

    It keeps neither the module nor the objects whose methods those are alive.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self.arounds: list[weakref.WeakMethod[Around]] = []

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        module = self._module()
        assert module is not None
        call = functools.partial(internals.plain_call(module), *args, **kwargs)
        for reference in self.arounds:
            around = reference()
            if around is not None:
                call = functools.partial(around, call, module, args, kwargs)
        return call()

    def __reduce__(self) -> tuple[object, ...]:
        # Most modules leave this attribute out of their state. For the others it reads as unset.
        return type(None), ()


def check_watchable(root: nn.Module) -> None:
    """Refuse a module tree that has a part whose submodules are not called from Python."""
    for path, module in root.named_modules():
        override = internals.call_override(module)
        compiled_in_place = override is not None and not isinstance(override, _Interceptor)
        if compiled_in_place or internals.is_compiled_wrapper(module):
            kind = "compiled with torch.compile"
        elif isinstance(module, torch.jit.ScriptModule):
            kind = "a TorchScript module"
        elif isinstance(module, nn.DataParallel):
            kind = "a DataParallel, which runs copies"
        else:
            continue
        name = repr(path) if path else "The module"
        raise TypeError(
            f"{name} is {kind}, so its tensors cannot be watched. Pass and call the plain module."
        )


def intercept(module: nn.Module, around: Around) -> Callable[[], None]:
    """Pass each call of `module` through the bound method `around`. Return what undoes that."""
    interceptor = internals.call_override(module)
    if not isinstance(interceptor, _Interceptor):
        interceptor = _Interceptor(module)
        internals.set_call_override(module, interceptor)
    reference = weakref.WeakMethod(around)
    module_reference = weakref.ref(module)
    # The list is replaced and never changed, since another thread may be going through it.
    interceptor.arounds = [*interceptor.arounds, reference]

    def undo() -> None:
        interceptor.arounds = [other for other in interceptor.arounds if other is not reference]
        module = module_reference()
        if module is None or interceptor.arounds:
            return
        if internals.call_override(module) is interceptor:
            internals.set_call_override(module, None)

    return undo


def undo_all(undos: list[Callable[[], None]]) -> None:
    """Run what `intercept` returned."""
    for undo in undos:
        undo()
