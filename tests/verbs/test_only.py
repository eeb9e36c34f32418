"""`only=` in every verb, and patterns in mappings of rates and bounds."""

import copy
import fnmatch
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.oracles import (
    assert_gradient,
    flat,
    peak_bytes,
    plain_client_grads,
    plain_gradient,
    plain_maml_losses,
    plain_training,
)
from tests.zoo import CASES

HEAD = ["2.weight", "2.bias"]


def training_only(module, names):
    net = copy.deepcopy(module)
    for name, param in net.named_parameters():
        param.requires_grad_(name in names)
    return net


def sgd(params):
    return torch.optim.SGD(params, 0.3, momentum=0.5)


SGD = dp.updaters.SGD(0.3, momentum=0.5)


@given(data=st.data())
def test_any_subset_gets_the_gradients_of_a_module_with_the_others_frozen(data):
    kinds = ["frozen_params", "tied_weights", "batch_norm", "weight_norm", "lstm"]
    case = CASES[data.draw(st.sampled_from(kinds))]()
    every = [name for name, _ in case.model.named_parameters()]
    names = data.draw(st.lists(st.sampled_from(every), min_size=1, unique=True))
    batches = [case.batch(4, seed) for seed in range(3)]
    losses, grads = plain_client_grads(case.loss, training_only(case.model, names), batches)

    found = dp.client_grads(case.loss, case.model, dp.stack(batches), only=names)
    assert list(found.grads) == list(grads)
    assert not found.losses.requires_grad
    assert_close((found.losses, found.grads), (losses, grads))
    one = dp.gradient(case.loss, case.model, batches[0], only=names)
    assert_close(one.grads, {name: grad[0] for name, grad in grads.items()})
    assert list(one.model.params) == list(dp.functional(case.model).params)


@pytest.mark.parametrize("options", [{}, {"vmap": False}, {"compile": True}])
def test_norms_sums_and_dots_cover_the_chosen_parameters(options):
    case = CASES["mlp"]()
    batches = [case.batch(4, seed) for seed in range(3)]
    _, grads = plain_client_grads(case.loss, training_only(case.model, HEAD), batches)
    rows = torch.cat([grad.flatten(1) for grad in grads.values()], 1)
    first = {name: grad[0] for name, grad in grads.items()}
    stats = dp.client_stats(
        case.loss, case.model, dp.stack(batches), only="2.*", dot=first, **options
    )
    assert_close(stats.norms, rows.norm(dim=1))
    assert_close(stats.dots, rows @ rows[0])
    assert_close(flat(stats.sum), rows.sum(0))
    assert dp.explain(
        dp.client_stats, case.loss, case.model, dp.stack(batches), only="2.*", dot=first
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"vmap": False},
        {"compile": True},
        {"method": dp.methods.Checkpoint()},
        {"method": dp.methods.Forward()},
    ],
    ids=str,
)
def test_the_parameters_left_out_of_the_inner_steps_get_the_meta_gradient(options):
    case = CASES["mlp"]()
    support, query = ([case.batch(5, seed + task) for task in range(3)] for seed in (0, 100))
    tasks = dp.maml(
        case.loss,
        case.model,
        SGD,
        dp.stack(support),
        dp.stack(query),
        steps=2,
        only="2.*",
        **options,
    )

    def oracle():
        net = training_only(case.model, HEAD)
        return plain_maml_losses(case.loss, net, sgd, support, query, 2).sum()

    assert_close(tasks.losses.sum(), oracle())
    assert_gradient(tasks.losses.sum(), oracle, case.model.parameters())
    assert list(tasks.adapted.state) == HEAD
    member = dp.unstack(tasks.adapted.model)[1]
    expected, _ = plain_training(case.loss, training_only(case.model, HEAD), sgd, [support[1]] * 2)
    assert_close(member.params, dict(expected.named_parameters()))


def test_a_backward_pass_by_chunks_reaches_the_parameters_left_out():
    case = CASES["mlp"]()
    batches = dp.stack([case.batch(5, seed) for seed in range(3)])
    given = (case.loss, case.model, SGD, batches, batches)
    losses = dp.maml(*given, only="2.*").losses
    expected = torch.autograd.grad(losses.mean(), list(case.model.parameters()))
    dp.maml(*given, only="2.*", backward=True, chunk_size=2)
    assert_close([param.grad for param in case.model.parameters()], list(expected))


def test_an_adapted_model_has_the_modules_form_and_does_not_follow_it():
    case = CASES["frozen_params"]()
    batch = case.batch(5, 0)
    names = ["0.bias", "2.weight"]
    adapted = dp.adapt(case.loss, case.model, SGD, batch, steps=2, only=names)
    expected, _ = plain_training(case.loss, training_only(case.model, names), sgd, [batch] * 2)
    with torch.no_grad():
        case.model[2].bias.add_(1)
    assert list(adapted.model.params) == HEAD
    assert_close(adapted.model.state_dict(), expected.state_dict())


def test_a_round_trains_and_averages_the_chosen_parameters():
    case = CASES["mlp"]()
    batches = [case.batch(5, seed) for seed in range(3)]
    result = dp.federated_round(
        case.loss, case.model, SGD, dp.stack(batches), steps=2, only="2.*", keep_clients=True
    )
    net = training_only(case.model, HEAD)
    nets = [plain_training(case.loss, net, sgd, [batch] * 2)[0] for batch in batches]
    rows = torch.stack([flat(list(trained.parameters())) for trained in nets]).detach()
    start = flat(list(net.parameters())).detach()
    with torch.no_grad():
        case.model[0].bias.add_(1)
    assert_close(result.model.flat(), rows.mean(0))
    assert_close(result.clients.flat(), rows)
    assert_close(result.norms, (rows - start).norm(dim=1))


@pytest.mark.parametrize("kind", ["hessian", "fisher", "ekfac"])
def test_curvature_is_that_of_the_chosen_block(kind):
    case = CASES["mlp"]()
    batches = dp.stack([case.batch(5, seed) for seed in range(3)])
    net = training_only(case.model, HEAD)
    vector = {name: torch.randn_like(net.get_parameter(name)) for name in HEAD}
    found = dp.curvature(case.loss, case.model, batches, kind=kind, only="2.*")
    with torch.no_grad():
        case.model[0].bias.add_(1)
    assert_close(
        found.matvec(vector), dp.curvature(case.loss, net, batches, kind=kind).matvec(vector)
    )


def test_check_takes_a_frozen_parameter_and_leaves_it_frozen():
    case = CASES["frozen_params"]()
    assert dp.check(case.loss, case.model, case.batch(4, 0), only=["0.weight", "2.b*"]).ok
    assert not case.model[0].weight.requires_grad


def decayed(net, x):
    return net(x).sum() * sum(p.square().sum() for p in net.parameters() if p.requires_grad)


def penalised(net, x):
    value = net(x).square().sum()
    grads = torch.autograd.grad(value, list(net.parameters()), create_graph=True)
    return value + flat(grads).square().sum()


def sharpened(net, x):
    grads = torch.autograd.grad(net(x).square().sum(), list(net.parameters()))
    return net(x).sum() * flat(grads).norm()


def with_a_frozen_part(net, x):
    net[0].requires_grad_(False)
    value = net(x).square().sum()
    net[0].requires_grad_(True)
    return value


@pytest.mark.parametrize(
    ("loss", "vmap"),
    [
        *itertools.product([decayed, penalised, sharpened], [True, False]),
        (with_a_frozen_part, False),
    ],
)
def test_the_loss_sees_the_parameters_left_out_as_trainable(loss, vmap):
    net, x = CASES["mlp"]().model, torch.randn(3, 5, 4, dtype=torch.float64)
    losses, grads = plain_client_grads(loss, net, list(x))
    found = dp.client_grads(loss, net, x, only="2.*", vmap=vmap)
    assert_close((found.losses, found.grads), (losses, {name: grads[name] for name in HEAD}))


def test_a_module_that_lists_its_own_parameters_reads_the_right_ones():
    net = CASES["mlp"]().model
    net.listed = [net[0].weight, net[2].weight]

    def loss(net, x):
        return net(x).sum() + net.listed[0].sum() * net.listed[1].square().sum()

    x = torch.randn(5, 4, dtype=torch.float64)
    _, grads, _ = plain_gradient(loss, net, x)
    assert_close(dp.gradient(loss, net, x, only="2.w*").grads, {"2.weight": grads["2.weight"]})


@pytest.mark.cpu
def test_layers_before_the_chosen_ones_keep_no_activations():
    net = nn.Sequential(*(layer for _ in range(20) for layer in (nn.Linear(32, 32), nn.Tanh())))
    x = torch.randn(2, 2000, 32)

    def run(only):
        return dp.client_grads(lambda net, x: net(x).sum(), net, x, only=only, vmap=False)

    run("38.*"), run(None)
    assert peak_bytes(lambda: run("38.*")) < peak_bytes(lambda: run(None)) / 2


@pytest.mark.parametrize(
    ("kind", "only", "error", "message"),
    [
        ("mlp", "2.wieght", ValueError, "Did you mean '2.weight'"),
        ("mlp", ["2.*", "7.*"], ValueError, r"'7.\*', which matches no"),
        ("mlp", "2", ValueError, r"write '2.\*'"),
        ("mlp", [], ValueError, "empty"),
        ("mlp", [torch.ones(1)], TypeError, "names of parameters"),
        ("frozen_params", "0.*", ValueError, "exact name"),
        ("tied_weights", "decode.*", ValueError, "tied to 'embed.weight'"),
    ],
)
def test_a_bad_choice_is_refused(kind, only, error, message):
    case = CASES[kind]()
    with pytest.raises(error, match=message):
        dp.gradient(case.loss, case.model, case.batch(4, 0), only=only)


@pytest.mark.parametrize("compile", [False, True])
def test_the_first_pattern_that_matches_gives_the_rate(compile):
    case = CASES["mlp"]()
    batch = case.batch(5, 0)
    rates = {"0.bias": None, "*.bias": 0.3, "*": 0.1}
    adam = dp.updaters.AdamW(rates, weight_decay={"*.weight": 0.5, "2.*": 0.0})

    def optimizer(params):
        first, _, second, bias = params
        groups = [{"params": [first, second]}, {"params": [bias], "lr": 0.3, "weight_decay": 0}]
        return torch.optim.AdamW(groups, 0.1, weight_decay=0.5)

    expected, _ = plain_training(case.loss, case.model, optimizer, [batch] * 3)
    adapted = dp.adapt(case.loss, case.model, adam, batch, steps=3, compile=compile)
    assert_close(adapted.model.state_dict(), expected.state_dict())
    exported = dp.updaters.to_torch(adam, case.model)
    assert [(g["lr"], g["weight_decay"]) for g in exported.param_groups] == [(0.1, 0.5), (0.3, 0)]


def test_rates_under_patterns_can_be_learned_and_saved():
    case = CASES["mlp"]()
    batch = case.batch(5, 0)
    rates = {key: nn.Parameter(torch.tensor(0.1).double()) for key in ("*.bias", "*")}
    updater = dp.updaters.SGD(rates)

    def oracle():
        def optimizer(params):
            keys = ["*", "*.bias"] * 2
            pairs = zip(params, keys, strict=True)
            return torch.optim.SGD([{"params": [p], "lr": rates[k].item()} for p, k in pairs])

        return plain_maml_losses(case.loss, case.model, optimizer, [batch], [batch], 1).sum()

    value = case.loss(dp.adapt(case.loss, case.model, updater, batch).model, batch)
    assert_gradient(value, oracle, rates.values())
    assert len(updater.state_dict()) == 2


def test_a_pattern_of_clip_bounds_each_match_on_its_own():
    case = CASES["mlp"]()
    batches = [case.batch(4, seed) for seed in range(3)]
    _, grads = plain_client_grads(case.loss, case.model, batches)
    stats = dp.client_stats(
        case.loss, case.model, dp.stack(batches), clip={"*.bias": 0.01, "*": 0.1}
    )
    for name, grad in grads.items():
        bound = 0.01 if fnmatch.fnmatchcase(name, "*.bias") else 0.1
        assert_close(stats.sum[name], sum(row * min(1, bound / row.norm()) for row in grad))


@pytest.mark.parametrize(
    ("rates", "message"),
    [({"7.*": 0.1, "*": 0.1}, "matches no parameter"), ({"0.*": 0.1}, "no entry for .*2.weight")],
)
def test_a_mapping_must_match_and_cover_the_parameters(rates, message):
    case = CASES["mlp"]()
    with pytest.raises(ValueError, match=message):
        dp.adapt(case.loss, case.model, dp.updaters.SGD(rates), case.batch(4, 0))


@pytest.mark.parametrize("compile", [False, True])
def test_rates_and_a_state_may_have_entries_for_the_parameters_left_out(compile):
    case = CASES["mlp"]()
    batch = case.batch(5, 0)
    updater = dp.updaters.SGD({"0.*": 9.0, "*": 0.3}, momentum=0.5)
    state = updater.init(dp.functional(case.model).params)
    options = {"steps": 2, "only": "2.*", "state": state, "compile": compile}
    expected, _ = plain_training(case.loss, training_only(case.model, HEAD), sgd, [batch] * 2)

    adapted = dp.adapt(case.loss, case.model, updater, batch, **options)
    assert_close(adapted.model.state_dict(), expected.state_dict())
    members = dp.adapt(case.loss, case.model, dp.stack([updater] * 2), dp.shared(batch), **options)
    assert_close(members.model[1].state_dict(), expected.state_dict())

    learned, batches = dp.updaters.MetaSGD(case.model), dp.stack([batch] * 2)
    tasks = dp.maml(case.loss, case.model, learned, batches, batches, only="2.*", compile=compile)
    tasks.losses.sum().backward()
    assert learned.lr["2.bias"].grad.any()
    with pytest.raises(ValueError, match="matches no parameter"):
        dp.adapt(case.loss, case.model, dp.updaters.SGD({"7.*": 1, "*": 1}), batch, only="2.*")
