"""A learned LSTM optimiser against tuned SGD, RMSprop and Adam (Andrychowicz et al. 2016).

python -m bench.reproduce.learned_optimizer quadratics
python -m bench.reproduce.learned_optimizer mnist --data DATA_FOLDER
"""

from __future__ import annotations

import argparse
import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diffparams as dp
from bench import models

STEPS, UNROLL = 100, 20
RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5, 1.0, 2.0, 3.0, 5.0, 10.0)
TUNING_SEED, TEST_SEED = 1000, 2000


class Problem(NamedTuple):
    """A new network, a source of batches with a time axis, and the final score of a network."""

    net: nn.Module
    loss: Callable[[Any, Any], Tensor]
    batches: Callable[[int], tuple[Tensor, Tensor]]
    score: Callable[[Any], Tensor]


def _squares(net: Any, batch: tuple[Tensor, Tensor]) -> Tensor:
    matrices, targets = batch
    return ((matrices * net["theta"][:, None]).sum(2) - targets).square().sum()


def quadratics(width: int = 10, count: int = 48) -> Problem:
    """`count` independent functions `|W theta - y|^2`, with normal `W` and `y`."""
    data = torch.randn(count, width, width), torch.randn(count, width)
    net = nn.ParameterDict({"theta": 0.01 * torch.randn(count, width)})

    def batches(steps: int) -> Any:
        return tuple(tensor.expand(steps, *tensor.shape) for tensor in data)

    return Problem(net, _squares, batches, lambda net: _squares(net, data) / count)


def digits(x: Tensor, y: Tensor, width: int = 20) -> Problem:
    """An MLP with one layer of sigmoid units, on batches of 128; scored on 10,000 of its images."""
    net = models.mlp(x.shape[1], width, 10, activation=nn.Sigmoid)

    def batches(steps: int) -> Any:
        rows = torch.randint(len(x), (steps, 128))
        return x[rows], y[rows]

    loss = models.cross_entropy
    return Problem(net, loss, batches, partial(loss, batch=(x[:10_000], y[:10_000])))


def meta_train(lstm: dp.Updater, make: Callable[[], Problem], runs: int, lr: float) -> None:
    """Each run is 100 steps on a new problem, with an update of the LSTM after every 20."""
    optimizer = torch.optim.Adam(lstm.parameters(), lr, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, runs, lr / 20)
    for run in range(1, runs + 1):
        problem = make()
        model, state = dp.detach(problem.net), None
        for _ in range(STEPS // UNROLL):
            batches = dp.per_step(problem.batches(UNROLL))
            options: Any = {"state": state, "first_order": True, "compile": True}
            adapted = dp.adapt(problem.loss, model, lstm, batches, **options)
            optimizer.zero_grad()
            adapted.losses.log().mean().backward()
            nn.utils.clip_grad_norm_(lstm.parameters(), 1.0)
            optimizer.step()
            model, state = dp.detach((adapted.model, adapted.state))
        schedule.step()
        if run % 20 == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(
                f"meta-iteration {run * STEPS // UNROLL}: score {model.run(problem.score)[0]:.3f}, "
                f"peak {peak:.0f} MB, {time.process_time():.0f} CPU s",
                flush=True,
            )


def train(make: Callable[[], Problem], optimise: Any, steps: int, seed: int) -> float:
    """The score after an ordinary training loop, on the problem and batches of this seed."""
    torch.manual_seed(seed)
    net, loss, batches, score = make()
    optimizer = optimise(net)
    for _ in range(steps // UNROLL):
        for batch in zip(*batches(UNROLL), strict=True):
            optimizer.zero_grad()
            loss(net, batch).backward()
            optimizer.step()
    return score(net).nan_to_num(float("inf")).item()


def compare(
    title: str, lstm: Any, make: Any, rivals: tuple[str, ...], *, seeds: int, steps: int = STEPS
) -> None:
    """Tune each rival's rate for this very setting, then score all on seeds that none has seen."""

    def scores(optimise: Any, first: int, count: int) -> Tensor:
        return torch.tensor([train(make, optimise, steps, first + i) for i in range(count)])

    def rival(name: str, lr: float) -> Any:
        return lambda net: getattr(torch.optim, name)(net.parameters(), lr)

    ours = scores(partial(dp.updaters.to_torch, lstm), TEST_SEED, seeds)
    print(f"{title}, {steps} steps, {seeds} seeds: LSTM {ours.mean():.3f} +- {ours.std():.3f}")
    for name in rivals:
        tuning = 2 if steps == STEPS else 1
        lr = min(RATES, key=lambda lr: scores(rival(name, lr), TUNING_SEED, tuning).mean().item())
        theirs = scores(rival(name, lr), TEST_SEED, seeds)
        print(
            f"  {name} at lr={lr}: {theirs.mean():.3f} +- {theirs.std():.3f}; "
            f"the LSTM is lower on {int((ours < theirs).sum())} seeds",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["quadratics", "mnist"])
    parser.add_argument("--data", type=Path, help="the folder that holds mnist.npz")
    parser.add_argument(
        "--weights", type=Path, help="load the LSTM from this file, or save it there"
    )
    options = parser.parse_args()
    if options.problem == "mnist" and options.data is None:
        parser.error("mnist needs --data")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    lstm = dp.updaters.LSTM()
    if options.problem == "quadratics":
        usual, wider = quadratics, partial(quadratics, 20)
        stages: Any = [(usual, 300, 0.01)]
    else:
        arrays = np.load(options.data / "mnist.npz", allow_pickle=False)
        x, y = torch.from_numpy(arrays["x_train"]) / 255, torch.from_numpy(arrays["y_train"]).long()
        usual, wider = partial(digits, x.flatten(1), y), partial(digits, x.flatten(1), y, 40)
        # With each 2 x 2 pixels summed, steps have the same effect on a quarter of the weights.
        coarse = F.avg_pool2d(x, 2, divisor_override=1).flatten(1)
        stages = [(partial(digits, coarse, y), 1000, 0.005), (usual, 40, 0.0005)]
    if options.weights and options.weights.exists():
        lstm.load_state_dict(torch.load(options.weights, weights_only=True))
    else:
        for stage in stages:
            meta_train(lstm, *stage)
        if options.weights:
            torch.save(lstm.state_dict(), options.weights)
    compare(options.problem, lstm, usual, ("Adam", "RMSprop", "SGD"), seeds=8)
    compare("twice the width", lstm, wider, ("Adam",), seeds=3)
    compare(options.problem, lstm, usual, ("Adam",), seeds=2, steps=10 * STEPS)
    print(f"{time.process_time():.0f} CPU s")


if __name__ == "__main__":
    main()
