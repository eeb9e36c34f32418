"""Inner steps keep each weight as a shared base plus factors, and give what dense weights give."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from diffparams._map import thresholds
from diffparams._ops.factored import Change
from diffparams._torch import functorch
from diffparams.methods import Checkpoint, Truncate
from diffparams.updaters import SGD, Adam, Clip
from tests import oracles, zoo
from tests.models import probe
from tests.models.layers import LAYERS

pytestmark = pytest.mark.accelerator
TASKS, ROWS, WIDTH = 3, 2, 24
_MATRIX_LAYERS = (
    "Linear",
    "Conv",
    "Embedding",
    "RNN",
    "LSTM",
    "GRU",
    "Multihead",
    "TransformerDecoderL",
)
WITH_MATRICES = [
    entry
    for entry in LAYERS
    if entry.name.startswith(_MATRIX_LAYERS)
    and not (entry.random or entry.expected or "max_norm" in entry.options)
]


@pytest.fixture(autouse=True)
def _small_weights_pay(monkeypatch):
    monkeypatch.setattr(thresholds, "FACTORED_SHARE", 0.75)
    monkeypatch.setattr(thresholds, "FACTORED_SHARE_IN_PLACE", 0.75)
    monkeypatch.setattr(thresholds, "FACTORED_NUMBERS", WIDTH * WIDTH)
    monkeypatch.setattr(thresholds, "FACTORED_NUMBERS_ON_DEVICE", WIDTH * WIDTH)


@pytest.fixture
def any_rank_pays(monkeypatch):
    for name in ("FACTORED_NUMBERS", "FACTORED_NUMBERS_ON_DEVICE", "SPARED_TO_BEAT_IN_PLACE"):
        monkeypatch.setattr(thresholds, name, 0)
    for name in ("FACTORED_SHARE", "FACTORED_SHARE_IN_PLACE", "MATCHES_PER_ROW"):
        monkeypatch.setattr(thresholds, name, 10**6)


@pytest.fixture
def formed(monkeypatch):
    """The shape of each weight that is formed for several clients. Values would not show that."""
    shapes, dense = [], Change.dense

    def noting(change, base, shape):
        weight = dense(change, base, shape)
        if functorch.unwrapped(weight).numel() > torch.Size(shape).numel():
            shapes.append(tuple(shape))
        return weight

    monkeypatch.setattr(Change, "dense", noting)
    return shapes


def mlp():
    layers = nn.Linear(WIDTH, 30), nn.Tanh(), nn.Linear(30, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2)
    return nn.Sequential(*layers).double()


def data(*shape):
    return torch.randn(*shape, WIDTH).double(), torch.randn(*shape, 2).double()


def mse(net, batch):
    return F.mse_loss(net(batch[0]), batch[1])


class Language(nn.Module):
    """Its table is also its head, and one matrix is used twice."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(60, 48, padding_idx=0), nn.Linear(48, 48)
        nn.init.normal_(self.table.weight, std=0.2)

    def forward(self, ids):
        hidden = self.mix(self.mix(self.table(ids)).tanh())
        return hidden @ self.table.weight.T


def next_token(net, ids):
    return F.cross_entropy(net(ids[:-1]), ids[1:])


def each(batches):
    return list(zip(*batches, strict=True)) if isinstance(batches, tuple) else list(batches)


def differentiable_loop(loss, net, supports, queries, steps, lr=0.1, query_loss=None):
    """Each task's query loss after steps of plain SGD, with a graph."""
    losses = []
    for support, query in zip(supports, queries, strict=True):
        params = oracles.trainable(net)

        def forward(params, *args):
            return torch.func.functional_call(net, params, args)

        for _ in range(steps):
            value = loss(functools.partial(forward, params), support)
            grads = torch.autograd.grad(
                value, list(params.values()), create_graph=True, materialize_grads=True
            )
            params = {n: p - lr * g for (n, p), g in zip(params.items(), grads, strict=True)}
        losses.append(loss(functools.partial(forward, params), query))
    return torch.stack(losses)


def derivatives(value, tensors, orders):
    """The value, its gradient, the gradient of that along a direction, and so on."""
    tensors, results = list(tensors), [value]
    for order in range(orders):
        grads = torch.autograd.grad(
            value, tensors, create_graph=order + 1 < orders, materialize_grads=True
        )
        results.append(oracles.flat(grads))
        value = results[-1] @ oracles.flat(oracles.random_direction(tensors, order))
    return results


def assert_like_dense(verb, loss, net, *args, wrt=(), orders=1, **options):
    """The factored call has the results and the derivatives of a loop over dense clients."""
    plan = dp.explain(verb, loss, net, *args, vmap=True, **options)
    assert "plus factors" in " ".join(plan.reasons)
    assert plan.factored
    results = []
    for vmap in (True, False):
        result = verb(loss, net, *args, vmap=vmap, **options)
        if verb is dp.maml:
            value, rest = result.losses.sum(), (result.adapted.losses, result.adapted.state)
            rest = (*rest, result.adapted.model.params)
        else:
            value = result.model.flat().sin().sum()
            rest = (result.losses, result.state, getattr(result, "norms", None))
        tensors = [*oracles.trainable(net).values(), *wrt]
        results.append((derivatives(value, tensors, orders), rest))
    assert_close(*results)


@pytest.mark.parametrize("steps", [1, 3])
def test_three_derivatives_of_maml_match_a_plain_loop(steps, formed):
    net, support, query = mlp(), data(TASKS, ROWS), data(TASKS, 3)
    support[0].requires_grad_()
    tensors = [*net.parameters(), support[0]]
    tasks = dp.maml(mse, net, SGD(0.1), support, query, steps=steps)
    expected = differentiable_loop(mse, net, each(support), each(query), steps)
    assert_close(
        derivatives(tasks.losses.sum(), tensors, 3), derivatives(expected.sum(), tensors, 3)
    )
    assert formed == []
    plan = dp.explain(dp.maml, mse, net, SGD(0.1), support, query, steps=steps)
    assert plan.factored
    assert (
        f"Shared weights plus factors of rank {steps * ROWS}: 0.weight, 2.weight." in plan.reasons
    )


RULES = {
    "momentum": {"momentum": 0.9},
    "nesterov and decay": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "dampened ascent": {"momentum": 0.5, "dampening": 0.3, "maximize": True},
    "decay": {"weight_decay": 0.1},
}


@pytest.mark.parametrize("method", [dp.methods.Reverse(), Checkpoint()], ids=str)
@pytest.mark.parametrize("options", RULES.values(), ids=RULES)
def test_linear_rules_stay_factored_and_match_torch_optim(options, method, formed):
    net, support, query = Language().double(), *torch.randint(60, (2, TASKS, 3))
    sgd = SGD(0.1, **options)
    losses = dp.maml(next_token, net, sgd, support, query, steps=3, method=method, vmap=True).losses

    def plain():
        optimizer = functools.partial(torch.optim.SGD, lr=0.1, **options)
        net_losses = oracles.plain_maml_losses(next_token, net, optimizer, support, query, 3)
        return net_losses.sum()

    assert_close(losses.sum(), plain())
    # A padding row is a constant to autograd, and not to finite differences.
    oracles.assert_gradient(losses.sum(), plain, net.mix.parameters())
    assert formed == []
    assert_like_dense(dp.maml, next_token, net, sgd, support, query, steps=3, method=method)


@given(
    momentum=st.sampled_from([0, 0.9]),
    decay=st.sampled_from([0, 0.1]),
    rate=st.sampled_from(["number", "tensor", "per tensor", "per step"]),
    clip=st.booleans(),
    proximal=st.sampled_from([0, 0.5]),
    first_order=st.booleans(),
    way=st.sampled_from([{}, {"method": Checkpoint()}, {"chunk_size": 2}]),
)
@pytest.mark.slow
def test_any_linear_update_matches_dense_weights(
    momentum, decay, rate, clip, proximal, first_order, way
):
    # With either of these, a first-order proximal term makes the weights dense.
    first_order = first_order and not (proximal and (decay or "method" in way))
    net, rates = mlp(), torch.full((6,), 0.1).double().requires_grad_()

    class Schedule(nn.Module):
        def __init__(self):
            super().__init__()
            self.rates = nn.Parameter(torch.linspace(0.1, 0.2, 3).double())

        def forward(self, step):
            return self.rates.index_select(0, step[None])[0]

    lr = {
        "number": 0.1,
        "tensor": rates[0],
        "per tensor": dict(zip(oracles.trainable(net), rates, strict=True)),
        "per step": Schedule(),
    }[rate]
    updater = SGD(lr, momentum=momentum, weight_decay=decay)
    if clip:
        updater = Clip(updater, 0.5)
    assert_like_dense(
        *(dp.maml, mse, net, updater, dp.per_step(data(TASKS, 3, ROWS)), data(TASKS, 3)),
        wrt=[rates, *updater.parameters()],
        proximal=proximal,
        first_order=first_order,
        **way,
    )


@pytest.mark.parametrize("first_order", [False, True])
def test_clipping_a_learned_rate_and_a_proximal_term_form_no_weight(first_order, formed):
    net, support, query = Language().double(), *torch.randint(60, (2, TASKS, 3))
    updater = Clip(SGD(nn.Parameter(torch.tensor(0.1).double()), momentum=0.5), 0.5)
    arguments = (next_token, net, updater, support, query)
    options = {"steps": 2, "proximal": 0.3, "first_order": first_order}
    dp.maml(*arguments, **options, vmap=True).losses.sum().backward()
    assert formed == []
    assert_like_dense(dp.maml, *arguments, wrt=list(updater.parameters()), **options)


def test_a_weight_is_formed_at_the_step_that_explain_names(formed):
    arguments = (mse, mlp(), SGD(0.1, momentum=0.9), data(TASKS, 4), data(TASKS, 3))
    reasons = dp.explain(dp.maml, *arguments, steps=5).reasons
    assert "rank 8, and dense after step 3 of 5: 0.weight, 2.weight." in " ".join(reasons)
    dp.maml(*arguments, steps=2)
    assert formed == []
    dp.maml(*arguments, steps=3)
    assert sorted(set(formed)) == [(WIDTH, 30), (30, WIDTH)]
    assert_like_dense(dp.maml, *arguments, steps=5, orders=2)


def penalised(net, batch):
    return mse(net, batch) + net[0].weight.abs().mean()


def test_another_op_on_one_weight_leaves_the_others_factored():
    arguments = (penalised, mlp(), SGD(0.1), data(TASKS, ROWS), data(TASKS, 3))
    reasons = dp.explain(dp.maml, *arguments).reasons
    assert any(text.startswith("Dense") and text.endswith(": 0.weight.") for text in reasons)
    assert_like_dense(dp.maml, *arguments, steps=2, orders=2)
    assert_like_dense(dp.maml, mse, *arguments[1:], query_loss=penalised, orders=2)


def test_a_loss_that_leaves_the_path_of_its_trial_is_still_right():
    penalties = []

    def loss(net, batch):
        return mse(net, batch) + sum(penalty(net[0].weight) for penalty in penalties)

    arguments = (loss, mlp(), SGD(0.1, momentum=0.5), data(TASKS, ROWS), data(TASKS, 3))
    assert_like_dense(dp.maml, *arguments, steps=2)
    penalties.append(torch.norm)
    assert_like_dense(dp.maml, *arguments, steps=2)


def test_the_plan_for_one_module_does_not_depend_on_another_of_its_class():
    class Wrapped(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.wrap(self.weight))[:, :2]

    batch, plans = data(TASKS, ROWS), []
    for wrap in (lambda weight: weight.tanh(), lambda weight: weight.contiguous()):
        net = Wrapped(WIDTH, WIDTH).double()
        net.wrap = wrap
        plans.append(dp.explain(dp.maml, mse, net, SGD(0.1), batch, batch).factored)
    assert plans == [False, True]


def own_gradient(net, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    return mse(net, batch) + slope.square().sum()


def jacobian_penalty(net, batch):
    return mse(net, batch) + torch.func.jacfwd(net)(batch[0][0]).square().sum()


def mapped_rows(net, batch):
    return F.mse_loss(torch.vmap(net)(batch[0]), batch[1])


def through_data(net, batch):
    return mse(net, batch) * net[0].weight.data.norm() * net[2].weight.data.norm()


@pytest.mark.parametrize(
    "loss", [own_gradient, jacobian_penalty, mapped_rows, through_data, "hook"]
)
def test_a_loss_that_needs_the_weights_themselves_is_planned_dense(loss):
    net = mlp()
    arguments = (net, SGD(0.1), data(TASKS, ROWS), data(TASKS, 3))
    if loss == "hook":
        loss = mse
        assert dp.explain(dp.maml, loss, *arguments).factored
        net[0].weight.register_hook(lambda grad: 3 * grad)
    assert not dp.explain(dp.maml, loss, *arguments).factored
    optimizer = functools.partial(torch.optim.SGD, lr=0.1)
    with torch.no_grad():
        actual = dp.maml(loss, *arguments, steps=2).losses
    assert_close(actual, dp.maml(loss, *arguments, steps=2, vmap=False).losses)
    if loss is not mse:
        supports, queries = each(arguments[2]), each(arguments[3])
        assert_close(actual, oracles.plain_maml_losses(loss, net, optimizer, supports, queries, 2))


@pytest.mark.parametrize(
    ("updater", "options", "dtype"),
    [
        (Adam(0.1), {}, torch.float64),
        (SGD(0.1), {"method": Truncate(1), "proximal": 0.1}, torch.float64),
        (SGD(0.1), {"record": True}, torch.float64),
        (SGD(0.1), {}, torch.bfloat16),
    ],
    ids=["Adam", "Truncate", "record", "bfloat16"],
)
def test_what_is_not_a_linear_update_in_full_precision_is_dense(updater, options, dtype):
    batch = tuple(tensor.to(dtype) for tensor in data(TASKS, ROWS))
    plan = dp.explain(dp.maml, mse, mlp().to(dtype), updater, batch, batch, steps=2, **options)
    assert not plan.factored


def test_a_rate_for_each_entry_makes_that_weight_alone_dense():
    net = mlp()
    rates = torch.rand(30, WIDTH).double().div(10).requires_grad_()
    arguments = (mse, net, SGD({"0.weight": rates, "*": 0.1}), data(TASKS, ROWS), data(TASKS, 3))
    assert (
        "Shared weights plus factors of rank 2: 2.weight."
        in dp.explain(dp.maml, *arguments).reasons
    )
    assert_like_dense(dp.maml, *arguments, wrt=[rates], steps=2, method=Checkpoint())


@pytest.mark.parametrize("in_one_program", [False, True])
def test_compiled_steps_stay_factored(in_one_program, formed, monkeypatch):
    steps = 2
    monkeypatch.setattr(thresholds, "NATIVE_BYTES", 0)
    monkeypatch.setattr(thresholds, "NATIVE_STEPS", steps if in_one_program else 1)
    net, support, query = mlp(), data(TASKS, ROWS), data(TASKS, 3)
    arguments = (mse, net, SGD(0.1), support, query)
    plan = dp.explain(dp.maml, *arguments, steps=steps, compile=True)
    assert (plan.factored, plan.compiled) == (True, True)
    losses = dp.maml(*arguments, steps=steps, compile=True).losses
    expected = differentiable_loop(mse, net, each(support), each(query), steps)
    params = list(net.parameters())
    assert_close(derivatives(losses.sum(), params, 1), derivatives(expected.sum(), params, 1))
    arguments = (mse, net, SGD(0.1, momentum=0.5, weight_decay=0.1), support)
    assert dp.explain(dp.federated_round, *arguments, steps=steps, compile=True).compiled
    rounds = [dp.federated_round(*arguments, steps=steps, compile=on) for on in (True, False)]
    assert_close(*(result.model.params for result in rounds))
    assert formed == []


def test_backward_a_chunk_at_a_time_and_torch_func_match_a_plain_loop(formed):
    net, support, query = mlp(), data(TASKS, ROWS), data(TASKS, 3)
    expected = differentiable_loop(mse, net, each(support), each(query), 2).mean()
    _, slopes = derivatives(expected, net.parameters(), 1)
    dp.maml(mse, net, SGD(0.1), support, query, steps=2, backward=True, chunk_size=2)
    assert_close(oracles.flat([param.grad for param in net.parameters()]), slopes)

    def mean_loss(vector):
        model = dp.functional(net).unflatten(vector)
        assert dp.explain(dp.maml, mse, model, SGD(0.1), support, query, steps=2).factored
        return dp.maml(mse, model, SGD(0.1), support, query, steps=2).losses.mean()

    vector = dp.functional(net).flat().detach()
    assert_close(torch.func.grad(mean_loss)(vector), slopes)
    assert_close(torch.func.jvp(mean_loss, (vector,), (slopes,))[1], slopes @ slopes)
    assert formed == []


def test_autocast_stays_factored_and_near_full_precision(formed, device):
    net = Language()
    support, query = torch.randint(60, (2, TASKS, 3))
    exact = differentiable_loop(next_token, net, support, query, 2).sum()
    with torch.autocast(device.type, torch.bfloat16), pytest.warns(match="bfloat16"):
        losses = dp.maml(next_token, net, SGD(0.1), support, query, steps=2, vmap=True).losses
    assert formed == []
    pairs = (derivatives(value, net.parameters(), 1) for value in (losses.sum(), exact))
    for actual, expected in zip(*pairs, strict=True):
        assert (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("sizes", [(1, 2, 2, 1), (2, 30, 2, 1)], ids=["all thin", "one dense"])
def test_unequal_tasks_are_joined_in_one_stack(sizes, formed):
    support, query = dp.clients([data(size) for size in sizes]), data(len(sizes), 3)
    arguments = (mse, mlp(), SGD(0.1, momentum=0.9, weight_decay=0.1), support, query)
    dp.maml(*arguments, steps=2, vmap=True)
    assert bool(formed) == (30 in sizes)
    assert_like_dense(dp.maml, *arguments, steps=2)


def test_adapted_models_are_formed_when_read_and_follow_no_later_change(formed):
    net, support, query = mlp(), data(TASKS, ROWS), data(TASKS, 3)
    arguments = (mse, net, SGD(0.1, momentum=0.9, weight_decay=0.1), support, query)
    expected = dp.maml(*arguments, vmap=False).adapted
    adapted = dp.maml(*arguments).adapted
    with torch.no_grad():
        for tensor in [*net.parameters(), support[0]]:
            tensor.zero_()
    assert_close(adapted.model(query[0]), expected.model(query[0]))
    assert formed == []
    assert_close((adapted.model.params, adapted.state), (expected.model.params, expected.state))


def test_only_some_weights_adapt_in_factors(formed):
    arguments = (mse, mlp(), SGD(0.1), data(TASKS, ROWS), data(TASKS, 3))
    dp.maml(*arguments, only="2.*", steps=2).losses.sum().backward()
    assert formed == []
    assert_like_dense(dp.maml, *arguments, only="2.*", steps=2)


@pytest.mark.parametrize("options", [{}, *RULES.values()], ids=["plain", *RULES])
def test_a_round_takes_its_mean_and_its_norms_from_the_factors(options, formed):
    net, batches, shares = Language().double(), torch.randint(60, (4, 3, 3)), [1.0, 2.0, 0.0, 5.0]
    arguments = (next_token, net, SGD(0.1, **options), dp.per_step(batches))
    assert dp.explain(dp.federated_round, *arguments, vmap=True).factored
    result = dp.federated_round(*arguments, weights=shares, clip=0.4, chunk_size=3, vmap=True)
    assert formed == []

    start = oracles.flat(net.parameters()).detach()
    optimizer = functools.partial(torch.optim.SGD, lr=0.1, **options)
    nets = [oracles.plain_training(next_token, net, optimizer, own)[0] for own in batches]
    updates = torch.stack([oracles.flat(own.parameters()).detach() - start for own in nets])
    norms = updates.norm(dim=1)
    scales = torch.tensor(shares).double() / sum(shares) * (0.4 / norms).clamp(max=1)
    assert_close((result.norms, result.model.flat()), (norms, start + scales @ updates))


@pytest.mark.parametrize(
    "options",
    [
        {"clip": 0.1, "keep_clients": True},
        {"transform": lambda update: ({name: u.tanh() for name, u in update.items()}, None)},
        {"local": {"0.weight": torch.randn(TASKS, 30, WIDTH).double() / 5}},
        {"method": Checkpoint()},
    ],
    ids=["clip", "transform", "local", "Checkpoint"],
)
def test_gradients_through_a_round_match_dense_weights(options):
    lr = torch.tensor(0.1).double().requires_grad_()
    arguments = (mse, mlp(), SGD(lr, momentum=0.5, weight_decay=0.1), data(TASKS, ROWS))
    assert_like_dense(
        dp.federated_round, *arguments, wrt=[lr], steps=2, create_graph=True, **options
    )


@pytest.mark.parametrize("asked", [{}, {"create_graph": True}, {"compile": True}])
def test_clients_with_unequal_steps_stay_factored(asked, formed):
    net, sizes = mlp(), [(2, 2, 1), (2,), (2, 1), (1, 2, 2)]
    batches = [[data(rows) for rows in own] for own in sizes]
    options = {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.1}
    arguments = (mse, net, SGD(**options), dp.clients([dp.steps(own) for own in batches]))
    plan = dp.explain(dp.federated_round, *arguments, **asked, vmap=True)
    assert "plus factors of rank 6" in " ".join(plan.reasons)
    mean = dp.federated_round(*arguments, **asked, vmap=True).model.flat()
    assert formed == []

    def plain():
        optimizer = functools.partial(torch.optim.SGD, **options)
        nets = [oracles.plain_training(mse, net, optimizer, own)[0] for own in batches]
        return torch.stack([oracles.flat(own.parameters()) for own in nets]).mean(0)

    assert_close(mean, plain())
    if "create_graph" in asked:
        oracles.assert_gradient(mean.sin().sum(), lambda: plain().sin().sum(), net.parameters())


@pytest.mark.cpu
def test_unequal_clients_loop_where_each_step_would_copy_large_factors():
    net = nn.Sequential(nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 1024))
    batch = torch.randn(10, 1024), torch.randn(10, 1024)

    def plan(most_steps):
        clients = [dp.steps([batch] * (most_steps - index % 2)) for index in range(16)]
        return dp.explain(dp.federated_round, mse, net, SGD(0.1), dp.clients(clients))

    assert "plus factors of rank 20" in " ".join(plan(2).reasons)
    assert "plus factors" not in " ".join(plan(20).reasons)


def test_steps_of_growing_batches_stay_factored(formed):
    arguments = (mse, mlp(), SGD(0.1), dp.steps([data(TASKS, rows) for rows in (1, 3, 2)]))
    dp.maml(*arguments, data(TASKS, 3))
    assert formed == []
    assert_like_dense(dp.maml, *arguments, data(TASKS, 3))
    assert not dp.explain(dp.maml, *arguments, data(TASKS, 3), method=Checkpoint()).factored


def test_a_round_drops_a_client_whose_factors_are_not_finite():
    batches = data(TASKS, ROWS)
    batches[0][1, 0, 0] = torch.nan
    run = functools.partial(dp.federated_round, mse, mlp(), SGD(0.1, weight_decay=0.1), batches)
    result, expected = (run(steps=2, nonfinite="drop", vmap=vmap) for vmap in (True, False))
    assert result.dropped.tolist() == [False, True, False]
    assert_close(result.model.params, expected.model.params)
    with pytest.raises(ValueError, match="client 1"):
        run(steps=2)


@pytest.mark.parametrize("stacked", ["models", "updaters"])
def test_the_members_of_a_stack_adapt_in_factors(stacked, formed):
    nets = [mlp() for _ in range(TASKS)] if stacked == "models" else [mlp()] * TASKS
    rates = [0.1] * TASKS if stacked == "models" else [0.05, 0.1, 0.2]
    model, updater = dp.stack(nets), SGD(0.1, momentum=0.9, weight_decay=0.1)
    if stacked == "updaters":
        model = nets[0]
        updater = dp.stack([SGD(lr, momentum=0.9, weight_decay=0.1) for lr in rates])
    batch = data(ROWS)
    assert dp.explain(dp.adapt, mse, model, updater, dp.shared(batch), steps=3).factored
    adapted = dp.adapt(mse, model, updater, dp.shared(batch), steps=3)
    assert formed == []
    for member, (net, lr) in enumerate(zip(nets, rates, strict=True)):
        optimizer = functools.partial(torch.optim.SGD, lr=lr, momentum=0.9, weight_decay=0.1)
        trained, losses = oracles.plain_training(mse, net, optimizer, [batch] * 3)
        assert_close(adapted.losses[member], losses)
        assert_close(adapted.model.flat()[member], oracles.flat(trained.parameters()))


@pytest.mark.slow
@pytest.mark.usefixtures("any_rank_pays")
@pytest.mark.filterwarnings("ignore:diffparams")
@pytest.mark.parametrize("name", zoo.CASES)
def test_the_zoo_has_the_meta_gradients_of_dense_weights(name):
    case = zoo.CASES[name]()
    if case.random:
        case.model.eval()
    support, query = (dp.stack([case.batch(2, 2 * s + t) for t in range(2)]) for s in range(2))
    results = []
    for options in ({}, {"vmap": False}):
        net = copy.deepcopy(case.model)
        tasks = dp.maml(case.loss, net, SGD(0.1, momentum=0.5), support, query, steps=2, **options)
        results.append(derivatives(tasks.losses.sum(), oracles.trainable(net).values(), 1))
    assert_close(*results)


def test_a_first_order_proximal_term_can_be_replayed():
    net, support, query = mlp(), data(TASKS, ROWS), data(TASKS, 3)
    grads = []
    for options in ({"vmap": True, "method": Checkpoint()}, {"vmap": False}):
        options |= {"steps": 3, "first_order": True, "proximal": 0.3}
        tasks = dp.maml(mse, net, SGD(0.1), support, query, **options)
        value = tasks.losses.sum() + tasks.adapted.losses.sum()
        grads.append(torch.autograd.grad(value, list(net.parameters())))
    assert_close(*grads)


@pytest.mark.slow
@pytest.mark.usefixtures("any_rank_pays")
@pytest.mark.filterwarnings("ignore:diffparams")
@pytest.mark.parametrize("entry", WITH_MATRICES, ids=str)
def test_every_layer_has_the_meta_gradients_of_dense_weights(entry):
    layer = probe.Probe(entry)
    arguments = (probe.loss, layer.net, SGD(0.05), layer.batches, layer.batches)
    results = [
        derivatives(dp.maml(*arguments, steps=2, vmap=vmap).losses.sum(), layer.params, 1)
        for vmap in (None, False)
    ]
    assert_close(*results)


@pytest.mark.cpu
def test_a_table_that_only_leaves_out_gets_one_gradient_for_all_tasks():
    net, ids = nn.Sequential(nn.Embedding(5000, 16), nn.Linear(16, 2)), torch.randint(50, (20, 3))

    def run():
        tasks = dp.maml(
            lambda net, x: net(x).sin().sum(), net, SGD(0.1), ids, ids, only="1.*", vmap=True
        )
        tasks.losses.sum().backward()

    run()
    assert oracles.peak_bytes(run) < 6 * net[0].weight.nbytes


@pytest.mark.slow
@pytest.mark.usefixtures("any_rank_pays")
def test_pefts_adapters_adapt_in_factors(formed):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["0", "2"], init_lora_weights=False)
    arguments = (mse, peft.get_peft_model(mlp(), config).double(), SGD(0.1))
    arguments += (data(TASKS, ROWS), data(TASKS, 3))
    dp.maml(*arguments, steps=2).losses.sum().backward()
    assert formed == []
    assert_like_dense(dp.maml, *arguments, steps=2)
