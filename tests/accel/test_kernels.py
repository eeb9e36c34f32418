"""Kernels on bare addresses. These tests fail if Inductor writes its wrapper in another way."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import diffparams as dp
from diffparams._compile import backends
from diffparams._compile.accelerator import CPU_LOOP
from diffparams._compile.native.cpu_loop import driver, kernels, store_scalars, wrapper
from diffparams._compile.native.cpu_loop.kernels import Kernels
from diffparams._compile.native.cpu_loop.wrapper import Extent, KernelCall, KernelSchedule, View
from diffparams._torch import faking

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
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(x, torch.tensor([2, 0, 9]), count)
    assert CPU_LOOP.get(), "the fault was the caller's"

    # A long table is run in pieces, between which Python sees Ctrl-C.
    outputs = kernels.empty(runner.outputs)
    table = np.array([[tensor.data_ptr() for tensor in (*inputs, *outputs)]]).repeat(100_000, 0)
    assert any(runner._run(table.ctypes.data, len(table)) < len(table) for _ in range(1000))
    assert_close(outputs[0], first[0])


@pytest.mark.inductor
def test_kernels_take_types_of_torchs_own(runners):
    x = torch.randn(5).bfloat16()
    assert_close(dp.compile(lambda x: -x)(x), -x)
    assert [type(runner) for runner in runners] == [Kernels]


@pytest.mark.inductor
def test_the_switch_is_obeyed_within_a_process(runners, monkeypatch):
    compiled, x = dp.compile(torch.sin), torch.randn(3)
    for switch in "101":
        monkeypatch.setenv("DIFFPARAMS_ACCELERATORS", switch)
        assert_close(compiled(x), x.sin())
    assert [isinstance(runner, Kernels) for runner in runners] == [True, False]


@pytest.mark.inductor
@pytest.mark.parametrize("fault", ["does not compile", "calls no kernel"])
def test_a_faulty_driver_gives_way_to_inductors_wrapper(fault, runners, monkeypatch):
    broken = "do ) {" if fault == "does not compile" else "do { if (false)"
    monkeypatch.setattr(driver, "_DRIVER", driver._DRIVER.replace("do {", broken))
    compiled, x = dp.compile(torch.sin), torch.randn(3)
    with pytest.warns(UserWarning, match="cpu_loop failed.*The fault is ours"):
        assert_close(compiled(x), x.sin())
    assert_close(compiled(-x), -x.sin())


@pytest.mark.inductor
def test_kernels_that_round_otherwise_than_torch_stay_on(runners, monkeypatch):
    monkeypatch.setattr(kernels, "_is_near", lambda *_: False)
    x = torch.randn(3)
    assert_close(dp.compile(torch.sin)(x), x.sin())
    assert CPU_LOOP.get()


@pytest.mark.inductor
def test_the_gradient_of_a_pick_needs_no_op_of_torchs(runners):
    def picked(x, ids):
        return x.gather(1, ids).square().sum()

    x, ids = torch.randn(4, 3, 2, requires_grad=True), torch.randint(3, (4, 1, 2))
    assert_close(*(torch.autograd.grad(fn(x, ids), x) for fn in (dp.compile(picked), picked)))
    assert [type(runner) for runner in runners] == [Kernels] * 2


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
    inputs = [Extent((2,), (1,), torch.float32)]
    assert wrapper.read(SOURCE % "", inputs).sizes == [8]
    assert wrapper.read(SOURCE % line, inputs) is None


@given(
    st.lists(st.integers(0, 300), min_size=6, max_size=6),
    st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=3), min_size=1, max_size=9),
)
def test_buffers_that_are_in_use_together_share_no_scratch(sizes, uses):
    extent = Extent((), (), torch.uint8)
    calls = [KernelCall("kernel", [View(buffer, 0, extent) for buffer in used]) for used in uses]
    places = driver._share_scratch(KernelSchedule(sizes, calls, []), ())
    times = {b: [t for t, used in enumerate(uses) if b in used] for b in places}
    spans = {b: set(range(start, start + sizes[b])) for b, start in places.items()}
    assert places.keys() == set(itertools.chain(*uses))
    for a, b in itertools.combinations(places, 2):
        if times[a][0] <= times[b][-1] and times[b][0] <= times[a][-1]:
            assert not spans[a] & spans[b]


def test_a_scalar_is_stored_before_the_op_that_spreads_it():
    inputs = [torch.ones(256), torch.tensor(2.0)]
    graph = faking.record_graph(lambda x, t: x.cos() * t.sin(), faking.stand_ins(inputs))
    store_scalars(graph)
    (stored,) = [node for node in graph.graph.nodes if "stored" in str(node.target)]
    assert stored.args[0].target is torch.ops.aten.sin.default
    assert_close(graph(*inputs), inputs[0].cos() * inputs[1].sin())
