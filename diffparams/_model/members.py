"""The members of a stack of models: iterate over them, or run a function on each."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, NoReturn

from torch import Tensor, nn

from diffparams._model import trees, vectorise
from diffparams._model.batches import indexing, rows, shared
from diffparams._model.gradient import checked_forward
from diffparams._model.inspection import LossCall
from diffparams._model.model import Model, spec_of, with_tensors
from diffparams._utils import objects, pytrees, reachability
from diffparams._utils.pytrees import PyTree


def each(stack: Model) -> Iterator[Model]:
    """Iterate over the members, as views."""
    return itertools.islice(rows.each(indexing.in_grad_mode(stack)), len(stack))


class _Arguments(NamedTuple):
    """The arguments of the user's function that follow `net`."""

    args: tuple[PyTree, ...]
    kwargs: Mapping[str, PyTree]


def run_each(
    stack: Model,
    fn: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    kwargs: Mapping[str, PyTree],
    *,
    keep_buffers: bool,
) -> tuple[PyTree, Model]:
    """Stack `fn(net, *args, **kwargs)` over the members, each of which gets its row of the tensors.

    Returns:
        The outputs and the stack, which with `keep_buffers` has the buffers that they left behind.
    """
    arguments = shared.sealed(_Arguments(args, kwargs))
    tensors, tree_spec = trees.split(arguments, keep_factors=True)
    _check_member_axes(stack, tensors, tree_spec)

    def run_member(member: Model, own: _Arguments) -> tuple[PyTree, list[Tensor]]:
        own = shared.unsealed(own)
        leaves, _ = pytrees.flatten(own)
        values = [leaf for leaf in leaves if not isinstance(leaf, Tensor | Model | nn.Module)]
        outcome = checked_forward(LossCall(_APPLY, member, own, args=(fn, *values)))
        return _stackable(outcome.output), outcome.buffers if keep_buffers else []

    key = (id(fn), spec_of(stack))
    output, buffers = vectorise.vmap_or_loop(
        run_member, stack, arguments, key=key, unit="members", names_failures=True
    )
    if keep_buffers:
        return output, with_tensors(stack, buffers=buffers)
    return output, stack


def _apply(net: nn.Module, arguments: _Arguments, fn: Callable[..., PyTree], *_: object) -> PyTree:
    """Call `fn`. Its Python arguments come a second time, where the inspection watches them."""
    return fn(net, *arguments.args, **arguments.kwargs)


_APPLY = functools.partial(_apply)
"""A warning would point at a function's own line. For a partial it points at the user's call."""


def _check_member_axes(stack: Model, tensors: list[Tensor], tree_spec: trees.TreeSpec) -> None:
    batch_shape = stack.batch_shape
    if len(batch_shape) > 1 or batch_shape == (0,):
        raise ValueError(
            "To be called, a stack needs one axis with at least one member, but its batch_shape "
            f"is {batch_shape}."
        )
    for index, is_mapped in enumerate(tree_spec.mapped(tensors)):
        if is_mapped and tensors[index].shape[:1] != batch_shape:
            raise ValueError(
                f"{tree_spec.paths('')[index].lstrip('.')} has shape "
                f"{tuple(tensors[index].shape)}, but the stack has {batch_shape[0]} members, each "
                "of which gets one entry along axis 0. To give all of them the same tensor, wrap "
                "it in shared()."
            )


class _LeftOut:
    """Stands in a stack's output for an object that holds one member's tensors, such as a cache."""

    def __repr__(self) -> str:
        return "<left out: no pytree>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            "This output held tensors in an object that is no pytree, so they could not be stacked "
            "over the members. Return those tensors from the function that you give to run()."
        )


_LEFT_OUT = _LeftOut()


def _stackable(output: PyTree) -> PyTree:
    """Return `output` without the objects from which tensors would escape `vmap`."""
    if isinstance(output, Tensor):
        return output
    leaves, structure = pytrees.flatten(output)
    return structure.unflatten([_LEFT_OUT if _hides_tensors(leaf) else leaf for leaf in leaves])


def _hides_tensors(leaf: object) -> bool:
    if isinstance(leaf, Tensor | Model | nn.Module) or objects.is_atom(leaf):
        return False
    return any(isinstance(value, Tensor) for value in reachability.reachable([leaf]))
