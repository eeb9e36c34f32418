"""Checkpointed blocks, against the same code with no checkpoint."""

import copy
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd.function import once_differentiable
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import diffparams as dp
from diffparams._ops import checkpoints
from tests import oracles
from tests.rewrites import orders

recomputed = partial(checkpoint, use_reentrant=False)


def directly(block, *args, **kwargs):
    return block(*args, **kwargs)


def randn(*shapes):
    return [torch.randn(shape, dtype=torch.float64) / 2 for shape in shapes]


@pytest.fixture
def dropped(monkeypatch):
    """An entry for each block whose activations were dropped."""
    calls, original = [], checkpoints.recompute
    monkeypatch.setattr(
        checkpoints, "recompute", lambda *a, **named: calls.append(1) or original(*a, **named)
    )
    return calls


def closure(run, x, w):
    scale = w.sum().cos()
    return run(lambda h: (h @ w).tanh() * scale, run(lambda: x @ w.sin()))


def several_results(run, x, w):
    def block(h, *, weight):
        return {"given": h, "own": [(h @ weight).sin(), None], "unused": (h.exp(), 3)}

    out = run(block, x, weight=w)
    return out["own"][0].mul_(2) * out["given"]


def writes_in_place(run, x, w):
    def block(h):
        h = h @ w
        h[:, :1] *= 2
        h.t()[1].add_(x[:, 0])
        return h.sigmoid_() + 1

    return run(block, x)


def constants(run, x, w):
    def block(h):
        with torch.no_grad():
            shift = (h @ w).cos()
        values, order = (h @ w).sort(-1)
        return values.sin() * h.detach() * shift + h.gather(-1, order)

    return run(block, x)


def nested(run, x, w):
    return run(lambda h: run(lambda h: (h @ w).sin(), h.cos()) @ w, x)


def one_tensor_twice(run, x, w):
    return run(lambda a, b, c: a.sin() * b + c, x, x, x @ w)


BLOCKS = closure, several_results, writes_in_place, constants, nested, one_tensor_twice


@pytest.mark.parametrize("way", orders.WAYS)
@pytest.mark.parametrize("code", BLOCKS)
def test_every_derivative_is_that_of_the_plain_block(code, way, dropped):
    if way is orders.forward_mode and code is constants:
        pytest.skip("without a model, forward mode ignores no_grad")
    ours, plain = (orders.scalar(partial(code, run)) for run in (recomputed, directly))
    way(ours, plain, randn((2, 3), (3, 3)))
    assert bool(dropped) == (way not in (orders.forward_mode, orders.backward_unannounced))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def kept_intermediate(run, x, w):
    kept = []
    out = run(lambda h: kept.append(h @ w) or kept[0].sin(), x)
    return out * torch.autograd.grad(out.sum(), kept, create_graph=True)[0]


def kept_result(run, x, w):
    kept = []
    out = run(lambda h: kept.append(((h @ w).sin(),)) or kept[0], x)[0].cos()
    return out * torch.autograd.grad(out.sum(), kept[0], create_graph=True)[0]


def hook(run, x, w):
    def block(h):
        h = h @ w
        h.register_hook(torch.neg)
        return h.sin()

    return run(block, x)


def own_gradient(run, x, w):
    return run(lambda h: torch.autograd.grad((h @ w).sin().sum(), h, create_graph=True)[0] * 2, x)


def custom_function(run, x, w):
    return run(lambda h: Cube.apply(h @ w).sin(), x)


def write_to_an_input(run, x, w):
    h = x @ w
    return run(lambda: h.mul_(2).sin()) + h


def write_to_a_constant(run, x, w):
    return run(lambda h: torch.ones_like(h).add_(h @ w).sin(), x)


def unrecorded_write(run, x, w):
    def block(h):
        h = h @ w
        h.detach().clamp_(min=0)
        return h.sin()

    return run(block, x)


def results_that_share_memory(run, x, w):
    whole, row = run(lambda h: (lambda y: (y, y[0]))(h @ w), x)
    row.mul_(3)
    return whole


def another_random_op(run, x, w):
    return run(lambda h: F.alpha_dropout(h @ w, 0.5, training=True).sin(), x)


def own_transform(run, x, w):
    return run(torch.func.vmap(lambda row: (row @ w).sin()), x)


@pytest.mark.parametrize(
    "code",
    [
        *(kept_intermediate, kept_result, hook, own_gradient, custom_function, write_to_an_input),
        *(write_to_a_constant, unrecorded_write, results_that_share_memory, another_random_op),
        own_transform,
    ],
)
def test_a_block_that_cannot_be_played_again_keeps_its_graph(code, dropped):
    def seeded(run, *tensors):
        torch.manual_seed(1)
        return code(run, *tensors)

    ours, plain = (orders.scalar(partial(seeded, run)) for run in (recomputed, directly))
    orders.backward(ours, plain, randn((2, 3), (3, 3)))
    assert not dropped


STEPS = {
    "product": lambda h, other, w: h @ w,
    "gate": lambda h, other, w: h * other.sigmoid(),
    "in place": lambda h, other, w: (h + 1).mul_(other),
    "through a view": lambda h, other, w: (h * 2).t().add_(other.t()).t(),
    "stopped": lambda h, other, w: h * other.detach(),
    "dropout": lambda h, other, w: F.dropout(h, 0.3),
    "dropout in place": lambda h, other, w: F.dropout1d(h + other, 0.3, inplace=True),
    "noise": lambda h, other, w: h * torch.rand_like(other),
    "halves": lambda h, other, w: torch.cat([other.chunk(2)[1], h.split(1)[0]]),
    "norm": lambda h, other, w: F.layer_norm(h + w[0], (3,), w[1]),
    "same": lambda h, other, w: other.contiguous(),
}


@given(
    st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 5)), min_size=1, max_size=6)
)
def test_any_block_gives_the_derivatives_that_it_has_without_a_checkpoint(steps):
    def code(run, x, w):
        def block(*values):
            for name, other in steps:
                values += (STEPS[name](values[-1], values[other % len(values)], w),)
            return values[-1], values[len(values) // 2]

        torch.manual_seed(1)
        return torch.stack(run(block, x))

    ours, plain = (orders.scalar(partial(code, run)) for run in (recomputed, directly))
    orders.backward(ours, orders.rewritten(plain, 3), randn((2, 3), (3, 3)))


class Blocks(nn.Module):
    def __init__(self, width=5, reentrant=False):
        super().__init__()
        self.run = partial(checkpoint, use_reentrant=reentrant)
        self.first, self.unused = nn.Linear(3, 3), nn.Linear(3, 3)
        inner = nn.Linear(3, width, bias=False), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2)
        self.block = nn.Sequential(*inner, nn.Linear(width, 3))

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = x + self.run(lambda h: (self.unused(h), self.block(h))[1], x)
        return x


def wavy(net, x):
    return net(x).sin().mean()


def without_checkpoints(net):
    net = copy.deepcopy(net)
    net.run = directly
    return net


def seeded(fn, *args, **kwargs):
    torch.manual_seed(1)
    return fn(*args, **kwargs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_and_buffers_are_those_of_plain_training(reentrant, dropped):
    net, (x,) = Blocks(reentrant=reentrant).double(), randn((6, 3))
    plain = without_checkpoints(net)

    def trained():
        optimizer = partial(torch.optim.AdamW, lr=0.1)
        return seeded(oracles.plain_training, wavy, plain, optimizer, [x] * 2)[0]

    model = seeded(dp.adapt, wavy, net, dp.updaters.AdamW(0.1), x, steps=2).model
    value = seeded(wavy, model, x)
    grads = torch.autograd.grad(value, list(net.parameters()), materialize_grads=True)
    assert len(dropped) == 4
    assert_close({**model.params, **model.buffers}, dict(trained().state_dict()))
    way = oracles.random_direction(grads)
    slope = oracles.finite_difference(
        lambda: seeded(wavy, trained(), x), [*plain.parameters()], way
    )
    assert_close(orders.dot(grads, way), slope, rtol=1e-5, atol=1e-7)


METHODS = dp.methods.Reverse(), dp.methods.Checkpoint(1), dp.methods.Checkpoint()


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_every_task_has_its_own_dropout_and_buffers(method, dropped):
    def results(net):
        found = seeded(dp.maml, wavy, net, dp.updaters.SGD(0.3), x, x, steps=2, method=method)
        return torch.autograd.grad(found.losses.sum(), [*net.parameters()], materialize_grads=True)

    net, (x,) = Blocks().double(), randn((3, 6, 3))
    assert_close(results(net), results(without_checkpoints(net)))
    assert dropped


@pytest.mark.parametrize("rows", [2, 32])
@pytest.mark.parametrize("taps", [(), ("block.2",), ("first",)])
def test_clients_gradients_and_taps_are_those_of_the_plain_block(taps, rows, dropped):
    net, (x,) = Blocks().double(), randn((3, rows, 3))
    found = seeded(dp.client_grads, wavy, net, x, taps=taps)
    if taps or rows > 2:
        assert bool(dropped) == (taps != ("block.2",))
    expected = seeded(dp.client_grads, wavy, without_checkpoints(net), x, taps=taps)
    assert_close((found.grads, found.buffers), (expected.grads, expected.buffers))
    for name in taps:
        assert_close(*([call.grad for call in own.taps[name]] for own in (found, expected)))


@pytest.mark.parametrize("tasks", [None, 2])
def test_a_second_order_graph_holds_no_activation_of_a_block(tasks):
    def held(net):
        sgd, x = dp.updaters.SGD(0.1), torch.randn(tasks or 1, 512, 3)
        found = dp.maml(wavy, net, sgd, x, x) if tasks else dp.adapt(wavy, net, sgd, x[0])
        return orders.saved_bytes(*(found.adapted if tasks else found).model.params.values())

    net = Blocks(width=64)
    net.block[3].p, activation = 0.0, (tasks or 1) * 512 * 64 * 4
    assert held(net) < activation < held(without_checkpoints(net)) / 8


@pytest.mark.cpu
def test_a_block_is_played_under_its_own_autocast(dropped):
    def code(run, x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return run(lambda h: (h @ w).sin(), x).float()

    tensors = orders.leaves([torch.randn(2, 3), torch.randn(3, 3)])
    ours, plain = (orders.scalar(partial(code, run)) for run in (recomputed, directly))
    found = torch.autograd.grad(orders.rewritten(ours, 2)(*tensors), tensors)
    assert_close(found, torch.autograd.grad(plain(*tensors), tensors), rtol=0, atol=0)
    assert dropped


def test_a_later_write_to_an_input_raises_under_vmap():
    def fn(x):
        h = x * 2
        out = recomputed(lambda: (h + 1).sin())
        h.detach().zero_()
        return out.sum()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.func.vmap(torch.func.grad(orders.rewritten(fn, 0)))(torch.randn(2, 3))


def test_a_once_differentiable_function_in_a_block_is_still_refused():
    class Once(Cube):
        backward = staticmethod(once_differentiable(Cube.backward))

    def loss(net, x):
        return recomputed(lambda: Once.apply(net(x)).sin().sum())

    net = nn.Linear(3, 3)
    grads = dp.gradient(loss, net, torch.randn(2, 3)).grads
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grads["weight"].sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("method", METHODS[:2], ids=str)
def test_transformers_checkpointing_with_lora(method, reentrant, dropped):
    sizes = {"n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": 20}
    net = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )
    lora = peft.LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False, lora_dropout=0.1)
    net, ids = peft.get_peft_model(net, lora).double(), torch.randint(20, (2, 6))

    def loss(net, ids):
        return net(input_ids=ids, use_cache=False).logits.sin().mean()

    def meta_gradient():
        model = seeded(dp.adapt, loss, net, dp.updaters.SGD(5.0), ids, steps=2, method=method).model
        return torch.autograd.grad(loss(model, ids), [*oracles.trainable(net).values()])

    expected = meta_gradient()
    net.gradient_checkpointing_enable({"use_reentrant": reentrant})
    net.enable_input_require_grads()
    assert_close(meta_gradient(), expected, rtol=1e-9, atol=1e-12)
    assert len(dropped) >= 4
