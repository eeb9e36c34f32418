"""`steps` and `micro_batches` in the verbs that train, against plain autograd in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call, grad
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import diffparams as dp
from diffparams._utils import numerics as _numerics
from diffparams.methods import Checkpoint, Forward, Implicit, Reverse, Truncate
from diffparams.updaters import SGD, AdamW, Clip, _lean
from tests.oracles import flat, plain_training

CLOSE = {"rtol": 1e-8, "atol": 1e-10}
EXACT = [Reverse(), Checkpoint(), Checkpoint(1), Checkpoint(store="cpu"), Truncate(9)]


def network(noise=0.0, norm=False):
    middle = nn.BatchNorm1d(4) if norm else nn.Identity()
    layers = [nn.Linear(3, 4, bias=False), middle, nn.Tanh(), nn.Dropout(noise), nn.Linear(4, 1)]
    return nn.Sequential(*layers).double()


def examples(*shape):
    return torch.randn(*shape, 3, dtype=torch.float64), torch.rand(*shape, dtype=torch.float64)


def loss(net, batch):
    x, weights = batch
    return (weights * (net(x)[:, 0] - x.sum(1)).square()).mean()


def plain(net, steps, lr):
    """Clipped AdamW on steps that are lists of `(piece, weight)`: parameters, buffers, losses."""
    params, buffers = dict(net.named_parameters()), copy.deepcopy(dict(net.named_buffers()))
    means, squares, losses = dict.fromkeys(params, 0), dict.fromkeys(params, 0), []
    for t, step in enumerate(steps, 1):
        bound = lambda x, params=params: functional_call(net, (params, buffers), x)  # noqa: E731
        losses.append(sum(w * loss(bound, piece) for piece, w in step) / sum(w for _, w in step))
        grads = torch.autograd.grad(losses[-1], list(params.values()), create_graph=True)
        scale, params = (0.5 / (flat(grads).norm() + 1e-6)).clamp(max=1), dict(params)
        for name, g in zip(params, grads, strict=True):
            means[name] = 0.9 * means[name] + 0.1 * scale * g
            squares[name] = 0.999 * squares[name] + 0.001 * (scale * g) ** 2
            root = (squares[name] / (1 - 0.999**t) + 1e-300).sqrt()
            change = means[name] / (1 - 0.9**t) / (root + 1e-3)
            params[name] = params[name] * (1 - 0.01 * lr) - lr * change
    return params, buffers, torch.stack(losses)


def ours(net, steps, lr, **options):
    batches = [
        dp.micro_batches([piece for piece, _ in step], weights=[w for _, w in step])
        for step in steps
    ]
    adapted = dp.adapt(loss, net, Clip(AdamW(lr, eps=1e-3), 0.5), dp.steps(batches), **options)
    return adapted.model.params, adapted.model.buffers, adapted.losses


def scored(result):
    return flat(result[0]).sin().sum() + result[2].square().sum()


def new(number):
    return torch.tensor(number, dtype=torch.float64, requires_grad=True)


@pytest.mark.slow
@given(
    sizes=st.lists(st.lists(st.integers(2, 4), min_size=1, max_size=3), min_size=1, max_size=3),
    method=st.sampled_from(EXACT),
    norm=st.booleans(),
    large=st.booleans(),
)
def test_every_gradient_is_that_of_plain_autograd(sizes, method, norm, large):
    net, lr, share = network(0.2, norm), new(0.1), new(1.5)
    steps = [[(examples(n), share if n == 2 else n) for n in step] for step in sizes]
    data = [tensor.requires_grad_() for step in steps for piece, _ in step for tensor in piece]

    def found(train, **options):
        torch.manual_seed(0)
        result = train(net, steps, lr, **options)
        inputs = [lr, share, *net.parameters(), *data]
        grads = torch.autograd.grad(scored(result), inputs, materialize_grads=True)
        return result, grads, torch.rand(1)

    with pytest.MonkeyPatch.context() as patch:
        if large:
            patch.setattr(_numerics, "LARGE", 1 / 2)
            patch.setattr(_lean, "_SLICE_ON_CPU", 3)
        assert_close(found(ours, method=method), found(plain), **CLOSE)


def test_other_ways_to_differentiate_agree():
    net, steps = network(0.2), [[(examples(n), n) for n in (2, 3)] for _ in range(2)]

    def value(lr, train=ours, model=net, **options):
        torch.manual_seed(0)
        return scored(train(model, steps, lr, **options))

    def twice(train):
        (slope,) = torch.autograd.grad(value(lr := new(0.1), train), lr, create_graph=True)
        return slope, torch.autograd.grad(slope, lr)[0]

    slope, _ = expected = twice(plain)
    assert_close(twice(ours), expected, **CLOSE)
    assert_close(grad(value)(new(0.1)), slope, **CLOSE)
    for options in [{"method": Forward(), "model": dp.detach(net)}, {"compile": True}]:
        assert_close(torch.autograd.grad(value(lr := new(0.1), **options), lr)[0], slope, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"first_order": True}, {"method": Implicit(), "steps": 40, "proximal": 3.0}, {"steps": 2}],
    ids=["first order", "implicit", "reused"],
)
def test_pieces_give_what_the_whole_batch_gives(options):
    net, (x, weights) = network(), examples(5)
    inputs = [weights.requires_grad_(), *net.parameters()]

    def found(batch):
        adapted = dp.adapt(loss, net, SGD(0.15), batch, **options)
        value = flat(adapted.model.params).sin().sum()
        value = value + (0 if "method" in options else adapted.losses.sum())
        return adapted.losses, torch.autograd.grad(value, inputs)

    pieces = dp.micro_batches(zip(x.split(3), weights.split(3), strict=True), weights=[3, 2])
    assert_close(found(pieces), found((x, weights)), **CLOSE)


def masked_mean(net, batch):
    x, mask = batch
    return (net(x)[:, 0].square() * mask).sum() / mask.sum()


@pytest.mark.parametrize("count", [torch.sum, lambda mask: mask.sum().item()])
def test_a_piece_with_nothing_to_count_changes_no_derivative(count):
    net, (x, _) = network(), examples(6)
    mask = torch.tensor([1, 0, 0, 0, 1, 1], dtype=torch.float64)
    params = list(net.parameters())
    pieces = list(zip(x.split(2), mask.split(2), strict=True))
    batch = dp.micro_batches(pieces, weights=[count(piece_mask) for _, piece_mask in pieces])

    def with_second_derivative(value, grads):
        return value, flat(grads), torch.autograd.grad(flat(grads).square().sum(), params)

    value = masked_mean(net, (x, mask))
    expected = with_second_derivative(value, torch.autograd.grad(value, params, create_graph=True))
    result = dp.gradient(masked_mean, net, batch)
    assert_close(with_second_derivative(result.loss, result.grads), expected, **CLOSE)


def test_vectorised_clients_may_each_have_another_empty_piece():
    net, (x, _) = network(), examples(2, 4)
    masks = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 1]], dtype=torch.float64)
    clients = []
    for rows, mask in zip(x, masks, strict=True):
        pieces = zip(rows.split(2), mask.split(2), strict=True)
        clients.append(dp.micro_batches(pieces, weights=mask.view(2, 2).sum(1)))
    params = list(net.parameters())
    found = dp.client_grads(masked_mean, net, dp.clients(clients), vmap=True, create_graph=True)
    expected = []
    for batch in zip(x, masks, strict=True):
        grads = torch.autograd.grad(masked_mean(net, batch), params, create_graph=True)
        expected.append(flat(grads))
    rows = [found.flat(), torch.stack(expected)]
    assert_close(*rows, **CLOSE)
    assert_close(*(torch.autograd.grad(own.square().sum(), params) for own in rows), **CLOSE)


@pytest.mark.cpu
def test_the_backward_pass_costs_the_same_for_each_piece_however_many_there_are():
    def ops_per_piece(count):
        net = network()
        grads = dp.gradient(loss, net, dp.micro_batches([examples(2)] * count)).grads
        with torch.profiler.profile() as profile:
            flat(grads).square().sum().backward()
        return len(profile.events()) / count

    assert ops_per_piece(40) < 1.1 * ops_per_piece(10)


class Remembering(nn.Linear):
    """Its buffer has a gradient, which passes from piece to piece."""

    def __init__(self):
        super().__init__(3, 1, dtype=torch.float64)
        self.register_buffer("memory", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        out = super().forward(x) + self.memory
        self.memory = self.memory / 2 + x.mean()
        return out


def test_aux_and_buffers_are_differentiated_through_the_pieces():
    net, pieces = Remembering(), [examples(2) for _ in range(3)]
    xs = [x.requires_grad_() for x, _ in pieces]

    def with_aux(net, batch):
        return loss(net, batch), {"name": "piece", "size": batch[0].norm()}

    def slopes(grads, memory, aux):
        value = flat(grads).square().sum() + memory + sum(one["size"] for one in aux[1:])
        return torch.autograd.grad(value, xs)

    found = dp.gradient(with_aux, net, dp.micro_batches(pieces), has_aux=True)
    losses, aux = zip(*(with_aux(net, piece) for piece in pieces), strict=True)
    grads = torch.autograd.grad(sum(losses) / 3, list(net.parameters()), create_graph=True)
    expected = slopes(grads, net.memory, aux)
    assert_close(slopes(found.grads, found.model.buffers["memory"], found.aux), expected, **CLOSE)


def test_a_captured_tensor_keeps_its_gradient_or_is_refused():
    net, scale, pieces = network(0.2), new(2.0), dp.micro_batches([examples(2), examples(2)])

    def slope(scaled, **options):
        torch.manual_seed(0)
        model = dp.adapt(scaled, net, SGD(0.1), pieces, **options).model
        return torch.autograd.grad(flat(model.params).sin().sum(), scale)

    def capturing(net, batch):
        return scale * loss(net, batch)

    expected = slope(lambda net, batch, scale: scale * loss(net, batch), args=(scale,))
    with pytest.warns(UserWarning, match="all micro-batches at once.*Pass it in args"):
        assert_close(slope(capturing), expected, **CLOSE)
    with pytest.raises(RuntimeError, match="not among its arguments"):
        slope(capturing, method=Checkpoint())


@pytest.mark.cpu
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_loss_that_changes_before_backward_is_refused(create_graph):
    net, pieces, factor = network(), dp.micro_batches([examples(2), examples(2)]), 1.0
    found = dp.gradient(lambda net, batch: factor * loss(net, batch), net, pieces)
    factor = 2.0
    with pytest.raises(RuntimeError, match="gave another loss"):
        torch.autograd.grad(flat(found.grads).sum(), net[0].weight, create_graph=create_graph)


def test_a_change_that_shows_only_in_the_curvature_is_refused_too():
    net, pieces, strength = network(), dp.micro_batches([examples(2), examples(2)]), 1.0
    start = net[0].weight.detach().clone()

    def anchored(net, batch):
        return loss(net, batch) + strength * (net[0].weight - start).square().sum()

    grads = dp.gradient(anchored, net, pieces).grads
    strength = 2.0
    with pytest.raises(RuntimeError, match="has changed"):
        flat(grads).sum().backward()


def test_a_changed_updater_is_noticed_in_large_tensors():
    net, lr = nn.Linear(3, 2**15, bias=False).double(), 0.1
    adapted = dp.adapt(loss, net, AdamW(lambda _: lr), examples(2), method=Checkpoint())
    lr = 0.11
    with pytest.raises(RuntimeError, match="got other results"):
        adapted.model.params["weight"].sum().backward()


def test_checkpoints_results_can_be_written_to():
    net = nn.ModuleList([nn.Linear(256, 256), nn.Linear(256, 256)])
    options = {"steps": 2, "method": Checkpoint()}
    adapted = dp.adapt(lambda net, x: net[0](x).sum(), net, AdamW(), torch.ones(256), **options)
    with torch.no_grad():
        before = copy.deepcopy(net.state_dict())
        adapted.state["1.weight"]["exp_avg"].add_(1)
        for param in adapted.model.params.values():
            param.zero_()
    assert_close(net.state_dict(), before)
    adapted.losses.sum().backward()


def loaders(sizes):
    return [DataLoader(TensorDataset(*examples(size)), batch_size=4) for size in sizes]


@pytest.mark.parametrize("options", [{}, {"vmap": True}, {"vmap": False}], ids=str)
@pytest.mark.parametrize("momentum", [0, 0.5])
def test_a_round_takes_each_clients_loader_with_its_short_last_batch(momentum, options):
    net, sizes = network(norm=True), [6, 11, 6, 3]
    sources = loaders(sizes)
    data, sgd = dp.clients([dp.steps(one, epochs=2) for one in sources]), SGD(0.1, momentum)

    def optimizer(params):
        return torch.optim.SGD(params, 0.1, momentum)

    nets, losses = zip(
        *(plain_training(loss, net, optimizer, [*one, *one]) for one in sources), strict=True
    )
    expected = sum(n / 26 * flat(one.parameters()) for n, one in zip(sizes, nets, strict=True))
    for _ in range(2):
        done = dp.federated_round(loss, net, sgd, data, weights=sizes, **options)
        assert_close(flat(done.model.params), expected, **CLOSE)
        assert_close(done.losses, torch.stack([own.mean() for own in losses]), **CLOSE)


def in_pieces(batch, axis=0):
    pieces = list(zip(*(tensor.split(2, axis) for tensor in batch), strict=True))
    return dp.micro_batches(pieces, weights=[x.shape[axis] for x, _ in pieces])


FORMS = {
    "stacked steps": lambda steps: dp.steps(steps),
    "stacked function": lambda steps: dp.steps(steps.__getitem__, length=len(steps)),
    "stacked pieces": lambda steps: dp.steps([in_pieces(step, 1) for step in steps]),
    "own steps": lambda steps: dp.clients(
        [dp.steps(iter(own)) for own in zip(*map(dp.unstack, steps), strict=True)]
    ),
    "own pieces": lambda steps: dp.clients(
        [dp.steps([in_pieces(a), b]) for a, b in zip(*map(dp.unstack, steps), strict=True)]
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"vmap": True}, {"method": Checkpoint(store="cpu")}],
    ids=str,
)
@pytest.mark.parametrize("form", FORMS)
def test_maml_and_rounds_equal_a_loop_of_plain_autograd(form, options):
    net, lr, steps, query = network(), new(0.1), [examples(2, 5), examples(2, 3)], examples(2, 3)
    inputs = [lr, *net.parameters(), *(weights.requires_grad_() for _, weights in steps)]
    updater = Clip(AdamW(lr, eps=1e-3), 0.5)
    own = [plain(net, [[((x[i], w[i]), 1)] for x, w in steps], lr)[0] for i in range(2)]

    def check(found, expected):
        assert_close(found, expected, **CLOSE)
        slopes = (
            torch.autograd.grad(v.sin().sum(), inputs, retain_graph=True) for v in (found, expected)
        )
        assert_close(*slopes, **CLOSE)

    scored_on = in_pieces(query, 1) if "pieces" in form else query
    tasks = dp.maml(loss, net, updater, FORMS[form](steps), scored_on, **options)
    pairs = zip(own, dp.unstack(query), strict=True)
    losses = [loss(lambda x, p=p: functional_call(net, p, x), batch) for p, batch in pairs]
    check(tasks.losses, torch.stack(losses))
    done = dp.federated_round(loss, net, updater, FORMS[form](steps), create_graph=True, **options)
    check(flat(done.model.params), (flat(own[0]) + flat(own[1])) / 2)


def test_compiled_tasks_take_steps_of_unequal_shapes():
    net, steps = nn.Linear(3, 1).double(), dp.steps([examples(2, 5), examples(2, 3)])
    query, found = examples(2, 3), []
    for compile in (False, True):
        losses = dp.maml(loss, net, SGD(0.1), steps, query, compile=compile).losses
        found.append(torch.autograd.grad(losses.sum(), net.weight))
    assert_close(*found, **CLOSE)


def test_clients_may_have_any_numbers_of_pieces():
    net, batches = network(), [examples(5), examples(2), examples(4)]
    whole, pieces = dp.clients(batches), dp.clients([in_pieces(batch) for batch in batches])
    assert_close(*(dp.client_grads(loss, net, data).flat() for data in (pieces, whole)), **CLOSE)
    rounds = [dp.federated_round(loss, net, SGD(0.1), data, steps=2) for data in (pieces, whole)]
    assert_close(*(done.model.params for done in rounds), **CLOSE)
    plan = dp.explain(dp.federated_round, loss, net, SGD(0.1), pieces, compile=True)
    assert (plan.vectorised, plan.compiled) == (False, False)


@pytest.mark.parametrize("size", [2, 300], ids=["trifling", "surveyed"])
def test_a_list_of_batches_points_to_steps_and_a_list_that_is_a_batch_works(size):
    net, batches = network(), [examples(size), examples(size)]
    for given_as in (batches, batches * 2, loaders([4])[0]):
        with pytest.raises(TypeError, match=r"counts as one batch(.|\n)*steps\(batch\)"):
            dp.adapt(loss, net, SGD(0.1), given_as)
    with pytest.raises(TypeError, match=r"steps\(batch\)"):
        dp.federated_round(loss, net, SGD(0.1), dp.clients([batches, batches]))
    dp.adapt(loss, net, SGD(0.1), list(batches[0]))
    dp.adapt(lambda net, parts: sum(loss(net, part) for part in parts), net, SGD(0.1), batches)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dp.micro_batches([examples(2), examples(3)]), "unequal length.*weights="),
        (lambda: dp.micro_batches([]), "no batches"),
        (lambda: dp.micro_batches(torch.ones(3)), "Split the batch"),
        (lambda: dp.micro_batches(dp.steps([1])), "plain batches"),
        (lambda: dp.micro_batches([1, 2], weights=[1]), "1 weights for 2"),
        (lambda: dp.micro_batches([1, 2], weights=3), "an entry for each"),
        (lambda: dp.micro_batches([1, 2], weights=torch.ones(2, 2)), "0-d tensor"),
        (lambda: dp.micro_batches([1, 2], weights=[2, -1]), "at least 0"),
        (lambda: dp.micro_batches([1, 2], weights=[1, torch.inf]), "finite"),
        (lambda: dp.micro_batches([1, 2], weights=torch.zeros(2)), "not all 0"),
        (lambda: dp.gradient(loss, network(), dp.steps([examples(2)])), "takes one batch"),
        (lambda: dp.gradient(loss, network(), in_pieces(examples(4)), taps=["0"]), "whole batch"),
        (
            lambda: dp.gradient(lambda n, b: F.relu(n(b[0])), network(), in_pieces(examples(4))),
            "scalar",
        ),
        (lambda: dp.adapt(loss, network(), SGD(), dp.steps([examples(2)]), steps=2), "has 1 steps"),
        (lambda: dp.maml(loss, network(), SGD(), examples(2, 2), dp.steps([1])), "scored once"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        make()
