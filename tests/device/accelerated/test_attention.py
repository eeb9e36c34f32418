"""Attention in tiles on an accelerator, which has no use for the CPU's kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from diffparams._ops.attention import rules, tiled
from diffparams._ops.attention.tiles import TileSize
from tests.rewrites import orders


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(rules, "_LEAST_SCORES_ELSEWHERE", 1)
    monkeypatch.setattr(tiled, "_TILE_ELSEWHERE", TileSize(queries=16, scores=1024))


def derivatives(fn, tensors):
    value = fn(*tensors)
    grads = torch.autograd.grad(value.sin().sum(), tensors, create_graph=True)
    held = orders.saved_bytes(*grads)
    return (value, *grads, *torch.autograd.grad(sum(g.sin().sum() for g in grads), tensors)), held


@pytest.mark.parametrize("masked", [False, True])
def test_two_derivatives_are_the_cpus_and_keep_no_scores(masked, device, counting_waits):
    plain, mask = torch.randn(3, 1, 2, 48, 2, dtype=torch.float64), torch.rand(48, 48) > 0.3

    def attend(mask):
        options = {"attn_mask": mask} if masked else {"is_causal": True}
        return lambda *tensors: F.scaled_dot_product_attention(*tensors, **options)

    with sdpa_kernel(SDPBackend.MATH):
        expected, _ = derivatives(attend(mask), orders.leaves(plain))
    fn, tensors = orders.rewritten(attend(mask.to(device)), 2), orders.leaves(plain.to(device))
    with counting_waits() as waits:
        found, held = derivatives(fn, tensors)
    assert not waits
    assert_close(found, expected, check_device=False)
    assert held < 2 * 48 * 48 * plain.itemsize


def test_dropout_has_the_slope_of_its_own_values(device):
    def value(x):
        torch.manual_seed(1)
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).sin().sum()

    x, way = torch.randn(2, 1, 1, 20, 2, dtype=torch.float64).to(device)
    fn = orders.rewritten(value, 2)
    (grad,) = torch.autograd.grad(fn(x.requires_grad_()), x)
    assert_close((grad * way).sum(), (fn(x + 1e-6 * way) - fn(x - 1e-6 * way)) / 2e-6)
