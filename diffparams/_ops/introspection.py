"""Questions that Python asks of a tensor, and custom `autograd.Function`s."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from diffparams._ops import custom_functions
from diffparams._ops.mode import HigherOrder, NeedsLevel, Rewrites, Uncopied, caller, rewrites
from diffparams._torch import functorch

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
"""These read a mask only to ask whether it can be dropped, or to warn. "No" is always right, and
is what transformers itself answers when it knows that it is being traced."""


@rewrites(Tensor.__bool__, Tensor.__contains__)
def _mask_shortcut(mode: Rewrites, tensor: Tensor, *_: Any) -> Any:
    if not functorch.is_abstract(tensor):
        return NotImplemented
    if (asker := caller()) == ("torch", "check"):
        # The constraint on a covariance matrix asks whether all are symmetric, and then goes on.
        functorch.assert_all(tensor, "A distribution's argument is outside its support.")
        return True
    return False if asker in _MASK_SHORTCUTS else NotImplemented


@rewrites(functorch.IS_ALL_TRUE)
def _argument_check(mode: Rewrites, condition: Tensor) -> Any:
    """`torch.distributions` validates with this, in an `if` that would stop a trace."""
    if not mode.traced or caller() not in (("torch", "__init__"), ("torch", "_validate_sample")):
        return NotImplemented
    functorch.assert_all(condition, "A distribution's argument is outside its support.")
    return True


@rewrites(Tensor.requires_grad.__get__)  # type: ignore[attr-defined]
def _requires_grad(mode: Rewrites, tensor: Tensor) -> Any:
    """Under `vmap` it reads False, and a penalty on the trainable parameters would vanish."""
    if any(tensor is param for param in mode.trainable):
        return True
    return functorch.unbatched(tensor).requires_grad if mode.has_model else NotImplemented


@rewrites(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _watch(mode: Rewrites, tensor: Tensor, requires_grad: bool = True) -> Any:
    """Transforms forbid it, but gradient penalties and physics-informed losses start with it."""
    if not (requires_grad and mode.has_model and functorch.transforms_active()):
        return NotImplemented
    if not functorch.transforms().grad:
        # Nothing can be differentiated by it here; an attempt starts the loss again.
        return tensor
    return functorch.watch(tensor)


def _is_from_outside(variable: Any) -> bool:
    return isinstance(variable, Tensor) and not functorch.is_on_a_grad_level(variable)


@rewrites(torch.autograd.grad)
def _own_gradient(mode: Rewrites, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if mode.has_model and mode.batched and not functorch.transforms().grad:
        raise NeedsLevel("torch.autograd.grad under vmap needs torch.func.grad around it.")
    if mode.has_model and mode.batched and any(map(_is_from_outside, inputs)):
        raise Uncopied("requires_grad was set on a tensor outside vmap.")
    if kwargs.get("create_graph") and mode.has_model:
        if not mode.exact:
            raise HigherOrder(mode)
        roots = [root for root in outputs if isinstance(root, Tensor)]
        plain = not functorch.transforms_active() and caller()[0] != "diffparams"
        if fault := plain and custom_functions.fault_behind(roots, since=mode.start):
            custom_functions.refuse_second_order(fault)
    return NotImplemented


@rewrites(Tensor.data.__get__)  # type: ignore[attr-defined]
def _data(mode: Rewrites, tensor: Tensor) -> Any:
    """`vmap` forbids `.data`, and a trace loses track of it."""
    if not (mode.traced or functorch.transforms_active()):
        return NotImplemented
    if mode.passes and functorch.needs_grad(tensor):
        mode.hidden[functorch.storage_id(tensor)] = tensor
    return tensor.detach()
