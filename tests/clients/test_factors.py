"""`factored=True`: which gradients come as a `LowRank`, what its factors are, and who takes it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import diffparams as dp
from tests.clients.cases import as_matrix, batch, batches, loss, mlp
from tests.oracles import assert_gradient, flat, plain_client_grads, plain_gradient

PLANS = [{"vmap": True}, {"vmap": False}, {"compile": True}, {"compile": True, "vmap": False}]


def formed(grads):
    return {name: g.dense() if isinstance(g, dp.LowRank) else g for name, g in grads.items()}


def ranks(grads):
    return {name: g.right.shape[-2] for name, g in grads.items() if isinstance(g, dp.LowRank)}


def test_the_factors_of_a_linear_layer_are_its_output_gradients_and_its_inputs():
    net, (x, y) = mlp(), batch(5)
    output = net[0](x)
    (slopes,) = torch.autograd.grad(F.cross_entropy(net[1:](output), y), output)
    factors = dp.gradient(loss, net, (x, y), factored=True).grads["0.weight"]
    assert_close((factors.left, factors.right), (slopes.T, x))


def test_the_rows_of_a_reused_weight_come_in_the_order_of_its_uses():
    net, x = nn.Linear(3, 3).double(), torch.randn(2, 4, 3).double()
    grads = dp.gradient(lambda net, x: net(net(x)).sin().sum(), net, x, factored=True).grads
    assert_close(grads["weight"].right, torch.cat([x, net(x)]).flatten(0, 1))


class Mixed(nn.Module):
    """Reads its matrices in every way that decides between factors and a formed gradient."""

    def __init__(self):
        super().__init__()
        self.table, self.tied = nn.Embedding(7, 4), nn.Embedding(7, 4)
        self.conv, self.rnn = nn.Conv1d(4, 4, 1), nn.GRU(4, 4, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.blocked, self.decayed, self.unused = (nn.Linear(4, 4, bias=False) for _ in range(3))

    def forward(self, ids):
        h = self.conv((self.table(ids) + self.tied(ids)).mT).mT
        h = h + self.rnn(h)[0]
        h = h + self.attention(h, h, h, need_weights=False)[0]
        h = checkpoint(lambda h: self.blocked(h.tanh()).tanh(), h, use_reentrant=False)
        h = self.decayed(h) + self.decayed.weight.square().sum()
        return F.linear(h, self.tied.weight)


def mixed_loss(net, ids):
    return F.cross_entropy(net(ids).mT, ids)


MIXED_RANKS = {
    "rnn.weight_ih_l0": 6,
    "rnn.weight_hh_l0": 6,
    "attention.in_proj_weight": 6,
    "attention.out_proj.weight": 6,
    "blocked.weight": 6,
    "unused.weight": 0,
}


@pytest.mark.parametrize("options", PLANS[:2], ids=str)
@pytest.mark.parametrize("accelerators", "01")
def test_the_model_alone_decides_what_is_factored(options, accelerators, monkeypatch):
    monkeypatch.setenv("DIFFPARAMS_ACCELERATORS", accelerators)
    net, ids = Mixed().double(), torch.randint(7, (3, 2, 3))
    found = dp.client_grads(mixed_loss, net, ids, factored=True, **options)
    assert ranks(found.grads) == MIXED_RANKS
    assert_close(formed(found.grads), plain_client_grads(mixed_loss, net, list(ids))[1])
    assert dp.explain(dp.client_grads, mixed_loss, net, ids, factored=True, **options).factored


@pytest.mark.parametrize("grad_mode", [True, False])
def test_one_gradient_has_the_same_factors(grad_mode):
    net, ids = Mixed().double(), torch.randint(7, (2, 3))
    with torch.set_grad_enabled(grad_mode):
        grads = dp.gradient(mixed_loss, net, ids, factored=True).grads
    assert ranks(grads) == MIXED_RANKS
    assert grads["blocked.weight"].left.requires_grad == grad_mode
    assert_close(formed(grads), plain_gradient(mixed_loss, net, ids)[1])


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4), st.booleans(), st.booleans())
def test_unequal_clients_are_padded_and_every_method_takes_factors(sizes, lazy, stacked):
    net, data = mlp(), batches(*sizes)
    model = dp.stack([net] * len(data)) if stacked else net
    source = dp.clients(iter(data) if lazy else data, separable=True)
    found = dp.client_grads(loss, model, source, factored=True)
    for right, (x, _) in zip(found.grads["0.weight"].right, data, strict=True):
        assert_close(right, F.pad(x, (0, 0, 0, max(sizes) - len(x))))

    matrix = as_matrix(plain_client_grads(loss, net, data)[1])
    norms, weights = matrix.norm(dim=1), torch.rand(len(data)).double()
    assert_close((found.flat(), found.norms(), found.gram()), (matrix, norms, matrix @ matrix.T))
    assert_close(flat(found.mean()), matrix.mean(0))
    clipped = (weights * (0.5 / norms).clamp(max=1)) @ matrix
    assert_close(flat(found.sum(weights=weights, clip=0.5)), clipped)


def test_clients_may_send_other_rows_to_other_experts():
    def routed(net, x):
        is_first = x[:, 0] > 0
        total = net[0](x[is_first]).sin().sum()
        return total if is_first.all() else total + net[1](x[~is_first]).sin().sum()

    net = nn.ModuleList([nn.Linear(2, 3), nn.Linear(2, 3)]).double()
    x = torch.rand(3, 2, 2).double() * torch.tensor([[1, 1], [1, -1], [-1, -1]])[..., None]
    found = dp.client_grads(routed, net, x, factored=True, vmap=False)
    assert ranks(found.grads) == {"0.weight": 2, "1.weight": 2}
    assert_close(formed(found.grads), plain_client_grads(routed, net, list(x))[1])


def edited(grads):
    """A function of the factors that is not one of their product."""
    factors = grads["2.weight"]
    return (factors.left.tanh() @ factors.right.sin()).sum() + grads["0.weight"].left.sin().sum()


def plain_edited(net, x, y, scale):
    first = net[0](x)
    hidden = first.tanh()
    output = net[2](hidden)
    slopes = torch.autograd.grad(scale * F.cross_entropy(output, y), (first, output))
    return (slopes[1].T.tanh() @ hidden.sin()).sum() + slopes[0].sin().sum()


@pytest.mark.parametrize("options", [None, *PLANS], ids=str)
def test_factors_are_differentiable_by_weights_data_and_args(options):
    def scaled(net, batch, scale):
        return scale * loss(net, batch)

    net, (x, y) = mlp(), batch(2, 4)
    scale = torch.tensor(1.5).double().requires_grad_()
    x.requires_grad_()
    if options is None:
        each = [
            dp.gradient(scaled, net, own, args=(scale,), factored=True)
            for own in zip(x, y, strict=True)
        ]
        value = sum(edited(result.grads) for result in each)
    else:
        found = dp.client_grads(scaled, net, (x, y), args=(scale,), factored=True, **options)
        value = edited(found.grads)

    def oracle():
        return sum(plain_edited(net, *own, scale) for own in zip(x, y, strict=True))

    assert_close(value, oracle())
    assert_gradient(value, oracle, [x, scale, *net.parameters()])


@pytest.mark.parametrize(
    "transform", [torch.func.grad, torch.func.jacfwd, lambda fn: torch.func.grad(dp.compile(fn))]
)
def test_factors_compose_with_transforms(transform):
    net, (x, y) = mlp(), batch(2)

    def value(x):
        return edited(dp.gradient(loss, net, (x, y), factored=True).grads)

    (expected,) = torch.autograd.grad(value(x.requires_grad_()), x)
    assert_close(transform(value)(x.detach()), expected)


@pytest.mark.parametrize("options", PLANS, ids=str)
@pytest.mark.cpu
def test_under_autocast_the_factors_have_the_weights_dtype(options):
    net, data = mlp().float(), [(x.float(), y) for x, y in batches(8, 8)]
    with torch.autocast("cpu", torch.bfloat16):
        found = dp.client_grads(loss, net, dp.stack(data), factored=True, **options)
        expected = plain_client_grads(loss, net, data)[1]
        assert found.flat().dtype == torch.float32
    assert ranks(found.grads) == {"0.weight": 8, "2.weight": 8}
    assert_close(formed(found.grads), expected, rtol=0.05, atol=0.01)


@pytest.mark.parametrize("options", PLANS, ids=str)
def test_factors_do_not_follow_later_writes_to_the_batch(options):
    net, (x, y) = mlp(), batch(1, 3)
    results = [
        dp.client_grads(loss, net, (x, y), factored=True, **options),
        dp.gradient(loss, net, (x[0], y[0]), factored=True),
    ]
    x.zero_()
    assert all(result.grads["0.weight"].right.all() for result in results)


@pytest.mark.parametrize("vmap", [True, False])
def test_taps_and_only_go_with_factors(vmap):
    net, data = mlp(), batch(3, 2)
    options = {"taps": ["0"], "only": "*.weight", "vmap": vmap}
    found = dp.client_grads(loss, net, data, factored=True, **options)
    assert ranks(found.grads) == {"0.weight": 2, "2.weight": 2}
    assert_close(found.taps["0"][0].grad, found.grads["0.weight"].left.mT)


def test_a_hook_that_changes_a_gradient_gives_formed_ones():
    def hooked(net, batch):
        net[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        return loss(net, batch)

    net, data = mlp(), batch(4)
    assert_close(
        dp.gradient(hooked, net, data, factored=True).grads, plain_gradient(hooked, net, data)[1]
    )


def test_accumulate_and_a_kernel_take_factored_gradients():
    net, first, second = mlp(), batches(1, 1, 1), batches(2, 3)
    dp.accumulate(net, dp.gradient(loss, net, first[0], factored=True).grads)
    rows = as_matrix(plain_client_grads(loss, net, first)[1])
    assert_close(flat([param.grad for param in net.parameters()]), rows[0])

    queries = dp.client_grads(loss, net, dp.clients(second), factored=True).grads
    kernel = dp.client_stats(loss, net, dp.stack(first), dot=queries).dots
    assert_close(kernel, rows @ as_matrix(plain_client_grads(loss, net, second)[1]).T)


def test_a_sketch_and_curvature_take_factored_gradients():
    net, data = mlp(), batch(3, 2)
    factors, dense = (dp.client_grads(loss, net, data, factored=flag) for flag in (True, False))
    sketch, fisher = dp.Sketch(16), dp.curvature(loss, net, data, kind="fisher")
    assert_close(sketch(factors), sketch(dense))
    assert_close(fisher.matvec(factors.grads), fisher.matvec(dense.grads))


@pytest.mark.parametrize("only", ["2.weight", "*.weight"])
def test_a_model_that_was_edited_by_factors_gives_factors_again(only):
    net, data = mlp(), batch(4)
    edit = dp.gradient(loss, net, data, factored=True).grads["0.weight"]
    model = dp.functional(net).add({"0.weight": edit})
    grads = dp.gradient(loss, model, data, factored=True, only=only).grads
    assert ranks(grads) == dict.fromkeys(grads, 4)
    with torch.no_grad():
        net[0].weight += edit.dense()
    expected = plain_gradient(loss, net, data)[1]
    assert_close(formed(grads), {name: expected[name] for name in grads})


@pytest.mark.slow
@pytest.mark.cpu
def test_the_results_methods_run_inside_torch_compile():
    net, data = mlp(), batch(3)

    def summary(data):
        found = dp.client_grads(loss, net, dp.examples(data), factored=True)
        return found.flat(), found.cosine(), found.mean(clip=1.0)

    assert_close(torch.compile(summary, backend="eager")(data), summary(data))


def test_what_cannot_hold_factors_is_refused():
    net, data = mlp(), batch(2, 2)
    dense, factors = (dp.client_grads(loss, net, data, factored=flag) for flag in (False, True))
    with pytest.raises(ValueError, match="out cannot hold factors"):
        dp.client_grads(loss, net, data, factored=True, out=dense)
    with pytest.raises(ValueError, match="out holds factors"):
        dp.client_grads(loss, net, data, out=factors)
    with pytest.raises(ValueError, match="Pass a whole batch"):
        dp.gradient(loss, net, dp.micro_batches(batches(2, 2)), factored=True)
    with pytest.raises(TypeError, match="factored"):
        dp.gradient(loss, net, batch(2), factored="yes")


@pytest.mark.slow
@pytest.mark.parametrize("vmap", [True, False])
def test_pefts_adapters_and_a_frozen_matrix_of_gpt2_come_as_factors(vmap):
    import peft
    import transformers

    def text_loss(lm, ids):
        return F.cross_entropy(lm(input_ids=ids).logits.mT, ids)

    config = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2)
    lora = peft.LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False, task_type="CAUSAL_LM")
    lm = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora).double().eval()
    frozen, ids = "base_model.model.transformer.h.0.mlp.c_fc.weight", torch.randint(11, (3, 1, 5))
    found = dp.client_grads(text_loss, lm, ids, only=["*lora*", frozen], factored=True, vmap=vmap)

    thawed = copy.deepcopy(lm)
    thawed.get_parameter(frozen).requires_grad_()
    assert list(ranks(found.grads).values()) == [5] * 3
    assert_close(formed(found.grads), plain_client_grads(text_loss, thawed, list(ids))[1])
