"""Faults of raw `torch.func` that the sweep's one layout and random inputs do not reach."""

import copy
import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import diffparams as dp
from tests import oracles
from tests.models.constructs import GeneratedCube, GeneratedOnceCube, OnceCube

SGD = functools.partial(torch.optim.SGD, lr=0.1)


@pytest.fixture(autouse=True)
def _float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def wavy(net, x):
    out = net(x)
    return (out + torch.arange(out.numel()).reshape(out.shape)).sin().mean()


def assert_clients_match_a_loop(loss, net, batches, **options):
    losses, grads = oracles.plain_client_grads(loss, net, dp.unstack(batches))
    found = dp.client_grads(loss, net, batches, **options)
    assert_close((found.losses, found.grads), (losses, grads))


def assert_meta_gradient(loss, net, batches, steps=2, twin=None):
    """`twin` shares `net`'s parameters and can be deep-copied."""
    each = dp.unstack(batches)
    tasks = dp.maml(loss, net, dp.updaters.SGD(0.1), batches, batches, steps=steps)
    oracles.assert_gradient(
        tasks.losses.sum(),
        lambda: oracles.plain_maml_losses(loss, twin or net, SGD, each, each, steps).sum(),
        oracles.trainable(net).values(),
    )


NORMS = {
    "layer": lambda: nn.LayerNorm(4),
    "batch": lambda: nn.BatchNorm1d(2),
    "instance": lambda: nn.InstanceNorm1d(2, affine=True),
    "group": lambda: nn.GroupNorm(1, 2),
    "weight": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
}


def _line(net, x):
    """The loss as a function of the distance along a random direction."""
    model = dp.detach(net)
    way = dict(zip(model.params, oracles.random_direction(model.params.values()), strict=True))
    return lambda t: wavy(
        model.replace(params={n: p + t * way[n] for n, p in model.params.items()}), x
    )


def _forward(fn):
    return lambda t: jvp(fn, (t,), (torch.ones(()),))[1]


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize(
    "orders",
    [(_forward, grad), (_forward, _forward), (grad, _forward), (grad, grad, grad)],
    ids=["grad(jvp)", "jvp(jvp)", "jvp(grad)", "third"],
)
def test_norms_are_right_under_any_nesting(kind, orders):
    fn = _line(nn.Sequential(nn.Linear(4, 4), NORMS[kind]()), torch.randn(3, 2, 4))
    *inner, outer = orders
    for transform in inner:
        fn = transform(fn)
    step = torch.tensor(1e-6)
    assert_close(outer(fn)(0 * step), (fn(step) - fn(-step)) / (2 * step), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("kind", NORMS)
def test_norms_are_right_when_differentiated_outside_the_user_s_own_vmap(kind):
    net, batches = nn.Sequential(nn.Linear(4, 4), NORMS[kind]()), torch.randn(2, 3, 2, 4)
    grads = vmap(lambda x: dp.gradient(wavy, net, x).grads)(batches)
    oracles.assert_gradient(
        oracles.flat(grads).square().sum(),
        lambda: oracles.flat(oracles.plain_client_grads(wavy, net, batches)[1]).square().sum(),
        net.parameters(),
    )


@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, lambda layer: prune.random_unstructured(layer, "weight", 0.5)]
)
def test_a_weight_that_a_hook_recomputes_follows_the_adapted_parameters(wrap):
    net = nn.Sequential(wrap(nn.Linear(4, 4)), nn.Tanh())
    twin = nn.Sequential(copy.copy(net[0]), net[1])
    twin[0].weight = twin[0].weight.detach()
    assert_meta_gradient(wavy, net, torch.randn(2, 3, 4), twin=twin)


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_iterates_on_each_client_s_own_vectors(wrap):
    nets, batches = [wrap(nn.Linear(4, 3)), None], torch.randn(2, 3, 4)
    nets[1] = oracles.plain_training(wavy, nets[0], SGD, batches)[0]
    if "weight" in vars(nets[1]):
        nets[1].weight = nets[1].weight.detach()
    found = dp.client_grads(wavy, dp.stack(nets), batches)
    for client, net in enumerate(nets):
        _, grads, after = oracles.plain_gradient(wavy, net, batches[client])
        assert_close({name: g[client] for name, g in found.grads.items()}, grads)
        assert_close({n: b[client] for n, b in found.buffers.items()}, dict(after.named_buffers()))


@pytest.mark.parametrize(
    "options",
    [{"padding_idx": 0}, {"scale_grad_by_freq": True}, {"max_norm": 1.0}, {"sparse": True}],
)
def test_embedding_options_hold_through_stacked_weights(options):
    nets, ids = (
        [nn.Embedding(4, 3, **options) for _ in range(2)],
        torch.tensor([[0, 1, 1], [2, 0, 0]]),
    )
    before = nets[0].weight.clone()
    found = dp.client_grads(wavy, dp.stack(nets), ids)
    for client, net in enumerate(nets):
        value, grads, _ = oracles.plain_gradient(wavy, net, ids[client])
        assert_close(found.losses[client], value)
        assert_close(found.grads["weight"][client], grads["weight"].to_dense())
    assert torch.equal(nets[0].weight, before)


def test_an_id_past_the_table_is_not_read_from_the_next_client_s():
    stack = dp.stack([nn.Embedding(4, 3) for _ in range(2)])
    with pytest.raises(IndexError, match="out of range"):
        dp.client_grads(wavy, stack, torch.tensor([[4], [0]]))


@pytest.mark.parametrize("function", [OnceCube, GeneratedOnceCube])
@pytest.mark.filterwarnings("ignore:diffparams")
def test_once_differentiable_is_refused_at_second_order_and_works_at_first(function):
    def loss(net, x):
        return function.apply(net(x)).mean()

    net, x, sgd = nn.Linear(4, 2), torch.randn(2, 3, 4), dp.updaters.SGD(0.1)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        dp.maml(loss, net, sgd, x, x).losses.sum().backward()
    with pytest.raises(RuntimeError, match="once_differentiable"):
        loss(dp.adapt(loss, net, sgd, x[0]).model, x[0]).backward()
    assert net.weight.grad is None
    dp.maml(loss, net, sgd, x, x, first_order=True).losses.sum().backward()
    trained = [oracles.plain_training(loss, net, SGD, [batch])[0] for batch in x]
    assert_close(net.weight.grad, oracles.plain_client_grads(loss, trained, x)[1]["weight"].sum(0))


def test_nested_jvp_through_a_custom_function_is_refused():
    model = dp.detach(nn.Linear(1, 1))

    def fn(t):
        return model.run(lambda net: GeneratedCube.apply(net(t[None])).sum())[0]

    with pytest.raises(RuntimeError, match="Nested jvp"):
        _forward(_forward(fn))(torch.ones(()))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_drop_out_between_layers_in_training_alone(kind):
    def loss(net, x):
        return net(x)[0].sum()

    net, batches = kind(4, 3, 2, dropout=1.0), torch.randn(2, 3, 2, 4)
    assert_clients_match_a_loop(loss, net, batches)
    assert not dp.client_grads(loss, net, batches).grads["weight_ih_l0"].any()
    assert_clients_match_a_loop(loss, net.eval(), batches)


SQUARED_NORMS = {
    "norm() ** 2": lambda a, b: (a - b).norm() ** 2,
    "norm(2).pow(2)": lambda a, b: torch.norm(a - b, 2).pow(2),
    "vector_norm": lambda a, b: torch.linalg.vector_norm(a - b, dim=1).square().sum(),
    "linalg.norm": lambda a, b: torch.linalg.norm((a - b).flatten(), 2) ** 2.0,
    "norm * norm": lambda a, b: (norm := (a - b).norm()) * norm,
    "dist": lambda a, b: torch.dist(a, b) ** 2,
    "cdist": lambda a, b: (torch.cdist(a, b) ** 2).trace(),
}


@pytest.mark.parametrize("kind", SQUARED_NORMS)
def test_a_squared_norm_has_its_second_derivative_at_zero(kind):
    net = nn.Linear(3, 2, bias=False)
    found = dp.gradient(lambda net, w: SQUARED_NORMS[kind](net.weight, w), net, net.weight.detach())
    found.grads["weight"].sum().backward()
    assert_close(net.weight.grad, torch.full((2, 3), 2.0))


def _masked(logits):
    return logits.masked_fill(torch.arange(4) == 0, -torch.inf)


EDGES = {
    "normalize of zero": lambda out: F.normalize(out * torch.arange(3)[:, None]),
    "cosine of zero": lambda out: F.cosine_similarity(out * torch.arange(3)[:, None], out.cos()),
    "huge mish": lambda out: F.mish(out + 1000 * torch.arange(4)),
    "huge logits": lambda out: F.binary_cross_entropy_with_logits(
        out + 1000 * torch.arange(-2, 2), torch.ones_like(out)
    ),
    "certain BCE": lambda out: F.binary_cross_entropy(
        (out + 1000 * torch.arange(-2, 2)).sigmoid(), torch.ones_like(out)
    ),
    "ignored row, masked class": lambda out: F.cross_entropy(
        _masked(out), torch.tensor([1, -100, 2])
    ),
    "nothing to attend to": lambda out: F.scaled_dot_product_attention(
        out, out, out, torch.ones(3, 3, dtype=torch.bool).tril(-1)
    ),
}


@pytest.mark.parametrize("kind", EDGES)
def test_edges_of_a_domain_give_plain_torch_s_values_and_a_second_derivative(kind):
    def loss(net, x):
        return wavy(lambda x: EDGES[kind](net(x)), x)

    net, batches = nn.Linear(4, 4), torch.randn(2, 3, 4)
    assert_clients_match_a_loop(loss, net, batches)
    assert_meta_gradient(loss, net, batches, steps=1)


def test_rewritten_ops_take_every_spelling_of_their_keywords():
    def loss(net, x):
        out = net(x)
        terms = (
            F.cosine_similarity(out, x, axis=-1),
            torch.linalg.norm(out, axis=1, keepdims=True) ** 2,
            out * F.one_hot(input=x.argmax(1), num_classes=3),
            torch.det(input=out) + torch.slogdet(input=out)[1] / 10,
        )
        return sum(term.mean() for term in terms)

    assert_meta_gradient(loss, nn.Linear(3, 3), torch.randn(2, 3, 3), steps=1)


BAD_INPUT = {
    "one_hot": (lambda out, y: out * F.one_hot(y, 4), "Class values must be smaller"),
    "cross_entropy": (F.cross_entropy, "out of bounds"),
    "multi_margin": (F.multi_margin_loss, "out of range"),
    "gaussian": (lambda out, y: F.gaussian_nll_loss(out, out, 3.0 - y), "negative"),
    "bce": (lambda out, y: F.binary_cross_entropy(out[:, 0] * 0 + y, y * 0.0), "between 0 and 1"),
    "normal": (lambda out, y: torch.distributions.Normal(out.T, 3.0 - y, True).mean, "constraint"),
}


@pytest.mark.parametrize("kind", BAD_INPUT)
def test_one_client_s_bad_value_is_refused_as_in_plain_torch(kind):
    function, message = BAD_INPUT[kind]
    batches = torch.randn(2, 3, 4), torch.tensor([[0, 1, 1], [0, 4, 1]])
    with pytest.raises((RuntimeError, IndexError, ValueError), match=message):
        dp.client_grads(lambda net, b: function(net(b[0]), b[1]).sum(), nn.Linear(4, 4), batches)


def test_forward_mode_respects_a_model_s_own_no_grad():
    def loss(net, x):
        with torch.no_grad():
            target = net(x).cos().max(0).values
            target += net.bias
        return (net(x) - target).square().mean()

    net, x = nn.Linear(4, 2), torch.randn(3, 4)
    model = dp.detach(net)
    way = {name: torch.randn_like(param) for name, param in model.params.items()}
    _, slope = jvp(lambda p: model.replace(params=p).run(loss, x)[0], (model.params,), (way,))
    assert_close(slope, oracles.flat(oracles.plain_gradient(loss, net, x)[1]) @ oracles.flat(way))


def test_requires_grad_reads_as_in_a_training_loop():
    def loss(net, x):
        penalty = sum(p.square().sum() for p in net.parameters() if p.requires_grad)
        out = net(x)
        return wavy(net, x) + (penalty if out.requires_grad else 0)

    net = nn.Linear(4, 2)
    net.bias.requires_grad_(False)
    assert_meta_gradient(loss, net, torch.randn(2, 3, 4))


def test_a_gradient_inside_the_loss_is_exact_in_a_first_order_call():
    def loss(net, x):
        (slope,) = torch.autograd.grad(wavy(net, x.requires_grad_()), x, create_graph=True)
        return slope.square().sum()

    net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Hardsigmoid())
    x = torch.randn(2, 3, 4)
    found = dp.client_grads(loss, net, x)
    way = oracles.random_direction(list(net.parameters()))
    slopes = oracles.finite_difference(
        lambda: torch.stack([loss(net, batch.clone()) for batch in x]), list(net.parameters()), way
    )
    assert_close(found.flat() @ oracles.flat(way), slopes)
    assert not x.requires_grad


def test_a_gradient_inside_a_model_inside_the_loss_is_exact():
    def slope(net, x):
        return torch.autograd.grad(wavy(net, x), x, create_graph=True)[0].square().sum()

    def plain(net, x):
        return slope(critic, net(x))

    critic, net, x = nn.LayerNorm(4), nn.Linear(4, 4), torch.randn(2, 3, 4)
    found = dp.client_grads(lambda net, x: dp.functional(critic).run(slope, net(x))[0], net, x)
    assert_close(found.grads, oracles.plain_client_grads(plain, net, x)[1])


def test_dual_tensors_reach_a_gradient_that_is_taken_inside_a_model_s_run():
    net, x = nn.Linear(4, 2, bias=False), torch.randn(3, 4)
    way = torch.randn(2, 4)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(net.weight.detach(), way)
        model = dp.functional(net).replace(params={"weight": dual})
        found, _ = model.run(lambda net: dp.gradient(wavy, net, x))
        tangent = forward_ad.unpack_dual(found.grads["weight"]).tangent

    def plain():
        return oracles.plain_gradient(wavy, net, x)[1]["weight"]

    assert_close(tangent, oracles.finite_difference(plain, [net.weight], [way]))


def test_a_reentrant_checkpoint_keeps_the_gradients_of_its_block():
    def loss(net, x):
        hidden = torch.utils.checkpoint.checkpoint(net[0], x.requires_grad_(), use_reentrant=True)
        return wavy(net[1], hidden)

    net, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), torch.randn(3, 4)
    _, expected, _ = oracles.plain_gradient(loss, net, x.clone())
    for recording in (True, False):
        with torch.set_grad_enabled(recording):
            assert_close(dp.gradient(loss, net, x).grads, expected)


def test_a_hook_that_reverses_the_gradient_acts_as_in_a_loop():
    def loss(net, x):
        hidden = net[0](x)
        if hidden.requires_grad:
            hidden.register_hook(torch.neg)
        return wavy(net[1], hidden)

    net, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), torch.randn(2, 3, 4)
    assert_clients_match_a_loop(loss, net, x)
    with pytest.warns(match="tensor hook"):
        tasks = dp.maml(loss, net, dp.updaters.SGD(0.0), x, x)
    tasks.losses.sum().backward()
    expected = oracles.plain_client_grads(loss, net, x)[1]["0.weight"].sum(0)
    assert_close(net[0].weight.grad, expected)


def test_a_hook_or_a_list_that_reaches_the_original_gets_the_adapted_weights():
    class Reaching(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.shortcuts = [self.bias]
            self.register_forward_hook(lambda _, args, out: out * self.weight.sum())

        def forward(self, x):
            return super().forward(x) * self.shortcuts[0]

    class Direct(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.bias * self.weight.sum()

    net, twin = Reaching(), Direct(4, 2)
    twin.weight, twin.bias = net.weight, net.bias
    assert_meta_gradient(wavy, net, torch.randn(2, 3, 4), twin=twin)


def test_a_buffer_that_forward_writes_or_replaces_is_per_client():
    class Tracking(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.register_buffer("peak", torch.zeros(2))
            self.register_buffer("positives", torch.zeros((), dtype=torch.long))

        def forward(self, x):
            out = super().forward(x)
            self.peak = torch.maximum(self.peak, out.detach().amax(0))
            self.positives += (out > 0).sum()
            return out

    net, x = Tracking(), torch.randn(2, 3, 4)
    found = dp.client_grads(wavy, net, x)
    for client, batch in enumerate(x):
        expected = dict(oracles.plain_gradient(wavy, net, batch)[2].named_buffers())
        assert_close({name: b[client] for name, b in found.buffers.items()}, expected)
    assert net.positives == 0


def test_dataclasses_and_none_are_part_of_a_batch():
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        mask: torch.Tensor | None = None

    def loss(net, batch):
        assert batch.mask is None
        return wavy(net, batch.x)

    assert_clients_match_a_loop(loss, nn.Linear(4, 2), Batch(torch.randn(2, 3, 4)))


def test_a_misspelt_name_or_a_shape_that_broadcasts_is_refused():
    model = dp.functional(nn.Linear(4, 2))
    with pytest.raises(ValueError, match="Did you mean 'weight'"):
        model.replace(params={"wieght": torch.ones(2, 4)})
    with pytest.raises(ValueError, match=r"shape \(1,\)"):
        model.replace(params={"bias": torch.ones(1)})


def test_gradients_do_not_share_memory():
    net = nn.ParameterList([torch.ones(3), torch.ones(3)])
    x = torch.randn(2, 3)

    def loss(net, x):
        return (net[0] + net[1]) @ x

    for grads in (dp.gradient(loss, net, x[0]).grads, dp.client_grads(loss, net, x).grads):
        grads["0"].zero_()
        assert grads["1"].all()


def test_parameters_keep_the_module_s_order():
    net = nn.Sequential(*(nn.Linear(2, 2) for _ in range(11)))
    found = dp.client_grads(wavy, net, torch.randn(2, 3, 2))
    assert list(found.grads) == [name for name, _ in net.named_parameters()]


def test_torchscript_is_refused():
    with pytest.raises(TypeError, match="TorchScript"):
        dp.functional(torch.jit.trace(nn.Linear(2, 2), torch.ones(2)))


def test_reductions_with_a_wrong_forward_mode_are_rewritten_or_refused():
    weights = torch.randn(2, 7, dtype=torch.float64) + 20 * torch.arange(7)
    model, direction = dp.functional(nn.ParameterDict({"w": weights})), torch.randn_like(weights)

    def tangent(fn):
        def value(w):
            return model.replace(params={"w": w}).run(lambda net: fn(net["w"]))[0]

        return torch.func.jvp(value, (weights,), (direction,))[1]

    moved = [(weights + step * direction).logcumsumexp(1) for step in (1e-5, -1e-5)]
    torch.testing.assert_close(tangent(lambda w: w.logcumsumexp(1)), (moved[0] - moved[1]) / 2e-5)
    with pytest.raises(RuntimeError, match="reverse mode"):
        tangent(lambda w: w.scatter_reduce(0, torch.zeros(2, 7, dtype=torch.int64), w, "prod"))
