"""What `accumulate` takes, and which gradients it skips."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.clients.cases import batch, loss, mlp
from tests.oracles import flat, plain_gradient


def branches():
    return nn.ModuleList(nn.Linear(2, 2) for _ in range(3)).double()


def first_branch(net, x):
    return net[0](x).sin().sum()


def has_grad(net):
    return [layer.weight.grad is not None and layer.bias.grad is not None for layer in net]


SUMS = {
    "sum": lambda *call, **options: dp.client_grads(*call, **options).sum(clip=1.0),
    "mean": lambda *call, **options: dp.client_grads(*call, **options).mean(),
    "factors": lambda *call, **options: dp.client_grads(*call, factored=True, **options).sum(),
    "stats": lambda *call, **options: dp.client_stats(*call, **options).sum,
}


@pytest.mark.parametrize("total", SUMS.values(), ids=SUMS)
@pytest.mark.parametrize(
    "options", [{}, {"vmap": False}, {"compile": True}, {"create_graph": True}], ids=str
)
def test_a_parameter_that_no_client_uses_gets_no_grad(total, options):
    net = branches()
    for _ in range(2):
        dp.accumulate(net, total(first_branch, net, torch.randn(4, 3, 2).double(), **options))
    assert has_grad(net) == [True, False, False]
    assert net[1].weight.grad is None


@pytest.mark.inductor
@pytest.mark.cpu
def test_nor_does_it_in_a_native_loop():
    net = branches().float()
    for _ in range(2):
        dp.accumulate(net, SUMS["mean"](first_branch, net, torch.randn(4, 3, 2), compile=True))
    assert has_grad(net) == [True, False, False]


@pytest.mark.parametrize("total", SUMS.values(), ids=SUMS)
def test_one_client_is_enough_to_use_a_parameter(total):
    def by_sign(net, x):
        return net[int(x.sum() > 0)](x).sin().sum()

    net, x = branches(), torch.tensor([-1.0, 1.0, -1.0]).double().view(3, 1, 1).expand(3, 1, 2)
    dp.accumulate(net, total(by_sign, net, x, vmap=False))
    assert has_grad(net) == [True, True, False]


def test_zeros_that_were_written_to_and_the_sum_of_no_clients_are_gradients():
    net, x = branches(), torch.randn(4, 3, 2).double()
    total = dp.client_stats(first_branch, net, x).sum
    total["1.weight"].add_(1)
    dp.accumulate(net, total)
    assert (net[1].weight.grad == 1).all()
    dp.accumulate(net, dp.client_stats(first_branch, net, x[:0]).sum)
    assert has_grad(net) == [True] * 3


@pytest.mark.parametrize("only", [None, ["2.*", "0.bias"]])
def test_a_flat_vector_goes_back_to_its_parameters(only):
    net, (x, y) = mlp(), batch(1, 4)
    dp.accumulate(net, dp.client_grads(loss, net, (x, y), only=only).flat()[0], only=only)
    expected = plain_gradient(loss, net, (x[0], y[0]))[1]
    if only:
        expected["0.weight"] = None
    assert_close({name: param.grad for name, param in net.named_parameters()}, expected)


@pytest.mark.parametrize(("shape", "hint"), [((5,), "only="), ((2, 171), "client axis")])
def test_a_vector_of_another_shape_is_refused(shape, hint):
    with pytest.raises(ValueError, match=f"171 numbers.*{hint}"):
        dp.accumulate(mlp(), torch.zeros(shape))


def test_a_gradient_does_all_that_backward_does():
    net, data = mlp(nn.BatchNorm1d(12)), batch(4)
    _, grads, trained = plain_gradient(loss, net, data)
    statistics = net[1].running_mean
    dp.accumulate(net, dp.gradient(loss, net, data))
    assert_close(flat([param.grad for param in net.parameters()]), flat(grads))
    assert_close(net.state_dict(), trained.state_dict())
    assert net[1].running_mean is statistics
    assert not statistics.requires_grad


def test_a_gradient_whose_buffers_have_no_place_changes_nothing():
    net, other = mlp(nn.BatchNorm1d(12)), mlp(nn.BatchNorm1d(12, track_running_stats=False))
    result = dp.gradient(loss, net, batch(4))
    for target in (other, dp.functional(net)):
        with pytest.raises(ValueError, match="running_mean"):
            dp.accumulate(target, result)
    assert net[0].weight.grad is None
    assert other[0].weight.grad is None
