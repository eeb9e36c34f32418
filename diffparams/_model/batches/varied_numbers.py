"""Let the members of a stack of updaters differ in their numbers, such as a rate or a momentum.

Each such number becomes a buffer. Like any buffer it then has the member axis, is a leaf of the
pytree, is in `state_dict()`, and can be changed with `replace`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from diffparams._model.model import Model, functional, spec_and_tensors, spec_of
from diffparams._torch import modules as torch_modules
from diffparams._utils import pytrees
from diffparams._utils.pytrees import PyTree


def with_numbers_as_buffers(trees: list[PyTree]) -> list[PyTree]:
    """Return the `trees` to be stacked, with a buffer for each number in which updaters differ.

    Trees that differ in anything else come back as they are, for `stack` to refuse.
    """
    first_leaves, structure = pytrees.flatten(trees[0])
    places = [place for place, leaf in enumerate(first_leaves) if _may_vary(leaf)]
    if not places:
        return trees
    table = [pytrees.flatten(tree) for tree in trees]
    if any(other != structure for _, other in table):
        return trees
    for place in places:
        updaters = [leaves[place] for leaves, _ in table]
        if all(map(_may_vary, updaters)):
            for (leaves, _), copy in zip(table, _copies_with_buffers(updaters), strict=True):
                leaves[place] = copy
    return [structure.unflatten(leaves) for leaves, _ in table]


def _may_vary(leaf: object) -> bool:
    cls = type(leaf)
    if isinstance(leaf, Model) and not leaf.batch_shape:
        cls = spec_of(leaf).parts[0].cls
    return getattr(cls, "_numbers_may_vary", False)


def _copies_with_buffers(updaters: Sequence[nn.Module | Model]) -> list[nn.Module]:
    copies = []
    for updater in updaters:
        spec, tensors = spec_and_tensors(functional(updater))
        copies.append(spec.build(tensors))
    for modules in zip(*copies, strict=False):
        # torch's layers need Python's numbers, as for the rate of a dropout.
        if type(modules[0]).__module__.startswith("torch."):
            continue
        tables = [vars(module) | vars(module)[torch_modules.BUFFERS] for module in modules]
        for name in tables[0]:
            values = [table.get(name) for table in tables]
            if _needs_buffer(values):
                for module, tensor in zip(modules, _as_like_tensors(values), strict=True):
                    _set_buffer(module, name, tensor)
    return [modules[0] for modules in copies]


def _needs_buffer(values: Sequence[object]) -> bool:
    """Return whether an attribute with these values, one for each member, is to be a buffer."""
    if not all(isinstance(value, Tensor) or type(value) in (int, float) for value in values):
        return False
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not tensors:
        return len(set(values)) > 1
    # A table that all members share is not copied for each.
    return tensors[0].ndim == 0 or any(value is not tensors[0] for value in values)


def _as_like_tensors(values: Sequence[float | Tensor]) -> list[Tensor]:
    """Return the values as tensors of one dtype, on the CPU unless one of them is elsewhere."""
    elsewhere = [value for value in values if isinstance(value, Tensor) and not value.is_cpu]
    device = elsewhere[0].device if elsewhere else torch.device("cpu")
    tensors = []
    for value in values:
        if not isinstance(value, Tensor):
            dtype = torch.int64 if isinstance(value, int) else torch.float64
            value = torch.tensor(value, dtype=dtype, device=device)
        tensors.append(value)
    common = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return [tensor.to(device, common) for tensor in tensors]


def _set_buffer(module: nn.Module, name: str, tensor: Tensor) -> None:
    state = vars(module)
    if hasattr(type(module), name):
        # The default that the class has would hide a buffer.
        state[name] = tensor
    else:
        state.pop(name, None)
        state[torch_modules.BUFFERS][name] = tensor
