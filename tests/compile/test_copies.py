"""Differentiable calls share programs too, and no copy of a client adds to their gradients."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.clients.cases import batches, loss, mlp
from tests.oracles import (
    assert_gradient,
    flat,
    plain_client_grads,
    plain_maml_losses,
    plain_training,
)

SGD = dp.updaters.SGD(0.3, momentum=0.5)


def sgd(params, lr=0.3):
    return torch.optim.SGD(params, lr, 0.5)


def meta_gradient(steps, form=dp.stack, **fixed):
    def check(net, own, **options):
        job = loss, net, SGD, form(own), form(own[::-1])
        found = dp.maml(*job, steps=steps, **fixed, **options).losses

        def oracle():
            return plain_maml_losses(loss, net, sgd, own, own[::-1], steps).square().sum()

        assert_close(found.square().sum(), oracle())
        assert_gradient(found.square().sum(), oracle, net.parameters())

    return check


def in_chunks(net, own, **options):
    net.zero_grad()
    dp.maml(loss, net, SGD, dp.stack(own), dp.stack(own), backward=True, **options)
    value = sum((p * p.grad).sum() for p in net.parameters())
    assert_gradient(
        value, lambda: plain_maml_losses(loss, net, sgd, own, own, 1).mean(), net.parameters()
    )


def truncated_rate(net, own, **options):
    lr = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    job = loss, dp.detach(dp.functional(net)), dp.updaters.SGD(lr), dp.stack(own), dp.stack(own)
    found = dp.maml(*job, steps=2, method=dp.methods.Truncate(1), **options).losses
    once = [plain_training(loss, net, sgd, [batch])[0] for batch in own]

    def oracle():
        pairs = zip(once, own, strict=True)
        return sum(
            plain_maml_losses(loss, n, lambda p: sgd(p, lr.item()), [b], [b], 1) for n, b in pairs
        ).sum()

    assert_gradient(found.sum(), oracle, [lr])


def own_models(net, own, **options):
    nets = [mlp() for _ in own]
    found = dp.maml(loss, dp.stack(nets), SGD, dp.stack(own), dp.stack(own), steps=2, **options)

    def oracle():
        return plain_maml_losses(loss, nets[-1], sgd, own[-1:], own[-1:], 2).sum()

    assert_gradient(found.losses.sum(), oracle, nets[-1].parameters())


def learned_data(net, own, **options):
    x, y = dp.stack(own)
    found = dp.maml(loss, net, SGD, (x.requires_grad_(), y), dp.stack(own), **options).losses

    def oracle():
        return plain_maml_losses(loss, net, sgd, zip(x.detach(), y, strict=True), own, 1).sum()

    assert_gradient(found.sum(), oracle, [x])


def gradients(net, own, **options):
    found = dp.client_grads(loss, net, dp.stack(own), create_graph=True, **options).flat()

    def oracle():
        return flat(plain_client_grads(loss, net, own)[1]).square().sum()

    assert_gradient(found.square().sum(), oracle, net.parameters())


def clipped_sum(net, own, **options):
    found = dp.client_stats(loss, net, dp.stack(own), clip=0.2, create_graph=True, **options)

    def oracle():
        rows = torch.cat([g.flatten(1) for g in plain_client_grads(loss, net, own)[1].values()], 1)
        return ((0.2 / rows.norm(dim=1)).clamp(max=1) @ rows).sin().sum()

    assert_gradient(flat(found.sum).sin().sum(), oracle, net.parameters())


def a_round(net, own, **options):
    found = dp.federated_round(loss, net, SGD, dp.stack(own), steps=2, create_graph=True, **options)

    def oracle():
        trained = [plain_training(loss, net, sgd, [batch] * 2)[0] for batch in own]
        return torch.stack([flat(one.parameters()) for one in trained]).mean(0).sin().sum()

    assert_gradient(flat(found.model.params).sin().sum(), oracle, net.parameters())


CHECKS = {
    "one step": meta_gradient(1),
    "steps": meta_gradient(3),
    "listed": meta_gradient(1, dp.clients),
    "checkpoint": meta_gradient(3, method=dp.methods.Checkpoint(1)),
    **{f.__name__: f for f in (in_chunks, truncated_rate, own_models, learned_data)},
    **{f.__name__: f for f in (gradients, clipped_sum, a_round)},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize(("count", "size"), [(13, None), (7, 3)])
def test_any_number_of_clients_has_the_right_gradient(name, count, size):
    CHECKS[name](mlp(), batches(*[3] * count), compile=True, chunk_size=size)


def with_aux(net, batch):
    return loss(net, batch), {"first": batch[0][0]}


@pytest.mark.slow
def test_no_part_of_a_result_holds_a_copy():
    net, data = mlp(nn.BatchNorm1d(12)), dp.stack(batches(*[3] * 7))
    net[0].bias.requires_grad_(False)
    options = {"has_aux": True, "taps": ["0"]}
    for verb, job in ((dp.maml, (SGD, data, data)), (dp.client_grads, (data,))):
        found, expected = (
            torch.utils._pytree.tree_leaves(verb(with_aux, net, *job, **options, compile=compile))
            for compile in (True, False)
        )
        assert_close(found, expected)


def custom(backward):
    class Custom(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.clone())
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    Custom.backward = staticmethod(lambda ctx, grad: backward(grad))
    return Custom.apply


DOUBLING = {
    "linear": custom(lambda grad: 2 * grad),
    "affine": custom(lambda grad: grad + 1),
    "normalising": custom(lambda grad: 2 * grad / grad.abs()),
    "clamped": custom(lambda grad: grad.clamp(min=2)),
}
"""Each makes 2 of a gradient of 1. Only the first makes 0 of 0."""


@pytest.mark.slow
@pytest.mark.parametrize("kind", DOUBLING)
@pytest.mark.parametrize("options", [{}, {"chunk_size": 4}, {"steps": 2}], ids=str)
def test_a_custom_backward_pass_gets_nothing_from_a_copy(kind, options):
    double = DOUBLING[kind]

    def query_loss(net, batch):
        return double(loss(net, batch))

    net, own = mlp(), batches(*[3] * 7)
    job = loss, net, SGD, dp.stack(own), dp.stack(own)

    def twice():
        return 2 * plain_maml_losses(loss, net, sgd, own, own, options.get("steps", 1)).sum()

    for _ in ("traced", "cached"):
        found = dp.maml(*job, query_loss=query_loss, compile=True, **options).losses
        assert_gradient(found.sum(), twice, [net[0].weight])


@pytest.mark.parametrize("steps", [1, 2])
def test_a_loss_that_runs_uncompiled_gets_no_copy(steps):
    def query_loss(net, batch):
        return DOUBLING["affine"](loss(net, batch)) * eval("1")

    net, own = mlp(), batches(*[3] * 7)
    job = loss, net, SGD, dp.stack(own), dp.stack(own)
    with pytest.warns(UserWarning, match="uncompiled"):
        found = dp.maml(*job, query_loss=query_loss, steps=steps, compile=True).losses

    def twice():
        return 2 * plain_maml_losses(loss, net, sgd, own, own, steps).sum()

    assert_gradient(found.sum(), twice, [net[0].weight])


@pytest.mark.parametrize("method", [dp.methods.Implicit(), dp.methods.Forward()], ids=repr)
def test_a_method_with_a_backward_pass_of_its_own_gets_no_copy(method):
    data = dp.stack(batches(*[3] * 7))
    options = {"steps": 2, "method": method, "proximal": 1.0, "compile": True}
    assert dp.explain(dp.maml, loss, mlp(), SGD, data, data, **options).chunk_size == 7
