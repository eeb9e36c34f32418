"""Three ways to attribute MNIST test losses to 5000 training images, scored by retraining.

    python -m bench.reproduce.attribution {influence,sketches,training} --data DIR [--dattri]

The linear datamodeling score (LDS) is the mean, over the test images, of the rank correlation
between the summed scores of a subset and the negated loss after training on that subset.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diffparams as dp
from bench.models import Batch, cross_entropy, mlp
from bench.reproduce import dattri_twin, mnist
from diffparams._tools.demo import data

TRAINING, TEST = 5000, 500
DAMPINGS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)
"""TRAK's, as shares of the kernel's mean eigenvalue."""


def lds(scores: Tensor, subsets: Tensor, losses: Tensor) -> float:
    """From `[images, tests]`, `[subsets, images]` and `[subsets, tests]`."""
    ranks = (t.argsort(0).argsort(0).float() for t in (subsets.float() @ scores, -losses))
    return F.cosine_similarity(*(rank - rank.mean(0) for rank in ranks), 0).mean().item()


def _on_ids(net: nn.Module, ids: Tensor, training: Batch) -> Tensor:
    return cross_entropy(net, (training[0][ids], training[1][ids]))


def _losses(net: Callable[[Tensor], Tensor], test: Batch) -> Tensor:
    return F.cross_entropy(net(test[0]), test[1], reduction="none")


def trained(
    make: Callable[[], nn.Module],
    sgd: dp.Updater,
    subsets: Tensor,
    training: Batch,
    size: int,
    epochs: int,
) -> dp.Model:
    """A stack with a new model for each subset. Each epoch drops its short last batch."""
    ids = subsets.nonzero()[:, 1].view(len(subsets), 1, -1).expand(-1, epochs, -1)
    ids = ids.gather(2, torch.rand(ids.shape).argsort(2))[..., : ids.shape[2] // size * size]
    models, steps = (
        dp.stack([make() for _ in subsets]),
        dp.per_step(ids.reshape(len(ids), -1, size)),
    )
    done = dp.federated_round(_on_ids, models, sgd, steps, args=(training,), keep_clients=True)
    return done.clients.replace(training=False)


def _subsets(count: int, kept: int) -> Tensor:
    return torch.rand(count, TRAINING).argsort(1) < kept


def _each(batch: Batch) -> Batch:
    return batch[0][:, None], batch[1][:, None]


def _timed(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return run(), time.process_time() - start


def influence(training: Batch, test: Batch, peer: bool) -> None:
    subsets = torch.cat([_subsets(1, TRAINING), _subsets(100, TRAINING // 2)]).split([1, 100])
    whole, halves = (
        trained(lambda: nn.Linear(784, 10), dp.updaters.SGD(0.01), own, training, 32, 20)
        for own in subsets
    )
    (model,), losses = (
        dp.unstack(whole),
        dp.evaluate(lambda net, _: _losses(net, test), halves, subsets[1]),
    )

    def scores(damping: float) -> Tensor:
        grads = dp.client_grads(cross_entropy, model, _each(test)).grads
        hessian = dp.curvature(cross_entropy, model, _each(training))
        solved = hessian.solve(grads, damping=damping, max_iter=10, tol=0)
        return dp.client_stats(cross_entropy, model, _each(training), dot=solved).dots

    for damping in (0.1, 0.03, 0.01):
        found, seconds = _timed(lambda damping=damping: scores(damping))
        print(
            f"damping {damping}: LDS {lds(found, subsets[1], losses):.3f} in {seconds:.1f} s",
            flush=True,
        )
    if peer:
        net = nn.Linear(784, 10)
        found, seconds = _timed(
            lambda: dattri_twin.influence(net, model.state_dict(), training, test)
        )
        print(f"dattri, damping 0.1: LDS {lds(found, subsets[1], losses):.3f} in {seconds:.1f} s")


def _dropping() -> nn.Sequential:
    layers = nn.Linear(784, 128), nn.Linear(128, 64), nn.Linear(64, 10)
    return nn.Sequential(
        layers[0], nn.ReLU(), nn.Dropout(0.1), layers[1], nn.ReLU(), nn.Dropout(0.1), layers[2]
    )


def margin(net: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    """`log(p / (1 - p))` for the one image's label."""
    logits, right = net(batch[0])[0], torch.arange(10) == batch[1]
    return (logits * right).sum() - logits.masked_fill(right, -torch.inf).logsumexp(0)


def trak(models: list[dp.Model], training: Batch, test: Batch, size: int, dampings: Any) -> Tensor:
    """TRAK's scores (Park et al., 2023), `[dampings, images, tests]`."""
    totals, errors = torch.zeros(len(dampings), TRAINING, len(test[1])), torch.zeros(TRAINING)
    for seed, model in enumerate(models):
        sketch = dp.Sketch(size, seed=seed)
        own, theirs = (
            dp.client_stats(margin, model, _each(part), sketch=sketch) for part in (training, test)
        )
        errors += (-own.losses).sigmoid()
        # Either kernel gives the same scores.
        rows, wide = own.sketch, size > TRAINING
        kernel, right = (
            (rows @ rows.T, rows @ theirs.sketch.T) if wide else (rows.T @ rows, theirs.sketch.T)
        )
        for total, damping in zip(totals, dampings, strict=True):
            damped = kernel.clone()
            damped.diagonal().add_(damping * kernel.trace() / size)
            solved = torch.cholesky_solve(right, torch.linalg.cholesky(damped))
            total += solved if wide else rows @ solved
    return totals * errors[:, None]


def sketches(training: Batch, test: Batch, peer: bool) -> None:
    subsets, sgd = _subsets(60, TRAINING // 2), dp.updaters.SGD(0.01, momentum=0.9)
    stack = trained(_dropping, sgd, subsets, training, 64, 50)
    losses = dp.evaluate(lambda net, _: _losses(net, test), stack, subsets)
    models, subsets, losses, tenth = dp.unstack(stack)[:10], subsets[10:], losses[10:], TEST // 10
    for size in (2048, 4096, 8192):
        found = trak(models, training, test, size, DAMPINGS)
        chosen = [lds(own[:, :tenth], subsets, losses[:, :tenth]) for own in found]
        best = chosen.index(max(chosen))
        score = lds(found[best, :, tenth:], subsets, losses[:, tenth:])
        print(f"size {size}: LDS {score:.3f}, with damping {DAMPINGS[best]}", flush=True)
    if peer:
        ours = _timed(lambda: trak(models[:1], training, test, 2048, [0.1]))[1]
        theirs = _timed(
            lambda: dattri_twin.trak(_dropping(), models[0].state_dict(), training, test, 2048)
        )[1]
        print(f"one model at size 2048: ours {ours:.1f} s, dattri {theirs:.1f} s")


def _weighted(net: nn.Module, ids: Tensor, training: Batch, weights: Tensor) -> Tensor:
    return (_losses(net, (training[0][ids], training[1][ids])) * weights[ids]).mean()


def through_training(training: Batch, test: Batch, _: bool) -> None:
    net, test = dp.detach(mlp(784, 128, 64, 10, activation=nn.GELU)), (test[0][:20], test[1][:20])
    order = torch.cat([torch.randperm(TRAINING) for _ in range(3)]).view(-1, 100)
    subsets, ones = (
        _subsets(100, TRAINING - TRAINING // 100),
        torch.ones(TRAINING, requires_grad=True),
    )
    for eps_root in (0.0, 1e-8, 1e-6, 1e-4):
        adam = dp.updaters.Adam(3e-3, eps_root=eps_root)

        def train(weights: Tensor, adam: dp.Updater = adam) -> dp.Model:
            options: Any = {"args": (training, weights), "method": dp.methods.Checkpoint()}
            return dp.adapt(_weighted, net, adam, dp.per_step(order), **options).model

        own = _losses(train(ones), test)
        (slopes,) = torch.autograd.grad(own, ones, torch.eye(len(own)), is_grads_batched=True)
        steps = dp.per_step(order.expand(len(subsets), -1, -1))
        options = {"args": (training,), "client_args": (subsets.float(),), "keep_clients": True}
        stack = dp.federated_round(_weighted, net, adam, steps, **options).clients
        losses = dp.evaluate(lambda net, _: _losses(net, test), stack, subsets)
        print(
            f"eps_root {eps_root:g}: LDS {lds(-slopes.T, subsets, losses):.3f}, "
            f"smoothness {dp.smoothness(train, ones):.3f}, mean loss {own.mean():.3f}",
            flush=True,
        )


RESULTS = {"influence": influence, "sketches": sketches, "training": through_training}


def main() -> None:
    parser = mnist.parser(__doc__)
    parser.add_argument("result", choices=RESULTS)
    parser.add_argument("--dattri", action="store_true", help="also time dattri on the same job")
    options = parser.parse_args()
    pairs = zip(data.mnist(options.data), (TRAINING, TEST), strict=True)
    training, test = (((x[:count] - 0.1307) / 0.3081, y[:count]) for (x, y), count in pairs)
    with mnist.timed_run(options.seed):
        RESULTS[options.result](training, test, options.dattri)


if __name__ == "__main__":
    main()
