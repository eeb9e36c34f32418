"""`shared` gives what a copy of the value for each client gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.oracles import plain_client_grads, plain_training


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()


def batch(*leading):
    return torch.randn(*leading, 5, 3).double(), torch.randn(*leading, 5, 2).double()


def loss(net, batch):
    x, y = batch
    return F.mse_loss(net(x), y)


@pytest.mark.parametrize("options", [{}, {"vmap": False}, {"chunk_size": 2}, {"compile": True}])
def test_each_member_gets_the_shared_batch(options):
    nets, data = [mlp() for _ in range(3)], batch()
    result = dp.client_grads(loss, dp.stack(nets), dp.shared(data), **options)
    assert_close((result.losses, result.grads), plain_client_grads(loss, nets, [data] * 3))


@pytest.mark.parametrize("options", [{}, {"vmap": False}, {"compile": True}])
def test_a_part_of_a_batch_may_be_shared(options):
    net, (x, _), (_, ys) = mlp(), batch(), batch(5)
    _, grads = plain_client_grads(loss, net, [(x, y) for y in ys])
    for _ in range(2):
        assert_close(dp.client_grads(loss, net, (dp.shared(x), ys), **options).grads, grads)
    stats = dp.client_stats(loss, net, (dp.shared(x), ys), **options)
    assert_close(stats.sum, {name: grad.sum(0) for name, grad in grads.items()})


def test_the_gradients_by_a_shared_value_add_up():
    nets, (x, y) = [mlp() for _ in range(3)], batch()
    x.requires_grad_()
    total = dp.evaluate(loss, dp.stack(nets), dp.shared((x, y))).sum()
    expected = sum(loss(net, (x, y)) for net in nets)
    assert_close(torch.autograd.grad(total, x), torch.autograd.grad(expected, x))


@pytest.mark.parametrize("form", ["per_step", "inside", "steps", "function"])
def test_a_round_shares_each_steps_batch(form):
    nets, data = [mlp() for _ in range(3)], batch(4)
    listed = dp.unstack(data)
    batches = {
        "per_step": dp.shared(dp.per_step(data)),
        "inside": dp.per_step(dp.shared(data)),
        "steps": dp.shared(dp.steps(iter(listed))),
        "function": dp.shared(dp.steps(listed.__getitem__, length=4)),
    }[form]
    sgd = dp.updaters.SGD(0.1)
    result = dp.federated_round(loss, dp.stack(nets), sgd, batches, keep_clients=True)
    for net, client in zip(nets, dp.unstack(result.clients), strict=True):
        trained, _ = plain_training(loss, net, lambda p: torch.optim.SGD(p, 0.1), listed)
        assert_close(client.params, dict(trained.named_parameters()))


def test_client_args_and_local_tensors_may_be_shared():
    net, data, bias = mlp(), batch(3), torch.randn(2).double()

    def scaled(net, batch, scale):
        return scale * loss(net, batch)

    scale = dp.shared(torch.tensor(2.0))
    values = dp.evaluate(scaled, net, data, client_args=(scale,), local=dp.shared({"2.bias": bias}))
    net[2].bias.data = bias
    assert_close(values, torch.stack([2 * loss(net, one) for one in dp.unstack(data)]))


def test_put_writes_one_value_to_several_clients():
    written = dp.put(torch.zeros(3), [0, 2], dp.shared(torch.tensor(1.0)))
    assert written.tolist() == [1, 0, 1]


def test_members_drop_other_entries_of_a_shared_input():
    nets = [nn.Sequential(nn.Dropout(), nn.Linear(1, 1)) for _ in range(2)]
    masks = dp.evaluate(lambda net, x: net[0](x), dp.stack(nets), dp.shared(torch.ones(200)))
    assert not torch.equal(masks[0], masks[1])


def test_a_write_to_a_shared_batch_reaches_neither_the_caller_nor_another_member():
    def add_bias(net, x):
        x += net.bias
        return x

    nets, x = [nn.Linear(1, 2) for _ in range(3)], torch.zeros(2)
    sums = dp.evaluate(add_bias, dp.stack(nets), dp.shared(x))
    assert_close(sums, torch.stack([net.bias for net in nets]))
    assert not x.any()


def test_something_must_count_the_clients():
    with pytest.raises(ValueError, match="nothing says how many clients"):
        dp.client_grads(loss, mlp(), dp.shared(batch()))


def test_a_number_may_be_shared_and_a_sparse_tensor_is_pointed_to_args():
    net, x = mlp(), batch(3)[0]
    scaled = dp.evaluate(lambda net, x, scale: scale * net(x), net, x, client_args=[dp.shared(2.0)])
    assert_close(scaled, 2 * net(x))
    with pytest.raises(TypeError, match="Pass it in args"):
        dp.evaluate(loss, net, (x, dp.shared(torch.eye(2).to_sparse())))
