import dataclasses

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.oracles import (
    assert_gradient,
    plain_gradient,
    plain_maml_losses,
    plain_training,
    trainable,
)
from tests.zoo import CASES

both = pytest.mark.parametrize("compile", [False, True])


def normalised(kind):
    norm = kind(6)
    nn.init.normal_(norm.weight, 1, 0.3)
    model = nn.Sequential(nn.Linear(4, 6), norm, nn.Tanh(), nn.Linear(6, 3)).double()
    return dataclasses.replace(CASES["mlp"](), model=model)


def episodes(case, tasks=3):
    return ([case.batch(5, seed + task) for task in range(tasks)] for seed in (0, 100))


def sgd(params):
    return torch.optim.SGD(params, 0.3)


SGD = dp.updaters.SGD(0.3)


def check_meta_gradient(kind, steps, compile):
    case = normalised(kind)
    support, query = episodes(case)

    def oracle():
        return plain_maml_losses(case.loss, case.model, sgd, support, query, steps)

    batches = dp.stack(support), dp.stack(query)
    tasks = dp.maml(case.loss, case.model, SGD, *batches, steps=steps, compile=compile)
    assert_close(tasks.losses, oracle())
    assert_gradient(tasks.losses.mean(), lambda: oracle().mean(), case.model.parameters())


@pytest.mark.slow
@both
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.BatchNorm1d])
def test_meta_gradient_matches_finite_differences(kind, steps, compile):
    check_meta_gradient(kind, steps, compile)


@pytest.mark.inductor
def test_meta_gradient_matches_finite_differences_in_native_code():
    check_meta_gradient(nn.LayerNorm, 1, compile=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "chunk_size", "compile"), [(1, 2, True), (2, 2, False), (2, None, True)]
)
def test_each_task_has_its_own_weights_buffers_and_batches(steps, chunk_size, compile):
    cases = [normalised(nn.BatchNorm1d) for _ in range(3)]
    nets, (loss, batch) = [case.model for case in cases], (cases[0].loss, cases[0].batch)
    support = [[batch(5, 10 * task + step) for step in range(steps)] for task in range(3)]
    query = [batch(4, 100 + task) for task in range(3)]
    tasks = dp.maml(
        loss,
        dp.stack(nets),
        dp.updaters.SGD(0.3, momentum=0.5),
        dp.per_step(dp.stack(map(dp.stack, support))),
        dp.stack(query),
        chunk_size=chunk_size,
        compile=compile,
    )
    for task, adapted in enumerate(dp.unstack(tasks.adapted)):
        expected, losses = plain_training(
            loss, nets[task], lambda p: torch.optim.SGD(p, 0.3, momentum=0.5), support[task]
        )
        assert_close((adapted.model.state_dict(), adapted.losses), (expected.state_dict(), losses))
        assert_close(tasks.losses[task], loss(expected, query[task]))


@both
@pytest.mark.parametrize("steps", [1, 2])
def test_first_order_gradient_is_the_query_gradient_at_the_adapted_weights(steps, compile):
    case = CASES["frozen_params"]()
    support, query = episodes(case, 1)
    options = {"steps": steps, "first_order": True, "compile": compile}
    dp.maml(
        case.loss, case.model, SGD, dp.stack(support), dp.stack(query), **options
    ).losses.backward()
    adapted, _ = plain_training(case.loss, case.model, sgd, support * steps)
    grads = {name: param.grad for name, param in trainable(case.model).items()}
    assert_close(grads, plain_gradient(case.loss, adapted, query[0])[1])


@both
@pytest.mark.parametrize("steps", [0, 1, 2])
def test_query_loss_aux_and_args(steps, compile):
    case = CASES["mlp"]()
    support, query = episodes(case)

    def loss(net, batch, scale):
        return scale * case.loss(net, batch)

    def query_loss(net, batch, scale):
        return net(batch[0]).mean() * scale, {"logits": net(batch[0])}

    batches = dp.stack(support), dp.stack(query)
    options = {"args": (2.0,), "steps": steps, "has_aux": True, "compile": compile}
    tasks = dp.maml(loss, case.model, SGD, *batches, query_loss=query_loss, **options)
    net = (
        plain_training(loss, case.model, sgd, [support[1]] * steps, 2.0)[0] if steps else case.model
    )
    assert_close(
        (tasks.losses[1], {"logits": tasks.aux["logits"][1]}), query_loss(net, query[1], 2)
    )
    assert tasks.adapted.losses.shape == (3, steps)


def test_one_loss_with_aux_serves_both_sets():
    case = CASES["mlp"]()
    support, query = episodes(case)

    def loss(net, batch):
        return case.loss(net, batch), batch[1]

    tasks = dp.maml(loss, case.model, SGD, dp.stack(support), dp.stack(query), has_aux=True)
    assert_close(tasks.aux, dp.stack(query)[1])
    assert_close(tasks.losses, plain_maml_losses(case.loss, case.model, sgd, support, query, 1))


NET, X = nn.Linear(2, 1), torch.ones(4, 3, 2)


@both
@pytest.mark.parametrize(
    ("model", "support", "query", "options", "error", "message"),
    [
        (NET, X, X[:3], {}, ValueError, "query has 3 tasks along axis 0 but support has 4"),
        (NET, (X, X[:2]), X, {}, ValueError, r"support\[1\] has 2 tasks"),
        (NET, X[:0], X[:0], {}, ValueError, "no tasks"),
        (dp.stack([NET] * 2), X, X, {}, ValueError, "the model has 2"),
        (NET, X, X.to("meta"), {}, ValueError, "query is on device meta"),
        (NET, X, X.cpu().numpy(), {}, TypeError, "query is a ndarray"),
        (NET, X, dp.per_step(X), {}, TypeError, "cannot be per_step"),
        (NET, X, X, {"chunk_size": 0}, ValueError, "chunk_size must be at least 1"),
        (NET, X, X, {"query_loss": lambda net, x: net(x)}, ValueError, "query loss must return a"),
        (NET, X, X, {"query_loss": lambda _, x: x.sum()}, ValueError, "query loss does not use"),
    ],
)
def test_bad_input_is_named(model, support, query, options, error, message, compile):
    with pytest.raises(error, match=message):
        dp.maml(lambda n, x: n(x).sum(), model, SGD, support, query, compile=compile, **options)
