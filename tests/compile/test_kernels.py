"""Kernels on bare addresses. These tests fail if Inductor writes its wrapper in another way."""

import itertools
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import diffparams as dp
from diffparams._compile import backends, kernels, wrapper
from diffparams._compile.kernels import Kernels
from diffparams._compile.wrapper import Layout, Script, View

pytestmark = pytest.mark.cpu


@pytest.fixture
def runners(monkeypatch):
    monkeypatch.setattr(backends, "_compiled", {})
    return backends._compiled.values()


def awkward(x, rows, count):
    """Results that share memory in the graph, or are parts of one buffer, or have no elements."""
    both = torch.cat([x.sin(), x.cos() * 0.9**count])
    picked = x[rows] @ x.T
    return both, both[len(x) :], both.T, x[1:], picked, picked + 0, x > 0, count + 1, x[:0].exp()


@pytest.mark.inductor
def test_a_graph_of_kernels_runs_without_the_wrapper(runners):
    compiled, x, count = dp.compile(awkward), torch.randn(9, 15), torch.tensor(3)
    inputs = x, torch.tensor([2, 0, 8]), count
    first, second = compiled(*inputs), compiled(-x, *inputs[1:])
    assert_close((first, second), (awkward(*inputs), awkward(-x, *inputs[1:])))
    (runner,) = runners
    assert isinstance(runner, Kernels)
    addresses = [tensor.data_ptr() for tensor in (x, *first, *second) if tensor.numel()]
    assert len(set(addresses)) == len(addresses)
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(x, torch.tensor([2, 0, 9]), count)

    # A long table is run in pieces, between which Python sees Ctrl-C.
    outputs = kernels.empty(runner.outputs)
    table = np.array([[tensor.data_ptr() for tensor in (*inputs, *outputs)]]).repeat(400_000, 0)
    began = time.monotonic()
    done = runner._run(table.ctypes.data, len(table))
    assert done < len(table) or time.monotonic() - began < 0.2
    assert_close(outputs[0], first[0])


SOURCE = """
void inductor_entry_impl(
) {
    auto arg0_1 = std::move(inputs[0]);
    %s
    output_handles[0] = arg0_1.release();
}
"""


@pytest.mark.parametrize(
    "line",
    [
        "AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_mm_out(arg0_1, arg0_1, arg0_1));",
        "cpp_fused_0((float*)(arg0_1.data_ptr()), 3L);",
        "cpp_fused_0((float*)(unknown.data_ptr()));",
        "output_handles[1] = arg0_1.release();",
    ],
)
def test_a_wrapper_that_does_anything_else_is_not_read(line):
    assert wrapper.read(SOURCE % "", [torch.ones(2)]).sizes == [8]
    assert wrapper.read(SOURCE % line, [torch.ones(2)]) is None


@given(
    st.lists(st.integers(0, 300), min_size=6, max_size=6),
    st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=3), min_size=1, max_size=9),
)
def test_buffers_that_are_in_use_together_share_no_scratch(sizes, uses):
    layout, places = Layout((), (), torch.uint8), {}
    calls = [("kernel", [View(buffer, 0, layout) for buffer in used]) for used in uses]
    total = kernels._share_scratch(Script(sizes, calls, []), places)
    times = {b: [t for t, used in enumerate(uses) if b in used] for b in places}
    spans = {b: set(range(start, start + sizes[b])) for b, (_, start) in places.items()}
    assert places.keys() == set(itertools.chain(*uses))
    assert all(span <= set(range(total)) for span in spans.values())
    for a, b in itertools.combinations(places, 2):
        if times[a][0] <= times[b][-1] and times[b][0] <= times[a][-1]:
            assert not spans[a] & spans[b]


@pytest.mark.inductor
def test_kernels_get_the_values_of_lazy_tensors():
    double, x = dp.compile(lambda x: 2 * x), torch.ones((), requires_grad=True)
    negated = torch.tensor(1 + 3j).conj().imag
    assert torch.autograd.grad(double(x), x, negated)[0].item() == -6
    assert torch.autograd.grad(double(x).sgn(), x)[0].item() == 0
    assert double(negated.requires_grad_()).item() == -6
