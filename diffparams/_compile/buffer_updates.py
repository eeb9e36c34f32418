"""Have a compiled function update its modules' buffers as the function itself would.

A graph cannot write to its inputs, and a trace runs on private copies of the modules. So the traced
function returns the buffers that it has changed, and they are written back after each run.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffparams._compile.cache import BoundProgram
from diffparams._model.trees import TreeSpec
from diffparams._ops.watch import Arguments, Keywords, TorchFunction, Watch
from diffparams._torch import engine
from diffparams._utils import pytrees
from diffparams._utils.fallbacks import Unsupported
from diffparams._utils.pytrees import PyTree

T = TypeVar("T")

_NORMS = {F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm}


class _Change(enum.IntEnum):
    """How a buffer got its new value."""

    REPLACED = enum.auto()
    WRITTEN = enum.auto()
    WRITTEN_BY_NORM = enum.auto()
    """The norms write their running statistics without autograd counting that as a write."""


Updates = dict[tuple[int, str, _Change], Tensor]
"""The new values, by the index of the module among the arguments and the buffer's name."""


def call_and_collect(fn: Callable[..., T], *args: PyTree) -> tuple[T, Updates]:
    """Return `fn(*args)`, and the buffers of the modules in `args` that this has changed."""
    modules = _modules_in(args)
    before = _buffers_of(modules)
    versions = {key: engine.version(buffer) for key, buffer in before.items()}
    given_to_norms: list[object] = []

    def note_norm(func: TorchFunction, args: Arguments, kwargs: Keywords) -> None:
        if func in _NORMS and _updates_statistics(args, kwargs):
            given_to_norms.extend([*args[1:], *kwargs.values()])

    with Watch(before=note_norm):
        result = fn(*args)

    after = _buffers_of(modules)
    if after.keys() != before.keys():
        raise Unsupported("it adds a buffer to a module, or removes one.")
    updates = {}
    for key, buffer in after.items():
        if buffer is not before[key]:
            updates[*key, _Change.REPLACED] = buffer
        elif engine.version(buffer) != versions[key]:
            updates[*key, _Change.WRITTEN] = buffer
        elif any(buffer is operand for operand in given_to_norms):
            updates[*key, _Change.WRITTEN_BY_NORM] = buffer
    return result, updates


def run_and_write_back(
    bound: BoundProgram, tensors: list[Tensor], tree_spec: TreeSpec, args: PyTree
) -> PyTree:
    """Run the program of `call_and_collect` on the split `args`, and return `fn`'s result."""
    program = bound.program
    if program.tree_spec.spec.child(1).num_leaves == 0:
        result, _ = program(tensors, bound.constants)
        return result

    modules = _modules_in(args)
    _check_unshared(modules)
    # The backward pass must find the buffers as they were before this call and any later one.
    is_buffer = tree_spec.in_group("buffers", outside=False)
    inputs = list(tensors)
    for index in program.saved_inputs:
        if index < len(inputs) and is_buffer[index]:
            inputs[index] = inputs[index].clone()

    result, updates = program(inputs, bound.constants)
    for (index, name, change), value in updates.items():
        _write(modules[index], name, change, value)
    return result


def _write(module: nn.Module, name: str, change: _Change, value: Tensor) -> None:
    if change is _Change.REPLACED:
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, value)
    elif change is _Change.WRITTEN:
        module.get_buffer(name).copy_(value)
    else:
        module.get_buffer(name).data.copy_(value)


def _check_unshared(modules: Sequence[nn.Module]) -> None:
    """Refuse modules that share a buffer, since each private copy would update it apart."""
    buffers = [buffer for module in modules for buffer in module.buffers()]
    if len(set(map(id, buffers))) < len(buffers):
        raise Unsupported("it updates buffers, and two modules among its arguments share one.")


def _modules_in(args: PyTree) -> list[nn.Module]:
    leaves, _ = pytrees.flatten(args)
    return [leaf for leaf in leaves if isinstance(leaf, nn.Module)]


def _buffers_of(modules: Sequence[nn.Module]) -> dict[tuple[int, str], Tensor]:
    buffers = {}
    for index, module in enumerate(modules):
        for name, buffer in module.named_buffers(remove_duplicate=False):
            buffers[index, name] = buffer
    return buffers


def _updates_statistics(args: Arguments, kwargs: Keywords) -> bool:
    for name in ("training", "use_input_stats"):
        if name in kwargs:
            return kwargs[name]
    return args[5]
