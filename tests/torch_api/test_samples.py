"""The private names through which one client's values are taken out of `vmap`."""

import torch
from torch.testing import assert_close

from diffparams._torch import functorch, samples


def test_a_sample_is_taken_from_each_enclosing_vmap():
    x, taken = torch.randn(4, 1, 3), []

    def take(row):
        count = samples.sample_count()
        with functorch.aside():
            taken.append((count, samples.sample_at(row, 1)))
        return row.sum()

    torch.func.vmap(torch.func.vmap(torch.func.grad(take)), in_dims=2)(x)
    assert_close(taken, [(12, x[1, :, 1])])
    assert samples.sample_count() == 1
