"""Under `vmap`, a loss gets the float32 that autocast gives it in a loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.func import vmap
from torch.testing import assert_close

import diffparams as dp
from tests.rewrites import orders

pytestmark = pytest.mark.cpu

SOFT = "binary_cross_entropy_with_logits l1_loss mse_loss poisson_nll_loss soft_margin_loss"
LOSSES = {
    **{n: lambda out, y, n=n: getattr(F, n)(out, out.detach().sigmoid()) for n in SOFT.split()},
    **{n: getattr(F, n) for n in ("cross_entropy", "nll_loss", "multi_margin_loss")},
    "cdist": lambda out, y: torch.cdist(out, out + 1).mean(),
    "triplet": lambda out, y: F.triplet_margin_loss(out, out.flip(0), out / 2),
}


@pytest.mark.parametrize("name", LOSSES)
def test_support_query_and_evaluated_losses_are_those_of_a_loop(name):
    def loss(net, batch):
        return LOSSES[name](net(batch[0]), batch[1])

    # Small integers pass a product in bfloat16 exactly, so only the loss can round.
    net = nn.Linear(3, 4, bias=False)
    net.weight.data = torch.randint(-1, 2, (4, 3)).float()
    data = torch.randint(-1, 2, (2, 5, 3)).float(), torch.randint(4, (2, 5))
    with torch.autocast("cpu", torch.bfloat16):
        expected = torch.stack([loss(net, batch) for batch in zip(*data, strict=True)])
        tasks = dp.maml(loss, net, dp.updaters.SGD(0.0), data, data, vmap=True)
        scores = dp.evaluate(loss, net, data, vmap=True)
    assert expected.dtype == torch.float32
    assert_close([tasks.losses, tasks.adapted.losses[:, 0], scores], [expected] * 3)


PRODUCTS = {
    "dot": lambda m: torch.dot(m.amin(0), m.amax(0)),
    "mv": lambda m: m.mv(m.amin(0)),
    "addmv": lambda m: torch.addmv(m.amin(0), m, m.amax(0)),
    "addr": lambda m: torch.addr(m, m.amin(0), m.amax(0)),
    "vecdot": lambda m: torch.linalg.vecdot(m, m),
    "multi_dot": lambda m: torch.linalg.multi_dot([m, m, m]),
    "tensordot": lambda m: torch.tensordot(m, m, 1),
    "softmin": lambda m: F.softmin(m.half(), -1),
}


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_vectorised_op_has_the_dtype_that_autocast_gives_it_in_a_loop(name, device_type):
    op = PRODUCTS[name]
    # Fake tensors reach CUDA's autocast without a GPU, though `torch.autocast` would decline.
    with FakeTensorMode():
        matrices = torch.empty(2, 3, 3, device=device_type)
        matrix = torch.empty(3, 3, device=device_type)
        torch.set_autocast_enabled(device_type, True)
        try:
            assert vmap(orders.rewritten(op, 1))(matrices).dtype == op(matrix).dtype
        finally:
            torch.set_autocast_enabled(device_type, False)
