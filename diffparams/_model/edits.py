"""Make a Model from another one, with some tensors replaced or added to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._model.batches import shared
from diffparams._model.model import (
    Model,
    bases_of,
    check_pins,
    client_axes,
    cut_off,
    did_you_mean,
    named_tensors,
    param_sizes,
    pinned,
    spec_of,
    unformed,
    with_tensors,
)
from diffparams._model.module_spec import ModuleSpec
from diffparams._ops.factored.change import Change, is_one
from diffparams._ops.low_rank import LowRank
from diffparams._utils import call_context


def replaced(
    model: Model, params: Mapping[str, Tensor], buffers: Mapping[str, Tensor], training: bool | None
) -> Model:
    """Do the work of `Model.replace`."""
    spec = spec_of(model)
    params, buffers = shared.unmarked((params, buffers))
    given = {}
    for name, tensor in named_tensors(params, "replace()'s parameters").items():
        given[_index_of(spec, name, "parameter", "replace()")] = tensor
    for name, tensor in named_tensors(buffers, "replace()'s buffers").items():
        given[_index_of(spec, name, "buffer", "replace()")] = tensor

    bases, changes = unformed(model)
    tensors = [given.get(slot, tensor) for slot, tensor in enumerate(bases)]
    changes = {slot: change for slot, change in changes.items() if slot not in given}
    if training is not None:
        spec = spec.with_training(training)
    if spec.pins:
        spec = spec.with_pins([pin for pin in spec.pins if pin.position not in given])
    result = Model(spec, tensors, changes)
    _check_replacement(model, result, "replace()")
    return result


def unflattened(model: Model, vectors: Tensor) -> Model:
    """Do the work of `Model.unflatten`."""
    spec = spec_of(model)
    sizes = param_sizes(spec)
    _check_vectors(vectors, sum(sizes))
    members = vectors.shape[:-1]
    pieces = zip(vectors.split(sizes, dim=-1), spec.shapes, strict=False)
    params = [piece.reshape(members + shape) for piece, shape in pieces]
    dtypes = [param.dtype for param in bases_of(model)[spec.params]]
    if len(set(dtypes)) > 1:
        # `flat` has promoted them to one dtype.
        params = [param.to(dtype) for param, dtype in zip(params, dtypes, strict=True)]

    result = with_tensors(model, params=params)
    _check_replacement(model, result, "unflatten()")
    if result.batch_shape != members:
        raise ValueError(
            "unflatten() got one vector, but each member of this stack has its own buffers or "
            "frozen parameters. Choose whose to keep, as in models[0].unflatten(vector)."
        )
    return result


def added(model: Model, given: Mapping[str, Tensor | LowRank]) -> Model:
    """Do the work of `Model.add`."""
    check_pins(model)
    spec = spec_of(model)
    given = shared.unmarked(given)
    if not isinstance(given, Mapping):
        named_tensors(given, "add()'s changes")

    bases, old_changes = unformed(model)
    tensors = list(bases)
    changes = dict(old_changes)
    members = model.batch_shape
    slots = [_index_of(spec, name, "parameter", "add()") for name in given]
    for slot, (name, addend) in zip(slots, given.items(), strict=True):
        members = _check_addend(name, addend, spec.shapes[slot], tensors[slot], members)
        dtype = tensors[slot].dtype
        if isinstance(addend, LowRank):
            # Like a sum that is formed at once, the result must not follow writes to the factors.
            factors = LowRank(addend.left.to(dtype, copy=True), addend.right.to(dtype, copy=True))
            is_own_copy = slot in changes and not tensors[slot].is_leaf
            if call_context.is_eager() and tensors[slot].requires_grad and not is_own_copy:
                # A fused optimiser may write to its memory without a trace, which no pin notices.
                tensors[slot] = tensors[slot].clone()
            changes[slot] = changes.get(slot, Change()).plus(factors)
            continue
        if slot in changes and not is_one(changes[slot].scale):
            tensors[slot] = changes.pop(slot).dense(tensors[slot], spec.shapes[slot])
        tensors[slot] = (tensors[slot] + addend).to(dtype)
    result = Model(spec, tensors, changes)
    if not torch.is_grad_enabled():
        result = cut_off(result, slots)
    return pinned(result, changes.keys())


def _check_addend(
    name: str, addend: object, shape: torch.Size, param: Tensor, members: tuple[int, ...]
) -> tuple[int, ...]:
    """Check what is added to the parameter `name`, and return the batch shape of the sum.

    Args:
        shape: The parameter's shape in one model.
        members: The batch shape of the model, with the changes that came before.
    """
    if isinstance(addend, LowRank):
        parts = _expected_factors(name, addend, shape)
    elif isinstance(addend, Tensor):
        parts = [_Part("a tensor", addend, tuple(shape))]
    else:
        raise TypeError(
            f"add() takes tensors and LowRanks, but got a {type(addend).__name__} for {name!r}."
        )

    for what, tensor, own_shape in parts:
        if tensor.shape[1:] == own_shape and tensor.ndim > len(own_shape):
            members = members or (tensor.shape[0],)
        if tensor.shape not in (own_shape, members + own_shape):
            stacked = ", ".join(map(str, (*(members or ["members"]), *own_shape)))
            raise ValueError(
                f"add() got {what} of shape {tuple(tensor.shape)} for {name!r}, but needs "
                f"{own_shape} or ({stacked})."
            )
        if tensor.device != param.device or not torch.can_cast(tensor.dtype, param.dtype):
            raise ValueError(
                f"add() got {what} of {tensor.dtype} on {tensor.device} for {name!r}, which is "
                f"{param.dtype} on {param.device}."
            )
    return members


class _Part(NamedTuple):
    """A tensor of a change, with what messages call it and the shape that it needs in one model."""

    what: str
    tensor: Tensor
    shape: tuple[int, ...]


def _expected_factors(name: str, factors: LowRank, shape: torch.Size) -> list[_Part]:
    named_tensors(vars(factors), f"The factors for {name!r}")
    if len(shape) < 2:
        raise ValueError(
            f"add() got a LowRank for {name!r}, which has shape {tuple(shape)} and is no matrix. "
            "Add a tensor to it."
        )
    rank = factors.left.shape[-1] if factors.left.ndim >= 2 else 1
    return [
        _Part("a left factor", factors.left, (shape[0], rank)),
        _Part("a right factor", factors.right, (rank, shape[1:].numel())),
    ]


def _check_vectors(vectors: object, size: int) -> None:
    if not isinstance(vectors, Tensor):
        raise TypeError(f"unflatten() takes a tensor, not a {type(vectors).__name__}.")
    if vectors.ndim not in (1, 2) or vectors.shape[-1] != size:
        raise ValueError(
            f"unflatten() takes a tensor of shape ({size},) or (members, {size}), not "
            f"{tuple(vectors.shape)}."
        )


def _index_of(spec: ModuleSpec, name: str, kind: str, method: str) -> int:
    """Return the index of the "parameter" or "buffer" `name`, which `method` was given."""
    group = spec.buffers if kind == "buffer" else slice(0, spec.frozen.stop)
    index = spec.slots.get(name)
    if index is not None and group.start <= index < group.stop:
        return index
    if name in spec.aliases:
        hint = f"It is tied to {spec.aliases[name]!r}: use that name."
    else:
        hint = did_you_mean(name, spec.names[group])
    raise ValueError(f"{method} got {name!r}, which is not a {kind} of {spec.class_name}. {hint}")


def _check_replacement(old_model: Model, new_model: Model, method: str) -> None:
    """Raise unless the tensors that `method` has put into `new_model` fit."""
    spec = spec_of(old_model)
    old = bases_of(old_model)
    new = bases_of(new_model)
    changed = [index for index in range(len(old)) if new[index] is not old[index]]
    for index in changed:
        shape = new[index].shape
        if spec.shapes[index] not in (shape, shape[1:]) and shape != old[index].shape:
            raise ValueError(
                f"{method} got {spec.names[index]!r} with shape {tuple(shape)}, "
                f"but it has shape {tuple(old[index].shape)}."
            )
    _check_one_length(new_model, method)

    for index in changed:
        if new[index].device == old[index].device:
            continue
        if len({tensor.device for tensor in new[: spec.buffers.stop]}) > 1:
            raise ValueError(
                f"{method} got {spec.names[index]!r} on device {new[index].device}, but the "
                f"model is on {old[index].device}. Move the whole model with to()."
            )


def _check_one_length(model: Model, method: str) -> None:
    """Raise unless all tensors and changes that have a client axis have as many clients."""
    spec = spec_of(model)
    tensors, changes = unformed(model)
    names_by_axes: dict[tuple[int, ...], str] = {}
    for name, tensor, shape in zip(spec.names, tensors, spec.shapes, strict=False):
        if tensor.ndim > len(shape):
            names_by_axes.setdefault(client_axes(tensor, shape), name)
    for slot, change in changes.items():
        if change.batch_shape:
            names_by_axes.setdefault(change.batch_shape, spec.names[slot])
    if len(names_by_axes) > 1:
        (axes, name), (other_axes, other_name), *_ = names_by_axes.items()
        raise ValueError(
            f"{method} leaves {name!r} with {axes[0]} members and {other_name!r} with "
            f"{other_axes[0]}. The client axis must have one length."
        )
