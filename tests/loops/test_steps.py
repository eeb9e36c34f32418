"""`steps`: batches of any shapes, from a sequence, a DataLoader or a function."""

import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad, vmap
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import diffparams as dp
from diffparams.methods import Checkpoint, Forward, Implicit, Reverse, Truncate

both = pytest.mark.parametrize("compile", [False, True])
EXACT = [Reverse(), Checkpoint(), Checkpoint(1), Checkpoint(store="cpu"), Truncate(99), Forward()]
START = torch.linspace(1, 2, 2, dtype=torch.float64)


def step(hidden, batch, rate):
    (x,) = batch
    hidden = (rate * hidden + F.dropout(x, 0.25).sum(0)).tanh()
    return hidden, hidden.sum()


def plain(rate, batches, window=None):
    hidden, ys = START, []
    for time, batch in enumerate(batches):
        if window and (len(batches) - time) % window == 0:
            hidden = hidden.detach()
        hidden, y = step(hidden, batch, rate)
        ys.append(y)
    return hidden.sum() + torch.stack(ys).square().sum()


def ours(rate, xs, **options):
    hidden, ys = dp.unroll(step, START, xs, args=(rate,), **options)
    return hidden.sum() + ys.square().sum()


def with_gradients(run, *tensors):
    torch.manual_seed(0)
    rate = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    value = run(rate)
    return value, torch.autograd.grad(value, [rate, *tensors])


def rows(size, **options):
    return torch.randn(size, 2, dtype=torch.float64, **options)


@given(
    st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=6),
    st.integers(1, 2),
    st.sampled_from([*EXACT[:4], Truncate(2)]),
)
def test_a_sequences_tensors_get_the_gradients_of_a_plain_loop(forms, epochs, method):
    batches = [(rows(size, requires_grad=wanted),) for size, wanted in forms]
    wanted, window = [x for (x,) in batches if x.requires_grad], getattr(method, "window", None)
    xs = dp.steps(batches, epochs=epochs)
    found = with_gradients(lambda rate: ours(rate, xs, method=method), *wanted)
    assert_close(found, with_gradients(lambda rate: plain(rate, batches * epochs, window), *wanted))


@pytest.mark.slow
@both
@pytest.mark.parametrize("method", EXACT, ids=repr)
@pytest.mark.parametrize("kind", ["loader", "even loader", "function"])
def test_every_source_runs_under_every_method(kind, method, compile):
    loader = DataLoader(TensorDataset(rows(6 if kind == "even loader" else 5)), batch_size=2)

    def drawn(time):
        return (rows(1 + time % 2),)

    xs = dp.steps(drawn, length=6) if kind == "function" else dp.steps(loader, epochs=2)
    found = with_gradients(lambda rate: ours(rate, xs, method=method, compile=compile))
    batches = (lambda: map(drawn, range(6))) if kind == "function" else (lambda: [*loader, *loader])
    assert_close(found, with_gradients(lambda rate: plain(rate, batches())))


def test_a_replay_under_transforms_sees_the_batches():
    def value(x, method):
        xs = dp.steps([(x[:1],), (x[1:],), (x,)])
        return dp.unroll(lambda h, b: ((h * b[0].sum(0)).sin(), None), START, xs, method=method)[0][
            0
        ]

    x, mapped = torch.stack([rows(3), rows(3)]), vmap(grad(value), (0, None))
    assert_close(mapped(x, Checkpoint()), mapped(x, Reverse()))


@pytest.mark.cpu
def test_a_loader_reshuffles_in_each_epoch_and_each_call():
    xs = dp.steps(DataLoader(torch.arange(12.0), batch_size=1, shuffle=True), epochs=2)
    calls = [dp.unroll(lambda c, x: (c, x), 0, xs)[1].view(2, 12) for _ in range(2)]
    orders = [tuple(order.tolist()) for order in torch.cat(calls)]
    assert len(set(orders)) == 4
    assert all(sorted(order) == list(range(12)) for order in orders)


def test_length_ends_an_endless_source_that_reuses_its_buffer():
    def endless():
        buffer = torch.zeros(())
        while True:
            yield buffer.add_(1)

    assert dp.unroll(lambda c, x: (c, x), 0, dp.steps(endless(), length=3))[1].tolist() == [1, 2, 3]
    assert dp.unroll(max, 0, dp.steps([])) == (0, None)


@both
@pytest.mark.parametrize("change", ["values", "last bit", "order", "shape", "number"])
def test_a_function_that_gives_another_batch_on_replay_is_refused(change, compile):
    x, seen = rows(3), set()
    others = {
        "values": (x + random.random(), 1),
        "last bit": (x.nextafter(x + 1), 1),
        "order": (x.flip(0), 1),
        "shape": (x[:2], 1),
        "number": (x, 2),
    }

    def source(time):
        is_replay = time in seen
        seen.add(time)
        return others[change] if is_replay and time == 2 else (x, 1)

    options = {"method": Checkpoint(), "compile": compile}
    start, xs = START.clone().requires_grad_(), dp.steps(source, length=4)
    last, _ = dp.unroll(lambda h, b: (h * b[0].sum(0), None), start, xs, **options)
    with pytest.raises(RuntimeError, match="another batch for step 2"):
        last.sum().backward()


def test_a_batch_that_changes_before_backward_is_refused():
    x, rate = rows(2), torch.tensor(0.7, requires_grad=True)
    value = ours(rate, dp.steps([(x,), (x[:1],)]), method=Checkpoint())
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


@both
def test_a_gradient_that_a_replay_would_lose_is_refused(compile):
    x, rate = rows(2, requires_grad=True), torch.tensor(0.7, requires_grad=True)
    xs, options = dp.steps(lambda t: (x[t:],), length=2), {"compile": compile}
    assert torch.autograd.grad(ours(rate, xs, **options), x)[0].any()
    for method in (Checkpoint(), Forward()):
        with pytest.raises(RuntimeError, match="would lose its gradient"):
            ours(rate, xs, method=method, **options)
    with pytest.raises(RuntimeError, match="not among its arguments"):
        dp.unroll(
            lambda h, b: (h * rate, None),
            START,
            dp.steps([x, x[1:]]),
            method=Checkpoint(),
            **options,
        )


def test_methods_that_cannot_take_steps_say_so():
    x = rows(2, requires_grad=True)
    with pytest.raises(ValueError, match="same step each time"):
        ours(0.5, dp.steps(lambda t: (x,), length=3), method=Implicit())
    with pytest.raises(ValueError, match="differ at each step"):
        ours(0.5, dp.steps([(x,)]), method=Forward())


@pytest.mark.parametrize("sizes", [(2, 2), (2, 3)])
def test_a_list_of_batches_points_to_steps(sizes):
    with pytest.raises((TypeError, ValueError), match=r"steps\("):
        ours(0.5, [(rows(size),) for size in sizes])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dp.steps(torch.ones(3)), "per_step"),
        (lambda: dp.steps(TensorDataset(torch.ones(3))), "Pass a DataLoader"),
        (lambda: dp.steps(3), "source must be"),
        (lambda: dp.steps(abs), "length=n"),
        (lambda: dp.steps(abs, length=2, epochs=2), "no epochs"),
        (lambda: dp.steps([1], epochs=0), "at least 1"),
        (lambda: dp.steps([1], length=3, epochs=2), "ended after 2"),
        (lambda: dp.steps(iter([1]), epochs=2), "read once"),
        (lambda: ours(0.5, dp.steps(iter([]))), "used up"),
        (lambda: ours(0.5, dp.steps([1]), length=2), "has 1 steps but"),
    ],
)
def test_bad_sources_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
