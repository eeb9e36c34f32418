"""SiLU under higher derivatives, against its definition in plain ops."""

import pytest
import torch
import torch.nn.functional as F

from diffparams._ops import silu
from tests.rewrites import orders


@pytest.mark.parametrize("way", orders.WAYS)
def test_every_derivative_of_silu_is_that_of_its_definition(way, monkeypatch):
    monkeypatch.setattr(silu, "_LEAST", 0)
    ours = orders.scalar(lambda x, w: F.silu(x @ w).mul_(2))
    plain = orders.scalar(lambda x, w: 2 * (x @ w) * (x @ w).sigmoid())
    way(ours, plain, list(torch.randn(2, 3, 3, dtype=torch.float64)))


def test_silus_second_order_graph_holds_its_input_and_its_gradient_alone():
    x = torch.randn(2**17, requires_grad=True)
    out = orders.rewritten(F.silu, 2)(x)
    (slope,) = torch.autograd.grad(out, x, torch.ones_like(x), create_graph=True)
    assert orders.saved_bytes(slope) == 2 * x.nbytes
