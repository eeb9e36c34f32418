"""The stack of `torch.func` transforms, and the tensors that they wrap."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.autograd_function import custom_function_call
from torch.autograd import forward_ad

from diffparams._torch import engine, private
from diffparams._torch.faking import is_fake

T = TypeVar("T")

IS_ALL_TRUE = private.find("_is_all_true")
"""`all`, which under `vmap` also reduces over the clients, so that Python can read it."""
CUSTOM_FUNCTION_CALL = custom_function_call
"""What a function mode sees when a custom `autograd.Function` runs under a transform."""
is_wrapped: Callable[[Tensor], bool] = _functorch.is_functorch_wrapped_tensor
is_vmap_wrapper: Callable[[Tensor], bool] = _functorch.is_batchedtensor
transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active


class Transforms(NamedTuple):
    """How many levels of each kind enclose the running code."""

    vmap: int
    grad: int
    jvp: int


def transforms() -> Transforms:
    """Count the active transforms; dual tensors count as one `jvp`."""
    # torch's enums are slow to compare, and their numbers are not.
    kinds = tuple([level.key().value for level in _functorch.get_interpreter_stack() or ()])
    return _count_transforms(kinds, forward_mode_active())


@functools.cache
def _count_transforms(kinds: tuple[int, ...], has_dual_tensors: bool) -> Transforms:
    kind = _functorch.TransformType
    jvp = max(kinds.count(kind.Jvp.value), int(has_dual_tensors))
    return Transforms(kinds.count(kind.Vmap.value), kinds.count(kind.Grad.value), jvp)


def innermost_level() -> int:
    """Return the number of the innermost transform, or 0 if there is none."""
    return _functorch.maybe_current_level() or 0


def forward_mode_active() -> bool:
    """Return whether tensors may carry tangents."""
    return forward_ad._current_level >= 0


def set_forward_grad(enabled: bool) -> None:
    torch._C._set_fwd_grad_enabled(enabled)


def forward_grad(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which tangents pass, or do not; restores the setting at its end."""
    return forward_ad._set_fwd_grad_enabled(enabled)


def batched_scalar(device: torch.device) -> Tensor:
    """Return a zero that every enclosing `vmap` maps over."""
    zero = torch.zeros((), device=device)
    level: Any
    for level in torch._functorch.pyfunctorch.retrieve_all_functorch_interpreters():
        if level.key() == _functorch.TransformType.Vmap:
            with outside_transforms():
                zeros = torch.zeros(level.batch_size(), device=device)
                mapped = _functorch._add_batch_dim(zeros, 0, level.level())
            zero = zero + mapped
    return zero


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    """Return a context whose ops the transforms do not see. They may get plain tensors only."""
    return torch._C._DisableFuncTorch()


def _layers(tensor: Tensor) -> Iterator[Tensor]:
    yield tensor
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
        yield tensor


def _leave_levels(depth: int, kind: str) -> None:
    """Leave a level of this `kind`, by depth: Ctrl-C may have cut short the end of one inside it.

    torch 2.11's own function for this takes two levels off for each.
    """
    while _functorch.get_dynamic_layer_stack_depth() > depth:
        name = kind
        if _functorch.get_dynamic_layer_stack_depth() > depth + 1:
            name = _functorch.peek_interpreter_stack().key().name.lower()
        getattr(_functorch, f"_{name.replace('functionalize', 'func')}_decrement_nesting")()


def needs_grad(tensor: Tensor) -> bool:
    """Return whether plain autograd, or any level of `torch.func.grad`, records the tensor."""
    return any(layer.requires_grad for layer in _layers(tensor))


def without_graph(tensor: Tensor) -> Tensor:
    """Cut a tensor off from every backward pass. Unlike `detach`, this keeps its tangent."""
    if not forward_mode_active():
        return tensor.detach()
    with torch.no_grad():
        return tensor.clone()


def on_plain(fn: Callable[..., Any], *tensors: Tensor) -> Any:
    """Return `fn` of the `unwrapped` tensors, out of sight of the transforms and of autograd."""
    with outside_transforms(), torch.no_grad():
        return fn(*map(unwrapped, tensors))


def unwrapped(tensor: Tensor) -> Tensor:
    """Return the plain tensor inside every transform's wrapper, with all the mapped axes."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def untransformed() -> contextlib.AbstractContextManager[Any]:
    """Leave every transform for a while. No tensor of theirs may be used meanwhile."""
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Leave every transform, trace and function mode of ours for a while."""
    from torch.utils._python_dispatch import _disable_current_modes

    # The user's modes that enclose the call stay. All from our lowest one upwards are lifted.
    stack = torch.overrides._get_current_function_mode_stack()
    count = 0
    for position, mode in enumerate(stack):
        if mode.__module__.startswith(("diffparams.", "torch.fx.")):
            count = len(stack) - position
            break
    modes = [torch.overrides._pop_mode() for _ in range(count)]
    traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    try:
        with untransformed(), _disable_current_modes() if traced else contextlib.nullcontext():
            yield
    finally:
        for mode in reversed(modes):
            torch.overrides._push_mode(mode)


def is_abstract(tensor: Tensor) -> bool:
    """Return whether Python cannot read the value, because it is mapped over or being traced."""
    return any(_functorch.is_batchedtensor(t) or is_fake(t) for t in _layers(tensor))


def is_batched(tensor: Tensor) -> bool:
    """Return whether any enclosing `vmap` maps over the tensor."""
    return any(map(_functorch.is_batchedtensor, _layers(tensor)))


def unbatched(tensor: Tensor) -> Tensor:
    """Return the tensor below the innermost `vmap`s, with their axes."""
    return next(t for t in _layers(tensor) if not _functorch.is_batchedtensor(t))


def assert_all(condition: Tensor, message: str) -> None:
    """Raise unless `condition` holds everywhere, for every client; in a trace, when it is run."""
    plain = unwrapped(condition)
    with outside_transforms():
        torch._assert_async(plain.all(), message)


def is_on_a_grad_level(tensor: Tensor) -> bool:
    """Return whether the innermost transform is `grad`, and has made this tensor."""
    levels = _functorch.get_interpreter_stack() or []
    innermost = bool(levels) and levels[-1].key() == _functorch.TransformType.Grad
    return innermost and _functorch.maybe_get_level(tensor) == innermost_level()


def is_of_finished_vjp(tensor: Tensor) -> bool:
    """Return whether the tensor is a variable of a `torch.func.vjp` that has returned."""
    return bool(private.find("_C._functorch.is_dead_tensor_wrapper")(tensor))


def require_grad_on_level(tensor: Tensor) -> Tensor:
    """Return `requires_grad_()` on the innermost level of `torch.func.grad`."""
    if _functorch.maybe_get_level(tensor) != _functorch.maybe_current_level():
        raise RuntimeError("requires_grad_() would mutate a captured Tensor.")
    with torch._functorch.eager_transforms.enable_inplace_requires_grad(True):
        return tensor.requires_grad_()


def storage_id(tensor: Tensor) -> int:
    """Return a number that a tensor shares with its views and its wrappers under any transform."""
    plain = unwrapped(tensor)
    if plain.layout == torch.strided:
        return plain.untyped_storage()._cdata
    return id(plain)


class GradLevel(NamedTuple):
    """A level of `torch.func.grad`, on which `torch.autograd.grad` can be called directly.

    `torch.func.grad` itself hides which inputs were unused, always builds a second-order graph,
    and forbids activation checkpointing.
    """

    level: int

    def variable(self, tensor: Tensor) -> Tensor:
        with torch._functorch.eager_transforms.enable_inplace_requires_grad(True):
            return _functorch._wrap_for_grad(tensor, self.level).requires_grad_()

    def unwrap(self, tensor: Tensor) -> Tensor:
        return _functorch._unwrap_for_grad(tensor, self.level)


@contextlib.contextmanager
def grad_level() -> Iterator[GradLevel]:
    """Enter a new level; the levels below it record only if grad mode is on at entry."""
    if engine.has_saved_tensor_hooks():
        # They would get this level's wrappers, and cut the graph of the levels below.
        raise RuntimeError("saved-tensor hooks need plain autograd.")
    depth = _functorch.get_dynamic_layer_stack_depth()
    try:
        level = _functorch._grad_increment_nesting()
        with torch.enable_grad():
            yield GradLevel(level)
    finally:
        _leave_levels(depth, "grad")


def has_grad_levels() -> bool:
    """Whether `grad_level` may be used. Otherwise `through_vjp` gives a level, more slowly."""
    return private.trusted(
        "_C._functorch._grad_increment_nesting",
        "_functorch.eager_transforms.enable_inplace_requires_grad",
        "_C._functorch._wrap_for_grad",
        "_C._functorch._unwrap_for_grad",
    )


def through_vjp(
    fn: Callable[[list[Tensor]], T],
    tensors: Sequence[Tensor],
    map_tensors: Callable[[Callable[[Tensor], Tensor], T], T],
) -> T:
    """Call `fn` on `tensors` as the variables of a level that the public `torch.func.vjp` makes.

    Args:
        map_tensors: Applies a function to each tensor in the result of `fn`, in a fixed order.
    """
    results: list[T] = []
    wrapped: list[Tensor] = []

    def noted(tensor: Tensor) -> Tensor:
        wrapped.append(tensor)
        return tensor

    def flat(*variables: Tensor) -> tuple[Tensor, list[Tensor]]:
        results.append(map_tensors(noted, fn(list(variables))))
        return torch.zeros(()), wrapped

    *_, unwrapped_tensors = torch.func.vjp(flat, *tensors, has_aux=True)
    plain = iter(cast(list[Tensor], unwrapped_tensors))
    return map_tensors(lambda _: next(plain), results[0])


class VmapLevel(NamedTuple):
    """A level of `torch.func.vmap` over axis 0, without that function's pytrees."""

    level: int
    size: int

    def wrap(self, tensor: Tensor) -> Tensor:
        return _functorch._add_batch_dim(tensor, 0, self.level)

    def unwrap(self, tensor: Tensor) -> Tensor:
        return _functorch._remove_batch_dim(tensor, self.level, self.size, 0)


@contextlib.contextmanager
def vmap_level(size: int, randomness: str) -> Iterator[VmapLevel]:
    """Enter a new level, for tensors whose axis 0 has this `size`."""
    torch._functorch.vmap.lazy_load_decompositions()
    depth = _functorch.get_dynamic_layer_stack_depth()
    try:
        yield VmapLevel(_functorch._vmap_increment_nesting(size, randomness), size)
    finally:
        _leave_levels(depth, "vmap")


def has_vmap_levels() -> bool:
    """Whether `vmap_level` may be used."""
    return private.trusted(
        "_functorch.vmap.lazy_load_decompositions",
        "_C._functorch._vmap_increment_nesting",
        "_C._functorch._add_batch_dim",
        "_C._functorch._remove_batch_dim",
    )


def in_legacy_vmap() -> bool:
    """Return whether `is_grads_batched` or `vectorize` is mapping the running backward pass."""
    return torch._C._dispatch_tls_is_dispatch_key_included(legacy_vmap_key())


@functools.cache
def legacy_vmap_key() -> Any:
    """Return the dispatch key that is set while the older `vmap` runs."""
    return torch._C._dispatch_key_parse("VmapMode")
