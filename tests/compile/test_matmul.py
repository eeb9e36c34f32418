"""The native product against torch's, over the branches of its tiling."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import diffparams as dp
from diffparams._compile import backends

pytestmark = pytest.mark.cpu

# (batch, m, k, n): short rows, ragged edges, several row blocks, dot products, and no kernel.
SIZES = [(2, 5, 3, 3), (3, 10, 9, 43), (1, 53, 12, 17), (2, 3, 261, 7), (2, 9, 4, 1), (2, 4, 1, 5)]


def operands(sizes, dtype):
    for (batch, m, k, n), (flip_a, flip_b) in itertools.product(sizes, [(0, 1), (1, 0)]):
        a = torch.randn(batch, *[m, k + 1][:: -1 if flip_a else 1], dtype=dtype)
        b = torch.randn(batch, *[k, n][:: -1 if flip_b else 1], dtype=dtype)
        yield a, b, torch.randn(batch, m, n, dtype=dtype), flip_a, flip_b


def products(cases, rate):
    results = []
    for index, (a, b, addend, flip_a, flip_b) in enumerate(cases):
        a, b = (a.mT if flip_a else a)[..., 1:], b.mT if flip_b else b
        b = b[:1].expand_as(b) if index % 3 == 0 else b
        forms = [
            lambda p: p,
            lambda p: addend - rate * p,  # noqa: B023
            lambda p: p.mT.sin(),
            lambda p: 0.5 * p + addend,  # noqa: B023
            lambda p: p - addend,  # noqa: B023
        ]
        results.append(forms[index % 5](a @ b))
    return results


@pytest.mark.inductor
@pytest.mark.parametrize(
    ("dtype", "sizes", "threads"),
    [(torch.float32, SIZES, 1), (torch.float64, [(3, 70, 131, 41), SIZES[0]], 2)],
)
def test_native_products_match_torch(dtype, sizes, threads, monkeypatch):
    graphs, lowered = [], backends._lowered
    monkeypatch.setattr(backends, "_lowered", lambda *a: graphs.append(lowered(*a)) or graphs[-1])
    cases, rate = list(operands(sizes, dtype)), torch.tensor(0.3, dtype=dtype)
    torch.set_num_threads(threads)
    try:
        results = dp.compile(products)(cases, rate)
    finally:
        torch.set_num_threads(1)
    tolerance = {"atol": 1e-4, "rtol": 1e-4} if dtype == torch.float32 else {}
    assert_close(results, products(cases, rate), **tolerance)
    kernels = [n for n in graphs[0].graph.nodes if "diffparams.matmul" in str(n.target)]
    assert {node.args[2] is None for node in kernels} == {False, True}
