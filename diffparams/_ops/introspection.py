"""Rules for what Python asks of a tensor: truth, `requires_grad`, `.data`, its gradient."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from diffparams._ops import backward, custom_functions
from diffparams._ops.mode import Rewrites, caller, is_called_by_us, rewrites
from diffparams._ops.protection import SET_DATA, SET_REQUIRES_GRAD, refuse_write
from diffparams._torch import functorch
from diffparams._utils.fallbacks import Unsupported

_GET_DATA = vars(Tensor.__base__)["data"].__get__
_GET_REQUIRES_GRAD = vars(Tensor.__base__)["requires_grad"].__get__
_GET_IS_LEAF = vars(Tensor.__base__)["is_leaf"].__get__

_MASK_SHORTCUTS = {
    ("torch", "_detect_is_causal_mask"),
    ("transformers", "_ignore_causal_mask_sdpa"),
    ("transformers", "_ignore_bidirectional_mask_sdpa"),
    ("transformers", "_prepare_4d_attention_mask_for_sdpa"),
    ("transformers", "_update_causal_mask"),
    ("transformers", "create_recurrent_attention_mask"),
    ("transformers", "find_packed_sequence_indices"),
    ("transformers", "warn_if_padding_and_no_attention_mask"),
}
"""The functions that read a mask only to ask whether it can be dropped, or to warn. "No" is always
right, and is what transformers itself answers when it knows that it is being traced."""
_DISTRIBUTION_CHECKS = {("torch", "__init__"), ("torch", "_validate_sample")}
_OUTSIDE_SUPPORT = "A distribution's argument is outside its support."


@rewrites(Tensor.__bool__, Tensor.__contains__)
def _truth_value(mode: Rewrites, tensor: Tensor, *_: object) -> object:
    """Answer the libraries' questions about a tensor whose value Python cannot read."""
    if not functorch.is_abstract(tensor):
        return NotImplemented
    asker = caller()
    if asker == ("torch", "check"):
        # The constraint on a covariance matrix asks whether all are symmetric, and then goes on.
        functorch.assert_all(tensor, _OUTSIDE_SUPPORT)
        return True
    if asker in _MASK_SHORTCUTS:
        return False
    return NotImplemented


@rewrites(functorch.IS_ALL_TRUE)
def _argument_check(mode: Rewrites, condition: Tensor) -> object:
    """Defer the validation in `torch.distributions`, whose `if` would stop a trace."""
    if not mode.traced or caller() not in _DISTRIBUTION_CHECKS:
        return NotImplemented
    functorch.assert_all(condition, _OUTSIDE_SUPPORT)
    return True


@rewrites(_GET_REQUIRES_GRAD)
def _get_requires_grad(mode: Rewrites, tensor: Tensor) -> object:
    """Look below `vmap`, where it reads False and a penalty on the parameters would vanish."""
    if id(tensor) in mode.protection.trainable_ids:
        return id(tensor) not in mode.protection.frozen_by_code
    if not mode.has_model:
        return NotImplemented
    return functorch.unbatched(tensor).requires_grad


@rewrites(_GET_IS_LEAF)
def _get_is_leaf(mode: Rewrites, tensor: Tensor) -> object:
    """Say what a module's own parameter would, which the constructor of an optimiser asks."""
    if id(tensor) in mode.protection.trainable_ids and not is_called_by_us():
        return True
    return NotImplemented


@rewrites(Tensor.requires_grad_, SET_REQUIRES_GRAD)
def _set_requires_grad(mode: Rewrites, tensor: Tensor, requires_grad: bool = True) -> object:
    """Allow it under transforms, as gradient penalties and physics-informed losses need it."""
    if mode.protection.is_parameter(tensor):
        _freeze_or_thaw(mode, tensor, requires_grad=requires_grad)
        return tensor
    if not (requires_grad and mode.has_model and functorch.transforms_active()):
        return NotImplemented
    if not functorch.transforms().grad:
        # Nothing can be differentiated by it here. An attempt to do so starts the loss again.
        return tensor
    return functorch.require_grad_on_level(tensor)


def _freeze_or_thaw(mode: Rewrites, parameter: Tensor, *, requires_grad: bool) -> None:
    """Freeze a parameter for a part of the loss, as a GAN does with its critic, or undo that."""
    protection = mode.protection
    name = str(protection.name_of(parameter))
    if id(parameter) not in protection.trainable_ids:
        if requires_grad:
            refuse_write("requires_grad_", name)
        return
    if requires_grad == (id(parameter) not in protection.frozen_by_code):
        return

    # A parameter that `only` has left out may be a constant already.
    if mode.orders and (backward.is_variable(parameter) or functorch.needs_grad(parameter)):
        # Autograd has the flag only on leaves, and the module's parameters must not change.
        if mode.ordinary and parameter.is_leaf and backward.is_variable(parameter):
            parameter.requires_grad_(requires_grad)
        elif requires_grad:
            protection.set_aside.discard(id(parameter))
        else:
            protection.set_aside.add(id(parameter))
    if requires_grad:
        del protection.frozen_by_code[id(parameter)]
    else:
        protection.frozen_by_code[id(parameter)] = parameter


@rewrites(torch.autograd.grad)
def _inner_gradient(
    mode: Rewrites,
    outputs: Sequence[object],
    inputs: Sequence[object],
    *_: object,
    create_graph: bool = False,
    **_options: object,
) -> object:
    """Note what a gradient that the loss itself takes needs, and check that it can be right."""
    if not mode.has_model:
        return NotImplemented
    is_batched = mode.started_batched and not all(map(_belongs_to_own_vjp, inputs))
    if is_batched and not functorch.transforms().grad:
        mode.want(inner_gradient=True)
        raise Unsupported("torch.autograd.grad under vmap needs torch.func.grad around it.")
    if is_batched and any(map(_is_from_outside, inputs)):
        mode.want(copied_batch=True)
        raise Unsupported("requires_grad was set on a tensor outside vmap.")
    if not create_graph:
        return NotImplemented

    if not mode.beyond_one_backward:
        # The ops so far were chosen for one derivative. An error here could make a verb inside
        # the loss fall back, so the code goes on, and its result is thrown away.
        mode.want(second_order=True)
    elif not (functorch.transforms_active() or is_called_by_us()):
        roots = [root for root in outputs if isinstance(root, Tensor)]
        fault = custom_functions.fault_behind(roots, since=mode.first_node)
        if fault:
            custom_functions.refuse_second_order(fault)
    return NotImplemented


def _belongs_to_own_vjp(variable: object) -> bool:
    """Return whether the code has made `variable` by `vjp` or `jacrev`, which work under `vmap`."""
    return isinstance(variable, Tensor) and functorch.is_of_finished_vjp(variable)


def _is_from_outside(variable: object) -> bool:
    return isinstance(variable, Tensor) and not functorch.is_on_a_grad_level(variable)


@rewrites(_GET_DATA)
def _get_data(mode: Rewrites, tensor: Tensor) -> object:
    """Use `detach`, since `vmap` forbids `.data` and a trace loses track of it."""
    if not (mode.traced or functorch.transforms_active()):
        return NotImplemented
    if mode.passes and functorch.needs_grad(tensor):
        mode.data_sources[functorch.storage_id(tensor)] = tensor
    return tensor.detach()


@rewrites(SET_DATA)
def _set_data(mode: Rewrites, tensor: Tensor, data: Tensor) -> object:
    """Skip `tensor.data = tensor`, which `net.to(device)` does when nothing has to move."""
    if data is tensor:
        return None
    mode.protection.check(SET_DATA, [tensor])
    return NotImplemented
