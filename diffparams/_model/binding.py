"""Run the user's code on a private copy of a module, whose buffers it may write."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from diffparams._model.module_spec import ModuleSpec
from diffparams._ops import HigherOrder, Rewrites, prepare
from diffparams._torch import engine, faking, functorch

_SMALL = 2**14
"""Under `vmap`, floating buffers up to this size get a copy per client without being asked.
Larger ones are mostly constant masks and tables."""

Call = Callable[[bool], tuple[Callable[..., Any], Sequence[Any]]]
"""Gives the user's function and what follows `net` among its arguments. If it is told so, those
are copies that the function may write to."""


def _writable(module_spec: ModuleSpec, tensors: Sequence[Tensor], batch_all: bool) -> list[Tensor]:
    """`tensors` with copies of the buffers and plain attributes."""
    tensors = list(tensors)
    state = range(module_spec.buffers.start, module_spec.attributes.stop)
    mapped = bool(state) and functorch.transforms().vmap > 0
    zeros: dict[torch.device, Tensor] = {}
    for index in state:
        old = tensors[index]
        likely = (
            index < module_spec.buffers.stop and old.is_floating_point() and old.numel() <= _SMALL
        )
        if mapped and (likely or batch_all) and old.layout == torch.strided:
            if old.device not in zeros:
                zeros[old.device] = functorch.batched_scalar(old.device)
            tensors[index] = old + zeros[old.device].to(old.dtype)
        else:
            tensors[index] = old.clone()
    return tensors


def dress(module_spec: ModuleSpec, tensors: list[Tensor], *, ours: bool = False) -> None:
    """Give the tensors that stand for parameters the class and the attributes of those.

    Unless they are `ours` to change, the list gets aliases in their places.
    """
    for index, (tensor, (cls, attributes)) in enumerate(
        zip(tensors, module_spec.marks, strict=False)
    ):
        if type(tensor) is cls:
            continue
        if type(tensor) is Tensor and (cls is nn.Parameter or issubclass(cls, nn.Parameter)):
            if not ours and (attributes or not functorch.is_vmap_wrapper(tensor)):
                if tensor.layout != torch.strided:
                    continue
                with torch.enable_grad():
                    tensors[index] = tensor = tensor.view_as(tensor)
            tensor.__class__ = cls
        elif not (faking.is_fake(tensor) and faking.pose_as(tensor, cls)):
            continue
        if attributes:
            vars(tensor).update(attributes)


class Copy:
    """A private copy of a module tree, with buffers of its own."""

    def __init__(
        self, module_spec: ModuleSpec, tensors: Sequence[Tensor], batch_all: bool = False
    ) -> None:
        self.tensors = _writable(module_spec, tensors, batch_all)
        dress(module_spec, self.tensors)
        self.modules = module_spec.build(self.tensors)
        prepare(self.modules, module_spec.is_plain)


def _check_unshared(module_spec: ModuleSpec, tensors: Sequence[Tensor]) -> None:
    """A write to the copy of a buffer does not reach what shares the memory of the original."""
    for pair in module_spec.overlaps:
        own = (functorch.unwrapped(tensors[i]) for i in pair if i >= module_spec.frozen.stop)
        if any(map(engine.version, own)):
            first, second = (module_spec.names[index] for index in pair)
            raise RuntimeError(
                f"{first!r} and {second!r} share memory, and the code writes to one of them, but "
                "a call holds a separate copy of each. Keep one, and take the view in forward()."
            )


def private_copy(module_spec: ModuleSpec, tensors: Sequence[Tensor]) -> nn.Module:
    """A copy of a module that is not the model: an updater, or a module among the arguments."""
    return Copy(module_spec, tensors).modules[0]


def rewritten_under_transforms() -> contextlib.AbstractContextManager[Any]:
    """The rewrites for user code that is not a loss, such as an updater or a loop's step."""
    if not functorch.transforms_active():
        return contextlib.nullcontext()
    return Rewrites(int(torch.is_grad_enabled())).applied()


def run(
    module_spec: ModuleSpec,
    tensors: Sequence[Tensor],
    call: Call,
    passes: int,
    around: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    copy: Copy | None = None,
) -> tuple[Any, list[Tensor], bool]:
    """The result of `call` on a copy, the buffers after it, and whether it used a parameter.

    `passes` is how many backward passes of plain autograd may follow. The code starts again if it
    turns out to take a gradient itself, or to write where a transform needs a copy to be made
    first. `around()` encloses each start, and the first may use a `copy` that exists.
    """
    writes = batch_all = batch_new = False
    has_state = len(tensors) > module_spec.frozen.stop
    while True:
        copy = copy or Copy(module_spec, tensors, batch_all)
        parameters = copy.tensors[: module_spec.frozen.stop]
        mode = Rewrites(passes, module_spec.names, parameters, module_spec.params.stop, batch_new)
        prepared = None if writes else call(False)
        try:
            with around(), mode.applied():
                fn, args = prepared or call(True)
                out = fn(copy.modules[0], *args)
        except HigherOrder as signal:
            if signal.args[0] is not mode:
                raise
            passes += 1
        except RuntimeError as error:
            culprit, shared = mode.refused or (None, False)
            if culprit != id(error) or not functorch.transforms_active():
                raise
            if shared or writes:
                if batch_new or not mode.batched:
                    raise
                batch_all, batch_new = True, batch_all or not has_state
            writes = True
        else:
            _check_unshared(module_spec, copy.tensors)
            return out, module_spec.read_buffers(copy.modules, copy.tensors), mode.used
        copy = None
