"""The factors against dense float64 definitions, built from Jacobians alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import diffparams as dp


@pytest.fixture(autouse=True)
def _double():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def factors(optimizer):
    blocks = optimizer.state_dict()["blocks"]
    return {(b["weight"], b["start"]): b["factors"] for b in blocks}


def observed(net, loss, **options):
    optimizer = dp.KFAC(net, 0.0, **options)
    loss().backward()
    optimizer.step()
    return factors(optimizer)


def moments(inputs, grads, terms):
    """For rows of inputs, and the gradients of a mean of `terms` terms."""
    a, g = inputs.flatten(0, -2), terms * grads.flatten(0, -2)
    return (a.T @ a / len(a))[None], (g.T @ g / terms)[None]


def with_ones(x):
    return torch.cat([x, torch.ones_like(x[..., :1])], -1)


class Raw(nn.Module):
    def __init__(self, shape, apply):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.randn(shape)), nn.Parameter(torch.randn(2))
        self.op = apply

    def forward(self, x):
        return self.op(x, self.w, self.b).tanh_()


PRODUCTS = {
    "linear": ((2, 3), lambda x, w, b: F.linear(x, w, b), True),
    "mm": ((3, 2), lambda x, w, b: torch.mm(x, w), False),
    "addmm": ((3, 2), lambda x, w, b: torch.addmm(b, x, w), True),
    "transposed": ((2, 3), lambda x, w, b: x @ w.T + b, False),
    "left": ((2, 3), lambda x, w, b: (w @ x.T).T, False),
}


@pytest.mark.parametrize("kind", PRODUCTS)
def test_every_spelling_of_a_linear_map_has_the_same_factors(kind):
    shape, apply, joined = PRODUCTS[kind]
    net, x = Raw(shape, apply), 0.3 * torch.randn(7, 3)
    y = net(x).detach()
    expected = moments(with_ones(x) if joined else x, (1 - y**2) / 7, 7)
    assert_close(observed(net, lambda: net(x).sum(1).mean()), {("w", 0): expected})


@pytest.mark.parametrize("kind", PRODUCTS)
def test_for_one_example_the_step_solves_the_dense_damped_system(kind):
    shape, apply, joined = PRODUCTS[kind]
    net, x = Raw(shape, apply), 0.3 * torch.randn(1, 3)
    before = copy.deepcopy(net)
    optimizer = dp.KFAC(net, 0.5, damping=0.04, max_kl=None)
    g = (1 - net(x).detach() ** 2)[0]
    net(x).sum().backward()
    optimizer.step()

    a = (with_ones(x) if joined else x)[0]
    pi = (a.square().mean() / g.square().mean()).sqrt()
    damped = torch.kron(
        g.outer(g) + 0.2 / pi * torch.eye(2), a.outer(a) + 0.2 * pi * torch.eye(len(a))
    )
    step = 0.5 * torch.linalg.solve(damped, g.outer(a).flatten()).view(2, -1)
    moved = before.w - net.w
    assert_close(moved if shape == (2, 3) else moved.T, step[:, :3])
    if joined:
        assert_close(before.b - net.b, step[:, 3])


@given(
    rank=st.integers(1, 3),
    groups=st.integers(1, 2),
    stride=st.integers(1, 2),
    padding=st.integers(0, 1),
    dilation=st.integers(1, 2),
)
def test_a_convolutions_inputs_are_its_jacobians_rows(rank, groups, stride, padding, dilation):
    conv = getattr(nn, f"Conv{rank}d")(2, 4, 2, stride, padding, dilation, groups)
    net, x = nn.Sequential(conv, nn.Tanh(), nn.Flatten()), torch.randn(2, 2, *[3] * rank)
    (a, g), grads = (
        observed(net, lambda: net(x).sum(1).mean())["0.weight", 0],
        (1 - conv(x).tanh() ** 2) / 2,
    )

    for group in range(groups):
        own = slice(group * 4 // groups, (group + 1) * 4 // groups)
        channel = lambda w, c=own.start: torch.func.functional_call(conv, {"weight": w}, x)[:, c]  # noqa: E731
        patches = torch.func.jacrev(channel)(conv.weight).flatten(0, rank)[:, own.start].flatten(1)
        expected = moments(with_ones(patches), grads[:, own].movedim(1, -1), 2)
        assert_close((a[group][None], g[group][None]), expected)


@pytest.mark.parametrize("options", [{}, {"stride": 2, "padding": 1, "output_padding": 1}])
def test_a_transposed_convolution_treats_each_input_pixel_as_a_row(options):
    conv, x = nn.ConvTranspose2d(2, 3, 3, **options), torch.randn(4, 2, 3, 3)
    net = nn.Sequential(conv, nn.Tanh(), nn.Flatten())
    grads = (1 - conv(x).tanh() ** 2) / 4
    patches = F.unfold(grads, 3, padding=conv.padding, stride=conv.stride).mT
    found = observed(net, lambda: net(x).sum(1).mean())
    assert_close(found["0.weight", 0], moments(x.movedim(1, -1), patches, 4))


def test_an_embedding_is_a_linear_map_of_one_hot_rows():
    net, ids = nn.Embedding(5, 3, padding_idx=1), torch.tensor([[0, 1, 4], [4, 4, 2]])
    present = (ids != 1)[..., None]
    a, g = moments(F.one_hot(ids, 5).double() * present, net(ids).cos() * present / 6, 6)
    found = observed(net, lambda: net(ids).sin().sum(-1).mean())
    assert_close(found["weight", 0], (a.diagonal(dim1=1, dim2=2), g))


@pytest.mark.parametrize("cross", [False, True])
def test_attention_has_a_block_for_each_projection(cross):
    net, q = nn.MultiheadAttention(4, 1), torch.randn(3, 2, 4)
    memory = torch.randn(5, 2, 4) if cross else q
    found = observed(net, lambda: net(q, memory, memory)[0].sin().sum(-1).mean())

    pairs = zip(
        (q, memory, memory), net.in_proj_weight.chunk(3), net.in_proj_bias.chunk(3), strict=True
    )
    projected = [F.linear(*operands) for operands in pairs]
    mixed = F.scaled_dot_product_attention(*(t.transpose(0, 1) for t in projected)).transpose(0, 1)
    out = net.out_proj(mixed)
    *grads, last = torch.autograd.grad(out.sin().sum(-1).mean(), [*projected, out])
    expected = {("out_proj.weight", 0): moments(with_ones(mixed), last, 6)}
    if cross:
        expected["in_proj_weight", 0] = moments(with_ones(q), grads[0], 6)
        expected["in_proj_weight", 4] = moments(with_ones(memory), torch.cat(grads[1:], -1), 6)
    else:
        expected["in_proj_weight", 0] = moments(with_ones(q), torch.cat(grads, -1), 6)
    assert_close(found, expected)


class Twice(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.fc, self.reentrant = nn.Linear(3, 3), reentrant

    def forward(self, x):
        for _ in range(2):
            plain = self.reentrant is None
            x = (
                self.fc(x) if plain else checkpoint(self.fc, x, use_reentrant=self.reentrant)
            ).tanh()
        return x


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("pieces", [1, 2])
def test_shared_uses_checkpoints_and_accumulated_batches_make_one_block(reentrant, pieces):
    net, x = Twice(reentrant), torch.randn(6, 3, requires_grad=True)
    first = net.fc(x)
    second = net.fc(first.tanh())
    grads = torch.autograd.grad(second.tanh().sum(1).mean(), [first, second])
    expected = moments(with_ones(torch.cat([x, first.tanh()])), torch.cat(grads), 6)

    optimizer = dp.KFAC(net, 0.0)
    for part in x.chunk(pieces):
        (net(part).sum(1).mean() / pieces).backward()
    optimizer.step()
    assert_close(factors(optimizer)["fc.weight", 0], expected)


def test_passes_that_do_not_lead_to_the_step_leave_no_statistics():
    net, x = nn.Linear(3, 2), torch.randn(4, 3)
    optimizer = dp.KFAC(net, 0.0)
    net(torch.full((2, 3), torch.nan)).sum().backward()
    net.zero_grad()
    net(torch.randn(5, 3))
    net(x).sum(1).mean().backward()
    other = torch.randn(5, 3, requires_grad=True)
    torch.autograd.grad(net(other).sum(), other)
    dp.client_grads(lambda net, x: net(x).sum(), net, torch.randn(2, 5, 3))
    optimizer.step()
    assert_close(factors(optimizer)["weight", 0], moments(with_ones(x), torch.ones(4, 2) / 4, 4))


LOSSES = {
    "categorical": lambda out: F.cross_entropy(out, torch.zeros(1).long()),
    "bernoulli": lambda out: F.binary_cross_entropy_with_logits(out, torch.zeros(1, 3)),
    "gaussian": lambda out: F.mse_loss(out, torch.zeros(1, 3)),
}


@pytest.mark.parametrize("likelihood", LOSSES)
def test_the_sampled_fisher_tends_to_the_gauss_newton_matrix(likelihood):
    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3))
    x = torch.randn(1, 2)
    curvature = hessian(LOSSES[likelihood], net(x)).view(3, 3)
    chain = jacobian(net[1:], net[0](x)).view(3, 4)

    many = x.expand(40_000, 2)
    found = observed(net, lambda: net(many).mean(), fisher="sampled", likelihood=likelihood)
    for name, expected in (("2.weight", curvature), ("0.weight", chain.T @ curvature @ chain)):
        assert (found[name, 0][1][0] - expected).norm() < 0.03 * expected.norm()


def test_a_likelihood_of_ones_own_and_other_taps_do_not_hear_of_it():
    net, x = nn.Linear(3, 2), torch.randn(4, 3)
    with dp.Taps(net, [""]) as taps:
        found = observed(
            net, lambda: net(x).sum(), fisher="sampled", likelihood=lambda out: out.sin().sum()
        )
    assert_close(found["weight", 0], moments(with_ones(x), net(x).cos() / 4, 4))
    assert_close(taps[""][0].grad, torch.ones(4, 2))


def test_a_large_factor_is_its_diagonal():
    net, x = nn.Linear(3, 2), torch.randn(4, 3)
    a, g = moments(with_ones(x), net(x).cos() / 4, 4)
    found = observed(net, lambda: net(x).sin().sum(1).mean(), max_factor_size=2)
    assert_close(found["weight", 0], (a.diagonal(dim1=1, dim2=2), g))


def test_the_factors_are_running_means():
    net, xs = nn.Linear(3, 2), torch.randn(2, 4, 3)
    optimizer = dp.KFAC(net, 0.0, decay=0.75)
    for x in xs:
        loss = net(x).sum(1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    old, new = (moments(with_ones(x), x, 4)[0] for x in xs)
    assert_close(factors(optimizer)["weight", 0][0], 0.75 * old + 0.25 * new)
