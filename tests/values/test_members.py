"""A stack of models is indexed and called as a list of modules is."""

import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.oracles import flat, plain_client_grads, plain_maml_losses, plain_training, trainable


def mlp(*middle):
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 2)).double()


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def loss(net, batch):
    x, y = batch
    return F.mse_loss(net(x), y)


def parameters(nets):
    return [param for net in nets for param in net.parameters()]


def first_and_second_derivatives(output, inputs):
    grads = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    return grads, torch.autograd.grad(flat(grads).square().sum(), inputs)


@given(st.integers(-4, 3) | st.slices(4) | st.lists(st.integers(-4, 3), max_size=5))
def test_an_index_picks_what_it_picks_from_an_array(ids):
    models = dp.stack([mlp() for _ in range(4)])
    rows = torch.arange(4)[np.arange(4)[ids].tolist()]
    assert_close(models[ids].flat(), models.flat()[rows])


def test_tensors_arrays_and_masks_pick_members_and_keep_the_graph():
    nets = [mlp() for _ in range(3)]
    models = dp.stack(nets)
    mask = [True, False, True]
    for ids in (torch.tensor([0, 2]), np.array([0, 2]), range(0, 3, 2), mask, torch.tensor(mask)):
        assert_close(models[ids].flat(), dp.stack(nets[::2]).flat())
    models[torch.tensor(1)].flat().sum().backward()
    assert [net[0].bias.grad.sum().item() for net in nets] == [0, 4, 0]
    assert_close([model.params for model in models], [trainable(net) for net in nets])


def test_one_model_has_no_members_and_every_model_is_true():
    model, models = dp.functional(mlp()), dp.stack([mlp(), mlp()])
    for misuse in (len, iter, lambda model: model[0]):
        with pytest.raises(TypeError, match="not a stack"):
            misuse(model)
    for ids in ("0.bias", 1.0, True, (0, 1), None, [[0]], [0.5]):
        with pytest.raises(TypeError, match="An index must be"):
            models[ids]
    for ids in (2, -3, [2], [True]):
        with pytest.raises(IndexError):
            models[ids]
    assert model
    assert models[:0]
    assert len(models[:0]) == 0


@pytest.mark.parametrize("shared", [False, True])
def test_a_call_has_the_values_and_derivatives_of_a_loop(shared):
    nets = [mlp(nn.LayerNorm(4)) for _ in range(3)]
    x = (randn(5, 3) if shared else randn(3, 5, 3)).requires_grad_()
    inputs = [x, *parameters(nets)]
    expected = torch.stack([net(x if shared else x[i]) for i, net in enumerate(nets)])
    output = dp.stack(nets)(input=dp.shared(x) if shared else x)
    assert_close(output, expected)
    assert_close(
        first_and_second_derivatives(output, inputs), first_and_second_derivatives(expected, inputs)
    )


def test_run_takes_and_returns_pytrees_and_each_members_buffers():
    def fn(net, batch, scale, *, teacher):
        return {"out": scale * net(batch["x"]) - teacher(batch["y"]), "name": "a"}

    nets, teacher = [mlp(nn.BatchNorm1d(4)) for _ in range(3)], mlp()
    models, x, y = dp.stack(nets), randn(3, 5, 3), randn(5, 3)
    output, after = models.run(fn, {"x": x, "y": dp.shared(y)}, 2.0, teacher=teacher)
    assert not models.buffers["1.running_mean"].any()
    for i, net in enumerate(nets):
        assert_close(output["out"][i], fn(net, {"x": x[i], "y": y}, 2.0, teacher=teacher)["out"])
        assert_close(after[i].buffers, dict(net.named_buffers()))
    assert output["name"] == "a"


def test_members_that_share_their_weights_still_draw_their_own_dropout():
    net = nn.Sequential(nn.Dropout(), nn.Linear(200, 1))
    models = dp.functional(net).replace(params={"1.bias": torch.zeros(4, 1)})
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(models(dp.shared(torch.ones(200))))
    assert len(runs[0].unique()) == 4
    assert_close(runs[0], runs[1])


def test_a_write_to_an_input_does_not_reach_the_caller():
    nets = [nn.Sequential(nn.ReLU(inplace=True), nn.Linear(2, 1)) for _ in range(2)]
    x = -torch.ones(2, 2)
    assert_close(dp.stack(nets)(x), torch.stack([net[1].bias for net in nets]))
    assert x.eq(-1).all()


def test_a_residual_sum_in_place_works_on_a_shared_input():
    def fn(net, x):
        hidden = net[0](x)
        hidden[:, :2] += net[2](hidden.tanh())
        return hidden

    net, x, biases = mlp(), randn(5, 3), randn(3, 2)
    models = dp.functional(net).replace(params={"2.bias": biases})
    output, _ = models.run(fn, dp.shared(x))
    assert_close(output, torch.stack([model.run(fn, x)[0] for model in models]))


def test_code_that_vmap_cannot_run_loops_with_a_warning():
    def fn(net, x):
        return net(x) if x.sum() > 0 else -net(x)

    nets, x = [mlp() for _ in range(4)], randn(4, 3)
    with pytest.warns(UserWarning, match="in a loop over the members: Python branches"):
        output, _ = dp.stack(nets).run(fn, x)
    assert_close(output, torch.stack([fn(net, row) for net, row in zip(nets, x, strict=True)]))


@pytest.mark.parametrize("through", ["run", "evaluate"])
@pytest.mark.parametrize("source", ["counter", "numpy"])
def test_state_that_each_member_reads_anew_is_not_read_once_for_all(through, source):
    calls, rng = [], np.random.default_rng(0)

    def fn(net, x):
        if source == "numpy":
            return net(x) * 0 + rng.normal()
        calls.append(None)
        return net(x) * 0 + len(calls)

    models, x = dp.stack([nn.Linear(1, 1).double() for _ in range(3)]), randn(3, 1)
    with pytest.warns(UserWarning, match="in a loop"):
        output = models.run(fn, x)[0] if through == "run" else dp.evaluate(fn, models, x)
    expected = np.random.default_rng(0).normal(size=3) if source == "numpy" else [1.0, 2.0, 3.0]
    assert output.flatten().tolist() == list(expected)


class WrongUnderVmap(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def vmap(info, in_dims, x):
        return x.flip(0), in_dims[0]


def test_a_wrong_result_of_vmap_is_noticed_on_first_use():
    nets, x = [mlp() for _ in range(3)], randn(3, 5, 3)
    with pytest.warns(UserWarning, match="not that of plain torch"):
        output, _ = dp.stack(nets).run(lambda net, x: net(WrongUnderVmap.apply(x)), x)
    assert_close(output, torch.stack([net(row) for net, row in zip(nets, x, strict=True)]))


def test_an_argument_without_the_member_axis_is_named():
    models = dp.stack([mlp(), mlp()])
    with pytest.raises(ValueError, match=r"args\[0\] has shape \(5, 3\).* 2 members.*shared"):
        models(randn(5, 3))
    with pytest.raises(ValueError, match="at least one member"):
        models[:0](randn(0, 3))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        models(randn(2, 7))


def test_tensors_do_not_escape_in_an_object_that_is_no_pytree():
    class Cache:
        def __init__(self, keys):
            self.keys = keys

    models = dp.stack([mlp(), mlp()])
    (output, cache), _ = models.run(lambda net, x: (net(x), Cache(x)), randn(2, 3))
    assert output.shape == (2, 2)
    with pytest.raises(AttributeError, match="no pytree"):
        _ = cache.keys


def test_a_call_composes_with_transforms_and_verbs():
    base, hypernet = dp.functional(mlp()), nn.Linear(2, 26).double()
    codes, x = randn(4, 3, 2), randn(5, 3)

    def stacked(hypernet, codes):
        return base.unflatten(hypernet(codes))(dp.shared(x)).square().mean()

    def looped(hypernet, codes):
        return torch.stack([base.unflatten(row)(x) for row in hypernet(codes)]).square().mean()

    _, expected = plain_client_grads(looped, hypernet, list(codes))
    for options in ({}, {"compile": True}):
        assert_close(dp.client_grads(stacked, hypernet, codes, **options).grads, expected)
    for transform in (torch.func.grad, torch.func.jacfwd):
        actual = transform(stacked, argnums=1)(hypernet, codes[0])
        assert_close(actual, transform(looped, argnums=1)(hypernet, codes[0]))


def test_unflatten_inverts_flat_and_keeps_the_graph():
    model, vectors = dp.functional(mlp()), randn(3, 26).requires_grad_()
    assert_close(model.unflatten(vectors).flat(), vectors)
    assert_close(model.unflatten(vectors).unflatten(model.flat()).params, model.params)
    assert_close(dp.ravel(model.unflatten(vectors))[0], vectors)
    x = randn(3, 5, 3)
    assert torch.autograd.gradcheck(lambda vectors: model.unflatten(vectors)(x), vectors)
    for wrong in (randn(25), randn(2, 3, 26), randn()):
        with pytest.raises(ValueError, match=r"\(26,\) or \(members, 26\)"):
            model.unflatten(wrong)
    normed = dp.stack([mlp(nn.BatchNorm1d(4)) for _ in range(2)])
    with pytest.raises(ValueError, match="own buffers"):
        normed.unflatten(randn(34))
    with pytest.raises(ValueError, match="one length"):
        normed.unflatten(randn(3, 34))


def test_evaluate_keeps_the_graph_of_made_weights():
    model, x = dp.functional(mlp()), randn(3, 5, 3)
    vectors = nn.Parameter(randn(3, 26))
    output = dp.evaluate(lambda net, x: net(x), model.unflatten(vectors), x)
    expected = torch.stack([model.unflatten(vectors[i])(x[i]) for i in range(3)])
    assert_close(
        torch.autograd.grad(output.sum(), vectors), torch.autograd.grad(expected.sum(), vectors)
    )


@pytest.mark.parametrize("picked", [False, True])
def test_evaluate_keeps_the_graph_of_a_table_with_a_row_for_each_member(picked):
    table = nn.Parameter(randn(3, 2))
    models = dp.functional(mlp()).replace(params={"2.bias": table[[2, 0, 1]] if picked else table})
    dp.evaluate(lambda net, x: net(x), models, randn(3, 5, 3)).sum().backward()
    assert table.grad.eq(5).all()


def partial_stack(name):
    """A stack whose members differ in the tensor `name` alone, and its members as modules."""
    net = mlp(nn.BatchNorm1d(4))
    net[1].weight.requires_grad_(False)
    values = randn(3, *net.state_dict()[name].shape).abs()
    nets = [copy.deepcopy(net) for _ in range(3)]
    for member, value in zip(nets, values, strict=True):
        member.state_dict()[name].copy_(value)
    kind = "buffers" if "running" in name else "params"
    return dp.functional(net).replace(**{kind: {name: values}}), nets


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *itertools.product(
            ["0.weight", "3.bias", "1.weight", "1.running_var"],
            [{"vmap": False}, {"chunk_size": 2}],
        ),
        pytest.param("3.bias", {"compile": True}, marks=pytest.mark.slow),
    ],
)
def test_every_verb_takes_a_client_axis_on_only_some_tensors(name, options):
    models, nets = partial_stack(name)
    data = randn(3, 5, 3), randn(3, 5, 2)
    batches = dp.unstack(data)
    sgd, optimizer = dp.updaters.SGD(0.1), lambda params: torch.optim.SGD(params, 0.1)

    losses, grads = plain_client_grads(loss, nets, batches)
    assert_close(dp.evaluate(loss, models, data, **options), losses)
    assert_close(dp.client_grads(loss, models, data, **options).grads, grads)
    stats = dp.client_stats(loss, models, data, **options)
    assert_close(stats.sum, {name: grad.sum(0) for name, grad in grads.items()})

    pairs = list(zip(nets, batches, strict=True))
    scores = [plain_maml_losses(loss, net, optimizer, [b], [b], 2) for net, b in pairs]
    assert_close(
        dp.maml(loss, models, sgd, data, data, steps=2, **options).losses, torch.cat(scores)
    )
    trained = [plain_training(loss, net, optimizer, [b] * 2)[0].state_dict() for net, b in pairs]
    mean = dp.federated_round(loss, models, sgd, data, steps=2, **options).model.state_dict()
    for key, value in mean.items():
        assert_close(
            value.double(), torch.stack([state[key] for state in trained]).double().mean(0)
        )


def test_a_shared_parameter_is_an_expanded_view_by_which_later_calls_can_be_differentiated():
    net, x, biases = mlp(), randn(3, 5, 3), randn(3, 2).requires_grad_()
    models = dp.functional(net).replace(params={"2.bias": biases})
    weight = models.params["0.weight"]
    assert weight.shape == (3, 4, 3)
    assert weight.data_ptr() == net[0].weight.data_ptr()
    own, total = torch.autograd.grad(models(x).square().sum(), [weight, net[0].weight])
    for i, model in enumerate(models):
        assert_close(own[i], torch.autograd.grad(model(x[i]).square().sum(), net[0].weight)[0])
    assert_close(total, own.sum(0))
    assert_close(dp.ravel(models)[0], models.flat())
