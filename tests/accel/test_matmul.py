"""The native product against torch's, over the branches of its tiling."""

import itertools

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import diffparams as dp
from diffparams._compile.accelerator import CPU_MATMUL
from diffparams._compile.native import cpu_matmul
from diffparams._torch import faking, inductor

pytestmark = pytest.mark.cpu

# (batch, m, k, n): short rows, ragged edges, several row blocks, dot products, and no kernel.
SIZES = [(2, 5, 3, 3), (3, 10, 9, 43), (1, 53, 12, 17), (2, 3, 261, 7), (2, 9, 4, 1), (2, 4, 1, 5)]
# Just over one block of the transposition, and the tallest tiles.
SIZES += [(2, 19, 5, 9), (1, 40, 10, 40)]


def operands(sizes, dtype):
    for (batch, m, k, n), (flip_a, flip_b) in itertools.product(sizes, [(0, 1), (1, 0)]):
        a = torch.randn(batch, *[m, k + 1][:: -1 if flip_a else 1], dtype=dtype)
        b = torch.randn(batch, *[k, n][:: -1 if flip_b else 1], dtype=dtype)
        yield a, b, flip_a, flip_b


def products(cases):
    results = []
    for index, (a, b, flip_a, flip_b) in enumerate(cases):
        a, b = (a.mT if flip_a else a)[..., 1:], b.mT if flip_b else b
        b = b[:1].expand_as(b) if index % 3 == 0 else b
        results.append((a @ b).mT.sin() if index % 5 == 2 else a @ b)
    return results


@pytest.mark.inductor
@pytest.mark.parametrize(
    ("dtype", "sizes", "threads"),
    [(torch.float32, SIZES, 1), (torch.float64, [(3, 70, 131, 41), SIZES[0]], 2)],
)
def test_native_products_match_torch(dtype, sizes, threads, monkeypatch):
    made, compiled = [], CPU_MATMUL.get().native_code
    monkeypatch.setattr(cpu_matmul, "native_code", lambda *a: made.append(compiled(*a)) or made[-1])
    cases = list(operands(sizes, dtype))
    torch.set_num_threads(threads)
    try:
        results = dp.compile(products)(cases)
    finally:
        torch.set_num_threads(1)
    tolerance = {"atol": 1e-4, "rtol": 1e-4} if dtype == torch.float32 else {}
    assert_close(results, products(cases), **tolerance)
    assert made[0].source.count("diffparams::matmul<") >= len(sizes)


@pytest.mark.inductor
@settings(max_examples=2, phases=[Phase.generate])
@given(
    st.lists(
        st.tuples(st.integers(1, 3), *[st.integers(1, 70)] * 3), min_size=3, max_size=3, unique=True
    ),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_products_of_random_shapes_are_exact_on_whole_numbers(sizes, dtype):
    """Each example is one compilation, so it holds several products, and is not shrunk."""
    cases = [
        (a.mul(4).round(), b.mul(4).round(), *flips) for a, b, *flips in operands(sizes, dtype)
    ]
    assert_close(dp.compile(products)(cases), products(cases))


@pytest.mark.inductor
def test_a_wrong_kernel_is_noticed_before_its_first_use(monkeypatch):
    right, slip = inductor.preamble, ("sums[i] = Vec(0)", "sums[i] = Vec(1)")
    monkeypatch.setattr(inductor, "preamble", lambda wrapper: right(wrapper).replace(*slip))
    a, b = torch.randn(2, 5, 3), torch.randn(2, 3, 9)
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="cpu_matmul failed.*5x3 by 3x9.*The fault is ours"):
        assert_close(dp.compile(torch.bmm)(a, b), a @ b)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("read", "is_flipped"),
    [
        (lambda product, w: w - product, False),
        (lambda product, w: w - product.T, True),
        (lambda product, w: w - 0.1 * product.T, True),
        (lambda product, w: product.T + w, True),
        (lambda product, w: w - (product.T + product.T.sin()).T, False),
    ],
)
def test_a_product_is_laid_out_as_its_last_reader_wants_it(read, is_flipped):
    inputs = [torch.randn(4, 3), torch.randn(3, 4), torch.randn(4, 4)]
    graph = faking.record_graph(lambda a, b, w: read(a @ b, w), faking.stand_ins(inputs))
    cpu_matmul.orient(graph)
    (product,) = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    assert (product.args[0].op != "placeholder") == is_flipped
    assert_close(graph(*inputs), read(inputs[0] @ inputs[1], inputs[2]))


def test_a_wrong_decomposition_is_noticed(monkeypatch):
    assert cpu_matmul.agrees()
    monkeypatch.setitem(
        cpu_matmul.DECOMPOSITIONS, torch.ops.aten.addmm.default, lambda _, a, b: a @ b
    )
    assert not cpu_matmul.agrees()
