"""Gradients by name, each a tensor or a `LowRank`, as users get and pass them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from diffparams._model.model import named_tensors
from diffparams._ops.low_rank import LowRank
from diffparams._torch import engine
from diffparams._utils import call_context

Grad: TypeAlias = Tensor | LowRank
Key = TypeVar("Key")

_unused = WeakIdKeyDictionary()
"""The zeros that stand for the gradients of unused parameters, each with its count of writes."""


def mark_unused(grad: Grad) -> None:
    """Have `accumulate` skip these zeros, which stand for a gradient that autograd left None."""
    tensor = first_tensor(grad)
    if call_context.is_eager() and not tensor.is_inference():
        _unused[tensor] = engine.version(tensor)


def is_unused(grad: Grad) -> bool:
    """Return whether `grad` was marked as unused, and has not been written to since."""
    tensor = first_tensor(grad)
    return tensor in _unused and _unused[tensor] == engine.version(tensor)


def inherit_unused(tensors: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    """Mark each of `tensors` that is a part or a cast of a source which is marked as unused."""
    if not _unused:
        return
    for tensor, source in zip(tensors, sources, strict=True):
        if is_unused(source):
            mark_unused(tensor)


def unused_by_all(unused: Sequence[Iterable[Key]]) -> set[Key]:
    """Return the parameters that each of some processes lists. With no process, there are none."""
    if not unused:
        return set()
    return set(unused[0]).intersection(*unused[1:])


def zeros(template: Tensor, *client_axis: int, factored: bool) -> Grad:
    """Return a zero gradient for a parameter like `template`. As factors, it has the rank 0."""
    if not (factored and template.ndim == 2 and template.is_floating_point()):
        return template.new_zeros((*client_axis, *template.shape))
    height, width = template.shape
    left = template.new_zeros(*client_axis, height, 0)
    return LowRank(left=left, right=template.new_zeros(*client_axis, 0, width))


def first_tensor(grad: Grad) -> Tensor:
    """Return a tensor with the dtype, the device and any client axis of `grad`."""
    if isinstance(grad, LowRank):
        return grad.left
    return grad


def shape_of(grad: Grad) -> torch.Size:
    """Return the shape that `grad` has when it is formed."""
    if isinstance(grad, LowRank):
        return grad.left.shape[:-1] + grad.right.shape[-1:]
    return grad.shape


def formed(grad: Grad) -> Tensor:
    """Return `grad` as a tensor. Autocast does not lower its precision."""
    if not isinstance(grad, LowRank):
        return grad
    with engine.without_autocast():
        return grad.dense()


def checked(given: object, what: str) -> Mapping[str, Grad]:
    """Return `given` if it maps names to tensors or `LowRank`s. Errors call it `what`."""
    if not isinstance(given, Mapping):
        return named_tensors(given, what)
    for name, value in given.items():
        if isinstance(value, LowRank):
            _check_factors(value, f"{what}[{name!r}]")
        else:
            named_tensors({name: value}, what)
    return given


def _check_factors(factors: LowRank, name: str) -> None:
    left, right = named_tensors(vars(factors), f"The factors of {name}").values()
    are_matrices = left.ndim == right.ndim >= 2
    if not are_matrices or left.shape[:-2] != right.shape[:-2] or left.shape[-1] != right.shape[-2]:
        raise ValueError(
            f"{name} has factors of the shapes {tuple(left.shape)} and {tuple(right.shape)}, but "
            "a LowRank needs [..., m, r] and [..., r, n]."
        )
    if (left.dtype, left.device) != (right.dtype, right.device):
        raise ValueError(
            f"{name} has a left factor of {left.dtype} on {left.device}, but a right one of "
            f"{right.dtype} on {right.device}. Make them alike with to()."
        )
