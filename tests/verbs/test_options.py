"""The executor's options mean the same in every verb, vectorised and in a loop."""

import pytest
import torch
from torch.testing import assert_close

import diffparams as dp
from tests.clients.cases import batch, batches, loss, mlp
from tests.oracles import assert_gradient, plain_client_grads, plain_gradient, plain_training

SGD = dp.updaters.SGD(0.3)
VERBS = {
    "client_grads": lambda loss, net, data, **more: dp.client_grads(loss, net, data, **more),
    "client_stats": lambda loss, net, data, **more: dp.client_stats(loss, net, data, **more),
    "federated_round": lambda loss, net, data, **more: dp.federated_round(
        loss, net, SGD, data, **more
    ),
    "maml": lambda loss, net, data, **more: dp.maml(loss, net, SGD, data, data, **more),
}
every_verb = pytest.mark.parametrize("verb", VERBS)
both_ways = pytest.mark.parametrize("vmap", [True, False], ids=["vmap", "loop"])


def sgd(params):
    return torch.optim.SGD(params, 0.3)


def scaled(net, batch, shift, scale):
    return scale["by"] * loss(net, batch) + shift


def with_aux(net, batch, *args):
    return scaled(net, batch, *args), {"logits": net(batch[0]).sum(0)}


def forms(sizes):
    """The clients' batches one by one, and as the verb takes them."""
    own = batches(*sizes)
    return own, dp.stack(own) if len(set(sizes)) == 1 else dp.clients(own)


@pytest.mark.slow
@every_verb
@both_ways
@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("sizes", [(4, 4, 4), (2, 5, 2)], ids=["equal", "unequal"])
def test_client_args_and_aux_reach_their_own_client(verb, vmap, compile, sizes):
    net, (own, data), scales = mlp(), forms(sizes), torch.tensor([0.5, 1, 2]).double()
    options = {"args": (3.0,), "client_args": ({"by": scales},), "has_aux": True}
    found = VERBS[verb](with_aux, net, data, vmap=vmap, compile=compile, chunk_size=2, **options)

    given = [(b, 3.0, {"by": scale}) for b, scale in zip(own, scales, strict=True)]
    trained = [plain_training(scaled, net, sgd, [b], *rest)[0] for b, *rest in given]
    scored = trained if verb == "maml" else [net] * 3
    outputs = [with_aux(one, *inputs) for one, inputs in zip(scored, given, strict=True)]
    assert_close(found.losses, torch.stack([value for value, _ in outputs]))
    assert_close(found.aux["logits"], torch.stack([aux["logits"] for _, aux in outputs]))
    grads = torch.stack([plain_gradient(scaled, net, *one)[1]["0.weight"] for one in given])
    weights = torch.stack([one[0].weight for one in trained])
    if verb == "client_grads":
        assert_close(found.grads["0.weight"], grads)
    elif verb == "client_stats":
        assert_close(found.sum["0.weight"], grads.sum(0))
    elif verb == "federated_round":
        assert_close(found.model.params["0.weight"], weights.mean(0))
    else:
        assert_close(found.adapted.model.params["0.weight"], weights)


@every_verb
@both_ways
def test_taps_give_each_clients_values_and_gradients(verb, vmap):
    net, (own, data) = mlp(), forms((4, 4, 4))
    (call,) = VERBS[verb](loss, net, data, taps=["0"], vmap=vmap, chunk_size=2).taps["0"]
    for (x, y), value, grad in zip(own, call.value, call.grad, strict=True):
        hidden = net[0](x)
        assert_close(value, hidden)
        assert_close(grad, torch.autograd.grad(loss(net[1:], (hidden, y)), hidden)[0])


@every_verb
@both_ways
def test_progress_counts_the_clients(verb, vmap, capsys):
    VERBS[verb](loss, mlp(), forms((2, 5, 2))[1], progress=True, vmap=vmap)
    assert "3/3" in capsys.readouterr().err


@every_verb
@pytest.mark.parametrize(
    ("client_args", "error", "words"),
    [
        ((torch.ones(2),), ValueError, r"client_args\[0\] has 2"),
        ((1.5,), ValueError, r"client_args\[0\] has no axis.*args"),
        (torch.ones(3), TypeError, "client_args"),
    ],
)
def test_client_args_without_a_row_for_each_client_are_named(verb, client_args, error, words):
    with pytest.raises(error, match=words):
        VERBS[verb](loss, mlp(), batch(3, 4), client_args=client_args)


def branching(net, batch):
    return loss(net, batch) * (2 if batch[0].sum() > 0 else 1)


@every_verb
def test_vmap_true_raises_where_the_default_warns_and_false_is_silent(verb):
    net, data = mlp(), batch(3, 4)
    with pytest.raises(RuntimeError, match=r"vmap=True.*test_options.py:\d+.*branches"):
        VERBS[verb](branching, net, data, vmap=True)
    with pytest.warns(UserWarning, match="in a loop") as warned:
        expected = VERBS[verb](branching, net, data)
    assert len(warned) == 1
    assert_close(VERBS[verb](branching, net, data, vmap=False).losses, expected.losses)
    with pytest.raises(TypeError, match="True, False or None"):
        VERBS[verb](loss, net, data, vmap="auto")


@every_verb
@pytest.mark.parametrize("vmap", [None, True, False])
@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_a_bug_in_the_loss_arrives_once_as_itself(verb, vmap, compile):
    def typo(net, batch):
        return loss(net, batch) + {}["typo"]

    with pytest.raises(KeyError, match="typo") as caught:
        VERBS[verb](typo, mlp(), batch(3, 4), vmap=vmap, compile=compile)
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)


@both_ways
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("lazy", [False, True], ids=["lists", "generators"])
def test_the_meta_gradient_over_unequal_tasks_matches_finite_differences(vmap, steps, lazy):
    net, support, query = mlp(), batches(2, 5, 2, 2), batches(3, 3, 4, 3)

    def oracle():
        nets = [plain_training(loss, net, sgd, [one] * steps)[0] for one in support]
        return torch.stack(list(map(loss, nets, query))).detach()

    tasks = [dp.clients(iter(own) if lazy else own) for own in (support, query)]
    found = dp.maml(loss, net, SGD, *tasks, steps=steps, vmap=vmap)
    assert_close(found.losses, oracle())
    assert_gradient(found.losses.mean(), lambda: oracle().mean(), net.parameters())


def test_a_task_without_a_query_set_is_named():
    with pytest.raises(ValueError, match="task 2 has no query"):
        dp.maml(loss, mlp(), SGD, dp.clients(batches(2, 3, 4)), batch(2, 3))


def test_adapt_stacks_aux_over_the_steps():
    net, own, args = mlp(), batches(4, 4, 4), (3.0, {"by": 2.0})
    found = dp.adapt(with_aux, net, SGD, dp.per_step(dp.stack(own)), args=args, has_aux=True)
    before = [net, *(plain_training(scaled, net, sgd, own[:n], *args)[0] for n in (1, 2))]
    logits = [one(x).sum(0) for one, (x, _) in zip(before, own, strict=True)]
    assert_close(found.aux["logits"], torch.stack(logits))


@both_ways
def test_a_rounds_aux_is_the_mean_over_each_clients_steps(vmap):
    def counting(net, batch):
        return loss(net, batch), batch[1].sum()

    own = [batch(steps, 4) for steps in (3, 1, 2)]
    data = dp.clients([dp.per_step(one) for one in own])
    found = dp.federated_round(counting, mlp(), SGD, data, has_aux=True, vmap=vmap)
    assert_close(found.aux, torch.stack([y.sum(1).float().mean() for _, y in own]))


@both_ways
def test_gradients_flow_to_client_args(vmap):
    net, (own, data) = mlp(), forms((2, 5, 2))
    scales = torch.ones(3, dtype=torch.float64, requires_grad=True)
    options = {"args": (0.0,), "client_args": ({"by": scales},), "create_graph": True}
    dp.client_grads(scaled, net, data, vmap=vmap, **options).grads["0.weight"].sum().backward()
    assert_close(scales.grad, plain_client_grads(loss, net, own)[1]["0.weight"].sum((1, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["client_grads", "maml"])
def test_a_verb_that_is_compiled_whole_still_sees_what_changed(verb):
    net, data = mlp(), batch(3, 4)
    for shift, own in [(0.0, data), (1.0, data), (1.0, batch(2, 5)), (0.0, data)]:
        options = {"args": (shift, {"by": 2.0})}
        found = VERBS[verb](scaled, net, own, compile=True, **options)
        assert_close(found.losses, VERBS[verb](scaled, net, own, vmap=False, **options).losses)
    with pytest.raises(ValueError, match="has 2 (clients|tasks)"):
        VERBS[verb](scaled, net, (data[0], data[1][:2]), compile=True, **options)
    with pytest.raises(ValueError, match="chunk_size"):
        VERBS[verb](scaled, net, data, compile=True, chunk_size=0, **options)
