"""What goes into a user's loss, and the checks of what comes out."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from diffparams._model import sharing, trees
from diffparams._model.batches.steps import Steps
from diffparams._model.model import Model, bases_of, spec_of
from diffparams._model.module_copy import UserCall
from diffparams._ops.needs import Needs
from diffparams._torch import faking, functorch
from diffparams._utils.pytrees import PyTree


def call_maker(
    loss: Callable[..., object], batch: PyTree, args: tuple[PyTree, ...], *, always_copy_batch: bool
) -> Callable[[Needs], UserCall]:
    """Return what gives `binding.run` a call of the loss that cannot change the caller's inputs."""
    if isinstance(batch, Steps):
        raise TypeError(
            "A loss takes one batch, and steps() is for adapt(), maml()'s support and "
            "federated_round(). For one batch in pieces, use micro_batches()."
        )

    def make_call(needs: Needs) -> UserCall:
        private_loss, private_args = trees.isolated((loss, args))
        private_batch = batch
        if always_copy_batch or needs.copied_batch:
            if functorch.transforms_active():
                private_batch = trees.map_tensors(_copy_on_this_level, batch, keep_factors=True)
            else:
                private_batch = trees.map_tensors(_copy_with_class, batch, keep_factors=True)
        return UserCall(private_loss, (private_batch, *private_args))

    return make_call


def _copy_with_class(tensor: Tensor) -> Tensor:
    """Copy a tensor. A subclass whose ops give plain tensors keeps its class all the same."""
    copy = tensor.clone()
    if type(copy) is type(tensor) or isinstance(tensor, torch.nn.Parameter):
        return copy
    if faking.is_fake(copy):
        # A trace copies a captured tensor to a fake one, and would lose track of another class.
        return copy
    return copy.as_subclass(type(tensor))


def _copy_on_this_level(tensor: Tensor) -> Tensor:
    """Copy a tensor. If it requires grad, the copy does so on the innermost level too."""
    copy = tensor.clone()
    if functorch.needs_grad(tensor) and functorch.is_on_a_grad_level(copy):
        return functorch.require_grad_on_level(copy)
    return copy


def split_output(output: object, *, has_aux: bool | None, name: str) -> tuple[Tensor, PyTree]:
    """Check what the loss called `name` has returned, and split it into the value and the `aux`."""
    value = output
    aux = None
    if has_aux or (has_aux is None and isinstance(output, tuple)):
        if not (isinstance(output, tuple) and len(output) == 2):
            raise TypeError(f"{name} must return a pair (loss, aux), since has_aux=True.")
        value = output[0]
        if has_aux:
            aux = output[1]

    if not isinstance(value, Tensor):
        message = f"{name} must return a scalar tensor, not {type(value).__name__}."
        if isinstance(value, tuple):
            message += " To return (loss, aux), pass has_aux=True."
        raise TypeError(message)
    if value.ndim > 0:
        raise ValueError(
            f"{name} must return a scalar, but returned shape {tuple(value.shape)}. "
            "Reduce it with mean() or sum()."
        )
    if not value.is_floating_point():
        raise TypeError(f"{name} must return a real floating-point scalar, not {value.dtype}.")
    return value, aux


def apart_from_parameters(aux: PyTree, model: Model) -> PyTree:
    """Copy any parameter in `aux`, so that a write to the result does not reach the module."""
    if aux is None:
        return None
    parameters = bases_of(model)[: spec_of(model).frozen.stop]
    tensors, tree_spec = trees.split(aux)
    return tree_spec.fill(sharing.copy_if_shared(tensors, parameters))


def unused_error(name: str) -> ValueError:
    """Return the error for a loss called `name` that ignores its model."""
    return ValueError(
        f"{name} does not use any trainable parameter of its first argument. "
        "Call that argument, not the original module, and do not detach the result."
    )
