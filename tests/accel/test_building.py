"""Graphs that call torch's kernels, and the ways in which their building is shortened."""

import os
import threading

import pytest
import sympy
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch._inductor.codegen import cpp
from torch.testing import assert_close
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

import diffparams as dp
from diffparams._compile import backends, background, cache
from diffparams._compile.native.cpu_loop import ahead, indices, libraries, mixed, store
from diffparams._torch import inductor
from diffparams._utils.accelerators import CPU_LOOP
from tests.oracles import assert_gradient

pytestmark = pytest.mark.cpu


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty store, which another process would find too."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(backends, "_compiled", {})
    return tmp_path / "diffparams"


@pytest.fixture
def kinds(monkeypatch):
    """The classes of the runners that are built, behind any `Separated`."""
    monkeypatch.setattr(backends, "_compiled", {})
    return lambda: [type(getattr(own, "_runner", own)) for own in backends._compiled.values()]


def convolved(x, weight, fn=torch.sin):
    return fn(F.conv1d(x, weight)).sum()


def operands(dtype=torch.float64):
    return [torch.randn(size, dtype=dtype, requires_grad=True) for size in [(2, 3, 7), (4, 3, 2)]]


@pytest.mark.inductor
def test_a_graph_with_torchs_kernels_is_built_in_parts_and_stored(folder, kinds, monkeypatch):
    inputs = operands()
    for _ in range(2):
        cache.clear()
        backends._compiled.clear()
        assert_gradient(dp.compile(convolved)(*inputs), lambda: convolved(*inputs), inputs)
        assert kinds() == [mixed.Mixed] * 2
        monkeypatch.setattr(backends, "native", lambda *_: pytest.fail("it compiled again"))


@pytest.mark.inductor
def test_graphs_that_share_a_wrapper_keep_their_own_kernels(kinds, monkeypatch):
    wrappers, write = set(), mixed.write

    def noted(*args):
        wrappers.add((found := write(*args)).source)
        return found

    monkeypatch.setattr(mixed, "write", noted)
    with torch.no_grad(), torch._inductor.config.patch({"cpp.descriptive_names": False}):
        inputs = operands()
        for fn in (torch.sin, torch.cos) * 2:
            assert_close(dp.compile(convolved)(*inputs, fn), convolved(*inputs, fn))
    assert (len(wrappers), kinds()) == (1, [mixed.Mixed] * 2)


@torch.library.custom_op("diffparams_tests::picky", mutates_args=())
def picky(x: torch.Tensor, word: str) -> torch.Tensor:
    if x.sum() < 0:
        raise RuntimeError(word)
    return 2 * x


picky.register_fake(lambda x, word: torch.empty_like(x))


@pytest.mark.inductor
def test_the_wrapper_calls_python_and_passes_errors_on(kinds):
    def fn(x, rows):
        return picky(x.exp() - 2, "negative")[rows].bfloat16(), x[1:], torch.rand(2)

    compiled, x, rows = dp.compile(fn), torch.ones(3), torch.tensor([2])
    found = compiled(x, rows)
    assert_close(found[:2], fn(x, rows)[:2])
    assert found[1].data_ptr() != x[1:].data_ptr()
    assert not torch.equal(found[2], compiled(x, rows)[2])
    with pytest.raises(RuntimeError, match="negative"):
        compiled(-x, rows)
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(x, rows + 1)
    assert kinds() == [mixed.Mixed]
    assert CPU_LOOP.get()


SOURCE = """
#include <torch/csrc/inductor/cpp_wrapper/cpu.h>
void inductor_entry_impl(
) {
    auto inputs = steal_from_raw_handles_to_raii_handles(input_handles, 2);
    output_handles[0] = buf0.release();
} // inductor_entry_impl
        return output_tensors
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("input_handles, 2", "input_handles, 3"),
        ("buf0.release()", "nullptr"),
        ("output_handles[0]", "output_handles[1]"),
        ("return output_tensors", "return [output_tensors[0].item()]"),
        ("return", "input_tensors.extend(constants_tensor); return"),
        ("cpu.h", "cuda.h"),
    ],
)
def test_a_wrapper_that_needs_its_python_is_left_to_inductor(old, new):
    assert mixed.write(SOURCE, 2, 1)
    assert mixed.write(SOURCE.replace(old, new), 2, 1) is None


X, Y = sympy.symbols("x0 x1", integer=True, nonnegative=True)
TERMS = [X, Y, 1, X * Y, X**2, FloorDiv(X, 8), FloorDiv(Y, 3), ModularIndexing(X, 1, 16)]


@given(st.lists(st.tuples(st.integers(-9, 99), st.sampled_from(TERMS)), max_size=3))
def test_a_stride_is_the_one_that_inductor_finds(terms):
    index = sympy.Add(*(factor * term for factor, term in terms))
    found = indices.stride(index, X)
    assert found is None or found == cpp.stride_at_vec_range(index, X, 8)
    assert found is not None or any(term not in (X, Y, 1) for _, term in terms)


@pytest.mark.inductor
def test_inductor_asks_for_strides_and_is_left_as_it_was(folder, monkeypatch):
    asked, stride, before = [], indices.stride, cpp.stride_at_vec_range
    monkeypatch.setattr(indices, "stride", lambda *args: asked.append(args) or stride(*args))
    x = torch.randn(20, 20)
    assert_close(dp.compile(lambda x: x + x.T)(x), x + x.T)
    assert asked
    assert cpp.stride_at_vec_range is before
    with inductor.strides_by(lambda *_: 1 / 0):
        other = threading.Thread(target=lambda: asked.append(cpp.stride_at_vec_range(7 * X, X, 8)))
        other.start()
        other.join()
    assert asked[-1] == 7


@pytest.fixture
def eager_to_guess(folder, monkeypatch):
    monkeypatch.setattr(ahead, "FEWEST_NODES", 0)
    monkeypatch.setattr(ahead, "_started", {})
    monkeypatch.setattr(libraries, "cores", lambda: 2)


@pytest.mark.inductor
def test_another_process_builds_the_backward_graph(eager_to_guess, monkeypatch):
    # A process that is still running has the folder of an earlier test.
    for thread in list(background._feeder):
        thread.join()
    inputs = operands()
    found = dp.compile(convolved)(*inputs)
    monkeypatch.setattr(backends, "native", lambda *_: pytest.fail("it was built here"))
    assert_gradient(found, lambda: convolved(*inputs), inputs)


@pytest.mark.inductor
def test_no_call_waits_for_a_wrong_guess_or_for_its_parent_process(eager_to_guess, monkeypatch):
    monkeypatch.setattr(background, "ticket", lambda *_: threading.Event())
    x = torch.randn(3, requires_grad=True)
    first, second = dp.compile(lambda x: (x.sin().sum(), x.exp().sum()))(x)
    assert len(ahead._started) == 1
    assert_close(torch.autograd.grad(second, x, retain_graph=True)[0], x.exp())
    ((_, key),) = ahead._started
    ahead._started[os.getpid() + 1, key] = ahead._started.pop((os.getpid(), key))
    assert_close(torch.autograd.grad(first, x)[0], x.cos())
    assert (store.folder() / key).exists()
