"""A matrix that is kept as the product of two thin ones."""

from __future__ import annotations

from torch import Tensor

from diffparams._utils import pytrees
from diffparams._utils.cells.shown import Shown


@pytrees.record
class LowRank(Shown):
    """The matrix `left @ right`, which is not formed until `dense()` is called.

    The gradient of a linear map that saw `r` rows has this form. For `nn.Linear`, the columns of
    `left` are the gradients of the output's rows, and the rows of `right` are the inputs.

    Attributes:
        left: A tensor of shape `[..., m, r]`.
        right: A tensor of shape `[..., r, n]`.

    Example:
        >>> dp.LowRank(torch.tensor([[1.0], [2.0]]), torch.tensor([[3.0, 4.0]])).dense()
        tensor([[3., 4.],
                [6., 8.]])
    """

    left: Tensor
    right: Tensor

    def dense(self) -> Tensor:
        """Return `left @ right`, of shape `[..., m, n]`."""
        if not self.left.is_cpu and self.left.shape[-1] == 1:
            # CUDA's `bmm` has 32-bit offsets for an inner size of 1.
            return self.left * self.right
        return self.left @ self.right
