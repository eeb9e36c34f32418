"""Loops that run in native blocks, against a plain loop."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

import diffparams as dp
from diffparams._compile.native.cpu_loop import blocks, sweep
from diffparams._model import trees
from diffparams.methods import Checkpoint, Reverse, Truncate

pytestmark = [pytest.mark.cpu, pytest.mark.inductor]

SHIFT = torch.linspace(0, 1, 3, dtype=torch.float64, device="cpu")


def step(carry, x, weight):
    """`lag` has a gradient only from the last step but one, and `count` has none."""
    (state, lag, count), (drive, gate) = carry, x
    new = (state @ weight + drive * gate + lag + SHIFT).tanh()
    return (new, 0.9**count * state, count + 1), (new.square().sum(), gate)


def plain(step, carry, xs, args, window):
    ys, length = [], len(xs[0])
    for time, x in enumerate(zip(*xs, strict=True)):
        if time and (length - time) % window == 0:
            carry = dp.detach(carry)
        carry, y = step(carry, x, *args)
        ys.append(y)
    return carry, tuple(map(torch.stack, zip(*ys, strict=True)))


def problem(length):
    shapes = [(2, 3), (2, 3), (length, 3), (3, 3)]
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    state, lag, drive, weight = leaves
    xs = drive, torch.rand(length) > 0.3
    return leaves, (state, lag, torch.tensor(0)), xs, (weight,)


def objective(result):
    (state, *_), (squares, _) = result
    return state.sum() + squares @ torch.arange(len(squares), dtype=squares.dtype)


@pytest.fixture
def reversed_steps(monkeypatch):
    counts, reverse = [], blocks.StepBlock.run_backwards

    def counted(self, kernels, steps, *rest):
        counts.append(len(steps))
        return reverse(self, kernels, steps, *rest)

    monkeypatch.setattr(blocks.StepBlock, "run_backwards", counted)
    return counts


@pytest.mark.parametrize("most", [5, 1024])
@pytest.mark.parametrize("method", [Reverse(), Checkpoint(), Truncate(9)], ids=repr)
@pytest.mark.parametrize("length", [41, 50])
def test_blocks_match_a_plain_loop(length, method, most, reversed_steps, monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_STEPS", most)
    leaves, carry, xs, args = problem(length)
    result = dp.unroll(step, carry, xs, args=args, method=method, compile=True)
    expected = plain(step, carry, xs, args, getattr(method, "window", length))
    assert_close(result, expected)
    for _ in range(2):
        found, wanted = (
            torch.autograd.grad(objective(r), leaves, retain_graph=True) for r in (result, expected)
        )
        assert_close(found, wanted)
    assert sum(reversed_steps) >= (16 if most == 5 else length)


def test_a_block_outlives_its_inputs_memory_and_goes_with_its_result():
    leaves, carry, xs, args = problem(20)
    wanted = torch.autograd.grad(objective(plain(step, carry, xs, args, 20)), leaves)
    result = dp.unroll(step, carry, xs, args=args, compile=True)
    for leaf in leaves:
        leaf.data = torch.full_like(leaf, torch.nan)
    block = weakref.ref(result[0][0].grad_fn.tape[0])
    assert_close(torch.autograd.grad(objective(result), leaves, retain_graph=True), wanted)
    gc.disable()
    try:
        del result
        assert block() is None
    finally:
        gc.enable()


def test_both_progress_bars_reach_the_end(capsys):
    _, carry, xs, args = problem(30)
    objective(dp.unroll(step, carry, xs, args=args, compile=True, progress=True)).backward()
    shown = capsys.readouterr().err
    assert "forward: 100%" in shown
    assert "backward: 100%" in shown


def test_cotangents_that_are_lazy_zeros():
    """The backward pass of `sgn`, and so the second one of `abs`, gives zeros with no memory."""
    leaves, carry, xs, args = problem(20)
    results = dp.unroll(step, carry, xs, args=args, compile=True), plain(step, carry, xs, args, 20)
    found, wanted = (
        torch.autograd.grad(state.sum() + squares.sgn().sum(), leaves, retain_graph=True)
        + torch.autograd.grad(state.sgn().sum() + squares.sum(), leaves)
        for (state, *_), (squares, _) in results
    )
    assert_close(found, wanted)


@pytest.mark.parametrize("fault", ["raises", "is wrong"])
@pytest.mark.parametrize("part", ["saved_by", "take_last_carry", "run_backwards"])
def test_a_faulty_block_gives_way_to_single_steps(part, fault, monkeypatch):
    right, calls = getattr(blocks.StepBlock, part), []

    def faulty(*args):
        calls.append(part)
        if len(calls) > 1:
            return right(*args)
        if fault == "raises":
            raise OSError("broken")
        return trees.map_tensors(lambda tensor: tensor + 1, right(*args))

    monkeypatch.setattr(blocks.StepBlock, part, faulty)
    leaves, carry, xs, args = problem(20)

    def with_gradients(result):
        return result, torch.autograd.grad(objective(result), leaves)

    with pytest.warns(UserWarning, match="cpu_loop failed.*The fault is ours") as caught:
        found = with_gradients(dp.unroll(step, carry, xs, args=args, compile=True))
    assert len(caught) == 1
    assert_close(found, with_gradients(plain(step, carry, xs, args, 20)))


@pytest.mark.parametrize("length", [4, 5])
def test_large_steps_that_save_nothing_take_turns_in_two_buffers(length, monkeypatch):
    monkeypatch.setattr(sweep, "_LARGE_STEP_BYTES", 0)
    written = []

    def noting(self, inputs, outputs, run=sweep.Kernels.run_into):
        written.append(outputs[0].data_ptr())
        run(self, inputs, outputs)

    monkeypatch.setattr(sweep.Kernels, "run_into", noting)
    _, carry, (drive, gate), args = problem(length)
    xs = (drive.t().contiguous().t(), gate)
    with torch.no_grad():
        found = dp.unroll(step, carry, xs, args=args, compile=True)
        assert_close(found, plain(step, carry, xs, args, length))
    assert (len(written), len(set(written))) == (length, 2)
