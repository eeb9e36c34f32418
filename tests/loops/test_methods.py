"""Each method against plain autograd, in every verb and under every transform."""

import gc
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import diffparams as dp
from diffparams.methods import Checkpoint, Forward, Implicit, Reverse, Truncate
from tests.oracles import trainable
from tests.zoo import CASES

both = pytest.mark.parametrize("compile", [False, True])
EXACT = [Checkpoint(), Checkpoint(2), Forward()]
ALL = [*EXACT, Truncate(3), Implicit()]
CLOSE = {"rtol": 1e-9, "atol": 1e-12}


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


def step(carry, x, matrix):
    hidden = torch.tanh(matrix @ carry["hidden"] + (0.5 if x is None else x))
    return {"hidden": hidden, "count": carry["count"] + 1}, hidden.square().sum()


def plain(matrix, hidden, xs, length, window=None):
    carry, ys = {"hidden": hidden, "count": 0}, []
    for time in range(length):
        if window and time and (length - time) % window == 0:
            carry["hidden"] = carry["hidden"].detach()
        carry, y = step(carry, None if xs is None else xs[time], matrix)
        ys.append(y)
    return carry["hidden"], torch.stack(ys)


def ours(matrix, hidden, xs, length, **options):
    carry = {"hidden": hidden, "count": torch.tensor(0)}
    last, ys = dp.unroll(step, carry, xs, args=(matrix,), length=length, **options)
    return last["hidden"], ys


@given(
    st.integers(1, 30), st.integers(1, 6), st.sampled_from([(0,), (1,), (0, 1)]), st.integers(0, 2)
)
def test_replayed_gradients_match_a_plain_loop(length, size, used, kind):
    method = [Checkpoint(), Checkpoint(size), Truncate(size)][kind]
    inputs = [
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(2, 2), 2, (length, 2)]
    ]

    def gradients(results):
        value = sum((results[i] * torch.arange(1, len(results[i]) + 1)).sum() for i in used)
        return results, torch.autograd.grad(value, inputs, materialize_grads=True)

    expected = gradients(plain(*inputs, length, size if kind == 2 else None))
    assert_close(gradients(ours(*inputs, length, method=method)), expected, **CLOSE)


@both
@pytest.mark.parametrize("method", ALL, ids=repr)
@pytest.mark.parametrize("how", ["backward", "grad", "vmap of grad", "backward of vmap"])
def test_every_method_composes(how, method, compile):
    length = 24 if method == Implicit() else 7
    matrices = 0.15 * torch.randn(2, 2, 2, dtype=torch.float64)

    def value(matrix):
        return ours(matrix, double(1, -1), None, length, method=method, compile=compile)[0].sum()

    def reference(matrix):
        return plain(matrix, double(1, -1), None, length, getattr(method, "window", None))[0].sum()

    expected = torch.stack([grad(reference)(matrix) for matrix in matrices])
    if how == "grad":
        found = torch.stack([grad(value)(matrix) for matrix in matrices])
    elif how == "vmap of grad":
        found = vmap(grad(value))(matrices)
    else:
        matrices.requires_grad_()
        total = sum(map(value, matrices)) if how == "backward" else vmap(value)(matrices).sum()
        found = torch.autograd.grad(total, matrices)[0]
    assert_close(found, expected, rtol=1e-7, atol=1e-9)


def hypergradient(name, method, compile=False, tasks=None):
    case = CASES[name]()
    lr = double(0.2)[0].requires_grad_()
    model = dp.detach(case.model) if method == Forward() else case.model
    options = {"steps": 5, "method": method, "compile": compile}
    updater = dp.updaters.SGD(lr, momentum=0.5)
    torch.manual_seed(0)
    if tasks:
        batches = dp.stack([case.batch(4, seed) for seed in range(tasks)])
        result = dp.maml(case.loss, model, updater, batches, batches, **options)
        value = result.losses.sum() + result.adapted.losses.sum()
    else:
        adapted = dp.adapt(case.loss, model, updater, case.batch(4, 0), **options)
        value = case.loss(adapted.model, case.batch(4, 1)) + adapted.losses.sum()
    grads = torch.autograd.grad(value, [lr, *trainable(case.model).values()], allow_unused=True)
    return value, *grads


def check_like_reverse(name, method, **options):
    count = 2 if method == Forward() else None
    expected = hypergradient(name, Reverse(), **options)[:count]
    assert_close(hypergradient(name, method, **options)[:count], expected, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("method", [Checkpoint(), Forward()], ids=repr)
@pytest.mark.parametrize("name", CASES)
def test_exact_methods_equal_reverse_across_the_zoo(name, method):
    check_like_reverse(name, method)


@pytest.mark.slow
@pytest.mark.parametrize("method", EXACT, ids=repr)
@pytest.mark.parametrize(
    ("name", "compile"),
    [
        ("batch_norm", False),
        # On an accelerator, forward mode draws its masks with another kernel.
        pytest.param("dropout", False, marks=pytest.mark.cpu),
        ("raw_mm", True),
    ],
)
def test_exact_methods_equal_reverse_in_maml(name, compile, method):
    check_like_reverse(name, method, compile=compile, tasks=2)


@pytest.mark.inductor
def test_native_code_replays_its_dropout():
    def gradient(method):
        rate = torch.ones(50, requires_grad=True)
        torch.manual_seed(0)
        options = {"args": (rate,), "length": 5, "method": method, "compile": True}
        _, ys = dp.unroll(lambda c, _, r: (c + F.dropout(r) * c, c), rate, **options)
        return torch.autograd.grad(ys.sum(), rate)

    assert_close(gradient(Checkpoint()), gradient(Reverse()))


@both
@pytest.mark.cpu
def test_a_replay_restores_autocast_and_leaves_the_generator_alone(compile):
    def gradient(method):
        torch.manual_seed(0)
        cell = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2))
        options = {"args": (cell,), "length": 5, "method": method, "compile": compile}
        with torch.autocast("cpu", cache_enabled=False):
            last, _ = dp.unroll(lambda h, _, f: (f(h).float(), None), torch.ones(4), **options)
        last.sum().backward()
        return cell[0].weight.grad, torch.rand(1)

    assert_close(gradient(Checkpoint()), gradient(Reverse()))


def test_a_models_buffers_are_replayed():
    def gradient(method):
        torch.manual_seed(0)
        net, xs = nn.BatchNorm1d(2).double(), torch.randn(5, 3, 2, dtype=torch.float64)
        model, ys = dp.unroll(lambda m, x: m.run(lambda n: n(x))[::-1], net, xs, method=method)
        return model.buffers, torch.autograd.grad(ys.sin().sum(), net.weight)

    assert_close(gradient(Checkpoint()), gradient(Reverse()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slots", "length", "runs"), [(None, 100, 1), (3, 35, 3), (3, 36, 4), (60, 50, 1)]
)
def test_checkpoints_bound_the_states_held_and_the_steps_run(slots, length, runs):
    calls, held = [], []

    def counted(x, _):
        calls.append(None)
        if len(calls) % 40 == 0:
            sevens = (t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == (7,))
            held.append(len({t.data_ptr() for t in sevens}))
        return x.sin(), None

    start = torch.ones(7, requires_grad=True)
    dp.unroll(counted, start, length=length, method=Checkpoint(slots))[0].sum().backward()
    assert 2 * length <= len(calls) <= (runs + 1) * length
    # Beside the states: the first and last carry, the saved copy, cotangents, the running step.
    assert max(held) <= (2 * slots if slots else 2 * math.sqrt(length)) + 8


@both
@pytest.mark.parametrize("method", ALL, ids=repr)
def test_a_captured_tensor_is_refused(method, compile):
    def value(rate):
        start = torch.ones((), requires_grad=True)
        return dp.unroll(
            lambda x, _: (x * rate, None), start, length=5, method=method, compile=compile
        )[0]

    for run in (value, grad(value)):
        with pytest.raises(RuntimeError, match=r"not among its arguments.*args="):
            run(torch.tensor(0.0, requires_grad=True))


@pytest.mark.parametrize("method", [Checkpoint(), Checkpoint(2), Truncate(3), Implicit()], ids=repr)
def test_a_variable_rebound_before_backward_is_noticed(method):
    target, factor = torch.ones((), requires_grad=True), 0.1
    options = {"args": (target,), "length": 9, "method": method}
    last, _ = dp.unroll(lambda x, _, t: (factor * x + t, None), torch.ones(()), **options)
    factor = 0.2
    with pytest.raises(RuntimeError, match="got other results"):
        last.backward()


@pytest.mark.parametrize("method", ALL, ids=repr)
def test_higher_and_forward_derivatives_are_right_or_refused(method):
    def value(shift, method=method):
        options = {"args": (shift,), "length": 30, "method": method}
        return dp.unroll(lambda x, _, s: (x.sin() / 4 + s * s, None), shift * 0, **options)[0]

    shift = double(0.5)[0]
    with pytest.raises(RuntimeError, match="cannot be differentiated again"):
        grad(grad(value))(shift)
    if method in EXACT:
        assert_close(jvp(value, (shift,), (2 * shift,))[1], grad(value)(shift, Reverse()))
    else:
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            jvp(value, (shift,), (shift,))


def test_state_outside_the_carrys_tensors_is_refused():
    start = (torch.ones((), requires_grad=True), 0)
    with pytest.raises(RuntimeError, match="carry it as a tensor"):
        dp.unroll(lambda c, _: ((c[0], c[1] + 1), None), start, length=4, method=Checkpoint())


@both
@pytest.mark.parametrize("method", [Reverse(), Checkpoint(), Truncate(4)], ids=repr)
def test_progress_shows_both_sweeps(method, compile, capsys):
    batch, sgd = (torch.ones(4, 3), torch.ones(4)), dp.updaters.SGD(0.1)
    options = {"steps": 9, "method": method, "compile": compile, "progress": True}
    adapted = dp.adapt(squared_error, nn.Linear(3, 1), sgd, batch, **options)
    adapted.model.params["weight"].sum().backward()
    shown = capsys.readouterr().err
    assert "forward: 100%" in shown
    assert "backward: 100%" in shown


def squared_error(net, batch):
    return (net(batch[0])[:, 0] - batch[1]).square().mean() / 2


@both
def test_implicit_maml_matches_ridge_regressions_closed_form(compile):
    net, pull = nn.Linear(3, 1, bias=False).double(), double(0.7)[0].requires_grad_()
    x, y = torch.randn(2, 8, 3).double(), torch.randn(2, 8).double().requires_grad_()
    options = {"steps": 120, "proximal": pull, "method": Implicit(), "compile": compile}
    tasks = dp.maml(squared_error, net, dp.updaters.SGD(0.3), (x, y), (x.sin(), y), **options)
    matrix = x.mT @ x / 8 + pull * torch.eye(3)
    best = torch.linalg.solve(matrix, x.mT @ y[..., None] / 8 + pull * net.weight.T)
    expected = ((x.sin() @ best)[..., 0] - y).square().mean(1) / 2
    assert_close(
        torch.autograd.grad(tasks.losses.sum(), (net.weight, pull, y)),
        torch.autograd.grad(expected.sum(), (net.weight, pull, y)),
    )


def test_implicit_refuses_what_has_not_converged_or_has_no_gradient():
    def relax(rate, length, xs=None, **options):
        target = torch.ones(20, requires_grad=True)
        step = lambda x, _, target: (x + rate * (target - x), x)  # noqa: E731
        options = {"args": (target,), "length": length, "method": Implicit(**options)}
        return dp.unroll(step, torch.full((20,), 2.0), xs, **options)

    for rate in (1e-5, 0.1, 2.5):
        with pytest.raises(RuntimeError, match="needs a fixed point"):
            relax(rate, 10)
    with pytest.raises(RuntimeError, match="linear solve has not converged"):
        relax(torch.linspace(0.2, 1, 20), 60, max_iter=1)[0].sum().backward()
    with pytest.raises(RuntimeError, match="last carry alone"):
        relax(1, 4)[1].sum().backward()
    with pytest.raises(ValueError, match="same step each time"):
        relax(1, 4, torch.ones(4))


@pytest.mark.parametrize("method", [Truncate(2), Implicit()], ids=repr)
def test_maml_refuses_to_cut_the_initial_weights_off(method):
    batch, sgd = (torch.ones(2, 4, 3), torch.ones(2, 4)), dp.updaters.SGD(0.1)
    with pytest.raises(ValueError, match=r"no gradient.*detach\(model\)"):
        dp.maml(squared_error, nn.Linear(3, 1), sgd, batch, batch, steps=3, method=method)


def test_forward_refuses_too_many_tangents_at_once():
    with pytest.raises(ValueError, match="a few hyperparameters"):
        dp.unroll(max, torch.ones(20000, requires_grad=True), length=9, method=Forward())
    with pytest.raises(ValueError, match="differ at each step"):
        dp.unroll(max, torch.ones(1), torch.ones(3, requires_grad=True), method=Forward())


@pytest.mark.parametrize(
    "make", [lambda: Checkpoint(0), lambda: Truncate(0), lambda: Implicit(tol=0)]
)
def test_bad_options_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()


@pytest.mark.cpu
def test_the_precision_of_convolutions_does_not_excuse_a_slow_loop_without_any(request):
    conv = torch.backends.mkldnn.conv
    precision = conv.fp32_precision
    request.addfinalizer(lambda: setattr(conv, "fp32_precision", precision))
    conv.fp32_precision = "tf32"

    def creep(y, _, goal):
        return y + (goal - y) / 2000, None

    goal = torch.tensor(3.0, requires_grad=True)
    with pytest.raises(RuntimeError, match="needs a fixed point"):
        dp.unroll(creep, torch.tensor(2.0), args=(goal,), length=50, method=dp.methods.Implicit())
