"""What is active around a call, or around a part of the loss, acts as it does in plain torch."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import diffparams as dp
from tests import oracles
from tests.closed.verbs import LR, assert_right, data, fallbacks, fresh, mlp, ours, plain, squares


def small():
    return mlp(3, 4, 2)


def copying():
    return saved_tensors_hooks(torch.clone, lambda tensor: tensor)


def test_saved_tensor_hooks_around_maml_keep_the_second_order():
    batches = data()
    with fallbacks(), copying():
        actual = ours("maml", squares, fresh(small), batches)
    assert_close(actual, plain("maml", squares, small, batches), rtol=1e-6, atol=1e-7)


def test_saved_tensor_hooks_inside_the_loss_keep_the_second_order():
    def offloading(net, x):
        with copying():
            return squares(net, x)

    assert_right(offloading, small, verbs=("grads", "maml"), warns=...)


def test_a_checkpoint_around_verbs_keeps_the_second_order():
    net = fresh(small)
    batches = data()
    sgd = dp.updaters.SGD(LR)
    tasks = dp.stack(batches)

    def episode():
        start = dp.adapt(squares, net, sgd, batches[0]).model
        return dp.maml(squares, start, sgd, tasks, tasks).losses.sum()

    params = list(net.parameters())
    actual = torch.autograd.grad(checkpoint(episode, use_reentrant=False), params)
    assert_close(actual, torch.autograd.grad(episode(), params))


@pytest.mark.parametrize("vmap", [True, False])
@pytest.mark.parametrize("verb", ["maml", "round"])
def test_a_checkpoint_does_not_run_again_in_the_middle_of_a_verb(verb, vmap):
    net = fresh(small)
    batches = data()
    tasks = dp.stack(batches)
    sgd = dp.updaters.SGD(LR)
    runs = []

    def episode():
        runs.append(verb)
        if verb == "maml":
            return dp.maml(squares, net, sgd, tasks, tasks, steps=2, vmap=vmap).losses.sum().exp()
        return dp.federated_round(squares, net, sgd, tasks, steps=2, vmap=vmap).model.flat()

    actual = checkpoint(episode, use_reentrant=False)
    assert len(runs) == 1
    expected = plain(verb, squares, small, batches)
    if verb == "maml":
        actual = oracles.flat(torch.autograd.grad(actual.log(), list(net.parameters())))
    assert_close(actual, expected, rtol=1e-6, atol=1e-7)


def test_forward_names_the_saved_tensor_hooks_that_it_refuses():
    sgd = dp.updaters.SGD(LR)
    with copying(), pytest.raises(RuntimeError, match="save_on_cpu.*outside their block"):
        dp.adapt(squares, fresh(small), sgd, data()[0], method=dp.methods.Forward())


@pytest.mark.parametrize("vmap", [True, False])
def test_cached_parametrizations_are_not_shared_among_calls(vmap):
    net = parametrizations.weight_norm(nn.Linear(3, 2)).double()
    batches = data()
    _, expected = oracles.plain_client_grads(squares, net, batches)
    with parametrize.cached():
        weight = net.weight
        actual = dp.client_grads(squares, net, dp.stack(batches), vmap=vmap).grads
        assert net.weight is weight
    assert_close(actual, expected)


@pytest.mark.cpu
def test_looped_clients_keep_their_own_weights_under_autocast():
    nets = [nn.Linear(3, 2) for _ in range(3)]
    x = torch.randn(3, 5, 3)
    with torch.autocast("cpu", torch.bfloat16):
        actual = dp.client_grads(squares, dp.stack(nets), x, vmap=False).losses
        expected = [squares(net, rows) for net, rows in zip(nets, x, strict=True)]
    assert_close(actual, torch.stack(expected).detach())


def normalised():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))


def checkpointed(net, x):
    return squares(lambda x: checkpoint(net, x, use_reentrant=False), x)


def test_a_checkpointed_block_updates_its_buffers_once():
    net = fresh(normalised)
    x = data()[0]
    with torch.no_grad():
        actual = dp.gradient(checkpointed, net, x).model.buffers
    expected = copy.deepcopy(net)
    expected(x)
    assert_close(actual, dict(expected.named_buffers()))


def test_a_checkpointed_block_stays_vectorised_under_the_users_own_transform():
    net = fresh(small)
    batches = dp.stack(data())

    def total(loss, batches):
        return dp.client_grads(loss, net, batches, vmap=True).flat().square().sum()

    slope = torch.func.grad(total, argnums=1)
    assert_close(slope(checkpointed, batches), slope(squares, batches))


def test_a_stack_with_a_checkpointed_block_stays_vectorised_in_inference_mode():
    nets = [small().double() for _ in range(3)]
    batches = data()
    with torch.inference_mode():
        actual, _ = dp.stack(nets).run(checkpointed, torch.stack(batches))
    assert_close(actual, torch.stack(list(map(squares, nets, batches))).detach())


def test_a_checkpointed_block_takes_buffers_that_have_a_graph():
    net = fresh(normalised)
    x = data()[0]
    start = torch.zeros(4, dtype=torch.float64, requires_grad=True)
    model = dp.functional(net).replace(buffers={"1.running_mean": start})
    loss, _ = model.run(checkpointed, x)
    params = list(net.parameters())
    assert_close(torch.autograd.grad(loss, params), torch.autograd.grad(squares(net, x), params))


@pytest.mark.parametrize("write", [lambda h: h.mul_(0.5), lambda h: nn.ReLU(inplace=True)(h)])
def test_forward_mode_ignores_a_write_under_no_grad_as_backward_does(write):
    def loss(net, x):
        hidden = net(x)
        with torch.no_grad():
            write(hidden)
        return hidden.sin().sum()

    net = fresh(small)
    x = data()[0]
    tangent = torch.randn_like(x)
    _, actual = torch.func.jvp(lambda x: dp.functional(net).run(loss, x)[0], (x,), (tangent,))
    (grad,) = torch.autograd.grad(loss(net, x.requires_grad_()), x)
    assert_close(actual, (grad * tangent).sum())


def test_the_first_call_of_a_writing_loss_draws_the_numbers_of_later_calls():
    def noisy(net, x):
        total = torch.zeros(2, dtype=x.dtype)
        total += nn.functional.dropout(net(x)).sum(0)
        return total.square().sum()

    net = fresh(small)
    batches = dp.stack(data())
    results = []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(dp.client_grads(noisy, net, batches, vmap=True).grads)
    assert_close(results[0], results[1])


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_training_a_table_that_shortens_its_rows_in_place_is_refused(layer):
    net = layer(4, 3, max_norm=0.1)
    before = net.weight.clone()
    with pytest.raises(RuntimeError, match="max_norm shortens the rows of 'weight'"):
        dp.federated_round(squares, net, dp.updaters.SGD(LR), torch.randint(4, (3, 5, 2)), steps=2)
    assert torch.equal(net.weight, before)


@pytest.mark.parametrize("vmap", [False, True])
@pytest.mark.parametrize("verb", ["evaluate", "maml"])
def test_no_grad_around_a_call_keeps_its_tangents(verb, vmap):
    model = dp.functional(small().double())
    x = torch.randn(4, 5, 3, dtype=torch.float64)
    start = model.flat().detach()
    direction = torch.randn_like(start)

    def loss(net, x):
        return net(x).square().mean()

    @torch.no_grad()
    def losses(vector):
        if verb == "evaluate":
            return dp.evaluate(loss, model.unflatten(vector), x, vmap=vmap)
        return dp.maml(loss, model.unflatten(vector), dp.updaters.SGD(0.1), x, x, vmap=vmap).losses

    _, tangent = torch.func.jvp(losses, (start,), (direction,))
    expected = (losses(start + 1e-6 * direction) - losses(start - 1e-6 * direction)) / 2e-6
    assert_close(tangent, expected, rtol=1e-5, atol=1e-7)


def test_a_norm_in_inference_mode_leaves_a_second_derivative_alone():
    def loss(net, x):
        with torch.inference_mode():
            net(x).norm()
        return net(x).square().mean()

    net, x = small().double(), torch.randn(4, 5, 3, dtype=torch.float64)
    params = list(net.parameters())
    direction = oracles.random_direction(params)

    def meta_loss():
        return dp.maml(loss, net, dp.updaters.SGD(0.1), x, x, vmap=False).losses.sum()

    grads = torch.autograd.grad(meta_loss(), params)
    found = sum((grad * step).sum() for grad, step in zip(grads, direction, strict=True))
    assert_close(float(found), float(oracles.finite_difference(meta_loss, params, direction)))


@pytest.mark.parametrize("vmap", [False, True])
def test_a_loss_may_take_a_jacobian_by_jacrev(vmap):
    def loss(net, x):
        return torch.func.jacrev(net)(x[0]).square().sum()

    net, x = small().double(), torch.randn(4, 5, 3, dtype=torch.float64)
    expected = torch.autograd.grad(loss(net, x[1]), list(net.parameters()), materialize_grads=True)
    assert_close(tuple(dp.gradient(loss, net, x[1]).grads.values()), expected)
    found = dp.client_grads(loss, net, x, vmap=vmap).grads
    assert_close(tuple(grads[1] for grads in found.values()), expected)
