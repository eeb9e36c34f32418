"""`Checkpoint(store=)`: the same gradient, files that go away, and errors that name the path."""

import errno
import gc
import io
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad, vmap
from torch.testing import assert_close

import diffparams as dp
from diffparams.methods import Checkpoint, Reverse


def step(carry, _, rate):
    hidden, count = carry
    return ((F.dropout(hidden, 0.2) * rate).sin() + hidden / 2, count + 1), hidden.sum()


def value(rate, method, length=6, step=step, **options):
    torch.manual_seed(0)
    start = torch.linspace(1, 2, 5, dtype=torch.float64), torch.tensor(0)
    (last, _), ys = dp.unroll(step, start, args=(rate,), length=length, method=method, **options)
    return last.sum() + ys.square().sum()


def new_rate(number=0.7):
    return torch.tensor(number, dtype=torch.float64, requires_grad=True)


def slope(method, number=0.7, **options):
    return torch.autograd.grad(value(rate := new_rate(number), method, **options), rate)[0]


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
@given(length=st.integers(1, 14), slots=st.none() | st.integers(1, 4), on_disk=st.booleans())
def test_any_store_gives_the_gradient_of_a_plain_loop(tmp_path_factory, length, slots, on_disk):
    folder = tmp_path_factory.mktemp("states")
    method = Checkpoint(slots, store=folder if on_disk else "cpu")
    assert_close(slope(method, length=length), slope(Reverse(), length=length))
    assert not list(folder.iterdir())


def test_a_compiled_loop_and_transforms_take_a_store(tmp_path):
    method, rate = Checkpoint(store=tmp_path), new_rate().detach()
    assert_close(slope(method, compile=True), slope(Reverse(), compile=True))
    assert_close(grad(value)(rate, method), slope(Reverse()))
    with pytest.raises(RuntimeError, match=r"store=.*vmap"):
        vmap(grad(value), (0, None), randomness="same")(rate.repeat(2), method)
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_states_are_written_as_they_arise_and_removed_as_they_are_used(tmp_path):
    counts = []

    def counting(*args):
        counts.append(len(files(tmp_path)))
        return step(*args)

    slope(Checkpoint(store=tmp_path), step=counting, length=5)
    assert counts == [0, 1, 2, 3, 4, 3, 2, 1, 0, 0]


def test_two_runs_share_a_folder_with_other_files(tmp_path):
    (other := tmp_path / "state-1.pt").write_text("not ours")
    method, rates = Checkpoint(store=str(tmp_path)), [new_rate(0.7), new_rate(0.3)]
    for result in [value(rate, method) for rate in rates]:
        result.backward()
    assert_close([rate.grad for rate in rates], [slope(Reverse(), 0.7), slope(Reverse(), 0.3)])
    assert list(tmp_path.iterdir()) == [other]


@pytest.mark.parametrize("slots", [None, 2])
def test_files_last_as_long_as_the_graph(slots, tmp_path):
    gc.disable()
    try:
        result = value(rate := new_rate(), Checkpoint(slots, store=tmp_path))
        kept = files(tmp_path)
        for _ in range(2):
            assert_close(torch.autograd.grad(result, rate, retain_graph=True)[0], slope(Reverse()))
        assert files(tmp_path) == kept != []
        del result
        assert not list(tmp_path.iterdir())
    finally:
        gc.enable()


def test_nothing_is_written_where_no_gradient_is_wanted(tmp_path):
    value(new_rate().detach(), Checkpoint(store=tmp_path / "unused"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failing_call", [4, 9], ids=["forward", "backward"])
def test_an_error_clears_the_files_and_backward_can_be_tried_again(failing_call, tmp_path):
    calls, results, rate = [], [], new_rate()

    def failing(*args):
        calls.append(None)
        if len(calls) == failing_call:
            raise KeyboardInterrupt
        return step(*args)

    def run():
        results.append(value(rate, Checkpoint(store=tmp_path), step=failing))
        results[0].backward(retain_graph=True)

    with pytest.raises(KeyboardInterrupt) as held:
        run()
    assert held.traceback
    assert not list(tmp_path.iterdir())
    for result in results:
        assert_close(torch.autograd.grad(result, rate)[0], slope(Reverse()))


def test_an_unwritable_folder_is_named_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=re.escape(str(tmp_path / "file" / "states"))):
        value(new_rate(), Checkpoint(store=tmp_path / "file" / "states"), step=max)


@pytest.mark.parametrize("room", [0, 600, 4000])
def test_a_full_disk_is_named(room, tmp_path, monkeypatch):
    class Filling(io.FileIO):
        def write(self, data):
            nonlocal room
            if (room := room - len(data)) < 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda path, mode: Filling(path, mode))
        with pytest.raises(OSError, match=rf"{re.escape(str(tmp_path))}.*\.pt: No space") as found:
            value(new_rate(), Checkpoint(store=tmp_path))
    assert found.value.errno == errno.ENOSPC
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("left", [None, 0, 0.5, 0.99])
def test_a_state_that_is_missing_or_cut_short_is_named(left, tmp_path):
    result = value(rate := new_rate(), Checkpoint(store=tmp_path))
    path = files(tmp_path)[2]
    if left is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: int(left * path.stat().st_size)])
    with pytest.raises(OSError, match=f"{re.escape(str(path))} is (missing|cut short)"):
        result.backward()
    assert rate.grad is None
    assert not list(tmp_path.iterdir())


def test_a_file_that_holds_something_else_is_refused(tmp_path):
    result = value(new_rate(), Checkpoint(store=tmp_path))
    torch.save([Path("no tensor")], files(tmp_path)[2])
    with pytest.raises(OSError, match="damaged"):
        result.backward()
    result = value(new_rate(), Checkpoint(store=tmp_path))
    files(tmp_path)[2].write_bytes(files(tmp_path)[3].read_bytes())
    with pytest.raises(RuntimeError, match="got other results"):
        result.backward()


@pytest.mark.parametrize("store", [3, True, "", "cuda:0", torch.device("cpu")], ids=repr)
def test_a_store_is_cpu_or_a_folder(store):
    with pytest.raises((TypeError, ValueError), match="'cpu' or the path of a folder"):
        Checkpoint(store=store)
