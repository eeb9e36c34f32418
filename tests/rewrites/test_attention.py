"""Attention in tiles, against torch's math backend in float64."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import diffparams as dp
from diffparams._ops.attention import cpu_kernels, formulas, rules, tiled
from diffparams._ops.attention.tiles import TileSize
from tests import oracles
from tests.rewrites import orders

pytestmark = pytest.mark.cpu
attend = F.scaled_dot_product_attention


def shrink(patch):
    patch.setattr(rules, "_LEAST_SCORES_ON_CPU", 1)
    patch.setattr(tiled, "_TILE_ON_CPU", TileSize(queries=3, scores=64))
    patch.setattr(cpu_kernels, "_MASKED_TILE", TileSize(queries=3, scores=64))


@pytest.fixture
def small_tiles(monkeypatch):
    shrink(monkeypatch)


def by_math(fn):
    def run(*args):
        with sdpa_kernel(SDPBackend.MATH):
            return fn(*args)

    return run


def randn(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def some_keys():
    mask = torch.rand(2, 1, 5, 4) > 0.4
    mask[0, 0, 3] = False
    return mask


def all_but_forbidden():
    mask = torch.zeros(5, 4, dtype=torch.float64)
    mask[1], mask[2, 1:] = torch.finfo(torch.float64).min, -math.inf
    return mask


USUAL = (2, 2, 5, 3), (2, 2, 4, 3), (2, 2, 4, 3)
CASES = {
    "plain": lambda: (USUAL, {}),
    "causal": lambda: (USUAL, {"is_causal": True, "scale": 0.3}),
    "boolean mask": lambda: (USUAL, {"attn_mask": some_keys()}),
    "finfo.min mask": lambda: (USUAL, {"attn_mask": all_but_forbidden()}),
    "learned bias": lambda: ((*USUAL, (2, 1, 4)), {}),
    "grouped": lambda: (((1, 4, 4, 3), (1, 2, 5, 3), (1, 1, 5, 2)), {"enable_gqa": True}),
}


@pytest.mark.parametrize("way", orders.WAYS)
@pytest.mark.parametrize("case", CASES)
def test_every_derivative_is_that_of_the_math_backend(case, way, small_tiles):
    shapes, options = CASES[case]()
    fn = orders.scalar(partial(attend, **options))
    way(fn, by_math(fn), randn(*shapes))


@pytest.mark.parametrize("case", [case for case in CASES if case != "finfo.min mask"])
def test_a_small_problem_recorded_for_one_pass_has_higher_derivatives(case):
    shapes, options = CASES[case]()
    fn = orders.scalar(partial(attend, **options))
    orders.backward_unannounced(fn, by_math(fn), randn(*shapes))


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_causal_attention_takes_a_scale_that_is_not_positive(scale, small_tiles):
    def oracle(q, k, v):
        future = torch.ones(5, 4, dtype=torch.bool).triu(1)
        return (scale * q @ k.mT).masked_fill(future, -math.inf).softmax(-1) @ v

    fn = partial(attend, is_causal=True, scale=scale)
    orders.backward(orders.scalar(fn), orders.scalar(oracle), randn(*USUAL))


@pytest.mark.parametrize("way", orders.WAYS)
def test_dropout_has_one_mask_in_every_pass(way, small_tiles, monkeypatch):
    tensors = randn(*USUAL, (5, 4))
    seeds = formulas.dropout_seeds(*tensors[:2])
    monkeypatch.setattr(formulas, "dropout_seeds", lambda *_: seeds)
    fn = partial(attend, dropout_p=0.25)
    eye = torch.eye(4, dtype=torch.float64)
    kept = orders.rewritten(fn, 1)(*tensors[:2], eye) != 0
    assert 0 < kept.sum() < kept.numel()

    def oracle(q, k, v, bias):
        return ((q @ k.mT / math.sqrt(3) + bias).softmax(-1) * kept / 0.75) @ v

    way(orders.scalar(fn), orders.scalar(oracle), tensors)


def test_dropout_is_independent_over_clients_heads_queries_and_keys():
    def kept(q):
        return attend(q, q, torch.eye(256), dropout_p=0.25)

    found = vmap(orders.rewritten(kept, 1), randomness="different")(torch.zeros(2, 2, 256, 1))
    assert_close(found.unique(), torch.tensor([0, 1 / 256 / 0.75]))
    noise = ((found != 0).double() - 0.75) / math.sqrt(0.25 * 0.75)
    limit = 5 / math.sqrt(noise.numel() / 2)
    assert noise.mean().abs() < limit
    for axis in range(4):
        assert (noise * noise.roll(1, axis)).mean().abs() < limit
    pairs = noise * noise.roll(1, -1)
    assert (pairs * pairs.roll(1, -2)).mean().abs() < limit


@given(st.data())
def test_any_shapes_and_strides_give_the_math_backends_derivatives(data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    leading = data.draw(st.lists(st.integers(1, 3), max_size=3))
    queries, keys, width, values = (data.draw(st.integers(1, 7)) for _ in range(4))

    def tensor(*shape):
        order = data.draw(st.permutations(range(len(shape))))
        return randn([shape[i] for i in order])[0].permute(*map(order.index, range(len(shape))))

    def broadcast(*shape):
        return [data.draw(st.sampled_from([size, 1])) for size in shape]

    shared = broadcast(*leading)
    tensors = [
        tensor(*leading, queries, width),
        *(tensor(*shared, keys, n) for n in (width, values)),
    ]
    mask = tensor(*broadcast(*leading, queries, keys))
    kind = data.draw(st.sampled_from(["none", "causal", "boolean", "constant", "learned"]))
    options = {"causal": {"is_causal": True}, "boolean": {"attn_mask": mask > 0}}
    options["constant"] = {"attn_mask": mask}
    fn = orders.scalar(partial(attend, **options.get(kind, {})))
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        orders.backward(fn, by_math(fn), tensors + [mask] * (kind == "learned"))


class Attention(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.project, self.dropout = nn.Linear(4, 12), dropout

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (3, 2, 2)).transpose(1, 3).unbind(2)
        return attend(*heads, dropout_p=self.dropout, is_causal=True)


def wavy(net, x):
    return net(x).sin().mean()


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("compile", [False, True])
def test_mamls_gradient_is_the_slope_of_its_loss(compile, dropout):
    net, (x,) = Attention(dropout).double(), randn((2, 1, 260, 4))

    def objective():
        torch.manual_seed(1)
        return dp.maml(wavy, net, dp.updaters.SGD(0.5), x, x, compile=compile).losses.sum()

    oracles.assert_gradient(objective(), objective, net.parameters())
    if not dropout:
        sgd = partial(torch.optim.SGD, lr=0.5)
        assert_close(objective(), oracles.plain_maml_losses(wavy, net, sgd, x, x, 1).sum())


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("order", [1, 2, 3])
def test_the_graph_grows_with_the_length_and_not_with_its_square(order, dropout):
    def held(length):
        net = Attention(dropout)
        value = wavy(dp.functional(net), torch.randn(1, length, 4))
        for _ in range(order - 1):
            value = torch.autograd.grad(value, net.project.weight, create_graph=True)[0].sum()
        return orders.saved_bytes(value)

    assert held(512) < 2.05 * held(256)


def test_first_order_clients_run_the_fused_kernels_once():
    net, x = Attention(), torch.randn(3, 1, 256, 4)
    dp.client_grads(wavy, net, x, vmap=True)
    with torch.profiler.profile() as profile:
        found = dp.client_grads(wavy, net, x, vmap=True)
    names = [event.name for event in profile.events()]
    assert sum("flash_attention" in name for name in names) == 2
    assert not any("softmax" in name for name in names)
    assert_close(found.grads, oracles.plain_client_grads(wavy, net, x)[1])


@pytest.mark.parametrize("length", [5, 256])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_models_call_can_be_differentiated_twice(length, checkpointed):
    net = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True).double()
    (x,), params = randn((1, length, 4)), list(net.parameters())

    def loss(net):
        if checkpointed:
            return torch.utils.checkpoint.checkpoint(wavy, net, x, use_reentrant=False)
        return wavy(net, x)

    found = orders.chain(dp.functional(net).run(loss)[0], params, 2)
    orders.assert_near(found, orders.chain(by_math(wavy)(net, x), params, 2))


def test_autocast_gives_the_second_derivative_up_to_its_rounding():
    net, x = Attention(), torch.randn(2, 1, 256, 4)

    def meta_gradient():
        losses = dp.maml(wavy, net, dp.updaters.SGD(2.0), x, x).losses
        return oracles.flat(torch.autograd.grad(losses.sum(), list(net.parameters())))

    expected = meta_gradient()
    with torch.autocast("cpu", torch.bfloat16):
        found = meta_gradient()
    assert 0 < (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    "shapes", [[(1, n, 256, 4) for n in (2, 3, 3)], [(256, 4), (256, 4), (255, 4)]]
)
def test_operands_that_do_not_fit_raise(shapes):
    with pytest.raises(RuntimeError, match="size|shapes"):
        orders.rewritten(attend, 2)(*orders.leaves(randn(*shapes)))
