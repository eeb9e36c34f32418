"""Record the differentiable ops of a block, so that they can run again without its Python code.

Whatever else those ops read becomes an input: weights, tensors of a closure, masks, random numbers
and buffers. So running the tape draws nothing, updates nothing and calls no hook.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffparams._ops import derivatives
from diffparams._torch import engine, functorch, mode_stack
from diffparams._utils import objects

_GRAPH_ACCESS = {
    *(torch.autograd.grad, torch.autograd.backward, Tensor.backward, Tensor.detach_),
    *(Tensor.register_hook, Tensor.retain_grad, functorch.CUSTOM_FUNCTION_CALL),
    *(Tensor.grad_fn.__get__, Tensor.data.__set__),  # type: ignore[union-attr, attr-defined]
}
"""After one of these, the block's own graph may matter to someone."""
_FLAGS = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d}
_SILENT_WRITERS = ("batch_norm", "instance_norm", "fused_moving_avg")
"""Their kernels update statistics without counting a version."""
_SMALL = 2**12
"""Constants up to this size are copied, as they may be buffers that a later op updates."""


class Slot:
    """Stands for a tensor: an input if it is among `Tape.inputs`, and otherwise an op's result."""

    __slots__ = ()


class Op(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    """`(args, kwargs)`, with slots."""
    results: list[Slot | None]
    autocast: tuple[str, torch.dtype] | None


def replaced(value: Any, kind: type, new: Callable[[Any], Any]) -> Any:
    """A copy of nested lists, tuples and dicts, with `new(item)` for each item of a `kind`."""
    if isinstance(value, kind):
        return new(value)
    if type(value) in (list, tuple):
        return type(value)([replaced(item, kind, new) for item in value])
    if type(value) is dict:
        return {key: replaced(item, kind, new) for key, item in value.items()}
    return value


def found_in(value: Any, kind: type) -> list[Any]:
    """The items of a `kind` in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        return [value]
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [own for item in items for own in found_in(item, kind)]
    return []


def version(tensor: Tensor) -> int:
    """How often the memory behind every transform's wrapper has been written."""
    plain = functorch.unwrapped(tensor)
    return 0 if plain.is_inference() else engine.version(plain)


class Tape(TorchFunctionMode):
    """Looks on from beneath all other modes. The block runs as it would without it.

    Attributes:
        inputs: The tensors from outside that the ops read, each with its `version` at that time.
        spoilt: Whether the block did something that the ops do not account for.
    """

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.inputs: dict[Slot, tuple[Tensor, int]] = {}
        self.spoilt = False
        self._made: dict[int, tuple[weakref.ref[Tensor], Slot]] = {}
        self._given: dict[int, Slot] = {}
        self._versions: dict[int, int] = {}
        """By storage, as the ops left them."""
        self._levels = _levels()
        self._first_node = engine.next_node_number()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.spoilt |= func in _GRAPH_ACCESS or (func in _FLAGS and bool(self.slot_of(args[0])))
        if self.spoilt or func in _FLAGS or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        operands = found_in((args, kwargs), Tensor)
        if not any(map(functorch.needs_grad, operands)):
            return func(*args, **kwargs)
        if not all(map(derivatives.is_dense, operands)):
            self.spoilt = True
            return func(*args, **kwargs)
        if func in _DROPOUTS and kwargs.get("training") and 0 < kwargs.get("p", 0) < 1:
            # The same draws as on the tensor itself.
            kept = func(torch.ones_like(args[0]), **kwargs | {"inplace": False}) != 0
            dropped = _dropped_in_place if kwargs.get("inplace") else _dropped
            return self.__torch_function__(dropped, types, (args[0], kept, 1 / (1 - kwargs["p"])))
        return self._run(func, args, kwargs, operands)

    def _run(self, func: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        versions, state = list(map(version, operands)), _random_state(operands)
        result = func(*args, **kwargs)
        written = [t for t, old in zip(operands, versions, strict=True) if version(t) != old]
        new = [t for t in found_in(result, Tensor) if not any(t is own for own in operands)]
        if not (written or any(map(functorch.needs_grad, new))):
            return result
        pairs = zip(operands, versions, strict=True)
        self.spoilt |= (
            not all(self._is_as_left(*pair) for pair in pairs)
            or not all(map(self.slot_of, written))
            or not all(map(derivatives.is_dense, new))
            or not all(map(torch.equal, state, _random_state(operands)))
            or _levels() != self._levels
        )
        if func is F.batch_norm and kwargs.get("training"):
            args = (args[0], None, None, *args[3:])
        elif func is not F.batch_norm:
            self.spoilt |= any(name in getattr(func, "__name__", "") for name in _SILENT_WRITERS)
        if not self.spoilt:
            self._note(func, (args, kwargs), result, [*new, *written])
        return result

    def _note(self, func: Any, arguments: Any, result: Any, changed: list[Tensor]) -> None:
        arguments = replaced(arguments, Tensor, self._read)
        self.spoilt |= not all(map(_is_fixed, objects.nested(arguments, set())))
        for tensor in changed:
            self._versions[functorch.storage_id(tensor)] = version(tensor)
        results: list[Slot | None] = []
        for tensor in found_in(result, Tensor):
            results.append(Slot() if any(tensor is own for own in changed) else None)
            if (slot := results[-1]) is not None:
                self._made[id(tensor)] = weakref.ref(tensor), slot
        kind = changed[0].device.type
        casts = engine.any_autocast() and torch.is_autocast_enabled(kind)
        autocast = (kind, torch.get_autocast_dtype(kind)) if casts else None
        self.ops.append(Op(func, arguments, results, autocast))

    def slot_of(self, tensor: Tensor) -> Slot | None:
        """That of an op's result."""
        reference, slot = self._made.get(id(tensor), (None, None))
        return slot if reference is not None and reference() is tensor else None

    def _is_as_left(self, tensor: Tensor, now: int) -> bool:
        return not self.slot_of(tensor) or self._versions[functorch.storage_id(tensor)] == now

    def _read(self, tensor: Tensor) -> Slot:
        if slot := self.slot_of(tensor):
            return slot
        if tensor.numel() <= _SMALL and not functorch.needs_grad(tensor):
            tensor = tensor.clone()
        if id(tensor) not in self._given:
            # A node that the block made unseen, as a custom Function's, keeps the graph before it.
            node = tensor.grad_fn
            self.spoilt |= node is not None and engine.node_number(node) >= self._first_node
            self._given[id(tensor)] = Slot()
            self.inputs[self._given[id(tensor)]] = tensor, version(tensor)
        return self._given[id(tensor)]

    def is_current(self) -> bool:
        """Whether the ops would give the results that are still alive, from the inputs as is."""
        return all(version(tensor) == old for tensor, old in self.inputs.values()) and all(
            self._is_as_left(tensor, version(tensor)) for tensor in self.alive().values()
        )

    def alive(self) -> dict[Slot, Tensor]:
        """The results that something still holds."""
        pairs = ((slot, reference()) for reference, slot in self._made.values())
        return {slot: tensor for slot, tensor in pairs if tensor is not None}


def _levels() -> tuple[int, bool]:
    return functorch.innermost_level(), functorch.forward_mode_active()


def _is_fixed(value: Any) -> bool:
    """Whether a part of an op's arguments will mean the same later."""
    if isinstance(value, slice):
        return objects.is_atom((value.start, value.stop, value.step))
    return type(value) in (Slot, list, tuple, dict) or value is Ellipsis


def _random_state(operands: Sequence[Tensor]) -> list[Tensor]:
    devices = {t.device for t in operands if t.device.type not in ("cpu", "meta")}

    def read() -> list[Tensor]:
        own = [torch.get_device_module(device).get_rng_state(device) for device in devices]
        return [torch.get_rng_state(), *own]

    return functorch.on_plain(read)


def _dropped(x: Tensor, kept: Tensor, scale: float) -> Tensor:
    return x * kept * scale


def _dropped_in_place(x: Tensor, kept: Tensor, scale: float) -> Tensor:
    return x.mul_(kept).mul_(scale)


class Playback:
    """A tape's ops as a function from its inputs to some results. It holds no tensor."""

    def __init__(self, tape: Tape, outputs: Sequence[Slot]) -> None:
        self._ops, self._inputs, self._outputs = tape.ops, list(tape.inputs), outputs
        self._versions = [
            (weakref.ref(functorch.unwrapped(tensor)), old) for tensor, old in tape.inputs.values()
        ]
        last = {s: op for op in tape.ops for s in found_in((op.arguments, op.results), Slot)}
        self._finished: dict[int, list[Slot]] = {id(op): [] for op in tape.ops}
        for slot in last.keys() - outputs:
            self._finished[id(last[slot])].append(slot)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        values = dict(zip(self._inputs, inputs, strict=True))
        with mode_stack.unseen():
            self._check()
            for op in self._ops:
                _play(op, values)
                for slot in self._finished[id(op)]:
                    del values[slot]
        return [values[slot] for slot in self._outputs]

    def _check(self) -> None:
        """Under `vmap`, autograd's own check misses such writes."""
        for reference, old in self._versions:
            if (tensor := reference()) is not None and version(tensor) != old:
                raise RuntimeError(
                    f"A tensor of shape {tuple(tensor.shape)} that a checkpointed block read was "
                    "modified by an inplace operation, so the block cannot be computed again. "
                    "Use the out-of-place op."
                )


def _play(op: Op, values: dict[Slot, Tensor]) -> None:
    args, kwargs = replaced(op.arguments, Slot, values.__getitem__)
    casting: Any = engine.without_autocast()
    if op.autocast:
        casting = torch.autocast(*op.autocast, cache_enabled=False)
    with casting:
        results = found_in(op.function(*args, **kwargs), Tensor)
    values.update((s, t) for s, t in zip(op.results, results, strict=True) if s is not None)
