"""`jacobian` against one plain backward pass for each entry."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import diffparams as dp
from tests.clients.cases import batch, mlp
from tests.oracles import assert_gradient, flat, plain_gradient


def forward(net, x):
    return net(x)


def plain_rows(output, net):
    params = list(net.parameters())
    options = {"retain_graph": True, "materialize_grads": True}
    return torch.stack([flat(torch.autograd.grad(y, params, **options)) for y in output.flatten()])


@given(st.lists(st.integers(1, 3), max_size=2), st.sampled_from([None, 1, 4]), st.booleans())
def test_each_entry_gets_a_row(shape, chunk_size, create_graph):
    net, x = mlp(), torch.randn(*shape, 10).double()
    found = dp.jacobian(forward, net, x, chunk_size=chunk_size, create_graph=create_graph)
    assert_close((found.losses, found.flat()), (net(x).flatten(), plain_rows(net(x), net)))
    assert found.losses.requires_grad == found.flat().requires_grad == create_graph


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return torch.tensor(grad.tolist(), dtype=grad.dtype, device=grad.device) * 2


def hooked(net, x):
    hidden = net[0](x)
    hidden.register_hook(lambda grad: grad / max(0.1, grad.norm().item()))
    return net[1:](hidden)


CASES = {
    "function": (mlp, lambda net, x: Doubled.apply(net(x))),
    "hook": (mlp, hooked),
    "checkpoint": (mlp, lambda net, x: checkpoint(net, x, use_reentrant=False)),
    "no batch": (mlp, lambda net, x: net[0].weight[:2].square().sum(1)),
    "distances": (mlp, lambda net, x: torch.cdist(net(x), net(-x), p=1)),
    "lstm": (lambda: nn.LSTM(10, 2), lambda net, x: net(x)[0]),
    "attention": (lambda: nn.TransformerEncoderLayer(10, 2, 4, 0.0), forward),
    "convolution": (lambda: nn.Sequential(nn.Conv1d(4, 2, 3), nn.MaxPool1d(2)), forward),
    "sparse table": (
        lambda: nn.Embedding(2, 3, sparse=True),
        lambda net, x: net((x[:, 0] > 0).long()).sin(),
    ),
}


@pytest.mark.parametrize("chunk_size", [1, 5])
@pytest.mark.parametrize("name", CASES)
def test_it_takes_what_a_training_loop_takes(name, chunk_size):
    make_net, fn = CASES[name]
    net, x = make_net().double(), torch.randn(4, 10).double()
    found = dp.jacobian(fn, net, x, chunk_size=chunk_size)
    for module in net.modules():
        module.sparse = False
    assert_close(found.flat(), plain_rows(fn(net, x), net))


def test_a_backward_pass_that_is_wrong_under_vmap_is_caught(monkeypatch):
    def first_row_for_all(pullback, seeds, **options):
        return [grad.expand(len(seeds[0]), *grad.shape) for grad in pullback([seeds[0][0]])]

    monkeypatch.setattr("diffparams._model.cotangents.mapped", first_row_for_all)
    net, x = mlp(), torch.randn(2, 10).double()
    with pytest.warns(UserWarning, match="loop over the rows"):
        found = dp.jacobian(forward, net, x, chunk_size=4)
    assert_close(found.flat(), plain_rows(net(x), net))


def test_all_rows_share_one_forward_pass_with_its_mask_and_its_statistics():
    net, x = mlp(nn.BatchNorm1d(12), nn.Dropout()), torch.randn(4, 10).double()
    torch.manual_seed(1)
    found = dp.jacobian(forward, net, x, chunk_size=5)
    torch.manual_seed(1)
    assert_close(found.flat(), plain_rows(net(x), net))
    assert_close(found.buffers["1.running_mean"], net[1].running_mean.expand(12, -1))


def test_only_leaves_parameters_out_and_accumulate_skips_unused_ones():
    def two_losses(net, batch):
        hidden = net[0](batch[0])
        return torch.stack([F.cross_entropy(hidden, batch[1]), hidden.square().mean()])

    net, data = mlp(), batch(4)
    found = dp.jacobian(two_losses, net, data, only="*.weight")
    assert list(found.grads) == ["0.weight", "2.weight"]
    dp.accumulate(net, found.sum())
    expected = plain_gradient(lambda *call: two_losses(*call).sum(), net, data)[1]
    assert_close(net[0].weight.grad, expected["0.weight"])
    assert net[2].weight.grad is None


def test_it_is_differentiable_by_the_data_the_args_and_the_weights():
    def scaled(net, x, scale):
        return net(scale * x)

    net, x = mlp(nn.LayerNorm(12)), torch.randn(2, 10).double().requires_grad_()
    scale = torch.tensor(1.5).double().requires_grad_()
    value = dp.jacobian(scaled, net, x, args=(scale,), chunk_size=4).gram().square().sum()

    def oracle():
        rows = plain_rows(scaled(net, x, scale), net)
        return (rows @ rows.T).square().sum()

    assert_gradient(value, oracle, [x, scale, *net.parameters()])


def test_it_composes_with_transforms():
    net, x = mlp(), torch.randn(4, 10).double()

    def rows(x):
        return dp.jacobian(forward, net, x).flat()

    expected = plain_rows(net(x), net)
    assert_close(torch.func.vmap(rows)(x).flatten(0, 1), expected)
    assert_close(dp.compile(lambda net, x: dp.jacobian(forward, net, x).flat())(net, x), expected)
    step = 1e-6 * torch.randn_like(x)
    change = plain_rows(net(x + step), net) - plain_rows(net(x - step), net)
    assert_close(2e6 * torch.func.jvp(rows, (x,), (step,))[1], 1e6 * change)
    slope = torch.func.grad(lambda x: rows(x).sum())(x)
    assert_close(2e6 * (slope * step).sum(), 1e6 * change.sum())


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda net, x: (net(x), net(x)), "one real floating-point tensor, not tuple"),
        (lambda net, x: net(x).argmax(1), "not torch.int64"),
        (lambda net, x: net(x)[:0], "no entry"),
        (lambda net, x: net(x).detach(), "fn does not use any trainable parameter"),
    ],
)
def test_a_result_without_a_jacobian_is_refused(fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dp.jacobian(fn, mlp(), torch.randn(2, 10).double())
