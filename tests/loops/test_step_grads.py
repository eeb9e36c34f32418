import gc
import itertools
import time

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests import oracles

BOTH = pytest.mark.parametrize("compile", [False, True])


def double(*shape):
    return torch.randn(shape, dtype=torch.float64)


def plain_ys(step, carry, xs, *args):
    ys = []
    for x in xs:
        carry, y = step(carry, x, *args)
        ys.append(y)
    return torch.stack(ys)


def jacobian(fn, *inputs):
    """By one backward pass per element."""
    return torch.autograd.functional.jacobian(fn, inputs)


def square(y, _):
    return y**2, y**2


def recur(h, x, w):
    h = torch.tanh(w @ h + x)
    return h, h[:2] * h[1:]


def test_the_gradient_at_every_step_of_a_rollout():
    def step(y, _):
        return y**2, y**2

    ys, grads = dp.step_grads(step, torch.tensor(1.0), length=100)

    assert grads[-1] == 2.0**100
    assert grads.tolist() == [2.0**t for t in range(1, 101)]
    assert ys.tolist() == [1.0] * 100


@pytest.mark.inductor
def test_inductor_gives_the_same_gradients():
    _, grads = dp.step_grads(square, torch.tensor(1.0), length=100, compile=True)
    assert grads.tolist() == [2.0**t for t in range(1, 101)]


@BOTH
def test_jacobians_by_the_carry_and_by_args_match_backpropagation(compile):
    h, xs, w = double(3), double(11, 3), double(3, 3)
    by_h, by_w = jacobian(lambda h, w: plain_ys(recur, h, xs, w), h, w)

    ys, grads = dp.step_grads(recur, h, xs, args=(w,), compile=compile)
    _, (by_args,) = dp.step_grads(recur, h, xs, args=(w,), wrt="args", compile=compile)

    assert_close(ys, plain_ys(recur, h, xs, w))
    assert_close(grads, by_h)
    assert_close(by_args, by_w)


@given(st.integers(1, 300), st.sampled_from([(), (1,), (2,), (2, 2)]))
def test_a_linear_recurrence_has_its_closed_form(length, shape):
    rate = torch.tensor(0.999, dtype=torch.float64)
    _, grads = dp.step_grads(lambda y, _: (rate * y, y.sum()), double(*shape), length=length)
    expected = (rate ** torch.arange(length)).reshape(-1, *[1] * len(shape))
    assert_close(grads, expected.expand(length, *shape))


@BOTH
def test_pytrees_nest_as_output_then_input(compile):
    def step(c, _):
        new = {"b": c["b"] * c["a"].sum(), "a": c["a"].sin(), "n": c["n"] + 1, "tag": c["tag"]}
        return new, (new["b"], new["n"], torch.ones(2))

    def plain(b, a):
        carry = {"b": b, "a": a, "n": 0, "tag": "x"}
        return plain_ys(lambda c, x: (step(c, x)[0], step(c, x)[1][0]), carry, range(3))

    carry = {"b": torch.tensor(2.0), "a": double(2).float(), "n": torch.tensor(0), "tag": "x"}
    ys, (of_b, of_n, of_ones) = dp.step_grads(step, carry, length=3, compile=compile)

    assert list(of_b) == ["b", "a", "n", "tag"]
    assert_close((of_b["b"], of_b["a"]), jacobian(plain, carry["b"], carry["a"]))
    assert (of_b["n"], of_b["tag"], of_n) == (None, None, None)
    assert ys[1].tolist() == [1, 2, 3]
    assert_close(of_ones["a"], torch.zeros(3, 2, 2))


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 2, padding_idx=0)
        self.lstm = nn.LSTM(2, 2)
        self.norm = nn.LayerNorm(2, eps=0.5)
        self.norm.bias.requires_grad_(False)

    def forward(self, h, token):
        h = self.norm(self.lstm((self.table(token) + h)[None])[0][0])
        return h, h.square().sum()


@BOTH
def test_a_module_in_args_gets_a_dict_of_its_trainable_parameters(compile):
    cell, h, tokens = Cell().double(), double(2), torch.tensor([0, 2, 0])
    with torch.no_grad():
        _, (grads,) = dp.step_grads(
            lambda h, x, cell: cell(h, x), h, tokens, args=(cell,), wrt="args", compile=compile
        )
    for t in range(3):
        expected = oracles.plain_gradient(lambda net, t: plain_ys(net, h, tokens)[t], cell, t)[1]
        assert_close({name: grad[t] for name, grad in grads.items()}, expected)


def test_training_steps_are_differentiated_by_the_learning_rate():
    net, batch = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)).double(), double(4, 2)
    lr = torch.tensor(0.1, dtype=torch.float64)

    def loss(net, x):
        return net(x).square().mean()

    def step(model, _, lr):
        found = dp.gradient(loss, model, batch)
        new = {name: p - lr * found.grads[name] for name, p in model.params.items()}
        return model.replace(params=new), found.loss

    def losses():
        sgd = lambda params: torch.optim.SGD(params, float(lr))  # noqa: E731
        return oracles.plain_training(loss, net, sgd, [batch] * 4)[1]

    expected = oracles.finite_difference(losses, [lr], [1.0])
    assert_close(dp.step_grads(step, net, args=(lr,), length=4, wrt="args")[1][0], expected)
    lazily = dp.iter_step_grads(step, net, args=(lr,), length=4, wrt="args")
    assert_close(torch.stack([grad for _, (grad,) in lazily]), expected)


@BOTH
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("recording", [True, False])
def test_no_grad_inside_the_step_stops_the_gradient(compile, size, recording):
    def step(y, _):
        with torch.no_grad():
            scale = y.norm() + 1
        return y.sin() / scale, y * scale

    y = double(size)
    with torch.set_grad_enabled(recording):
        _, grads = dp.step_grads(step, y, length=3, compile=compile)
    assert_close(grads, jacobian(lambda y: plain_ys(step, y, range(3)), y)[0])


def test_an_op_that_needs_a_rewrite_gets_it_even_if_it_first_runs_late():
    ids = torch.tensor([0, 1])

    def step(t, _, table):
        return t + 1, (F.embedding(ids, table, padding_idx=0) if t else table).sum()

    _, (grads,) = dp.step_grads(step, 0, args=(double(2, 1),), length=2, wrt="args")
    assert grads.flatten(1).tolist() == [[1, 1], [0, 1]]


class Doubled(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.sum() * 0 + 2 * x)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = jvp = staticmethod(lambda ctx, g: 2 * g)


def inferred(y):
    with torch.inference_mode():
        size = torch.ones(3).sum().item()
    return y * size


LATE_OPS = {
    "write": lambda y: y.mul_(3),
    "Function": Doubled.apply,
    "inference mode": inferred,
    "grad": torch.func.grad(lambda y: y.sin().sum()),
    "vmap": lambda y: torch.func.vmap(torch.sin)(y[None])[0],
}


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("late", LATE_OPS)
def test_outputs_and_tangents_survive_a_late_op_of_another_kind(late, size):
    def steps():
        ops = iter([lambda y: y**2] * 3 + [LATE_OPS[late], lambda y: y * 2])
        return lambda y, _: (next(ops)(y),) * 2

    def plain(y):
        step, ys = steps(), []
        for _ in range(5):
            y, _ = step(y, None)
            ys.append(y.clone())
        return torch.stack(ys)

    y = double(size)
    assert_close(dp.step_grads(steps(), y, length=5), (plain(y), torch.func.jacrev(plain)(y)))


def test_a_module_keeps_its_state_between_steps_and_the_original_does_not():
    class Leaky(nn.Module):
        total = 0.0

        def forward(self, y):
            self.total = 0.5 * self.total + y
            return self.total.sin()

    def step(y, _, net):
        return net(y), y

    y, net = double(2), Leaky()
    expected = jacobian(lambda y: plain_ys(step, y, range(4), Leaky()), y)[0]
    assert_close(dp.step_grads(step, y, args=(net,), length=4)[1], expected)
    with pytest.warns(UserWarning, match="keeps state"):
        assert_close(dp.step_grads(step, y, args=(net,), length=4, compile=True)[1], expected)
    assert net.total == 0.0


@BOTH
def test_a_constant_in_the_carry_does_not_turn_an_infinite_slope_into_nan(compile):
    def step(carry, _, rate):
        y, zero = carry
        return (rate * y + zero.sqrt(), zero), y

    carry, rate = (torch.tensor(1.0), torch.tensor(0.0)), torch.tensor(2.0)
    _, (grads,) = dp.step_grads(step, carry, args=(rate,), length=4, wrt="args", compile=compile)
    assert grads.tolist() == [0, 1, 4, 12]


@pytest.mark.parametrize("size", [1, 2])
def test_arithmetic_with_python_numbers_matches_backpropagation(size):
    def step(y, _):
        y = (0.5 + 3 * y - 1) / 4 + (2 - y) * 0.1 + 1 / (y * y + 2)
        return y, y

    y = double(size)
    ys, grads = dp.step_grads(step, y, length=3)
    assert_close(ys, plain_ys(step, y, range(3)))
    assert_close(grads, jacobian(lambda y: plain_ys(step, y, range(3)), y)[0])


def test_all_directions_see_the_same_random_numbers():
    ys, grads = dp.step_grads(lambda y, _: (y, F.dropout(y, 0.5)), torch.ones(8), length=3)
    assert_close(grads, torch.diag_embed(ys))
    assert not torch.equal(ys[0], ys[1])


def test_a_step_that_writes_in_place_leaves_the_input_alone_and_each_output_right():
    def step(y, _):
        return y.mul_(2), y

    start = torch.ones(())
    ys, grads = dp.step_grads(step, start, length=4)
    assert ys.tolist() == grads.tolist() == [2, 4, 8, 16]
    assert start == 1


@BOTH
def test_the_results_can_be_backpropagated(compile):
    h, xs, w = double(3), double(4, 3), double(3, 3).requires_grad_()
    value = dp.step_grads(recur, h, xs, args=(w,), compile=compile)[1].square().sum()

    def oracle():
        return jacobian(lambda h: plain_ys(recur, h, xs, w), h)[0].square().sum()

    oracles.assert_gradient(value, oracle, [w])


@BOTH
def test_it_composes_with_vmap_grad_and_jvp(compile):
    def last(x):
        return dp.step_grads(square, x, length=3, compile=compile)[1][-1]

    x = double(3)
    assert_close(torch.func.vmap(last)(x), 8 * x**7)
    assert_close(torch.func.grad(last)(x[0]), 56 * x[0] ** 6)
    assert_close(torch.func.jvp(last, (x[0],), (torch.ones_like(x[0]),))[1], 56 * x[0] ** 6)


def test_one_compiled_step_serves_every_length(capsys):
    def step(y, _):
        print("traced")
        return y.cos(), y

    y = double()
    dp.step_grads(step, y, length=40, compile=True)
    assert capsys.readouterr().out
    dp.step_grads(step, y, length=300, compile=True)
    _, grads = dp.step_grads(step, y, length=75, compile=True)
    assert not capsys.readouterr().out
    assert_close(grads, jacobian(lambda y: plain_ys(step, y, range(75)), y)[0])


@BOTH
def test_the_iterator_yields_the_same_results(compile):
    h, xs, w = double(3), double(4, 3), double(3, 3)
    ys, grads = zip(*dp.iter_step_grads(recur, h, xs, args=(w,), compile=compile), strict=True)
    assert_close(torch.stack(ys), plain_ys(recur, h, xs, w))
    assert_close(torch.stack(grads), jacobian(lambda h: plain_ys(recur, h, xs, w), h)[0])


def test_the_iterator_runs_a_step_only_on_demand_and_leaves_no_mode_on():
    steps = []

    def step(y, _):
        steps.append(None)
        return 2 * y, y

    first, second = (dp.iter_step_grads(step, torch.ones(()), length=10**15) for _ in range(2))
    assert [float(next(sweep)[1]) for sweep in (first, first, second, first)] == [1, 2, 1, 4]
    assert len(steps) == 4
    assert torch.is_grad_enabled()
    with torch.autograd.forward_ad.dual_level():
        pass


def test_editing_what_the_iterator_yields_does_not_change_later_steps():
    sweep = dp.iter_step_grads(lambda y, _: (2 * y,) * 2, torch.ones(()), length=2)
    for tensor in next(sweep):
        tensor.zero_()
    assert list(map(float, next(sweep))) == [4, 4]


@pytest.mark.parametrize("captured", [False, True])
def test_the_iterator_holds_constant_memory(captured):
    net = nn.Linear(2, 2)

    def step(h, _, own):
        h = (net if captured else own)(h).tanh()
        return h, h

    def live_tensors(steps):
        for y, grad in itertools.islice(sweep, steps):
            assert y.grad_fn is None
            assert grad.grad_fn is None
        gc.collect()
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    sweep = dp.iter_step_grads(step, torch.ones(2), args=(net,), length=100)
    assert live_tensors(5) >= live_tensors(30)


@pytest.mark.parametrize(("size", "length"), [(10**6, 1), (20_000, 10**4), (1, 10**13)])
def test_a_result_too_large_for_memory_is_refused_at_once(size, length):
    start = time.process_time()
    with pytest.raises(MemoryError, match="GB"):
        dp.step_grads(square, torch.ones(size), length=length)
    assert time.process_time() - start < 2


def test_zero_steps_give_nothing():
    assert dp.step_grads(square, torch.ones(()), length=0) == (None, None)
    assert list(dp.iter_step_grads(square, torch.ones(()), length=0)) == []


@pytest.mark.parametrize("verb", [dp.step_grads, dp.iter_step_grads])
@pytest.mark.parametrize(
    ("carry", "options", "error", "words"),
    [
        (torch.ones(()), {}, ValueError, "needs xs or length"),
        (torch.ones(()), {"length": 2, "wrt": "xs"}, ValueError, "wrt must be"),
        (torch.ones(()), {"length": 2, "wrt": "args"}, ValueError, "args holds no"),
        (1.0, {"length": 2}, ValueError, "carry holds no"),
        (torch.ones(()) * 1j, {"length": 2}, TypeError, "complex"),
    ],
)
def test_bad_arguments_are_refused_by_the_call_itself(verb, carry, options, error, words):
    with pytest.raises(error, match=words):
        verb(square, carry, **options)


@pytest.mark.parametrize(
    ("step", "error", "words"),
    [
        (lambda y, x: y, TypeError, "must return a pair"),
        (lambda y, x: (y.repeat(2), y), ValueError, "carry like the one"),
        (lambda y, x: (y, y.repeat(int(x) + 1)), ValueError, "cannot be stacked"),
        (lambda y, x: (y, y.repeat(int(x > 0) + 1)), ValueError, "cannot be stacked"),
        (lambda y, x: (y, y if x else (y,)), ValueError, "cannot be stacked"),
    ],
)
def test_a_malformed_step_is_named(step, error, words):
    with pytest.raises(error, match=words):
        dp.step_grads(step, torch.ones(1), torch.arange(3))


def test_an_output_that_changes_late_in_a_long_loop_is_named():
    with pytest.raises(ValueError, match="cannot be stacked"):
        dp.step_grads(
            lambda y, t: (y, y.repeat(1 + int(t) // 256)), torch.ones(1), torch.arange(257)
        )


def test_inference_mode_is_left_by_the_sweep_and_refused_by_the_iterator():
    with torch.inference_mode():
        assert dp.step_grads(square, torch.ones(()), length=2)[1].tolist() == [2, 4]
        with pytest.raises(RuntimeError, match="inference_mode"):
            dp.iter_step_grads(square, torch.ones(()), length=2)
