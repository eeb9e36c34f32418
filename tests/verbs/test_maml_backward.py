"""`maml(backward=True)` against a loop of plain autograd."""

import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from diffparams.methods import Checkpoint
from diffparams.updaters import SGD
from tests.oracles import peak_bytes

TASKS = 5


def loss(net, x, scale=1.0, shift=0.0):
    return (scale * net(x) - x.sin() + shift).square().mean()


def plain_losses(net, support, query, lr, scale, shifts, steps=2):
    losses = []
    for xs, xq, shift in zip(support, query, shifts, strict=True):
        params = dict(net.named_parameters())

        def call(x, params=params):
            return torch.func.functional_call(net, params, x)

        for _ in range(steps):
            value = loss(call, xs, scale, shift)
            grads = torch.autograd.grad(value, list(params.values()), create_graph=True)
            params |= {n: p - lr * g for (n, p), g in zip(params.items(), grads, strict=True)}
        losses.append(loss(call, xq, scale, shift))
    return torch.stack(losses)


def problem():
    net = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)).double()
    support, query = torch.randn(2, TASKS, 4, 2, dtype=torch.float64)
    return net, support, query


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def lazily(batches):
    return dp.clients(batch for batch in batches)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "options"),
    [
        (lambda x: x, {}),
        (lambda x: x, {"chunk_size": 2, "progress": True}),
        (lambda x: x, {"vmap": False}),
        (lambda x: x, {"chunk_size": 3, "method": Checkpoint()}),
        (lambda x: x, {"chunk_size": 3, "compile": True}),
        (lambda x: dp.clients(list(x)), {"chunk_size": 2}),
        (lazily, {"chunk_size": 2}),
    ],
    ids=["whole", "chunks", "loop", "checkpoint", "compiled", "clients", "generator"],
)
def test_it_adds_the_gradient_of_the_mean_to_every_input(form, options):
    (net, support, query), log_lr, scale = problem(), leaf(-2.0), leaf(1.5)
    shifts = leaf([0.1 * task for task in range(TASKS)])
    leaves = [*net.parameters(), log_lr, scale, shifts, support.requires_grad_()]
    expected = plain_losses(net, support.tanh(), query, log_lr.exp(), scale, shifts)
    grads = torch.autograd.grad(expected.mean(), leaves)

    for tensor in leaves[1:]:
        tensor.grad = torch.ones_like(tensor)
    earlier = scale.grad
    sets = form(support.tanh()), form(query)
    given = {"args": (scale,), "client_args": (shifts,), "steps": 2, "backward": True}
    tasks = dp.maml(loss, net, SGD(log_lr.exp()), *sets, **given, **options)
    assert_close([tensor.grad for tensor in leaves], [grads[0], *(g + 1 for g in grads[1:])])
    assert_close(tasks.losses, expected)
    assert scale.grad is earlier
    assert not tasks.losses.requires_grad
    assert tasks.adapted.losses.shape == (TASKS, 2)
    assert tasks.adapted.model is None
    assert "losses" in repr(tasks)


@pytest.mark.parametrize("form", [lambda x: x, lazily], ids=["stacked", "generator"])
def test_a_tensor_that_the_loss_closes_over_gets_its_gradient(form):
    (net, support, query), root = problem(), leaf(0.3)
    leaves = [*net.parameters(), root]
    expected = plain_losses(net, support, query, 0.1 * root, root.exp(), [root] * TASKS, 1)
    scale = root.exp()

    def closing(net, x):
        return loss(net, x, scale, root)

    sets = form(support), form(query)
    dp.maml(closing, net, SGD(0.1 * root), *sets, chunk_size=2, backward=True)
    assert_close([t.grad for t in leaves], list(torch.autograd.grad(expected.mean(), leaves)))


def test_a_stack_gets_each_tasks_share_and_its_hook_runs_once():
    (net, support, query), seen = problem(), []
    models = dp.stack([net] * TASKS)
    net[0].weight.register_hook(seen.append)
    dp.maml(loss, models, SGD(0.1), support, query, steps=2, chunk_size=2, backward=True)
    assert len(seen) == 1
    expected = plain_losses(net, support, query, 0.1, 1.0, [0.0] * TASKS).mean()
    params = list(net.parameters())
    assert_close([p.grad for p in params], list(torch.autograd.grad(expected, params)))


def test_aux_and_taps_come_back_without_a_graph():
    net, support, query = problem()
    options = {"has_aux": True, "taps": ["1"], "chunk_size": 2}

    def run(**more):
        tasks = dp.maml(
            lambda net, x: (loss(net, x), net(x)), net, SGD(0.1), support, query, **options, **more
        )
        return tasks.aux, tasks.taps["1"][0].grad

    found = run(backward=True)
    assert_close(found, run())
    assert not any(tensor.requires_grad for tensor in found)


@pytest.mark.parametrize("where", ["a later chunk", "behind the inputs"])
def test_an_error_leaves_every_grad_as_it_was(where):
    (net, support, query), captured, root, calls = problem(), leaf(1.0), leaf(-2.0), []
    lr = root.exp()

    def failing(net, x):
        calls.append(None)
        if where == "a later chunk" and len(calls) > 6:
            raise RuntimeError("inplace or not, no luck")
        return loss(net, x, captured)

    if where == "behind the inputs":
        lr.detach().mul_(1)
    earlier = captured.grad = torch.full_like(captured, 7)
    net[2].bias.grad = torch.ones_like(net[2].bias)
    with pytest.raises(RuntimeError, match="inplace"):
        dp.maml(failing, net, SGD(lr), support, query, vmap=False, backward=True)
    assert captured.grad is earlier
    assert earlier == 7
    assert (net[2].bias.grad == 1).all()
    assert all(t.grad is None for t in (root, *net[0].parameters(), net[2].weight))


def test_places_without_a_backward_pass_are_refused():
    net, support, query = problem()

    def run(model=net, lr=0.1, backward=True):
        return dp.maml(loss, model, SGD(lr), support, query, backward=backward).losses.mean()

    with torch.no_grad(), pytest.raises(RuntimeError, match="they are off"):
        run()
    with pytest.raises(RuntimeError, match=r"under a torch\.func transform"):
        torch.func.grad(lambda lr: run(lr=lr))(leaf(0.1))
    with pytest.raises(RuntimeError, match="in another loss"):
        dp.gradient(lambda net, _: run(net), net, support)
    with pytest.raises(RuntimeError, match="nothing that requires grad"):
        run(dp.detach(net))
    with pytest.raises(TypeError, match="True or False"):
        run(backward="yes")
    assert all(param.grad is None for param in net.parameters())


def test_explain_plans_chunks_and_changes_no_grad():
    net, x = nn.Linear(256, 256), torch.empty(1, 64, 256).normal_().expand(2**16, -1, -1)
    given = loss, net, SGD(0.1), x, x
    assert dp.explain(dp.maml, *given, vmap=True).chunk_size == len(x)
    assert dp.explain(dp.maml, *given, vmap=True, backward=True).chunk_size < len(x) / 4
    assert net.weight.grad is None


@pytest.mark.cpu
@pytest.mark.parametrize("learns", ["weights", "rate"])
@pytest.mark.parametrize("options", [{"vmap": False}, {"vmap": True, "chunk_size": 2}], ids=str)
def test_memory_does_not_grow_with_the_tasks(options, learns):
    net, lr = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128)), leaf(0.1)
    model = net if learns == "weights" else dp.detach(net)

    def peak(tasks):
        x = torch.randn(tasks, 8, 128)
        net.zero_grad()
        return peak_bytes(lambda: dp.maml(loss, model, SGD(lr), x, x, backward=True, **options))

    # The first call also tries the loss in plain torch.
    peak(2)
    gc.disable()
    try:
        assert peak(12) < 1.05 * peak(4)
    finally:
        gc.enable()
