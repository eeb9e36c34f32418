"""Graphs that call torch's kernels, which run in Inductor's own wrapper."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import diffparams as dp
from diffparams._compile.accelerator import CPU_LOOP
from tests.oracles import assert_gradient

pytestmark = pytest.mark.cpu


def convolved(x, weight):
    return F.conv1d(x, weight).sin().sum()


def operands(dtype=torch.float64):
    return [torch.randn(size, dtype=dtype, requires_grad=True) for size in [(2, 3, 7), (4, 3, 2)]]


@pytest.mark.inductor
def test_a_graph_with_torchs_kernels_has_the_right_gradient():
    inputs = operands()
    assert_gradient(dp.compile(convolved)(*inputs), lambda: convolved(*inputs), inputs)


@torch.library.custom_op("diffparams_tests::picky", mutates_args=())
def picky(x: torch.Tensor, word: str) -> torch.Tensor:
    if x.sum() < 0:
        raise RuntimeError(word)
    return 2 * x


picky.register_fake(lambda x, word: torch.empty_like(x))


@pytest.mark.inductor
def test_the_wrapper_calls_python_and_passes_errors_on():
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
    assert CPU_LOOP.get()
