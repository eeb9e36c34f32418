"""Questions that Python asks of a tensor, and custom `autograd.Function`s."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch
from torch import Tensor

from diffparams._core import custom_functions, private
from diffparams._core.rewrites.mode import Rewrites, rewrites

_HUGGING_FACE_SHORTCUTS = {
    "_ignore_causal_mask_sdpa",
    "_ignore_bidirectional_mask_sdpa",
    "_prepare_4d_attention_mask_for_sdpa",
    "_update_causal_mask",
    "create_recurrent_attention_mask",
    "find_packed_sequence_indices",
    "warn_if_padding_and_no_attention_mask",
}
"""These read a mask only to ask whether it can be dropped, or to warn. "No" is always right, and
is what transformers itself answers when it knows that it is being traced."""


@rewrites(Tensor.__bool__, Tensor.__contains__)
def _mask_shortcut(mode: Rewrites, tensor: Tensor, *_: Any) -> Any:
    if private.is_abstract(tensor):
        for frame, _line in traceback.walk_stack(sys._getframe(1)):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package not in ("torch", "diffparams"):
                asking = package == "transformers" and frame.f_code.co_name
                return False if asking in _HUGGING_FACE_SHORTCUTS else NotImplemented
    return NotImplemented


@rewrites(Tensor.requires_grad.__get__)  # type: ignore[attr-defined]
def _requires_grad(mode: Rewrites, tensor: Tensor) -> Any:
    """Under `vmap` it reads False, and a penalty on the trainable parameters would vanish."""
    return True if any(tensor is param for param in mode.trainable) else NotImplemented


@rewrites(Tensor.data.__get__)  # type: ignore[attr-defined]
def _data(mode: Rewrites, tensor: Tensor) -> Any:
    """`vmap` forbids `.data`, and a trace loses track of it."""
    return NotImplemented if mode.ordinary else tensor.detach()


@rewrites(private.CUSTOM_FUNCTION_CALL)
def _custom_function(mode: Rewrites, function: Any, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ == "_NoopSaveInputs" and function.__module__ == "torch.utils.checkpoint":
        # Before torch 2.13, `checkpoint` starts with this. Without a graph it runs the block as is.
        return torch.empty(0)
    custom_functions.check_under_transforms(function, mode.orders)
    return NotImplemented
