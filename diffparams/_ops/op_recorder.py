"""Record the differentiable ops of a block, so that they can run again without its Python code.

Whatever else those ops read becomes an input: weights, tensors of a closure, masks, random numbers
and buffers. So playing the ops back draws nothing, updates nothing and calls no hook.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffparams._ops import derivatives
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import engine, functorch, mode_stack
from diffparams._utils import objects
from diffparams._utils.pytrees import PyTree
from diffparams._utils.random_state import RandomState

Item = TypeVar("Item")

_ATTRIBUTES = vars(Tensor.__base__)
_GRAPH_ACCESS = {
    torch.autograd.grad,
    torch.autograd.backward,
    Tensor.backward,
    Tensor.detach_,
    Tensor.register_hook,
    Tensor.retain_grad,
    functorch.CUSTOM_FUNCTION_CALL,
    _ATTRIBUTES["grad_fn"].__get__,
    _ATTRIBUTES["data"].__set__,
}
"""After one of these, the graph that the block has built may matter to someone."""
_REQUIRES_GRAD_SETTERS = {Tensor.requires_grad_, _ATTRIBUTES["requires_grad"].__set__}
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d}
_SILENT_WRITERS = ("batch_norm", "instance_norm", "fused_moving_avg")
"""Parts of the names of ops whose kernels update statistics without counting a version."""
_LARGEST_COPIED = 2**12
"""Constants of up to so many entries are copied, as they may be buffers that a later op updates."""


class Slot:
    """Stands for a tensor in the recorded ops: an input of the block, or the result of an op."""

    __slots__ = ()


class RecordedInput(NamedTuple):
    """A tensor from outside the block, and its version when an op first read it."""

    tensor: Tensor
    version: int


class _AutocastOfOp(NamedTuple):
    device_type: str
    dtype: torch.dtype


class _RecordedOp(NamedTuple):
    """One call of a torch function, with slots in place of its tensors.

    Attributes:
        results: For each tensor that it returns, a slot, or None if that is an unchanged argument.
    """

    function: TorchFunction
    args: Arguments
    kwargs: Keywords
    results: list[Slot | None]
    autocast: _AutocastOfOp | None


class OpRecorder(TorchFunctionMode):
    """Records from beneath all other modes. The block runs as it would without it.

    Attributes:
        inputs: The tensors from outside that the ops read.
        is_complete: Whether the ops account for everything that the block has done.
    """

    def __init__(self) -> None:
        self.ops: list[_RecordedOp] = []
        self.inputs: dict[Slot, RecordedInput] = {}
        self.is_complete = True
        self._results_by_id: dict[int, tuple[weakref.ref[Tensor], Slot]] = {}
        self._input_slots_by_id: dict[int, Slot] = {}
        self._versions_by_storage: dict[int, int] = {}
        self._transform_levels = _transform_levels()
        self._first_node = engine.next_node_number()

    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        sets_requires_grad = func in _REQUIRES_GRAD_SETTERS
        if func in _GRAPH_ACCESS or (sets_requires_grad and self.slot_of(args[0]) is not None):
            self.is_complete = False
        if not self.is_complete or sets_requires_grad or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        operands = _find((args, kwargs), Tensor)
        if not any(map(functorch.needs_grad, operands)):
            return func(*args, **kwargs)
        if not all(map(derivatives.is_dense, operands)):
            self.is_complete = False
            return func(*args, **kwargs)
        if func in _DROPOUTS and kwargs.get("training") and 0 < kwargs.get("p", 0) < 1:
            return self._record_dropout(func, args[0], kwargs)
        return self._record(func, args, kwargs, operands)

    def slot_of(self, tensor: Tensor) -> Slot | None:
        """Return the slot of `tensor` if it is the result of a recorded op."""
        if id(tensor) not in self._results_by_id:
            return None
        reference, slot = self._results_by_id[id(tensor)]
        return slot if reference() is tensor else None

    def alive(self) -> dict[Slot, Tensor]:
        """Return the results of ops that something still holds."""
        results = {slot: reference() for reference, slot in self._results_by_id.values()}
        return {slot: tensor for slot, tensor in results.items() if tensor is not None}

    def is_current(self) -> bool:
        """Return whether the ops, run on the inputs as they are, would give the living results."""
        if any(_version(tensor) != version for tensor, version in self.inputs.values()):
            return False
        return all(self._is_as_left(tensor, _version(tensor)) for tensor in self.alive().values())

    def _record_dropout(self, dropout: TorchFunction, x: Tensor, options: Keywords) -> object:
        """Draw the same mask as dropout of `x` would, and record only the product with it."""
        is_kept = dropout(torch.ones_like(x), **options | {"inplace": False}) != 0
        apply_mask = _apply_mask_in_place if options.get("inplace") else _apply_mask
        scale = 1 / (1 - options["p"])
        return self._record(apply_mask, (x, is_kept, scale), {}, [x, is_kept])

    def _record(
        self, func: TorchFunction, args: Arguments, kwargs: Keywords, operands: list[Tensor]
    ) -> object:
        """Run an op, and record it if it adds to the graph or writes to a tensor."""
        before = [RecordedInput(tensor=tensor, version=_version(tensor)) for tensor in operands]
        random_state = RandomState.capture(tensor.device for tensor in operands)
        result = func(*args, **kwargs)
        written = [tensor for tensor, version in before if _version(tensor) != version]
        created = [tensor for tensor in _find(result, Tensor) if not _is_among(tensor, operands)]
        if not (written or any(map(functorch.needs_grad, created))):
            return result

        can_replay = (
            all(self._is_as_left(tensor, version) for tensor, version in before)
            and all(self.slot_of(tensor) is not None for tensor in written)
            and all(map(derivatives.is_dense, created))
            and not random_state.has_moved()
            and _transform_levels() == self._transform_levels
            and (func is F.batch_norm or not _writes_silently(func))
        )
        if not can_replay:
            self.is_complete = False
            return result
        if func is F.batch_norm and kwargs.get("training"):
            # The result does not depend on the running statistics, which must be updated once.
            x, _running_mean, _running_var, *others = args
            args = (x, None, None, *others)
        self._append(func, args, kwargs, result, changed=[*created, *written])
        return result

    def _append(
        self,
        func: TorchFunction,
        args: Arguments,
        kwargs: Keywords,
        result: object,
        *,
        changed: list[Tensor],
    ) -> None:
        args, kwargs = _replace((args, kwargs), Tensor, self._slot_to_read)
        if not all(map(_is_immutable, objects.nested((args, kwargs), set()))):
            self.is_complete = False
        for tensor in changed:
            self._versions_by_storage[functorch.storage_id(tensor)] = _version(tensor)

        results: list[Slot | None] = []
        for tensor in _find(result, Tensor):
            slot = None
            if _is_among(tensor, changed):
                slot = Slot()
                self._results_by_id[id(tensor)] = (weakref.ref(tensor), slot)
            results.append(slot)
        autocast = _running_autocast(changed[0].device.type)
        self.ops.append(
            _RecordedOp(function=func, args=args, kwargs=kwargs, results=results, autocast=autocast)
        )

    def _is_as_left(self, tensor: Tensor, version: int) -> bool:
        """Return False if `tensor` is a recorded result to which an unrecorded op has written."""
        if self.slot_of(tensor) is None:
            return True
        return self._versions_by_storage[functorch.storage_id(tensor)] == version

    def _slot_to_read(self, tensor: Tensor) -> Slot:
        """Return the slot of an op's argument, which becomes an input unless it is a result."""
        slot = self.slot_of(tensor)
        if slot is not None:
            return slot
        if tensor.numel() <= _LARGEST_COPIED and not functorch.needs_grad(tensor):
            tensor = tensor.clone()
        if id(tensor) in self._input_slots_by_id:
            return self._input_slots_by_id[id(tensor)]

        # A node that the block made unseen, as a custom Function's, keeps the graph before it.
        node = tensor.grad_fn
        if node is not None and engine.node_number(node) >= self._first_node:
            self.is_complete = False
        slot = Slot()
        self._input_slots_by_id[id(tensor)] = slot
        self.inputs[slot] = RecordedInput(tensor=tensor, version=_version(tensor))
        return slot


class Playback:
    """The recorded ops as a function from the block's inputs to `outputs`. It holds no tensor."""

    def __init__(self, recorder: OpRecorder, outputs: Sequence[Slot]) -> None:
        self._ops = recorder.ops
        self._inputs = list(recorder.inputs)
        self._outputs = outputs
        self._input_versions = [
            (weakref.ref(functorch.unwrapped(tensor)), version)
            for tensor, version in recorder.inputs.values()
        ]
        last_uses: dict[Slot, int] = {}
        for index, op in enumerate(self._ops):
            for slot in _find((op.args, op.kwargs, op.results), Slot):
                last_uses[slot] = index
        self._freed_after: list[list[Slot]] = [[] for _ in self._ops]
        for slot in last_uses.keys() - outputs:
            self._freed_after[last_uses[slot]].append(slot)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        values = dict(zip(self._inputs, inputs, strict=True))
        with mode_stack.unseen():
            self._check_inputs_unchanged()
            for op, freed in zip(self._ops, self._freed_after, strict=True):
                _play(op, values)
                for slot in freed:
                    del values[slot]
        return [values[slot] for slot in self._outputs]

    def _check_inputs_unchanged(self) -> None:
        # Under `vmap`, autograd's check of saved tensors misses such writes.
        for reference, version in self._input_versions:
            tensor = reference()
            if tensor is not None and _version(tensor) != version:
                raise RuntimeError(
                    f"A tensor of shape {tuple(tensor.shape)} that a checkpointed block read was "
                    "modified by an inplace operation, so the block cannot be computed again. "
                    "Use the out-of-place op."
                )


def _play(op: _RecordedOp, values: dict[Slot, Tensor]) -> None:
    """Run an op on `values`, and add its results to them."""
    args, kwargs = _replace((op.args, op.kwargs), Slot, values.__getitem__)
    with _autocast_as(op.autocast):
        results = _find(op.function(*args, **kwargs), Tensor)
    for slot, tensor in zip(op.results, results, strict=True):
        if slot is not None:
            values[slot] = tensor


def _running_autocast(device_type: str) -> _AutocastOfOp | None:
    if engine.any_autocast() and torch.is_autocast_enabled(device_type):
        return _AutocastOfOp(device_type=device_type, dtype=torch.get_autocast_dtype(device_type))
    return None


def _autocast_as(autocast: _AutocastOfOp | None) -> contextlib.AbstractContextManager[object]:
    if autocast is None:
        return engine.without_autocast()
    return torch.autocast(autocast.device_type, autocast.dtype, cache_enabled=False)


def _apply_mask(x: Tensor, is_kept: Tensor, scale: float) -> Tensor:
    return x * is_kept * scale


def _apply_mask_in_place(x: Tensor, is_kept: Tensor, scale: float) -> Tensor:
    return x.mul_(is_kept).mul_(scale)


def _writes_silently(func: TorchFunction) -> bool:
    name = getattr(func, "__name__", "")
    return any(part in name for part in _SILENT_WRITERS)


def _version(tensor: Tensor) -> int:
    """Return how often the memory behind every transform's wrapper has been written."""
    plain = functorch.unwrapped(tensor)
    if plain.is_inference():
        return 0
    return engine.version(plain)


def _transform_levels() -> tuple[int, bool]:
    return functorch.innermost_level(), functorch.forward_mode_active()


def _is_immutable(value: object) -> bool:
    """Return whether a part of a recorded op's arguments will mean the same later."""
    if isinstance(value, slice):
        return objects.is_atom((value.start, value.stop, value.step))
    # The lists and dicts are copies, which only the recorded op holds.
    return type(value) in (Slot, list, tuple, dict) or value is Ellipsis


def _is_among(tensor: Tensor, tensors: Sequence[Tensor]) -> bool:
    return any(tensor is other for other in tensors)


def _replace(tree: PyTree, kind: type[Item], replacement: Callable[[Item], object]) -> PyTree:
    """Copy nested lists, tuples and dicts, with `replacement(item)` for each item of a `kind`."""
    if isinstance(tree, kind):
        return replacement(tree)
    if type(tree) in (list, tuple):
        return type(tree)([_replace(item, kind, replacement) for item in tree])
    if type(tree) is dict:
        return {key: _replace(item, kind, replacement) for key, item in tree.items()}
    return tree


def _find(tree: PyTree, kind: type[Item]) -> list[Item]:
    """Return the items of a `kind` in nested lists, tuples and dicts."""
    if isinstance(tree, kind):
        return [tree]
    if not isinstance(tree, list | tuple | dict):
        return []
    children = tree.values() if isinstance(tree, dict) else tree
    return [item for child in children for item in _find(child, kind)]
