"""A learned LSTM optimiser against tuned SGD, RMSprop and Adam (Andrychowicz et al. 2016).

python -m bench.reproduce.learned_optimizer quadratics
python -m bench.reproduce.learned_optimizer mnist --data DATA_FOLDER
"""

from __future__ import annotations

import argparse
import copy
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import diffparams as dp
from bench import models

STEPS, UNROLL, BATCH = 100, 20, 128
RUNS_PER_SNAPSHOT = 20
BLOCK = 3
RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5, 1.0, 2.0, 3.0, 5.0, 10.0)
VALIDATION_SEEDS, TEST_SEEDS = range(1000, 1005), range(2000, 2020)
RIVALS: dict[str, Any] = {
    "Adam": torch.optim.Adam,
    "RMSprop": torch.optim.RMSprop,
    "SGD with momentum": partial(torch.optim.SGD, momentum=0.9),
}


class Problem(NamedTuple):
    """A new network, a batch for each step, and the score of a network after the last one."""

    net: nn.Module
    loss: Callable[[Any, Any], Tensor]
    batches: tuple[Tensor, Tensor]
    score: Callable[[Any], Tensor]


Family = Callable[[], Problem]


def _squares(net: Any, batch: tuple[Tensor, Tensor]) -> Tensor:
    matrices, targets = batch
    return ((matrices * net["theta"][:, None]).sum(2) - targets).square().sum()


def quadratics(width: int = 10, count: int = 48) -> Problem:
    """The sum of `count` independent functions `|W theta - y|^2`, with normal `W` and `y`."""
    data = torch.randn(count, width, width), torch.randn(count, width)
    net = nn.ParameterDict({"theta": 0.01 * torch.randn(count, width)})
    batches: Any = tuple(tensor.expand(STEPS, *tensor.shape) for tensor in data)
    return Problem(net, _squares, batches, lambda net: _squares(net, data) / count)


def digits(x: Tensor, y: Tensor, width: int = 20) -> Problem:
    """An MLP with one layer of sigmoid units. It is scored on 2000 images that it did not see."""
    net = models.mlp(x.shape[1], width, 10, activation=nn.Sigmoid)
    for param in net.parameters():
        nn.init.normal_(param, std=0.001)
    order = torch.randperm(len(x))
    rows, unseen = order[: STEPS * BATCH].view(STEPS, BATCH), order[-2000:]
    loss = models.cross_entropy
    return Problem(net, loss, (x[rows], y[rows]), partial(loss, batch=(x[unseen], y[unseen])))


def scores(family: Family, optimise: Any, seeds: Iterable[int]) -> Tensor:
    """The summed loss and the last score of an ordinary training loop, as `[seeds, 2]`."""
    found = []
    for seed in seeds:
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            net, loss, batches, score = family()
        optimizer, total = optimise(net), 0.0
        for batch in zip(*batches, strict=True):
            optimizer.zero_grad()
            (value := loss(net, batch)).backward()
            optimizer.step()
            total += value.item()
        found.append((total, score(net).item()))
    return torch.tensor(found).nan_to_num(float("inf"))


class Coarse(dp.Updater):
    """The LSTM on images whose pixels are summed in blocks, which is eight times as cheap.

    A first-layer weight stands for a block of weights that move together, each with its share of
    the gradient.
    """

    def __init__(self, lstm: dp.Updater) -> None:
        super().__init__()
        self.lstm = lstm

    def init(self, params: Any) -> Any:
        return self.lstm.init(params)

    def update(self, grads: Any, state: Any, params: Any, **extra: Any) -> Any:
        return self.lstm.update({**grads, "0.weight": grads["0.weight"] / BLOCK**2}, state, params)


class Stage(NamedTuple):
    """So many runs of meta-training, over which Adam's rate falls from the first to the last.

    A first-order gradient does not see that the LSTM must first drive the hidden units apart, and
    meta-training can unlearn that. So a snapshot that is worse than the best by more than the
    factor `slack` is replaced by the best, as it is at the end of the stage.
    """

    updater: dp.Updater
    family: Family
    runs: int
    rates: tuple[float, float]
    slack: float = float("inf")


def meta_train(lstm: dp.Updater, stages: list[Stage], validation: Family) -> None:
    """Each run is 100 steps on a new problem, with an update of the LSTM after every 20."""
    problems, options = [validation() for _ in range(4)], {"first_order": True, "compile": True}

    @torch.no_grad()
    def summed_loss() -> float:
        jobs = [(p.loss, dp.detach(p.net), lstm, dp.per_step(p.batches)) for p in problems]
        losses = torch.stack([dp.adapt(*job, **options).losses.sum() for job in jobs])
        return losses.mean().nan_to_num(float("inf")).item()

    optimizer = torch.optim.Adam(lstm.parameters())
    lowest, best = float("inf"), lstm.state_dict()
    for updater, family, runs, (first, last), slack in stages:
        for run in range(1, runs + 1):
            optimizer.param_groups[0]["lr"] = first * (last / first) ** (run / runs)
            problem = family()
            model, state = dp.detach(problem.net), None
            for batches in zip(*(t.split(UNROLL) for t in problem.batches), strict=True):
                data = dp.per_step(batches)
                adapted = dp.adapt(problem.loss, model, updater, data, state=state, **options)
                optimizer.zero_grad()
                adapted.losses.sum().backward()
                nn.utils.clip_grad_norm_(lstm.parameters(), 40.0)
                optimizer.step()
                model, state = dp.detach((adapted.model, adapted.state))
            if run % RUNS_PER_SNAPSHOT == 0:
                if (found := summed_loss()) < lowest:
                    lowest, best = found, copy.deepcopy(lstm.state_dict())
                elif found > slack * lowest:
                    lstm.load_state_dict(best)
                print(f"run {run}: {found:.2f}, {time.process_time():.0f} CPU s", flush=True)
        lstm.load_state_dict(best)


def compare(title: str, lstm: dp.Updater, validation: Family, test: Family) -> None:
    """Tune each rival's rate for each measure apart, and score all on runs that none has seen."""

    def rival(name: str, lr: float) -> Any:
        return lambda net: RIVALS[name](net.parameters(), lr)

    ours = scores(test, partial(dp.updaters.to_torch, lstm), TEST_SEEDS)
    tuning = {
        name: torch.stack([scores(validation, rival(name, lr), VALIDATION_SEEDS) for lr in RATES])
        for name in RIVALS
    }
    for index, measure in enumerate(("summed loss", "last score")):
        own = ours[:, index]
        print(f"{title}, {measure}, {len(own)} runs: LSTM {own.mean():.3f} +- {own.std():.3f}")
        for name, table in tuning.items():
            lr = RATES[table[..., index].mean(1).argmin()]
            theirs = scores(test, rival(name, lr), TEST_SEEDS)[:, index]
            print(
                f"  {name} at lr={lr}: {theirs.mean():.3f} +- {theirs.std():.3f}; "
                f"the LSTM is lower on {int((own < theirs).sum())} runs",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["quadratics", "mnist"])
    parser.add_argument("--data", type=Path, help="the folder that holds mnist.npz")
    parser.add_argument("--weights", type=Path, help="load the LSTM from here, or save it here")
    options = parser.parse_args()
    if options.problem == "mnist" and options.data is None:
        parser.error("mnist needs --data")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    lstm = dp.updaters.LSTM()
    validation: Any = quadratics
    test, stages = validation, [Stage(lstm, quadratics, 300, (0.01, 0.001))]
    if options.problem == "mnist":
        arrays = np.load(options.data / "mnist.npz", allow_pickle=False)
        x, y = torch.from_numpy(arrays["x_train"]) / 255, torch.from_numpy(arrays["y_train"]).long()
        parts = torch.randperm(len(x)).split([30_000, 15_000, 15_000])
        training, validation, test = (partial(digits, x[r].flatten(1), y[r]) for r in parts)
        blocks = BLOCK**2 * nn.functional.avg_pool2d(x[parts[0], 2:-2, 2:-2], BLOCK).flatten(1)
        coarse = Coarse(lstm), partial(digits, blocks, y[parts[0]])
        stages = [
            Stage(*coarse, 700, (0.01, 0.01)),
            Stage(*coarse, 400, (0.01, 0.005), slack=1.08),
            Stage(lstm, training, 60, (0.003, 0.001), slack=1.08),
        ]
    if options.weights and options.weights.exists():
        lstm.load_state_dict(torch.load(options.weights, weights_only=True))
    else:
        meta_train(lstm, stages, validation)
        if options.weights:
            torch.save(lstm.state_dict(), options.weights)
    compare(options.problem, lstm, validation, test)
    width = 40 if options.problem == "mnist" else 20
    compare("twice the width", lstm, partial(validation, width), partial(test, width))
    print(f"{time.process_time():.0f} CPU s")


if __name__ == "__main__":
    main()
