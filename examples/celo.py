"""Meta-train `updaters.Celo` with `PES` on small MLPs. It resumes after a kill.

    python -m examples.celo --data DIR --checkpoint celo-run.pt --out celo.pt
    torchrun --nproc-per-node 2 -m examples.celo --data DIR --checkpoint celo-run.pt --out celo.pt

Four tasks run side by side. Each trains a new MLP again and again, at a random rate that falls to
zero. After every 20 steps, Celo's network takes one step down the tasks' mean log loss. Load the
result with `celo.net.load_state_dict(torch.load("celo.pt", weights_only=True))`.
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import diffparams as dp
from examples.federated import join_group, save

STRETCH, SIGMA, META_RATE = 20, 0.02, 0.01
LOWEST_RATE, HIGHEST_RATE = 0.002, 0.02
LONGEST_RUN = 40
"""In stretches. Every run's length divides it, so all tasks end a run when a round ends."""


class Task(NamedTuple):
    """An MLP's widths and activation, its criterion, its data and the size of a batch."""

    widths: tuple[int, ...]
    activation: type[nn.Module]
    criterion: Callable[[Tensor, Tensor], Tensor]
    data: tuple[Tensor, Tensor]
    batch: int

    def model(self) -> dp.Model:
        pairs = [(nn.Linear(*p), self.activation()) for p in itertools.pairwise(self.widths)]
        net = nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])
        return dp.detach(net.to(self.data[0].device))

    def loss(self, net: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.criterion(net(batch[0]), batch[1])

    def step(self, carry: Any, x: Any, celo: Any) -> tuple[Any, Tensor]:
        (model, state), (batch, rate) = carry, x
        found = dp.gradient(self.loss, model, batch)
        ends, state = celo.update(found.grads, state, model.params)  # Where a rate of 1 leads.
        params = {name: p + rate * (ends[name] - p) for name, p in model.named_parameters()}
        return (model.replace(params=params), state), found.loss.log()


def tasks(folder: Path, device: torch.device) -> list[Task]:
    """Two classifiers of digits, one of characters and an autoencoder, on 8 x 8 pixels."""

    def small(images: np.ndarray) -> Tensor:
        pixels = torch.tensor(images.reshape(-1, 1, 28, 28), device=device) / 255
        return F.adaptive_avg_pool2d(pixels[..., 2:-2, 2:-2], 8).flatten(1)

    with np.load(folder / "mnist.npz") as mnist, np.load(folder / "omniglot.npz") as omniglot:
        digits, labels = small(mnist["x_train"]), torch.tensor(mnist["y_train"], device=device)
        characters = small(omniglot["images"])
        alphabets = np.unique(omniglot["alphabet"], return_inverse=True)[1].repeat(20)
    written = characters, torch.tensor(alphabets, device=device)
    standard = (digits - digits.mean()) / digits.std()
    return [
        Task((64, 32, 10), nn.ReLU, F.cross_entropy, (digits, labels.long()), 64),
        Task((64, 24, 24, 10), nn.GELU, F.cross_entropy, (standard, labels.long()), 32),
        Task((64, 32, 50), nn.Tanh, F.cross_entropy, written, 64),
        Task((64, 16, 64), nn.GELU, F.mse_loss, (digits, digits), 32),
    ]


def estimates(
    task: Task, celo: dp.updaters.Celo, options: argparse.Namespace
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """For each stretch of one run after another, its log loss and the meta-gradient of that."""
    group = dist.group.WORLD if dist.is_initialized() else None
    settings = {"particles": options.particles, "compile": options.compile, "group": group}
    x, y = task.data
    lengths = [n for n in (5, 10, 20, LONGEST_RUN) if options.stretches % n == 0]
    stretches = lengths[torch.randint(len(lengths), ())]
    while True:
        model = task.model()
        carry = model, celo.init(model.params)
        pes = dp.PES(task.step, carry, args=(celo,), sigma=SIGMA, **settings)
        peak = LOWEST_RATE * (HIGHEST_RATE / LOWEST_RATE) ** torch.rand(()).item()
        for rates in torch.linspace(peak, 0, stretches * STRETCH, device=x.device).split(STRETCH):
            rows = torch.randint(len(x), (STRETCH, task.batch))
            total, (grads,) = pes.advance(((x[rows], y[rows]), rates))
            yield total / STRETCH, grads


def meta_train(options: argparse.Namespace, device: torch.device) -> dict[str, Tensor]:
    """Returns the `state_dict` of Celo's network."""
    first = int(os.environ.get("RANK", 0)) == 0
    family = tasks(options.data, device)
    torch.manual_seed(options.seed)
    celo = dp.updaters.Celo(lr=1.0).to(device)
    optimizer = torch.optim.Adam(celo.parameters())
    names = ("seed", "rounds", "stretches", "particles")
    settings, done = {name: getattr(options, name) for name in names}, 0
    if options.checkpoint.exists():
        state = torch.load(options.checkpoint, map_location="cpu", weights_only=True)
        if state["settings"] != settings:
            raise SystemExit(f"{options.checkpoint} is of another run: {state['settings']}.")
        celo.load_state_dict(state["celo"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["rounds"]

    bar = trange(done, options.rounds, initial=done, total=options.rounds, disable=not first)
    for number in bar:
        # A round depends on its number alone, so a restart needs no particle and no generator.
        torch.manual_seed(options.seed * options.rounds + number)
        fall = (1 + math.cos(math.pi * number / options.rounds)) / 2
        optimizer.param_groups[0]["lr"] = META_RATE * fall
        streams = zip(*(estimates(task, celo, options) for task in family), strict=True)
        losses = []
        for found in itertools.islice(streams, options.stretches):
            optimizer.zero_grad()
            for loss, grads in found:
                # The estimates' sizes differ by orders, between tasks and along a run.
                norm = torch.nn.utils.get_total_norm(grads.values()) + 1e-12
                dp.accumulate(celo, {name: (g / norm).nan_to_num() for name, g in grads.items()})
                losses.append(loss)
            optimizer.step()
        bar.set_postfix(log_loss=torch.stack(losses).mean().item())
        if first:
            state = {"celo": celo.state_dict(), "optimizer": optimizer.state_dict()}
            save(state | {"rounds": number + 1, "settings": settings}, options.checkpoint)
    return celo.cpu().net.state_dict()


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder of mnist.npz and omniglot.npz")
    add("--checkpoint", type=Path, required=True, help="the file to resume from")
    add("--out", type=Path, required=True, help="the file for the network's weights")
    add("--seed", type=int, default=0, help="default: 0")
    add("--rounds", type=int, default=150, help="default: 150")
    add("--stretches", type=int, default=LONGEST_RUN, choices=(5, 10, 20, 40), help="in a round")
    add("--particles", type=int, default=16, help="for each task (default: 16)")
    add("--compile", action=argparse.BooleanOptionalAction, default=True)
    return parser


def main() -> None:
    options = parser().parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    weights = meta_train(options, join_group() if "LOCAL_RANK" in os.environ else device)
    if int(os.environ.get("RANK", 0)) == 0:
        save(weights, options.out)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
