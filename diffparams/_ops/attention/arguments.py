"""The arguments of `F.scaled_dot_product_attention`, as a record."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from diffparams._ops.autocast import lowered


class AttentionArguments(NamedTuple):
    """The fields have the names, the order and the defaults of torch's function."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        """The query, the key and the value."""
        return self.query, self.key, self.value

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The operands, and the mask if there is one."""
        if self.attn_mask is None:
            return self.operands
        return (*self.operands, self.attn_mask)

    @property
    def score_scale(self) -> float:
        """The factor of the scores, whether it was given or not."""
        if self.scale is None:
            return 1 / math.sqrt(self.query.shape[-1])
        return self.scale

    def prepared_operands(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the operands after autocast, with a key and a value for each of the heads."""
        query, key, value = map(lowered, self.operands)
        if self.enable_gqa:
            heads = query.shape[-3]
            key = key.repeat_interleave(heads // key.shape[-3], -3)
            value = value.repeat_interleave(heads // value.shape[-3], -3)
        return query, key, value
