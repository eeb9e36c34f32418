"""Every worker's gradient in one pass."""

from __future__ import annotations

import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diffparams as dp
from diffparams._tools.demo import ranks
from diffparams._tools.demo.data import CLASSES, Images

WORKERS = 25
BATCH = 32


def loss(net: nn.Module, batch: Images) -> Tensor:
    return F.cross_entropy(net(batch.x), batch.y)


def show(images: Images) -> None:
    """Print the norm of each worker's gradient, and the time beside a plain loop."""
    pixels = images.x.shape[1]
    print(f"\n1. {WORKERS} workers, each with its own Linear({pixels}, 10) and {BATCH} images")
    nets = [nn.Linear(pixels, CLASSES, device=images.x.device) for _ in range(WORKERS)]
    shares = torch.randperm(len(images.x))[: WORKERS * BATCH].split(BATCH)
    nets = ranks.share(nets)
    batches = ranks.share([images.pick(share) for share in shares])
    all_nets = dp.stack(nets)
    all_batches = dp.stack(batches)

    def one_pass() -> Tensor:
        return dp.client_grads(loss, all_nets, all_batches, compile=True).flat()

    def plain_loop() -> Tensor:
        rows = []
        for net, batch in zip(nets, batches, strict=True):
            grads = torch.autograd.grad(loss(net, batch), list(net.parameters()))
            rows.append(torch.cat([grad.flatten() for grad in grads]))
        return torch.stack(rows)

    vectors = one_pass()  # [workers, parameters]; the first call compiles.
    norms = vectors.norm(dim=1)
    if ranks.group() is not None:
        norms = dp.client_stats(loss, all_nets, all_batches, group=ranks.group()).norms
    print("Gradient norms:")
    for row in norms.split(5):
        print("".join(f"{norm:8.4f}" for norm in row))
    if ranks.count() > 1:
        print(f"For the {len(nets)} workers of rank 0:")
    print(f"Largest difference from a plain loop: {(vectors - plain_loop()).abs().max():.1e}")
    ours = _seconds(one_pass)
    plain = _seconds(plain_loop)
    print(f"One pass: {ours * 1e3:.2f} ms. The loop: {plain * 1e3:.2f} ms ({plain / ours:.1f}x).")


def _seconds(run: Callable[[], Tensor]) -> float:
    # Reading one number waits for a GPU to finish.
    return min(timeit.repeat(lambda: run()[0, 0].item(), number=1, repeat=30))
