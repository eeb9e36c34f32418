"""`torch.utils.checkpoint` under transforms and higher derivatives, where torch's own fails.

The block runs once with its graph, while a tape looks on. If the tape has it all, and nothing
else refers to that graph, the results get one that plays the tape instead. Otherwise they stay.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from diffparams._ops import attention
from diffparams._ops.mode import Rewrites
from diffparams._ops.recompute import recompute
from diffparams._ops.tape import Playback, Slot, Tape
from diffparams._torch import engine, functorch, internals, mode_stack, overrides, references

_OPTIONS = {*inspect.signature(checkpoint).parameters, "preserve_rng_state"} - {"args", "kwargs"}
"""The keywords that are not the block's. Before torch 2.14, the signature lacks one of them."""


def is_taping() -> bool:
    """Whether the running code is in a block whose activations may yet be dropped."""
    return any(isinstance(mode, Tape) and not mode.spoilt for mode in internals.function_modes())


def _checkpoint(original: Any, /, function: Any = None, *args: Any, **kwargs: Any) -> Any:
    modes = internals.function_modes()
    mode = next((mode for mode in reversed(modes) if isinstance(mode, Rewrites)), None)
    # The reentrant kind checks its options, and comes back here as the other kind.
    if mode is None or function is None or kwargs.get("use_reentrant") is not False:
        return original(function, *args, **kwargs)
    if mode.ordinary:
        return original(_Attending().around(function), *args, **kwargs)
    if "context_fn" in kwargs:
        return original(function, *args, **kwargs)
    own = {name: value for name, value in kwargs.items() if name not in _OPTIONS}
    futile = mode.traced or is_taping() or engine.checkpointing() or not torch.is_grad_enabled()
    if futile or functorch.forward_mode_active():
        return function(*args, **own)
    with mode_stack.beneath(tape := Tape()):
        box = [function(*args, **own)]
    if not tape.spoilt:
        with mode_stack.unseen():
            _drop_graph(tape, box)
    return box[0]


overrides.handle_checkpoints(_checkpoint)


def _drop_graph(tape: Tape, box: list[Any]) -> None:
    """Give the tensors in `box`, the one holder of the block's result, a graph that recomputes."""
    values = tape.alive()
    outputs: dict[Slot, Slot] = {}

    def taken_out(tensor: Tensor) -> Any:
        slot = tape.slot_of(tensor)
        return tensor if slot is None else outputs.setdefault(slot, slot)

    _swap(box, Tensor, taken_out)
    # A hook or a gradient by a tensor that was kept would miss what goes through the new graph.
    if outputs and not references.any_held_elsewhere(values) and tape.is_current():
        inputs, results = [t for t, _ in tape.inputs.values()], [values[slot] for slot in outputs]
        if _are_apart(results, inputs):
            new = recompute(Playback(tape, list(outputs)), inputs, outputs=results)
            values = dict(zip(outputs, new, strict=True))
    _swap(box, Slot, values.__getitem__)


def _are_apart(results: list[Tensor], inputs: list[Tensor]) -> bool:
    """Whether each result has memory of its own; autograd would forget that some is shared."""
    storages = set(map(functorch.storage_id, results))
    return len(storages) == len(results) and storages.isdisjoint(map(functorch.storage_id, inputs))


def _swap(value: Any, kind: type, new: Callable[[Any], Any]) -> Any:
    """Replace the items of a `kind`. Lists and dicts, which may be shared, keep their identity."""
    if isinstance(value, kind):
        return new(value)
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(type(value), "_make", tuple)([_swap(item, kind, new) for item in value])
    if type(value) in (list, dict):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _swap(value[key], kind, new)
    return value


class _Attending(TorchFunctionMode):
    """Rewrites attention in both runs of torch's own checkpoint; the second has no other mode."""

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def block(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return block

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = attention.in_training_loop(self, func, *args, **kwargs or {})
        return func(*args, **kwargs or {}) if result is NotImplemented else result
