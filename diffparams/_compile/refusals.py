"""What a graph cannot stand for. Each check raises `Unsupported`, and the code runs uncompiled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from diffparams._model.inspection.function_trial import refuse_grad_access
from diffparams._model.trees import Constant, Opened, TreeSpec
from diffparams._ops.watch import Arguments, Keywords, TorchFunction, Watch
from diffparams._torch import engine, faking, internals
from diffparams._utils import objects, recording
from diffparams._utils.fallbacks import Unsupported

WRITES = "it writes in place to an argument or a captured tensor."

_VALUE_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__}
_FACTORIES = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


def check_plain_tensors(tensors: Sequence[Tensor]) -> None:
    """Refuse inputs whose values a kernel could not read from their memory."""
    for tensor in tensors:
        if tensor.layout != torch.strided:
            raise Unsupported("it takes a sparse tensor.")
        if internals.has_own_ops(tensor):
            raise Unsupported(f"it reads a {type(tensor).__name__}, a tensor with ops of its own.")


def check_unwritten(inputs: Sequence[Tensor]) -> None:
    """Refuse a function that has written to one of its stand-ins."""
    if any(engine.version(tensor) > 0 for tensor in inputs):
        raise Unsupported(WRITES)


def check_result(tensors: Sequence[Tensor], tree_spec: TreeSpec) -> None:
    """Refuse a result that cannot be put together again around other tensors."""
    for leaf in tree_spec.leaves:
        if isinstance(leaf, Opened) and not leaf.is_model:
            raise Unsupported("it returns a module; return a Model.")
        if isinstance(leaf, Constant) and not objects.is_atom(leaf.value):
            raise Unsupported(f"it returns a {type(leaf.value).__name__}, which is no pytree.")
    if any(tensor.layout != torch.strided for tensor in tensors):
        raise Unsupported("it returns a sparse tensor.")


@contextlib.contextmanager
def refusing_value_reads() -> Iterator[None]:
    """Refuse, during a trace, whatever would freeze a tensor at its present value."""
    with _RefuseValueOps(), Watch(before=_refuse_python_reads):
        yield


class _RefuseValueOps(faking.DispatchMode):
    """Refuses the ops that hand a value to Python, or that write to a captured tensor."""

    def __torch_dispatch__(
        self,
        func: faking.Op,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        with recording.paused():
            operands = _tensors_in([args, kwargs])
            if faking.has_tag(func, torch.Tag.data_dependent_output):
                _refuse_read(operands)
            is_new_literal = func is torch.ops.aten.lift_fresh.default
            if is_new_literal or all(map(faking.is_fake, operands)):
                return func(*args, **kwargs)

            # Fake mode really runs some ops on captured tensors, and remembers the result.
            if faking.is_mutating(func) and not faking.is_fake(kwargs.get("out", operands[0])):
                raise Unsupported(WRITES)
            return faking.without_value(func(*args, **kwargs))


def _refuse_python_reads(func: TorchFunction, args: Arguments, kwargs: Keywords) -> None:
    """Refuse the reads that never reach the dispatcher, and any use of `.grad`."""
    refuse_grad_access(func)
    if func in _VALUE_READS:
        _refuse_read(args[:1])
    elif func in _FACTORIES and args and not isinstance(args[-1], Tensor):
        _refuse_read(_tensors_in(args[-1]))


def _refuse_read(tensors: Sequence[Tensor]) -> None:
    if not all(map(faking.is_literal, tensors)):
        raise Unsupported("Python reads or branches on a tensor's value.")


def _tensors_in(value: object) -> list[Tensor]:
    return [item for item in objects.nested(value, set()) if isinstance(item, Tensor)]
